//! Which pods take turns on their cards, and on what terms.

use vramshare_shared::{
    Fraction,
    api::{Reservation, feature},
    text::digest,
};
use vramshare_turns::Terms;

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
    })
}

pub fn feature(state: &State) -> Option<&'static str> {
    let is_ready = state.compute.problem.is_none() && state.cap.folder_problem.is_none();
    (state.compute.is_on && is_ready).then_some(feature::COMPUTE_SHARES)
}

#[cfg(test)]
mod tests {
    use vramshare_shared::api::{Compute, Request};

    use super::*;
    use crate::decide::testing::{gib, pod, started, state};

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
}
