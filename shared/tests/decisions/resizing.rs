//! Which new sizes are booked, and what the pod is told.

use serde_json::{Value, json};
use vramshare_shared::{Mib, admission::vet_resize};

use crate::{
    site::{Site, annotated, manifest},
    support::{admitted, gib, merge},
};

const QUOTA: &str = "requests.vramshare.io/gpu-mem";

fn size(size: &str) -> Value {
    annotated(json!({"vramshare.io/gpu-mem-request": size}))
}

/// `p` and `q` have 1 GiB each, on nodes of their own.
fn site() -> Site {
    let mut site = Site::new(&[("a", &[16]), ("b", &[16])]).with_loans();
    site.run("p", "a0", gib(1), json!({}));
    site.run("q", "b0", gib(1), json!({}));
    site
}

fn answer(site: &mut Site, patch: Value) -> String {
    site.patch("p", patch);
    site.pass(3);
    site.resized["p"].clone()
}

#[test]
fn growth_waits_for_room_on_the_pods_own_card_and_is_booked_before_it_is_in_force() {
    let mut site = site();
    site.run("neighbour", "a0", gib(12), json!({}));
    assert_eq!(
        answer(&mut site, size("6Gi")),
        "Deferred 6 GiB: it needs 5 GiB more, and card a/0 has 3 GiB free"
    );
    site.end("neighbour");
    assert!(answer(&mut site, json!({})).starts_with("InProgress 6 GiB: "));
    assert_eq!(site.cluster.node("a").unwrap().rooms[0].free, Mib::gib(10));
    site.change("a", |spec| {
        spec.reservations[0].cards =
            vramshare_shared::api::Shares::from_iter([("GPU-a0".into(), Mib::gib(6))])
    });
    assert_eq!(answer(&mut site, json!({})), "Resized 6 GiB: it is in force");

    assert_eq!(answer(&mut site, size("2Gi")), "InProgress 2 GiB: it waits until the pod uses 2 GiB or less");
    assert_eq!(site.cluster.node("a").unwrap().rooms[0].free, Mib::gib(10));
    site.patch("p", json!({"metadata": {"annotations": null}}));
    site.pass(2);
    assert_eq!(site.reservation("p").resizing(), None);
}

#[test]
fn two_pods_cannot_both_take_the_last_of_a_quota_and_a_new_pod_cannot_take_it_again() {
    let mut site = site();
    site.quota(json!({QUOTA: "8Gi"}), json!({QUOTA: "2Gi"}));
    site.patch("q", size("6Gi"));
    assert!(answer(&mut site, size("6Gi")).starts_with("InProgress"));
    assert_eq!(site.resized["q"], format!("Deferred 6 GiB: the quota ns/q has 1 GiB of {QUOTA} left"));
    let new = |size| manifest(&[json!({"vramshare.io/gpu-mem": size})], json!({}));
    assert!(site.denial(new("2Gi")).contains("have grown by 5 GiB"));
    assert!(site.admit(new("1Gi")).is_ok());
    site.quota(json!({QUOTA: "12Gi"}), json!({QUOTA: "2Gi"}));
    site.pass(3);
    assert_eq!(site.reservation("q").resizing(), Some(Mib::gib(6)));
}

#[test]
fn a_size_that_can_never_be_had_books_nothing_and_says_why() {
    let why = |prepare: fn(&mut Site), text| {
        let mut site = site();
        prepare(&mut site);
        let answer = answer(&mut site, size(text));
        assert!(answer.starts_with("Infeasible") && site.reservation("p").resizing().is_none(), "{answer}");
        answer
    };
    assert!(why(|_| {}, "17Gi").ends_with("card a/0 has 16 GiB"));
    assert!(why(|_| {}, "lots").contains("write a size"));
    assert!(
        why(|it| it.label_namespace(json!({"vramshare.io/max-gpu-mem": "4Gi"})), "5Gi")
            .contains("max-gpu-mem")
    );
    assert!(
        why(|it| it.quota(json!({"requests.aliyun.com/gpu-mem": "9"}), json!({})), "5Gi")
            .contains("would not count")
    );
    assert!(
        why(|it| it.patch("p", json!({"metadata": {"labels": {"kueue.x-k8s.io/podset": "m"}}})), "5Gi")
            .contains("Kueue")
    );
    assert!(
        why(|it| it.change("a", |spec| spec.reservations[0].fixed = true), "5Gi").contains("create it again")
    );
    assert!(why(|it| it.change("a", |spec| spec.agent.features.clear()), "5Gi").contains("upgrade it"));
}

#[test]
fn an_update_is_denied_only_for_what_it_changes() {
    let mut site = site();
    site.label_namespace(json!({"vramshare.io/max-gpu-mem": "8Gi"}));
    let limit = |size: &str| annotated(json!({"vramshare.io/gpu-mem-limit": size}));
    let mut old = json!(admitted("p", gib(2), None, Mib::gib(2)));
    merge(&mut old, limit("4Gi"));
    let is_allowed = |patch| {
        let mut new = old.clone();
        merge(&mut new, patch);
        vet_resize(&site.cluster, &new, &old).is_ok()
    };
    assert_eq!([size("6Gi"), limit("8Gi"), json!({})].map(is_allowed), [true; 3]);
    assert_eq!([size("9Gi"), size("6"), size("0"), limit("1Gi"), limit("9Gi")].map(is_allowed), [false; 5]);
}
