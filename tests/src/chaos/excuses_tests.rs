use serde_json::json;

use super::*;
use crate::chaos::check::tests::{Scene, gib};
use crate::chaos::order::Need;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn fault(kind: Fault, target: &str, second: i64) -> Injected {
    Injected { kind, target: Some(target.into()), at: at(second) }
}

/// Whether each of `times` failures of the scene's pod is excused. It was bound to node `a` and failed at second 30.
fn excused(
    scene: &Scene,
    (reason, message): (&str, &str),
    faults: &[Injected],
    relists: &[Relist],
    times: usize,
) -> Vec<bool> {
    let mut pod = scene.pods[0].clone();
    pod.spec.get_or_insert_default().node_name = Some("a".into());
    pod.status = serde_json::from_value(json!({"reason": reason, "message": message})).unwrap();
    let failed = Failed { seen: at(30), pod, had_started: !scene.runs.is_empty(), bound: Some(at(30)) };
    scene.judge(|evidence| {
        let mut excuses = Excuses::new(evidence, faults, relists.to_vec());
        (0..times).map(|_| excuses.failed_pod(&failed).excuse.is_some()).collect()
    })
}

const NO_DEVICES: (&str, &str) = ("UnexpectedAdmissionError", "no healthy devices present");
const SHUT_OUT: (&str, &str) = ("NodeAffinity", "");

#[test]
fn with_no_fault_nothing_is_excused() {
    for failure in [NO_DEVICES, SHUT_OUT, ("StartError", ""), ("", "vramshare: the pod needs 1 GiB")] {
        assert_eq!(excused(&Scene::default().waits(gib(1)), failure, &[], &[], 1), [false], "{failure:?}");
    }
}

#[test]
fn a_kill_excuses_only_a_few_pods_on_its_own_node_and_just_after_it() {
    let scene = Scene::default().waits(gib(1));
    let after =
        |node, second, times| excused(&scene, NO_DEVICES, &[fault(Fault::Agent, node, second)], &[], times);
    assert_eq!(after("a", 28, 6), [true, true, true, true, true, false]);
    assert_eq!([after("b", 28, 1), after("a", -60, 1), after("a", 31, 1)].concat(), [false; 3]);
    assert_eq!(excused(&scene, SHUT_OUT, &[fault(Fault::Agent, "a", 28)], &[], 1), [false]);
}

#[test]
fn an_outage_excuses_a_rejection_only_until_the_scheduler_and_the_kubelet_have_listed_again() {
    let (scene, outage) = (Scene::default().waits(gib(1)), [fault(Fault::ApiServer, "", 10)]);
    let is_excused = |scheduler, kubelet| {
        let listed = |node: Option<&str>, second| {
            KINDS.map(|kind| Relist { node: node.map(String::from), kind, at: at(second) })
        };
        excused(&scene, SHUT_OUT, &outage, &[listed(None, scheduler), listed(Some("a"), kubelet)].concat(), 1)
            [0]
    };
    assert_eq!([is_excused(40, 15), is_excused(15, 40), is_excused(15, 15)], [true, true, false]);
}

#[test]
fn a_kubelet_restart_excuses_a_running_pod_only_for_its_init_container() {
    let is_excused = |need, finished| {
        let mut scene = Scene::default().ran(need, "a1", 0, 10);
        scene.runs[0].finished = finished;
        excused(&scene, NO_DEVICES, &[fault(Fault::Kubelet, "a", 29)], &[], 1)[0]
    };
    let with_init = Need { init: Some(1), ..gib(1) };
    assert_eq!(
        [is_excused(gib(1), true), is_excused(gib(1), false), is_excused(with_init, false)],
        [true, false, true]
    );
}

#[test]
fn the_agents_own_refusal_of_a_finished_pod_is_never_excused() {
    let mut scene = Scene::default().ran(gib(1), "a1", 0, 10);
    scene.runs[0].finished = true;
    let refusal = ("UnexpectedAdmissionError", "vramshare: the pod needs 1 GiB");
    assert_eq!(excused(&scene, refusal, &[fault(Fault::Kubelet, "a", 29)], &[], 1), [false]);
}

#[test]
fn a_wrong_card_is_excused_only_if_the_pod_was_deleted_before_the_container_started() {
    let is_excused = |devices: &str, deleted_at: i64| {
        let mut scene = Scene::default().ran(gib(1), "a0", 1000, 1100);
        scene.runs[0].devices = vec![devices.into()];
        let faults = [fault(Fault::EarlyDelete, "pod0", deleted_at)];
        scene.judge(|evidence| {
            Excuses::new(evidence, &faults, Vec::new())
                .wrong_card(&scene.runs[0], String::new())
                .excuse
                .is_some()
        })
    };
    assert_eq!([is_excused("all", 9), is_excused("a1", 9)], [true, true]);
    assert_eq!([is_excused("all", 11), is_excused("a1", 11), is_excused("b0", 9)], [false; 3]);
}

#[test]
fn a_stopped_endpoint_needs_a_kill_and_has_the_budget_of_any_missing_plugin() {
    let scene = Scene::default().waits(gib(1));
    let stopped = ("UnexpectedAdmissionError", "endpoint &{vramshare.io/share} has been stopped");
    let kill = [fault(Fault::Agent, "a", 29)];
    assert_eq!(excused(&scene, stopped, &[], &[], 1), [false]);
    assert_eq!(excused(&scene, stopped, &kill, &[], 6), [true, true, true, true, true, false]);
}
