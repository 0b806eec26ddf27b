//! Leader election on a Lease.
//!
//! The Lease only saves work. Two leaders at once do no lasting harm, since every write that matters is a
//! compare-and-swap and every pass starts from what is there.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};
use vramshare_shared::{Settings, api::Decoded, names::annotation};

const TERM: Duration = Duration::from_secs(10);
/// A leader that has not renewed for this long stops, before another can start.
const RENEW_DEADLINE: Duration = Duration::from_secs(7);
const RENEW_PERIOD: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub struct Election {
    api: Api<Decoded<Lease>>,
    name: String,
    identity: String,
    /// As JSON. The Lease shows the leader's, so that the CLI decides as the webhook does.
    settings: String,
}

/// The Lease's version, and since when this replica has seen it. Expiry is judged by this and not by the times in
/// the Lease, so the replicas' clocks need not agree.
type Observed = (Option<String>, Instant);

impl Election {
    pub fn new(client: Client, namespace: &str, name: &str, identity: &str, settings: &Settings) -> Self {
        let (name, identity) = (name.to_owned(), identity.to_owned());
        Self {
            api: Api::namespaced(client, namespace),
            name,
            identity,
            settings: serde_json::json!(settings).to_string(),
        }
    }

    /// Runs `work` whenever this replica leads, and drops it when it no longer does. Never returns.
    pub async fn lead<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        let mut observed = (None, Instant::now());
        loop {
            let asked = Instant::now();
            if self.try_hold(&mut observed).await != Some(true) {
                sleep(RETRY_PERIOD).await;
                continue;
            }
            info!("leading");
            tokio::select! {
                () = work() => {}
                () = self.keep_renewing(asked, &mut observed) => warn!("lost the lease"),
            }
        }
    }

    /// The deadline counts from before the request that succeeded, since a rival may count from just after that.
    async fn keep_renewing(&self, mut renewed: Instant, observed: &mut Observed) {
        loop {
            let renew = async {
                loop {
                    sleep(RENEW_PERIOD).await;
                    let asked = Instant::now();
                    if let Some(is_held) = self.try_hold(observed).await {
                        return is_held.then_some(asked);
                    }
                }
            };
            match timeout_at(renewed + RENEW_DEADLINE, renew).await {
                Ok(Some(asked)) => renewed = asked,
                Ok(None) | Err(_) => return,
            }
        }
    }

    /// Hands over at once, so that the other replica need not wait out the term.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease = self.api.get(&self.name).await?.object;
            if lease
                .spec
                .get_or_insert_default()
                .holder_identity
                .take_if(|holder| *holder == self.identity)
                .is_some()
            {
                self.api.replace(&self.name, &PostParams::default(), &lease.into()).await?;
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
        let mut lease = self.api.get_opt(&self.name).await?.unwrap_or_default().object;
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
        lease.annotations_mut().insert(annotation::SETTINGS.into(), self.settings.clone());
        match lease.metadata.name.replace(self.name.clone()) {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease.into()).await?,
            None => self.api.create(&PostParams::default(), &lease.into()).await?,
        };
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::Arc};

    use parking_lot::Mutex;
    use serde_json::json;
    use tokio::sync::oneshot;

    use super::*;
    use crate::testing::client;

    #[tokio::test(start_paused = true)]
    async fn a_leader_whose_renewals_hang_stops_before_its_term_ends() {
        let (began, last_write) = (Instant::now(), Arc::new(Mutex::new(None)));
        let written = last_write.clone();
        let client = client(move |line, body| {
            let written = written.clone();
            async move {
                if began.elapsed() > Duration::from_secs(5) {
                    pending::<()>().await;
                }
                if line.starts_with("PUT") {
                    *written.lock() = Some((Instant::now(), body));
                }
                (200, json!({"metadata": {"name": "lease", "resourceVersion": "1"}}))
            }
        });
        let settings = Settings { preemption: true, ..Default::default() };
        let election = Election::new(client, "ns", "lease", "me", &settings);

        // The sender is dropped with the work.
        let (working, stopped) = oneshot::channel::<()>();
        let working = Mutex::new(Some(working));
        let work = || {
            let working = working.lock().take();
            async move {
                let _working = working;
                pending().await
            }
        };
        tokio::select! {
            () = election.lead(work) => unreachable!(),
            _ = stopped => {}
        }
        let (at, lease) = last_write.lock().take().unwrap();
        assert_eq!(at.elapsed(), RENEW_DEADLINE);
        assert!(RENEW_DEADLINE < TERM);
        let published = lease["metadata"]["annotations"][annotation::SETTINGS].as_str().unwrap();
        assert!(serde_json::from_str::<Settings>(published).unwrap().preemption);
    }
}
