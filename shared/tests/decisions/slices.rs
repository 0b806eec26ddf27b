//! MIG slices, and isolated pods.

use serde_json::{Value, json};
use vramshare_shared::{
    Fraction, Mib,
    api::{PodRef, Slice},
    explain::NamespaceRoom,
    ledger::Arrival,
};

use crate::{
    site::{Site, annotated, manifest},
    support::{at, gib, merge},
};

const ISOLATED: &str = "vramshare.io/isolated";

/// Node `a` has a card of 16 GiB. Node `m` has slices of 20, 10 and 5 GiB, of one A100.
fn site() -> Site {
    let mut site = Site::new(&[("a", &[16]), ("m", &[20, 10, 5])]);
    site.change("m", |spec| {
        for (index, (card, sevenths)) in (0..).zip(spec.cards.iter_mut().zip([3, 2, 1])) {
            let gb = card.capacity_mib.get() / 1024;
            let (profile, part) =
                (format!("{sevenths}g.{gb}gb"), Fraction::from_millionths((gb * 25_000).into()));
            (card.index, card.model) = (0, format!("A100 MIG {profile}"));
            card.slice = part
                .map(|part| Slice { parent: "GPU-m".into(), index, profile, part, caps: Vec::new() })
                .map(Box::new);
        }
    });
    site
}

fn pod(name: &str, limits: Value, annotations: Value) -> Value {
    let mut pod = manifest(&[limits], annotated(annotations));
    merge(&mut pod, json!({"metadata": {"name": name}}));
    pod
}

fn sized(name: &str, gib: u64, annotations: Value) -> Value {
    pod(name, json!({"vramshare.io/gpu-mem": format!("{gib}Gi")}), annotations)
}

fn isolated(name: &str, gib: u64) -> Value {
    sized(name, gib, json!({ISOLATED: "true"}))
}

fn card_for(site: &mut Site, pod: Value) -> String {
    let name = pod["metadata"]["name"].as_str().expect("it has a name").to_owned();
    site.create(pod, &Value::Null).expect("it is admitted");
    site.pass(2);
    site.card_of(&name)
}

fn charge(site: &Site, name: &str) -> Value {
    site.object(name)["spec"]["containers"][0]["resources"]["limits"]["vramshare.io/gpu-mem"].clone()
}

#[test]
fn isolated_pods_get_the_smallest_slice_then_a_whole_card_and_then_wait_under_every_policy() {
    for policy in ["fragmentation", "pack", "spread"] {
        let mut site = site();
        let asks = |name| sized(name, 4, json!({ISOLATED: "True", "vramshare.io/policy": policy}));
        assert_eq!(
            ["p", "q", "r", "s", "t"].map(|name| card_for(&mut site, asks(name))),
            ["m2", "m1", "m0", "a0", ""]
        );
        assert_eq!(["p", "s"].map(|name| charge(&site, name)), ["5Gi", "16Gi"]);
        assert!(
            site.told["t"].starts_with("needs a slice or a card of its own (at least 4 GiB)"),
            "{:?}",
            site.told
        );
        assert_eq!(card_for(&mut site, sized("plain", 1, json!({}))), "");
    }
}

#[test]
fn other_pods_keep_off_the_slices_and_the_agent_holds_them_to_it() {
    let mut site = site();
    assert_eq!([12, 8].map(|gib| card_for(&mut site, sized(&format!("p{gib}"), gib, json!({})))), ["a0", ""]);
    assert_eq!(card_for(&mut site, pod("whole", json!({}), json!({"vramshare.io/cards": "1"}))), "");

    // As a webhook that knows no slices would reserve.
    site.reserve("old", "m2", &gib(1));
    let mut spec = site.cluster.node("m").and_then(|node| node.spec()).cloned().unwrap();
    let pod = PodRef { name: "old".into(), uid: "old".into() };
    let arrival =
        Arrival { id: Some("old".into()), namespace: "ns".into(), pod, request: gib(1), hint: Vec::new() };
    assert!(spec.start(&arrival, |_| false, at(0)).is_err());

    site.cluster.remove_ledger("a");
    assert!(site.denial(sized("p", 1, json!({}))).contains("add the annotation vramshare.io/isolated"));
}

#[test]
fn a_namespace_isolates_every_spelling_and_no_pod_opts_out() {
    let mut site = site().with_every_spelling();
    site.label_namespace(json!({ISOLATED: "true", "vramshare.io/memory-cap": "required"}));
    assert_eq!(
        card_for(
            &mut site,
            pod("half", json!({}), json!({"vramshare.io/fraction": "0.3", ISOLATED: "false"}))
        ),
        "m0"
    );
    assert_eq!(
        card_for(
            &mut site,
            pod("hami", json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "6000"}), json!({}))
        ),
        "m1"
    );
    assert_eq!(card_for(&mut site, pod("kai", json!({}), json!({"gpu-memory": "2000"}))), "m2");
    site.label_namespace(json!({ISOLATED: "yes"}));
    assert!(site.denial(isolated("p", 1)).contains("the namespace's label vramshare.io/isolated"));
}

