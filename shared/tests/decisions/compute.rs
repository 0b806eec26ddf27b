//! Booking shares of the cards' time.

use serde_json::json;
use vramshare_shared::{
    Fraction, Settings,
    admission::{Admission, Admitted, Proposal, Step},
    api::{Compute, PodRef, Request, Reservation, feature},
    cluster::{Cluster, Outcome},
    ledger::{Arrival, Shortfall},
};

use crate::support::{at, gib, ledger, node, pod};

fn cluster() -> Cluster {
    let (mut cluster, mut stored) = (Cluster::default(), ledger("a", &[16, 16]));
    stored.spec.agent.features.insert(feature::COMPUTE_SHARES.into());
    cluster.apply_node(&node("a", json!({})));
    cluster.apply_ledger(stored);
    cluster
}

/// Admits a pod of 1 GiB, and leaves its reservation held.
fn admit(cluster: &mut Cluster, name: &str, annotation: [&str; 2], compute_shares: bool) -> Admitted {
    let settings = Settings { compute_shares, ..Default::default() };
    let container = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": "1Gi"}}});
    let annotations = json!({format!("vramshare.io/{}", annotation[0]): annotation[1]});
    let object = json!(pod(
        name,
        json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}})
    ));
    let mut admission =
        Admission::new(Proposal::read(object, "ns", &settings).expect("it is a pod"), name, false);
    while let Step::Write { .. } = admission.step(cluster, &settings, at(0), None) {
        admission.written(Outcome::Written);
    }
    admission.answer(&settings).expect("it is allowed")
}

fn card(admitted: &Admitted) -> Option<&str> {
    admitted.object["metadata"]["annotations"]["vramshare.io/gpu-index"].as_str()
}

#[test]
fn guarantees_fill_a_card_that_has_memory_to_spare_and_limits_book_nothing() {
    let mut cluster = cluster();
    let pods = [("a", "0.7"), ("b", "0.7"), ("c", "0.3"), ("d", "0.4")]
        .map(|(name, part)| admit(&mut cluster, name, ["compute", part], true));
    assert_eq!(pods.each_ref().map(card), [Some("0"), Some("1"), Some("0"), None]);
    assert_eq!(
        pods[3].warnings,
        [
            "the pod will wait: it needs 1 GiB on one card with at least 40% compute; node a: card 1 has the memory, but only 30% of its \
          compute is not guaranteed to other pods"
        ]
    );
    let limited = admit(&mut cluster, "e", ["compute-limit", "0.9"], true);
    assert!(
        card(&limited).is_some()
            && limited.booking.unwrap().request.requires.contains(feature::COMPUTE_SHARES)
    );
}

#[test]
fn with_the_setting_off_a_pod_is_placed_as_if_it_had_not_asked_and_is_told_so() {
    let mut cluster = cluster();
    for name in ["a", "b", "c"] {
        let admitted = admit(&mut cluster, name, ["compute", "0.7"], false);
        assert!(
            card(&admitted) == Some("0")
                && admitted.warnings[0].starts_with("vramshare.io/compute is not enforced")
        );
        assert_eq!(admitted.booking.unwrap().request, gib(1));
    }
}

#[test]
fn a_guarantee_goes_only_to_a_node_whose_agent_enforces_it() {
    let mut cluster = cluster();
    cluster.apply_ledger(ledger("a", &[16]));
    assert!(admit(&mut cluster, "a", ["compute", "0.1"], true).warnings[0].contains("those are off there"));
}

#[test]
fn the_agent_starts_no_guarantee_beyond_a_card_and_displaces_only_what_is_in_the_way() {
    let request = |percent: u128| Request {
        compute: Compute::new(Fraction::from_millionths(percent * 10_000), None),
        ..gib(1)
    };
    let arrival = |name: &str, percent| Arrival {
        id: Some(name.into()),
        namespace: "ns".into(),
        pod: PodRef { name: name.into(), uid: name.into() },
        request: request(percent),
        hint: Vec::new(),
    };
    let mut spec = ledger("a", &[16]).spec;
    // As the first release would leave the last of them.
    for (second, (name, percent)) in (0..).zip([("timed", 60), ("plain", 0), ("erased", 0)]) {
        let mut held = Reservation::new(name, "ns", spec.shares(&[0], gib(1).amount), at(second));
        held.follow(&request(percent));
        spec.reservations.push(held);
    }
    assert_eq!(spec.start(&arrival("new", 50), |_| false, at(9)).unwrap().displaced, ["timed"]);
    let refusal = spec.start(&arrival("erased", 60), |_| false, at(9)).unwrap_err();
    assert_eq!(
        refusal,
        Shortfall::NoCompute { free: Fraction::from_millionths(500_000).unwrap(), index: Default::default() }
    );
}
