//! Booking shares of the cards' time.

use serde_json::{Value, json};
use vramshare_shared::{
    Fraction, Settings,
    admission::{Admission, Admitted, Proposal, Step},
    api::{Compute, PodRef, Request, Reservation, feature},
    cluster::{Cluster, Outcome},
    explain::{Question, Verdict, Workload, World},
    ledger::{Arrival, Shortfall},
};

use crate::{
    site::{Site, annotated, manifest},
    support::{at, gib, ledger, merge, node, pod},
};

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
          compute is free (pods with no guarantee book 10% together)"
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
    assert!(
        admit(&mut cluster, "a", ["compute", "0.1"], true).warnings[0]
            .contains("those are off or not proved there")
    );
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

fn site(cards: &[u64]) -> Site {
    let mut site = Site::new(&[("a", cards)]).with_every_spelling();
    site.settings.compute_shares = true;
    site.change("a", |spec| _ = spec.agent.features.insert(feature::COMPUTE_SHARES.into()));
    site
}

/// With a container for each size.
fn asking(name: &str, sizes: &[&str], annotations: Value) -> Value {
    let limits: Vec<_> = sizes.iter().map(|size| json!({"vramshare.io/gpu-mem": size})).collect();
    let mut pod = manifest(&limits, annotated(annotations));
    merge(&mut pod, json!({"metadata": {"name": name}}));
    pod
}

fn guaranteed(name: &str, part: &str) -> Value {
    asking(name, &["512Mi"], json!({"vramshare.io/compute": part}))
}

fn cards_for<const N: usize>(site: &mut Site, pods: [Value; N]) -> [String; N] {
    pods.map(|pod| {
        let name = pod["metadata"]["name"].as_str().expect("it has a name").to_owned();
        site.create(pod, &Value::Null).expect("it is admitted");
        site.pass(2);
        site.card_of(&name)
    })
}

#[test]
fn pods_with_no_guarantee_book_a_tenth_between_them_whichever_comes_first() {
    let plain = |name| asking(name, &["1Gi"], json!({}));
    assert_eq!(cards_for(&mut site(&[40]), [guaranteed("hog", "95%"), plain("p")]), ["a0", ""]);
    let pods = [plain("p"), guaranteed("hog", "91%"), plain("q")];
    assert_eq!(cards_for(&mut site(&[40]), pods), ["a0", "", "a0"]);
    let pods = [plain("p"), guaranteed("fair", "90%"), plain("q")];
    assert_eq!(cards_for(&mut site(&[40]), pods), ["a0"; 3]);
}

#[test]
fn a_pod_is_charged_the_larger_of_its_memory_and_its_guarantee() {
    let charges = |sizes: &[&str], part| {
        let admitted = site(&[40]).admit(asking("p", sizes, json!({"vramshare.io/compute": part}))).unwrap();
        let containers = admitted.object["spec"]["containers"].as_array().unwrap().iter();
        json!(containers.map(|it| &it["resources"]["limits"]["vramshare.io/gpu-mem"]).collect::<Vec<_>>())
    };
    assert_eq!(charges(&["512Mi"], "100%"), json!(["40Gi"]));
    assert_eq!(charges(&["1Gi", "2Gi"], "25%"), json!(["10Gi", null]));
    assert_eq!(charges(&["8Gi", "4Gi"], "25%"), json!(["8Gi", "4Gi"]));
}

#[test]
fn the_namespaces_limits_bound_a_guarantee() {
    let mut site = site(&[40]);
    site.label_namespace(json!({"vramshare.io/max-gpu-mem": "10Gi"}));
    let denial = site.denial(guaranteed("p", "30%"));
    assert!(denial.contains("guarantee of 30% of a card's time counts as up to 12 GiB"), "{denial}");

    site.allow_models("*=15Gi");
    assert_eq!(cards_for(&mut site, ["p", "q"].map(|name| guaranteed(name, "25%"))), ["a0", ""]);
    site.quota(json!({"requests.vramshare.io/gpu-mem": "64Gi"}), json!({}));
    assert!(site.warnings(guaranteed("r", "10%")).contains("counts as up to 4 GiB"));
}

