//! The part of CUDA's driver interface that takes memory, on the first card. NVML then lists the process.

use std::ffi::{c_int, c_void};
use std::fs;

use super::*;
use crate::Process;
use crate::state::CUDA_FOLDER;

const OUT_OF_MEMORY: c_uint = 2;
const NO_DEVICE: c_uint = 100;
const CONTEXT_BYTES: u64 = 300 << 20;

static HELD: Mutex<u64> = Mutex::new(0);

fn with_first_card(function: &str, call: impl FnOnce(&Card) -> Outcome) -> c_uint {
    status(|| call(enter(function, None)?.cards.first().ok_or(NO_DEVICE)?))
}

fn free_bytes(card: &Card) -> u64 {
    (card.mib.saturating_sub(card.reserved_mib) << 20)
        .saturating_sub(card.processes.iter().map(|it| it.bytes).sum())
}

fn take(card: &Card, bytes: u64) -> Outcome {
    if bytes > free_bytes(card) {
        return Err(OUT_OF_MEMORY);
    }
    let (mut held, pid, folder) = (lock(&HELD), std::process::id(), FOLDER.as_ref().ok_or(NO_DEVICE)?);
    *held += bytes;
    let (draft, process) =
        (folder.join(format!("{pid}.new")), Process { bytes: *held, ..Process::new(pid, 0) });
    fs::create_dir_all(folder.join(CUDA_FOLDER))
        .and_then(|()| fs::write(&draft, serde_json::json!(process).to_string()))
        .and_then(|()| fs::rename(&draft, folder.join(CUDA_FOLDER).join(pid.to_string())))
        .map_err(|_| NO_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> c_uint {
    with_first_card("cuInit", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> c_uint {
    with_first_card("cuDeviceGet", |_| if ordinal == 0 { put(device, 0) } else { Err(NO_DEVICE) })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, _device: c_int) -> c_uint {
    with_first_card("cuDeviceGetUuid", |card| {
        let digits = card.uuid.trim_start_matches("GPU-").replace('-', "");
        put(uuid, u128::from_str_radix(&digits, 16).map_err(|_| NO_DEVICE)?.to_be_bytes())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<*mut c_void>, _device: c_int) -> c_uint {
    with_first_card("cuDevicePrimaryCtxRetain", |card| {
        take(card, CONTEXT_BYTES)?;
        put(context, ptr::dangling_mut())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(_context: *mut c_void) -> c_uint {
    with_first_card("cuCtxSetCurrent", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> c_uint {
    with_first_card("cuMemGetInfo", |card| {
        put(free, free_bytes(card) as usize)?;
        put(total, (card.mib.saturating_sub(card.reserved_mib) << 20) as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> c_uint {
    with_first_card("cuMemAlloc", |card| {
        take(card, bytes as u64)?;
        put(address, 1 << 40)
    })
}
