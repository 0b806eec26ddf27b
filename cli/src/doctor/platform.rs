//! Nodes on which vramshare cannot run, whatever its settings.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::{finding::Finding, nodes::has_cards};
use crate::install::wants_agent;

/// The cause, and the fix.
pub fn obstacle(node: &Node) -> Option<(&'static str, &'static str)> {
    let label = |key: &str| node.labels().get(key).map(String::as_str);
    Some(match label("eks.amazonaws.com/compute-type") {
        Some("auto") => (
            "EKS Auto Mode, whose own device plugin cannot be turned off",
            "add a managed node group or your own Karpenter for the GPUs that you share",
        ),
        Some("fargate") => {
            ("Fargate, which has no GPUs and no DaemonSets", "add a managed node group with GPUs")
        }
        _ if label("type") == Some("virtual-kubelet") => {
            ("a virtual kubelet, which has no device plugins", "add a node pool with GPUs")
        }
        // Autopilot has no label of its own.
        _ if node.name_any().starts_with("gk3-") => {
            ("GKE Autopilot, which lets no pod reach the kubelet's sockets", "use a GKE Standard cluster")
        }
        _ => return None,
    })
}

/// Such a node is no fault beside other GPU nodes, unless it has been labelled for sharing.
pub fn check(nodes: &[Node]) -> Vec<Finding> {
    let has_others = nodes.iter().any(|node| obstacle(node).is_none());
    Finding::by_node(nodes.iter().filter_map(|node| {
        let (platform, fix) = obstacle(node)?;
        let cause = format!("vramshare cannot run on {platform}");
        let finding = match wants_agent(node) || !has_others {
            true => Finding::fail(cause, fix),
            false => has_cards(node).then(|| Finding::warn(cause, fix))?,
        };
        Some((node.name_any(), finding))
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn found(nodes: &[(&str, Value)]) -> Vec<Finding> {
        let node = |(name, labels): &(&str, Value)| {
            serde_json::from_value(json!({"metadata": {"name": name, "labels": labels}}))
        };
        check(&nodes.iter().map(node).collect::<Result<Vec<_>, _>>().unwrap())
    }

    #[test]
    fn a_platform_that_cannot_work_fails_unless_it_only_stands_beside_other_nodes() {
        let (auto, own) = (json!({"eks.amazonaws.com/compute-type": "auto"}), ("own", json!({})));
        let with =
            |key: &str, value: &str| ("a", json!({"eks.amazonaws.com/compute-type": "auto", key: value}));
        assert!(
            matches!(&found(&[("a", auto.clone())])[..], [Finding::Fail { cause, .. }] if cause.contains("EKS Auto Mode"))
        );
        assert!(found(&[("gk3-pool-1", json!({}))])[0].is_failure());
        assert_eq!(found(&[("a", auto), own.clone()]), []);
        assert!(found(&[with("vramshare.io/enabled", "true"), own.clone()])[0].is_failure());
        assert!(matches!(
            found(&[with("eks.amazonaws.com/instance-gpu-count", "1"), own])[..],
            [Finding::Warn { .. }]
        ));
    }
}
