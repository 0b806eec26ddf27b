//! What the ledger should say, given what the agent knows. Every write of the agent's starts from here, so an
//! edited, stale or missing ledger is put right by the next one.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use vramshare_shared::{
    Mib, Unit,
    api::{Agent, AgentState, Card, Fault, FaultReason, GpuNodeSpec, Shares, feature},
    ledger::Ending,
    names::annotation,
    text::quote,
};

use super::{
    cap, compute, loans,
    overuse::{self, names_card},
    proof,
};
use crate::state::{LocalPod, PluginState, Record, State, Wants, lost};

pub struct Knowledge<'a> {
    pub headroom: Mib,
    pub grace: SignedDuration,
    pub aliyun_unit: Unit,
    pub state: &'a State,
    pub record: &'a Record,
    /// By UID, for the pods that have ended.
    pub endings: &'a HashMap<String, Ending>,
    pub now: Timestamp,
}

impl Knowledge<'_> {
    pub fn repair(&self, spec: &mut GpuNodeSpec) {
        spec.restore(&self.record.started);
        // Only damage leaves one with no cards. If its pod runs, it is adopted below.
        spec.reservations.retain(|held| !held.cards.is_empty());
        spec.release(|uid| self.endings.get(uid).copied());
        spec.cards = self.cards(spec);
        if self.state.has_taken_over() {
            self.adopt(spec);
        }

        for held in &mut spec.reservations {
            // The first release knew none of these, and its webhook erases them.
            if let Some(pod) = held.uid().and_then(|uid| self.state.pods.get(uid)) {
                held.priority = pod.priority;
                let readable = pod.wants.iter().filter(|wants| !wants.has_unreadable_ticket);
                readable.for_each(|wants| held.follow(&wants.request));
            }
            held.uncapped = cap::uncapped(self.state, held, self.now);
        }
        loans::note(spec, self.state, self.now);
        overuse::note(spec, self.state, self.grace, self.now);
        spec.agent = Agent { unknown: std::mem::take(&mut spec.agent.unknown), ..self.agent(spec) };
    }

    fn cards(&self, spec: &GpuNodeSpec) -> Vec<Card> {
        let sightings = || self.state.survey.iter().flat_map(|survey| &survey.cards);
        let sighting = |uuid: &str| sightings().find(|sighting| sighting.card.uuid == uuid);
        let mut cards: Vec<_> = self.state.shared_cards().cloned().collect();
        for card in &mut cards {
            if card.slice.is_none() {
                card.capacity_mib = card.capacity_mib - cap::kept_back(self.state, card) - self.headroom;
                card.headroom_mib = self.headroom;
            }
            card.fault = card.fault.take().or_else(|| left_to_rival(self.state, card));
            card.outside_mib = self.state.usage.outside(&card.uuid);
            if let Some(stored) = spec.card(&card.uuid) {
                (card.short_mib, card.unknown) = (stored.short_mib, stored.unknown.clone());
                card.lendable_mib = stored.lendable_mib;
            }
        }
        // A card stays in the ledger for as long as a pod holds it.
        for card in spec.cards.iter().filter(|card| !spec.booked(card).is_zero()) {
            if cards.iter().all(|shared| shared.uuid != card.uuid) {
                let excluded = Fault::new(FaultReason::Excluded, "excluded by the node's annotation");
                let fault = if sighting(&card.uuid).is_some() { excluded } else { lost() };
                cards.push(Card { fault: Some(fault), ..card.clone() });
            }
        }
        cards.sort_by_key(Card::name);

        let uuids: Vec<_> = cards.iter().map(|card| card.uuid.clone()).collect();
        for card in &mut cards {
            let links =
                sighting(&card.uuid).map(|sighting| &sighting.links).filter(|links| !links.is_empty());
            card.links = links
                .iter()
                .flat_map(|links| uuids.iter().map(|to| links.get(to).copied().unwrap_or(0)))
                .collect();
        }
        cards
    }

    /// Books the pods that run here without a reservation: those that Aliyun's plugin started, and ours if both
    /// the ledger and the record were lost. They are booked whether or not there is room, since they are there.
    fn adopt(&self, spec: &mut GpuNodeSpec) {
        for pod in self.state.pods.iter().filter(|pod| pod.is_admitted && !pod.is_finished) {
            let Some(wants) = &pod.wants else { continue };
            let is_guessed = !self.record.answers.contains_key(&pod.uid);
            match spec.reservations.iter().position(|held| held.uid() == Some(&pod.uid)) {
                // Aliyun's annotation can be wrong, which shows only when the pod first uses its card.
                Some(at) if wants.id.is_none() && is_guessed => {
                    let used = self.state.usage.cards_of(&pod.uid);
                    if !used.is_empty()
                        && !used.iter().any(|uuid| spec.reservations[at].cards.contains_key(*uuid))
                    {
                        spec.reservations[at].cards = self.likely_cards(spec, pod, wants);
                    }
                }
                Some(_) => {}
                None => {
                    let cards = self.likely_cards(spec, pod, wants);
                    if let Some(arrival) = pod.arrival().filter(|_| !cards.is_empty()) {
                        spec.reservations
                            .retain(|held| held.is_started() || Some(&held.id) != wants.id.as_ref());
                        spec.reservations.push(arrival.reservation(spec, cards, self.now));
                    }
                }
            }
        }
    }

    /// By the best evidence: the driver's process list, what the containers were given, the annotations, and last
    /// wherever there is most room.
    fn likely_cards(&self, spec: &GpuNodeSpec, pod: &LocalPod, wants: &Wants) -> Shares {
        let (used, rooms) = (self.state.usage.cards_of(&pod.uid), spec.rooms());
        let mut positions: Vec<_> = (0..spec.cards.len()).collect();
        positions.sort_by_key(|&at| {
            let card = &spec.cards[at];
            let is_noted = (wants.noted_uuids.contains(&card.uuid), wants.noted_minor == Some(card.minor));
            let mut given = self.state.given.get(&pod.uid).into_iter().flatten();
            let is_given = given.any(|name| *name == card.uuid || name.parse() == Ok(card.index));
            std::cmp::Reverse((
                used.contains(&card.uuid.as_str()),
                is_given,
                is_noted,
                wants.request.selector.accepts_kind(card),
                rooms[at].free,
            ))
        });
        positions.truncate(wants.request.cards.into());
        let cards = positions.iter().map(|&at| &spec.cards[at]);
        spec.shares(&positions, self.aliyun_unit.meaning(wants.request.amount, cards))
    }

    fn agent(&self, spec: &GpuNodeSpec) -> Agent {
        let state = self.state;
        let all_cards = state.survey.iter().flat_map(|survey| &survey.cards).map(|sighting| &sighting.card);
        let driver_error = state.survey.as_ref().and_then(|survey| survey.driver_error.clone());
        let unreadable = state.survey.as_ref().and_then(|survey| survey.unreadable.first().cloned());
        let (status, message) = match &state.plugin {
            _ if state.is_stopping => (AgentState::Stopped, None),
            _ if driver_error.is_some() => (AgentState::NoDriver, driver_error),
            _ if all_cards.clone().next().is_none() => {
                let none = "the driver finds no card; check nvidia-smi on the node";
                (AgentState::NoCards, Some(unreadable.unwrap_or(none.into())))
            }
            _ if state.shared_cards().next().is_none() => {
                let (include, exclude) = (annotation::INCLUDE_CARDS, annotation::EXCLUDE_CARDS);
                (
                    AgentState::NoCards,
                    Some(format!("the node's annotations {include} and {exclude} leave no card")),
                )
            }
            PluginState::WaitingForOldPlugin => (
                AgentState::WaitingForOldPlugin,
                Some(
                    "Aliyun's device plugin still runs; remove it from this node and the agent takes over"
                        .into(),
                ),
            ),
            _ if state.device_problem.is_some() => (AgentState::NoDriver, state.device_problem.clone()),
            PluginState::Starting => (AgentState::Starting, None),
            PluginState::Unregistered(cause) => (AgentState::Starting, cause.clone()),
            PluginState::Registered { cards, .. } if *cards != state.card_sizes() => {
                (AgentState::Starting, None)
            }
            // No pod is to start uncapped because it came first, or to be booked on a capacity that the proof then lowers.
            PluginState::Registered { .. } if proof::is_awaited(state, spec) => (AgentState::Starting, None),
            PluginState::Registered { .. } => {
                let stray = state.choice.as_ref().and_then(|choice| choice.stray(all_cards));
                let stray = stray.map(|item| {
                    format!(
                        "the node's card annotations name {}, which is no index or UUID here",
                        quote(item)
                    )
                });
                let problems = [
                    &state.clash,
                    &no_capacity(spec),
                    &overbooked(spec),
                    &state.record_problem,
                    &state.process_problem,
                    &compute::problem(state),
                    &stray,
                    &unreadable,
                ];
                (AgentState::Serving, problems.into_iter().flatten().next().cloned())
            }
        };
        let registered_at =
            if let PluginState::Registered { at, .. } = state.plugin { Some(MicroTime(at)) } else { None };
        let offered = cap::feature(state).into_iter().chain(compute::feature(state));
        let features = feature::ALL.into_iter().chain(offered).map(String::from).collect();
        Agent {
            state: status,
            message,
            registered_at,
            aliyun_unit: self.aliyun_unit,
            features,
            memory_cap_problem: cap::problem(state),
            nvidia_plugin: state.nvidia_plugin,
            ..Default::default()
        }
    }
}

