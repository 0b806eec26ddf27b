//! The webhook's Prometheus metrics. Label values are constants, or the names of namespaces and models.

use std::sync::{Arc, atomic::AtomicU64};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use vramshare_runtime::probes;
use vramshare_shared::{Settings, api::ClaimKind, cluster::PodFacts, steering::Delay};

use crate::{cache::Cache, demand::Refused};

type Outcomes = Family<[(&'static str, &'static str); 1], Counter>;
type Gib = Family<[(&'static str, String); 2], Gauge<f64, AtomicU64>>;

pub struct Metrics {
    registry: Registry,
    admissions: Outcomes,
    ledger_writes: Outcomes,
    pub admission_seconds: Histogram,
    pub moves: Counter,
    pub evictions: Counter,
    pub failed_card_evictions: Counter,
    pub borrower_evictions: Counter,
    pub emptying_evictions: Counter,
    pub preemptions: Counter,
    pub leader: Gauge,
    claims: Family<[(&'static str, &'static str); 1], Gauge>,
    oldest_claim: Family<[(&'static str, &'static str); 1], Gauge>,
    placeholders: Gauge,
    waiting: Gauge,
    waiting_by_namespace: Family<[(&'static str, String); 1], Gauge>,
    waiting_gib: Gib,
    over_quota_gib: Gib,
    refused: Mutex<Refused>,
    longest_wait: Gauge,
    longest_delay: Family<[(&'static str, &'static str); 1], Gauge>,
    certificate_expiry: Gauge,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Each outcome starts at zero, so that its first occurrence shows in a rate.
fn outcomes(names: &[&'static str]) -> Outcomes {
    let family = Outcomes::default();
    names.iter().for_each(|name| drop(family.get_or_create(&[("outcome", name)])));
    family
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("vramshare");
        let r = &mut registry;
        let admissions = outcomes(&["reserved", "waiting", "denied", "ignored", "not_opted_in"]);
        let seconds = Histogram::new(exponential_buckets(0.001, 2.0, 14));
        let writes = outcomes(&["written", "conflict", "error"]);
        Self {
            admissions: register(r, "admissions", "Pod reviews, by outcome", admissions),
            admission_seconds: register(
                r,
                "admission_duration_seconds",
                "Time to answer a pod review",
                seconds,
            ),
            ledger_writes: register(r, "ledger_writes", "Attempts to write a ledger, by outcome", writes),
            moves: register(r, "moves", "Reservations taken back from stuck pods", Counter::default()),
            evictions: register(r, "evictions", "Pods evicted for leaving their share", Counter::default()),
            failed_card_evictions: register(
                r,
                "failed_card_evictions",
                "Pods evicted from cards that have failed",
                Counter::default(),
            ),
            borrower_evictions: register(
                r,
                "borrower_evictions",
                "Pods evicted to take a loan back",
                Counter::default(),
            ),
            emptying_evictions: register(
                r,
                "emptying_evictions",
                "Pods evicted to free a node or a card",
                Counter::default(),
            ),
            placeholders: register(
                r,
                "placeholders",
                "Pods that ask an autoscaler for cards",
                Gauge::default(),
            ),
            preemptions: register(
                r,
                "preemptions",
                "Pods evicted for pods of higher priority",
                Counter::default(),
            ),
            claims: register(
                r,
                "claims",
                "Waiting pods that have claimed cards, by cause",
                Family::default(),
            ),
            oldest_claim: register(
                r,
                "oldest_claim_seconds",
                "The age of the oldest claim, by cause",
                Family::default(),
            ),
            leader: register(r, "leader", "1 on the replica that reconciles", Gauge::default()),
            waiting: register(r, "waiting_pods", "Sharing pods that hold no reservation", Gauge::default()),
            waiting_by_namespace: register(
                r,
                "namespace_waiting_pods",
                "The same, by namespace; absent where none waits",
                Family::default(),
            ),
            waiting_gib: register(
                r,
                "waiting_gib",
                "GiB that pods wait for, by the smallest model that would do",
                Gib::default(),
            ),
            over_quota_gib: register(
                r,
                "quota_refused_gib",
                "The same for what quotas refuse, with one pod for each controller",
                Gib::default(),
            ),
            refused: Mutex::default(),
            longest_wait: register(
                r,
                "longest_wait_seconds",
                "The age of the oldest waiting pod",
                Gauge::default(),
            ),
            longest_delay: register(
                r,
                "longest_start_delay_seconds",
                "The longest delay of a pod that lacks no room and has not started, by cause",
                Family::default(),
            ),
            certificate_expiry: register(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the serving certificate expires; 0 until there is one",
                Gauge::default(),
            ),
            registry,
        }
    }

    pub fn admission(&self, outcome: &'static str) {
        self.admissions.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn ledger_write(&self, outcome: &'static str) {
        self.ledger_writes.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn refused_by_quota(&self, pod: &Arc<PodFacts>) {
        self.refused.lock().note(pod, Timestamp::now());
    }

    pub fn render(
        &self,
        cache: &Cache,
        settings: &Settings,
        certificate_expiry: Option<Timestamp>,
    ) -> String {
        cache.read(|cluster| {
            let waiting = cluster.pods().waiting();
            self.waiting.set(waiting.clone().map(|(_, count)| count as i64).sum());
            self.waiting_by_namespace.clear();
            for (pod, count) in waiting.clone() {
                self.waiting_by_namespace
                    .get_or_create(&[("namespace", pod.namespace.clone())])
                    .inc_by(count as i64);
            }
            let demand = self.refused.lock().demand(cluster, settings, Timestamp::now());
            for (family, sizes) in
                [(&self.waiting_gib, demand.waiting), (&self.over_quota_gib, demand.over_quota)]
            {
                family.clear();
                for ((namespace, model), size) in sizes {
                    let labels = [("namespace", namespace), ("model", probes::label_value(&model))];
                    family.get_or_create(&labels).set(size.get() as f64 / 1024.0);
                }
            }
            self.placeholders.set(cluster.pods().placeholders().len() as i64);
            let oldest = waiting.map(|(pod, _)| pod.created).min();
            self.longest_wait
                .set(oldest.map_or(0, |created| Timestamp::now().duration_since(created).as_secs()));
            let now = Timestamp::now();
            let delays: Vec<_> =
                cluster.pods().iter().filter_map(|pod| Delay::of(cluster, pod, now)).collect();
            for (cause, kind) in [
                ("not_tried", Delay::NotTried),
                ("not_bound", Delay::NotBound),
                ("not_started", Delay::NotStarted),
            ] {
                let since = delays.iter().filter(|(delay, _)| *delay == kind).map(|(_, since)| *since).min();
                let seconds = since.map_or(0, |since| now.duration_since(since).as_secs());
                self.longest_delay.get_or_create(&[("cause", cause)]).set(seconds);
            }
            for (cause, kind) in [("preemption", ClaimKind::Preemption), ("long_wait", ClaimKind::LongWait)] {
                let claims = cluster.claims().map(|(_, claim)| claim).filter(|claim| claim.kind == kind);
                let ages: Vec<_> =
                    claims.map(|claim| Timestamp::now().duration_since(claim.at.0).as_secs()).collect();
                self.claims.get_or_create(&[("cause", cause)]).set(ages.len() as i64);
                self.oldest_claim.get_or_create(&[("cause", cause)]).set(ages.into_iter().max().unwrap_or(0));
            }
        });
        self.certificate_expiry.set(certificate_expiry.map_or(0, |expiry| expiry.as_second()));
        let mut text = String::new();
        encode(&mut text, &self.registry).ok();
        text
    }
}
