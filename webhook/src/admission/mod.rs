//! Answering reviews. What to answer is decided in `vramshare_shared::admission`; here its steps are carried out.

mod binds;
mod gangs;
mod review;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, instrument};
use vramshare_shared::{
    Settings,
    admission::{
        Admission, Admitted, Proposal, Step, admit_without_share, deny_if_sharing, keep_decision, vet_resize,
        warn_of_new_request, warn_of_preemption,
    },
    api::ticket,
    cluster::{Edit, Outcome},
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
