//! Every resource, label, annotation and variable name that is part of vramshare's interface.

use crate::text::digest;

pub const PREFIX: &str = "vramshare.io/";

pub mod resource {
    /// Bytes of GPU memory. Every sharing pod carries it, so that one quota covers every spelling.
    pub const GPU_MEM: &str = "vramshare.io/gpu-mem";
    /// On each GPU container, so that the kubelet calls the agent. The number tells unequal containers apart.
    pub const SHARE: &str = "vramshare.io/share";
    pub const ALIYUN_MEM: &str = "aliyun.com/gpu-mem";
    pub const ALIYUN_COUNT: &str = "aliyun.com/gpu-count";
    pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
    /// A profile follows, as in `nvidia.com/mig-3g.20gb`.
    pub const NVIDIA_MIG: &str = "nvidia.com/mig-";

    /// Whether NVIDIA's plugin serves cards or slices under this name.
    pub fn is_nvidias(name: &str) -> bool {
        name == NVIDIA_GPU || name.starts_with(NVIDIA_MIG)
    }
}

pub mod label {
    /// On a namespace, opts it in. On a node, runs the agent there.
    pub const ENABLED: &str = "vramshare.io/enabled";
    /// On a node: `true` stops its agent. Clouds forbid changes to the labels that a pool sets, so this is not the one above.
    pub const PAUSED: &str = "vramshare.io/paused";
    /// On a namespace: `true` isolates all its pods.
    pub const ISOLATED: &str = super::annotation::ISOLATED;
    /// On a pod or a Job that Kueue queues.
    pub const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";
    /// On a namespace: `protect`, `evict` or `warn`.
    pub const ENFORCEMENT: &str = "vramshare.io/enforcement";
    /// On a namespace: `true`, `false` or `required`.
    pub const MEMORY_CAP: &str = "vramshare.io/memory-cap";
    /// On a namespace: the most GPU memory that one pod may book, such as `8Gi`.
    pub const MAX_GPU_MEM: &str = "vramshare.io/max-gpu-mem";
    /// On a namespace: the limit of the new pods that name none.
    pub const DEFAULT_LIMIT: &str = "vramshare.io/default-gpu-mem-limit";
    /// On a namespace: `false` forbids its pods to borrow.
    pub const BORROWING: &str = "vramshare.io/borrowing";
    /// On a namespace: for how long a borrower must have been idle to be suspended, such as `10m`.
    pub const SUSPEND_AFTER: &str = "vramshare.io/suspend-after";
    /// On a pod: its reservation id.
    pub const RESERVATION: &str = "vramshare.io/reservation";
    /// On a Binding, between two of our hooks: it is to wait for its turn.
    pub const QUEUED: &str = "vramshare.io/queued";
    /// On a node, these too run the agent: Aliyun's label and KubeShare's.
    pub const LEGACY_ENABLED: [&str; 2] = ["gpushare", "SharedGPU"];
    pub const NODE: &str = "vramshare.io/node";
    /// On every GPU node. Pods that earlier releases admitted may go to any node that lacks it.
    pub const INVITE_ONLY: &str = "vramshare.io/invite-only";
    /// On a node: its `nvidia.com/gpu` is ours, and no plugin's.
    pub const SHOWS_CARDS: &str = "vramshare.io/shows-cards";
    /// The value of an invitation by which the reconciler confirms a pod that was bound unplanned.
    pub const CONFIRMED: &str = "bound";
    pub const INVITED_PREFIX: &str = "invited.vramshare.io/";
    pub const REVOKED_PREFIX: &str = "revoked.vramshare.io/";

    pub fn invited(id: &str) -> String {
        format!("{INVITED_PREFIX}{id}")
    }

    pub fn revoked(id: &str) -> String {
        format!("{REVOKED_PREFIX}{id}")
    }

    /// Whether the reconciler owns this node label.
    pub fn is_steering(key: &str) -> bool {
        key == NODE
            || key == INVITE_ONLY
            || key == SHOWS_CARDS
            || key.starts_with(INVITED_PREFIX)
            || key.starts_with(REVOKED_PREFIX)
    }
}

