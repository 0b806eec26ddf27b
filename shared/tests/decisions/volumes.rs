//! Nobody is evicted for a pod whose volume could not be used there.

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use serde_json::{Value, json};

use crate::{
    site::{Site, priority},
    support::{gib, merge, node, object},
};

/// The victims of a pod with a claim of 2Gi, where the only volume is a local one of that size, changed by `patch`.
/// Node `a` runs `p`, and `b` the younger `q`.
fn victims(volume_name: Option<&str>, patch: Value) -> Vec<String> {
    let mut site = Site::new(&[("a", &[16]), ("b", &[16])]);
    for (name, pod) in [("a", "p"), ("b", "q")] {
        site.cluster
            .apply_node(&node(name, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": name}}})));
        site.run(pod, &format!("{name}0"), gib(16), priority(0));
        site.second += 1;
    }
    site.cluster.apply(&object::<StorageClass>(json!({
        "metadata": {"name": "local"}, "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer",
    })));
    let (size, modes) = (json!({"storage": "2Gi"}), ["ReadWriteOnce"]);
    site.cluster.apply(&object::<PersistentVolumeClaim>(json!({
        "metadata": {"namespace": "ns", "name": "data"},
        "spec": {"storageClassName": "local", "accessModes": modes, "resources": {"requests": size}, "volumeName": volume_name},
    })));
    let on_a = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "host", "operator": "In", "values": ["a"]}]}]});
    let mut volume = json!({
        "metadata": {"name": "disk"},
        "spec": {"storageClassName": "local", "accessModes": modes, "capacity": size, "nodeAffinity": {"required": on_a}},
        "status": {"phase": "Available"},
    });
    merge(&mut volume, patch);
    site.cluster.apply(&object::<PersistentVolume>(volume));
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
    site.wait("urgent", gib(16), json!({"spec": {"priority": 1, "volumes": volumes}}));
    site.preempt()
}

#[test]
fn a_local_claim_preempts_only_where_a_free_volume_suits_it() {
    assert_eq!(victims(None, json!({})), ["p"]);
    assert_eq!(victims(None, json!({"spec": {"claimRef": {"namespace": "ns", "name": "data"}}})), ["p"]);
    assert_eq!(victims(None, json!({"spec": {"nodeAffinity": null}})), ["q"]);
    for patch in [
        json!({"status": {"phase": "Bound"}}),
        json!({"spec": {"storageClassName": "other"}}),
        json!({"spec": {"capacity": {"storage": "1Gi"}}}),
        json!({"spec": {"accessModes": ["ReadOnlyMany"]}}),
        json!({"spec": {"volumeMode": "Block"}}),
        json!({"spec": {"claimRef": {"namespace": "ns", "name": "other"}}}),
    ] {
        assert_eq!(victims(None, patch.clone()), [""; 0], "{patch}");
    }
}

#[test]
fn a_volumes_zone_label_counts_as_its_affinity() {
    let in_zones = |zones| json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zones}}, "spec": {"nodeAffinity": null}});
    assert_eq!(victims(Some("disk"), in_zones("c__a")), ["p"]);
    assert_eq!(victims(Some("disk"), in_zones("c")), [""; 0]);
}
