use serde_json::{from_value, json};
use vramshare_shared::{
    Mib, Unit,
    api::{AgentState, Card, GpuNode, GpuNodeSpec},
    cluster::GPU_QUOTA,
    explain::World,
    names::{annotation, label, resource},
};

use super::*;

/// Nodes `n0`, `n1` and so on, each with 4 CPUs and two cards of 16 GiB.
fn world(nodes: usize) -> World {
    world_in(Unit::GiB, nodes)
}

fn world_in(unit: Unit, nodes: usize) -> World {
    let mut world = World::default();
    world.settings.spellings.aliyun_unit = unit;
    let units = unit.count(Mib::gib(32)).to_string();
    for name in (0..nodes).map(|number| format!("n{number}")) {
        let allocatable = json!({
            "cpu": "4", "pods": "110", resource::SHARE: "110", resource::GPU_MEM: "32Gi", resource::ALIYUN_MEM: units,
        });
        let node = json!({
            "metadata": {"name": name, "labels": {label::NODE: name, "kubernetes.io/hostname": name}},
            "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        world.index.apply_node(&from_value(node).unwrap());
        let card = |index| Card {
            uuid: format!("{name}-{index}"),
            index,
            model: "T4".into(),
            capacity_mib: Mib::gib(16),
            ..Card::default()
        };
        let mut spec = GpuNodeSpec { cards: vec![card(0), card(1)], ..GpuNodeSpec::default() };
        spec.agent.state = AgentState::Serving;
        world.index.apply_ledger(GpuNode::new(&name, spec));
    }
    world
}

fn workload(kind: &str, replicas: u64, limits: Value) -> Value {
    let spec = json!({"containers": [{"name": "c", "resources": {"limits": limits}}]});
    let template = json!({"metadata": {"labels": {"app": "w"}}, "spec": spec});
    json!({"kind": kind, "metadata": {"name": "w"}, "spec": {"replicas": replicas, "template": template}})
}

fn answers(world: World, objects: &[Value]) -> Vec<Answer> {
    let workloads = objects.iter().map(|object| workload::of(object, "ml").unwrap().unwrap()).collect_vec();
    world.answer(Question { workloads, ..Question::default() }, Timestamp::UNIX_EPOCH)
}

fn advice(answer: &Answer) -> Vec<&str> {
    answer.advice.iter().map(|advice| advice.text.as_str()).collect()
}

#[test]
fn replicas_take_room_from_each_other_and_the_rest_are_told_what_would_fit() {
    let answer =
        answers(world(6), &[workload("Deployment", 15, json!({resource::GPU_MEM: "10Gi"}))]).remove(0);
    let mut page = Page::new(80, false);
    render::answer(&answer, &mut page);
    assert_eq!((answer.verdict, answer.places.len()), (Verdict::Waits, 12));
    assert!(
        page.text.contains("n0: the largest free share is 6 GiB, on card 0\n    and 5 other nodes"),
        "{}",
        page.text
    );
    assert_eq!(advice(&answer)[..2], ["Ask for 6 GiB or less.", "Add 1 node like n0 (2 × T4)."]);
}

#[test]
fn a_pod_in_aliyuns_spelling_is_told_the_size_that_fits() {
    let answer = answers(world(1), &[workload("Deployment", 3, json!({resource::ALIYUN_MEM: 15}))]).remove(0);
    assert_eq!(advice(&answer)[0], "Ask for 1 GiB or less.");
}

#[test]
fn no_size_is_suggested_that_is_not_smaller() {
    let mut world = world_in(Unit::GiB, 1);
    world.settings.spellings.aliyun_unit = Unit::MiB;
    let answer = answers(world, &[workload("Deployment", 1, json!({resource::ALIYUN_MEM: 512}))]).remove(0);
    assert_eq!(advice(&answer)[0], "Request at most 32 of aliyun.com/gpu-mem.");
}

#[test]
fn less_gpu_memory_is_not_suggested_where_cpu_is_what_lacks() {
    let answer = answers(world(1), &[workload("Deployment", 2, json!({resource::GPU_MEM: "1Gi", "cpu": 3}))])
        .remove(0);
    assert_eq!(answer.places.len(), 1);
    assert_eq!(advice(&answer), ["Request at most 1000m of cpu.", "Add 1 node like n0 (2 × T4)."]);
}

#[test]
fn replicas_that_repel_each_other_get_a_node_each() {
    let mut object = workload("StatefulSet", 3, json!({resource::GPU_MEM: "1Gi"}));
    let term =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "w"}}});
    object["spec"]["template"]["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let answer = answers(world(2), &[object]).remove(0);
    assert_eq!(answer.places.iter().map(|place| &place.node).collect_vec(), ["n0", "n1"]);
    assert_eq!(answer.verdict, Verdict::Waits);
}

