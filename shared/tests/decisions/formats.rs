//! What the releases have stored, and what a later one may.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Settings,
    admission::strip::strip,
    api::{AgentState, Decoded, GpuNode, PodRef, Request, affinity::Terms, ticket::Ticket},
    cluster::{Cluster, Edit, PodFacts},
    ledger::Arrival,
    placement::{Picker, Reason},
    plan::{Action, Planner},
};

use crate::support::{admitted, at, fixture, fixtures, gib, ledger, merge, node};

fn decode<K>(value: &Value) -> Decoded<K>
where
    Decoded<K>: DeserializeOwned,
{
    serde_json::from_str(&value.to_string()).expect("any object decodes")
}

fn ticket_text(pod: &mut Value) -> &mut Value {
    let containers = vramshare_shared::admission::strip::containers(pod);
    let mut variables = containers.filter_map(|container| container["env"].as_array_mut()).flatten();
    &mut variables.find(|variable| variable["name"] == "VRAMSHARE_TICKET").expect("it has a ticket")["value"]
}

fn reason(cluster: &Cluster, pod: &PodFacts, node: &str) -> Option<Reason> {
    Picker::new(cluster, pod, at(0))?.check(cluster.node(node)?).err()
}

#[test]
fn the_released_ledgers_open_whole() {
    assert!(fixtures("gpunode-").len() >= 4);
    for (name, stored) in fixtures("gpunode-") {
        let Decoded { object, problem } = decode::<GpuNode>(&stored);
        assert_eq!(problem, None, "{name}");
        let spec = &object.spec;
        let unknown = spec
            .cards
            .iter()
            .map(|card| &card.unknown)
            .chain(spec.reservations.iter().map(|held| &held.unknown))
            .chain(spec.claims.iter().map(|claim| &claim.unknown));
        assert!(unknown.chain([&spec.unknown, &spec.agent.unknown]).all(|fields| fields.is_empty()));
        let written = json!(object.sealed());
        assert_eq!((&written["spec"], &written["status"]), (&stored["spec"], &stored["status"]));
    }
}

#[test]
fn the_released_tickets_open_whole_and_their_terms_are_todays() {
    assert!(fixtures("pod-").len() >= 8);
    for (name, mut stored) in fixtures("pod-") {
        let mut text: Value =
            serde_json::from_str(ticket_text(&mut stored.clone()).as_str().unwrap()).unwrap();
        let spec = decode::<Pod>(&stored).object.spec.unwrap();
        let ticket = Ticket::of(&spec).unwrap();
        text["version"] = 1.into();
        assert_eq!(json!(ticket), text, "{name}");
        let from_terms = Terms::of(&spec);
        assert_eq!(
            from_terms,
            ticket.terms.invited.then(|| (ticket.id.clone(), ticket.terms.clone())),
            "{name}"
        );

        let affinity = stored["spec"]["affinity"].clone();
        strip(&mut stored).unwrap();
        assert!(!stored["spec"]["affinity"].to_string().contains("vramshare.io"), "{name}");
        ticket.terms.add_to(&mut stored["spec"], &ticket.id);
        assert_eq!(stored["spec"]["affinity"], affinity, "{name}");
    }
}

#[test]
fn the_charts_crd_is_the_types() {
    let chart: Value =
        serde_saphyr::from_str(include_str!("../../../deploy/chart/crds/gpunodes.yaml")).unwrap();
    assert!(
        chart == json!(GpuNode::definition()),
        "run `vramshare-webhook --print-crd`, and save that in the chart"
    );
}

#[test]
fn a_newer_releases_fields_and_values_survive_the_webhooks_write_and_the_agents_start() {
    let mut stored = fixture("gpunode-a");
    for place in ["", "/agent", "/cards/0", "/reservations/1", "/reservations/2"] {
        stored["spec"].pointer_mut(place).unwrap()["future"] = json!({"at": place});
    }
    stored["spec"]["agent"]["state"] = "Hibernating".into();
    merge(&mut stored["spec"]["cards"][0], json!({"fault": "too hot", "faultReason": "Heat"}));
    stored["spec"]["reservations"][1]["violation"]["kind"] = "OverCompute".into();
    let (mut cluster, read) = (Cluster::default(), decode::<GpuNode>(&stored));
    assert!(matches!(read.object.spec.agent.state, AgentState::Unknown(_)) && read.problem.is_none());
    let unstarted = read.object.spec.reservations[2].id.clone();

    let mut spec = read.object.spec.clone();
    spec.cards[0].fault = None;
    let pod = PodRef { name: "p".into(), uid: "u".into() };
    let arrival = Arrival {
        id: Some(unstarted.clone()),
        namespace: "default".into(),
        pod,
        request: gib(1),
        hint: vec![],
    };
    assert_eq!(json!(spec.start_reserved(&arrival).unwrap())["future"], json!({"at": "/reservations/2"}));

    cluster.apply_decoded_ledger(read);
    let written = cluster.prepare("a", &[Edit::Drop { id: unstarted }], at(0)).ledger.unwrap();
    stored["spec"]["reservations"].as_array_mut().unwrap().pop();
    assert_eq!(json!(written)["spec"], stored["spec"]);
}

