//! Every hold on memory that no container uses has a deadline, and a reason that its pod shows.

use vramshare_shared::{
    Timestamp,
    api::{ClaimKind, ConditionReason},
    cluster::PodFacts,
};

use crate::world::World;

/// In calm seconds. They are what the manual promises, and a few seconds for the steps of a withdrawal.
const RESERVATION: u32 = 120 + 10;
const PREEMPTION: u32 = 45 + 10;
const MOVE: u32 = 600 + 10;
const UNEXPLAINED: u32 = 10 + 5;

impl World {
    /// Call once in each calm second.
    pub fn check_holds(&mut self) -> Result<(), String> {
        let (earlier, claim_after) =
            (std::mem::take(&mut self.holds), self.settings.claim_after.unwrap_or_default());
        let mut holds: Vec<(&String, Timestamp, u32, Option<ConditionReason>)> = Vec::new();
        for spec in self.ledgers.objects.values().map(|ledger| &ledger.spec) {
            for held in spec.reservations.iter().filter(|held| !held.is_started()) {
                holds.push((&held.id, held.at.0, RESERVATION, Some(ConditionReason::Reserved)));
            }
            holds.extend(spec.claims.iter().map(|claim| match claim.kind {
                ClaimKind::LongWait => (&claim.id, claim.at.0, 12 * claim_after.as_secs() as u32 + 10, None),
                ClaimKind::Preemption => (&claim.id, claim.at.0, PREEMPTION, None),
                ClaimKind::Replacement { .. } | ClaimKind::Emptying(_) => (&claim.id, claim.at.0, MOVE, None),
            }));
        }
        for (id, at, deadline, reason) in holds {
            let key = (id.clone(), at);
            let seconds = earlier.get(&key).unwrap_or(&0) + 1;
            self.holds.insert(key, seconds);
            if seconds > deadline {
                return Err(format!("memory has been held for {id} for {seconds} s"));
            }
            let Some(pod) = self.pods.objects.get(id).map(PodFacts::of).filter(|_| seconds == UNEXPLAINED)
            else {
                continue;
            };
            self.tally.late_holds += 1;
            let told = pod.condition().filter(|it| reason.is_none_or(|reason| it.reason == reason));
            if pod.node.is_none()
                && told.is_none_or(|it| !it.message.contains("; ") && !it.message.contains("claimed"))
            {
                return Err(format!("memory is held for {id}, which says {:?}", pod.condition()));
            }
        }
        Ok(())
    }
}
