//! What one node needs: the next step for each of its reservations, its pods' annotations, and the Node's labels and capacity.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    Action, Notice, Verification, capacity,
    conditions::{annotations_to_write, show_reservation},
    eviction::evictions,
    recalling,
};
use crate::{
    Settings,
    api::{AgentState, Reservation},
    cluster::{Cluster, Edit, Labels, NodeFacts, NodeState, PodFacts},
    names::label,
    steering::{self, Hold, Mover, State, Steered, Step, timing::LATE},
};

/// What the earlier steps of a pass have found.
pub(super) struct Situation<'a> {
    pub unpinned: &'a BTreeMap<String, Vec<Arc<PodFacts>>>,
    pub short_groups: &'a HashSet<String>,
    pub others_wait: bool,
    pub has_spare_placeholders: bool,
    /// See [`capacity::first_publication`].
    pub publishes: bool,
    /// Since when this leader has been able to write: its first pass, or the end of an outage.
    pub at_work_since: Timestamp,
}

pub(super) fn plan(
    cluster: &Cluster,
    settings: &Settings,
    node: &NodeState,
    situation: &Situation<'_>,
    mover: &mut Mover,
    now: Timestamp,
) -> Vec<Action> {
    let mut actions = Vec::from_iter(is_left(node).then(|| Action::DeleteLedger { node: node.name.clone() }));
    let Some(facts) = node.facts.as_ref().filter(|_| actions.is_empty()) else { return actions };
    let hold = |pod: &PodFacts, held: &Reservation| {
        let is_new = now.duration_since(held.at.0.max(situation.at_work_since)) < LATE;
        [
            (Hold::Group, situation.short_groups.contains(&held.id)),
            (Hold::Outage, mover.outage.may_hide_labels(facts, now)),
            (Hold::Loans, node.spec().is_some_and(|spec| spec.awaits_loans(held))),
            (Hold::Placeholders, is_new && situation.has_spare_placeholders),
            (Hold::Annotations, is_new && annotations_to_write(settings, node, pod, held).is_some()),
        ]
        .into_iter()
        .find_map(|(hold, applies)| applies.then_some(hold))
    };
    let unpinned = situation.unpinned.get(&node.name).map_or(&[][..], Vec::as_slice);
    let mut pods = steering::steered(cluster, node, unpinned, hold);

    if node.ledger_problem.is_none() {
        actions.extend(evictions(cluster, settings, now, node));
        // A pod that the scheduler keeps refusing here would cost a borrower at each try.
        let is_next = |held: &Reservation| {
            let pod = pods
                .iter()
                .find(|it| it.id == held.id && it.state == State::Held(Hold::Loans))
                .and_then(|it| it.pod);
            pod.is_some_and(|pod| {
                mover.setbacks(pod).all(|(name, setback)| *name != node.name || setback.refusals < 2)
            })
        };
        actions.extend(recalling::evictions(cluster, node, is_next, now));
        let step = |&steered: &Steered<'_>| mover.step(cluster, node, steered, situation.others_wait, now);
        let steps: Vec<_> = pods.iter().map(step).collect();
        steering::pace(node, &mut pods, mover, now);
        for (&steered, step) in pods.iter().zip(steps) {
            match step {
                Some(step) => actions.extend(carry_out(node, steered, step)),
                None if matches!(steered.state, State::Withdrawing | State::Ended) => {}
                None => actions.extend(show_reservation(cluster, settings, node, steered, now)),
            }
        }
    }
    if facts.is_published || situation.publishes {
        actions.extend(patch_node(cluster, settings, node, facts, &pods, now));
    }
    actions
}

/// Whether the passing of time alone may call for more.
pub(super) fn waits_on_time(node: &NodeState) -> bool {
    let has_revocation =
        |facts: &NodeFacts| facts.labels.keys().any(|key| key.starts_with(label::REVOKED_PREFIX));
    node.facts.as_ref().is_some_and(has_revocation)
        || node.spec().is_some_and(|spec| {
            node.facts.as_ref().is_some_and(|facts| !facts.is_published)
                || !spec.reservations.iter().all(Reservation::is_started)
                || spec.started().any(|held| held.recalled)
                || spec.offenders().next().is_some()
                || spec.cards.iter().any(|card| card.failure().is_some())
        })
}

/// Whether its ledger has outlived the Node, or the agent, which is then not there to release what it started.
fn is_left(node: &NodeState) -> bool {
    let Some(spec) = node.spec() else { return false };
    let is_idle = spec.agent.state == AgentState::Stopped
        && spec.reservations.iter().all(|held| held.uid().is_some_and(|uid| !node.bound.contains_key(uid)));
    node.facts.as_ref().is_none_or(|facts| is_idle && !facts.wants_agent() && !facts.has_plugin)
}

fn carry_out(node: &NodeState, Steered { id, pod, held, .. }: Steered<'_>, step: Step) -> Vec<Action> {
    let (name, id) = (node.name.clone(), id.to_owned());
    match step {
        Step::Drop => vec![Action::Edit { node: name, edit: Edit::Drop { id } }],
        Step::Verify => {
            let namespace = held.map(|held| held.namespace.clone()).unwrap_or_default();
            vec![Action::Verify(Verification { node: name, id, namespace, pod: pod.cloned() })]
        }
        Step::Withdraw(cause) => {
            let moving = pod.zip(cause).map(|(pod, cause)| {
                let message = format!("giving up the reservation on node {name}: {cause}");
                Action::Moving {
                    pod: pod.clone(),
                    notice: Notice { is_warning: false, reason: "Moving".into(), message },
                }
            });
            [Action::Edit { node: name, edit: Edit::Withdraw { id } }].into_iter().chain(moving).collect()
        }
    }
}

fn patch_node(
    cluster: &Cluster,
    settings: &Settings,
    node: &NodeState,
    facts: &NodeFacts,
    pods: &[Steered<'_>],
    now: Timestamp,
) -> Option<Action> {
    let has_residents = pods.iter().any(|pod| pod.state == State::Bound);
    let is_ours = node.ledger.is_some()
        || (facts.labels.contains_key(label::NODE) && (facts.has_plugin || has_residents));
    let cards = capacity::shown_cards(node, facts, settings).filter(|_| is_ours);
    let mut wanted =
        if is_ours { steering::labels(cluster, &node.name, &facts.labels, pods, now) } else { Labels::new() };
    wanted.extend(cards.map(|_| (label::SHOWS_CARDS.to_owned(), "true".to_owned())));

    let removed = facts.labels.keys().filter(|key| label::is_steering(key) && !wanted.contains_key(*key));
    let mut labels: BTreeMap<_, _> = removed.map(|key| (key.clone(), None)).collect();
    let changed = wanted.into_iter().filter(|(key, value)| facts.labels.get(key) != Some(value));
    labels.extend(changed.map(|(key, value)| (key, Some(value))));
    let resources = capacity::changes(cluster, node, facts, is_ours, cards);
    (!labels.is_empty() || !resources.is_empty()).then(|| Action::PatchNode {
        node: node.name.clone(),
        version: facts.version,
        labels,
        resources,
    })
}