#[test]
fn a_daemon_set_waits_only_on_the_nodes_that_an_earlier_document_filled() {
    let limits = json!({resource::GPU_MEM: "10Gi"});
    let answer =
        answers(world(3), &[workload("Training", 2, limits.clone()), workload("DaemonSet", 0, limits)])
            .remove(1);
    assert_eq!(answer.summary, "Of 3 pods, 1 would wait. The rest fit:");
    assert_eq!(answer.refusals[0][0].node, "n0");
}

#[test]
fn a_group_that_fits_only_in_part_gets_no_place() {
    let mut object = workload("Deployment", 3, json!({resource::GPU_MEM: "10Gi"}));
    object["spec"]["template"]["metadata"]["annotations"] =
        json!({annotation::GROUP: "g", annotation::GROUP_SIZE: "3"});
    let answer = answers(world(1), &[object]).remove(0);
    assert_eq!(answer.summary, "It would wait: group \"g\" starts when 3 members fit, and 2 do.");
    assert!(answer.places.is_empty());
}

#[test]
fn the_installed_unit_decides_whether_512_is_too_much() {
    let objects = [workload("Deployment", 1, json!({resource::ALIYUN_MEM: 512}))];
    assert_eq!(answers(world(1), &objects)[0].verdict, Verdict::Denied);

    assert_eq!(answers(world_in(Unit::MiB, 1), &objects)[0].places[0].cards[0].mib, Mib::new(512));
}

fn with_quota(mut world: World, size: &str) -> World {
    let quota: k8s_openapi::api::core::v1::ResourceQuota = from_value(
        json!({"metadata": {"namespace": "ml", "name": "team"}, "spec": {"hard": {GPU_QUOTA: size}}}),
    )
    .unwrap();
    world.index.apply(&quota);
    world
}

#[test]
fn a_quota_is_named_and_counts_all_the_documents() {
    let three = workload("Deployment", 3, json!({resource::GPU_MEM: "2Gi"}));
    let answers = answers(with_quota(world(1), "8Gi"), &[three.clone(), three]);
    assert_eq!([answers[0].verdict, answers[1].verdict], [Verdict::Fits, Verdict::Denied]);
    assert!(answers[1].summary.contains("the quota ml/team has 2 GiB of"), "{}", answers[1].summary);
}

#[test]
fn a_misplaced_or_misspelt_field_is_named() {
    let mut object = workload("Deployment", 1, json!({}));
    let template = &mut object["spec"]["template"];
    template["spec"]["containers"][0]["limits"] = json!({resource::GPU_MEM: "1Gi"});
    template["metadata"]["annotation"] = json!({annotation::FRACTION: "0.5"});
    let warnings = answers(world(1), &[object]).remove(0).warnings.concat();
    assert!(
        warnings.contains("spec.containers[0].limits") && warnings.contains("metadata.annotation"),
        "{warnings}"
    );

    let mut object = workload("deployment", 1, json!({}));
    object["apiVersion"] = "apps/v1".into();
    assert!(format!("{:#}", workload::of(&object, "ml").unwrap_err()).contains("has no such kind"));
}

#[test]
fn the_templates_within_another_projects_kind_are_found() {
    let part = |replicas| workload("", replicas, json!({resource::GPU_MEM: "1Gi"}))["spec"].take();
    let object = json!({"kind": "Training", "metadata": {"name": "t"}, "spec": {"roles": {"lead": part(1), "worker": part(3)}}});
    let found = workload::all_in(&object, "ml").unwrap().into_iter().map(|it| (it.name, it.replicas));
    assert_eq!(found.collect_vec(), [("t (lead)".into(), Some(1)), ("t (worker)".into(), Some(3))]);

    let set = json!({"kind": "JobSet", "spec": {"replicatedJobs": [{"replicas": 4, "template": {"spec": part(2)}}]}});
    assert_eq!(workload::all_in(&set, "ml").unwrap()[0].replicas, Some(8));
}

