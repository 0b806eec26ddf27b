//! Pods that borrow all that they can, and are resized meanwhile. No card may be found full for them, and none of them may be
//! refused within its request.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use super::{Run, journal};
use crate::{Namespace, PodExt};

/// The node with the most cards, which so has unbooked memory most often.
const NODE: &str = "four";
const PAUSE: Duration = Duration::from_secs(4);
const RESIZES_PER_POD: usize = 4;

impl Run {
    /// They have a namespace of their own, so that the other checks do not judge them. Returns how many resizes came into force.
    pub(super) async fn stretch(&self, seed: u64, length: Duration) -> Result<usize> {
        let (end, home) = (Instant::now() + length, &self.borrowers_namespace);
        let series =
            |number| self.series(home, number, StdRng::seed_from_u64(seed.rotate_left(16) ^ number), end);
        let (first, second) = try_join(series(1), series(2)).await?;
        Ok(first + second)
    }

    /// One pod after the other.
    async fn series(&self, home: &Namespace, number: u64, mut rng: StdRng, end: Instant) -> Result<usize> {
        let (node, mut resizes) = (self.cluster.node(NODE), 0);
        for name in (0..).map(|at| format!("borrower-{number}-{at}")).take_while(|_| Instant::now() < end) {
            let pod = journal::borrower(&name).on_node(NODE);
            self.insist(async || home.create(&pod).await.map(drop)).await;
            let (mut sure, mut left) = (1024, RESIZES_PER_POD);
            while left > 0 && Instant::now() < end {
                sleep(PAUSE).await;
                match home.api::<Pod>().get_opt(&name).await {
                    Ok(Some(pod)) if pod.is_running() => left -= 1,
                    Ok(Some(pod)) if pod.phase() == "Pending" => continue,
                    Ok(_) => break,
                    Err(_) => continue,
                }
                let size = 512 * rng.random_range(1..=6u64);
                sure = size.min(sure);
                journal::note_size(&node, &name, sure)?;
                if home
                    .kubectl(&["vramshare", "resize", &name, &format!("{size}Mi"), "--timeout=6s"])
                    .await
                    .is_ok()
                {
                    (sure, resizes) = (size, resizes + 1);
                    journal::note_size(&node, &name, sure)?;
                }
            }
            self.insist(async || home.delete(&name).await).await;
        }
        Ok(resizes)
    }

    pub(super) async fn borrowers_evicted(&self) -> Result<usize> {
        let for_loans = ListParams::default().fields("reason=EvictedForBorrowing");
        Ok(self.borrowers_namespace.api::<Event>().list(&for_loans).await?.items.len())
    }
}