#[test]
fn a_pod_that_names_its_node_is_denied_a_charge_that_the_kubelet_would_refuse() {
    let mut site = site(&[40]);
    assert_eq!(cards_for(&mut site, [asking("large", &["39Gi"], json!({}))]), ["a0"]);
    let mut large = site.object("large");
    merge(&mut large, json!({"spec": {"nodeName": "a"}}));
    site.add(large);
    let mut named = guaranteed("p", "50%");
    merge(&mut named, json!({"spec": {"nodeName": "a"}}));
    assert!(site.denial(named).contains("its guarantee counts as 20 GiB"));
}

#[test]
fn critical_pods_keep_apart_while_there_is_room_and_need_a_guarantee() {
    let critical = |name| {
        asking(name, &["1Gi"], json!({"vramshare.io/compute": "30%", "vramshare.io/latency": " Critical"}))
    };
    let mut site = site(&[16, 16]);
    let [p, q, r] = cards_for(&mut site, ["p", "q", "r"].map(critical));
    assert!(p != q && !q.is_empty() && !r.is_empty() && site.reservation("p").compute.critical);

    let mut denial = |latency| site.denial(asking("s", &["1Gi"], json!({"vramshare.io/latency": latency})));
    assert!(denial("critical").contains("add vramshare.io/compute"));
    assert!(denial("low").contains("write \"critical\" or \"normal\""));
}

#[test]
fn hamis_high_priority_is_critical_within_its_cores() {
    let admit = |priority, cores| {
        let limits = json!({"nvidia.com/gpumem": "1024", "nvidia.com/gpucores": cores, "nvidia.com/priority": priority});
        let admitted = site(&[16]).admit(manifest(&[limits], json!({}))).unwrap();
        let is_warned = admitted.warnings.iter().any(|it| it.contains("nvidia.com/priority"));
        (admitted.booking.unwrap().request.compute.critical, is_warned)
    };
    assert_eq!(
        [admit("0", "30"), admit("1", "30"), admit("0", "0")],
        [(true, false), (false, false), (false, true)]
    );
}

#[test]
fn a_guarantee_goes_to_a_card_that_its_namespace_can_afford() {
    let mut site = site(&[40, 16]);
    site.label_namespace(json!({"vramshare.io/max-gpu-mem": "8Gi"}));
    assert_eq!(cards_for(&mut site, [guaranteed("p", "50%")]), ["a1"]);

    site.label_namespace(json!({}));
    site.quota(
        json!({"requests.vramshare.io/gpu-mem": "20Gi"}),
        json!({"requests.vramshare.io/gpu-mem": "8Gi"}),
    );
    let spread =
        asking("q", &["1Gi"], json!({"vramshare.io/compute": "40%", "vramshare.io/policy": "spread"}));
    assert_eq!(cards_for(&mut site, [spread]), ["a1"]);
}

/// The webhook can still see a quota that has been raised by the time that Kubernetes checks it.
#[test]
fn a_pod_over_its_quota_is_not_kept_to_small_cards_on_which_it_costs_the_same() {
    let mut site = site(&[16, 4]);
    site.quota(json!({"requests.vramshare.io/gpu-mem": "1Gi"}), json!({}));
    let pod = asking("p", &["3Gi"], json!({"vramshare.io/compute": "10%", "vramshare.io/policy": "spread"}));
    assert_eq!(cards_for(&mut site, [pod]), ["a0"]);
}

#[test]
fn explain_counts_the_guarantees_of_a_workload_against_the_quota() {
    let verdict = |replicas| {
        let mut site = site(&[40, 15]);
        site.quota(json!({"requests.vramshare.io/gpu-mem": "16Gi"}), json!({}));
        let mut pod = guaranteed("p", "40%");
        merge(
            &mut pod,
            json!({"metadata": {"namespace": "ns", "annotations": {"vramshare.io/policy": "spread"}}}),
        );
        let (object, gang, unknown_fields) = Default::default();
        let (kind, name, pod) = ("Job".into(), "p".into(), crate::support::object(pod));
        let workloads =
            vec![Workload { kind, name, replicas: Some(replicas), pod, object, gang, unknown_fields }];
        let world = World { index: site.cluster, settings: site.settings, tenant: None };
        world.answer(Question { workloads, ..Default::default() }, at(9)).remove(0).verdict
    };
    assert_eq!([1, 3].map(verdict), [Verdict::Fits, Verdict::Denied]);
}
