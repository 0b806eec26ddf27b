//! One create's way through admission. The reservation is stored before the create is answered.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    charge_of,
    decide::{Decision, decide},
    preempting::name_victims,
    proposal::Proposal,
    rewrite::{self, Decided},
};
use crate::{
    Mib, Settings,
    api::{Request, Reservation, annotations, ticket::Ticket},
    cluster::{Cluster, Edit, NodeState, Outcome, PodFacts},
    placement::Picker,
    pools,
    queue::would_evict,
    request::Denial,
    text::shorten,
};

/// What the caller is to do before it calls [`Admission::step`] again.
#[derive(Debug)]
pub enum Step {
    /// Read this node's ledger live, into the index.
    ReadLedger { node: String },
    /// Write it, and tell [`Admission::written`]. A reservation is held in the index until the caller lets it go.
    Write { node: String, edit: Edit },
    /// Nothing is left but [`Admission::answer`].
    Answer,
}

enum Stage {
    New,
    /// It came with a ticket, and the index is as fresh as it will get.
    Returning,
    Placing,
    Writing(Place),
    /// With its place, unless the pod is to wait.
    Placed(Option<Place>),
    Done(Option<Decided>),
}

type Place = (String, Box<Reservation>);

pub struct Admission {
    proposal: Proposal,
    /// `None` unless there is a request to place.
    pod: Option<Arc<PodFacts>>,
    over_quota: Option<Arc<PodFacts>>,
    is_dry_run: bool,
    stage: Stage,
}

pub struct Admitted {
    /// The pod as it is to be stored.
    pub object: Value,
    pub warnings: Vec<String>,
    /// `None` for a pod that asks for no share.
    pub booking: Option<Booking>,
}

pub struct Booking {
    pub id: String,
    pub request: Request,
    /// `None` if the pod is to wait.
    pub node: Option<String>,
}

impl Admission {
    /// `id` is for the pod's reservation.
    pub fn new(proposal: Proposal, id: &str, is_dry_run: bool) -> Self {
        Self {
            pod: proposal.facts(id).map(Arc::new),
            over_quota: None,
            proposal,
            is_dry_run,
            stage: Stage::New,
        }
    }

    /// See [`Picker::pick`] for `scatter`.
    pub fn step(
        &mut self,
        cluster: &mut Cluster,
        settings: &Settings,
        now: Timestamp,
        scatter: Option<u64>,
    ) -> Step {
        loop {
            let (stage, step) = match std::mem::replace(&mut self.stage, Stage::New) {
                Stage::New => self.begin(cluster, settings),
                Stage::Returning => self.keep_or_release(cluster, now),
                Stage::Placing => self.place(cluster, settings, now, scatter),
                Stage::Writing(_) => (self.unwritten(), None),
                Stage::Placed(place) => (Stage::Done(self.conclude(cluster, settings, place)), None),
                done @ Stage::Done(_) => (done, Some(Step::Answer)),
            };
            self.stage = stage;
            if let Some(step) = step {
                return step;
            }
        }
    }

    /// A refused reservation is tried again elsewhere, for as long as the caller reports it so.
    pub fn written(&mut self, outcome: Outcome) {
        self.stage = match (std::mem::replace(&mut self.stage, Stage::New), outcome) {
            (Stage::Writing(place), Outcome::Written) => Stage::Placed(Some(place)),
            (Stage::Writing(_), Outcome::Refused) => Stage::Placing,
            (Stage::Writing(_), Outcome::Unknown) => self.unwritten(),
            (other, _) => other,
        };
    }

    /// The pod, if a quota of GPU memory has no room for it.
    pub fn over_quota(&self) -> Option<&Arc<PodFacts>> {
        self.over_quota.as_ref()
    }

    /// Call it after [`Step::Answer`]. It needs no index, so a large pod holds up nobody else.
    pub fn answer(self, settings: &Settings) -> Result<Admitted, Denial> {
        let Proposal { mut object, pod, asked, .. } = self.proposal;
        let (Some(mut asked), Stage::Done(Some(decided))) = (asked?, self.stage) else {
            rewrite::replace_legacy_scheduler(&mut object, settings);
            return Ok(Admitted { object, warnings: Vec::new(), booking: None });
        };
        let booking =
            Booking { id: decided.id.clone(), request: asked.request.clone(), node: decided.node.clone() };
        let mut warnings = std::mem::take(&mut asked.warnings);
        warnings.extend(rewrite::apply(&mut object, &pod, asked, decided, settings));
        Ok(Admitted { object, warnings, booking: Some(booking) })
    }

    /// The ticket that the pod came with, and the node that it names.
    fn earlier(&self) -> Option<(&Ticket, &String)> {
        let ticket = self.proposal.earlier.as_ref().filter(|_| !self.is_dry_run)?;
        Some((ticket, ticket.terms.pin.as_ref()?))
    }

    fn begin(&mut self, cluster: &Cluster, settings: &Settings) -> (Stage, Option<Step>) {
        self.proposal.vet(cluster, settings);
        let denied = self.pod.take_if(|_| self.proposal.asked.is_err());
        if let (Some(pod), Ok(Some(asked))) = (&self.pod, &self.proposal.asked)
            // Vetting seldom changes the request, and the facts are best built before the index is locked.
            && (pod.sharing.as_ref().is_some_and(|sharing| *sharing.request != asked.request) || pod.wish().limit != asked.limit)
        {
            self.pod = pod.id().and_then(|id| self.proposal.facts(id)).map(Arc::new);
        }
        let is_over_quota = |pod: &Arc<PodFacts>| {
            cluster.quotas().of(&pod.namespace).next().is_some()
                && cluster.quota_refusal(&pod.namespace, charge_of(cluster, pod, None, settings)).is_some()
        };
        self.over_quota = self.pod.clone().or(denied).filter(is_over_quota);
        let Some((ticket, node)) = self.earlier() else { return (Stage::Placing, None) };
        // The first answer may have come from the other replica.
        let may_be_behind = cluster.holders(&ticket.id).is_empty() && cluster.node(node).is_some();
        (Stage::Returning, may_be_behind.then(|| Step::ReadLedger { node: node.clone() }))
    }

