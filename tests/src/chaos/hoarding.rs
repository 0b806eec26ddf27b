//! Greedy pods that the memory cap does not hold. Each takes all that is free of a card, beside a pod that has yet to take
//! its share. It must be evicted, and that neighbour must then get all of its own.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::time::{Instant, sleep};

use super::card::Card;
use super::order::{Order, Role};
use super::{Run, SETTLING, journal};
use crate::{Namespace, Node, PodExt};

/// From its first allocation to its eviction, in a run with no faults.
const WITHOUT_FAULTS: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(300);
/// How the name of a hoarder with no share begins.
const STRAY: &str = "stray-";

#[derive(Clone, Debug)]
pub struct Hoard {
    pub has_share: bool,
    card: String,
    /// From when it was told to begin until its neighbour had its share.
    time: [Timestamp; 2],
    pub outcome: Result<Duration, Unfinished>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Unfinished {
    /// A fault failed one of the two pods. The checks of failed pods judge that.
    Failed,
    Finding(String),
}

impl Hoard {
    /// Whether this is why an allocation found its card full. The line starts with the card and the Unix time.
    pub fn explains(&self, exhaustion: &str) -> bool {
        let mut words = exhaustion.split([' ', ':']);
        let (card, second) = (words.next(), words.next().and_then(|second| second.parse().ok()));
        let [from, until] = self.time.map(|time| time.as_second());
        card == Some(&self.card) && second.is_some_and(|second| (from..=until).contains(&second))
    }
}

/// A hoarder and its neighbour.
struct Pair<'a> {
    run: &'a Run,
    node: &'a Node,
    home: &'a Namespace,
    hoarder: String,
    neighbour: &'a Order,
}

impl Run {
    /// One after the other, with a share and with none in turn, for `length` and until each kind has been judged once.
    pub(super) async fn hoard(&self, mut rng: StdRng, length: Duration) -> Result<()> {
        let (began, mut judged) = (Instant::now(), 0);
        while began.elapsed() < length || (judged < 2 && began.elapsed() < length + SETTLING) {
            let Some(card) = self.cards.choose(&mut rng) else { break };
            let hoard = self.round(card, judged % 2 == 0).await;
            judged += usize::from(hoard.outcome != Err(Unfinished::Failed));
            self.hoards.borrow_mut().push(hoard);
        }
        Ok(())
    }

    async fn round(&self, card: &Card, has_share: bool) -> Hoard {
        let order = |role, gib| {
            let order = Order::on_card(self.orders.borrow().len(), role, gib, card);
            self.orders.borrow_mut().push(order.clone());
            order
        };
        let neighbour = order(Role::Neighbour, 3);
        let (home, hoarder, pod) = if has_share {
            let order = order(Role::Hoarder, 1);
            (&self.namespace, order.name(), order.pod(&order.name()))
        } else {
            let name = format!("{STRAY}{}", neighbour.number);
            (&self.other_namespace, name.clone(), journal::stray(&name, card))
        };
        self.insist(async || self.namespace.create(&neighbour.pod(&neighbour.name())).await.map(drop)).await;
        self.insist(async || home.create(&pod).await.map(drop)).await;

        let pair =
            Pair { run: self, node: &self.cluster.node(&card.node), home, hoarder, neighbour: &neighbour };
        let mut began = None;
        let outcome = pair.contend(&mut began).await;
        self.insist(async || home.delete(&pair.hoarder).await).await;
        // One that was not evicted holds its memory until it has gone.
        while outcome.is_err() && !matches!(pair.hoarder_now().await, Some(None)) {
            sleep(POLL).await;
        }
        let time = [began.unwrap_or(Timestamp::MAX), Timestamp::now()];
        self.insist(async || self.namespace.delete(&neighbour.name()).await).await;
        Hoard { has_share, card: card.uuid.clone(), time, outcome }
    }

    /// The pods that were evicted for their use of memory, and were no hoarders.
    pub(super) async fn innocent_victims(&self) -> Result<Vec<String>> {
        let for_memory = ListParams::default().fields("reason=EvictedForGpuMemory");
        let events = self.cluster.api::<Event>().list(&for_memory).await?;
        let orders = self.orders.borrow();
        let is_hoarder = |name: &str| {
            name.starts_with(STRAY)
                || orders.iter().any(|order| order.role == Role::Hoarder && order.name() == name)
        };
        let victims = events.into_iter().filter_map(|event| event.involved_object.name.zip(event.message));
        Ok(victims
            .filter(|(name, _)| !is_hoarder(name))
            .map(|(name, why)| format!("{name} was {why}"))
            .collect())
    }
}

impl Pair<'_> {
    /// Returns how long the hoarder lasted.
    async fn contend(&self, began: &mut Option<Timestamp>) -> Result<Duration, Unfinished> {
        let (hoarder, neighbour) = (&*self.hoarder, &*self.neighbour.name());
        let has = |pod: &str, what: &str| journal::has_noted(self.node, pod, what);
        self.wait("both to start", SETTLING, |_| has(hoarder, "ready") && has(neighbour, "ready")).await?;

        *began = Some(Timestamp::now());
        journal::let_begin(self.node, hoarder);
        self.wait("the hoarder to take memory", SETTLING, |_| has(hoarder, "hoarded")).await?;
        let (since, limit) =
            (Instant::now(), if self.run.pause.is_some() { SETTLING } else { WITHOUT_FAULTS });
        let is_evicted = |pod: Option<&Pod>| pod.is_none_or(|pod| pod.metadata.deletion_timestamp.is_some());
        self.wait("the hoarder to be evicted", limit, is_evicted).await?;
        let lasted = since.elapsed();

        self.wait("the hoarder to go", SETTLING, |pod| pod.is_none()).await?;
        journal::let_begin(self.node, neighbour);
        self.wait("the neighbour to get its share", WITHOUT_FAULTS, |_| has(neighbour, "filled")).await?;
        Ok(lasted)
    }

    /// `None` if the API server does not answer.
    async fn hoarder_now(&self) -> Option<Option<Pod>> {
        self.home.api::<Pod>().get_opt(&self.hoarder).await.ok()
    }

    async fn wait(
        &self,
        what: &str,
        limit: Duration,
        done: impl Fn(Option<&Pod>) -> bool,
    ) -> Result<(), Unfinished> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(pod) = self.hoarder_now().await {
                let has_failed =
                    |pod: &Pod| pod.phase() == "Failed" && pod.metadata.deletion_timestamp.is_none();
                if pod.as_ref().is_some_and(has_failed)
                    || !self.run.observer.names(self.neighbour.number, &["Failed"]).is_empty()
                {
                    return Err(Unfinished::Failed);
                } else if done(pod.as_ref()) {
                    return Ok(());
                } else if Instant::now() > deadline {
                    let (hoarder, seconds) = (&self.hoarder, limit.as_secs());
                    return Err(Unfinished::Finding(format!("{hoarder}: waited {seconds} s for {what}")));
                }
            }
            sleep(POLL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hoarder_explains_a_full_card_only_on_its_own_card_and_in_its_own_time() {
        let time = [100, 110].map(|second| Timestamp::from_second(second).unwrap());
        let hoard = Hoard { has_share: true, card: "GPU-a".into(), time, outcome: Ok(Duration::ZERO) };
        let lines =
            ["GPU-a 100: 1 bytes", "GPU-a 110: 1 bytes", "GPU-a 99: 1", "GPU-a 111: 1", "GPU-b 105: 1"];
        assert_eq!(lines.map(|line| hoard.explains(line)), [true, true, false, false, false]);
    }
}
