//! Answering reviews. What to answer is decided in `vramshare_shared::admission`; here its steps are carried out.

mod binds;
mod gangs;
mod review;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, instrument};
use vramshare_shared::{
    Settings,
    admission::{
        Admission, Admitted, Proposal, Step, admit_without_share, deny_if_sharing, keep_decision, vet_resize,
        warn_of_new_request, warn_of_preemption,
    },
    api::ticket,
    cluster::{Cluster, Edit, Outcome},
    request::Denial,
    text::shorten,
};

pub use self::{
    binds::Binds,
    review::{Review, Verdict},
};
use crate::{cache::Cache, ledger_writer::LedgerWriter, metrics::Metrics};

/// The API server waits 10 s for us. After this long the pod is admitted as waiting.
const DEADLINE: Duration = Duration::from_secs(5);
/// For each of the two requests that a second look at a pod may need.
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// The API server waits 2 s for the answer about a bind.
const BIND_PATIENCE: Duration = Duration::from_secs(1);
const LIVE_READ: Duration = Duration::from_millis(500);
const BIND_POLL: Duration = Duration::from_millis(15);

pub struct Reviewer {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub ledgers: Arc<LedgerWriter>,
    pub binds: Binds,
    pub settings: Settings,
    pub metrics: Arc<Metrics>,
}

impl Reviewer {
    #[instrument(name = "review", skip_all, fields(uid = ?shorten(&review.uid, 36)))]
    pub async fn mutate(&self, review: &Review) -> Verdict {
        if review.operation != "CREATE" {
            return Verdict::warn(Vec::new());
        }
        let (began, namespace) = (Instant::now(), shorten(&review.namespace, 63));
        let admitted = self.admit(review).await;
        let outcome = match &admitted {
            Ok(Admitted { booking: Some(booking), .. }) => {
                let outcome = if booking.node.is_some() { "reserved" } else { "waiting" };
                info!(
                    reservation = booking.id,
                    ?namespace,
                    pod = ?shorten(review.name(), 253),
                    request = %booking.request,
                    node = booking.node,
                    outcome,
                    is_dry_run = review.is_dry_run(),
                    "admitted a pod"
                );
                outcome
            }
            Ok(_) => "ignored",
            Err(denial) => {
                info!(?namespace, %denial, "denied a pod");
                "denied"
            }
        };
        self.metrics.admission(outcome);
        self.metrics.admission_seconds.observe(began.elapsed().as_secs_f64());
        admitted.map_or_else(Verdict::Deny, |Admitted { object, warnings, .. }| Verdict::Allow {
            object: Some(object),
            warnings,
        })
    }

    async fn admit(&self, review: &Review) -> Result<Admitted, Denial> {
        let deadline = Instant::now() + DEADLINE;
        let mut proposal = Proposal::read(review.object.clone(), &review.namespace, &self.settings)?;
        if let Some(gang) = proposal.gang() {
            proposal.join(&gang, &gangs::read(&self.client, &gang, &review.namespace).await?, &self.settings);
        }
        let id = ticket::new_id(Timestamp::now(), rand::random());
        let mut admission = Admission::new(proposal, &id, review.is_dry_run());
        let mut scatter = self.ledgers.is_in_burst().then(rand::random);
        loop {
            let now = Timestamp::now();
            match self.cache.update_quietly(|cluster| admission.step(cluster, &self.settings, now, scatter)) {
                Step::ReadLedger { node } => _ = timeout(SECOND_LOOK, self.ledgers.refresh(&node)).await,
                Step::Write { node, edit } => {
                    let until = if matches!(edit, Edit::Reserve { .. }) {
                        deadline
                    } else {
                        Instant::now() + SECOND_LOOK
                    };
                    let outcome = match timeout_at(until, self.ledgers.submit(&node, edit)).await {
                        Ok(Outcome::Written) => Outcome::Written,
                        Ok(Outcome::Refused) if Instant::now() < deadline => Outcome::Refused,
                        _ => Outcome::Unknown,
                    };
                    scatter = (outcome == Outcome::Refused).then(rand::random).or(scatter);
                    admission.written(outcome);
                }
                Step::Answer => {
                    let refused = admission.over_quota().filter(|_| !review.is_dry_run());
                    refused.inspect(|pod| self.metrics.refused_by_quota(pod));
                    return admission.answer(&self.settings);
                }
            }
        }
    }

    /// A denial costs the pod the scheduler's backoff, and most causes pass within moments, so it waits for that first.
    #[instrument(name = "review", skip_all, fields(uid = ?shorten(&review.uid, 36)))]
    pub async fn check_binding(&self, review: &Review) -> Verdict {
        let text = |path| review.object.pointer(path).and_then(Value::as_str).unwrap_or_default();
        let (uid, node, deadline) =
            (text("/metadata/uid"), text("/target/name"), Instant::now() + BIND_PATIENCE);
        // The scheduler can be quicker than our watch, and a pod that the index lacks would pass unchecked.
        let is_unseen = |cluster: &Cluster| {
            cluster.pods().get(uid).is_none() && cluster.node(node).is_some_and(|node| node.ledger.is_some())
        };
        while self.cache.read(is_unseen) && Instant::now() < deadline {
            sleep(BIND_POLL).await;
        }
        // After an outage our copy of the Node may be as old as the scheduler's. If the read fails, it has to do.
        let is_sharing = |cluster: &Cluster| cluster.pods().get(uid).is_some_and(|pod| pod.sharing.is_some());
        if self.cache.nodes_are_stale()
            && self.cache.read(|cluster| is_sharing(cluster) || is_unseen(cluster))
        {
            timeout(LIVE_READ, self.cache.refresh::<Node>(&self.client, node)).await.ok();
        }
        while let Err(denial) = self.cache.read(|cluster| self.binds.allow(cluster, uid, node)) {
            if Instant::now() >= deadline {
                let (namespace, pod) = (shorten(&review.namespace, 63), shorten(review.name(), 253));
                info!(?namespace, ?pod, %denial, "denied a bind");
                return Verdict::Deny(denial);
            }
            sleep(BIND_POLL).await;
        }
        Verdict::warn(Vec::new())
    }

