//! What the ledger should say, given what the agent knows. Every write of the agent's starts from here, so an
//! edited, stale or missing ledger is put right by the next one.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use vramshare_shared::{
    ledger::{Agent, AgentState, Card, GpuNodeSpec, Reservation, Shares},
    names::annotation,
    text::quote,
};

use super::{endings::Ending, record::Record};
use crate::{
    node::{PluginState, State},
    nvml::LOST,
    options::Options,
    pods::{LocalPod, Wants},
};

const EXCLUDED: &str = "excluded by the node's annotation";

pub struct Knowledge<'a> {
    pub options: &'a Options,
    pub state: &'a State,
    pub record: &'a Record,
    /// By UID, for the pods that have ended.
    pub endings: &'a HashMap<String, Ending>,
    pub now: Timestamp,
}

impl Knowledge<'_> {
    pub fn mend(&self, spec: &mut GpuNodeSpec) {
        for started in &self.record.started {
            match spec.reservations.iter_mut().find(|held| held.id == started.id) {
                Some(held) => *held = Reservation { violation: held.violation.take(), ..started.clone() },
                None => spec.reservations.push(started.clone()),
            }
        }
        spec.reservations.retain_mut(|held| match held.uid().and_then(|uid| self.endings.get(uid)) {
            Some(Ending::Gone) => false,
            Some(Ending::Lingering) => {
                held.uncounted = true;
                true
            }
            Some(Ending::Stopping) | None => true,
        });
        spec.cards = self.cards(spec);
        if !matches!(self.state.plugin, PluginState::Starting | PluginState::WaitingForOldPlugin) {
            self.adopt(spec);
        }

        let grace = SignedDuration::from_secs(self.options.grace_seconds.into());
        for held in &mut spec.reservations {
            let found = held.uid().and_then(|uid| self.state.usage.violation(uid, grace, self.now));
            // A violation that goes on is not written again, or it would be a steady stream of writes.
            if held.violation.as_ref().map(|v| (v.kind, &v.card)) != found.map(|v| (v.kind, &v.card)) {
                held.violation = found.cloned();
            }
        }
        spec.agent = self.agent();
    }

    fn cards(&self, spec: &GpuNodeSpec) -> Vec<Card> {
        let sightings = || self.state.survey.iter().flat_map(|survey| &survey.cards);
        let sighting = |uuid: &str| sightings().find(|sighting| sighting.card.uuid == uuid);
        let mut cards: Vec<_> = self.state.shared_cards().cloned().collect();
        for card in &mut cards {
            card.capacity_mib = card.capacity_mib - self.options.headroom;
            card.outside_mib = self.state.usage.outside(&card.uuid);
        }
        // A card stays on the books for as long as a pod holds it.
        for card in spec.cards.iter().filter(|card| !spec.booked(card).is_zero()) {
            if cards.iter().all(|shared| shared.uuid != card.uuid) {
                let fault = if sighting(&card.uuid).is_some() { EXCLUDED } else { LOST };
                cards.push(Card { fault: Some(fault.into()), ..card.clone() });
            }
        }
        cards.sort_by_key(|card| card.index);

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
                        spec.reservations.push(arrival.claim(spec, cards, self.now));
                    }
                }
            }
        }
    }

    /// By the best evidence: the driver's process list, then the annotations, then wherever there is most room.
    fn likely_cards(&self, spec: &GpuNodeSpec, pod: &LocalPod, wants: &Wants) -> Shares {
        let (used, rooms) = (self.state.usage.cards_of(&pod.uid), spec.rooms());
        let mut positions: Vec<_> = (0..spec.cards.len()).collect();
        positions.sort_by_key(|&at| {
            let card = &spec.cards[at];
            let is_noted = (wants.noted_uuids.contains(&card.uuid), wants.noted_minor == Some(card.minor));
            std::cmp::Reverse((used.contains(&card.uuid.as_str()), is_noted, rooms[at].free))
        });
        positions.truncate(wants.request.cards.into());
        spec.shares(&positions, wants.request.amount)
    }

    fn agent(&self) -> Agent {
        let state = self.state;
        let all_cards = state.survey.iter().flat_map(|survey| &survey.cards).map(|sighting| &sighting.card);
        let driver_error = state.survey.as_ref().and_then(|survey| survey.driver_error.clone());
        let (status, message) = match &state.plugin {
            _ if state.is_stopping => (AgentState::Stopped, None),
            _ if driver_error.is_some() => (AgentState::NoDriver, driver_error),
            _ if all_cards.clone().next().is_none() => {
                (AgentState::NoCards, Some("the driver finds no card; check nvidia-smi on the node".into()))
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
            PluginState::Starting => (AgentState::Starting, None),
            PluginState::Unregistered(cause) => (AgentState::Starting, cause.clone()),
            PluginState::Registered { cards, .. } if *cards != state.card_sizes() => {
                (AgentState::Starting, None)
            }
            PluginState::Registered { .. } => {
                let stray = state.choice.as_ref().and_then(|choice| choice.stray(all_cards));
                let stray = stray.map(|item| {
                    format!(
                        "the node's card annotations name {}, which is no index or UUID here",
                        quote(item)
                    )
                });
                (AgentState::Serving, state.clash.clone().or(stray))
            }
        };
        let registered_at =
            if let PluginState::Registered { at, .. } = state.plugin { Some(MicroTime(at)) } else { None };
        Agent { state: status, message, registered_at, aliyun_unit: self.options.aliyun_unit }
    }
}
