use std::time::Duration;

use serde_json::json;

use super::*;
use crate::chaos::order::{ORDER_LABEL, Rank, Role, Size, Spelling};

/// Node `a` has the 16 GiB cards `a0` and `a1`, and node `b` has `b0`, of another model.
#[derive(Default)]
pub struct Scene {
    orders: Vec<Order>,
    pub runs: Vec<ContainerRun>,
    pub pods: Vec<Pod>,
    /// Whether `a1` is a MIG slice.
    has_slice: bool,
}

pub fn gib(gib: u64) -> Need {
    Need::of(Size::Gib(gib))
}

fn wrong_cards(evidence: &Evidence) -> Vec<String> {
    evidence.wrong_cards().into_iter().map(|(_, what)| what).collect()
}

impl Scene {
    pub fn waits(mut self, need: Need) -> Self {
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
            rank: Rank::Usual,
            has_budget: false,
            role: Role::Greedy,
            hindrance: None,
        });
        let name = format!("pod{number}");
        let metadata = json!({"name": name, "uid": name, "labels": {ORDER_LABEL: number.to_string()}});
        self.pods.push(serde_json::from_value(json!({"metadata": metadata})).unwrap());
        self
    }

    /// A pod that ran on node `a` and whose annotation agrees with `devices`.
    pub fn ran(mut self, need: Need, devices: &str, first: u64, last: u64) -> Self {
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
            container: "main".into(),
            node: "a".into(),
            share: 1 << 30,
            started: jiff::Timestamp::from_millisecond(10 * first as i64).unwrap(),
            devices,
            first,
            last,
            finished: false,
        });
        self
    }

    pub fn judge<T>(&self, question: impl Fn(&Evidence) -> T) -> T {
        let cards =
            [("a", "a0", "T4"), ("a", "a1", "T4"), ("b", "b0", "L4")].map(|(node, uuid, model)| Card {
                node: node.into(),
                uuid: uuid.into(),
                model: model.into(),
                mib: 16384,
                is_slice: uuid == "a1" && self.has_slice,
            });
        question(&Evidence { cards: &cards, orders: &self.orders, runs: &self.runs, pods: &self.pods })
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
    assert_eq!(scene.judge(|it| (it.pods_run(), it.overbookings(), wrong_cards(it))), (3, vec![], vec![]));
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
    assert_eq!(scene.judge(wrong_cards), ["pod0 on a got a1, but its annotation says a0"]);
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
        let found = Scene::default().ran(need, devices, 0, 1).judge(wrong_cards);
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
fn a_container_that_is_told_its_neighbours_share_is_found() {
    let mut scene = Scene::default().ran(Need { extra: Some(1), ..gib(8) }, "a0", 0, 1);
    assert_eq!(
        scene.judge(|it| it.wrong_shares()),
        ["main of pod0 asked for 8192 MiB, and was told 1024 MiB"]
    );
    scene.runs[0].container = "extra".into();
    assert_eq!(scene.judge(|it| it.wrong_shares()), [""; 0]);
}

#[test]
fn an_eviction_is_wrong_unless_a_pod_waited_that_may_preempt_and_no_budget_forbade_it() {
    let wrong = |rank, has_budget| {
        let mut scene = Scene::default().ran(gib(9), "a0", 0, 100).waits(gib(9));
        let evicted = json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        scene.pods[0].status = serde_json::from_value(json!({"conditions": [evicted]})).unwrap();
        (scene.orders[0].has_budget, scene.orders[1].rank) = (has_budget, rank);
        scene.judge(|it| it.wrong_evictions().len())
    };
    let cases = [(Rank::Urgent, false), (Rank::Urgent, true), (Rank::Patient, false), (Rank::Usual, false)];
    assert_eq!(cases.map(|(rank, has_budget)| wrong(rank, has_budget)), [0, 1, 1, 1]);
}

#[test]
fn members_of_a_group_on_one_card_or_on_two_models_are_found() {
    for (second, found) in [("a0", 1), ("b0", 1), ("a1", 0)] {
        let mut scene = Scene::default().ran(gib(2), "a0", 0, 5).ran(gib(2), second, 1, 6);
        (scene.orders[0].kind, scene.runs[1].order) = (Kind::Group, 0);
        assert_eq!(scene.judge(|it| it.misplaced_members()).len(), found);
    }
}

#[test]
fn two_pods_on_one_slice_overbook_it_however_small_they_are() {
    let found = |has_slice, second| {
        let scene = Scene { has_slice, ..Default::default() };
        scene.ran(gib(1), "a1", 0, 10).ran(gib(1), "a1", second, 20).judge(|it| it.overbookings().len())
    };
    assert_eq!([found(true, 5), found(true, 10), found(false, 5)], [1, 0, 0]);
}
