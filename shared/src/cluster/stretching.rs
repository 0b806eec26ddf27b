//! How far a pod may borrow or grow, by its namespace's labels, quotas and budgets.

use super::{Cluster, GPU_QUOTA, NodeState, PodFacts, max_gpu_mem};
use crate::{
    Mib,
    api::{Amount, Card, GpuNodeSpec, Reservation, Shares},
    names::{label, resource},
    request::Denial,
    text::quote,
};

impl Cluster {
    pub(super) fn label(&self, namespace: &str, key: &str) -> Option<&String> {
        self.namespace(namespace)?.get(key)
    }

    pub fn allows_borrowing(&self, namespace: &str) -> Result<bool, Denial> {
        let Some(text) = self.label(namespace, label::BORROWING) else { return Ok(true) };
        text.to_ascii_lowercase().parse().map_err(|_| {
            Denial(format!(
                "the namespace's label {} is {}; make it true or false",
                label::BORROWING,
                quote(text)
            ))
        })
    }

    pub fn default_limit(&self, namespace: &str) -> Result<Option<Mib>, Denial> {
        let key = label::DEFAULT_LIMIT;
        let wrong = |text, cause| Denial(format!("the namespace's label {key} is {}: {cause}", quote(text)));
        self.label(namespace, key).map(|text| text.parse().map_err(|cause| wrong(text, cause))).transpose()
    }

    /// The most of each card that a pod with so many cards may hold, and the rule that says so.
    pub fn largest_share(&self, namespace: &str, cards: u8) -> Result<Option<(Mib, String)>, Denial> {
        let of_label = self.namespace(namespace).map_or(Ok(None), max_gpu_mem)?;
        let of_label = of_label.map(|most| (most, format!("the namespace's label {}", label::MAX_GPU_MEM)));
        let ranges = self.quotas().bounds(namespace).filter(|(_, bound)| bound.resource == resource::GPU_MEM);
        let of_ranges = ranges
            .filter_map(|(name, it)| Some((Mib::from_bytes_down(it.max?), format!("the LimitRange {name}"))));
        let least = of_ranges.chain(of_label).min();
        Ok(least.map(|(most, rule)| {
            (Mib::new(most.get() / u64::from(cards.max(1))), format!("{rule} allows one pod {most}"))
        }))
    }

    /// A loan to such a pod could not be taken back.
    pub fn protects(&self, pod: &PodFacts) -> bool {
        pod.is_daemon || self.budgets().cover(pod)
    }

    /// The limit that a pod gets, and why, if that is less than it asks for.
    pub fn limit_for(&self, pod: &PodFacts) -> (Option<Mib>, Option<String>) {
        let (Some(sharing), Some(limit)) = (&pod.sharing, pod.wish().limit) else { return (None, None) };
        let why_not = match (self.allows_borrowing(&pod.namespace), self.largest_share(&pod.namespace, sharing.request.cards)) {
            _ if sharing.request.amount == Amount::Whole => "it has whole cards or a slice".into(),
            (Err(denial), _) | (_, Err(denial)) => denial.0,
            (Ok(false), _) => format!("the namespace's label {} forbids that", label::BORROWING),
            _ if self.protects(pod) => {
                "a loan is taken back by eviction, from which a disruption budget or a DaemonSet would shield it".into()
            }
            (_, Ok(Some((most, rule)))) if most < limit => return (Some(most), Some(rule)),
            _ => return (Some(limit), None),
        };
        (None, Some(format!("the pod cannot borrow: {why_not}")))
    }

    /// Why a pod's own cards cannot give it this size now.
    pub fn lack_of_room(
        &self,
        node: &NodeState,
        pod: &PodFacts,
        held: &Reservation,
        size: Mib,
    ) -> Option<String> {
        let rooms = self.rooms_for(node, pod);
        node.spec()?
            .cards
            .iter()
            .zip(rooms.iter())
            .find_map(|(card, room)| {
                let more = size - held.booked_on(&card.uuid)?;
                (more > room.free).then(|| {
                    format!(
                        "it needs {more} more, and card {}/{} has {} free",
                        node.name,
                        card.name(),
                        room.free
                    )
                })
            })
            .or_else(|| self.model_quota_refusal(node, pod, held, size))
    }

