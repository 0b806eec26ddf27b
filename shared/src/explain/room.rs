//! The room that a new pod of one namespace could get, by model. It says nothing of other pods.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Toleration;
use serde::{Deserialize, Serialize};

use crate::{
    Fraction, Mib,
    api::{Amount, Request, Slices},
    cluster::{Cluster, PodFacts, max_gpu_mem},
    names::label,
    placement::Picker,
    request::{Denial, is_isolated},
    synthetic,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceRoom {
    pub namespace: String,
    pub models: Vec<ModelRoom>,
    /// What is left of its ResourceQuotas.
    pub quota_left_mib: Option<Mib>,
    pub max_per_pod_mib: Option<Mib>,
    /// Why it could get nothing.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelRoom {
    pub model: String,
    pub cards: usize,
    /// What the largest of them can hand out.
    pub card_mib: Mib,
    /// What the namespace could book now: as one share, and in all.
    pub largest_mib: Mib,
    pub free_mib: Mib,
    pub quota_left_mib: Option<Mib>,
}

impl NamespaceRoom {
    pub fn of(cluster: &Cluster, namespace: &str, now: Timestamp) -> Self {
        let mut room = Self { namespace: namespace.to_owned(), ..Self::default() };
        room.problem = room.count(cluster, now).err().map(|denial| denial.0);
        room
    }

    fn count(&mut self, cluster: &Cluster, now: Timestamp) -> Result<(), Denial> {
        let labels = cluster
            .namespace(&self.namespace)
            .filter(|it| it.get(label::ENABLED).is_some_and(|it| it == "true"));
        let not_opted_in =
            || Denial(format!("the namespace has not opted in; it needs the label {}=true", label::ENABLED));
        self.max_per_pod_mib = max_gpu_mem(labels.ok_or_else(not_opted_in)?)?;
        let quotas = cluster.quotas().of(&self.namespace).filter(|(_, quota)| !quota.is_scoped);
        let left = quotas.filter_map(|(_, quota)| quota.gpu_mem_left()).min();
        self.quota_left_mib = left.map(|left| left - cluster.growth(&self.namespace));

        let mut request = Request::of(Amount::Memory(Mib::new(1)));
        request.selector.allowed_models = cluster.model_rules(&self.namespace)?.allowed();
        request.selector.slices = Some(Slices::AtLeast(Fraction::ZERO));
        if is_isolated(labels.ok_or_else(not_opted_in)?)? {
            request.amount = Amount::Whole;
        }
        let pod = synthetic::pod("room", Default::default(), Some(request.clone()));
        let mut pod = cluster.with_priority(PodFacts { namespace: self.namespace.clone(), ..pod });
        // A tenant is free to tolerate a node's taints, and the node is closed if it is cordoned.
        let any_taint = Toleration { operator: Some("Exists".into()), ..Default::default() };
        pod.unbound_mut()
            .into_iter()
            .for_each(|unbound| unbound.constraints.tolerations.push(any_taint.clone()));
        let Some(picker) = Picker::new(cluster, &pod, now) else { return Ok(()) };

        let of_models = cluster.model_quotas_for(&pod);
        let limits =
            |model| [of_models.left(model), self.quota_left_mib, self.max_per_pod_mib].into_iter().flatten();
        let mut models = BTreeMap::<_, ModelRoom>::new();
        for (node, spec) in cluster.nodes().filter_map(|node| Some((node, node.spec()?))) {
            let is_open =
                picker.check(node).is_ok() && node.facts.as_ref().is_some_and(|facts| !facts.cordoned);
            let rooms = picker.rooms(node);
            for (card, room) in
                spec.cards.iter().zip(rooms.iter()).filter(|(card, _)| request.selector.accepts(card))
            {
                let is_divisible = card.slice.is_none() && request.amount != Amount::Whole;
                let is_affordable = is_divisible || limits(&card.model).all(|most| card.capacity_mib <= most);
                let free =
                    if is_open && is_affordable && room.fits(&request) { room.free } else { Mib::ZERO };
                let all = models.entry(&card.model).or_default();
                (all.cards, all.card_mib) = (all.cards + 1, all.card_mib.max(card.capacity_mib));
                (all.largest_mib, all.free_mib) = (all.largest_mib.max(free), all.free_mib + free);
            }
        }
        for (model, all) in models {
            let quota_left_mib = of_models.left(model);
            let free_mib = quota_left_mib.into_iter().chain(self.quota_left_mib).fold(all.free_mib, Ord::min);
            let largest_mib = self.max_per_pod_mib.into_iter().fold(all.largest_mib.min(free_mib), Ord::min);
            self.models.push(ModelRoom {
                model: model.clone(),
                largest_mib,
                free_mib,
                quota_left_mib,
                ..all
            });
        }
        self.models.sort_by_key(|model| model.card_mib);
        Ok(())
    }
}
