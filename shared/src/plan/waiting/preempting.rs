//! Nobody is evicted before a pass has read the claim, and found that its victims would still let the pod run. So a new
//! leader takes over where the last one stopped, and chooses no further victims.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::{
    Round,
    making_room::{PREEMPTION_PAUSE, Progress, Search, Verdict, some_cards},
};
use crate::{
    api::{Condition, ConditionReason},
    cluster::{Cluster, NodeState, PodFacts},
    plan::{Action, Notice, Preempt},
    queue::{Claims, Obstacle, Preemptor, Victims, Waiters, half_evicted_groups},
    text::count,
};

/// How long after its victims' grace periods a preemption may take.
const TIMEOUT: SignedDuration = SignedDuration::from_secs(45);

impl Round<'_> {
    fn preemptor<'p>(&'p self, waiters: &'p Waiters) -> Preemptor<'p> {
        Preemptor { cluster: self.cluster, waiters, doomed: &self.doomed, now: self.now }
    }

    pub(super) fn preempt(&mut self, waiters: &Waiters) -> Result<Condition, Obstacle> {
        let lowest = || self.cluster.nodes().filter_map(|node| node.holdings.lowest_priority).min();
        if self.lowest_priority.get_or_insert_with(lowest).is_none_or(|it| it >= waiters.priority()) {
            return Err(Obstacle::NobodyLower);
        }
        self.preemptor(waiters).is_allowed(self.settings)?;
        if self.was_refused(waiters) {
            return Err(Obstacle::Refused);
        }
        let timed_out = self.history(waiters).timed_out.clone();
        let found = self.search(waiters, Search::Victims, |round| {
            let is_recent = |at: Timestamp| round.now.duration_since(at) < PREEMPTION_PAUSE;
            let timed_out = timed_out.iter().filter(|(_, at)| is_recent(**at)).map(|(uuid, _)| uuid);
            let refusing = round.setbacks(waiters).filter(|(_, it)| it.refusals > 0 && is_recent(it.until));
            let refusing =
                refusing.filter_map(|(node, _)| round.cluster.node(node)?.spec()).flat_map(|it| &it.cards);
            let left_out = timed_out.chain(refusing.map(|card| &card.uuid));
            round.preemptor(waiters).choose(&left_out.map(String::as_str).collect_vec())
        })?;
        self.doomed.extend(found.victims);
        self.served.claims.make(self.cluster, &found.claims);
        Ok(condition(self.cluster, &found.claims))
    }

    pub(super) fn carry_out(
        &mut self,
        waiters: &Waiters,
        claims: &Claims,
        progress: &mut Progress,
    ) -> Verdict {
        progress.left_at = grace_ends(self.cluster, claims).fold(progress.left_at, Timestamp::max);
        if self.now.duration_since(progress.left_at) > TIMEOUT {
            let (uuids, now) = (claims.iter().flat_map(|(_, claim)| claim.cards.keys()), self.now);
            self.history(waiters).timed_out.extend(uuids.map(|uuid| (uuid.clone(), now)));
            return Verdict::Expired;
        }
        let preemptor = self.preemptor(waiters);
        let (mut victims, verdict) =
            match preemptor.is_allowed(self.settings).and_then(|()| preemptor.remaining(claims)) {
                Ok(victims) => (victims, Verdict::Stands(condition(self.cluster, claims))),
                Err(_) => (Victims::new(), Verdict::InDoubt),
            };
        let members =
            claims.iter().flat_map(|(_, claim)| half_evicted_groups(self.cluster, claim, waiters.priority()));
        victims
            .extend(members.filter(|_| self.settings.preemption).map(|pod| (pod.uid.clone(), pod.clone())));
        if let Some(waiter) = waiters.pods.iter().find(|pod| pod.id() == Some(&claims[0].1.id))
            && !victims.is_empty()
        {
            let (PodFacts { namespace, name, priority, .. }, cards) =
                (&**waiter, some_cards(self.cluster, claims));
            let message =
                format!("preempted by pod {namespace}/{name}, of priority {priority}, which needs {cards}");
            let notice = Notice { is_warning: true, reason: "Preempted".into(), message };
            let pods = victims.values().cloned().collect();
            self.served.actions.push(Action::Preempt(Preempt {
                waiter: waiter.clone(),
                victims: pods,
                notice,
            }));
        }
        self.doomed.extend(victims);
        verdict
    }
}

/// When the pods that are leaving the claimed cards will be killed.
fn grace_ends<'a>(cluster: &'a Cluster, claims: &'a Claims) -> impl Iterator<Item = Timestamp> + 'a {
    let holdings = claims.iter().flat_map(|(node, claim)| {
        let on_node =
            |node: &'a NodeState| node.positions(&claim.cards).flat_map(|card| node.holdings.on(card));
        cluster.node(node).into_iter().flat_map(on_node)
    });
    holdings.filter_map(|holding| holding.pod.as_ref()?.grace_ends)
}

fn condition(cluster: &Cluster, claims: &Claims) -> Condition {
    let leaving = match claims.iter().map(|(_, claim)| claim.victims.len()).sum() {
        0 => "the pods in its way".to_owned(),
        victims => format!("{} of lower priority", count(victims, "pod")),
    };
    let message = format!("has claimed {}, and waits for {leaving} to leave", some_cards(cluster, claims));
    Condition::new(ConditionReason::Preempting, message)
}

/// Whether a planned preemption is still wanted. Ask just before the evictions.
pub fn preemption_stands(cluster: &Cluster, waiter: &PodFacts) -> bool {
    let Some(id) = waiter.id() else { return false };
    cluster.pods().is_unbound(id)
        && cluster.holders(id).is_empty()
        && cluster.claim_of(waiter).is_some_and(|(_, claim)| claim.preempts())
}
