//! The labels that let pods onto a node, or keep them off.
//!
//! A restarting kubelet checks its pods' affinity again, and kills those that fail. So a bound pod always keeps a term that
//! matches. All labels go in one write, so that holds even for a pod that an earlier release let in by the open term.

use jiff::Timestamp;

use super::{
    state::{State, Steered},
    timing::CREATE,
};
use crate::{
    cluster::{Cluster, Labels, Presence},
    names::{label, node_label_value},
};

/// `current` are the labels that the node has.
pub fn labels(
    cluster: &Cluster,
    node: &str,
    current: &Labels,
    pods: &[Steered<'_>],
    now: Timestamp,
) -> Labels {
    let mut labels = Labels::from([
        (label::NODE.into(), node_label_value(node)),
        (label::INVITE_ONLY.into(), "true".into()),
    ]);
    // A pod that lost its place before it appeared stays revoked for as long as it could still appear. The label's value is
    // the time of its admission.
    let revoke_unseen = |id: &str, admitted: Timestamp| {
        let may_appear = matches!(cluster.pods().presence(id), Presence::Unseen)
            && now.duration_since(admitted).abs() < CREATE;
        may_appear.then(|| (label::revoked(id), admitted.as_second().to_string()))
    };
    labels.extend(current.iter().filter_map(|(key, value)| {
        revoke_unseen(
            key.strip_prefix(label::REVOKED_PREFIX)?,
            Timestamp::from_second(value.parse().ok()?).ok()?,
        )
    }));
    labels.extend(pods.iter().filter_map(|&Steered { id, state, pod, held }| {
        let terms =
            pod.and_then(|pod| pod.sharing.as_ref()).map(|it| &it.terms).filter(|terms| terms.invited);
        let invite = |value: &str| Some((label::invited(id), value.to_owned()));
        match state {
            State::Waiting | State::Held(_) | State::Withdrawing
                if terms.is_some_and(|it| it.is_pinned_to(node)) =>
            {
                Some((label::revoked(id), "true".into()))
            }
            State::Withdrawing => revoke_unseen(id, held?.at.0),
            // Another leader may have seen the pod.
            State::Unseen => invite(current.get(&label::invited(id))?),
            // Node writes are ordered by their version, so once the agent sees this, no older write can shut the pod out.
            State::Bound if terms.is_some() && held.is_some_and(|held| held.unplanned) => {
                invite(label::CONFIRMED)
            }
            State::Invited | State::Bound if !terms?.is_pinned_to(node) => invite("true"),
            State::Waiting
            | State::Reserved
            | State::Held(_)
            | State::Invited
            | State::Bound
            | State::Ended => None,
        }
    }));
    labels
}
