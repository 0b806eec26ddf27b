//! Serving the unbound pods, by priority and then age.

use std::{collections::HashMap, sync::Arc};

use jiff::SignedDuration;

use super::{Action, Pass};
use crate::{
    cluster::{Condition, Edit, PodFacts, Sharing},
    names::label,
    placement::Picker,
    text::shorten,
};

/// Pods and ledgers arrive on separate watches, so a pod can be seen just before its reservation.
const CACHE_SKEW: SignedDuration = SignedDuration::from_secs(1);

impl Pass<'_> {
    pub(super) fn serve_queue(&mut self) {
        let queue: Vec<_> = self.cluster.pods().unbound().cloned().collect();
        let mut groups: HashMap<_, Vec<_>> = HashMap::new();
        for pod in &queue {
            if let Some(key) = self.forming_group(pod) {
                groups.entry(key).or_default().push(pod.clone());
            }
        }

        for pod in &queue {
            let (Some(sharing), Some(unbound)) = (&pod.sharing, pod.unbound()) else { continue };
            let is_held = !self.cluster.holders(&sharing.id).is_empty();
            if is_held {
                self.tend(pod, sharing, unbound);
            } else if self.awaits_ledger(sharing) {
                continue;
            }
            if let Some(key) = self.forming_group(pod) {
                // A group takes its turn with its first member.
                if let Some(members) = groups.remove(&key) {
                    self.serve_group(&members);
                }
            } else if !is_held && !unbound.gated {
                match self.reserve(pod) {
                    Ok((node, edit)) => self.actions.push(Action::Edit { node, edit }),
                    Err(why) => self.explain_wait(pod, why),
                }
            }
            if let Some(pin) = &sharing.steering.pin {
                let mut there = self.cluster.node(pin).into_iter().flat_map(|node| node.written());
                if !there.any(|held| held.id == sharing.id && !held.is_withdrawn()) {
                    self.revoked.entry(pin.clone()).or_default().push(sharing.id.clone());
                }
            }
        }
    }

    /// Whether the reservation that a pod was admitted with may just not have reached the cache yet.
    fn awaits_ledger(&mut self, sharing: &Sharing) -> bool {
        let Some(pin) = &sharing.steering.pin else { return false };
        let facts = self.cluster.node(pin).and_then(|node| node.facts.as_ref());
        if facts.is_some_and(|facts| facts.labels.contains_key(&label::revoked(&sharing.id))) {
            return false;
        }
        let history = self.planner.history.entry(sharing.id.clone()).or_default();
        if history.missing_since.is_none() {
            self.actions.push(Action::RefreshLedger { node: pin.clone() });
        }
        self.now.duration_since(*history.missing_since.get_or_insert(self.now)) < CACHE_SKEW
    }

    /// Holds the best place for a pod, or says why there is none.
    pub(super) fn reserve(&mut self, pod: &Arc<PodFacts>) -> Result<(String, Edit), Condition> {
        let history = pod.id().and_then(|id| self.planner.history.get(id));
        let refused = history.iter().flat_map(|history| &history.refused);
        let avoid: Vec<_> =
            refused.filter(|(_, until)| *until > self.now).map(|(node, _)| node.as_str()).collect();
        let is_grouped = pod.sharing.as_ref().is_some_and(|sharing| sharing.request.group.is_some());
        // A group that is rolled back gives room back, so its answers do not carry over.
        let shape = pod.unbound().map(|unbound| unbound.shape).filter(|_| avoid.is_empty() && !is_grouped);
        if let Some(why) = shape.and_then(|shape| self.refused_shapes.get(&shape)) {
            return Err(why.clone());
        }

        let picker = Picker::new(self.cluster, pod, self.now).map(|picker| picker.avoiding(avoid));
        if let Some(placement) = picker.as_ref().and_then(|picker| picker.pick(self.settings.policy, None)) {
            let edit = self.cluster.hold(pod, &placement, self.now);
            return Ok((placement.node, edit));
        }
        let refusal = picker.map(|picker| picker.refusal());
        let why = Condition {
            reserved: false,
            reason: refusal.as_ref().map_or("NoSuitableNode", |refusal| refusal.code()).into(),
            message: refusal.map(|refusal| shorten(&refusal.to_string(), 900)).unwrap_or_default(),
        };
        self.refused_shapes.extend(shape.map(|shape| (shape, why.clone())));
        Err(why)
    }
}
