//! The reconciler's decisions.
//!
//! Each pass compares the ledgers, node labels, capacity and pod annotations with the pods, and returns the
//! actions that would remove the difference. It is level-triggered: an action that is lost, fails, or races with a
//! second leader is simply planned again. The planner's own memory only paces it, and can be lost at any time.

mod action;
mod capacity;
mod claims;
mod conditions;
mod emptying;
mod eviction;
mod fallback;
mod nodes;
mod pins;
mod recalling;
mod scale_up;
mod sleeping;
mod stretching;
mod waiting;

use std::collections::BTreeSet;

use jiff::Timestamp;

pub use self::{
    action::{Action, Notice, PodPatch, Preempt, Verification},
    eviction::eviction_stands,
    waiting::preemption_stands,
};
use self::{
    conditions::Explainer, emptying::Emptier, eviction::FailedCards, nodes::Situation, pins::Pins,
    scale_up::ScaleUp, stretching::Stretcher, waiting::Queue,
};
use crate::{
    Settings,
    cluster::Cluster,
    steering::{Mover, Outage},
};

/// Each step of a pass has its own memory, and returns what it has decided.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    pins: Pins,
    queue: Queue,
    scale_up: ScaleUp,
    explainer: Explainer,
    emptier: Emptier,
    stretcher: Stretcher,
    mover: Mover,
    failed_cards: FailedCards,
    /// Nodes to look at again even if they do not change. `None` until the first pass, which looks at all.
    unsettled: Option<BTreeSet<String>>,
    /// Until then no node gets a capacity that it lacks. Set in the first pass.
    publishes_at: Option<Timestamp>,
    first_pass: Option<Timestamp>,
}

impl Planner {
    pub fn set_outage(&mut self, outage: Outage) {
        self.mover.outage = outage;
    }

    /// Reservations among the actions are held in the index until they are written or let go.
    pub fn pass(&mut self, cluster: &mut Cluster, settings: &Settings, now: Timestamp) -> Vec<Action> {
        self.mover.forget_what_is_gone(cluster);
        let first_pass = *self.first_pass.get_or_insert(now);
        let publishes =
            now >= *self.publishes_at.get_or_insert_with(|| capacity::first_publication(cluster, now));
        let mut nodes =
            self.unsettled.take().unwrap_or_else(|| cluster.nodes().map(|node| node.name.clone()).collect());

        let pins = self.pins.check(cluster, now);
        let mut served = self.queue.serve(cluster, settings, &self.mover, &pins.in_doubt, now);
        let placeholders = self.scale_up.plan(cluster, settings, &mut served.waits, now);
        let mut actions = [pins.reads, served.actions, placeholders.actions].concat();
        actions.extend(self.explainer.explain_waits(cluster, &served.waits, now));
        actions.extend(self.emptier.plan(cluster, settings, &served.blocking, &mut served.claims, now));
        actions.extend(served.claims.edits(cluster, settings, now));

        let situation = Situation {
            unpinned: &pins.lost,
            short_groups: &served.short_groups,
            others_wait: !served.waits.is_empty(),
            has_spare_placeholders: placeholders.has_spare,
            publishes,
            at_work_since: self.mover.outage.last_failure().unwrap_or_default().max(first_pass),
        };
        nodes.extend(cluster.take_touched());
        nodes.extend(pins.lost.keys().cloned());
        actions.extend(self.stretcher.plan(cluster, settings, &nodes, now));
        self.failed_cards.forget_those_that_are_well(cluster);
        nodes.retain(|name| {
            let Some(node) = cluster.node(name) else { return false };
            let planned = actions.len();
            actions.extend(nodes::plan(cluster, settings, node, &situation, &mut self.mover, now));
            actions.extend(self.failed_cards.evictions(settings, node, now));
            actions.len() > planned || nodes::waits_on_time(node)
        });
        self.unsettled = Some(nodes);
        actions
    }
}
