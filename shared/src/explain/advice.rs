//! What would make a refused pod fit. Each suggestion has been carried out on a copy of the cluster, and has worked there.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;
use jiff::Timestamp;

use super::{
    World,
    answer::Advice,
    step::{Attempt, Step},
};
use crate::{
    Mib,
    api::Request,
    cluster::{Cluster, NodeState, PodFacts},
    ledger::Shortfall,
    names::label,
    placement::{Picker, Reason, Refusal},
    pools::{self, NodeKind, fewest},
};

/// Of the nodes that refuse for one cause, this many are tried, the closest first.
const NODES_TRIED: usize = 3;
const MOST_STEPS: usize = 12;
const MOST_SUGGESTIONS: usize = 6;
const MOST_NEW_NODES: usize = 1024;

/// Where a node lacks something, the pod can do with less, or other pods or processes can make way.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Less,
    End,
    EndOutside,
}

struct Adviser<'a> {
    world: &'a World,
    start: Attempt,
    now: Timestamp,
}

/// `pods` are one pod, or the members of a group. `cluster` is the world's, or a copy that earlier pods have changed.
pub(super) fn advise(
    world: &World,
    cluster: &Cluster,
    pods: &[Arc<PodFacts>],
    refusal: &Refusal,
    now: Timestamp,
) -> Vec<Advice> {
    let Some(pod) = pods.first() else { return Vec::new() };
    let adviser = Adviser { world, start: Attempt::new(cluster, &world.settings, pods, now), now };
    let groups = refusal.groups();
    let on_nodes =
        groups.iter().cartesian_product([Way::Less, Way::End, Way::EndOutside]).filter_map(|(nodes, way)| {
            let tries =
                nodes.iter().take(NODES_TRIED).filter_map(|(node, _)| adviser.clear_the_way(node, way));
            tries.take_while_inclusive(|steps| steps.len() > 1).min_by_key(Vec::len)
        });
    let mut suggestions = on_nodes.unique().sorted_by_key(Vec::len).collect_vec();
    // One that is another with steps added says nothing new.
    let all = suggestions.clone();
    suggestions
        .retain(|steps| !all.iter().any(|other| other != steps && other.iter().all(|it| steps.contains(it))));
    suggestions.truncate(MOST_SUGGESTIONS);
    let mut rebalanced = adviser.start.rebalanced().take(Request::MAX_CARDS.into());
    suggestions.extend(rebalanced.find(|attempt| attempt.outcome().is_ok()).map(|attempt| attempt.steps));

    let pool = pools::choose(cluster, pod, &world.settings);
    match &pool {
        Some(Ok(pool)) => suggestions.push(vec![Step::GrowPool { pool: pool.name.clone() }]),
        _ => suggestions.extend(adviser.add_nodes(pod)),
    }
    let hint = match pool {
        Some(Err(why)) => Some(Advice::new(format!("Declare a pool that suits it: {why}."))),
        None if refusal.nodes.is_empty() => Some(Advice::run(
            "Give a GPU node an agent:",
            format!("kubectl label node NAME {}=true", label::ENABLED),
        )),
        _ => refusal
            .nodes
            .iter()
            .find_map(|(_, reason)| hint(reason, &refusal.request))
            .filter(|_| suggestions.is_empty()),
    };
    suggestions.into_iter().map(|steps| Advice::of_steps(steps, world.tenant.is_none())).chain(hint).collect()
}

/// For the obstacles that no step is known to remove.
fn hint(reason: &Reason, request: &Request) -> Option<Advice> {
    Some(match reason {
        Reason::UnreadableTicket => Advice::new("Create the pod again."),
        Reason::Resting | Reason::BeingEmptied => Advice::new("Ask again in a few seconds."),
        Reason::Stalled => Advice::run("Find out why the node is stuck:", "kubectl vramshare doctor"),
        Reason::Cards(shortfall) if !shortfall.is_for_now() => {
            Advice::new(format!("Add a node that has {request}."))
        }
        _ => return None,
    })
}

