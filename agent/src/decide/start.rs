//! Whether a pod that the kubelet asks about may start, on which cards, and when the kubelet may go on.

use std::{collections::HashSet, time::Duration};

use itertools::Itertools;
use jiff::Timestamp;
use vramshare_shared::{
    api::{Card, GpuNodeSpec, Reservation, feature},
    ledger::{Arrival, Shortfall},
    names::label,
    steering::{
        ON_THEIR_WAY,
        arrival::{self, Gate, Starting},
        timing::LATE,
    },
    text::quote,
};

use crate::state::{LocalPod, State};

/// The kubelet has a watch of its own on the Node.
const WATCH_LAG: Duration = Duration::from_millis(100);

/// The pod as the ledger is to see it, or why it may have no card. `adopts` lets in pods that the webhook never saw.
pub fn vet(pod: &LocalPod, adopts: bool) -> Result<Arrival, String> {
    let (Some(wants), Some(arrival), true) = (&pod.wants, pod.arrival(), pod.id().is_some() || adopts) else {
        return Err(format!(
            "the pod did not pass through the vramshare webhook; run `kubectl label namespace {} {}=true` and create it \
             again",
            pod.namespace,
            label::ENABLED
        ));
    };
    // Whether the last two work here shows when they are handed over.
    let is_known = |needed: &str| {
        feature::ALL.contains(&needed) || [feature::MEMORY_CAP, feature::COMPUTE_SHARES].contains(&needed)
    };
    let lacking = wants.request.requires.iter().find(|needed| !is_known(needed));
    match lacking {
        // It runs already, as after a rollback, and keeps what it has.
        _ if pod.is_admitted => Ok(arrival),
        _ if wants.has_unreadable_ticket => {
            Err("the pod's ticket is from a newer vramshare, or damaged; create the pod again".into())
        }
        Some(needed) => {
            Err(format!("the pod requires the feature {}; upgrade this node's agent", quote(needed)))
        }
        None => Ok(arrival),
    }
}

/// Starts the pod's reservation. One that `has_nothing` yet does not get a card that failed after it was started ahead.
pub fn start(
    spec: &mut GpuNodeSpec,
    state: &State,
    arrival: &Arrival,
    has_nothing: bool,
    now: Timestamp,
) -> Result<Reservation, Shortfall> {
    if has_nothing {
        spec.drop_if_failed(&arrival.pod.uid);
    }
    let queued = state.pods.iter().filter(|pod| !(pod.is_admitted || pod.is_terminating || pod.is_finished));
    arrival::start(spec, arrival, &queued.filter_map(LocalPod::arrival).collect_vec(), now)
}

/// Whether a write for this pod could soon serve more: fresh reservations lack their pods, and those may still be bound.
pub fn expects_company(state: &State, arrival: &Arrival, now: Timestamp) -> bool {
    let Some(spec) = state.spec().filter(|spec| spec.started_by(&arrival.pod.uid).is_none()) else {
        return false;
    };
    let is_due = |held: &&Reservation| {
        !held.is_started() && !held.is_withdrawn() && now.duration_since(held.at.0) < LATE
    };
    let due: HashSet<_> = spec.reservations.iter().filter(is_due).map(|held| held.id.as_str()).collect();
    let here = state.pods.iter().filter(|pod| pod.id().is_some_and(|id| due.contains(id)));
    here.count() < due.len().min(ON_THEIR_WAY)
}

/// The cards of a reservation, unless one has left the node.
pub fn cards_of(state: &State, held: &Reservation) -> Option<Vec<Card>> {
    // The ledger may have been deleted this very moment.
    let known = state.spec().into_iter().flat_map(|spec| &spec.cards).chain(state.shared_cards());
    let cards = known.filter(|card| held.cards.contains_key(&card.uuid)).unique_by(|card| &card.uuid);
    Some(cards.cloned().collect_vec()).filter(|cards| cards.len() == held.cards.len())
}

/// Whether the kubelet may go on with a pod whose reservation has started.
pub fn gate(state: &State, node: &str, pod: &LocalPod, held: &Reservation) -> Gate {
    let Some((pod, wants)) = state.pods.get(&pod.uid).and_then(|pod| Some((pod, pod.wants.as_ref()?))) else {
        return Gate::Open;
    };
    let Some(id) = pod.id() else { return Gate::Open };
    // Pods that are bound and have no room do not count: the kubelet has yet to get to them.
    let counted = state
        .pods
        .iter()
        .filter(|it| !it.is_finished && (it.is_admitted || it.uid == pod.uid || is_started(state, it)));
    let starting = Starting {
        id,
        terms: &wants.terms,
        held,
        is_annotated: wants.noted_node.as_deref() == Some(node)
            && wants.noted_uuids.iter().sorted().eq(held.cards.keys()),
        charged: counted.flat_map(|pod| &pod.wants).map(|wants| wants.charged).sum(),
    };
    Gate::of(&starting, node, &state.facts)
}

