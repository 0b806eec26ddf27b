//! What `status` and `top` show. These types are also their JSON and YAML.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::{Serialize, Serializer};
use vramshare_shared::api::Emptied;
use vramshare_shared::{
    Fraction, Mib,
    api::{AgentState, Card, CardClaim, Compute, GpuNode, GpuNodeSpec, Reservation, Uncapped, ViolationKind},
    cluster::NodeFacts,
    placement::Reason,
    usage::NodeUsage,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    pub name: String,
    pub address: Option<String>,
    /// Why it takes no pods, or its agent's warning.
    pub problem: Option<String>,
    /// Why pods that should be capped are not.
    pub memory_cap_problem: Option<String>,
    pub cards: Vec<CardView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CardView {
    pub index: u32,
    /// Its index within that card, if it is a MIG slice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slice: Option<u32>,
    pub uuid: String,
    pub model: String,
    pub capacity_mib: Mib,
    pub booked_mib: Mib,
    pub free_mib: Mib,
    /// The part of the free memory that pods have borrowed.
    pub lent_mib: Mib,
    pub outside_mib: Mib,
    /// How much of what its running pods have booked is held by others.
    pub short_mib: Mib,
    pub used_mib: Option<Mib>,
    /// The percentage of its time that is guaranteed to pods, and that is used.
    pub booked_compute_percent: f64,
    pub utilization_percent: Option<u32>,
    pub fault: Option<String>,
    /// Its fault, unless that is an operator's choice.
    #[serde(skip)]
    pub failure: Option<String>,
    pub overbooked: bool,
    pub cordoned: bool,
    pub cordon_reason: Option<String>,
    pub pods: Vec<Holder>,
    /// The pods that use it, and have no share.
    pub strays: Vec<StrayView>,
    pub claims: Vec<Claimant>,
    /// Consolidation or Rebalance, while its pods are being moved away.
    pub emptied_by: Option<Emptied>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StrayView {
    pub namespace: String,
    pub name: String,
    pub used_mib: Mib,
}

/// A waiting pod that gets what comes free on a card.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Claimant {
    pub namespace: String,
    pub name: String,
    pub claimed_mib: Mib,
    pub since: jiff::Timestamp,
    pub preempts: bool,
    /// Whether the room is for that pod's replacement.
    pub is_moving: bool,
}

impl Claimant {
    fn of(claim: &CardClaim, card: &Card) -> Option<Self> {
        Some(Self {
            claimed_mib: *claim.cards.get(&card.uuid).filter(|_| claim.empties().is_none())?,
            namespace: claim.namespace.clone(),
            name: claim.name.clone(),
            since: claim.at.0,
            preempts: claim.preempts(),
            is_moving: claim.owner().is_some(),
        })
    }
}

/// A pod on one card: it has booked it, or uses it, or both.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    /// The ledger learns it when the pod starts.
    pub name: Option<String>,
    pub reservation: String,
    pub booked_mib: Mib,
    pub used_mib: Option<Mib>,
    /// The most that it has used of any one of its cards.
    pub peak_mib: Option<Mib>,
    /// `None` unless it may borrow.
    pub limit_mib: Option<Mib>,
    pub loan_mib: Mib,
    /// What its suspended processes take of the host's memory.
    #[serde(skip_serializing_if = "Mib::is_zero")]
    pub suspended_mib: Mib,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_wake_ms: Option<u32>,
    /// How many allocations the memory cap has refused it, on all its cards. `None` unless it is known to be capped.
    pub refused_allocations: Option<u64>,
    /// Why it is not capped, if it should be.
    pub uncapped: Option<Uncapped>,
    #[serde(flatten, serialize_with = "in_percent")]
    pub compute: Compute,
    /// `None` where the driver does not say.
    pub utilization_percent: Option<u32>,
    pub idle_seconds: Option<u64>,
    /// For how long it has held the card. Only `top` fills it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub age_seconds: Option<u64>,
    pub state: State,
}