    /// For pods that ask for no share. They may have asked in a spelling that is off.
    pub fn without_share(&self, review: &Review) -> Verdict {
        let mut object = review.object.clone();
        let mut warnings = admit_without_share(&mut object, &self.settings);
        let proposal = Proposal::read(review.object.clone(), &review.namespace, &self.settings).ok();
        let more =
            proposal.and_then(|it| self.cache.read(|cluster| it.warnings(cluster, &self.settings)).ok());
        warnings.extend(more.into_iter().flatten());
        Verdict::Allow { object: Some(object), warnings }
    }

    pub fn update(&self, review: &Review) -> Verdict {
        let object = keep_decision(review.object.clone(), review.old_object.clone(), &self.settings);
        let vetted = object.as_ref().map(|new| self.cache.read(|it| vet_resize(it, new, &review.old_object)));
        let of_resize = match vetted.transpose() {
            Ok(warning) => warning.flatten(),
            Err(denial) => return Verdict::Deny(denial),
        };
        let warning =
            object.as_ref().and_then(|new| warn_of_new_request(new, &review.old_object, &self.settings));
        Verdict::Allow { object, warnings: of_resize.into_iter().chain(warning).collect() }
    }

    /// For pods in namespaces that have not opted in.
    pub fn guard(&self, review: &Review) -> Verdict {
        let denial = deny_if_sharing(review.object.clone(), &review.namespace, &self.settings);
        let denial = denial.inspect(|_| self.metrics.admission("not_opted_in"));
        denial.map_or(Verdict::warn(Vec::new()), Verdict::Deny)
    }

    /// Says at `kubectl apply` what a workload's controller would otherwise bury in its events.
    pub fn preview(&self, review: &Review) -> Verdict {
        let warnings = |object| {
            let mut proposal = Proposal::read(object, &review.namespace, &self.settings)?;
            self.cache.read(|cluster| {
                proposal.vet(cluster, &self.settings);
                proposal.vet_workload(cluster, &review.object, &self.settings);
                let mut warnings = proposal.warnings(cluster, &self.settings)?;
                let pod = proposal.facts("").map(|pod| cluster.with_priority(pod));
                let (change, now) = ([&review.old_object, &review.object], Timestamp::now());
                warnings.extend(
                    pod.and_then(|pod| warn_of_preemption(cluster, &self.settings, change, &pod, now)),
                );
                Ok(warnings)
            })
        };
        let warnings = template(&review.object).map_or(Ok(Vec::new()), warnings);
        Verdict::warn(warnings.unwrap_or_else(|denial| vec![will_be_denied(&denial)]))
    }

    pub fn preview_guard(&self, review: &Review) -> Verdict {
        let denial = template(&review.object)
            .and_then(|object| deny_if_sharing(object, &review.namespace, &self.settings));
        Verdict::warn(denial.iter().map(will_be_denied).collect())
    }
}

fn will_be_denied(denial: &Denial) -> String {
    format!("this workload's pods will be denied: {denial}")
}

fn template(workload: &Value) -> Option<Value> {
    let paths = ["/spec/template", "/spec/jobTemplate/spec/template"];
    let template = paths.into_iter().find_map(|path| workload.pointer(path))?;
    Some(json!({"metadata": template.get("metadata").unwrap_or(&json!({})), "spec": template.get("spec")?}))
}

#[cfg(test)]
mod tests {
    use vramshare_shared::cluster::PodFacts;

    use super::*;
    use crate::testing::{client, reply};

    fn review(object: Value) -> Review {
        serde_json::from_value(
            json!({"uid": "r", "namespace": "ns", "operation": "CREATE", "object": object}),
        )
        .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn while_the_watch_of_nodes_is_broken_a_bind_to_a_deleted_node_is_denied() {
        let client = client(|_, _| std::future::ready(reply(404, "NotFound")));
        let (cache, metrics) = (Arc::new(Cache::default()), Arc::new(Metrics::new()));
        let ledgers = LedgerWriter::new(client.clone(), cache.clone(), metrics.clone());
        let reviewer = Reviewer {
            client,
            cache,
            ledgers,
            binds: Binds::default(),
            settings: Settings::default(),
            metrics,
        };
        let container = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": "1Gi"}}});
        let pod = json!({"metadata": {"name": "p", "namespace": "ns", "uid": "p"}, "spec": {"containers": [container]}});
        let Verdict::Allow { object: Some(pod), .. } = reviewer.mutate(&review(pod)).await else {
            panic!("the pod was not admitted");
        };
        reviewer.cache.update(|cluster| {
            cluster.apply_pod(PodFacts::of(&serde_json::from_value(pod).unwrap()));
            cluster.apply_node(&serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap());
        });

        let bind = review(json!({"metadata": {"uid": "p"}, "target": {"name": "a"}}));
        assert!(matches!(reviewer.check_binding(&bind).await, Verdict::Allow { .. }));
        reviewer.cache.note_failure_of_nodes();
        let verdict = reviewer.check_binding(&bind).await;
        assert!(matches!(&verdict, Verdict::Deny(denial) if denial.0.contains("is gone")), "{verdict:?}");
    }
}
