//! When the memory cap and compute shares are to be proved on this node, and where.

use vramshare_shared::{
    Mib,
    api::{Card, GpuNodeSpec},
};

use super::suspension;
use crate::state::{Proof, State};

/// The probe's limit where there is room: a large card's context, and its work.
pub const LARGEST_LIMIT: Mib = Mib::new(1536);
/// No context is smaller.
const SMALLEST_LIMIT: Mib = Mib::new(128);
/// The probe tries to pass its limit by this much, and would succeed if the cap did nothing.
const MARGIN: Mib = Mib::new(64);

/// A run of the probe.
#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    pub driver: String,
    pub card: String,
    pub limit: Mib,
    /// The memory cap is proved already, and this one tries to suspend a process.
    pub of_suspension: bool,
}

/// Whether any pod is to be capped.
pub fn is_wanted(state: &State) -> bool {
    state.cap.is_on || state.cap.labels.values().any(|label| state.cap.is_on_with(Some(label)))
}

pub fn driver(state: &State) -> Option<&str> {
    state.survey.as_ref()?.driver_version.as_deref()
}

/// A version's first number.
pub fn release(driver: &str) -> Option<u32> {
    driver.split('.').next()?.parse().ok()
}

/// An earlier library's proof stands until this one has had room for its own.
pub fn standing(state: &State) -> Option<&Proof> {
    state.cap.proof.as_ref().filter(|proof| Some(&*proof.driver) == driver(state))
}

pub fn failure(state: &State) -> Option<&str> {
    state.cap.failure.as_ref().filter(|(version, _)| Some(&**version) == driver(state)).map(|(_, why)| &**why)
}

fn is_untried(state: &State) -> bool {
    standing(state).is_none() && failure(state).is_none()
}

/// The trial that is due, if there is room for it. It never takes what a running pod has booked.
///
/// Pods wait for a driver's first trial, so that one may use their room. Later ones keep out of their way.
pub fn due(state: &State, spec: &GpuNodeSpec) -> Option<Trial> {
    let is_whole =
        |proof: &Proof| proof.limit_holds || !state.compute.is_on || state.compute.failure.is_some();
    let is_settled = (failure(state).is_some() && !state.cap.may_retry)
        || standing(state).is_some_and(|it| it.library == state.cap.library && is_whole(it));
    // With nothing to prove, no CUDA program is run on the node.
    let of_cap = (is_wanted(state) || state.compute.is_on) && !is_settled;
    let driver = driver(state)
        .filter(|_| (of_cap || suspension::needs_proof(state, spec)) && state.has_taken_over())?;
    let rooms = if is_untried(state) { spec.rooms_beside(spec.started()) } else { spec.rooms() };
    let unused = |card: &Card| {
        let sighting = state.survey.as_ref()?.cards.iter().find(|it| it.card.uuid == card.uuid)?;
        Some(sighting.card.capacity_mib - sighting.reading.as_ref()?.used)
    };
    let free = spec
        .cards
        .iter()
        .zip(rooms)
        .filter(|(card, _)| card.slice.is_none())
        .filter_map(|(card, room)| Some((card, (room.free - spec.borrowed(card)).min(unused(card)?))));
    let (card, free) = free.max_by_key(|(_, free)| *free)?;
    let limit = LARGEST_LIMIT.min(free - MARGIN);
    (limit > SMALLEST_LIMIT.max(state.cap.too_small)).then(|| Trial {
        driver: driver.into(),
        card: card.uuid.clone(),
        limit,
        of_suspension: !of_cap,
    })
}

/// Whether new pods are to wait, because the driver's first trial is due or under way.
pub fn is_awaited(state: &State, spec: &GpuNodeSpec) -> bool {
    is_untried(state) && (state.cap.probe_group.is_some() || due(state, spec).is_some())
}

impl Trial {
    /// Whether pods have started, or borrowed, that need its memory. It then ends with no verdict.
    pub fn is_in_the_way(&self, spec: &GpuNodeSpec) -> bool {
        let booked: Mib = spec.started().map(|held| held.on(&self.card) + held.loan(&self.card)).sum();
        spec.card(&self.card).is_none_or(|card| card.capacity_mib - booked < self.limit + MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::api::Reservation;

    use super::*;
    use crate::{
        decide::testing::{NOW, proved, reserved, started, state},
        state::Reading,
    };

    /// The cap is on, and the two cards of 16 GiB are idle.
    fn node(reservations: Vec<Reservation>) -> (State, GpuNodeSpec) {
        let mut state = state([]);
        let cards = state.shared_cards().cloned().collect();
        let survey = state.survey.as_mut().unwrap();
        survey.driver_version = Some("570.1".into());
        for sighting in &mut survey.cards {
            sighting.reading = Some(Reading { at: NOW, ..Default::default() });
        }
        state.cap.is_on = true;
        (state, GpuNodeSpec { cards, reservations, ..Default::default() })
    }

    fn place(state: &State, spec: &GpuNodeSpec) -> Option<(String, u64)> {
        due(state, spec).map(|trial| (trial.card, trial.limit.get()))
    }

    #[test]
    fn the_first_trial_takes_the_room_of_a_pod_that_waits_for_it_and_never_that_of_one_that_runs() {
        let (mut state, mut spec) = node(vec![started("a", 0, 16), started("b", 1, 15), reserved("c", 1, 1)]);
        assert_eq!((place(&state, &spec), is_awaited(&state, &spec)), (Some(("GPU-1".into(), 960)), true));

        state.cap.too_small = Mib::new(960);
        assert_eq!((place(&state, &spec), is_awaited(&state, &spec)), (None, false));
        spec.reservations.remove(0);
        assert_eq!(place(&state, &spec), Some(("GPU-0".into(), 1536)));

        state.survey.as_mut().unwrap().cards[0].reading.as_mut().unwrap().used = Mib::gib(16);
        assert_eq!(place(&state, &spec), None, "a process outside any share has filled the card");
    }

    #[test]
    fn a_later_trial_holds_up_no_pod_and_gives_way_to_one_that_starts() {
        let (mut state, mut spec) = node(vec![reserved("a", 0, 16), started("b", 1, 12)]);
        (state.cap.failure, state.cap.may_retry) = (Some(("570.1".into(), "why".into())), true);
        let trial = due(&state, &spec).unwrap();
        assert!(trial.card == "GPU-1" && !is_awaited(&state, &spec));
        let in_the_way = ["c", "d"].map(|name| {
            spec.reservations.push(started(name, 1, 2));
            trial.is_in_the_way(&spec)
        });
        assert_eq!(in_the_way, [false, true]);
    }

    #[test]
    fn a_proof_and_a_failure_hold_for_one_driver_and_a_new_library_is_probed_without_a_gap() {
        let seen = |proof, failure: Option<&str>| {
            let (mut state, spec) = node(Vec::new());
            (state.cap.proof, state.cap.failure) =
                (proof, failure.map(|driver| (driver.into(), "why".into())));
            (standing(&state).is_some(), due(&state, &spec).is_some(), is_awaited(&state, &spec))
        };
        assert_eq!(seen(Some(proved("570.1", 0)), None), (true, false, false));
        assert_eq!(seen(Some(proved("570.1", 7)), None), (true, true, false));
        assert_eq!(seen(Some(proved("565.1", 0)), None), (false, true, true));
        assert_eq!(seen(None, Some("570.1")), (false, false, false));
        assert_eq!(seen(None, Some("565.1")), (false, true, true));

        let (mut unwanted, spec) = node(Vec::new());
        unwanted.cap.is_on = false;
        assert_eq!(due(&unwanted, &spec), None);
    }
}