fn in_percent<S: Serializer>(compute: &Compute, serializer: S) -> Result<S::Ok, S::Error> {
    let parts = [("computeGuaranteePercent", compute.guarantee), ("computeLimitPercent", compute.limit)];
    serializer.collect_map(parts.map(|(name, part)| (name, part.map(Fraction::percent))))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub enum State {
    #[default]
    Reserved,
    Started,
    Borrowing,
    Suspended,
    Waking,
    OverShare,
    WrongCard,
}

impl NodeView {
    pub fn of(ledger: &GpuNode, node: Option<&Node>, usage: Option<&NodeUsage>) -> Self {
        let spec = &ledger.spec;
        let mut addresses = node.iter().flat_map(|node| &node.status).flat_map(|s| &s.addresses).flatten();
        let cards = spec.cards.iter().zip(spec.rooms()).map(|(card, room)| {
            let reading = usage.and_then(|usage| usage.cards.get(&card.uuid));
            let strays =
                spec.strays.iter().filter(|stray| stray.violation.card == card.uuid).map(|stray| StrayView {
                    namespace: stray.namespace.clone(),
                    name: stray.pod.name.clone(),
                    used_mib: stray.violation.used_mib,
                });
            CardView {
                strays: strays.collect(),
                index: card.index,
                slice: card.name().slice,
                uuid: card.uuid.clone(),
                model: card.model.clone(),
                capacity_mib: card.capacity_mib,
                booked_mib: spec.booked(card),
                free_mib: room.free,
                lent_mib: spec.borrowed(card),
                // The ledger's figure also has what pods use beyond their shares, which is shown with them.
                outside_mib: reading.map_or(spec.unowned(card), |reading| {
                    let strays = spec.strays.iter().filter(|stray| stray.violation.card == card.uuid);
                    let strays: Mib = strays.map(|stray| stray.violation.used_mib).sum();
                    card.outside_mib.min(reading.outside_mib - strays)
                }),
                short_mib: card.short_mib,
                used_mib: reading.map(|reading| reading.used_mib),
                booked_compute_percent: spec.booked_compute(card).percent(),
                utilization_percent: reading.and_then(|reading| reading.utilization),
                fault: card.fault.as_ref().map(ToString::to_string),
                failure: card.failure().map(ToString::to_string),
                overbooked: spec.is_overbooked(card),
                cordoned: spec.cordon_of(card).is_some(),
                cordon_reason: spec.cordon_of(card).and_then(|uuid| spec.cordon_reasons.get(uuid)).cloned(),
                emptied_by: spec
                    .claims
                    .iter()
                    .filter(|it| it.cards.contains_key(&card.uuid))
                    .find_map(|it| it.empties()),
                claims: spec.claims.iter().filter_map(|claim| Claimant::of(claim, card)).collect(),
                pods: spec.reservations.iter().filter_map(|held| Holder::of(held, card, usage)).collect(),
            }
        });
        Self {
            name: ledger.name_any(),
            address: addresses.find(|address| address.type_ == "InternalIP").map(|it| it.address.clone()),
            problem: problem(spec, node.map(NodeFacts::of)),
            memory_cap_problem: spec.agent.memory_cap_problem.clone(),
            cards: cards.collect(),
        }
    }

    pub fn needs_attention(&self) -> bool {
        let is_sound = |card: &CardView| {
            card.fault.is_none()
                && !card.cordoned
                && !card.overbooked
                && card.claims.is_empty()
                && card.strays.is_empty()
                && card.short_mib.is_zero()
                && !card.pods.iter().any(Holder::is_outside_its_share)
        };
        self.problem.is_some() || self.memory_cap_problem.is_some() || !self.cards.iter().all(is_sound)
    }
}

/// A dead agent cannot say so in its ledger, so the Node has the first word.
fn problem(spec: &GpuNodeSpec, facts: Option<NodeFacts>) -> Option<String> {
    let reason = match (facts, spec.agent.state) {
        (Some(facts), _) if !facts.ready => Reason::NotReady,
        (Some(facts), _) if facts.cordoned => Reason::Cordoned,
        (Some(facts), _) if facts.is_paused() => Reason::Paused,
        _ if spec.agent.message.is_some() => return spec.agent.message.clone(),
        (Some(facts), AgentState::Serving)
            if !facts.has_plugin && spec.cards.iter().any(|card| spec.in_service(card)) =>
        {
            Reason::NoAgent
        }
        (_, AgentState::Serving) => return None,
        (_, state) => Reason::Agent(state),
    };
    Some(format!("takes no pods: {reason}"))
}

impl Holder {
    fn of(held: &Reservation, card: &Card, usage: Option<&NodeUsage>) -> Option<Self> {
        let reading = usage.and_then(|usage| usage.cards.get(&card.uuid));
        let users = reading.and_then(|reading| reading.pods.as_ref()).filter(|_| held.is_started());
        let own = users.and_then(|users| users.iter().find(|user| held.uid() == Some(&user.uid)));
        let used_mib = users.and_then(|_| own.map_or(Some(Mib::ZERO), |own| own.used_mib));
        let reported =
            held.violation.as_ref().filter(|found| found.card == card.uuid).map(|found| found.kind);
        let lent = own.map_or(Mib::ZERO, |own| own.loan_mib);
        let state = match held.cards.get(&card.uuid) {
            None if own.is_some() || reported == Some(ViolationKind::WrongCard) => State::WrongCard,
            None => return None,
            Some(_) if !held.is_started() => State::Reserved,
            Some(share) if used_mib.map_or(reported.is_some(), |used| used > *share + lent) => {
                State::OverShare
            }
            Some(_) if held.suspension.waits_to_wake => State::Waking,
            Some(_) if held.suspension.is_asleep() => State::Suspended,
            Some(share) if used_mib > Some(*share) => State::Borrowing,
            Some(_) => State::Started,
        };
        let activity = reading.and_then(|reading| reading.activity.get(held.uid()?));
        Some(Self {
            namespace: held.namespace.clone(),
            name: held.pod.as_ref().map(|pod| pod.name.clone()),
            reservation: held.id.clone(),
            booked_mib: held.on(&card.uuid),
            used_mib,
            peak_mib: usage.and_then(|usage| usage.peaks.get(held.uid()?).copied()),
            limit_mib: (!held.reach(card).is_zero()).then(|| held.limit_on(card)),
            loan_mib: held.loan(&card.uuid),
            suspended_mib: held.suspension.suspended_mib,
            last_wake_ms: (held.suspension.wakes > 0).then_some(held.suspension.last_wake_ms),
            refused_allocations: usage.and_then(|usage| usage.capped.get(held.uid()?).copied()),
            uncapped: held.uncapped,
            compute: held.compute,
            utilization_percent: activity.map(|activity| activity.utilization),
            idle_seconds: activity.map(|activity| activity.idle_seconds),
            age_seconds: None,
            state,
        })
    }

    pub fn is_outside_its_share(&self) -> bool {
        matches!(self.state, State::OverShare | State::WrongCard)
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("(starting)")
    }
}
