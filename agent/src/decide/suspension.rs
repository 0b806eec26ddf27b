//! Whether a pod can be suspended on this node, and what the ledger and its events are to say of that.

use vramshare_cap::sleep::Obstacle;
use vramshare_shared::api::{GpuNodeSpec, Reservation, Suspension};

use super::proof;
use crate::state::State;

/// The first driver that has the checkpoint calls.
const DRIVER_WITH_CHECKPOINTS: u32 = 570;

fn cannot_be_tried(state: &State) -> Option<String> {
    if !cfg!(target_arch = "x86_64") {
        return Some("that is offered only on x86-64 nodes".into());
    }
    let driver = proof::driver(state)?;
    (proof::release(driver) < Some(DRIVER_WITH_CHECKPOINTS))
        .then(|| format!("the node's driver is {driver}; upgrade it to {DRIVER_WITH_CHECKPOINTS} or later"))
}

fn of_the_node(state: &State) -> Option<String> {
    let failure =
        state.cap.suspension_failure.as_ref().filter(|(driver, _)| Some(&**driver) == proof::driver(state));
    cannot_be_tried(state)
        .or_else(|| Some(format!("suspending has failed its proof on this node: {}", failure?.1)))
}

/// It is proved only once some pod may be suspended, because the probe then takes as much of the host's memory as a context.
pub fn needs_proof(state: &State, spec: &GpuNodeSpec) -> bool {
    spec.reservations.iter().any(|held| held.stretch.suspend_after_seconds.is_some())
        && proof::standing(state).is_some_and(|proof| !proof.suspends)
        && cannot_be_tried(state).is_none()
        && (of_the_node(state).is_none() || state.cap.may_retry)
}

/// Whether a new container gets the means to suspend itself. The proof may come after that.
pub fn is_prepared(state: &State, held: &Reservation) -> bool {
    held.stretch.suspend_after_seconds.is_some() && of_the_node(state).is_none()
}

/// Why a pod that may be suspended is not. `own` is `None` for one that started without the means.
pub fn obstacle(state: &State, held: &Reservation, own: Option<Option<Obstacle>>) -> Option<String> {
    held.stretch.suspend_after_seconds?;
    let words = match own {
        None => "it started before it could be; create it again",
        Some(None) if proof::standing(state).is_some_and(|proof| proof.suspends) => return None,
        Some(None) => {
            "the node has yet to prove that suspending works, which takes a few seconds and some free GPU memory"
        }
        Some(Some(Obstacle::ManagedMemory)) => "it has used managed memory, which the driver cannot move",
        Some(Some(Obstacle::SharedMemory)) => "it has shared GPU memory with another process or device",
        Some(Some(Obstacle::Unwatched)) => {
            "one of its programs reaches the driver in a way that could not wake it"
        }
        Some(Some(Obstacle::CardUnreadable)) => {
            "it cannot read the card's free memory, as it must before it wakes"
        }
        Some(Some(Obstacle::DriverRefused)) => "the driver has refused to suspend it",
        Some(Some(Obstacle::HostMemory)) => {
            "its GPU memory would not fit in the host's memory; raise its memory limit, or free memory on the node"
        }
    };
    of_the_node(state).or(Some(words.into()))
}

/// Whether a sleeper on a borrower's card comes before its loans.
pub fn stops_loans(state: &State, held: &Reservation) -> bool {
    let mut waiting =
        state.spec().into_iter().flat_map(GpuNodeSpec::started).filter(|it| it.suspension.waits_to_wake);
    held.stretch.limit_mib.is_some()
        && waiting.any(|other| other.cards.keys().any(|uuid| held.cards.contains_key(uuid)))
}

/// Each event's reason and message.
pub fn events(before: &Suspension, after: &Suspension) -> impl Iterator<Item = (&'static str, String)> {
    let on_host = if after.is_asleep() {
        format!("; it keeps {} in the host's memory", after.suspended_mib)
    } else {
        String::new()
    };
    let suspended = (after.suspensions > before.suspensions)
        .then(|| ("GpuSuspended", format!("the pod is suspended, because another needs its loan{on_host}")));
    let woken = after.last_wake().filter(|_| after.wakes > before.wakes);
    suspended
        .into_iter()
        .chain(woken.map(|time| ("GpuWoken", format!("a CUDA call has woken the pod, which took {time}"))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decide::testing::{proved, started, state};

    #[test]
    fn it_is_tried_only_for_a_pod_that_wants_it_and_offered_only_where_it_has_not_failed() {
        let seen = |driver: &str, is_wanted: bool, suspends, failure: Option<&str>| {
            let (mut state, mut held) = (state([]), started("p", 0, 1));
            held.stretch.suspend_after_seconds = is_wanted.then_some(60);
            state.survey.as_mut().unwrap().driver_version = Some(driver.into());
            state.cap.proof = Some(crate::state::Proof { suspends, ..proved(driver, 0) });
            state.cap.suspension_failure = failure.map(|driver| (driver.into(), "why".into()));
            let why = obstacle(&state, &held, Some(None)).map(|why| why[..16].to_owned());
            let is_prepared = is_prepared(&state, &held);
            (
                needs_proof(&state, &GpuNodeSpec { reservations: vec![held], ..Default::default() }),
                is_prepared,
                why,
            )
        };
        let why = |start: &str| Some(start.to_owned());
        assert_eq!(seen("580.1", false, false, None), (false, false, None));
        assert_eq!(seen("580.1", true, true, None), (false, true, None));
        assert_eq!(seen("580.1", true, false, Some("575.1")), (true, true, why("the node has yet")));
        assert_eq!(seen("580.1", true, false, Some("580.1")), (false, false, why("suspending has f")));
        assert_eq!(seen("565.1", true, false, None), (false, false, why("the node's drive")));
    }
}