#[test]
fn a_ledger_that_cannot_be_read_closes_its_own_node_and_is_not_written() {
    let mut cluster = Cluster::default();
    for name in ["bad", "new", "sound"] {
        let mut stored = json!(ledger(name, &[16, 16]));
        match name {
            "bad" => stored["spec"]["cards"][0]["index"] = 4_294_967_296_u64.into(),
            "new" => stored["spec"]["agent"]["state"] = "Hibernating".into(),
            _ => {}
        }
        stored["spec"]["reservations"] =
            json!([{"id": name, "namespace": "ns", "cards": {"x": 1}, "at": at(0)}]);
        cluster.apply_node(&node(name, json!({})));
        cluster.apply_decoded_ledger(decode(&stored));
    }
    assert!(
        cluster.node("bad").unwrap().ledger_problem.as_ref().unwrap().starts_with("spec.cards[0].index: ")
    );
    let pod = PodFacts::of(&admitted("p", gib(4), None, Mib::gib(4)));
    assert_eq!(reason(&cluster, &pod, "bad"), Some(Reason::UnreadableLedger));
    assert!(reason(&cluster, &pod, "new").unwrap().to_string().contains("state \"Hibernating\""));
    assert_eq!(reason(&cluster, &pod, "sound"), None);
    assert_eq!(cluster.holders("bad"), ["bad"]);
    assert!(cluster.prepare("bad", &[Edit::Drop { id: "bad".into() }], at(0)).ledger.is_none());
}

#[test]
fn a_pod_that_requires_a_feature_goes_only_where_the_agent_has_it() {
    let mut cluster = Cluster::default();
    for name in ["new", "old"] {
        let mut stored = ledger(name, &[16]);
        stored.spec.agent.features.extend((name == "new").then(|| "memory-cap".into()));
        cluster.apply_node(&node(name, json!({})));
        cluster.apply_ledger(stored);
    }
    let request = Request { requires: ["memory-cap".into()].into(), ..gib(4) };
    let pod = Arc::new(PodFacts::of(&admitted("p", request, None, Mib::gib(4))));
    assert_eq!(
        ["new", "old"].map(|node| reason(&cluster, &pod, node)),
        [None, Some(Reason::AgentLacks("memory-cap".into()))]
    );
}

#[test]
fn a_pod_whose_ticket_cannot_be_read_keeps_its_id_its_invitation_and_its_memory() {
    let newer = |patch| {
        let mut text: Value =
            serde_json::from_str(ticket_text(&mut fixture("pod-invited")).as_str().unwrap()).unwrap();
        merge(&mut text, patch);
        text.to_string()
    };
    let sound = PodFacts::of(&decode(&fixture("pod-invited")).object);
    let (id, charged) = (sound.id().unwrap(), sound.sharing.as_ref().unwrap().charged);
    for text in [newer(json!({"version": 2})), newer(json!({"request": {"policy": "newest"}})), "{".into()] {
        let mut stored = fixture("pod-invited");
        *ticket_text(&mut stored) = text.into();
        let pod = PodFacts::of(&decode(&stored).object);
        let request = &pod.sharing.as_ref().unwrap().request;
        assert!(pod.has_unreadable_ticket && pod.id() == Some(id));
        assert_eq!(request.amount.on(Mib::ZERO) * request.cards.into(), charged);

        let mut cluster = Cluster::default();
        cluster.apply_node(&node("a", json!({})));
        cluster.apply_decoded_ledger(decode(&fixture("gpunode-a")));
        cluster.apply_pod(pod);
        let invites = |action: &Action| matches!(action, Action::PatchNode { labels, .. } if labels[&format!("invited.vramshare.io/{id}")].is_some());
        assert!(Planner::default().pass(&mut cluster, &Settings::default(), at(0)).iter().any(invites));

        stored["spec"]["nodeName"].take();
        assert_eq!(
            reason(&cluster, &PodFacts::of(&decode(&stored).object), "a"),
            Some(Reason::UnreadableTicket)
        );
    }
}

#[test]
fn a_time_out_of_range_costs_nothing_else_of_the_pod() {
    let mut stored = fixture("pod-reserved");
    stored["metadata"]["managedFields"][0]["time"] = "9999-12-31T23:59:59Z".into();
    assert_eq!(decode::<Pod>(&stored).problem, None, "it is not read at all");

    // Any user can do this, with a long enough grace period.
    stored["metadata"]["deletionTimestamp"] = "12026-01-01T00:00:00Z".into();
    let Decoded { object, problem } = decode::<Pod>(&stored);
    assert!(problem.unwrap().starts_with("metadata.deletionTimestamp: "));
    let pod = PodFacts::of(&object);
    assert!(pod.terminating && pod.name == "reserved" && pod.sharing.unwrap().charged == Mib::gib(4));
}

#[test]
fn only_a_cards_reason_makes_it_a_failure_whatever_its_words_are() {
    let has_failed = |reason: Option<&str>| {
        let mut stored = fixture("gpunode-a");
        merge(&mut stored["spec"]["cards"][0], json!({"fault": "newly worded", "faultReason": reason}));
        let card = decode::<GpuNode>(&stored).object.spec.cards.remove(0);
        assert!(card.fault.is_some());
        card.failure().is_some()
    };
    let reasons = [Some("Lost"), Some("Unhealthy"), Some("Excluded"), Some("MigMode"), Some("Newer"), None];
    assert_eq!(reasons.map(has_failed), [true, true, false, false, false, false]);
}
