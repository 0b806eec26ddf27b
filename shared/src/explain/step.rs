//! One change that `explain` can suggest: its words, and what it does to a copy of the cluster.

use std::{fmt, sync::Arc};

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Fraction, Mib, Settings,
    api::{AgentState, Amount, CardSelector, feature},
    cluster::{Cluster, NodeState, PodFacts, Resources},
    names::{annotation, resource},
    placement::Refusal,
    pools::{Emptying, NodeKind},
    queue::WhatIf,
    text::{count, quote, some_of},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "step")]
pub enum Step {
    AskFor {
        mib: Mib,
    },
    AskForCards {
        cards: u8,
    },
    AskForCompute {
        millionths: Fraction,
    },
    Request {
        resource: String,
        amount: u64,
    },
    AcceptAnyCard,
    SelectAnyNode,
    Tolerate {
        taint: String,
    },
    DropHostPort {
        port: i32,
    },
    DropPodAffinity,
    DropSpread,
    Outrank {
        priority: i32,
    },
    AllowSharedCards,
    AllowMixedModels,
    ProvideVolume {
        claim: String,
        node: String,
    },
    RaiseQuota {
        model: String,
        mib: Mib,
    },
    /// Each of `pods` is `namespace/name`. `others` are those that the asker may not see.
    End {
        node: String,
        pods: Vec<String>,
        others: usize,
        mib: Mib,
    },
    EndOutside {
        node: String,
        mib: Mib,
    },
    Uncordon {
        node: String,
    },
    RepairNode {
        node: String,
    },
    RepairAgent {
        node: String,
    },
    OpenCards {
        node: String,
    },
    Rebalance,
    /// `kind` is a [`NodeKind`]'s name.
    AddNodes {
        kind: String,
        cards: String,
        nodes: usize,
    },
    GrowPool {
        pool: String,
    },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let allows = annotation::GROUP_ALLOWS;
        match self {
            Self::AskFor { mib } => write!(f, "ask for {mib} or less"),
            Self::AskForCards { cards } => write!(f, "ask for only {}", count((*cards).into(), "card")),
            Self::AskForCompute { millionths: Fraction::ZERO } => {
                f.write_str("ask for no guaranteed compute")
            }
            Self::AskForCompute { millionths } => {
                write!(f, "ask for at most {millionths} guaranteed compute")
            }
            Self::Request { resource, amount: 0 } => write!(f, "request no {resource}"),
            Self::Request { resource, amount } => {
                write!(
                    f,
                    "request at most {} of {resource}",
                    Resources::show(resource, *amount, Mib::from_bytes_down)
                )
            }
            Self::AcceptAnyCard => f.write_str("accept any model and card"),
            Self::SelectAnyNode => f.write_str("remove the pod's nodeSelector and required node affinity"),
            Self::Tolerate { taint } => write!(f, "tolerate the taint {}", quote(taint)),
            Self::DropHostPort { port } => write!(f, "do without the host port {port}"),
            Self::DropPodAffinity => {
                f.write_str("remove the pod's required affinity and anti-affinity to other pods")
            }
            Self::DropSpread => f.write_str("make the pod's spread rules ScheduleAnyway"),
            Self::Outrank { priority } => write!(f, "use a priority above {priority}"),
            Self::AllowSharedCards => {
                write!(f, "add shared-cards to the annotation {allows}, unless the members use NCCL")
            }
            Self::AllowMixedModels => write!(f, "add mixed-models to the annotation {allows}"),
            Self::ProvideVolume { claim, node } => {
                write!(f, "provide the claim {} with a volume that {node} can reach", quote(claim))
            }
            Self::RaiseQuota { model, mib } => {
                write!(f, "have the namespace's quota of {model} raised by {mib}")
            }
            Self::End { node, pods, others, mib } => {
                let own = (!pods.is_empty()).then(|| some_of(pods));
                let others = (*others > 0).then(|| format!("{} of other namespaces", count(*others, "pod")));
                let verb = if others.is_some() { "wait for the end of" } else { "end" };
                write!(f, "{verb} {} on {node}", own.into_iter().chain(others).format(" and "))?;
                if mib.is_zero() { Ok(()) } else { write!(f, ", which frees {mib}") }
            }
            Self::EndOutside { node, mib } => {
                write!(f, "end the processes outside any share on {node}, which hold {mib}")
            }
            Self::Uncordon { node } => write!(f, "uncordon node {node}"),
            Self::RepairNode { node } => write!(f, "repair node {node}, which is not ready"),
            Self::RepairAgent { node } => {
                write!(f, "get the agent on {node} to serve all that the pod requires")
            }
            Self::OpenCards { node } => write!(f, "repair or uncordon the cards of {node}"),
            Self::Rebalance => f.write_str("move other pods together, which frees whole cards"),
            Self::AddNodes { kind, cards, nodes } => match kind.split_once('/').unwrap_or_default() {
                ("pool", pool) => write!(f, "add {} to pool {pool} ({cards})", count(*nodes, "node")),
                (_, node) => write!(f, "add {} like {node} ({cards})", count(*nodes, "node")),
            },
            Self::GrowPool { pool } => write!(f, "wait for the autoscaler to grow pool {pool}"),
        }
    }
}

