//! An answer, for a terminal.

use itertools::Itertools;
use vramshare_shared::{
    api::CardName,
    explain::{Advice, Answer, NodeRefusal, Place, Turn, Verdict},
    text::{count, some_of},
};

use crate::output::Page;

/// Longer lists are summed up, except with `-o wide`.
const FEW: usize = 4;

pub fn answer(answer: &Answer, page: &mut Page) {
    let few = if page.is_wide { usize::MAX } else { FEW };
    let asks = answer.request.as_deref().unwrap_or(if answer.verdict == Verdict::NotSharing {
        "no GPU share"
    } else {
        "a GPU share"
    });
    page.say(&format!("{} {}/{} asks for {asks}.", answer.kind, answer.namespace, answer.name));
    if answer.replaces > 0 {
        page.say(&format!("It replaces the {} that it has now.", count(answer.replaces, "pod")));
    }
    page.say(&answer.summary);

    let places = answer.places.iter().sorted().dedup_with_count().collect_vec();
    for (pods, Place { node, cards }) in places.iter().take(few) {
        let cards = cards.iter().map(|card| {
            format!(
                "{} on {node}/{} ({})",
                card.mib,
                CardName { index: card.index, slice: card.slice },
                card.model
            )
        });
        let pods = if answer.places.len() > 1 { format!("{}: ", count(*pods, "pod")) } else { String::new() };
        page.wrap("  ", "    ", &format!("{pods}{}", cards.format(", ")));
    }
    if places.len() > few {
        let more = places[few..].iter().map(|(pods, _)| pods).sum();
        page.wrap("  ", "  ", &format!("and {}; -o wide lists them", count(more, "more pod")));
    }
    answer.warnings.iter().for_each(|warning| page.wrap("warning: ", "  ", warning));

    if !answer.refusals.is_empty() {
        page.gap();
        page.say("Why each node refuses:");
    }
    for group in &answer.refusals {
        let shown = if group.len() > few { 1 } else { few };
        for NodeRefusal { node, reason } in group.iter().take(shown) {
            page.wrap("  ", "    ", &format!("{node}: {reason}"));
        }
        if group.len() > shown {
            let others = count(group.len() - shown, "other node");
            page.wrap("    ", "    ", &format!("and {others} likewise, none closer; -o wide lists them"));
        }
    }
    answer.turn.iter().for_each(|it| turn(it, page));
    let (fixes, hints): (Vec<_>, Vec<_>) = answer.advice.iter().partition(|advice| !advice.steps.is_empty());
    let whom = if answer.places.is_empty() { "it" } else { "the next pod" };
    advice(&format!("Any one of these would make {whom} fit:"), &fixes, page);
    advice(if fixes.is_empty() { "What to do:" } else { "Also:" }, &hints, page);
}

fn advice(heading: &str, all: &[&Advice], page: &mut Page) {
    if !all.is_empty() {
        page.gap();
        page.say(heading);
    }
    for advice in all {
        page.wrap("  - ", "    ", &advice.text);
        advice.command.iter().for_each(|command| page.command("      ", command));
    }
}

fn turn(turn: &Turn, page: &mut Page) {
    let Turn { position, waiting, priority, .. } = turn;
    let some = |names: &[String]| if page.is_wide { names.join(", ") } else { some_of(names) };
    let (cards, victims) = (some(&turn.claimed_cards), some(&turn.victims));
    let claim = match turn.claims_after {
        _ if !cards.is_empty() => Some(format!("It has claimed {cards}, and gets what comes free there.")),
        Some(wait) if turn.obstacle.is_some() => {
            Some(format!("Once it has waited {wait:#} it may claim cards, which then drain for it."))
        }
        _ => None,
    };
    let preemption = match &turn.obstacle {
        Some(obstacle) => format!("Nobody can be evicted for it: {obstacle}."),
        None if victims.is_empty() => {
            "Its GPU memory is free or coming free. The scheduler preempts for whatever else it lacks."
                .to_owned()
        }
        None if turn.is_preempting => format!("Being evicted for it: {victims}."),
        None => format!("Would be evicted for it: {victims}."),
    };
    let place =
        format!("It is number {position} of {}, with priority {priority}.", count(*waiting, "waiting pod"));
    page.gap();
    page.say("Its turn:");
    [place, preemption].into_iter().chain(claim).for_each(|line| page.wrap("  ", "    ", &line));
}