/// Both would hand it out, and neither would know of the other's pods.
fn left_to_rival(state: &State, card: &Card) -> Option<Fault> {
    let rival = if [&card.uuid, card.physical_uuid()].iter().any(|uuid| state.offered_by_dra.contains(*uuid))
    {
        "NVIDIA's DRA driver"
    } else if card.slice.is_some() && state.slices_of_others.iter().any(|id| names_card(id, card)) {
        "another device plugin"
    } else {
        return None;
    };
    Some(Fault::new(FaultReason::Excluded, format!("it is left to {rival}, which offers it too")))
}

fn no_capacity(spec: &GpuNodeSpec) -> Option<String> {
    let card = spec.cards.iter().find(|card| card.capacity_mib.is_zero() && !card.headroom_mib.is_zero())?;
    Some(format!(
        "the headroom of {} leaves nothing of card {}'s {}; lower the chart's headroom",
        card.headroom_mib, card.index, card.total_mib
    ))
}

/// Only pods that were running already can come to this: adopted ones, or any after the capacity was lowered.
fn overbooked(spec: &GpuNodeSpec) -> Option<String> {
    let card = spec.cards.iter().find(|card| spec.is_overbooked(card))?;
    Some(format!(
        "the pods of card {} have booked more than its {}; restart some of them, and they will go where there is room",
        card.name(),
        card.capacity_mib
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vramshare_shared::api::{Amount, Decoded, GpuNode, Request};

    use super::*;
    use crate::decide::testing::{NOW, gib, pod, reserved, started, state};

    fn repaired(mut spec: GpuNodeSpec, state: &State, record: &Record, headroom: Mib) -> GpuNodeSpec {
        let endings = &[("gone".into(), Ending::Gone), ("lingering".into(), Ending::Lingering)].into();
        let (grace, aliyun_unit) = (SignedDuration::ZERO, Unit::GiB);
        Knowledge { headroom, grace, aliyun_unit, state, record, endings, now: NOW }.repair(&mut spec);
        spec
    }

    #[test]
    fn an_empty_ledger_gets_the_cards_and_what_the_record_still_holds() {
        let started = ["runs", "gone", "lingering"].map(|name| started(name, 0, 4)).into();
        let spec = repaired(
            GpuNodeSpec::default(),
            &state([]),
            &Record { started, ..Default::default() },
            Mib::ZERO,
        );
        assert_eq!((spec.agent.state, spec.cards.len()), (AgentState::Serving, 2));
        assert!(
            spec.reservations
                .iter()
                .map(|held| (&*held.id, held.uncounted))
                .eq([("runs", false), ("lingering", true)])
        );
        assert!(spec.agent.features.contains(feature::EXCLUSIVE));
    }

    #[test]
    fn a_running_pod_that_nothing_records_is_booked_where_its_annotation_says() {
        let mut running = LocalPod { is_admitted: true, ..pod("runs", gib(4)) };
        running.wants.as_mut().unwrap().noted_uuids = vec!["GPU-1".into()];
        let spec = repaired(GpuNodeSpec::default(), &state([running]), &Record::default(), Mib::ZERO);
        assert_eq!(spec.booked(&spec.cards[1]), Mib::gib(4));
    }

    #[test]
    fn what_a_container_was_given_counts_before_its_annotation_and_an_overbooked_card_is_reported() {
        let mut state = state(["byindex", "byuuid"].map(|name| {
            let mut running = LocalPod { is_admitted: true, ..pod(name, gib(10)) };
            running.wants.as_mut().unwrap().noted_minor = Some(0);
            running
        }));
        state.given = [("byindex".into(), vec!["1".into()]), ("byuuid".into(), vec!["GPU-1".into()])].into();
        let spec = repaired(GpuNodeSpec::default(), &state, &Record::default(), Mib::ZERO);
        assert_eq!(spec.booked(&spec.cards[1]), Mib::gib(20));
        assert!(
            spec.agent.message.unwrap().starts_with("the pods of card 1 have booked more than its 16 GiB; ")
        );
    }

    #[test]
    fn a_running_pod_that_asks_for_all_of_a_cards_units_fills_it_and_no_more() {
        let state = state([LocalPod { is_admitted: true, ..pod("all", gib(16)) }]);
        let spec = repaired(GpuNodeSpec::default(), &state, &Record::default(), Mib::new(445));
        assert_eq!((spec.reservations[0].total(), spec.agent.message), (Mib::new(15939), None));
    }

    #[test]
    fn a_card_that_the_first_release_gave_whole_stays_closed_when_the_headroom_is_lowered() {
        let state = state([LocalPod { is_admitted: true, ..pod("whole", Request::of(Amount::Whole)) }]);
        let record = Record { started: vec![started("whole", 0, 14)], ..Default::default() };
        let before = repaired(GpuNodeSpec::default(), &state, &record, Mib::gib(2));
        let after = repaired(before, &state, &record, Mib::ZERO);
        assert_eq!((after.cards[0].capacity_mib, after.rooms()[0].free), (Mib::gib(16), Mib::ZERO));
    }

    #[test]
    fn what_cannot_be_read_is_put_right_and_a_newer_releases_fields_stay() {
        let (state, record) =
            (state([]), Record { started: vec![started("runs", 0, 4)], ..Default::default() });
        let sound = GpuNodeSpec { reservations: vec![reserved("waits", 1, 2)], ..Default::default() };
        let mut sound = json!(GpuNode::new("a", repaired(sound, &state, &record, Mib::ZERO)));
        for place in ["", "/agent", "/cards/1", "/reservations/0", "/reservations/1"] {
            sound["spec"].pointer_mut(place).unwrap()["future"] = json!({"a": [1]});
        }
        let mut damaged = sound.clone();
        damaged["spec"]["cards"][0]["index"] = 4_294_967_296_u64.into();
        damaged["spec"]["reservations"][1]["cards"]["GPU-0"] = (-1).into();
        damaged["spec"]["agent"]["state"] = "Hibernating".into();
        let read: Decoded<GpuNode> = serde_json::from_str(&damaged.to_string()).unwrap();
        assert!(read.problem.is_some());
        assert_eq!(json!(repaired(read.object.spec, &state, &record, Mib::ZERO)), sound["spec"]);
    }

    #[test]
    fn a_record_that_cannot_be_saved_is_the_agents_message() {
        let state = State { record_problem: Some("full; free space".into()), ..state([]) };
        let agent = repaired(GpuNodeSpec::default(), &state, &Record::default(), Mib::ZERO).agent;
        assert_eq!((agent.state, agent.message.as_deref()), (AgentState::Serving, Some("full; free space")));
    }
}