    /// A ticket whose reservation is there and whose pod is not means that the API server is asking again about
    /// one create, after another webhook changed the pod. The reservation is kept if it still suits the pod, and
    /// released otherwise. Any other ticket belongs to some other pod, and is no concern of this one.
    fn keep_or_release(&self, cluster: &Cluster, now: Timestamp) -> (Stage, Option<Step>) {
        let found = self.earlier().and_then(|(ticket, node)| {
            let (node, namespace) = (cluster.node(node)?, self.proposal.pod.metadata.namespace.as_ref()?);
            let held =
                node.unseen.iter().find(|held| held.id == ticket.id && held.namespace == *namespace)?;
            Some((ticket, node, held))
        });
        let Some((ticket, node, held)) = found else { return (Stage::Placing, None) };
        let still_suits = self.proposal.facts(&ticket.id).is_some_and(|pod| {
            let needs = (pod.resources.cpu_milli, Mib::from_bytes_up(pod.resources.memory_bytes));
            pod.sharing.as_ref().is_some_and(|sharing| *sharing.request == ticket.request)
                && needs == (held.cpu_milli, held.memory_mib)
                && pod.node.as_ref().is_none_or(|named| *named == node.name)
                && pod.unbound().is_some_and(|unbound| !unbound.gated)
                && Picker::new(cluster, &pod, now).is_some_and(|picker| picker.admits(node).is_ok())
        });
        if still_suits && !held.is_withdrawn() {
            return (Stage::Placed(Some((node.name.clone(), Box::new(held.clone())))), None);
        }
        (
            Stage::Placing,
            Some(Step::Write { node: node.name.clone(), edit: Edit::Drop { id: held.id.clone() } }),
        )
    }

    fn place(
        &mut self,
        cluster: &mut Cluster,
        settings: &Settings,
        now: Timestamp,
        scatter: Option<u64>,
    ) -> (Stage, Option<Step>) {
        let Some(pod) = &self.pod else { return (Stage::Done(None), None) };
        match decide(cluster, pod, settings, now, scatter) {
            Ok(Decision::Reserve(placement)) => {
                let held = Reservation::new(
                    pod.id().unwrap_or_default(),
                    &pod.namespace,
                    placement.cards.clone(),
                    now,
                );
                let place = (placement.node.clone(), Box::new(held));
                if self.is_dry_run {
                    return (Stage::Placed(Some(place)), None);
                }
                let edit = cluster.hold(pod, &placement, now);
                return (Stage::Writing(place), Some(Step::Write { node: placement.node, edit }));
            }
            Ok(Decision::Wait(refusal)) => {
                let warning = match pools::choose(cluster, pod, settings) {
                    Some(Ok(pool)) => {
                        Some(format!("the pod will wait, for room or for a new node of pool {}", pool.name))
                    }
                    Some(Err(why)) => {
                        Some(format!("the pod will wait: it {}; {why}", shorten(&refusal.to_string(), 600)))
                    }
                    None if refusal.nodes.is_empty() => None,
                    None => Some(format!("the pod will wait: it {}", shorten(&refusal.to_string(), 900))),
                };
                // Nobody reads the warnings that a controller gets.
                let victims = (!pod.has_controller).then(|| would_evict(cluster, settings, pod, 1, now));
                let victims = victims.and_then(|victims| name_victims(&victims, &pod.namespace));
                let warning = victims
                    .map(|victims| format!("the pod does not fit, and will evict {victims}"))
                    .or(warning);
                if let Ok(Some(asked)) = &mut self.proposal.asked {
                    asked.warnings.extend(warning);
                }
            }
            Ok(Decision::Recall) => {
                let warning = "the pod needs memory that other pods have borrowed, and those that still use it will be suspended or evicted";
                self.proposal
                    .asked
                    .iter_mut()
                    .flatten()
                    .for_each(|asked| asked.warnings.push(warning.into()));
            }
            Ok(Decision::Defer) => {}
            Err(denial) => self.proposal.asked = Err(denial),
        }
        (Stage::Placed(None), None)
    }

    /// The pod is admitted as waiting, which is always safe: if the write got through after all, the reconciler finds
    /// the reservation and invites the pod.
    fn unwritten(&mut self) -> Stage {
        if self.pod.as_ref().is_some_and(|pod| pod.node.is_some()) {
            let cause = "the pod names its node, and that node's ledger could not be written; try again";
            self.proposal.asked = Err(Denial(cause.into()));
        }
        Stage::Placed(None)
    }

    fn conclude(&self, cluster: &Cluster, settings: &Settings, place: Option<Place>) -> Option<Decided> {
        let pod = self.pod.as_ref()?;
        let sharing = pod.sharing.as_ref()?;
        let charge = charge_of(
            cluster,
            pod,
            place.as_ref().map(|(node, held)| (node.as_str(), &held.cards)),
            settings,
        );
        let Some((node, held)) = place else {
            return Some(Decided {
                id: sharing.id.clone(),
                node: None,
                charge,
                annotations: Default::default(),
            });
        };
        let cards = cluster.node(&node).and_then(NodeState::spec).map_or(&[][..], |spec| &spec.cards);
        let annotations =
            annotations::of(&node, cards, &held, settings.spellings.aliyun_unit, pod.is_aliyuns());
        Some(Decided { id: held.id, node: Some(node), charge, annotations })
    }
}