pub mod annotation {
    // Written by users, on pods.
    pub const FRACTION: &str = "vramshare.io/fraction";
    /// How far the pod may borrow. Like the next, it is a size on each card, and can change while the pod runs.
    pub const LIMIT: &str = "vramshare.io/gpu-mem-limit";
    /// The size that the pod is to be resized to.
    pub const REQUEST: &str = "vramshare.io/gpu-mem-request";
    /// `false` keeps the pod from being suspended.
    pub const SUSPEND: &str = "vramshare.io/suspend";
    pub const COMPUTE: &str = "vramshare.io/compute";
    pub const COMPUTE_LIMIT: &str = "vramshare.io/compute-limit";
    pub const LATENCY: &str = "vramshare.io/latency";
    pub const CARDS: &str = "vramshare.io/cards";
    pub const CONTAINERS: &str = "vramshare.io/containers";
    /// Also on a namespace, where it lists the models that its pods may use, and their quotas.
    pub const MODELS: &str = "vramshare.io/models";
    pub const AVOID_MODELS: &str = "vramshare.io/avoid-models";
    pub const UUIDS: &str = "vramshare.io/uuids";
    pub const AVOID_UUIDS: &str = "vramshare.io/avoid-uuids";
    pub const ISOLATED: &str = "vramshare.io/isolated";
    pub const POLICY: &str = "vramshare.io/policy";
    pub const GROUP: &str = "vramshare.io/group";
    pub const GROUP_SIZE: &str = "vramshare.io/group-size";
    pub const GROUP_ALLOWS: &str = "vramshare.io/group-allows";

    // Written by users, on nodes.
    pub const INCLUDE_CARDS: &str = "vramshare.io/include-cards";
    pub const EXCLUDE_CARDS: &str = "vramshare.io/exclude-cards";

    /// Written by the leading replica on its Lease: its settings, as JSON.
    pub const SETTINGS: &str = "vramshare.io/settings";

    // Written by vramshare, on pods.
    pub const RESERVED_NODE: &str = "vramshare.io/reserved-node";
    pub const GPU_INDEX: &str = "vramshare.io/gpu-index";
    pub const GPU_UUID: &str = "vramshare.io/gpu-uuid";
}

/// Aliyun gpushare uses these both as annotations and as variables.
pub mod aliyun {
    pub const IDX: &str = "ALIYUN_COM_GPU_MEM_IDX";
    pub const POD: &str = "ALIYUN_COM_GPU_MEM_POD";
    pub const CONTAINER: &str = "ALIYUN_COM_GPU_MEM_CONTAINER";
    pub const DEV: &str = "ALIYUN_COM_GPU_MEM_DEV";
    pub const ASSIGNED: &str = "ALIYUN_COM_GPU_MEM_ASSIGNED";
    pub const ASSUME_TIME: &str = "ALIYUN_COM_GPU_MEM_ASSUME_TIME";
}

pub mod env {
    pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
    /// Marks the `void` that a pod with no request was given.
    pub const NO_GPU: &str = "VRAMSHARE_NO_GPU";
    pub const TICKET: &str = "VRAMSHARE_TICKET";
    pub const UUIDS: &str = "VRAMSHARE_GPU_UUIDS";
    pub const BYTES: &str = "VRAMSHARE_GPU_MEM_BYTES";
    pub const FRACTION: &str = "VRAMSHARE_GPU_MEM_FRACTION";
    /// NVIDIA's toolkit turns these, in MiB, into the driver's own limit.
    pub const DRIVER_LIMITS: [&str; 2] = ["NVIDIA_GPU_MEMORY_REQUEST", "NVIDIA_GPU_MEMORY_LIMIT"];
}

/// The key of the taint that keeps other pods off a pool's nodes, whose `nvidia.com/gpu` no plugin backs.
pub const POOL_TAINT: &str = "vramshare.io/pool";
/// The namespace of the pods that ask an autoscaler for nodes.
pub const PLACEHOLDERS: &str = "vramshare-placeholders";

/// The pod condition that says why a pod is waiting.
pub const CONDITION: &str = "vramshare.io/Reserved";
/// The one that says what has become of a new size or limit.
pub const RESIZED: &str = "vramshare.io/Resized";

/// The one that a pod has once it has been suspended.
pub const AWAKE: &str = "vramshare.io/Awake";

/// The value of a node's `vramshare.io/node` label. A name may have 253 characters, a label value only 63.
pub fn node_label_value(node: &str) -> String {
    if node.len() <= 63 {
        return node.to_owned();
    }
    let head: String = node.chars().take(46).collect();
    format!("{head}-{:016x}", digest([node]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_node_names_get_distinct_label_values_that_fit() {
        let [a, b] = ["a", "b"].map(|end| node_label_value(&format!("{}{end}", "n".repeat(100))));
        assert_eq!(a.len(), 63);
        assert_ne!(a, b);
        assert_eq!(node_label_value("gpu-1"), "gpu-1");
    }
}
