//! Starting, stopping and finding cards.

use super::*;

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> nvmlReturn_t {
    status(|| {
        enter("nvmlInit", None)?;
        USERS.fetch_add(1, Ordering::SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> nvmlReturn_t {
    nvmlInit_v2()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> nvmlReturn_t {
    let left = USERS.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |users| users.checked_sub(1));
    if left.is_ok() { SUCCESS } else { UNINITIALIZED }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: nvmlReturn_t) -> *const c_char {
    let text = match code {
        SUCCESS => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        TIMEOUT => c"Timeout",
        GPU_IS_LOST => c"GPU is lost",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(version: *mut c_char, length: c_uint) -> nvmlReturn_t {
    // SAFETY: the caller's buffer holds `length` bytes.
    with_driver("nvmlSystemGetDriverVersion", |driver| unsafe { put_text(version, length, &driver.version) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<c_uint>) -> nvmlReturn_t {
    with_driver("nvmlDeviceGetCount", |driver| put(count, driver.physical_cards().count() as c_uint))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: Out<nvmlDevice_t>) -> nvmlReturn_t {
    const FUNCTION: &str = "nvmlDeviceGetHandleByIndex";
    with_driver(FUNCTION, |driver| {
        open(FUNCTION, driver.physical_cards().nth(index as usize).ok_or(INVALID_ARGUMENT)?, device)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(
    uuid: *const c_char,
    device: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    const FUNCTION: &str = "nvmlDeviceGetHandleByUUID";
    with_driver(FUNCTION, |driver| {
        if uuid.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: the caller passes a C string.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        open(FUNCTION, driver.cards.iter().find(|card| card.uuid == uuid).ok_or(NOT_FOUND)?, device)
    })
}

fn open(function: &str, card: &Card, device: Out<nvmlDevice_t>) -> Outcome {
    let handle = handle_of(card);
    enter(function, Some(handle))?;
    put(device, handle)
}

// PyTorch needs the next three before it reports that it is out of memory.

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(
    id: *const c_char,
    device: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    const FUNCTION: &str = "nvmlDeviceGetHandleByPciBusId";
    with_driver(FUNCTION, |driver| {
        // SAFETY: the caller passes a C string.
        let id = (!id.is_null())
            .then(|| unsafe { CStr::from_ptr(id) }.to_string_lossy())
            .ok_or(INVALID_ARGUMENT)?;
        let bus = id.rsplit(':').nth(1).and_then(|bus| u8::from_str_radix(bus, 16).ok());
        open(FUNCTION, driver.cards.iter().find(|card| Some(card.pci_bus) == bus).ok_or(NOT_FOUND)?, device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(version: Out<std::ffi::c_int>) -> nvmlReturn_t {
    with_driver("nvmlSystemGetCudaDriverVersion", |driver| {
        put(version, if driver.release() >= 580 { 13000 } else { 12000 })
    })
}

/// The first version, whose entries are a PID and bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses(
    device: nvmlDevice_t,
    count: Option<&mut c_uint>,
    list: *mut [u64; 2],
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetComputeRunningProcesses", device, |_, card| {
        let room = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, card.processes.len() as c_uint);
        if card.processes.len() > room as usize {
            return Err(INSUFFICIENT_SIZE);
        }
        for (position, process) in card.processes.iter().enumerate() {
            // SAFETY: the caller's list holds `room` entries.
            unsafe { list.add(position).write([process.pid.into(), process.bytes]) };
        }
        Ok(())
    })
}
