//! Making room for pods that do not fit: by preemption, or by letting cards drain for those that have waited long. Both
//! begin with a claim in the ledger, which each later round keeps or gives up.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::Round;
use crate::{
    api::{ClaimKind, Condition},
    cluster::Cluster,
    queue::{Claims, Obstacle, Waiters, claimed_cards},
    steering::{Setback, timing::WATCH_LAG},
    text::{count, shorten},
};

/// For how long a claim that has cost its wait or its victims is kept while its pod would not run there. It outlasts an
/// agent's restart.
const DOUBT: SignedDuration = SignedDuration::from_secs(15);
/// For how long no pod is evicted again where that was in vain.
pub(super) const PREEMPTION_PAUSE: SignedDuration = SignedDuration::from_secs(300);
/// A search that has found nothing is repeated after this long, and later for each such shape that is ahead in the queue.
const RETRY: SignedDuration = SignedDuration::from_secs(1);
const RETRY_PER_SHAPE: SignedDuration = SignedDuration::from_millis(100);
const SEARCHES_PER_ROUND: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Search {
    Victims,
    Cards,
}

/// Each by a pod's shape and what is searched for.
#[derive(Clone, Debug, Default)]
pub(super) struct Searches {
    /// When each last found nothing, and why.
    fruitless: HashMap<(u64, Search), (Timestamp, Obstacle)>,
    /// In this round, as is the next.
    wanted: HashSet<(u64, Search)>,
    made: usize,
}

impl Searches {
    pub fn begin_round(&mut self) {
        let wanted = std::mem::take(&mut self.wanted);
        self.fruitless.retain(|key, _| wanted.contains(key));
        self.made = 0;
    }
}

/// Of one pod or group.
#[derive(Clone, Debug, Default)]
pub(super) struct History {
    present: Option<Progress>,
    /// By card UUID: when a preemption there timed out.
    pub timed_out: BTreeMap<String, Timestamp>,
    /// Until then no cards drain for it, so that the pods behind it get their turn.
    pub yields_until: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    pub claimed_at: Timestamp,
    /// When the last victim is to have left.
    pub left_at: Timestamp,
    in_doubt_since: Option<Timestamp>,
}

pub(super) enum Verdict {
    Stands(Condition),
    InDoubt,
    Expired,
}

