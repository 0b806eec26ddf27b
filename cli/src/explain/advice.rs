//! What would make a refused pod fit. Every size that is suggested has been tried on the picker.

use std::cmp::Reverse;

use itertools::Itertools;
use vramshare_shared::{
    Fraction, Mib, Settings, Timestamp,
    api::{Amount, Request, feature},
    cluster::{Cluster as Index, NodeState, PodFacts},
    ledger::Shortfall,
    names::{label, resource},
    placement::{Picker, Reason, Refusal},
    pools::{self, Emptying},
    text::{count, quote},
};

use super::answer::Advice;
use crate::terminal::some_of;

/// No pod needs more free cards than this.
const REBALANCED_CARDS: usize = Request::MAX_CARDS as usize;

pub fn advise(
    index: &Index,
    settings: &Settings,
    pod: &PodFacts,
    refusal: &Refusal,
    now: Timestamp,
) -> Vec<Advice> {
    let pool = pools::choose(index, pod, settings).map(|chosen| match chosen {
        Ok(pool) => Advice::new(format!("Wait for the autoscaler to add a node to pool {}.", pool.name)),
        Err(why) => Advice::new(format!("Declare a pool that suits it: {why}.")),
    });
    if refusal.nodes.is_empty() {
        let label = || {
            Advice::run(
                "Give a GPU node an agent:",
                format!("kubectl label node NAME {}=true", label::ENABLED),
            )
        };
        return vec![pool.unwrap_or_else(label)];
    }
    let fits_after = |(_, _, after): &(_, _, Index)| {
        Picker::new(after, pod, now).is_some_and(|it| it.pick(settings.policy, None).is_some())
    };
    let rebalance = Emptying::rebalance(index, now).take(REBALANCED_CARDS).any(|step| fits_after(&step));
    let rebalance = rebalance.then(|| {
        Advice::run("Move other pods together, which frees whole cards:", "kubectl vramshare rebalance")
    });
    let request = &refusal.request;
    let takers = |size: Mib| {
        let mut pod = pod.clone();
        pod.sharing.iter_mut().for_each(|sharing| sharing.request.amount = Amount::Memory(size));
        // The scheduler counts this resource too, and a smaller request would ask for less of it.
        for (name, units) in &mut pod.resources.other {
            if let (resource::ALIYUN_MEM, Amount::Memory(asked)) = (name.as_str(), request.amount) {
                *units = units.saturating_mul(size.get()) / asked.get().max(1);
            }
        }
        let picker = Picker::new(index, &pod, now);
        index
            .nodes()
            .filter(|node| picker.as_ref().is_some_and(|picker| picker.check(node).is_ok()))
            .collect_vec()
    };
    // A node that takes a request takes every smaller one, so the sizes can be bisected.
    let sizes =
        index.nodes().flat_map(|node| &node.rooms).map(|room| room.free).sorted().dedup().collect_vec();
    let smaller = sizes[..sizes.partition_point(|size| !takers(*size).is_empty())]
        .last()
        .filter(|size| !size.is_zero());
    let smaller = smaller.map(|size| Advice::new(format!("Ask for {size} or less.")));

    // These nodes lack nothing but memory on their cards.
    let best =
        takers(Mib::ZERO).into_iter().filter_map(|node| room_to_make(node, request)).min_by_key(|it| it.0);
    let by_cause = refusal.groups().into_iter().filter_map(|group| remedy(&group[0].0, &group[0].1));
    let node = match request.amount {
        Amount::Memory(size) => {
            format!("Add a node with {} of {size} or more.", count(request.cards.into(), "card"))
        }
        _ => "Add a GPU node.".to_owned(),
    };
    smaller
        .into_iter()
        .chain(best.map(|it| it.1))
        .chain(rebalance)
        .chain(by_cause)
        .chain([pool.unwrap_or(Advice::new(node))])
        .unique()
        .collect()
}

