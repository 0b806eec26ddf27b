//! ResourceQuotas and LimitRanges. They are checked after admission, so they see only the resources that we leave on a pod.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::core::v1::{LimitRange, ResourceQuota, ResourceQuotaSpec},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{Cluster, Labels, Resources, namespaced};
use crate::{Mib, names::label, quantity, request::Denial, text::quote};

/// The key that counts every sharing pod.
pub const GPU_QUOTA: &str = "requests.vramshare.io/gpu-mem";
/// The keys under which a quota counts each part of a [`QuotaUse`].
const COUNTED: [&[&str]; 4] =
    [&[GPU_QUOTA], &["requests.cpu", "cpu"], &["requests.memory", "memory"], &["pods", "count/pods"]];

#[derive(Clone, Debug, Default)]
pub struct Quotas {
    /// By `namespace/name`, as is the next.
    pub(super) by_name: BTreeMap<String, Quota>,
    pub(super) limit_ranges: BTreeMap<String, Bounds>,
}

/// What some pods count for: bytes of GPU memory, millicores, bytes of host memory, and their number.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuotaUse([u64; 4]);

#[derive(Clone, Debug)]
pub struct Quota {
    /// The keys of its `hard` that name extended resources.
    pub keys: BTreeSet<String>,
    /// If so, it may not count a given pod.
    pub is_scoped: bool,
    /// Whether it also limits something that a pod has, and that is not counted here.
    pub has_others: bool,
    hard: [Option<u64>; 4],
    used: QuotaUse,
    /// The first key for pods of which more is used than it allows, as after it was lowered.
    exceeded: Option<String>,
    classes: Classes,
}

/// What a quota's scope says of PriorityClasses.
#[derive(Clone, Debug)]
enum Classes {
    /// It allows some pods of these, which is how Kubernetes grants a class whose use is limited.
    Granted(Vec<String>),
    /// It allows no pod of these, and has no other scope.
    Forbidden(Vec<String>),
}

impl Classes {
    fn of(spec: &ResourceQuotaSpec) -> Self {
        let scopes = || spec.scope_selector.iter().flat_map(|it| &it.match_expressions).flatten();
        let by_class = scopes().filter(|it| it.scope_name == "PriorityClass" && it.operator == "In");
        let named = by_class.flat_map(|scope| scope.values.iter().flatten().cloned()).collect();
        let allows_pods = ["pods", "count/pods"].iter().all(|key| amount(&spec.hard, key) != Some(0));
        match scopes().count() + spec.scopes.iter().flatten().count() {
            _ if allows_pods => Self::Granted(named),
            1 if !Vec::is_empty(&named) => Self::Forbidden(named),
            _ => Self::Granted(Vec::new()),
        }
    }
}

/// What a LimitRange says of extended resources.
#[derive(Clone, Debug)]
pub struct Bounds(pub Vec<Bound>);

#[derive(Clone, Debug)]
pub struct Bound {
    pub resource: String,
    /// Otherwise it is for each container.
    pub is_for_pod: bool,
    pub min: Option<u64>,
    pub max: Option<u64>,
    /// What a container gets that does not ask. The API server takes `max` for that, where none is written.
    pub default: Option<u64>,
}

type Amounts = Option<BTreeMap<String, Quantity>>;

fn amount(amounts: &Amounts, key: &str) -> Option<u64> {
    let Quantity(text) = amounts.as_ref()?.get(key)?;
    if key.ends_with("cpu") { quantity::millis(text) } else { quantity::units(text) }.ok()
}

impl QuotaUse {
    pub fn of_pod(gpu: Mib, resources: &Resources) -> Self {
        Self([gpu.bytes(), resources.cpu_milli, resources.memory_bytes, 1])
    }

    pub fn plus(self, more: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_add(more.0[at])))
    }

    pub fn minus(self, less: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_sub(less.0[at])))
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }
}

impl From<&ResourceQuota> for Quota {
    fn from(quota: &ResourceQuota) -> Self {
        let (spec, used) =
            (quota.spec.clone().unwrap_or_default(), quota.status.clone().unwrap_or_default().used);
        let counted =
            |amounts: &Amounts| COUNTED.map(|keys| keys.iter().filter_map(|key| amount(amounts, key)).min());
        let is_other = |key: &String| {
            (key.starts_with("limits.") || key.starts_with("requests."))
                && !key.ends_with(".storage")
                && !COUNTED.concat().contains(&key.as_str())
        };
        let is_for_pods = |key: &String| is_other(key) || COUNTED.concat().contains(&key.as_str());
        let mut keys = spec.hard.iter().flat_map(BTreeMap::keys);
        let exceeded = keys.find(|key| is_for_pods(key) && amount(&used, key) > amount(&spec.hard, key));
        Self {
            exceeded: exceeded.cloned(),
            classes: Classes::of(&spec),
            has_others: spec.hard.iter().flat_map(BTreeMap::keys).any(is_other),
            keys: spec
                .hard
                .iter()
                .flat_map(BTreeMap::keys)
                .filter(|key| key.contains('/'))
                .cloned()
                .collect(),
            is_scoped: spec.scope_selector.is_some() || spec.scopes.is_some_and(|scopes| !scopes.is_empty()),
            hard: counted(&spec.hard),
            used: QuotaUse(counted(&used).map(Option::unwrap_or_default)),
        }
    }
}

impl From<&LimitRange> for Bounds {
    fn from(range: &LimitRange) -> Self {
        let mut bounds = Vec::new();
        for item in range.spec.iter().flat_map(|spec| &spec.limits) {
            let keys = [&item.min, &item.max, &item.default].into_iter().flatten().flat_map(BTreeMap::keys);
            for key in keys.filter(|key| key.contains('/')).collect::<BTreeSet<_>>() {
                let [min, max, default] =
                    [&item.min, &item.max, &item.default].map(|amounts| amount(amounts, key));
                bounds.push(Bound {
                    resource: key.clone(),
                    is_for_pod: item.type_ == "Pod",
                    min,
                    max,
                    default,
                });
            }
        }
        Self(bounds)
    }
}

