//! A node with two cards of 16 GiB, and pods for it.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Timestamp, Unit,
    api::{Amount, Card, PodRef, Request, Reservation, Shares, affinity::Terms, ticket::Ticket},
};

use crate::state::{CardChoice, LocalPod, PluginState, Proof, Sighting, State, Survey};

pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// Serving, with the cards `GPU-0` and `GPU-1`.
pub fn state(pods: impl IntoIterator<Item = LocalPod>) -> State {
    let sighting = |index| {
        let (uuid, size) = (format!("GPU-{index}"), Mib::gib(16));
        let card =
            Card { uuid, index, minor: index, total_mib: size, capacity_mib: size, ..Default::default() };
        Sighting { card, links: Default::default(), reports_xids: true, reading: None }
    };
    let survey = Survey { cards: vec![sighting(0), sighting(1)], ..Default::default() };
    let mut state = State { survey: Some(survey), choice: Some(CardChoice::default()), ..Default::default() };
    state.plugin = PluginState::Registered { at: NOW, cards: state.card_sizes() };
    pods.into_iter().for_each(|pod| state.pods.observe(pod));
    state
}

pub fn proved(driver: &str, library: u64) -> Proof {
    Proof { driver: driver.into(), library, limit_holds: true, suspends: false, costs: Default::default() }
}

pub fn gib(gib: u64) -> Request {
    Request::of(Amount::Memory(Mib::gib(gib)))
}

/// The name is also its UID and its id. It has an invited term.
pub fn ticket(name: &str, request: Request) -> Value {
    json!(Ticket { terms: Terms { pin: None, invited: true, open: false }, ..Ticket::new(name, request) })
}

pub fn pod_with(ticket: &Value) -> LocalPod {
    let container = json!({
        "name": "main",
        "env": [{"name": "VRAMSHARE_TICKET", "value": ticket.to_string()}],
        "resources": {"limits": {"vramshare.io/share": "1"}},
    });
    let metadata = json!({"name": ticket["id"], "uid": ticket["id"], "namespace": "ns"});
    let pod: Pod =
        serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [container]}})).unwrap();
    LocalPod::of(&pod, Unit::GiB)
}

pub fn pod(name: &str, request: Request) -> LocalPod {
    pod_with(&ticket(name, request))
}

pub fn reserved(name: &str, card: u32, gib: u64) -> Reservation {
    Reservation::new(name, "ns", Shares::from_iter([(format!("GPU-{card}"), Mib::gib(gib))]), NOW)
}

pub fn started(name: &str, card: u32, gib: u64) -> Reservation {
    Reservation { pod: Some(PodRef { name: name.into(), uid: name.into() }), ..reserved(name, card, gib) }
}