impl Step {
    /// A command that an operator can carry it out with, or begin with.
    pub fn command(&self) -> Option<String> {
        Some(match self {
            Self::Uncordon { node } => format!("kubectl uncordon {node}"),
            Self::RepairNode { node } => format!("kubectl describe node {node}"),
            Self::RepairAgent { .. } => "kubectl vramshare doctor".into(),
            Self::OpenCards { node } => format!("kubectl vramshare status {node}"),
            Self::Rebalance => "kubectl vramshare rebalance".into(),
            _ => return None,
        })
    }

    /// Whether it makes an earlier step needless.
    fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Request { resource: a, .. }, Self::Request { resource: b, .. }) => a == b,
            (Self::AskFor { .. }, Self::AskFor { .. })
            | (Self::AskForCards { .. }, Self::AskForCards { .. })
            | (Self::AskForCompute { .. }, Self::AskForCompute { .. })
            | (Self::Outrank { .. }, Self::Outrank { .. }) => true,
            _ => false,
        }
    }

    /// Returns whether the step is one that changes the pod.
    fn change(&self, pod: &mut PodFacts) -> bool {
        let PodFacts { sharing: Some(sharing), resources, ports, anti_affinity, priority, .. } = pod else {
            return false;
        };
        let (request, Some(unbound)) = (std::sync::Arc::make_mut(&mut sharing.request), &mut sharing.unbound)
        else {
            return false;
        };
        let constraints = &mut unbound.constraints;
        match self {
            Self::AskFor { mib } if request.isolated => {
                request.selector.min_mib = request.selector.min_mib.min(*mib)
            }
            Self::AskFor { mib } => {
                // The scheduler counts this resource too, and a smaller request would ask for less of it.
                if let Amount::Memory(asked) = std::mem::replace(&mut request.amount, Amount::Memory(*mib)) {
                    let units =
                        resources.get(resource::ALIYUN_MEM).saturating_mul(mib.get()) / asked.get().max(1);
                    resources.set(resource::ALIYUN_MEM, units);
                    request.amount = Amount::Memory(asked.min(*mib));
                }
            }
            Self::AskForCards { cards } => request.cards = request.cards.min(*cards),
            Self::AskForCompute { millionths } => {
                request.compute.guarantee = request.compute.guarantee.min(Some(*millionths))
            }
            Self::Request { resource, amount } => resources.set(resource, *amount),
            Self::AcceptAnyCard => {
                let CardSelector { models, avoid_models, uuids, avoid_uuids, .. } = &mut request.selector;
                (*models, *avoid_models, *uuids, *avoid_uuids) = Default::default();
            }
            Self::SelectAnyNode => {
                (constraints.node_selector, constraints.required_nodes) = Default::default()
            }
            Self::Tolerate { taint } => {
                constraints.tolerations.push(k8s_openapi::api::core::v1::Toleration {
                    key: Some(taint.clone()),
                    operator: Some("Exists".into()),
                    ..Default::default()
                })
            }
            Self::DropHostPort { port } => ports.retain(|it| it.port != *port),
            Self::DropPodAffinity => (constraints.affinity, *anti_affinity) = Default::default(),
            Self::DropSpread => constraints.spread.iter_mut().for_each(|rule| rule.required = false),
            Self::Outrank { priority: other } => *priority = other.saturating_add(1),
            Self::AllowSharedCards => request.group.iter_mut().for_each(|group| group.distinct_cards = false),
            Self::AllowMixedModels => request.group.iter_mut().for_each(|group| group.one_model = false),
            Self::ProvideVolume { claim, .. } => {
                constraints.claims.retain(|it| it != claim);
                return false;
            }
            _ => return false,
        }
        true
    }
}

/// A copy of the cluster in which some pods wait, with the steps that have been taken for them.
#[derive(Clone)]
pub(super) struct Attempt {
    what_if: WhatIf,
    /// One pod, or the members of a group.
    pub pods: Vec<PodFacts>,
    pub steps: Vec<Step>,
    now: Timestamp,
}

impl Attempt {
    pub fn new(cluster: &Cluster, settings: &Settings, pods: &[Arc<PodFacts>], now: Timestamp) -> Self {
        let pods = pods.iter().map(|pod| PodFacts::clone(pod)).collect();
        Self { what_if: WhatIf::new(cluster, settings.policy, now), pods, steps: Vec::new(), now }
    }

