//! Real objects with odd values put in at random, through every decoder and into the decisions behind it.

use k8s_openapi::api::{
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube_core::{ObjectList, Resource, WatchEvent};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vramshare_shared::{
    Settings,
    admission::{Admission, Proposal, Step},
    api::{Decoded, GpuNode},
    cluster::{Cluster, Outcome, PodFacts},
    enforcement::Enforcement,
    plan::Planner,
};

use crate::support::{at, fixture, node, odd};

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Through a list and through a watch. It must come out under its own name.
fn received<K: Resource + Clone + Default + DeserializeOwned>(object: &Value) -> Decoded<K> {
    let text = odd::text(object);
    let list = format!(r#"{{"apiVersion":"v1","kind":"List","metadata":{{}},"items":[{text}]}}"#);
    let listed = serde_json::from_str::<ObjectList<Decoded<K>>>(&list)
        .expect("no object fails a list")
        .items
        .remove(0);
    let event = serde_json::from_str(&format!(r#"{{"type":"ADDED","object":{text}}}"#));
    let Ok(WatchEvent::<Decoded<K>>::Added(watched)) = event else { panic!("an object failed a watch") };
    assert_eq!(
        [&listed, &watched].map(|read| read.meta().name.as_deref()),
        [object["metadata"]["name"].as_str(); 2]
    );
    watched
}

fn cluster_of(node: &Value, ledger: &Value, pods: &[Value]) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.apply_node(&received::<Node>(node).object);
    cluster.apply_decoded_ledger(received(ledger));
    pods.iter().for_each(|pod| cluster.apply_pod(PodFacts::of(&received::<Pod>(pod).object)));
    cluster
}

/// Plans twice, and admits a pod. Returns whether that was answered within a few steps.
fn decides(mut cluster: Cluster, pod: &Value) -> bool {
    let (settings, mut planner) =
        (Settings { enforcement: Enforcement::Evict, ..Default::default() }, Planner::default());
    [0, 100]
        .into_iter()
        .for_each(|second| drop(planner.pass(&mut cluster.snapshot(), &settings, at(second))));
    let Ok(proposal) = Proposal::read(pod.clone(), "default", &settings) else { return true };
    let mut admission = Admission::new(proposal, "new", false);
    for _ in 0..4 {
        match admission.step(&mut cluster, &settings, at(0), None) {
            Step::Answer => {
                drop(admission.answer(&settings));
                return true;
            }
            _ => admission.written(Outcome::Written),
        }
    }
    false
}

fn sound_node() -> Value {
    let taint = json!({"key": "k", "effect": "PreferNoSchedule", "timeAdded": at(0)});
    let labels = json!({"kubernetes.io/hostname": "a", "kubernetes.io/os": "linux", "revoked.vramshare.io/x": "1800000000"});
    json!(node(
        "a",
        json!({"metadata": {"labels": labels, "creationTimestamp": at(0)}, "spec": {"taints": [taint]}})
    ))
}

const PODS: [&str; 4] = ["pod-reserved", "pod-invited", "pod-named", "pod-waiting"];

fn small_pod() -> Value {
    json!({"spec": {"containers": [{"name": "c", "resources": {"limits": {"vramshare.io/gpu-mem": "1Gi"}}}]}})
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_pod_fails_a_decoder_or_a_decision(which: Index, is_bound: bool, changes in odd::changes()) {
        let mut pod = fixture(PODS[which.index(PODS.len())]);
        if !is_bound {
            pod["spec"]["nodeName"].take();
        }
        let pod = odd::apply(pod, &changes);
        prop_assert!(decides(cluster_of(&sound_node(), &fixture("gpunode-a"), std::slice::from_ref(&pod)), &pod));
    }

    #[test]
    fn no_ticket_costs_a_pod_its_id(which: Index, changes in odd::changes()) {
        let mut pod = fixture(["pod-invited", "pod-waiting"][which.index(2)]);
        let id = pod["metadata"]["labels"]["vramshare.io/reservation"].clone();
        let text = &mut pod["spec"]["containers"][0]["env"][0]["value"];
        let mut ticket = odd::apply(serde_json::from_str(text.as_str().unwrap()).unwrap(), &changes);
        ticket["id"] = id.clone();
        *text = odd::text(&ticket).into();
        let facts = PodFacts::of(&received::<Pod>(&pod).object);
        prop_assert_eq!(facts.id(), id.as_str());
        prop_assert!(decides(cluster_of(&sound_node(), &fixture("gpunode-a"), std::slice::from_ref(&pod)), &pod));
    }

    #[test]
    fn no_ledger_fails_a_decoder_or_a_decision(changes in odd::changes()) {
        let mut ledger = fixture("gpunode-a");
        ledger["spec"]["cards"][1]["fault"].take();
        let ledger = odd::apply(ledger, &changes);
        let sealed = received::<GpuNode>(&ledger).object.sealed();
        prop_assert!(serde_json::from_value::<GpuNode>(json!(sealed)).is_ok(), "what is written back can be read");
        prop_assert!(decides(cluster_of(&sound_node(), &ledger, &PODS.map(fixture)), &small_pod()));
    }

    #[test]
    fn no_node_fails_a_decoder_or_a_decision(changes in odd::changes()) {
        let cluster = cluster_of(&odd::apply(sound_node(), &changes), &fixture("gpunode-a"), &PODS.map(fixture));
        prop_assert!(decides(cluster, &small_pod()));
    }

    #[test]
    fn no_namespace_or_storage_object_fails_a_decoder(changes in odd::changes()) {
        let rule = json!({"key": "zone", "operator": "In", "values": ["z"]});
        let object = json!({
            "metadata": {"name": "n", "labels": {"a": "b"}, "creationTimestamp": at(0), "managedFields": [{"time": at(0), "fieldsV1": {"f:a": {}}}]},
            "spec": {"volumeName": "v", "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}},
            "status": {"lastPhaseTransitionTime": at(0), "conditions": [{"type": "T", "status": "True", "lastTransitionTime": at(0)}]},
            "provisioner": "p",
            "allowedTopologies": [{"matchLabelExpressions": [rule]}],
        });
        let object = odd::apply(object, &changes);
        received::<Namespace>(&object);
        let mut cluster = Cluster::default();
        cluster.apply(&received::<PersistentVolumeClaim>(&object).object);
        cluster.apply(&received::<PersistentVolume>(&object).object);
        cluster.apply(&received::<StorageClass>(&object).object);
    }
}
