//! Other GPU sharers. NVIDIA's own plugin is found by the agent, which can see which cards it serves.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_shared::names::label;

use super::{facts::Facts, finding::Finding};
use crate::{
    install::wants_agent,
    objects::{full_name, is_aliyun_extender, node_of, runs_image},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rival {
    AliyunExtender,
    Hami,
    KubeShare,
    Kai,
}

pub fn which(pod: &Pod) -> Option<Rival> {
    let by_image =
        [("projecthami/hami", Rival::Hami), ("kubeshare-", Rival::KubeShare), ("kai-scheduler", Rival::Kai)];
    let found = by_image.into_iter().find(|(image, _)| runs_image(pod, image));
    found.map(|(_, rival)| rival).or_else(|| is_aliyun_extender(pod).then_some(Rival::AliyunExtender))
}

pub fn check(facts: &Facts, pods: &[Pod]) -> Vec<Finding> {
    let first = |rival| pods.iter().find(|pod| which(pod) == Some(rival)).map(full_name);
    let mut findings = Finding::by_node(pods.iter().filter_map(|pod| {
        let rival = which(pod).filter(|rival| matches!(rival, Rival::Hami | Rival::KubeShare))?;
        let node = facts.nodes.iter().find(|node| node.metadata.name.as_deref() == node_of(pod))?;
        let is_daemon = pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
        let name = if rival == Rival::Hami { "HAMi" } else { "KubeShare" };
        let fix = format!("remove {name} from the node, or: kubectl label node NODE {}=true", label::PAUSED);
        let finding = Finding::fail(format!("{name} hands out the same cards"), fix);
        (is_daemon && wants_agent(node)).then(|| (node.name_any(), finding))
    }));
    for (rival, spelling) in [(Rival::Hami, "hami"), (Rival::Kai, "kai")] {
        if let (Some(pod), Some(_)) = (first(rival), facts.webhook_flag(&format!("read-{spelling}"))) {
            let cause = format!("spellings.{spelling} is on while {pod} runs, so both act on the same pods");
            findings.push(Finding::warn(cause, facts.set(&format!("spellings.{spelling}=false"))));
        }
    }
    if let Some(pod) = first(Rival::AliyunExtender) {
        findings.push(Finding::warn(
            format!("Aliyun's scheduler extender still runs ({pod})"),
            "once every node has moved, take it out of the scheduler's configuration, and only then delete it",
        ));
    }
    if findings.is_empty() {
        findings.push(Finding::Ok("no other GPU sharer found".to_owned()));
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn hamis_plugin_is_a_failure_on_our_nodes_alone() {
        let node = |name, on| from_value(json!({"metadata": {"name": name, "labels": {label::ENABLED: on}}}));
        let nodes = vec![node("ours", "true").unwrap(), node("theirs", "false").unwrap()];
        let plugins = ["ours", "theirs"].map(|node| {
            let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "u"});
            let spec =
                json!({"nodeName": node, "containers": [{"name": "c", "image": "projecthami/hami:v2"}]});
            from_value(json!({"metadata": {"ownerReferences": [owner]}, "spec": spec})).unwrap()
        });
        let findings = check(&Facts { nodes, ..Facts::default() }, &plugins);
        assert!(
            matches!(&findings[..], [Finding::Fail { cause, .. }] if cause == "ours: HAMi hands out the same cards")
        );
    }
}