#[test]
fn ranks_get_whole_cards_since_nccl_cannot_use_slices() {
    let member = |allows| json!({ISOLATED: "true", "vramshare.io/group": "g", "vramshare.io/group-size": "2", "vramshare.io/group-allows": allows});
    let request =
        |allows| site().admit(sized("p", 4, member(allows))).unwrap().booking.unwrap().request.to_string();
    assert_eq!(request("mixed-models"), "1 whole card (at least 4 GiB)");
    assert!(request("shared-cards").starts_with("a slice or a card"));
}

#[test]
fn a_small_quota_is_not_spent_on_the_largest_card_that_a_waiting_pod_might_get() {
    let mut site = site();
    site.label_namespace(json!({"vramshare.io/max-gpu-mem": "12Gi"}));
    assert_eq!(["p", "q", "r"].map(|name| card_for(&mut site, isolated(name, 4))), ["m2", "m1", ""]);
    assert_eq!(charge(&site, "r"), "10Gi");
    assert!(site.denial(isolated("s", 11)).contains("the pod could book 16 GiB"));

    site.label_namespace(json!({}));
    site.quota(
        json!({"requests.vramshare.io/gpu-mem": "15Gi"}),
        json!({"requests.vramshare.io/gpu-mem": "8Gi"}),
    );
    // Only 7 GiB are left now, but the pod may wait for longer than that lasts.
    assert_eq!((card_for(&mut site, isolated("t", 1)), charge(&site, "t")), (String::new(), json!("10Gi")));
}

#[test]
fn nvidias_names_get_slices_of_just_that_profile() {
    let mut site = site().with_every_spelling();
    let asks = |name, profile: &str| pod(name, json!({format!("nvidia.com/mig-{profile}"): "1"}), json!({}));
    assert_eq!(["p", "q"].map(|name| card_for(&mut site, asks(name, "2g.10gb"))), ["m1", ""]);
    assert_eq!(
        site.object("p")["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/mig-2g.10gb"),
        None
    );
    assert!(site.denial(asks("r", "7g.40gb")).contains("1 slice of 7g.40gb, but no card matches"));
    let both = json!({"nvidia.com/mig-1g.5gb": "1", "vramshare.io/gpu-mem": "1Gi"});
    assert!(site.denial(pod("s", both.clone(), json!({}))).contains("keep one of the two"));
    assert!(self::site().denial(pod("s", both, json!({}))).contains("nvidia.com/mig-1g.5gb"));
    site.quota(json!({"requests.nvidia.com/mig-1g.5gb": "1"}), json!({}));
    assert!(site.denial(isolated("t", 1)).contains("cannot count this pod"));
}

#[test]
fn an_urgent_pod_preempts_the_holder_of_a_slice_that_would_do() {
    let mut site = site();
    site.cluster.remove_ledger("a");
    assert_eq!(
        [4, 9, 19].map(|gib| card_for(&mut site, isolated(&format!("p{gib}"), gib))),
        ["m2", "m1", "m0"]
    );
    let mut urgent = isolated("urgent", 15);
    merge(&mut urgent, json!({"spec": {"priority": 100}}));
    site.create(urgent, &Value::Null).unwrap();
    assert_eq!((site.preempt(), site.card_of("urgent")), (vec!["p19".to_owned()], "m0".to_owned()));
}

#[test]
fn a_cordon_of_the_card_closes_all_its_slices_and_a_tenant_is_shown_the_free_ones() {
    let mut site = site();
    site.label_namespace(json!({ISOLATED: "true", "vramshare.io/enabled": "true"}));
    site.run("small", "a0", gib(1), json!({}));
    let largest = |site: &Site| {
        NamespaceRoom::of(&site.cluster, "ns", at(0))
            .models
            .iter()
            .map(|it| it.largest_mib)
            .collect::<Vec<_>>()
    };
    assert_eq!(largest(&site), [5, 10, 0, 20].map(Mib::gib));
    site.label_namespace(
        json!({ISOLATED: "true", "vramshare.io/enabled": "true", "vramshare.io/max-gpu-mem": "12Gi"}),
    );
    assert_eq!(largest(&site), [5, 10, 0, 0].map(Mib::gib), "no part of a slice can be had");
    site.change("m", |spec| _ = spec.cordoned.insert("GPU-m".into()));
    assert_eq!((largest(&site), card_for(&mut site, isolated("p", 1))), (vec![Mib::ZERO; 4], String::new()));
}

#[test]
fn a_pod_that_names_a_slice_and_is_not_isolated_is_told_so() {
    let denial = site().denial(sized("p", 4, json!({"vramshare.io/models": "2g.10gb"})));
    assert!(
        denial.contains("every matching card is a MIG slice; to get one, add the annotation"),
        "{denial}"
    );
    let denial = site().denial(sized("p", 4, json!({ISOLATED: "true", "vramshare.io/models": "H100"})));
    assert!(denial.contains("no card matches; the cluster has"), "{denial}");
}