    /// Why its namespace's quota of its cards' model has no room for a pod of this size.
    fn model_quota_refusal(
        &self,
        node: &NodeState,
        pod: &PodFacts,
        held: &Reservation,
        size: Mib,
    ) -> Option<String> {
        let (spec, quotas) = (node.spec()?, self.model_quotas_for(pod));
        held.cards.keys().filter_map(|uuid| spec.card(uuid)).find_map(|card| {
            let left = quotas.left(&card.model).filter(|left| size * held.cards.len() as u64 > *left)?;
            Some(format!("the namespace's quota of {} leaves the pod {left}", card.model))
        })
    }

    /// What a namespace's pods have booked since they started. Kubernetes' quota does not know of it.
    pub fn growth(&self, namespace: &str) -> Mib {
        let nodes = self.with_growth.iter().filter_map(|name| self.node(name));
        nodes
            .flat_map(NodeState::growth)
            .filter(|(held, _)| held.namespace == namespace)
            .map(|(_, grown)| grown)
            .sum()
    }

    /// Why a namespace's quotas have no room for this much more. Scopes are not known here, so every quota counts.
    pub fn quota_refusal(&self, namespace: &str, more: Mib) -> Option<String> {
        let grown = self.growth(namespace);
        self.quotas().of(namespace).find_map(|(name, quota)| {
            let left = quota.gpu_mem_left()? - grown;
            (more > left).then(|| format!("the quota {name} has {left} of {GPU_QUOTA} left"))
        })
    }
}

impl NodeState {
    /// What the kubelet takes to be left of its `vramshare.io/gpu-mem`.
    pub fn uncharged(&self) -> Mib {
        let charged = self.bound.values().flat_map(|pod| &pod.sharing).map(|pod| pod.charged).sum();
        self.facts.as_ref().map_or(Mib::ZERO, |facts| facts.gpu_mem()) - charged
    }

    /// The reservations that a resize or a protected loan has taken beyond their pods' charges, each with the difference.
    pub fn growth(&self) -> impl Iterator<Item = (&Reservation, Mib)> {
        let may_have_grown =
            |held: &&Reservation| held.stretch.resize_mib.is_some() || held.stretch.protected;
        self.written().iter().filter(may_have_grown).filter_map(|held| {
            let charged = self.bound.get(held.uid()?)?.sharing.as_ref()?.charged;
            let grown = held.cards.keys().filter_map(|uuid| held.booked_on(uuid)).sum::<Mib>() - charged;
            (!grown.is_zero()).then_some((held, grown))
        })
    }

    /// In words: one of the reservation's cards that can never hold this size.
    pub fn smaller_card(&self, held: &Reservation, size: Mib) -> Option<String> {
        let card = self
            .spec()?
            .cards
            .iter()
            .find(|card| held.cards.contains_key(&card.uuid) && card.capacity_mib < size)?;
        Some(format!("card {}/{} has {}", self.name, card.name(), card.capacity_mib))
    }

    /// Whether a new reservation of these cards would take memory that the agent may be lending.
    pub fn may_have_lent(&self, cards: &Shares) -> bool {
        self.lacks_beside(cards, |_, card| card.lendable_mib)
    }

    /// The same, for memory that it has lent.
    pub fn has_lent(&self, cards: &Shares) -> bool {
        self.lacks_beside(cards, GpuNodeSpec::borrowed)
    }

    fn lacks_beside(&self, cards: &Shares, lent: fn(&GpuNodeSpec, &Card) -> Mib) -> bool {
        let Some(spec) = self.spec() else { return false };
        let mut lending = spec.cards.iter().zip(&self.rooms).filter(|(card, _)| !card.lendable_mib.is_zero());
        lending.any(|(card, room)| {
            cards.get(&card.uuid).is_some_and(|size| *size + lent(spec, card) > room.free)
        }) && spec.lends()
    }
}
