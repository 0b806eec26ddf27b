use std::time::Duration;

use serde_json::json;

use super::*;
use crate::chaos::order::{ORDER_LABEL, Size, Spelling};

/// Node `a` has the 16 GiB cards `a0` and `a1`, and node `b` has `b0`, of another model.
#[derive(Default)]
struct Scene {
    orders: Vec<Order>,
    runs: Vec<ContainerRun>,
    pods: Vec<Pod>,
}

fn gib(gib: u64) -> Need {
    Need::of(Size::Gib(gib))
}

impl Scene {
    fn waits(mut self, need: Need) -> Self {
        let number = self.orders.len();
        let (spelling, ending, never) = (Spelling::Native, Ending::Deleted, Duration::ZERO);
        self.orders.push(Order {
            number,
            kind: Kind::Pod,
            pods: 1,
            need,
            spelling,
            ending,
            life: never,
            linger: never,
        });
        let name = format!("pod{number}");
        let metadata = json!({"name": name, "uid": name, "labels": {ORDER_LABEL: number.to_string()}});
        self.pods.push(serde_json::from_value(json!({"metadata": metadata})).unwrap());
        self
    }

    /// A pod that ran on node `a` and whose annotation agrees with `devices`.
    fn ran(mut self, need: Need, devices: &str, first: u64, last: u64) -> Self {
        self = self.waits(need);
        let pod = self.pods.last_mut().unwrap();
        pod.annotations_mut().insert("vramshare.io/gpu-uuid".into(), devices.into());
        pod.spec.get_or_insert_default().node_name = Some("a".into());
        pod.status.get_or_insert_default().phase = Some("Running".into());
        let (order, pod, devices) =
            (self.orders.len() - 1, pod.name_any(), devices.split(',').map(String::from).collect());
        self.runs.push(ContainerRun {
            order,
            pod_uid: pod.clone(),
            pod,
            node: "a".into(),
            devices,
            first,
            last,
            finished: false,
        });
        self
    }

    fn judge<T>(&self, question: impl Fn(&Evidence) -> T) -> T {
        self.judge_after(&[], question)
    }

    fn judge_after<T>(&self, faults: &[Injected], question: impl Fn(&Evidence) -> T) -> T {
        let cards = [("a", "a0", "T4"), ("a", "a1", "T4"), ("b", "b0", "L4")].map(|(node, uuid, model)| {
            Card { node: node.into(), uuid: uuid.into(), model: model.into(), mib: 16384 }
        });
        question(&Evidence {
            cards: &cards,
            orders: &self.orders,
            runs: &self.runs,
            pods: &self.pods,
            faults,
        })
    }
}

#[test]
fn containers_that_overlap_past_the_size_of_a_card_are_an_overbooking() {
    let scene = Scene::default().ran(gib(9), "a0", 0, 100).ran(Need::of(Size::Percent(50)), "a0", 99, 200);
    assert_eq!(
        scene.judge(|it| it.overbookings()),
        ["a0 on a has 16384 MiB, but pod0, pod1 held 17408 MiB at once"]
    );
}

#[test]
fn a_card_filled_exactly_or_used_in_turn_is_clean() {
    let scene =
        Scene::default().ran(gib(9), "a0", 0, 100).ran(gib(7), "a0", 0, 300).ran(gib(9), "a0", 100, 200);
    assert_eq!(scene.judge(|it| (it.pods_run(), it.overbookings(), it.wrong_cards())), (3, vec![], vec![]));
}

#[test]
fn a_pod_with_two_cards_counts_on_both() {
    let scene = Scene::default().ran(Need { cards: 2, ..gib(9) }, "a0,a1", 0, 100).ran(gib(9), "a1", 50, 60);
    assert_eq!(scene.judge(|it| it.overbookings().len()), 1);
}

#[test]
fn a_card_other_than_the_annotated_one_is_wrong() {
    let mut scene = Scene::default().ran(gib(1), "a0", 0, 1);
    scene.runs[0].devices = vec!["a1".into()];
    assert_eq!(scene.judge(|it| it.wrong_cards()), ["pod0 on a got a1, but its annotation says a0"]);
}

#[test]
fn a_card_that_the_annotation_agrees_with_can_still_be_wrong() {
    for (need, devices, complaint) in [
        (gib(1), "b0", "no card of that node"),
        (gib(1), "all", "no card of that node"),
        (gib(1), "a0,a1", "asked for 1"),
        (Need { cards: 2, ..gib(1) }, "a0,a0", "asked for 2"),
        (Need { model: Some("L4"), ..gib(1) }, "a0", "selectors"),
        (Need { avoid_uuid: Some("a0".into()), ..gib(1) }, "a0", "selectors"),
    ] {
        let found = Scene::default().ran(need, devices, 0, 1).judge(|it| it.wrong_cards());
        assert!(found.len() == 1 && found[0].contains(complaint), "{devices}: {found:?}");
    }
}

