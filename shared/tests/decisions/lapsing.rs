//! Room that is held for a pod that does not start: its reason, and its deadline.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};
use vramshare_shared::{plan::Planner, steering::Delay};

use crate::{
    site::{Site, priority},
    support::{ABSENT, at, gib, object},
};

fn untried(priority: i32) -> Value {
    json!({"spec": {"schedulerName": ABSENT, "priority": priority}})
}

/// As when its bind is denied each time.
fn failing() -> Value {
    json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulerError"}]}})
}

/// The pod `p` has the only card.
fn reserved(patch: Value) -> Site {
    let mut site = Site::new(&[("a", &[16])]);
    site.reserve("p", "a0", &gib(16));
    site.wait("p", gib(16), patch);
    site
}

fn freed_at(site: &mut Site) -> i64 {
    while site.runs("p") {
        site.pass(1);
        assert!(site.second < 1000, "it is held for ever");
    }
    site.second
}

fn delay(site: &Site) -> Option<Delay> {
    let pod = site.cluster.pods().get("p").expect("it is there");
    Delay::of(&site.cluster, pod, at(site.second)).map(|(delay, _)| delay)
}

#[test]
fn a_pod_that_no_scheduler_tries_yields_its_room_whatever_its_priority_and_is_told_why() {
    let mut site = reserved(untried(1000));
    site.wait("ordinary", gib(4), priority(0));
    assert_eq!(freed_at(&mut site), 13);
    site.pass(2);
    assert!(site.runs("ordinary"));
    site.end("ordinary");
    site.pass(1000);
    assert!(!site.runs("p") && site.claims().is_empty());
    assert_eq!(site.told["p"], "no scheduler has tried it; check that a scheduler named \"absent\" runs");
    assert_eq!(delay(&site), Some(Delay::NotTried));

    site.patch("p", failing());
    site.pass(1);
    assert!(site.runs("p"), "a scheduler has come");
}

#[test]
fn with_nobody_waiting_a_reservation_is_explained_and_lapses_after_two_minutes_under_any_leader() {
    for (patch, words, kind) in [
        (untried(0), "no scheduler has tried it", Delay::NotTried),
        (failing(), "it waits for the scheduler to bind it", Delay::NotBound),
    ] {
        let mut site = reserved(patch);
        site.pass(9);
        assert!(site.told.is_empty() && delay(&site).is_none());
        site.pass(100);
        assert!(site.told["p"].starts_with(&format!("reserved 16 GiB on a/0; {words}")), "{:?}", site.told);
        assert_eq!(delay(&site), Some(kind));
        site.planner = Planner::default();
        assert_eq!(freed_at(&mut site), 123);
    }
}

#[test]
fn a_volume_that_is_never_made_holds_the_room_for_ten_minutes() {
    let mut site = reserved(
        json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}}),
    );
    let selected = json!({"volume.kubernetes.io/selected-node": "a"});
    let claim = json!({"metadata": {"namespace": "ns", "name": "data", "annotations": selected}});
    site.cluster.apply(&object::<PersistentVolumeClaim>(claim));
    site.pass(20);
    assert!(site.told["p"].ends_with("it waits for its volume to be made"), "{:?}", site.told);
    assert_eq!(freed_at(&mut site), 603);
}

#[test]
fn no_node_is_bought_for_a_pod_that_no_scheduler_tries() {
    let mut site = Site::new(&[]).with_pool(1);
    site.wait("p", gib(4), untried(0));
    site.pass(60);
    assert!(site.placeholders().is_empty());
    site.wait("q", gib(4), priority(0));
    site.pass(2);
    assert_eq!(site.placeholders().len(), 1);
}

#[test]
fn a_bound_pod_is_late_after_five_minutes_unless_a_container_runs() {
    for (state, late) in [
        (json!({"waiting": {"reason": "ImagePullBackOff"}}), Some(Delay::NotStarted)),
        (json!({"waiting": {"reason": "PodInitializing"}}), Some(Delay::NotStarted)),
        (json!({"running": {}}), None),
    ] {
        let mut site = Site::new(&[("a", &[16])]);
        site.run(
            "p",
            "a0",
            gib(4),
            json!({"status": {"phase": "Pending", "initContainerStatuses": [{"state": state}]}}),
        );
        site.second = 299;
        assert_eq!(delay(&site), None);
        site.second = 300;
        assert_eq!(delay(&site), late, "{state}");
    }
}

#[test]
fn the_room_of_a_pod_deleted_during_its_bind_is_given_away_only_once_the_scheduler_has_forgotten_it() {
    let mut site = Site::new(&[("a", &[16])]);
    site.run("other", "a0", gib(15), priority(0));
    site.reserve("deleted", "a0", &gib(1));
    site.wait("deleted", gib(1), priority(0));
    site.pass(1);
    site.cluster.remove_pod("deleted");
    site.wait("urgent", gib(1), priority(1));
    site.pass(3);
    assert!(!site.runs("urgent"));
    site.pass(2);
    assert!(site.runs("urgent") && !site.runs("deleted"));
    assert_eq!(site.evicted, [""; 0], "the room was coming free by itself");
}
