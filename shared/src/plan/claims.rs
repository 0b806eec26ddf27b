//! The claims of one pass. A claim that no step keeps is dropped, which is how every claim ends.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::Action;
use crate::{
    Settings,
    api::{CardClaim, ClaimKind, ClaimPause},
    cluster::{Cluster, Edit, Presence},
    queue::Claims,
    steering::timing::LATE,
};

/// No claim for a long wait lasts more than this many times `claimAfter`.
pub(super) const LONGEST_DRAIN: i32 = 12;
/// A card that has drained in vain takes no such claim for this many times as long. So it idles a fifth of the time at most.
const PAUSE_PER_DRAIN: i32 = 4;

#[derive(Default)]
pub(super) struct ClaimPlan {
    new: Claims,
    /// By node and id.
    kept: HashSet<(String, String)>,
}

impl ClaimPlan {
    pub fn make(&mut self, cluster: &mut Cluster, claims: &[(String, CardClaim)]) {
        for (node, claim) in claims {
            cluster.assume_claim(node, &claim.id, Some(claim));
            self.keep(node, claim);
        }
        self.new.extend_from_slice(claims);
    }

    pub fn keep(&mut self, node: &str, claim: &CardClaim) {
        self.kept.insert((node.to_owned(), claim.id.clone()));
    }

    pub fn edits(self, cluster: &Cluster, settings: &Settings, now: Timestamp) -> Vec<Action> {
        let spare = cluster.claims().filter(|(node, claim)| {
            // A reservation that is being written here replaces the claim.
            let is_replaced = node.tentative.iter().any(|held| held.id == claim.id);
            // Another leader may have seen the pod.
            let is_unseen = claim.is_a_waiters()
                && matches!(cluster.pods().presence(&claim.id), Presence::Unseen)
                && now.duration_since(claim.at.0).abs() < LATE;
            let is_kept = self.kept.contains(&(node.name.clone(), claim.id.clone()));
            !is_replaced && !is_unseen && !is_kept && node.ledger_problem.is_none()
        });
        let dropped = spare.map(|(node, claim)| {
            (
                node.name.clone(),
                Edit::Unclaim { id: claim.id.clone(), pause: pause(cluster, settings, claim, now) },
            )
        });
        let made = self.new.into_iter().map(|(node, claim)| (node, Edit::Claim(Box::new(claim))));
        made.chain(dropped).map(|(node, edit)| Action::Edit { node, edit }).collect()
    }
}

/// It is in the ledger, so it binds every pod and every leader, however the claim has ended.
fn pause(cluster: &Cluster, settings: &Settings, claim: &CardClaim, now: Timestamp) -> Option<ClaimPause> {
    let idled =
        now.duration_since(claim.at.0).clamp(SignedDuration::ZERO, settings.claim_after? * LONGEST_DRAIN);
    (claim.kind == ClaimKind::LongWait && cluster.holders(&claim.id).is_empty()).then(|| ClaimPause {
        until: MicroTime(now + idled * PAUSE_PER_DRAIN),
        id: claim.id.clone(),
        namespace: claim.namespace.clone(),
    })
}