fn is_started(state: &State, pod: &LocalPod) -> bool {
    state.spec().is_some_and(|spec| spec.started_by(&pod.uid).is_some())
}

/// How long the kubelet may yet need to see the Node's last change.
pub fn kubelet_lag(state: &State, now: Timestamp) -> Duration {
    // A time in the future means that the clock was set back.
    let since = state.steered_at.and_then(|at| now.duration_since(at).try_into().ok());
    since.map_or(Duration::ZERO, |since| WATCH_LAG.saturating_sub(since))
}

#[cfg(test)]
mod tests {
    use vramshare_shared::api::Request;

    use super::*;
    use crate::decide::testing::{NOW, gib, pod, pod_with, reserved, started, state, ticket};

    #[test]
    fn a_new_pod_that_this_agent_would_serve_wrongly_is_refused_and_a_running_one_is_not() {
        let mut newer = ticket("p", gib(4));
        newer["version"] = 2.into();
        let needy = pod("p", Request { requires: ["time-travel".into()].into(), ..gib(4) });
        for (pod, why) in
            [(pod_with(&newer), "from a newer vramshare"), (needy, "requires the feature \"time-travel\"")]
        {
            assert!(vet(&pod, false).unwrap_err().contains(why));
            assert_eq!(vet(&LocalPod { is_admitted: true, ..pod }, false).unwrap().id.as_deref(), Some("p"));
        }
        assert!(
            vet(&pod("p", Request { requires: [feature::EXCLUSIVE.into()].into(), ..gib(4) }), false).is_ok()
        );
    }

    #[test]
    fn the_pods_that_queue_behind_are_started_in_the_same_write() {
        let state = state(["first", "behind"].map(|name| pod(name, gib(4))));
        let reservations = ["first", "behind", "unbound"].map(|name| reserved(name, 0, 4)).into();
        let mut spec = GpuNodeSpec {
            cards: state.shared_cards().cloned().collect(),
            reservations,
            ..Default::default()
        };
        start(&mut spec, &state, &pod("first", gib(4)).arrival().unwrap(), true, NOW).unwrap();
        assert!(spec.reservations.iter().map(Reservation::is_started).eq([true, true, false]));
    }

    #[test]
    fn a_start_waits_only_for_fresh_reservations_and_for_no_more_pods_than_can_be_on_their_way() {
        let waits = |bound: u8, reservations: u8, now| {
            let mut state = state((0..bound).map(|number| pod(&number.to_string(), gib(1))));
            let reservations = (0..reservations).map(|number| reserved(&number.to_string(), 0, 1)).collect();
            let spec = GpuNodeSpec { reservations, ..Default::default() };
            state.ledger = Some(vramshare_shared::api::GpuNode::new("a", spec));
            expects_company(&state, &pod("0", gib(1)).arrival().unwrap(), now)
        };
        assert!(waits(1, 2, NOW) && waits(3, 9, NOW));
        assert!(!waits(1, 1, NOW) && !waits(4, 9, NOW) && !waits(1, 2, NOW + LATE));
    }

    /// For a pod on card 1.
    fn gate_of(unplanned: bool, invitation: Option<&str>, noted: &str) -> Gate {
        let mut pod = pod("p", gib(4));
        let wants = pod.wants.as_mut().unwrap();
        (wants.noted_node, wants.noted_uuids) = (Some("a".into()), vec![noted.into()]);
        let mut state = state([pod.clone()]);
        state.facts.labels.extend(invitation.map(|value| (label::invited("p"), value.into())));
        gate(&state, "a", &pod, &Reservation { unplanned, ..started("p", 1, 4) })
    }

    #[test]
    fn the_gate_opens_for_a_term_that_stays_and_for_true_annotations() {
        assert_eq!(gate_of(false, None, "GPU-1"), Gate::Shut);
        assert_eq!(gate_of(false, Some("true"), "GPU-1"), Gate::Open);
        assert_eq!(gate_of(false, Some("true"), "GPU-0"), Gate::Unconfirmed);
        assert_eq!(
            gate_of(true, Some("true"), "GPU-1"),
            Gate::Unconfirmed,
            "the invitation may be on its way out"
        );
        assert_eq!(gate_of(true, Some(label::CONFIRMED), "GPU-1"), Gate::Open);
    }

    #[test]
    fn the_kubelet_gets_a_moment_to_see_a_change_of_its_node() {
        let (state, moment) = (State { steered_at: Some(NOW), ..state([]) }, Duration::from_millis(40));
        let lags = [NOW + moment, NOW + 3 * moment, NOW - moment].map(|now| kubelet_lag(&state, now));
        assert_eq!(lags, [WATCH_LAG - moment, Duration::ZERO, Duration::ZERO]);
    }
}