#[test]
fn a_workload_owns_no_pod_of_one_with_a_longer_name() {
    let owns = |kind: &str, pod: &str| {
        let labels = [("pod-template-hash", "h"), ("job-name", "w-123")]
            .map(|(key, value)| (key.into(), value.into()));
        let pod = PodFacts {
            namespace: "ml".into(),
            name: pod.into(),
            labels: std::sync::Arc::new(labels.into()),
            is_replica: true,
            ..Default::default()
        };
        let mut object = workload(kind, 1, json!({}));
        object["spec"]["jobTemplate"] = json!({"spec": object["spec"]});
        workload::of(&object, "ml").unwrap().unwrap().owns(&pod)
    };
    assert!(owns("Deployment", "w-h-abcde") && owns("StatefulSet", "w-0") && owns("CronJob", "w-123-abcde"));
    assert!(
        !owns("Deployment", "w-canary-h-abcde")
            && !owns("StatefulSet", "w-h-abcde")
            && !owns("Job", "w-123-abcde")
    );
}

#[test]
fn a_kind_is_told_from_a_namespace() {
    let read = |text| match parse_target(text).unwrap() {
        Target::Pod { namespace, name } => format!("pod {name} in {}", namespace.unwrap_or("this".into())),
        Target::Workload { kind, name } => format!("{} {name}", kind.kind),
    };
    assert_eq!(
        ["web", "po/web", "team/web", "deploy/web", "Deployment.apps/web", "cronjobs/web"].map(read),
        [
            "pod web in this",
            "pod web in this",
            "pod web in team",
            "Deployment web",
            "Deployment web",
            "CronJob web"
        ]
    );
}

#[test]
fn a_pod_that_fits_only_where_others_have_borrowed_is_said_to_evict_them() {
    let verdict = |size| {
        let mut world = world(1);
        let mut ledger = world.index.node("n0").unwrap().ledger.clone().unwrap();
        ledger.spec.cards.truncate(1);
        ledger.spec.cards[0].lendable_mib = Mib::gib(10);
        ledger.spec.agent.features.insert("loans".into());
        let loan = json!({"id": "b", "namespace": "ml", "at": "2027-01-01T00:00:00.000000Z", "pod": {"name": "b", "uid": "b"},
            "cards": {"n0-0": 2048}, "loans": {"n0-0": 7168}});
        ledger.spec.reservations.push(from_value(loan).unwrap());
        world.index.apply_ledger(ledger);
        let answer = answers(world, &[workload("Deployment", 1, json!({resource::GPU_MEM: size}))]).remove(0);
        (answer.verdict, answer.summary.contains("would evict"))
    };
    assert_eq!(["7Gi", "8Gi"].map(verdict), [(Verdict::Fits, false), (Verdict::Waits, true)]);
}

#[test]
fn no_node_is_suggested_that_would_not_help() {
    let pod = |limits: Value, annotations: Value| {
        let mut object = workload("Deployment", 3, limits);
        object["spec"]["template"]["metadata"]["annotations"] = annotations;
        let mut world = world(2);
        let mut ledger = world.index.node("n1").unwrap().ledger.clone().unwrap();
        ledger.spec.cards.iter_mut().for_each(|card| card.model = "L4".into());
        world.index.apply_ledger(ledger);
        answers(world, &[object]).remove(0)
    };
    let of_model = pod(json!({resource::GPU_MEM: "10Gi"}), json!({annotation::MODELS: "L4"}));
    assert_eq!(advice(&of_model).last(), Some(&"Add 1 node like n1 (2 × L4)."));
    let of_resource = pod(json!({resource::GPU_MEM: "1Gi", "example.com/nic": 1}), json!({}));
    assert_eq!(advice(&of_resource), ["Request no example.com/nic."]);
}
