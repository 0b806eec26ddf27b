//! Event sets, which deliver what a test pushes onto a card's `events`.

use std::collections::BTreeMap;
use std::time::Instant;

use nvml_wrapper_sys::bindings::{
    nvmlEventData_t, nvmlEventSet_t, nvmlEventTypeDoubleBitEccError, nvmlEventTypeXidCriticalError,
};

use super::*;
use crate::Event;

const XID: u64 = nvmlEventTypeXidCriticalError as u64;
const DOUBLE_BIT_ECC: u64 = nvmlEventTypeDoubleBitEccError as u64;
const SUPPORTED: u64 = XID | DOUBLE_BIT_ECC;

/// By the set's handle, then by the card's UUID.
static SETS: Mutex<BTreeMap<usize, BTreeMap<String, Subscription>>> = Mutex::new(BTreeMap::new());
static NEXT_SET: AtomicUsize = AtomicUsize::new(1);

struct Subscription {
    types: u64,
    /// How many of the card's events lie behind this listener.
    seen: usize,
}

impl Subscription {
    fn next(&mut self, card: &Card) -> Option<nvmlEventData_t> {
        // The list shrinks when a test resets the card.
        self.seen = self.seen.min(card.events.len());
        card.events[self.seen..].iter().find_map(|event| {
            self.seen += 1;
            let (kind, data) = match *event {
                Event::Xid(xid) => (XID, xid),
                Event::DoubleBitEcc => (DOUBLE_BIT_ECC, 0),
            };
            (self.types & kind != 0).then(|| nvmlEventData_t {
                device: handle_of(card),
                eventType: kind,
                eventData: data,
                gpuInstanceId: c_uint::MAX,
                computeInstanceId: c_uint::MAX,
            })
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(set: Out<nvmlEventSet_t>) -> nvmlReturn_t {
    with_driver("nvmlEventSetCreate", |_| {
        let id = NEXT_SET.fetch_add(1, Ordering::SeqCst);
        put(set, ptr::without_provenance_mut(id))?;
        lock(&SETS).insert(id, BTreeMap::new());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: nvmlEventSet_t) -> nvmlReturn_t {
    lock(&SETS).remove(&set.addr()).map_or(INVALID_ARGUMENT, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSupportedEventTypes(device: nvmlDevice_t, types: Out<u64>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetSupportedEventTypes", device, |_, _| put(types, SUPPORTED))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(
    device: nvmlDevice_t,
    types: u64,
    set: nvmlEventSet_t,
) -> nvmlReturn_t {
    with_card("nvmlDeviceRegisterEvents", device, |_, card| {
        if types & !SUPPORTED != 0 {
            return Err(NOT_SUPPORTED);
        }
        let mut sets = lock(&SETS);
        let subscriptions = sets.get_mut(&set.addr()).ok_or(INVALID_ARGUMENT)?;
        let fresh = Subscription { types, seen: card.events.len() };
        subscriptions.entry(card.uuid.clone()).or_insert(fresh).types |= types;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    set: nvmlEventSet_t,
    data: Out<nvmlEventData_t>,
    timeout_ms: c_uint,
) -> nvmlReturn_t {
    let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
    status(|| {
        initialized()?;
        loop {
            if let Some(event) = next_event(&enter("nvmlEventSetWait", None)?, set)? {
                return put(data, event);
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(TIMEOUT)?;
            thread::sleep(left.min(POLL));
        }
    })
}

fn next_event(driver: &Driver, set: nvmlEventSet_t) -> Outcome<Option<nvmlEventData_t>> {
    let mut sets = lock(&SETS);
    let subscriptions = sets.get_mut(&set.addr()).ok_or(INVALID_ARGUMENT)?;
    Ok(driver.cards.iter().find_map(|card| subscriptions.get_mut(&card.uuid)?.next(card)))
}
