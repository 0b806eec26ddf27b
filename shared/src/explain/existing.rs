//! Explaining a pod that exists.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{
    World,
    advice::{advise, opt_in},
    answer::{Advice, Answer, Place, Verdict},
    turn::Turn,
};
use crate::{
    admission::warn_of_spelling,
    api::{ConditionReason, Resize},
    cluster::{Attempt, PodFacts},
    placement::Picker,
    queue::{Waiters, WhatIf},
    steering::not_tried,
};

/// Without a `world`, only what the pod itself says is passed on.
pub fn explain_pod(pod: &Pod, world: Option<&World>, now: Timestamp) -> Answer {
    let facts = PodFacts::of(pod);
    let settings = world.map(|world| world.settings.clone()).unwrap_or_default();
    let request = match &facts.sharing {
        Some(sharing) => Ok(Some(sharing.request.clone())),
        None => settings.read(pod).map(|asked| asked.map(|asked| asked.request.into())),
    };
    let mut answer = Answer {
        kind: "Pod".into(),
        namespace: facts.namespace.clone(),
        name: facts.name.clone(),
        request: request.iter().flatten().next().map(ToString::to_string),
        ..Answer::default()
    };
    let mut held = world
        .iter()
        .flat_map(|world| world.index.nodes())
        .flat_map(|node| node.written().iter().map(move |held| (node, held)));
    let held = held.find(|(_, held)| {
        held.namespace == facts.namespace
            && (held.uid() == Some(&facts.uid) || (facts.id() == Some(&held.id) && !held.is_withdrawn()))
    });
    if let Some(((node, held), world)) = held.zip(world) {
        answer.places.push(Place::of(&world.index, &node.name, &held.cards));
        let offenders = node.spec().into_iter().flat_map(|spec| spec.offenders());
        let offence = offenders.filter(|it| it.id == Some(&held.id)).find_map(|it| it.offence());
        answer.warnings.extend(offence.map(|offence| format!("it {offence}")));
        let uncapped = held.uncapped.map(|why| why.words());
        answer.warnings.extend(uncapped.map(|(cause, fix)| format!("it {cause}; {fix}")));
        let cards = node
            .spec()
            .into_iter()
            .flat_map(|spec| &spec.cards)
            .filter(|card| held.cards.contains_key(&card.uuid));
        answer.warnings.extend(
            cards.filter_map(|card| {
                Some(format!("card {} is withdrawn: {}", card.name(), card.fault.as_ref()?))
            }),
        );
    }

    let wish = Some(facts.wish()).filter(|wish| *wish != Default::default());
    answer.request = answer.request.take().map(|first| match wish {
        Some(wish) if wish.size.is_some() => format!("{wish}, and at first asked for {first}"),
        Some(wish) => format!("{first}, with {wish}"),
        None => first,
    });
    let resize = facts.stretching().and_then(|it| it.condition.as_ref());
    answer
        .warnings
        .extend(resize.map(|it| it.message.clone()).filter(|said| !said.ends_with(Resize::IN_FORCE)));
    let awake = facts.stretching().and_then(|it| it.awake.as_ref());
    answer.warnings.extend(awake.filter(|it| !it.is_awake()).map(|it| it.message.clone()));
    let unsuspendable = (world.and_then(|world| world.index.suspend_after_for(&facts).err()))
        .or_else(|| held?.1.suspension.unsuspendable.clone());
    answer.warnings.extend(
        unsuspendable.filter(|_| facts.sharing.is_some()).map(|why| format!("it is never suspended: {why}")),
    );
    if facts.has_unreadable_ticket {
        answer
            .warnings
            .push("its ticket is from a newer vramshare, or damaged, so its request is only inferred".into());
    }
    let status = pod.status.clone().unwrap_or_default();
    let phase = status.phase.as_deref().unwrap_or("Pending");
    let unscheduled =
        status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let scheduler =
        unscheduled.and_then(|it| it.message.as_ref()).map(|said| format!("the scheduler says: {said}"));
    let untried = facts.unbound().filter(|unbound| unbound.attempt == Attempt::None).map(not_tried);
    match (&request, &facts.node, held) {
        (Ok(None), ..) => {
            answer.conclude(Verdict::NotSharing, "vramshare leaves it alone.");
            answer
                .warnings
                .extend(world.and_then(|world| warn_of_spelling(&world.index, pod, &world.settings)));
            answer.warnings.extend(scheduler);
        }
        _ if facts.end.is_some() => {
            answer.conclude(Verdict::Finished, format!("It has ended, as {}.", phase));
            answer.warnings.extend(status.message);
        }
        (_, _, Some((_, held))) if held.is_started() => {
            answer.conclude(Verdict::Started, format!("It is {}, and holds:", phase));
        }
        (_, Some(node), None) if facts.sharing.is_some() => {
            answer.conclude(Verdict::Reserved, format!("It is {} on node {node}.", phase));
        }
        (_, node, Some(_)) => {
            let next = if node.is_some() { "kubelet" } else { "scheduler" };
            answer.conclude(Verdict::Reserved, format!("It waits only for the {next}, and holds:"));
            let awaited =
                facts.condition().filter(|it| it.is_reserved()).and_then(|it| it.message.split_once("; "));
            answer
                .warnings
                .extend(untried.or(awaited.map(|(_, what)| what.to_owned())).into_iter().chain(scheduler));
        }
        _ if facts.sharing.is_none() => {
            answer.conclude(Verdict::Waits, "The webhook never saw it, so no card is reserved for it.");
            answer.warnings.extend(request.err().map(|denial| denial.0).into_iter().chain(scheduler));
            answer.advice.push(opt_in(&facts.namespace, ", then create the pod again"));
        }
        _ if facts.unbound().is_some_and(|unbound| unbound.gated) => {
            let gates =
                pod.spec.iter().flat_map(|spec| &spec.scheduling_gates).flatten().map(|gate| &gate.name);
            answer
                .conclude(Verdict::Waits, "It has scheduling gates, and holds nothing until they are gone.");
            answer.advice.push(Advice::new(format!("Have its controller remove {}.", gates.format(", "))));
        }
        _ if untried.is_some() => {
            answer.conclude(
                Verdict::Waits,
                "It holds nothing, and evicts nobody, until a scheduler has tried it.",
            );
            answer.warnings.extend(untried);
        }
        _ => explain_wait(&mut answer, &facts, world, scheduler, now),
    }
    answer
}

