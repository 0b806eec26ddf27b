//! One card's identity, memory, processes and health.

use nvml_wrapper_sys::bindings::{
    field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION as RECOVERY_ACTION, nvmlEccCounterType_t, nvmlFieldValue_t,
    nvmlMemory_t, nvmlMemory_v2_t,
    nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED as UNCORRECTED, nvmlMemoryErrorType_t,
    nvmlProcessInfo_t, nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH as VERSION_MISMATCH,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT as UNSIGNED_INT,
};

use super::*;
use crate::Process;

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(
    device: nvmlDevice_t,
    uuid: *mut c_char,
    length: c_uint,
) -> nvmlReturn_t {
    // SAFETY: the caller's buffer holds `length` bytes.
    with_card("nvmlDeviceGetUUID", device, |_, card| unsafe { put_text(uuid, length, &card.uuid) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(
    device: nvmlDevice_t,
    name: *mut c_char,
    length: c_uint,
) -> nvmlReturn_t {
    // SAFETY: the caller's buffer holds `length` bytes.
    with_card("nvmlDeviceGetName", device, |_, card| unsafe { put_text(name, length, &card.model) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(device: nvmlDevice_t, minor: Out<c_uint>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMinorNumber", device, |_, card| put(minor, card.minor))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(device: nvmlDevice_t, index: Out<c_uint>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetIndex", device, |driver, card| {
        let parent = |card: &Card| card.slice.as_ref().map(|slice| slice.parent.clone());
        let alike = driver.cards.iter().filter(|other| parent(other) == parent(card));
        put(index, alike.take_while(|other| other.uuid != card.uuid).count() as c_uint)
    })
}

fn memory_of(card: &Card) -> nvmlMemory_v2_t {
    let [total, usable, free] =
        has_kernel().then(|| Client::sizes_of(card).ok()).flatten().unwrap_or_else(|| {
            let usable = card.mib.saturating_sub(card.reserved_mib) << 20;
            [card.mib << 20, usable, usable.saturating_sub(card.processes.iter().map(|it| it.bytes).sum())]
        });
    let version = size_of::<nvmlMemory_v2_t>() as c_uint | 2 << 24;
    nvmlMemory_v2_t { version, total, reserved: total - usable, used: usable - free, free }
}

/// The first version counts the driver's reserved memory as used.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(device: nvmlDevice_t, memory: Out<nvmlMemory_t>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMemoryInfo", device, |_, card| {
        let nvmlMemory_v2_t { total, free, .. } = memory_of(card);
        put(memory, nvmlMemory_t { total, free, used: total - free })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(
    device: nvmlDevice_t,
    memory: Option<&mut nvmlMemory_v2_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMemoryInfo", device, |_, card| {
        let (asked, answer) = (memory.ok_or(INVALID_ARGUMENT)?, memory_of(card));
        if asked.version != answer.version {
            return Err(VERSION_MISMATCH);
        }
        *asked = answer;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(
    device: nvmlDevice_t,
    current: Out<c_uint>,
    pending: Out<c_uint>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMigMode", device, |_, card| {
        put(current, card.mig.into())?;
        put(pending, card.mig.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeMode(device: nvmlDevice_t, mode: Out<c_uint>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetComputeMode", device, |_, card| put(mode, card.compute_mode))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(
    device: nvmlDevice_t,
    count: c_uint,
    fields: *mut nvmlFieldValue_t,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetFieldValues", device, |driver, card| {
        for position in 0..count as usize {
            // SAFETY: the caller's list holds `count` entries.
            let field = unsafe { fields.add(position).as_mut() }.ok_or(INVALID_ARGUMENT)?;
            let is_known = field.fieldId == RECOVERY_ACTION && driver.release() >= 565;
            field.nvmlReturn = if is_known { SUCCESS } else { NOT_SUPPORTED };
            (field.valueType, field.value.uiVal) = (UNSIGNED_INT, card.recovery_action);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(
    device: nvmlDevice_t,
    kind: nvmlMemoryErrorType_t,
    _counter: nvmlEccCounterType_t,
    count: Out<u64>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetTotalEccErrors", device, |_, card| {
        put(count, if kind == UNCORRECTED { card.uncorrected_ecc_errors } else { 0 })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: nvmlDevice_t,
    count: Option<&mut c_uint>,
    list: *mut nvmlProcessInfo_t,
) -> nvmlReturn_t {
    // SAFETY: the caller's list holds `count` entries.
    with_card("nvmlDeviceGetComputeRunningProcesses", device, |_, card| unsafe {
        put_processes(card, |it| !it.graphics && !it.mps, count, list)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    device: nvmlDevice_t,
    count: Option<&mut c_uint>,
    list: *mut nvmlProcessInfo_t,
) -> nvmlReturn_t {
    // SAFETY: the caller's list holds `count` entries.
    with_card("nvmlDeviceGetGraphicsRunningProcesses", device, |_, card| unsafe {
        put_processes(card, |it| it.graphics, count, list)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMPSComputeRunningProcesses_v3(
    device: nvmlDevice_t,
    count: Option<&mut c_uint>,
    list: *mut nvmlProcessInfo_t,
) -> nvmlReturn_t {
    // SAFETY: the caller's list holds `count` entries.
    with_card("nvmlDeviceGetMPSComputeRunningProcesses", device, |_, card| unsafe {
        put_processes(card, |it| it.mps, count, list)
    })
}

/// # Safety
/// `list` is null or has room for `count` entries.
unsafe fn put_processes(
    card: &Card,
    is_listed: fn(&Process) -> bool,
    count: Option<&mut c_uint>,
    list: *mut nvmlProcessInfo_t,
) -> Outcome {
    let processes: Vec<_> = card.processes.iter().filter(|process| is_listed(process)).collect();
    let room = mem::replace(count.ok_or(INVALID_ARGUMENT)?, processes.len() as c_uint);
    if processes.len() > room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    if list.is_null() && !processes.is_empty() {
        return Err(INVALID_ARGUMENT);
    }
    for (position, process) in processes.into_iter().enumerate() {
        // All bits set is NVML's "not available", and its "no MIG instance".
        let info = nvmlProcessInfo_t {
            pid: process.pid,
            usedGpuMemory: if process.bytes_available { process.bytes } else { u64::MAX },
            gpuInstanceId: c_uint::MAX,
            computeInstanceId: c_uint::MAX,
        };
        // SAFETY: the list has room for every process, as checked above.
        unsafe { list.add(position).write(info) };
    }
    Ok(())
}
