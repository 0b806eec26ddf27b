//! Admission: read the request, reserve, and only then answer.

mod affinity;
mod preview;
mod reserve;
mod review;
mod rewrite;
#[cfg(test)]
mod rewrite_tests;

use std::{sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use tracing::info;
use vramshare_shared::{
    Settings, admit, mirror,
    names::annotation,
    request::{self, Asked, Denial},
    restore::restore,
    text::shorten,
    ticket::Ticket,
};

use self::{reserve::Booking, rewrite::Decided};
pub use self::{
    review::{Review, Verdict},
    rewrite::Rewriting,
};
use crate::{books::Books, cache::Cache, metrics::Metrics};

pub struct Admission {
    pub cache: Arc<Cache>,
    pub books: Arc<Books>,
    pub settings: Settings,
    pub rewriting: Rewriting,
    pub metrics: Arc<Metrics>,
}

impl Admission {
    pub async fn mutate(&self, review: &Review) -> Verdict {
        if review.operation != "CREATE" {
            return Verdict::warn(Vec::new());
        }
        let began = Instant::now();
        let (outcome, verdict) = self.admit(review).await.unwrap_or_else(|denial| {
            info!(namespace = ?shorten(&review.namespace, 63), %denial, "denied a pod");
            ("denied", Verdict::Deny(denial))
        });
        self.metrics.admission(outcome);
        self.metrics.admission_seconds.observe(began.elapsed().as_secs_f64());
        verdict
    }

    async fn admit(&self, review: &Review) -> Result<(&'static str, Verdict), Denial> {
        let mut object = review.object.clone();
        let (mut pod, earlier) = open(&mut object, review)?;
        let is_dry_run = review.dry_run == Some(true);
        let asked = self.read(&pod);
        let request = asked.as_ref().ok().and_then(Option::as_ref).map(|asked| &asked.request);
        if let Ok(Some(asked)) = &asked {
            asked.consume(&mut pod);
            self.rewriting.tolerate(&mut object, &mut pod);
        }
        let is_first_sight = earlier.is_none();
        let kept = match earlier.filter(|_| !is_dry_run) {
            Some(ticket) => self.keep_or_release(&ticket, &pod, request).await,
            None => None,
        };
        let Some(mut asked) = asked? else {
            self.rewriting.replace_legacy_scheduler(&mut object);
            return Ok(("ignored", Verdict::Allow { object: Some(object), warnings: Vec::new() }));
        };

        let Booking { id, place, refusal } = match kept {
            Some(booking) => booking,
            None => self.book(&pod, &asked.request, is_dry_run).await?,
        };
        let decided = self.cache.read(|cluster| {
            let cards = |node: &str| {
                cluster.node(node).and_then(|node| node.spec()).map_or(&[][..], |spec| &spec.cards)
            };
            let mirror =
                place.as_ref().map(|(node, held)| mirror::of(node, cards(node), held, self.rewriting.unit));
            let shares = place.as_ref().map(|(_, held)| &held.cards);
            let charge = admit::charge(cluster, &asked.request, shares, &self.settings);
            Decided { id, node: place.map(|(node, _)| node), charge, mirror: mirror.unwrap_or_default() }
        });

        let name = pod.metadata.name.as_ref().or(pod.metadata.generate_name.as_ref());
        let outcome = if decided.node.is_some() { "reserved" } else { "waiting" };
        info!(
            reservation = decided.id,
            namespace = ?shorten(&review.namespace, 63),
            pod = ?shorten(name.map_or("", String::as_str), 253),
            request = %asked.request,
            node = decided.node,
            outcome,
            is_dry_run,
            "admitted a pod"
        );
        let mut warnings = std::mem::take(&mut asked.warnings);
        let has = |key: &&str| is_first_sight && review.object["metadata"]["annotations"].get(key).is_some();
        if let Some(key) =
            [annotation::GPU_UUID, annotation::GPU_INDEX, annotation::RESERVED_NODE].into_iter().find(has)
        {
            let fix = format!("to choose a card, use {}", annotation::UUIDS);
            warnings
                .push(format!("the annotation {key} only reports a placement, and is overwritten; {fix}"));
        }
        let waits = refusal.filter(|refusal| !refusal.nodes.is_empty());
        warnings.extend(
            waits.map(|refusal| format!("the pod will wait: it {}", shorten(&refusal.to_string(), 900))),
        );
        warnings.extend(self.rewriting.apply(&mut object, &pod, asked, decided));
        Ok((outcome, Verdict::Allow { object: Some(object), warnings }))
    }

    /// For pods that ask for no share, and name a scheduler that vramshare replaces.
    pub fn rename_scheduler(&self, review: &Review) -> Verdict {
        let mut object = review.object.clone();
        self.rewriting.replace_legacy_scheduler(&mut object);
        Verdict::Allow { object: Some(object), warnings: Vec::new() }
    }

    /// A pod's request, once it is known that some node could ever serve it.
    fn read(&self, pod: &Pod) -> Result<Option<Asked>, Denial> {
        let Some(mut asked) = request::read(pod, self.settings.spellings)? else { return Ok(None) };
        let warning = self.cache.read(|cluster| admit::vet(cluster, &asked, &self.settings))?;
        asked.warnings.extend(warning);
        Ok(Some(asked))
    }
}

/// The pod as its author wrote it, and the ticket that it came with, if any.
fn open(object: &mut Value, review: &Review) -> Result<(Pod, Option<Ticket>), Denial> {
    let unreadable = |error: serde_json::Error| {
        Denial(format!("cannot read the pod: {}", shorten(&error.to_string(), 200)))
    };
    let (mut pod, ticket) = restore(object).map_err(unreadable)?;
    pod.metadata.namespace = Some(review.namespace.clone());
    Ok((pod, ticket))
}