fn explain_wait(
    answer: &mut Answer,
    pod: &PodFacts,
    world: Option<&World>,
    scheduler: Option<String>,
    now: Timestamp,
) {
    let recorded = pod.condition().filter(|it| !it.is_reserved());
    let said = recorded.map(|condition| format!("The webhook last said: {}.", condition.message));
    let Some((world, picker)) = world.and_then(|world| Some((world, Picker::new(&world.index, pod, now)?)))
    else {
        return answer.conclude(Verdict::Waits, format!("It waits. {}", said.unwrap_or_default()));
    };
    let waiters = Waiters::of(&world.index, &Arc::new(pod.clone()));
    let placement = picker.pick(world.settings.policy, None);
    let is_whole = waiters.pods.len() >= waiters.needed;
    let refusal = match placement {
        _ if waiters.needed > 1 && is_whole => {
            let mut what_if = WhatIf::new(&world.index, world.settings.policy, now);
            let left = what_if.serve(waiters.pods.clone()).pop();
            left.and_then(|left| Some((what_if.refusal(&left)?, left.shortfall)))
        }
        None => Some((picker.refusal(), None)),
        Some(_) => None,
    };
    if let Some((refusal, shortfall)) = refusal {
        let on_its_way = recorded
            .filter(|it| it.reason == ConditionReason::NodeRequested)
            .and_then(|it| it.message.rsplit_once("; "));
        let summary = match on_its_way {
            Some((_, news)) => format!("It waits for a new node: {news}."),
            None => format!("It waits: {}.", shortfall.as_deref().unwrap_or("no node takes it now")),
        };
        answer.conclude(Verdict::Waits, summary);
        answer.refused(&refusal, world.tenant.as_deref());
        answer.turn = Turn::of(world, &world.index, &waiters, Some(&refusal), now);
        answer.advice = advise(world, &world.index, &waiters.pods, &refusal, now);
        answer.advice.retain(|_| is_whole);
    } else if let Some(placement) = placement {
        answer.places.push(Place::of(&world.index, &placement.node, &placement.cards));
        answer.conclude(
            Verdict::Waits,
            format!("It waits. {} By itself it would fit here:", said.unwrap_or_default()),
        );
    }
    if !is_whole {
        answer.warnings.extend(recorded.filter(|_| answer.places.is_empty()).map(|it| it.message.clone()));
        answer.advice.push(Advice::new("Create the rest of its group, and make room for all of them."));
    } else if answer.refusals.is_empty() && answer.advice.is_empty() {
        answer.warnings.extend(scheduler);
        let text = "It should be placed within seconds. If it is not, check that the webhook runs:";
        answer.advice.push(Advice::run(text, "kubectl vramshare doctor"));
    }
}