impl Adviser<'_> {
    /// Removes one obstacle of a node after another, until the pods fit.
    fn clear_the_way(&self, node: &str, way: Way) -> Option<Vec<Step>> {
        let mut attempt = self.start.clone();
        for _ in 0..MOST_STEPS {
            let Err(refusal) = attempt.outcome() else {
                return Some(attempt.steps).filter(|it| !it.is_empty());
            };
            let refusal = refusal?;
            let (_, reason) = refusal.nodes.iter().find(|(name, _)| name == node)?;
            let state = attempt.cluster().node(node)?;
            let outside =
                state.spec().map_or(Mib::ZERO, |spec| spec.cards.iter().map(|card| spec.unowned(card)).sum());
            let step = match way {
                Way::EndOutside if reason.is_full() && outside > Mib::ZERO => {
                    Step::EndOutside { node: node.into(), mib: outside }
                }
                Way::EndOutside if attempt.steps.is_empty() => return None,
                Way::End | Way::EndOutside if is_held_by_pods(reason) => {
                    return self.end_pods(&attempt, state);
                }
                _ => step_for(reason, state, &refusal.request, attempt.pods.len())?,
            };
            if attempt.steps.contains(&step) && !matches!(step, Step::RaiseQuota { .. }) {
                return None;
            }
            attempt = attempt.take(step);
        }
        None
    }

    /// All of the node's pods are taken off, and then put back, the most important first, while the waiting pods still fit.
    fn end_pods(&self, attempt: &Attempt, node: &NodeState) -> Option<Vec<Step>> {
        let own = attempt.pods.first()?;
        let size = |pod: &PodFacts| {
            node.reservations().filter(|held| pod.id() == Some(&held.id)).map(|held| held.total()).sum()
        };
        // A sibling's replacement would wait in the pod's place.
        let may_end = |pod: &&PodFacts| !(pod.is_daemon || (own.has_controller && pod.owner == own.owner));
        let importance =
            |pod: &&PodFacts| (self.world.may_name(pod), Reverse(pod.priority), size(pod), pod.name.clone());
        let mut ending =
            node.occupants().filter(may_end).sorted_by_key::<(_, _, Mib, _), _>(importance).collect_vec();
        let is_enough = |pods: &[&PodFacts]| attempt.clone().without(pods).outcome().is_ok();
        is_enough(&ending).then_some(())?;
        for pod in ending.clone() {
            let fewer = ending.iter().copied().filter(|other| other.uid != pod.uid).collect_vec();
            if is_enough(&fewer) {
                ending = fewer;
            }
        }
        let named = ending.iter().filter(|pod| self.world.may_name(pod));
        let pods = named.map(|pod| format!("{}/{}", pod.namespace, pod.name)).sorted().collect_vec();
        let (others, mib) = (ending.len() - pods.len(), ending.iter().map(|pod| size(pod)).sum());
        Some([&attempt.steps[..], &[Step::End { node: node.name.clone(), pods, others, mib }]].concat())
    }

    /// The kind of which the fewest nodes will do.
    fn add_nodes(&self, pod: &PodFacts) -> Option<Vec<Step>> {
        let (cluster, start) = (self.start.cluster(), &self.start);
        let picker = Picker::new(cluster, pod, self.now)?;
        let is_chosen = |node: &&NodeState| {
            !matches!(
                picker.admits(node),
                Err(Reason::Selector | Reason::Taint(_) | Reason::VolumeElsewhere(_))
            )
        };
        let most = MOST_NEW_NODES.min(start.pods.len() + cluster.queue().count());
        let kinds = NodeKind::all(cluster, &self.world.settings, cluster.nodes().filter(is_chosen));
        let counts = kinds.iter().filter_map(|kind| {
            Some((fewest(most, |nodes| start.clone().with_nodes(kind, nodes).outcome().is_ok())?, kind))
        });
        counts
            .min_by_key(|(nodes, _)| *nodes)
            .map(|(nodes, kind)| start.clone().with_nodes(kind, nodes).steps)
    }
}

