//! Serving a group. Reservations on several nodes cannot be written as one, so no member is invited until enough are
//! written, and a group that cannot be completed gives back what it has.

use std::sync::Arc;

use super::Round;
use crate::{
    api::{Condition, ConditionReason},
    cluster::{Edit, PodFacts, QuotaUse},
    plan::Action,
    queue::{GroupPlaces, Waiters, name_and_size, place_group},
};

impl Round<'_> {
    pub(super) fn serve_group(&mut self, members: &[Arc<PodFacts>]) {
        let Some(group @ (_, size)) = name_and_size(self.cluster, members) else { return };
        let (mut held, mut written, mut waiting) = (Vec::new(), 0, Vec::new());
        for (pod, id) in members.iter().filter_map(|pod| Some((pod, pod.id()?))) {
            let holders = self.cluster.holders(id);
            let mut nodes = holders.iter().filter_map(|node| self.cluster.node(node));
            match nodes.find(|node| node.reservations().any(|held| held.id == id && !held.is_withdrawn())) {
                Some(node) => {
                    written += usize::from(node.written().iter().any(|held| held.id == id));
                    held.push((node.name.clone(), id));
                }
                None if holders.is_empty() => waiting.push(pod.clone()),
                None => {}
            }
        }
        if written < size {
            self.served.short_groups.extend(members.iter().filter_map(|pod| pod.id()).map(str::to_owned));
        }

        let GroupPlaces { placed, unplaced, shortfall } =
            place_group(self, group, held.len(), &waiting, Self::reserve);
        let Some(shortfall) = shortfall else {
            self.served.actions.extend(placed.into_iter().map(|(node, edit)| Action::Edit { node, edit }));
            self.served.waits.extend(unplaced);
            return;
        };
        for (node, id) in held {
            self.served.actions.push(Action::Edit { node, edit: Edit::Withdraw { id: id.to_owned() } });
        }
        let (reason, message) = match unplaced.first() {
            Some((_, why)) => {
                (ConditionReason::GroupDoesNotFit, format!("{shortfall}; the next {}", why.message))
            }
            None => {
                let one_more = |pod: &Arc<PodFacts>| {
                    self.cluster.quotas().refusal(
                        &pod.namespace,
                        QuotaUse::of_pod(pod.sharing.as_ref()?.charged, &pod.resources),
                    )
                };
                let quota = members
                    .first()
                    .and_then(one_more)
                    .map(|why| format!("; {why}, too little for another member"));
                (ConditionReason::GroupIncomplete, shortfall + &quota.unwrap_or_default())
            }
        };
        let (mut why, waiters) = (Condition { reason, message }, Waiters { pods: waiting, needed: size });
        if waiters.pods.len() >= size {
            why = self.make_room(&waiters, why);
        }
        self.served.waits.extend(waiters.pods.into_iter().map(|pod| (pod, why.clone())));
    }
}
