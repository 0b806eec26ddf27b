//! The agent's Prometheus metrics. Gauges are built afresh for each scrape, so no series outlives its pod or card.

use std::sync::atomic::AtomicU64;

use itertools::Itertools;
use jiff::Timestamp;
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use vramshare_runtime::probes::label_value;
use vramshare_shared::api::{AgentState, ViolationKind};

use crate::{
    decide::{cap, proof},
    options::Options,
    state::{Granted, SharedState, State, Totals},
};

type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Default)]
pub struct Counters {
    /// Containers that were given their cards.
    pub granted: Counter,
    pub refused: Counter,
    pub conflicts: Counter,
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, label_value(value))).into()
}

fn add_bill(registry: &mut Registry, options: &Options, state: &State) {
    type Figure = fn(&Totals) -> Option<f64>;
    let counters: [(&str, &str, Figure); 6] = [
        ("booked_gib_hours", "GiB that started pods have held on this node, times hours", |it| {
            Some(it.booked_gib_hours)
        }),
        ("used_gib_hours", "GiB that they have used, times hours", |it| Some(it.used_gib_hours)),
        ("borrowed_gib_hours", "GiB that they have used of their loans, times hours", |it| {
            Some(it.borrowed_gib_hours)
        }),
        ("booked_compute_hours", "Hours of a whole card's time that they were guaranteed", |it| {
            Some(it.booked_compute_hours)
        }),
        ("used_compute_hours", "Hours of a whole card's time that they have used", |it| {
            Some(it.used_compute_hours)
        }),
        ("cost", "What their parts of the cards have cost; absent for a model with no price", |it| it.cost),
    ];
    // As kube-state-metrics names them.
    let name = |key: &String| format!("label_{}", key.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
    let names = ["node", "namespace", "model"]
        .map(String::from)
        .into_iter()
        .chain(options.bill.bill_labels.iter().map(name));
    for (metric, help, figure) in counters {
        let family = Family::<Vec<(String, String)>, Counter<f64, AtomicU64>>::default();
        for (account, total) in
            state.bill.accounts().filter_map(|(account, totals)| Some((account, figure(totals)?)))
        {
            let values =
                [&options.node_name, &account.namespace, &account.model].into_iter().chain(&account.labels);
            let labels =
                names.clone().zip(values.map(|value| label_value(value))).unique_by(|(name, _)| name.clone());
            family.get_or_create(&labels.collect()).inc_by(total);
        }
        registry.register(metric, help, family);
    }
}

pub fn render(options: &Options, state: &SharedState, counters: &Counters) -> String {
    let (mut registry, node) = (Registry::with_prefix("vramshare"), options.node_name.as_str());
    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        move |labels: &Labels, value: u64| {
            _ = family.get_or_create(labels).set(value.try_into().unwrap_or(i64::MAX))
        }
    };
    let serving = gauge("agent_serving", "1 while the node takes sharing pods");
    let capacity = gauge("card_capacity_bytes", "Memory that the card can hand out");
    let booked = gauge("card_booked_bytes", "Memory reserved on the card");
    let used = gauge("card_used_bytes", "Memory in use on the card; absent without a fresh reading");
    let outside = gauge("card_outside_bytes", "Memory held by processes outside any sharing pod");
    let short = gauge("card_short_bytes", "Memory that running pods have booked, and that others hold");
    let lent = gauge("card_lent_bytes", "Unbooked memory that pods have been lent");
    let healthy = gauge("card_healthy", "0 while the card is withdrawn for a fault");
    let cordoned = gauge("card_cordoned", "1 while an operator has closed the card to new pods");
    let pod_booked = gauge("pod_booked_bytes", "Memory that a started pod holds on a card");
    let pod_used =
        gauge("pod_used_bytes", "Memory that a pod uses on a card; absent without a fresh reading");
    let pod_limit = gauge(
        "pod_limit_bytes",
        "How much of a card a pod may hold with its loan; absent if it may not borrow",
    );
    let pod_loan =
        gauge("pod_loan_bytes", "Memory that a pod has been lent on a card; absent if it may not borrow");
    let pod_suspended = gauge(
        "pod_suspended_bytes",
        "The host's memory that a pod's suspended processes take; absent if it may not be suspended",
    );
    let waits_to_wake =
        gauge("pod_waiting_to_wake", "1 while a suspended pod's call waits for room on its card");
    let pod_peak = gauge("pod_peak_bytes", "The most that a pod has used of any one of its cards");
    let violation = gauge("pod_violation", "1 while a pod is named for using a card beyond a booking");
    let proved = gauge(
        "memory_cap_proved",
        "Whether the memory cap holds on this node; absent while nobody is to be capped, or it is untried",
    );
    let idle = gauge(
        "pod_idle_seconds",
        "For how long a pod has had no work on a card; absent where that is unknown",
    );
    let mut ratio = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        move |labels: &Labels, percent: f64| _ = family.get_or_create(labels).set(percent / 100.0)
    };
    let utilization =
        ratio("card_utilization_ratio", "The part of the time in which a kernel ran; absent where unknown");
    let booked_compute =
        ratio("card_booked_compute_ratio", "The part of the card's time that is guaranteed to pods");
    let pod_utilization =
        ratio("pod_utilization_ratio", "The part of a card's time that a pod uses; absent where unknown");
    let guarantee =
        ratio("pod_compute_guarantee_ratio", "The part of a card's time that a pod is guaranteed, if any");
    let limit =
        ratio("pod_compute_limit_ratio", "The most of a card's time that a pod may use, if it has a limit");
    let mut counter = |name: &str, help: &str| {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        move |labels: &Labels, value: f64| _ = family.get_or_create(labels).inc_by(value)
    };
    let suspensions = counter("pod_suspensions", "How often a pod has been suspended");
    let wakes = counter("pod_wakes", "How often one of its processes has woken");
    let waking = counter("pod_waking_seconds", "For how long those wakes have held its calls");
    let refused_allocations = Family::<Labels, Counter>::default();
    registry.register(
        "pod_refused_allocations",
        "Allocations that the memory cap has refused; absent for an uncapped pod",
        refused_allocations.clone(),
    );

    state.read(|state| {
        add_bill(&mut registry, options, state);
        if proof::is_wanted(state) && (proof::standing(state).is_some() || cap::problem(state).is_some()) {
            proved(&labels([("node", node)]), cap::feature(state).is_some().into());
        }
        for (pod, refusals) in
            cap::capped_pods(state).filter_map(|(uid, it)| Some((state.pods.get(uid)?, it)))
        {
            let of_pod = labels([("node", node), ("namespace", &pod.namespace), ("pod", &pod.name)]);
            refused_allocations.get_or_create(&of_pod).inc_by(refusals.count);
        }
        let spec = state.ledger.as_ref().map(|ledger| &ledger.spec);
        let is_serving = spec.is_some_and(|spec| spec.agent.state == AgentState::Serving);
        serving(&labels([("node", node)]), is_serving.into());
        let Some(spec) = spec else { return };
        let usage = state.usage.report(Timestamp::now());
        for card in &spec.cards {
            let index = card.name().to_string();
            let place = labels([("node", node), ("card", &index), ("uuid", &card.uuid)]);
            let of_card = [place.clone(), labels([("model", &card.model)])].concat();
            capacity(&of_card, card.capacity_mib.bytes());
            booked(&of_card, spec.booked(card).bytes());
            booked_compute(&of_card, spec.booked_compute(card).percent());
            short(&of_card, card.short_mib.bytes());
            lent(&of_card, spec.started().map(|held| held.loan(&card.uuid).bytes()).sum());
            healthy(&of_card, card.fault.is_none().into());
            cordoned(&of_card, spec.cordon_of(card).is_some().into());
            let reading = usage.cards.get(&card.uuid);
            if let Some(reading) = reading {
                used(&of_card, reading.used_mib.bytes());
                outside(&of_card, reading.outside_mib.bytes());
                reading.utilization.inspect(|percent| utilization(&of_card, (*percent).into()));
            }

            for (held, pod) in spec.reservations.iter().filter_map(|held| Some((held, held.pod.as_ref()?))) {
                let of_pod =
                    [place.clone(), labels([("namespace", &held.namespace), ("pod", &pod.name)])].concat();
                let users = reading.and_then(|reading| reading.pods.as_ref());
                let own = users.and_then(|users| users.iter().find(|user| user.uid == pod.uid));
                if let Some(size) = held.cards.get(&card.uuid) {
                    pod_booked(&of_pod, size.bytes());
                    usage.peaks.get(&pod.uid).inspect(|peak| pod_peak(&of_pod, peak.bytes()));
                    if held.stretch.limit_mib.is_some() || !held.loans.is_empty() {
                        pod_limit(&of_pod, held.limit_on(card).bytes());
                        pod_loan(&of_pod, held.loan(&card.uuid).bytes());
                    }
                    let granted = state.grants.as_ref().and_then(|grants| grants.get(&pod.uid));
                    let may_sleep = |it: &&Granted| {
                        held.stretch.suspend_after_seconds.is_some() || it.suspension.suspensions > 0
                    };
                    if let Some(Granted { suspension, waking_ms, .. }) = granted.filter(may_sleep) {
                        pod_suspended(&of_pod, suspension.suspended_mib.bytes());
                        waits_to_wake(&of_pod, suspension.waits_to_wake.into());
                        suspensions(&of_pod, suspension.suspensions.into());
                        wakes(&of_pod, suspension.wakes.into());
                        waking(&of_pod, *waking_ms as f64 / 1000.0);
                    }
                    held.compute.guarantee.inspect(|part| guarantee(&of_pod, part.percent()));
                    held.compute.limit.inspect(|part| limit(&of_pod, part.percent()));
                }
                if let Some(activity) = reading.and_then(|reading| reading.activity.get(&pod.uid)) {
                    pod_utilization(&of_pod, activity.utilization.into());
                    idle(&of_pod, activity.idle_seconds);
                }
                match own.map(|own| own.used_mib) {
                    Some(Some(size)) => pod_used(&of_pod, size.bytes()),
                    None if users.is_some() && held.cards.contains_key(&card.uuid) => pod_used(&of_pod, 0),
                    _ => {}
                }
            }
            for offender in spec.offenders().filter(|it| it.violation.card == card.uuid) {
                let kind = match offender.violation.kind {
                    ViolationKind::OverShare => "over_share",
                    ViolationKind::NoShare => "no_share",
                    ViolationKind::WrongCard | ViolationKind::Unknown(_) => "wrong_card",
                };
                let of_pod =
                    labels([("namespace", offender.namespace), ("pod", &offender.pod.name), ("kind", kind)]);
                violation(&[place.clone(), of_pod].concat(), 1);
            }
        }
    });

    let Counters { granted, refused, conflicts } = counters;
    // Alerts must be able to name the node, whatever labels the scraper adds.
    let counters = registry.sub_registry_with_label(("node".into(), node.to_owned().into()));
    counters.register("agent_grants", "Containers that were given their cards", granted.clone());
    counters.register("agent_refusals", "Calls from the kubelet that were refused", refused.clone());
    counters.register(
        "agent_conflicts",
        "Ledger writes that lost a race and were tried again",
        conflicts.clone(),
    );
    let mut text = String::new();
    encode(&mut text, &registry).ok();
    text
}
