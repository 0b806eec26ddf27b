//! Getting a reservation for a pod that is being created.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{Instant, timeout, timeout_at};
use vramshare_shared::{
    Mib,
    admit::{self, Decision},
    cluster::{Edit, PodFacts},
    ledger::Reservation,
    placement::{Picker, Refusal},
    request::{Denial, Request},
    ticket::{self, Ticket},
};

use super::Admission;
use crate::books::Outcome;

/// The API server waits 10 s for us. After this long the pod is admitted as waiting, which is always safe.
const DEADLINE: Duration = Duration::from_secs(5);
/// For each of the two requests that a second look at a pod may need.
const SECOND_LOOK: Duration = Duration::from_secs(2);

pub(super) struct Booking {
    pub id: String,
    /// The node and the reservation, unless the pod is to wait.
    pub place: Option<(String, Reservation)>,
    pub refusal: Option<Box<Refusal>>,
}

impl Admission {
    pub(super) async fn book(
        &self,
        pod: &Pod,
        request: &Request,
        is_dry_run: bool,
    ) -> Result<Booking, Denial> {
        let deadline = Instant::now() + DEADLINE;
        let id = ticket::new_id(Timestamp::now(), rand::random());
        let pod = Arc::new(PodFacts::proposed(pod, &id, request.clone()));
        let mut scatter = self.books.is_in_burst().then(rand::random);
        while Instant::now() < deadline {
            let now = Timestamp::now();
            let (decision, edit) = self.cache.update_quietly(|cluster| {
                let decision = admit::decide(cluster, &pod, &self.settings, now, scatter)?;
                let edit = match &decision {
                    Decision::Reserve(placement) if !is_dry_run => Some(cluster.hold(&pod, placement, now)),
                    _ => None,
                };
                Ok((decision, edit))
            })?;
            let placement = match decision {
                Decision::Reserve(placement) => placement,
                Decision::Wait(refusal) => return Ok(Booking { id, place: None, refusal: Some(refusal) }),
                Decision::Defer => break,
            };
            let outcome = match edit {
                Some(edit) => timeout_at(deadline, self.books.submit(&placement.node, edit)).await,
                None => Ok(Outcome::Written),
            };
            match outcome {
                Ok(Outcome::Written) => {
                    let held = Reservation::new(&id, &pod.namespace, placement.cards, now);
                    return Ok(Booking { id, place: Some((placement.node, held)), refusal: None });
                }
                Ok(Outcome::Refused) => scatter = Some(rand::random()),
                // If the write got through after all, the reconciler finds the reservation and invites the pod.
                Ok(Outcome::Unknown) | Err(_) => break,
            }
        }
        if pod.node.is_some() {
            return Err(Denial(
                "the pod names its node, and that node's ledger could not be written; try again".into(),
            ));
        }
        Ok(Booking { id, place: None, refusal: None })
    }

    /// A ticket whose reservation is there and whose pod is not means that the API server is asking again about
    /// one create, after another webhook changed the pod. The reservation is kept if it still suits the pod, and
    /// released otherwise. Any other ticket belongs to some other pod, and is no concern of this one.
    pub(super) async fn keep_or_release(
        &self,
        ticket: &Ticket,
        pod: &Pod,
        request: Option<&Request>,
    ) -> Option<Booking> {
        let (id, node) = (&ticket.id, ticket.steering.pin.as_ref()?);
        // The first answer may have come from the other replica.
        if self.cache.read(|cluster| cluster.holders(id).is_empty() && cluster.node(node).is_some()) {
            timeout(SECOND_LOOK, self.books.refresh(node)).await.ok();
        }
        let pod = PodFacts::proposed(pod, id, ticket.request.clone());
        let (held, is_admitted) = self.cache.read(|cluster| {
            let state = cluster.node(node)?;
            let held = state.unseen.iter().find(|held| held.id == *id && held.namespace == pod.namespace)?;
            Some((held.clone(), Picker::new(cluster, &pod, Timestamp::now())?.admits(state).is_ok()))
        })?;
        let needs = (pod.resources.cpu_milli, Mib::from_bytes_up(pod.resources.memory_bytes));
        let is_unchanged = request == Some(&ticket.request)
            && needs == (held.cpu_milli, held.memory_mib)
            && pod.node.as_ref().is_none_or(|named| named == node)
            && pod.unbound().is_some_and(|unbound| !unbound.gated);
        if is_admitted && is_unchanged && !held.is_withdrawn() {
            return Some(Booking { id: id.clone(), place: Some((node.clone(), held)), refusal: None });
        }
        timeout(SECOND_LOOK, self.books.submit(node, Edit::Drop { id: id.clone() })).await.ok();
        None
    }
}
