//! Cards drain for a pod that has waited long. They idle meanwhile, so such claims are few, and each has a deadline.

use jiff::Timestamp;

use super::{
    Round,
    making_room::{Search, Verdict, some_cards},
};
use crate::{
    api::{ClaimKind, Condition, ConditionReason},
    cluster::Cluster,
    plan::claims::LONGEST_DRAIN,
    queue::{Claims, Obstacle, Waiters, starvation},
    text::shorten,
};

/// A namespace gets a further claim only while no more than one card in this many then drains.
const CARDS_PER_CLAIMED: usize = 10;

impl Round<'_> {
    pub(super) fn claim_for_age(&mut self, waiters: &Waiters, why: &Condition) -> Option<Condition> {
        let (now, claim_after, first) = (self.now, self.settings.claim_after?, waiters.pods.first()?);
        if now.duration_since(first.created) < claim_after
            || self.at_limit.contains(&first.namespace)
            || self.was_refused(waiters)
            || now < self.history(waiters).yields_until
        {
            return None;
        }
        if self.is_over_limit(waiters, &first.namespace) {
            self.at_limit.insert(first.namespace.clone());
            return None;
        }
        let found = self.search(waiters, Search::Cards, |round| {
            starvation::closest_cards(round.cluster, waiters, claim_after, now).ok_or(Obstacle::NobodyLower)
        });
        let claims = found.ok()?;
        self.served.claims.make(self.cluster, &claims);
        Some(condition(self.cluster, &claims, why))
    }

    fn is_over_limit(&self, waiters: &Waiters, namespace: &str) -> bool {
        let standing =
            || self.cluster.claims().map(|(_, claim)| claim).filter(|it| it.kind == ClaimKind::LongWait);
        let requests = waiters.pods.iter().flat_map(|pod| &pod.sharing).take(waiters.needed);
        let wanted: usize = requests.map(|sharing| usize::from(sharing.request.cards)).sum();
        let all_cards = || self.cluster.offers(None).iter().map(|offer| offer.rooms.len()).sum::<usize>();
        standing().any(|claim| claim.namespace == namespace)
            && standing().map(|claim| claim.cards.len()).sum::<usize>() + wanted
                > all_cards() / CARDS_PER_CLAIMED
    }

    /// Behind pods that will finish, a pod's patience grows with its age, so that it outlasts longer Jobs each time.
    pub(super) fn watch_drain(
        &mut self,
        waiters: &Waiters,
        claims: &Claims,
        claimed_at: Timestamp,
        why: &Condition,
    ) -> Verdict {
        let (now, Some(claim_after)) = (self.now, self.settings.claim_after) else { return Verdict::Expired };
        let needs_server = starvation::needs_server(self.cluster, waiters, claims, now);
        let patience = match needs_server {
            Some(true) => claim_after,
            _ => (claimed_at.duration_since(waiters.pods[0].created) * 2)
                .clamp(claim_after, claim_after * LONGEST_DRAIN),
        };
        if now.duration_since(claimed_at).abs() >= patience {
            self.history(waiters).yields_until = now + claim_after;
            return Verdict::Expired;
        }
        needs_server.map_or(Verdict::InDoubt, |_| Verdict::Stands(condition(self.cluster, claims, why)))
    }
}

fn condition(cluster: &Cluster, claims: &Claims, why: &Condition) -> Condition {
    let cards = some_cards(cluster, claims);
    let message = format!("{}; it has claimed {cards}, and gets what comes free there", why.message);
    Condition::new(ConditionReason::Claiming, shorten(&message, 1000))
}