/// The least memory that must come free on this node, and who holds it.
fn room_to_make(node: &NodeState, request: &Request) -> Option<(Mib, Advice)> {
    let spec = node.spec()?;
    let cards = spec.cards.iter().zip(&node.rooms).filter(|(card, _)| {
        request.selector.accepts(card)
            && spec.in_service(card)
            && request.amount.on(card.capacity_mib) <= card.capacity_mib
    });
    let lacks = cards.filter(|(_, room)| request.compute.booked() <= room.compute).map(|(card, room)| {
        match room.has_memory_for(request) {
            true => (Mib::ZERO, card),
            false => (request.amount.on(card.capacity_mib) - room.free, card),
        }
    });
    let lacks = lacks.sorted_by_key(|(lack, _)| *lack).collect_vec();
    let lacks = lacks.get(..request.cards.into())?.iter().filter(|(lack, _)| !lack.is_zero()).collect_vec();
    let steps = lacks.iter().map(|(lack, card)| {
        let pods = node.reservations().filter(|held| held.cards.contains_key(&card.uuid)).map(|held| {
            let name = held.pod.as_ref().map(|pod| format!("{}/{}", held.namespace, pod.name));
            (held.on(&card.uuid), name.unwrap_or("a pod yet to start".into()))
        });
        let outside =
            (!card.outside_mib.is_zero()).then(|| (card.outside_mib, "processes outside any share".into()));
        let holders = pods.chain(outside).sorted_by_key(|(size, _)| Reverse(*size));
        let holders = holders.map(|(size, name)| format!("{name} ({size})")).collect_vec();
        format!("{lack} on {}/{}, held by {}", node.name, card.index, some_of(&holders))
    });
    let advice = Advice::new(format!("Free {}.", steps.format("; and ")));
    (!lacks.is_empty()).then(|| (lacks.iter().map(|(lack, _)| *lack).sum(), advice))
}

/// What removes one node's first obstacle.
fn remedy(node: &str, reason: &Reason) -> Option<Advice> {
    let status = format!("kubectl vramshare status {node}");
    Some(match reason {
        Reason::Cordoned => Advice::run("Open the cordoned node:", format!("kubectl uncordon {node}")),
        Reason::NotReady => {
            Advice::run("Repair the node that is not ready:", format!("kubectl describe node {node}"))
        }
        Reason::NoAgent | Reason::Agent(_) | Reason::Stalled | Reason::UnreadableLedger => {
            Advice::run("Get the agent serving:", "kubectl vramshare doctor")
        }
        Reason::Cards(Shortfall::OutOfService) => Advice::run("Repair or uncordon the cards:", status),
        Reason::Cards(Shortfall::TooFewCards { matching: 0 }) => Advice::new("Accept other models or cards."),
        Reason::Cards(Shortfall::TooFewCards { .. }) => {
            Advice::new("Ask for fewer cards, or accept other models.")
        }
        Reason::Cards(Shortfall::NoCompute { free, index }) => {
            let less = if *free == Fraction::ZERO { "no".into() } else { format!("at most {free}") };
            Advice::run(
                format!("Ask for {less} guaranteed compute, or end a pod that has some on {node}/{index}:"),
                status,
            )
        }
        Reason::Taint(key) => Advice::new(format!("Tolerate the taint {}.", quote(key))),
        Reason::Selector => Advice::new("Loosen the pod's nodeSelector or node affinity."),
        Reason::ClaimNotReady(claim) => {
            Advice::new(format!("Create the claim {}, or a volume for it.", quote(claim)))
        }
        Reason::VolumeElsewhere(claim) => {
            Advice::new(format!("Give claim {} a volume that {node} can reach.", quote(claim)))
        }
        Reason::Resource { name, .. } => Advice::new(format!("Request less {name}, or free some on {node}.")),
        Reason::PodLimit(_) => Advice::new(format!("End some pods on {node}.")),
        Reason::HostPort(port) => Advice::new(format!("Use another host port than {port}.")),
        Reason::PodAffinity | Reason::PodAntiAffinity => {
            Advice::new("Loosen the affinity rules between the pods.")
        }
        Reason::Spread(_) => Advice::new("Raise the spread's maxSkew, or make it ScheduleAnyway."),
        Reason::AgentLacks(name)
            if [feature::MEMORY_CAP, feature::COMPUTE_SHARES].contains(&name.as_str()) =>
        {
            Advice::run("See why the node lacks it:", status)
        }
        Reason::AgentLacks(_) => Advice::new("Upgrade the agents."),
        Reason::UnreadableTicket => Advice::new("Create the pod again."),
        Reason::Claimed(pod) => {
            Advice::new(format!("Wait until {pod} has started, or use a higher priority."))
        }
        Reason::Resting | Reason::BeingEmptied => Advice::new("Wait a few seconds."),
        Reason::Cards(_) | Reason::NoNode | Reason::SchedulerRefused => return None,
    })
}

pub fn opt_in(namespace: &str, then: &str) -> Advice {
    let command = format!("kubectl label namespace {namespace} {}=true --overwrite", label::ENABLED);
    Advice::run(format!("Opt the namespace in{then}:"), command)
}

pub fn no_surge(namespace: &str, deployment: &str) -> Advice {
    let patch = r#"{"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}}"#;
    let command = format!("kubectl patch deployment {deployment} -n {namespace} -p '{patch}'");
    Advice::run("Let a rollout end an old pod before it starts a new one, with maxSurge: 0:", command)
}