#[test]
fn a_waiting_pod_is_stuck_only_if_one_card_that_it_accepts_has_room() {
    let t4 = |size| Need { model: Some("T4"), ..gib(size) };
    let scene = Scene::default().ran(gib(10), "a0", 0, 1).ran(gib(10), "a1", 0, 1).waits(t4(7)).waits(t4(6));
    assert_eq!(scene.judge(|it| it.unsettled()), ["pod3 fits, but waits: None"]);
}

#[test]
fn a_failure_lies_in_the_kubelet_only_just_after_a_kill_on_its_node() {
    let mut scene = Scene::default().waits(gib(1));
    scene.pods[0].spec.get_or_insert_default().node_name = Some("a".into());
    scene.pods[0].status.get_or_insert_default().message = Some("no healthy devices present".into());
    let at = Timestamp::UNIX_EPOCH;
    let excused = |node: &str, seconds| {
        let failed = [Failed {
            seen: at + SignedDuration::from_secs(seconds),
            pod: scene.pods[0].clone(),
            had_started: false,
        }];
        let kills = [Injected { kind: Fault::Kubelet, node: Some(node.into()), at }];
        scene.judge_after(&kills, |it| it.failures(&failed))[0].is_traced
    };
    assert_eq!([excused("a", 2), excused("b", 2), excused("a", 300)], [true, false, false]);
}

#[test]
fn a_lagging_annotation_is_excused_only_for_a_short_lived_deleted_pod_on_a_one_card_node() {
    let wrong = |node: &str, last, deleted: bool| {
        let mut scene = Scene::default().ran(gib(1), "a1", 0, last);
        (scene.runs[0].node, scene.runs[0].devices) = (node.into(), vec![format!("{node}0")]);
        scene.pods[0].metadata.deletion_timestamp = deleted.then_some(Timestamp::UNIX_EPOCH.into());
        scene.judge(|it| it.wrong_cards().len())
    };
    assert_eq!(
        [wrong("b", 100, true), wrong("a", 100, true), wrong("b", 9000, true), wrong("b", 100, false)],
        [0, 1, 1, 1]
    );
}

#[test]
fn a_missing_annotation_is_excused_only_for_a_bind_just_after_an_outage() {
    let wrong = |kind, bound: &str, annotations, device: &str| {
        let mut scene = Scene::default().ran(gib(1), device, 0, 100);
        let at = Timestamp::UNIX_EPOCH;
        let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": format!("1970-01-01T00:{bound}Z")});
        let metadata = json!({"uid": "pod0", "deletionTimestamp": at, "annotations": annotations});
        scene.pods[0] =
            serde_json::from_value(json!({"metadata": metadata, "status": {"conditions": [scheduled]}}))
                .unwrap();
        scene.judge_after(&[Injected { kind, node: None, at }], |it| it.wrong_cards().len())
    };
    assert_eq!(wrong(Fault::ApiServer, "00:10", json!({}), "a0"), 0);
    assert_eq!(wrong(Fault::ApiServer, "05:00", json!({}), "a0"), 1);
    assert_eq!(wrong(Fault::Webhook, "00:10", json!({}), "a0"), 1);
    assert_eq!(wrong(Fault::ApiServer, "00:10", json!({"vramshare.io/gpu-uuid": "a1"}), "a0"), 1);
    assert_eq!(wrong(Fault::ApiServer, "00:10", json!({}), "b0"), 1);
}

#[test]
fn a_kubelet_restart_excuses_a_pod_that_had_finished_and_never_one_that_was_running() {
    let excused = |finished| {
        let mut scene = Scene::default().ran(gib(1), "a1", 0, 10);
        scene.runs[0].finished = finished;
        scene.pods[0].spec.get_or_insert_default().node_name = Some("a".into());
        let at = Timestamp::UNIX_EPOCH;
        let kills = [Injected { kind: Fault::Kubelet, node: Some("a".into()), at }];
        let failed = [Failed { seen: at, pod: scene.pods[0].clone(), had_started: true }];
        scene.judge_after(&kills, |it| it.failures(&failed))[0].is_traced
    };
    assert_eq!([true, false].map(excused), [true, false]);
}
