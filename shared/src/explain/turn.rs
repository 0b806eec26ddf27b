//! A waiting pod's turn: its place in the queue, what it has claimed, and who would be evicted for it.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::World;
use crate::{
    cluster::Cluster as Index,
    ledger::Shortfall,
    placement::{Reason, Refusal},
    queue::{Obstacle, Preemptor, Victims, Waiters, claimed_cards},
};

#[derive(Default, Serialize, Deserialize)]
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

impl Turn {
    pub(super) fn of(
        world: &World,
        index: &Index,
        waiters: &Waiters,
        refusal: Option<&Refusal>,
        now: Timestamp,
    ) -> Option<Self> {
        let (settings, pod) =
            (&world.settings, waiters.pods.first().filter(|_| waiters.pods.len() >= waiters.needed)?);
        let others: Vec<_> = index.queue().filter(|other| other.uid != pod.uid).collect();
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
        if turn.is_preempting {
            let uids = claims.iter().flat_map(|(_, claim)| &claim.victims);
            turn.victims = world.name_victims(uids.filter_map(|uid| index.pods().get(uid)));
        } else {
            let preemptor = Preemptor { cluster: index, waiters, doomed: &Victims::new(), now };
            match preemptor.is_allowed(settings).and_then(|()| preemptor.choose(&[])) {
                Ok(preemption) => turn.victims = world.name_victims(preemption.victims.values()),
                Err(Obstacle::NobodyLower) => turn.obstacle = Some(why_nobody(refusal)),
                Err(obstacle) => {
                    turn.obstacle =
                        Some(world.tenant.as_ref().map_or(obstacle.to_string(), |it| obstacle.for_tenant(it)))
                }
            }
        }
        Some(turn)
    }
}

/// Priorities are to blame only where GPU memory is what the pod lacks.
fn why_nobody(refusal: Option<&Refusal>) -> String {
    let any =
        |is: fn(&Reason) -> bool| refusal.is_some_and(|it| it.nodes.iter().any(|(_, reason)| is(reason)));
    if any(|it| matches!(it, Reason::Cards(Shortfall::NoCompute { .. }))) {
        "the compute that it lacks is guaranteed to pods that it does not outrank".into()
    } else if refusal.is_none() || any(Reason::is_full) {
        Obstacle::NobodyLower.to_string()
    } else {
        "GPU memory is not what keeps it waiting".into()
    }
}
