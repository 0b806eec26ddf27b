//! The pods that claim together, and making a claim for each of them.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::groups::{forming_group, largest_first, on_each_model};
use crate::{
    api::{Amount, CardClaim, ClaimKind, Request},
    cluster::{Cluster, NodeState, PodFacts},
};

/// Each with its node.
pub type Claims = Vec<(String, CardClaim)>;

/// One waiting pod, or the waiting members of a group that has not started.
pub struct Waiters {
    /// In the queue's order.
    pub pods: Vec<Arc<PodFacts>>,
    /// How many of them must fit.
    pub needed: usize,
}

impl Waiters {
    pub fn one(pod: &Arc<PodFacts>) -> Self {
        Self { pods: vec![pod.clone()], needed: 1 }
    }

    /// The pod, with its group if it has to wait for one.
    pub fn of(cluster: &Cluster, pod: &Arc<PodFacts>) -> Self {
        let Some(group) = forming_group(cluster, pod) else { return Self::one(pod) };
        let members = cluster.pods().unbound().filter(|other| forming_group(cluster, other) == Some(group));
        let pods: Vec<_> = members.cloned().collect();
        let size = pods.iter().chain([pod]).map(|pod| cluster.pods().group_size(pod)).max();
        Self { pods, needed: size.unwrap_or(1) }
    }

    /// See [`on_each_model`].
    pub(crate) fn on_each_model<'a>(
        &self,
        cluster: &'a Cluster,
        more: impl IntoIterator<Item = &'a str>,
    ) -> Vec<Self> {
        on_each_model(cluster, &self.pods, more)
            .into_iter()
            .map(|pods| Self { pods, needed: self.needed })
            .collect()
    }

    /// A group has only the rights that all its members have.
    pub fn priority(&self) -> i32 {
        self.pods.iter().map(|pod| pod.priority).min().unwrap_or(i32::MIN)
    }

    pub fn claims(&self, cluster: &Cluster) -> Claims {
        let claims = self.pods.iter().filter_map(|pod| cluster.claim_of(pod));
        claims.map(|(node, claim)| (node.name.clone(), claim.clone())).collect()
    }

    /// Claims for as many pods as are needed, or else none, with the last failure. `choose` sees the claims that it has
    /// made, and not those that the pods had before.
    pub(super) fn claim_each<Why>(
        &self,
        cluster: &Cluster,
        mut choose: impl FnMut(&Cluster, &PodFacts) -> Result<(String, CardClaim), Why>,
    ) -> Result<Claims, Option<Why>> {
        let (mut trial, mut claims) = (Cow::Borrowed(cluster), Claims::new());
        for (node, claim) in self.claims(cluster) {
            trial.to_mut().assume_claim(&node, &claim.id, None);
        }
        let mut may_fail = self.pods.len().checked_sub(self.needed).ok_or(None)?;
        for pod in largest_first(&self.pods) {
            let pod = match self.priority() {
                own if own == pod.priority => Cow::Borrowed(&**pod),
                priority => Cow::Owned(PodFacts { priority, ..PodFacts::clone(pod) }),
            };
            match choose(&trial, &pod) {
                Ok((node, claim)) if claims.len() + 1 < self.needed => {
                    trial.to_mut().assume_claim(&node, &claim.id, Some(&claim));
                    claims.push((node, claim));
                }
                Ok(last) => return Ok(claims.into_iter().chain([last]).collect()),
                Err(why) => may_fail = may_fail.checked_sub(1).ok_or(Some(why))?,
            }
        }
        Err(None)
    }
}

/// A claim on the cards at these positions, with no victims.
pub(crate) fn new_claim(
    pod: &PodFacts,
    request: &Request,
    node: &NodeState,
    cards: &[usize],
    now: Timestamp,
) -> CardClaim {
    CardClaim {
        id: pod.id().unwrap_or_default().to_owned(),
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        cards: node.spec().map(|spec| spec.shares(cards, request.amount)).unwrap_or_default(),
        exclusive: request.amount == Amount::Whole,
        compute: request.compute,
        priority: pod.priority,
        at: MicroTime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)),
        kind: ClaimKind::LongWait,
        victims: Vec::new(),
        unknown: Default::default(),
    }
}

/// The claimed cards, each as in "gpu-1/0".
pub fn claimed_cards(cluster: &Cluster, claims: &[(String, CardClaim)]) -> Vec<String> {
    let names = claims.iter().flat_map(|(node, claim)| {
        let cards = cluster.node(node).and_then(NodeState::spec).into_iter().flat_map(|spec| &spec.cards);
        cards.filter(|card| claim.cards.contains_key(&card.uuid)).map(move |card| (node, card.name()))
    });
    let names: BTreeSet<_> = names.collect();
    names.into_iter().map(|(node, index)| format!("{node}/{index}")).collect()
}