impl Round<'_> {
    /// Returns what the pods are to be told, in place of `why` they do not fit.
    pub(super) fn make_room(&mut self, waiters: &Waiters, mut why: Condition) -> Condition {
        let claims = waiters.claims(self.cluster);
        if !claims.iter().any(|(_, claim)| claim.preempts()) {
            match self.preempt(waiters) {
                Ok(condition) => return condition,
                Err(Obstacle::Off | Obstacle::Never | Obstacle::Scheduler | Obstacle::NobodyLower) => {}
                Err(obstacle) => {
                    let obstacle = obstacle.for_tenant(waiters.pods.first().map_or("", |pod| &pod.namespace));
                    why.message = shorten(&format!("{}; it cannot preempt: {obstacle}", why.message), 1000)
                }
            }
        }
        let condition = match claims.is_empty() {
            true => self.claim_for_age(waiters, &why),
            false => self.review(waiters, &claims, &why),
        };
        condition.unwrap_or(why)
    }

    pub(super) fn history(&mut self, waiters: &Waiters) -> &mut History {
        let id = waiters.pods.first().and_then(|pod| pod.id()).unwrap_or_default();
        self.queue.history.entry(id.to_owned()).or_default()
    }

    /// The reservations that the pods have lost, by node.
    pub(super) fn setbacks<'p>(
        &'p self,
        waiters: &'p Waiters,
    ) -> impl Iterator<Item = (&'p String, &'p Setback)> {
        waiters.pods.iter().flat_map(|pod| self.mover.setbacks(pod))
    }

    /// A pod that the scheduler keeps refusing has some rule that we do not know, so room would be made for it in vain.
    pub(super) fn was_refused(&self, waiters: &Waiters) -> bool {
        let refusals: u32 = self.setbacks(waiters).map(|(_, setback)| setback.refusals).sum();
        let bar = PREEMPTION_PAUSE * refusals.saturating_sub(1).min(1000).cast_signed();
        self.setbacks(waiters).any(|(_, setback)| self.now.duration_since(setback.until) < bar)
    }

    /// Runs `search` unless one for a pod of this shape has lately found nothing.
    pub(super) fn search<T>(
        &mut self,
        waiters: &Waiters,
        kind: Search,
        search: impl FnOnce(&Self) -> Result<T, Obstacle>,
    ) -> Result<T, Obstacle> {
        let (first, searches) =
            (waiters.pods.first().ok_or(Obstacle::NobodyLower)?, &mut self.queue.searches);
        let key = (first.unbound().map_or(0, |unbound| unbound.shape), kind);
        let pause = RETRY + RETRY_PER_SHAPE * searches.wanted.len().try_into().unwrap_or(i32::MAX);
        let is_first = searches.wanted.insert(key);
        let last = searches.fruitless.get(&key);
        let is_known = last.is_some_and(|(at, _)| !is_first || self.now.duration_since(*at) < pause);
        if is_known || searches.made >= SEARCHES_PER_ROUND {
            return Err(last.map_or(Obstacle::NobodyLower, |(_, obstacle)| obstacle.clone()));
        }
        searches.made += 1;
        let found = search(self);
        match &found {
            Ok(_) => self.queue.searches.fruitless.remove(&key),
            Err(obstacle) => self.queue.searches.fruitless.insert(key, (self.now, obstacle.clone())),
        };
        found
    }

    /// Keeps the pods' claims, or else leaves them to be dropped. `None` if the pods are to be told nothing of them.
    fn review(&mut self, waiters: &Waiters, claims: &Claims, why: &Condition) -> Option<Condition> {
        let (now, kind) = (self.now, &claims.first()?.1.kind);
        let claimed_at = claims.iter().map(|(_, claim)| claim.at.0).max()?;
        let known = self.history(waiters).present.filter(|known| known.claimed_at == claimed_at);
        let mut progress = known.unwrap_or(Progress { claimed_at, left_at: now, in_doubt_since: None });
        let is_whole = claims.len() >= waiters.needed && claims.iter().all(|(_, claim)| claim.kind == *kind);
        let verdict = match kind {
            ClaimKind::Preemption if is_whole => self.carry_out(waiters, claims, &mut progress),
            ClaimKind::LongWait if is_whole => self.watch_drain(waiters, claims, claimed_at, why),
            _ => Verdict::InDoubt,
        };
        let mut victims = claims.iter().flat_map(|(_, claim)| &claim.victims);
        let has_cost = (is_whole && *kind == ClaimKind::LongWait)
            || victims.any(|uid| self.cluster.pods().get(uid).is_none_or(|pod| pod.terminating));
        let history = self.history(waiters);
        let (is_kept, condition) = match verdict {
            Verdict::Stands(condition) => {
                progress.in_doubt_since = None;
                (true, Some(condition))
            }
            Verdict::InDoubt => {
                let doubted = now.duration_since(*progress.in_doubt_since.get_or_insert(now));
                history.yields_until = history.yields_until.max(now + DOUBT);
                // A group's claims are not all written at once.
                (doubted < if has_cost { DOUBT } else { WATCH_LAG }, None)
            }
            Verdict::Expired => (false, None),
        };
        // A claim that is given up shows until the write, and must not then start afresh.
        history.present = Some(progress);
        claims.iter().filter(|_| is_kept).for_each(|(node, claim)| self.served.claims.keep(node, claim));
        condition
    }
}

pub(super) fn some_cards(cluster: &Cluster, claims: &Claims) -> String {
    match &claimed_cards(cluster, claims)[..] {
        cards @ [first, .., _] if cards.len() > 4 => {
            format!("{first} and {}", count(cards.len() - 1, "other card"))
        }
        cards => cards.join(", "),
    }
}
