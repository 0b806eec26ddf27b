//! Groups: pods that are placed together or not at all.
//!
//! Reservations on several nodes cannot be written as one. So no member is invited until enough are written, and
//! a group that cannot be completed gives back what it has. No group keeps memory while it waits for more, which
//! is why two groups cannot deadlock.

use std::{cmp::Reverse, sync::Arc};

use super::{Action, Pass};
use crate::{
    Mib,
    cluster::{Condition, Edit, PodFacts},
    request::{Group, Policy},
    text::quote,
};

/// Only for ranking fractions against sizes.
const TYPICAL_CARD: Mib = Mib::gib(80);

fn group_of(pod: &PodFacts) -> Option<&Group> {
    pod.sharing.as_ref()?.request.group.as_ref()
}

impl Pass<'_> {
    /// The pod's namespace and group, while it must wait for the other members.
    pub(super) fn forming_group<'p>(&self, pod: &'p PodFacts) -> Option<(&'p str, &'p str)> {
        let group = group_of(pod).filter(|_| pod.unbound().is_some_and(|unbound| !unbound.gated))?;
        (!self.cluster.pods().group_has_started(pod)).then_some((&pod.namespace, &group.name))
    }

    pub(super) fn serve_group(&mut self, members: &[Arc<PodFacts>]) {
        let Some(group) = members.iter().filter_map(|pod| group_of(pod)).max_by_key(|group| group.size)
        else {
            return;
        };
        let size = group.size as usize;
        let (mut held, mut written, mut waiting) = (Vec::new(), 0, Vec::new());
        for (pod, id) in members.iter().filter_map(|pod| Some((pod, pod.id()?))) {
            let holders = self.cluster.holders(id);
            let mut nodes = holders.iter().filter_map(|node| self.cluster.node(node));
            match nodes.find(|node| node.reservations().any(|held| held.id == id && !held.is_withdrawn())) {
                Some(node) => {
                    written += usize::from(node.written().iter().any(|held| held.id == id));
                    held.push((node.name.clone(), id));
                }
                None if holders.is_empty() => waiting.push(pod),
                None => {}
            }
        }
        if written < size {
            self.held_back.extend(members.iter().filter_map(|pod| pod.id()).map(str::to_owned));
        }

        // Small members must not take the only places that the large ones have.
        waiting.sort_by_key(|pod| {
            let request = pod.sharing.as_ref().map(|sharing| &sharing.request);
            Reverse(request.map(|request| (request.cards, request.amount.on(TYPICAL_CARD))))
        });
        let (mut fitting, mut unplaced) = (held.len(), Vec::new());
        // The members' own policy first; best fit if that leaves the group short.
        for policy in [None, Some(Policy::Pack)].into_iter().filter(|_| held.len() + waiting.len() >= size) {
            let mut placed = Vec::new();
            unplaced.clear();
            for pod in &waiting {
                match self.reserve(pod, policy) {
                    Ok(place) => placed.push(place),
                    Err(why) => unplaced.push((*pod, why)),
                }
                if held.len() + waiting.len() - unplaced.len() < size {
                    break;
                }
            }
            fitting = held.len() + placed.len();
            if fitting >= size {
                self.actions.extend(placed.into_iter().map(|(node, edit)| Action::Edit { node, edit }));
                unplaced.into_iter().for_each(|(pod, why)| self.explain_wait(pod, why));
                return;
            }
            placed.iter().for_each(|(node, edit)| self.cluster.let_go(node, [edit]));
        }

        for (node, id) in held {
            self.actions.push(Action::Edit { node, edit: Edit::Withdraw { id: id.to_owned() } });
        }
        let start = format!("group {} starts when {size} members fit", quote(&group.name));
        let (reason, message) = match unplaced.first() {
            Some((_, why)) => {
                ("GroupDoesNotFit", format!("{start}, and {fitting} do; the next {}", why.message))
            }
            None => (
                "GroupIncomplete",
                format!("{start}, and {} are ready to be placed", fitting + waiting.len()),
            ),
        };
        for pod in waiting {
            self.explain_wait(
                pod,
                Condition { reserved: false, reason: reason.into(), message: message.clone() },
            );
        }
    }
}
