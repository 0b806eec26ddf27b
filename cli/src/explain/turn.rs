//! A waiting pod's turn: its place in the queue, what it has claimed, and who would be evicted for it.

use std::sync::Arc;

use serde::Serialize;
use vramshare_shared::{
    Settings, SignedDuration, Timestamp,
    cluster::{Cluster as Index, PodFacts},
    queue::{Preemptor, Victims, Waiters, claimed_cards},
    text::count,
};

use crate::{output::Page, terminal::some_of};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// From 1, among the pods that wait.
    pub position: usize,
    pub waiting: usize,
    pub priority: i32,
    /// Each as `NODE/INDEX`.
    pub claimed_cards: Vec<String>,
    pub is_preempting: bool,
    /// The pods that would be evicted for it, or are being evicted.
    pub victims: Vec<String>,
    /// Why nobody can be.
    pub obstacle: Option<String>,
    /// At what age it may claim cards for having waited long, unless it has reached that.
    pub claims_after: Option<SignedDuration>,
}

pub fn name_with_priority(pod: &PodFacts) -> String {
    format!("{}/{} (priority {})", pod.namespace, pod.name, pod.priority)
}

impl Turn {
    pub fn of(index: &Index, settings: &Settings, waiters: &Waiters, pod: &PodFacts, now: Timestamp) -> Self {
        let is_waiting = |other: &&Arc<PodFacts>| {
            other.uid != pod.uid
                && other.id().is_some_and(|id| index.holders(id).is_empty())
                && other.unbound().is_some_and(|unbound| unbound.is_schedulable())
        };
        let others: Vec<_> = index.pods().unbound().filter(is_waiting).collect();
        let claims = waiters.claims(index);
        let mut turn = Self {
            position: 1 + others.partition_point(|other| other.queue_key() < pod.queue_key()),
            waiting: 1 + others.len(),
            priority: pod.priority,
            claimed_cards: claimed_cards(index, &claims),
            is_preempting: claims.iter().any(|(_, claim)| claim.preempts()),
            claims_after: settings.claim_after.filter(|wait| now.duration_since(pod.created) < *wait),
            ..Self::default()
        };
        let name = |pod: &Arc<PodFacts>| name_with_priority(pod);
        if turn.is_preempting {
            let uids = claims.iter().flat_map(|(_, claim)| &claim.victims);
            turn.victims = uids.filter_map(|uid| index.pods().get(uid)).map(name).collect();
        } else {
            let preemptor = Preemptor { cluster: index, waiters, doomed: &Victims::new(), now };
            match preemptor.is_allowed(settings).and_then(|()| preemptor.choose(&[])) {
                Ok(preemption) => turn.victims = preemption.victims.values().map(name).collect(),
                Err(obstacle) => turn.obstacle = Some(obstacle.to_string()),
            }
        }
        turn.victims.sort();
        turn
    }

    pub fn render(&self, page: &mut Page) {
        let Self { position, waiting, priority, .. } = self;
        let some = |names: &[String]| if page.is_wide { names.join(", ") } else { some_of(names) };
        let (cards, victims) = (some(&self.claimed_cards), some(&self.victims));
        let claim = match self.claims_after {
            _ if !cards.is_empty() => {
                Some(format!("It has claimed {cards}, and gets what comes free there."))
            }
            Some(wait) if self.obstacle.is_some() => {
                Some(format!("Once it has waited {wait:#} it may claim cards, which then drain for it."))
            }
            _ => None,
        };
        let preemption = match &self.obstacle {
            Some(obstacle) => format!("Nobody can be evicted for it: {obstacle}."),
            None if victims.is_empty() => {
                "Its GPU memory is free or coming free. The scheduler preempts for whatever else it lacks."
                    .to_owned()
            }
            None if self.is_preempting => format!("Being evicted for it: {victims}."),
            None => format!("Would be evicted for it: {victims}."),
        };
        let place = format!(
            "It is number {position} of {}, with priority {priority}.",
            count(*waiting, "waiting pod")
        );
        page.gap();
        page.say("Its turn:");
        [place, preemption].into_iter().chain(claim).for_each(|line| page.wrap("  ", "    ", &line));
    }
}