    pub fn cluster(&self) -> &Cluster {
        self.what_if.cluster()
    }

    /// `Ok` if the pods get their places once those that are ahead of them have been served.
    pub fn outcome(&self) -> Result<(), Option<Box<Refusal>>> {
        self.outcome_in(self.what_if.clone())?;
        // Where earlier waiters go depends on the pods that exist, and their turn may come before ours are changed, or after.
        let is_changed = self.pods.iter().any(|pod| pod.created == self.now);
        if !is_changed || self.cluster().queue().nth(self.pods.len()).is_none() {
            return Ok(());
        }
        let mut changed = self.what_if.clone();
        self.pods.iter().for_each(|pod| changed.as_mut().apply_pod(pod.clone()));
        self.outcome_in(changed)
    }

    fn outcome_in(&self, mut after: WhatIf) -> Result<(), Option<Box<Refusal>>> {
        let is_own = |other: &PodFacts| self.pods.iter().any(|pod| pod.uid == other.uid);
        let turn = self.pods.iter().map(|pod| (-i64::from(pod.priority), pod.created)).min();
        let ahead = self
            .cluster()
            .queue()
            .take_while(|other| Some((-i64::from(other.priority), other.created)) <= turn);
        let own = self.pods.iter().map(|pod| {
            let mut pod = pod.clone();
            // It may no longer be like the pods that it was like.
            pod.unbound_mut().into_iter().for_each(|unbound| unbound.shape = 0);
            Arc::new(pod)
        });
        let left = after.serve(ahead.filter(|other| !is_own(other)).cloned().chain(own));
        let own = left.last().filter(|it| is_own(&it.pods[0]) && it.pods.len() == self.pods.len());
        own.map_or(Ok(()), |own| Err(after.refusal(own).map(Box::new)))
    }

    /// For the steps that name all that they change.
    pub fn take(mut self, step: Step) -> Self {
        for pod in &mut self.pods {
            // A pod that is created again joins the queue anew.
            if step.change(pod) {
                pod.created = self.now;
            }
        }
        let cluster = self.what_if.as_mut();
        match (&step, self.pods.first()) {
            (Step::RaiseQuota { model, mib }, Some(pod)) => {
                cluster.raise_model_quota(&pod.namespace, model, *mib)
            }
            (
                Step::EndOutside { node, .. }
                | Step::Uncordon { node }
                | Step::RepairNode { node }
                | Step::RepairAgent { node }
                | Step::OpenCards { node },
                _,
            ) => {
                cluster.change_reservations(node, |state| _ = repair(state, &step));
            }
            _ => {}
        }
        self.steps.retain(|earlier| !step.replaces(earlier));
        self.steps.push(step);
        self
    }

    pub fn without(mut self, pods: &[&PodFacts]) -> Self {
        pods.iter().for_each(|pod| self.what_if.remove(pod));
        self
    }

    pub fn with_nodes(mut self, kind: &NodeKind, nodes: usize) -> Self {
        kind.add_to(self.what_if.as_mut(), nodes);
        self.take(Step::AddNodes { kind: kind.name.clone(), cards: kind.cards(), nodes })
    }

    /// The attempts after each card that `rebalance` would free.
    pub fn rebalanced(&self) -> impl Iterator<Item = Self> {
        Emptying::rebalance(self.cluster(), self.now).map(|(.., after)| {
            let mut attempt = self.clone();
            *attempt.what_if.as_mut() = after;
            attempt.take(Step::Rebalance)
        })
    }
}

fn repair(node: &mut NodeState, step: &Step) -> Option<()> {
    let (facts, spec) = (node.facts.as_mut()?, &mut node.ledger.as_mut()?.spec);
    // The taints that Kubernetes sets for the fault go with it.
    let mut lift = |ends: &[&str]| {
        facts
            .taints
            .retain(|it| it.key.strip_prefix("node.kubernetes.io/").is_none_or(|end| !ends.contains(&end)))
    };
    match step {
        Step::Uncordon { .. } => {
            lift(&["unschedulable"]);
            facts.cordoned = false;
        }
        Step::RepairNode { .. } => {
            lift(&["not-ready", "unreachable"]);
            facts.ready = true;
        }
        Step::EndOutside { .. } => {
            for at in 0..spec.cards.len() {
                spec.cards[at].outside_mib = spec.cards[at].outside_mib - spec.unowned(&spec.cards[at]);
            }
        }
        Step::OpenCards { .. } => {
            spec.cordoned.clear();
            spec.cards.iter_mut().for_each(|card| card.fault = None);
        }
        _ => {
            (facts.has_plugin, facts.is_published, node.ledger_problem) = (true, true, None);
            spec.agent.state = AgentState::Serving;
            spec.agent.features.extend(feature::ALL.into_iter().chain(feature::OPTIONAL).map(String::from));
        }
    }
    Some(())
}
