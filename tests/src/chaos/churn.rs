//! Carrying orders out. An order waits for its pods without limit, so a stuck pod is still there at the end.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::Run;
use super::faults::{Fault, Injected};
use super::order::{Ending, Kind, Order};

/// Together they ask for more than the cards hold, so some pods always wait.
const ORDERS_AT_ONCE: usize = 22;

const POLL: Duration = Duration::from_millis(150);

impl Run {
    pub(super) async fn churn(&self, mut rng: StdRng) -> Infallible {
        let mut open = FuturesUnordered::new();
        loop {
            while open.len() < ORDERS_AT_ONCE {
                let order = Order::random(self.orders.borrow().len(), &mut rng, &self.cards);
                self.orders.borrow_mut().push(order.clone());
                open.push(self.carry_out(order));
            }
            open.next().await;
        }
    }

    async fn carry_out(&self, order: Order) {
        match order.kind {
            Kind::Pod | Kind::Group => self.bare_pods(&order).await,
            Kind::Job => self.job(&order).await,
            Kind::Deployment => self.deployment(&order).await,
        }
    }

    async fn bare_pods(&self, order: &Order) {
        let names: Vec<_> = (0..order.pods).map(|member| format!("{}-{member}", order.name())).collect();
        for name in &names {
            self.insist(async || self.namespace.create(&order.pod(name)).await.map(drop)).await;
        }
        let is_evicted = || self.observer.has_evicted(order.number);
        let failed = || is_evicted() || !self.observer.names(order.number, &["Failed"]).is_empty();
        match order.ending {
            Ending::Abandoned => sleep(order.life / 3).await,
            Ending::Exits => poll(|| self.all_are(order, "Succeeded") || failed()).await,
            Ending::Deleted | Ending::ForceDeleted => {
                poll(|| self.all_are(order, "Running") || failed()).await;
                sleep(order.life).await;
            }
        }
        // To force-delete a pod that has not run is a fault, which only an abandoned order injects.
        let all_run = self.all_are(order, "Running");
        // The rest of a group is left for vramshare to evict.
        poll(|| !is_evicted() || self.observer.names(order.number, &["Running"]).is_empty()).await;
        for name in &names {
            match order.ending {
                Ending::ForceDeleted if all_run => {
                    self.insist(async || self.namespace.force_delete(name).await).await
                }
                Ending::Exits | Ending::Deleted | Ending::ForceDeleted => {
                    self.insist(async || self.namespace.delete(name).await).await
                }
                Ending::Abandoned if self.pause.is_none() => {
                    self.insist(async || self.namespace.delete(name).await).await
                }
                Ending::Abandoned => {
                    let fault = Injected {
                        kind: Fault::EarlyDelete,
                        target: Some(name.clone()),
                        at: Timestamp::now(),
                    };
                    self.faults.borrow_mut().push(fault);
                    self.insist(async || self.namespace.force_delete(name).await).await
                }
            }
        }
    }

    async fn job(&self, order: &Order) {
        self.insist(async || {
            let mut job = order.pod(&order.name()).job(order.pods)?;
            job.spec.get_or_insert_default().backoff_limit = Some(i32::MAX);
            self.namespace.create_object(&job).await.map(drop)
        })
        .await;
        poll(|| self.all_are(order, "Succeeded")).await;
        let (jobs, with_pods) = (self.namespace.api::<Job>(), kube::api::DeleteParams::background());
        self.insist(async || Ok(jobs.delete(&order.name(), &with_pods).await.map(drop)?)).await;
    }

    async fn deployment(&self, order: &Order) {
        let pod = order.pod(&order.name());
        self.insist(async || self.namespace.create_object(&pod.deployment(order.pods)?).await.map(drop))
            .await;
        // One is enough: Deployments that each held some cards and waited for more could block each other.
        let running = || self.observer.names(order.number, &["Running"]);
        poll(|| !running().is_empty()).await;
        sleep(order.life).await;
        if let (Ending::ForceDeleted, Some(name)) = (order.ending, running().first()) {
            self.insist(async || self.namespace.force_delete(name).await).await;
            sleep(order.life).await;
        }
        let (deployments, with_pods) =
            (self.namespace.api::<Deployment>(), kube::api::DeleteParams::background());
        self.insist(async || Ok(deployments.delete(&order.name(), &with_pods).await.map(drop)?)).await;
    }

    fn all_are(&self, order: &Order, phase: &str) -> bool {
        self.observer.names(order.number, &[phase]).len() >= order.pods as usize
    }

    /// Repeats a create or a delete through outages. A try that seemed to fail may have worked.
    pub(super) async fn insist(&self, mut request: impl AsyncFnMut() -> Result<()>) {
        while let Err(error) = request().await {
            if let Some(kube::Error::Api(status)) = error.downcast_ref() {
                if ["AlreadyExists", "NotFound"].contains(&status.reason.as_str()) {
                    return;
                }
                if status.message.contains("denied the request") {
                    self.denials.borrow_mut().push(status.message.clone());
                }
            }
            sleep(2 * POLL).await;
        }
    }
}

async fn poll(done: impl Fn() -> bool) {
    while !done() {
        sleep(POLL).await;
    }
}