impl Quota {
    /// The GPU memory that it allows all of its namespace's pods.
    pub fn gpu_mem(&self) -> Option<Mib> {
        self.hard[0].filter(|_| !self.is_scoped).map(Mib::from_bytes_down)
    }

    /// What Kubernetes takes to be left of its GPU memory, whatever its scope.
    pub fn gpu_mem_left(&self) -> Option<Mib> {
        Some(Mib::from_bytes_down(self.hard[0]?.saturating_sub(self.used.0[0])))
    }
}

impl Quotas {
    pub fn of(&self, namespace: &str) -> impl Iterator<Item = (&String, &Quota)> + Clone {
        namespaced::entries(&self.by_name, namespace)
    }

    /// Each with its LimitRange's name.
    pub fn bounds(&self, namespace: &str) -> impl Iterator<Item = (&String, &Bound)> {
        namespaced::entries(&self.limit_ranges, namespace)
            .flat_map(|(name, Bounds(all))| all.iter().map(move |bound| (name, bound)))
    }

    /// The names of the quotas and LimitRanges that may refuse or change a pod in ways that are not foreseen here.
    pub fn unforeseen(&self, namespace: &str) -> impl Iterator<Item = String> {
        let quotas = self.of(namespace).filter(|(_, quota)| {
            (quota.is_scoped || quota.has_others) && !matches!(quota.classes, Classes::Forbidden(_))
        });
        let ranges =
            namespaced::entries(&self.limit_ranges, namespace).map(|(name, _)| format!("LimitRange {name}"));
        quotas.map(|(name, _)| format!("quota {name}")).chain(ranges)
    }

    /// Why the namespace could not have this much more, as in "the quota a/b has 1 GiB of … left".
    pub fn refusal(&self, namespace: &str, more: QuotaUse) -> Option<String> {
        self.of(namespace).filter(|(_, quota)| !quota.is_scoped).find_map(|(name, quota)| {
            let left = |at: usize| Some(quota.hard[at]?.saturating_sub(quota.used.0[at]));
            let (at, left) = (0..COUNTED.len())
                .filter_map(|at| Some((at, left(at)?)))
                .find(|(at, left)| more.0[*at] > *left)?;
            let left = match at {
                1 => format!("{left}m"),
                3 => left.to_string(),
                _ => Mib::from_bytes_down(left).to_string(),
            };
            Some(format!("the quota {name} has {left} of {} left", COUNTED[at][0]))
        })
    }

    /// Why a pod with these requests might not be created again once it has gone, even with no more than it has.
    pub fn refusal_of_same(&self, namespace: &str, pod: &Resources) -> Option<String> {
        self.of(namespace).find_map(|(name, quota)| {
            let asked = [(1, pod.cpu_milli), (2, pod.memory_bytes)];
            let unasked = asked.into_iter().find(|(at, amount)| quota.hard[*at].is_some() && *amount == 0);
            let exceeded =
                quota.exceeded.as_ref().map(|key| format!("the quota {name} is exceeded in {key}"));
            exceeded.or(unasked.map(|(at, _)| format!("the quota {name} needs {} to be set", COUNTED[at][0])))
        })
    }

    pub fn grant_class(&self, namespace: &str, class: &str) -> bool {
        self.of(namespace).any(
            |(_, it)| matches!(&it.classes, Classes::Granted(all) if all.iter().any(|named| named == class)),
        )
    }

    /// The quota that allows no pod of the PriorityClass.
    pub fn forbidding_class(&self, namespace: &str, class: &str) -> Option<&String> {
        let forbids = |it: &Quota| matches!(&it.classes, Classes::Forbidden(all) if all.iter().any(|named| named == class));
        self.of(namespace).find(|(_, quota)| forbids(quota)).map(|(name, _)| name)
    }
}

/// For trying changes on a copy.
impl Cluster {
    pub fn change_quota_use(&mut self, namespace: &str, change: impl Fn(QuotaUse) -> QuotaUse) {
        let quotas = self.quotas.by_name.iter_mut().filter(|(name, _)| namespaced::is_in(name, namespace));
        quotas.for_each(|(_, quota)| quota.used = change(quota.used));
    }

    /// Adds a quota that does not exist yet, and counts the pods that are there against it.
    pub fn assume_quota(&mut self, quota: &ResourceQuota) {
        let pods = self.pods.iter().filter(|pod| Some(&pod.namespace) == quota.metadata.namespace.as_ref());
        let uses = pods.filter(|pod| pod.end.is_none()).map(|pod| {
            QuotaUse::of_pod(pod.sharing.as_ref().map_or(Mib::ZERO, |it| it.charged), &pod.resources)
        });
        let used = uses.fold(QuotaUse::default(), QuotaUse::plus);
        self.quotas.by_name.insert(super::key(quota), Quota { used, ..quota.into() });
    }
}

/// The most that one pod may book, by its namespace's labels.
pub fn max_gpu_mem(labels: &Labels) -> Result<Option<Mib>, Denial> {
    let Some(text) = labels.get(label::MAX_GPU_MEM) else { return Ok(None) };
    let size =
        quantity::units(text).ok().map(Mib::from_bytes_down).filter(|size| !size.is_zero() || text == "0");
    let wrong = || {
        Denial(format!(
            "the namespace's label {} is {}; make it a size with a unit, such as 8Gi",
            label::MAX_GPU_MEM,
            quote(text)
        ))
    };
    size.map(Some).ok_or_else(wrong)
}
