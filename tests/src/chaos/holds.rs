//! Every hold on memory that no container uses has a deadline, and a reason that its pod shows. This reads the ledgers as
//! any user could, once a second.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use super::Run;
use super::observer::order_of;
use super::order::Hindrance;
use super::queueing::CLAIM_AFTER;
use crate::PodExt;

/// For how long the faults can leave the cluster with no leader or no API server.
const LEADERLESS: SignedDuration = SignedDuration::from_secs(45);
/// The manual's deadlines. A preemption's is counted from its start here, with its victims' grace period.
const RESERVATION: SignedDuration = SignedDuration::from_secs(120);
const PREEMPTION: SignedDuration = SignedDuration::from_secs(45 + 30);
const UNEXPLAINED: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Holds {
    /// By what is wrong, and with which hold.
    overdue: BTreeMap<(&'static str, String), String>,
    /// The holds that lasted long enough to need a reason.
    late: BTreeSet<String>,
    looks: u32,
    /// The looks at which the notebook's card was claimed by a pod that cannot fit beside it.
    hopeless: u32,
}

impl Holds {
    pub fn late(&self) -> usize {
        self.late.len()
    }

    pub fn findings(&self) -> Vec<String> {
        let allowed = self.looks / 5 + (CLAIM_AFTER + LEADERLESS).as_secs() as u32;
        let idled = (self.hopeless > allowed).then(|| {
            format!("the notebook's card was claimed in vain at {} of {} looks", self.hopeless, self.looks)
        });
        self.overdue.values().cloned().chain(idled).collect()
    }

    fn note(&mut self, hold: &Value, deadline: SignedDuration, pod: Option<&Pod>) {
        let Some(at) = hold["at"].as_str().and_then(|at| at.parse().ok()) else { return };
        let (age, key) = (Timestamp::now().duration_since(at), format!("{} {at}", hold["id"]));
        let told = pod.map(|pod| pod.condition("vramshare.io/Reserved").and_then(|it| it.message.as_deref()));
        let is_explained =
            told.is_none_or(|told| told.is_some_and(|it| it.contains("; ") || it.contains("claimed")));
        self.late.extend((age > UNEXPLAINED).then(|| key.clone()));
        if age > deadline + LEADERLESS {
            self.overdue.insert(("deadline", key), format!("held for {age:#}: {hold}"));
        } else if age > UNEXPLAINED + LEADERLESS && !is_explained {
            self.overdue
                .insert(("reason", key), format!("held for {age:#}, and its pod says {told:?}: {hold}"));
        }
    }
}

impl Run {
    pub(super) async fn watch_holds(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let Ok(ledgers) = self.cluster.ledgers().list(&ListParams::default()).await else { continue };
            let (holds, orders) = (&mut *self.holds.borrow_mut(), self.orders.borrow());
            let entries =
                |list| ledgers.iter().filter_map(move |it| it.data["spec"][list].as_array()).flatten();
            let pod_of = |hold: &Value| {
                self.observer.find(|pod| {
                    pod.labels().get("vramshare.io/reservation").is_some_and(|id| hold["id"] == *id)
                })
            };
            for held in entries("reservations").filter(|held| held["pod"].is_null()) {
                let pod = pod_of(held);
                if pod.as_ref().is_none_or(|pod| pod.node().is_none()) {
                    holds.note(held, RESERVATION, pod.as_ref());
                }
            }
            let mut is_hopeless = false;
            for claim in entries("claims") {
                let pod = pod_of(claim);
                is_hopeless |= pod
                    .as_ref()
                    .and_then(order_of)
                    .is_some_and(|it| orders[it].hindrance == Some(Hindrance::TooLarge));
                holds.note(
                    claim,
                    if claim["preempts"] == true { PREEMPTION } else { 12 * CLAIM_AFTER },
                    pod.as_ref(),
                );
            }
            holds.looks += 1;
            holds.hopeless += u32::from(is_hopeless);
        }
    }
}
