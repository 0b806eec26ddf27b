//! Inviting the pods of one node a few at a time.
//!
//! The check of binds fails open, and the scheduler binds all the pods of one Node write within moments. If that moment found a
//! replica dead, a whole backlog would be on its way to one agent. An invitation that was never written fails closed.

use jiff::Timestamp;

use super::{
    bind::ON_THEIR_WAY,
    moving::Mover,
    state::{Hold, State, Steered},
    timing::{LATE, WATCH_LAG},
};
use crate::{cluster::NodeState, names::label, queue::group_of};

/// Holds back the new invitations that must wait their turn, which goes by the order of the ledger. A pod that does not get on
/// soon stops counting. Pods that came by their reserved term never count, or a stream of them would starve the queue.
pub fn pace(node: &NodeState, pods: &mut [Steered<'_>], mover: &Mover, now: Timestamp) {
    let is_wanted = pods.iter().any(|steered| steered.state == State::Invited);
    let Some(facts) = node.facts.as_ref().filter(|_| is_wanted) else { return };
    let (mut on_their_way, mut turns) = (0, Vec::<(_, Vec<_>)>::new());
    for steered in pods {
        let Some(pod) = steered.pod.filter(|pod| pod.sharing.as_ref().is_some_and(|it| it.terms.invited))
        else {
            continue;
        };
        if facts.labels.contains_key(&label::invited(steered.id)) {
            let is_within = |limit, since: Option<_>| since.is_some_and(|at| now.duration_since(at) < limit);
            on_their_way += usize::from(match steered.state {
                State::Invited => is_within(WATCH_LAG, mover.let_in_since(steered.id)),
                _ => is_within(LATE, pod.awaits_kubelet_since),
            });
        } else if steered.state == State::Invited {
            // A gang scheduler binds no member until it can bind all, so a group is invited as one.
            let group = group_of(pod).map(|group| (&pod.namespace, &group.name));
            match turns.iter_mut().find(|(other, _)| group.is_some() && *other == group) {
                Some((_, members)) => members.push(steered),
                None => turns.push((group, vec![steered])),
            }
        }
    }
    for (_, members) in turns {
        if on_their_way + members.len().min(ON_THEIR_WAY) > ON_THEIR_WAY {
            // Later pods wait too, or they would keep a group from ever having room.
            on_their_way = ON_THEIR_WAY;
            members.into_iter().for_each(|member| member.state = State::Held(Hold::Turn));
        } else {
            on_their_way += members.len();
        }
    }
}
