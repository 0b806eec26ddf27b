//! How much of a card's time is used. The driver's samples are made up as they are asked for, at most twice a second.

use std::collections::BTreeMap;

use driver_sim::queue::now;
use nvml_wrapper_sys::bindings::{nvmlProcessUtilizationSample_t, nvmlUtilization_t};

use super::*;

const PERIOD: u64 = 500_000_000;

#[derive(Clone, Default)]
struct Sample {
    at: u64,
    busy: u64,
    launched: BTreeMap<u32, u64>,
}

/// By minor number, the latest two.
static SAMPLES: Mutex<BTreeMap<u32, [Sample; 2]>> = Mutex::new(BTreeMap::new());

/// The time in microseconds, the card's percentage, and that of each process that has used any.
fn utilization(card: &Card) -> (u64, u32, Vec<(u32, u32)>) {
    let (busy, launched) =
        QUEUES.as_ref().map(|all| (all.busy(card.minor), all.launched(card.minor))).unwrap_or_default();
    let latest = Sample { at: now(), busy, launched: launched.into_iter().collect() };
    let mut samples = lock(&SAMPLES);
    let [before, after] = samples.entry(card.minor).or_insert_with(|| [latest.clone(), latest.clone()]);
    if latest.at - after.at >= PERIOD {
        *before = mem::replace(after, latest);
    }
    let percent = |then: u64, now: u64| {
        (100.0 * now.saturating_sub(then) as f64 / (after.at - before.at).max(1) as f64).round() as u32
    };
    let set = card.processes.iter().map(|process| (process.pid, process.utilization));
    let total = percent(before.busy, after.busy) + set.clone().map(|(_, percent)| percent).sum::<u32>();
    let measured = after.launched.iter().filter_map(|(pid, work)| {
        let earlier = before.launched.get(pid).copied().unwrap_or(0);
        (*work > earlier).then(|| (*pid, percent(earlier, *work).min(100)))
    });
    (latest_microsecond(), total.min(100), measured.chain(set.filter(|(_, percent)| *percent > 0)).collect())
}

fn latest_microsecond() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(
    device: nvmlDevice_t,
    rates: Out<nvmlUtilization_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetUtilizationRates", device, |_, card| {
        (!card.mig && card.slice.is_none()).then_some(()).ok_or(NOT_SUPPORTED)?;
        put(rates, nvmlUtilization_t { gpu: utilization(card).1, memory: 0 })
    })
}

/// Like the driver, it answers "not found" while no process has used the card.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    device: nvmlDevice_t,
    list: *mut nvmlProcessUtilizationSample_t,
    count: Option<&mut c_uint>,
    _last_seen: u64,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetProcessUtilization", device, |_, card| {
        const ROOM_TO_ASK_FOR: c_uint = 100;
        (!card.mig && card.slice.is_none()).then_some(()).ok_or(NOT_SUPPORTED)?;
        let ((at, _, processes), count) = (utilization(card), count.ok_or(INVALID_ARGUMENT)?);
        if list.is_null() || (*count as usize) < processes.len() {
            *count = ROOM_TO_ASK_FOR.max(processes.len() as c_uint);
            return Err(INSUFFICIENT_SIZE);
        }
        *count = processes.len() as c_uint;
        for (position, (pid, percent)) in processes.into_iter().enumerate() {
            let sample = nvmlProcessUtilizationSample_t {
                pid,
                timeStamp: at,
                smUtil: percent,
                memUtil: 0,
                encUtil: 0,
                decUtil: 0,
            };
            // SAFETY: the caller's list has room for every process, as checked above.
            unsafe { list.add(position).write(sample) };
        }
        if *count == 0 { Err(NOT_FOUND) } else { Ok(()) }
    })
}
