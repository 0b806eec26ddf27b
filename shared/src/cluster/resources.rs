//! CPU, memory and the other resources that the scheduler adds up.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::core::v1::{Container, PodSpec, PodStatus},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{
    Mib,
    containers::{all_containers, effective},
    names, quantity,
};

/// Our own resources are left out: the ledger is the exact account of those.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    pub other: Vec<(String, u64)>,
}

impl Resources {
    pub fn listed(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        let mut resources = Self::default();
        for (name, quantity) in list.into_iter().flatten() {
            resources.add_one(name, value(name, quantity));
        }
        resources
    }

    /// A pod's effective request, overhead included.
    ///
    /// While it is resized in place, it is counted as the scheduler counts it: a container has the more of what it asks for and
    /// what it has, and only the latter if the kubelet finds the change infeasible.
    pub fn held_by(spec: &PodSpec, status: &PodStatus) -> Self {
        let mut conditions = status.conditions.iter().flatten().filter(|it| it.type_ == "PodResizePending");
        let is_infeasible = status.resize.as_deref() == Some("Infeasible")
            || conditions.any(|it| it.reason.as_deref() == Some("Infeasible"));
        let has = |container: &Container, name: &str| {
            let mut statuses =
                status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
            let own = statuses.find(|it| it.name == container.name)?;
            let lists = [&own.resources.as_ref()?.requests, &own.allocated_resources];
            lists
                .into_iter()
                .flatten()
                .filter_map(|list| list.get(name))
                .map(|quantity| value(name, quantity))
                .max()
        };
        let lists = all_containers(spec).flat_map(|c| &c.resources).chain(&spec.resources);
        let names: BTreeSet<_> =
            lists.flat_map(|r| [&r.requests, &r.limits]).flatten().flatten().map(|(n, _)| n).collect();
        let mut resources = Self::listed(spec.overhead.as_ref());
        for name in names {
            let of_pod = spec.resources.as_ref().and_then(|r| r.requests.as_ref()?.get(name));
            let of_containers = effective(spec, |container| {
                // A limit stands in for a missing request, as it does once the API server has filled in defaults.
                let mut lists = container.resources.iter().flat_map(|r| [&r.requests, &r.limits]).flatten();
                let asked = lists.find_map(|list| list.get(name)).map_or(0, |quantity| value(name, quantity));
                has(container, name).map_or(asked, |has| if is_infeasible { has } else { has.max(asked) })
            });
            // From Kubernetes 1.37 this default is filled in only after admission.
            let limit = spec.resources.as_ref().and_then(|r| r.limits.as_ref()?.get(name));
            let of_pod = of_pod.or(limit.filter(|_| of_containers == 0));
            resources.add_one(name, of_pod.map_or(of_containers, |quantity| value(name, quantity)));
        }
        resources
    }

    pub fn get(&self, name: &str) -> u64 {
        self.other.iter().find(|(other, _)| other == name).map_or(0, |(_, amount)| *amount)
    }

    pub fn add(&mut self, more: &Self) {
        self.cpu_milli = self.cpu_milli.saturating_add(more.cpu_milli);
        self.memory_bytes = self.memory_bytes.saturating_add(more.memory_bytes);
        for (name, amount) in &more.other {
            self.add_one(name, *amount);
        }
    }

    pub fn remove(&mut self, less: &Self) {
        self.cpu_milli = self.cpu_milli.saturating_sub(less.cpu_milli);
        self.memory_bytes = self.memory_bytes.saturating_sub(less.memory_bytes);
        self.other.iter_mut().for_each(|(name, amount)| *amount = amount.saturating_sub(less.get(name)));
    }

    pub fn set(&mut self, name: &str, amount: u64) {
        match name {
            "cpu" => self.cpu_milli = 0,
            "memory" => self.memory_bytes = 0,
            _ => self.other.retain(|(other, _)| other != name),
        }
        self.add_one(name, amount);
    }

    /// An amount of a resource, for people. `round` makes MiB of bytes.
    pub fn show(name: &str, amount: u64, round: fn(u64) -> Mib) -> String {
        match name {
            "cpu" => format!("{amount}m"),
            "memory" | "ephemeral-storage" => round(amount).to_string(),
            _ => amount.to_string(),
        }
    }

    fn add_one(&mut self, name: &str, amount: u64) {
        let total = match name {
            _ if amount == 0 || name.starts_with(names::PREFIX) => return,
            "cpu" => &mut self.cpu_milli,
            "memory" => &mut self.memory_bytes,
            _ => match self.other.iter_mut().find(|(other, _)| other == name) {
                Some((_, total)) => total,
                None => return self.other.push((name.to_owned(), amount)),
            },
        };
        *total = total.saturating_add(amount);
    }

    /// The first resource of this request that does not fit: its name, and how much is needed and free.
    pub fn lacking(&self, allocatable: &Self, used: &Self) -> Option<(&str, u64, u64)> {
        let usual = [
            ("cpu", self.cpu_milli, allocatable.cpu_milli.saturating_sub(used.cpu_milli)),
            ("memory", self.memory_bytes, allocatable.memory_bytes.saturating_sub(used.memory_bytes)),
        ];
        let free = |name| allocatable.get(name).saturating_sub(used.get(name));
        let other = self.other.iter().map(|(name, need)| (name.as_str(), *need, free(name)));
        usual.into_iter().chain(other).find(|(_, need, free)| need > free)
    }
}

fn value(name: &str, quantity: &Quantity) -> u64 {
    match if name == "cpu" { quantity::millis(&quantity.0) } else { quantity::units(&quantity.0) } {
        Ok(value) => value,
        Err(quantity::Error::TooLarge) => u64::MAX,
        // The API server refuses these.
        Err(quantity::Error::Malformed | quantity::Error::Negative) => 0,
    }
}
