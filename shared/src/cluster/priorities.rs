//! PriorityClasses. The API server gives a pod its priority, but a workload's template has only the class's name.

use k8s_openapi::api::scheduling::v1::PriorityClass;

use super::{Cluster, PodFacts};

#[derive(Clone, Debug)]
pub(super) struct PriorityFacts {
    value: i32,
    never_preempts: bool,
    is_default: bool,
}

impl From<&PriorityClass> for PriorityFacts {
    fn from(class: &PriorityClass) -> Self {
        Self {
            value: class.value.unwrap_or(0),
            never_preempts: class.preemption_policy.as_deref() == Some("Never"),
            is_default: class.global_default == Some(true),
        }
    }
}

impl Cluster {
    /// A template's pod, with what the API server will give it from its class.
    pub fn with_priority(&self, mut pod: PodFacts) -> PodFacts {
        let Some(unbound) = pod.sharing.as_mut().and_then(|it| it.unbound.as_mut()) else { return pod };
        let class = match &unbound.priority_class {
            Some(name) => self.priority_classes.get(name),
            None => self.priority_classes.values().find(|class| class.is_default),
        };
        if let Some(class) = class {
            (pod.priority, unbound.never_preempts) = (class.value, class.never_preempts);
        }
        pod
    }
}
