//! Which model a pod gets, and which its namespace may have.

use serde_json::{Value, json};
use vramshare_shared::{Mib, explain::NamespaceRoom};

use crate::{
    site::{Site, annotated, manifest, priority},
    support::{at, gib, merge},
};

fn site() -> Site {
    Site::of_models(&[
        ("a", "NVIDIA A100", &[40; 2]),
        ("b", "Tesla T4", &[16; 2]),
        ("c", "Tesla V100", &[16]),
    ])
}

fn pod(name: &str, size: u64, mut patch: Value) -> Value {
    merge(&mut patch, json!({"metadata": {"name": name}}));
    manifest(&[json!({"vramshare.io/gpu-mem": format!("{size}Gi")})], patch)
}

/// The node that it gets, or "" if it waits.
fn place(site: &mut Site, name: &str, size: u64) -> String {
    site.create(pod(name, size, json!({})), &Value::Null).expect("it is admitted");
    site.pass(2);
    site.card_of(name).chars().take(1).collect()
}

#[test]
fn notebooks_take_the_common_small_cards_first_though_a_large_one_is_in_use() {
    let mut site = site();
    site.run("server", "a0", gib(20), json!({}));
    assert_eq!((0..7).map(|n| place(&mut site, &format!("n{n}"), 8)).collect::<String>(), "bbbbcca");
}

#[test]
fn a_namespace_is_kept_to_its_models_and_a_pod_that_none_of_them_can_hold_is_denied() {
    let mut site = site();
    site.allow_models("v100");
    assert_eq!([place(&mut site, "x", 16), place(&mut site, "y", 1)], ["c", ""]);
    for wrong in [pod("z", 20, json!({})), pod("z", 1, annotated(json!({"vramshare.io/models": "T4"})))] {
        let denial = site.denial(wrong);
        assert!(denial.contains("namespace") && denial.to_lowercase().contains("v100"), "{denial}");
    }
}

#[test]
fn a_quota_of_a_model_holds_for_a_burst_and_its_waiter_starts_when_some_is_free() {
    let mut site = site();
    site.allow_models("A100=50Gi");
    ["x", "y", "z"].into_iter().for_each(|name| site.create(pod(name, 20, json!({})), &Value::Null).unwrap());
    site.pass(2);
    assert_eq!(["x", "y", "z"].map(|name| site.runs(name)), [true, true, false]);
    assert!(site.told["z"].contains("10 GiB left of its quota of NVIDIA A100"), "{:?}", site.told);
    site.end("x");
    site.pass(2);
    assert!(site.runs("z"));
}

#[test]
fn a_pod_over_one_quota_goes_to_another_model_and_one_over_all_of_it_is_denied() {
    let mut site = site();
    site.allow_models("T4=8Gi, A100=24Gi");
    assert_eq!([place(&mut site, "x", 8), place(&mut site, "y", 8)], ["b", "a"]);
    let denial = site.denial(pod("z", 30, json!({})));
    assert!(denial.contains("vramshare.io/models allows 24 GiB"), "{denial}");
}

#[test]
fn no_priority_takes_a_namespace_past_its_quota() {
    let mut site = site();
    site.allow_models("V100=8Gi");
    site.run("own", "c0", gib(8), priority(9));
    site.run("theirs", "c0", gib(8), json!({"metadata": {"namespace": "other"}}));
    site.change("c", |spec| spec.reservations[1].namespace = "other".into());
    site.create(pod("urgent", 8, priority(5)), &Value::Null).unwrap();
    assert!(site.preempt().is_empty() && !site.runs("urgent"));
}

#[test]
fn a_slip_in_the_annotation_lifts_no_quota() {
    let mut site = site();
    site.wait("earlier", gib(1), json!({}));
    site.allow_models("A100=80");
    site.pass(2);
    assert!(!site.runs("earlier"));
    assert!(site.denial(pod("x", 1, json!({}))).contains("the namespace's annotation vramshare.io/models"));
}

#[test]
fn a_tenants_room_is_what_the_cards_and_its_quotas_leave() {
    let mut site = site();
    site.allow_models("T4, A100=30Gi");
    site.run("x", "a0", gib(20), json!({}));
    site.run("y", "b0", gib(10), json!({}));
    let room = NamespaceRoom::of(&site.cluster, "ns", at(0));
    let rows: Vec<_> =
        room.models.iter().map(|it| (it.model.as_str(), it.largest_mib, it.free_mib)).collect();
    assert_eq!(rows, [("Tesla T4", Mib::gib(16), Mib::gib(22)), ("NVIDIA A100", Mib::gib(10), Mib::gib(10))]);
}
