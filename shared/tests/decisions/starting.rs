//! The agent's last word.

use vramshare_shared::{
    Mib,
    api::{Amount, Fault, FaultReason, GpuNodeSpec, PodRef, Request, Reservation, Shares},
    ledger::{Arrival, Shortfall, Started},
};

use crate::support::{at, gib, ledger};

/// Two cards of 16 GiB, with these reservations: id, card and GiB, oldest first.
fn stored(reserved: &[(&str, u32, u64)]) -> GpuNodeSpec {
    let mut spec = ledger("a", &[16, 16]).spec;
    for (second, (id, card, size)) in (0..).zip(reserved) {
        spec.reservations.push(Reservation::new(
            id,
            "ns",
            Shares::from_iter([(format!("GPU-a{card}"), Mib::gib(*size))]),
            at(second),
        ));
    }
    spec
}

fn arrival(id: &str, uid: &str, size: u64) -> Arrival {
    let pod = PodRef { name: uid.into(), uid: uid.into() };
    Arrival { id: Some(id.into()), namespace: "ns".into(), pod, request: gib(size), hint: vec![] }
}

/// Reservations whose ids begin with "bound" belong to pods that are bound to the node.
fn start(spec: &mut GpuNodeSpec, id: &str, uid: &str, size: u64) -> Result<Started, Shortfall> {
    spec.start(&arrival(id, uid, size), |held| held.id.starts_with("bound"), at(99))
}

#[test]
fn a_pod_gets_the_card_reserved_for_it_every_time_it_asks() {
    let mut spec = stored(&[("other", 0, 4), ("mine", 1, 4)]);
    let first = start(&mut spec, "mine", "u", 4).unwrap();
    assert!(first.reservation.cards.keys().eq(["GPU-a1"]));
    assert_eq!(start(&mut spec, "mine", "u", 4), Ok(first));
    assert_eq!(spec.reservations.len(), 2);
}

#[test]
fn a_second_pod_with_the_same_ticket_is_booked_apart() {
    let mut spec = stored(&[("mine", 0, 10)]);
    start(&mut spec, "mine", "first", 10).unwrap();
    let copy = start(&mut spec, "mine", "copy", 10).unwrap().reservation;
    assert_ne!(copy.id, "mine");
    assert!(copy.cards.keys().eq(["GPU-a1"]));
}

#[test]
fn a_pod_without_a_reservation_displaces_only_what_it_must() {
    let mut spec = stored(&[("bound", 1, 16), ("older", 0, 6), ("younger", 0, 6)]);
    assert_eq!(start(&mut spec, "late", "u", 10).unwrap().displaced, ["younger"]);
    let before = spec.clone();
    let refusal = start(&mut spec, "later", "v", 7);
    assert_eq!(refusal, Err(Shortfall::Full { fitting: 0, free: Mib::gib(6), index: Default::default() }));
    assert_eq!(spec, before);
}

#[test]
fn a_reservation_on_a_failed_or_overbooked_card_is_not_honoured() {
    let mut failed = stored(&[("mine", 0, 4)]);
    failed.cards[0].fault = Some(Fault::new(FaultReason::Unhealthy, "Xid 79"));
    assert!(start(&mut failed, "mine", "u", 4).unwrap().reservation.cards.keys().eq(["GPU-a1"]));

    let mut edited = stored(&[("x", 0, 10), ("y", 0, 10), ("bound", 1, 10)]);
    assert!(start(&mut edited, "x", "x", 10).is_ok());
    assert!(start(&mut edited, "y", "y", 10).is_err());
}

#[test]
fn starting_ahead_of_the_kubelet_saves_the_later_write_and_claims_nothing() {
    let mut spec = stored(&[("mine", 0, 4), ("on-failed-card", 1, 4)]);
    spec.cards[1].fault = Some(Fault::new(FaultReason::Unhealthy, "Xid 79"));
    let before = spec.clone();
    assert_eq!(spec.start_reserved(&arrival("unreserved", "a", 4)), None);
    assert_eq!(spec.start_reserved(&arrival("on-failed-card", "b", 4)), None);
    assert_eq!(spec, before);

    let ahead = spec.start_reserved(&arrival("mine", "u", 4)).cloned().unwrap();
    let written = spec.clone();
    assert_eq!(start(&mut spec, "mine", "u", 4).unwrap().reservation, ahead);
    assert_eq!(spec, written);
}

#[test]
fn a_card_that_fails_after_a_start_ahead_is_not_handed_over() {
    let mut spec = stored(&[("sound", 0, 4), ("unlucky", 1, 4)]);
    for id in ["sound", "unlucky"] {
        spec.start_reserved(&arrival(id, id, 4)).unwrap();
    }
    spec.cards[1].fault = Some(Fault::new(FaultReason::Unhealthy, "Xid 79"));
    for id in ["sound", "unlucky"] {
        spec.drop_if_failed(id);
        let held = start(&mut spec, id, id, 4).unwrap().reservation;
        assert!(held.id == id && held.cards.keys().eq(["GPU-a0"]));
    }
    assert_eq!(spec.reservations.len(), 2);
}

#[test]
fn a_lower_priority_is_displaced_before_a_younger_reservation() {
    let mut spec = stored(&[("bound", 1, 16), ("older", 0, 6), ("younger", 0, 6)]);
    spec.reservations[2].priority = 1000;
    assert_eq!(start(&mut spec, "late", "u", 10).unwrap().displaced, ["older"]);
}

#[test]
fn a_card_that_is_held_alone_takes_no_other_pod_when_it_grows() {
    let mut spec = stored(&[("whole", 0, 14), ("bound", 1, 16)]);
    let whole = Arrival { request: Request::of(Amount::Whole), ..arrival("whole", "w", 0) };
    assert!(spec.start_reserved(&whole).unwrap().exclusive);
    assert_eq!(spec.rooms()[0].free, Mib::ZERO);
    assert!(start(&mut spec, "small", "s", 1).is_err());

    // The first release's webhook would book the rest.
    spec.reservations.extend(stored(&[("small", 0, 1)]).reservations);
    assert!(start(&mut spec, "small", "s", 1).is_err());
}

#[test]
fn a_start_is_unplanned_unless_the_pods_reservation_stood() {
    let mut spec = stored(&[("stands", 0, 1), ("withdrawn", 0, 1)]);
    spec.reservations[1].withdrawn_at = Some(spec.reservations[1].at.clone());
    let unplanned =
        ["stands", "withdrawn", "none"].map(|id| start(&mut spec, id, id, 1).unwrap().reservation.unplanned);
    assert_eq!(unplanned, [false, true, true]);
}

#[test]
fn on_a_one_card_node_too_a_pod_that_is_bound_keeps_its_reservation() {
    let mut spec = stored(&[("bound", 0, 6), ("unbound", 0, 6)]);
    spec.cards.truncate(1);
    assert_eq!(start(&mut spec.clone(), "first", "u", 10).unwrap().displaced, ["unbound"]);
    assert!(start(&mut spec, "first", "u", 12).is_err());
}