fn is_held_by_pods(reason: &Reason) -> bool {
    reason.is_full()
        || matches!(
            reason,
            Reason::Resource { .. } | Reason::PodLimit(_) | Reason::HostPort(_) | Reason::PodAntiAffinity
        )
}

/// What removes a node's first obstacle, with no other pod ended.
fn step_for(reason: &Reason, state: &NodeState, request: &Request, pods: usize) -> Option<Step> {
    let node = state.name.clone();
    let ask_for = |mib: Mib| (!mib.is_zero()).then_some(Step::AskFor { mib });
    // An isolated pod can only move down to a smaller slice or card that nobody holds.
    let smaller = || {
        let cards = state.spec()?.cards.iter().zip(&state.rooms);
        let idle = cards.filter(|(card, room)| room.idle && request.selector.accepts_kind(card));
        idle.map(|(card, _)| card.capacity_mib).filter(|size| *size < request.selector.min_mib).max()
    };
    Some(match reason.clone() {
        Reason::Cards(_)
            if request.isolated
                && let Some(mib) = smaller() =>
        {
            Step::AskFor { mib }
        }
        Reason::Cards(Shortfall::Full { fitting: 0, .. }) if request.isolated => return None,
        Reason::Cards(Shortfall::Full { free, fitting, .. }) => {
            ask_for(free).or((fitting > 0).then_some(Step::AskForCards { cards: fitting as u8 }))?
        }
        Reason::Cards(Shortfall::TooSmall { largest }) => ask_for(largest)?,
        Reason::Cards(Shortfall::NoCompute { free, .. }) => Step::AskForCompute { millionths: free },
        Reason::Cards(Shortfall::TooFewCards { matching: 0 }) => Step::AcceptAnyCard,
        Reason::Cards(Shortfall::TooFewCards { matching }) => Step::AskForCards { cards: matching as u8 },
        Reason::Cards(Shortfall::OutOfService) => Step::OpenCards { node },
        Reason::Cordoned => Step::Uncordon { node },
        Reason::NotReady => Step::RepairNode { node },
        Reason::NoAgent
        | Reason::Paused
        | Reason::Agent(_)
        | Reason::AgentLacks(_)
        | Reason::UnreadableLedger => Step::RepairAgent { node },
        Reason::Taint(taint) => Step::Tolerate { taint },
        Reason::Selector => Step::SelectAnyNode,
        Reason::ClaimNotReady(claim) | Reason::VolumeElsewhere(claim) => Step::ProvideVolume { claim, node },
        Reason::Resource { name, free, .. } => Step::Request { resource: name, amount: free },
        Reason::HostPort(port) => Step::DropHostPort { port },
        Reason::PodAffinity | Reason::PodAntiAffinity => Step::DropPodAffinity,
        Reason::Spread(_) => Step::DropSpread,
        Reason::Claimed(_) => {
            Step::Outrank { priority: state.claims().iter().map(|claim| claim.priority).max()? }
        }
        Reason::GroupCards => Step::AllowSharedCards,
        Reason::GroupModel(_) => Step::AllowMixedModels,
        Reason::ModelQuota { model, left } => {
            let card = state.spec()?.cards.iter().find(|card| card.model == model)?;
            let each = request.charge_on(card.capacity_mib);
            Step::RaiseQuota { mib: each * pods as u64 - left, model }
        }
        Reason::PodLimit(_) | Reason::Resting | Reason::Stalled | Reason::BeingEmptied => return None,
        Reason::NoNode | Reason::SchedulerRefused | Reason::UnreadableTicket => return None,
    })
}

pub(super) fn opt_in(namespace: &str, then: &str) -> Advice {
    let command = format!("kubectl label namespace {namespace} {}=true --overwrite", label::ENABLED);
    Advice::run(format!("Opt the namespace in{then}:"), command)
}

pub fn no_surge(namespace: &str, deployment: &str) -> Advice {
    let patch = r#"{"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}}"#;
    let command = format!("kubectl patch deployment {deployment} -n {namespace} -p '{patch}'");
    Advice::run("Let a rollout end an old pod before it starts a new one, with maxSurge: 0:", command)
}
