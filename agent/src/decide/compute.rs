//! Which pods take turns on their cards, and on what terms.

use vramshare_shared::{
    Fraction,
    api::{Reservation, feature},
    text::digest,
};
use vramshare_turns::Terms;

use super::proof;
use crate::state::{LocalPod, State};

/// A guarantee holds only if the card's other pods take turns too, so every pod does, unless it has nobody to wait for.
/// One that was admitted with a compute share keeps it when the setting is turned off.
pub fn terms(state: &State, pod: &LocalPod, held: &Reservation) -> Option<Terms> {
    let compute = pod.wants.as_ref()?.request.compute;
    let takes_turns =
        compute.limit.is_some() || (!held.exclusive && (state.compute.is_on || !compute.is_none()));
    takes_turns.then(|| Terms {
        pod: digest([pod.uid.as_str()]),
        guarantee: compute.booked().millionths().into(),
        limit: compute.limit.unwrap_or(Fraction::ONE).millionths().into(),
        is_critical: compute.critical,
    })
}

pub fn feature(state: &State) -> Option<&'static str> {
    let is_proved = proof::standing(state).is_some_and(|proof| proof.limit_holds);
    let is_ready = obstacle(state).is_none() && state.cap.folder_problem.is_none();
    (state.compute.is_on && is_proved && is_ready).then_some(feature::COMPUTE_SHARES)
}

/// Why no pod is to take turns, and the fix. Until a proof has failed they do, so that a later neighbour's guarantee holds.
pub fn obstacle(state: &State) -> Option<String> {
    if state.compute.is_noexec {
        return Some(
            "compute shares are not offered, as agent.stateDir is mounted noexec; choose another folder"
                .into(),
        );
    }
    let of_limit = state.compute.failure.as_deref().filter(|_| proof::standing(state).is_some());
    Some(format!(
        "compute shares failed their proof on driver {}, so they are not offered: {}; restart the agent to try again",
        proof::driver(state)?,
        proof::failure(state).or(of_limit)?.replace("; ", ", ")
    ))
}

/// The obstacle, unless the memory cap reports the same cause.
pub fn problem(state: &State) -> Option<String> {
    obstacle(state).filter(|_| state.compute.is_on && super::cap::problem(state).is_none())
}

#[cfg(test)]
mod tests {
    use vramshare_shared::api::{Compute, Request};

    use super::*;
    use crate::{
        decide::testing::{gib, pod, proved, started, state},
        state::Proof,
    };

    #[test]
    fn every_pod_takes_turns_but_one_that_is_alone_on_its_card_with_no_limit() {
        let terms = |is_on, exclusive, limit| {
            let mut state = state([]);
            state.compute.is_on = is_on;
            let request = Request { compute: Compute::new(None, Fraction::from_millionths(limit)), ..gib(1) };
            terms(&state, &pod("p", request), &Reservation { exclusive, ..started("p", 0, 1) })
                .map(|terms| terms.limit)
        };
        assert_eq!(
            [terms(true, false, 0), terms(true, true, 0), terms(false, false, 0)],
            [Some(1_000_000), None, None]
        );
        assert_eq!([terms(true, true, 400_000), terms(false, false, 400_000)], [Some(400_000); 2]);
    }

    #[test]
    fn shares_are_offered_only_where_a_limit_has_held() {
        let mut state = state([]);
        (state.compute.is_on, state.survey.as_mut().unwrap().driver_version) = (true, Some("570.1".into()));
        assert_eq!((feature(&state), obstacle(&state)), (None, None));
        state.cap.proof = Some(proved("570.1", 0));
        assert_eq!(feature(&state), Some(feature::COMPUTE_SHARES));
        state.cap.proof = Some(Proof { limit_holds: false, ..proved("570.1", 0) });
        state.compute.failure = Some("it got 99%".into());
        assert!(feature(&state).is_none() && problem(&state).unwrap().contains("not offered: it got 99%"));
    }
}
