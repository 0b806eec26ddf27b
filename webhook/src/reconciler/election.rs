//! Leader election on a Lease.
//!
//! The Lease only saves work. Two leaders at once do no lasting harm, since every write that matters is a
//! compare-and-swap and every pass starts from what is there.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

const TERM: Duration = Duration::from_secs(10);
/// A leader that has not renewed for this long stops, before another can start.
const RENEW_DEADLINE: Duration = Duration::from_secs(7);
const RENEW_PERIOD: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
}

/// The Lease's version, and since when this replica has seen it. Expiry is judged by this and not by the times in
/// the Lease, so the replicas' clocks need not agree.
type Observed = (Option<String>, Instant);

impl Election {
    pub fn new(client: Client, namespace: &str, name: &str, identity: &str) -> Self {
        Self { api: Api::namespaced(client, namespace), name: name.to_owned(), identity: identity.to_owned() }
    }

    /// Runs `work` whenever this replica leads, and drops it when it no longer does. Never returns.
    pub async fn lead<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        let mut observed = (None, Instant::now());
        loop {
            while self.try_hold(&mut observed).await != Some(true) {
                sleep(RETRY_PERIOD).await;
            }
            info!("leading");
            let renew = async {
                let mut renewed = Instant::now();
                while renewed.elapsed() < RENEW_DEADLINE {
                    sleep(RENEW_PERIOD).await;
                    match self.try_hold(&mut observed).await {
                        Some(true) => renewed = Instant::now(),
                        Some(false) => break,
                        None => {}
                    }
                }
            };
            tokio::select! {
                () = work() => {}
                () = renew => warn!("lost the lease"),
            }
        }
    }

    /// Hands over at once, so that the other replica need not wait out the term.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease = self.api.get(&self.name).await?;
            if lease
                .spec
                .get_or_insert_default()
                .holder_identity
                .take_if(|holder| *holder == self.identity)
                .is_some()
            {
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        timeout(RENEW_PERIOD, resign).await.ok();
    }

    /// `None` if the API server did not say.
    async fn try_hold(&self, observed: &mut Observed) -> Option<bool> {
        match timeout(RENEW_DEADLINE / 2, self.hold(observed)).await.ok()? {
            Ok(is_held) => Some(is_held),
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_already_exists() => {
                Some(false)
            }
            Err(error) => {
                warn!(lease = self.name, %error, "cannot reach the lease");
                None
            }
        }
    }

    async fn hold(&self, observed: &mut Observed) -> kube::Result<bool> {
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default();
        if lease.metadata.resource_version != observed.0 {
            *observed = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && observed.1.elapsed() < TERM => return Ok(false),
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time.clone_from(&now);
                spec.lease_transitions =
                    Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            }
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(TERM.as_secs() as i32);
        match lease.metadata.name.replace(self.name.clone()) {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}
