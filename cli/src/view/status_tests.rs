use vramshare_shared::{
    Timestamp,
    api::{AgentState, Card, GpuNode, GpuNodeSpec, PodRef, Reservation, Shares},
    usage::{CardUsage, NodeUsage, PodUsage},
};

use vramshare_shared::api::{Fault, FaultReason};

use super::*;

/// Eight cards, each with one pod that has booked 100 GiB. The first pod uses `used`, and the others half of that.
fn node(number: usize, used: Mib, edit: impl FnOnce(&mut GpuNodeSpec)) -> NodeView {
    let (mut spec, mut usage) = (GpuNodeSpec::default(), NodeUsage::default());
    spec.agent.state = AgentState::Serving;
    for index in 0..8 {
        let (uuid, name) = (format!("GPU-{number}-{index}"), format!("llm-{index}"));
        let model = ["NVIDIA H200", "NVIDIA RTX PRO 6000 Blackwell Server Edition"][number % 2].into();
        spec.cards.push(Card {
            uuid: uuid.clone(),
            index,
            model,
            capacity_mib: Mib::gib(140),
            ..Card::default()
        });
        let mut held = Reservation::new(
            &name,
            "ml",
            Shares::from_iter([(uuid.clone(), Mib::gib(100))]),
            Timestamp::UNIX_EPOCH,
        );
        held.pod = Some(PodRef { name: name.clone(), uid: name.clone() });
        spec.reservations.push(held);
        let used_mib = if index == 0 { used } else { Mib::new(used.get() / 2) };
        let pod = PodUsage {
            namespace: "ml".into(),
            uid: name.clone(),
            name,
            used_mib: Some(used_mib),
            ..Default::default()
        };
        let reading = CardUsage {
            read_at: Timestamp::UNIX_EPOCH,
            used_mib,
            outside_mib: Mib::ZERO,
            others: Vec::new(),
            pods: Some(vec![pod]),
            utilization: Some(100),
            activity: Default::default(),
        };
        usage.cards.insert(uuid, reading);
    }
    edit(&mut spec);
    NodeView::of(
        &GpuNode::new(&format!("ip-192-168-100-{number}.ap-southeast-2.compute.internal"), spec),
        None,
        Some(&usage),
    )
}

fn fleet() -> Status {
    let nodes = (0..1000).map(|number| match number {
        17 => node(number, Mib::gib(80), |spec| {
            spec.cards[3].fault = Some(Fault::new(FaultReason::Unhealthy, "Xid 79"))
        }),
        400 => node(number, Mib::gib(120), |spec| _ = spec.cordoned.insert("GPU-400-1".into())),
        _ => node(number, Mib::gib(80), |_| {}),
    });
    let waiting = (0..300).map(|number| Waiter {
        namespace: "ml".into(),
        name: format!("trainer-{number}"),
        request: "60 GiB on one card".into(),
        since: Timestamp::UNIX_EPOCH,
        why: None,
    });
    Status { nodes: nodes.collect(), waiting: waiting.collect(), ..Default::default() }
}

fn shown(status: &Status, is_full: bool) -> String {
    let mut page = Page::new(80, false);
    render(status, is_full, false, &mut page);
    assert_eq!(page.text.lines().find(|line| line.chars().count() > 80), None);
    page.text
}

#[test]
fn a_thousand_nodes_fit_a_screen_that_still_names_what_is_wrong() {
    let text = shown(&fleet(), false);
    println!("{text}");
    assert!(text.lines().count() <= 40);
    for wanted in [
        "Needing attention: 2 nodes",
        "Xid 79",
        "ml/llm-0: 100 GiB booked, 120 GiB used: over its share",
        "1000 nodes, 8000 cards: 800000.0 of 1120000.0 GiB booked (71%), 300 pods waiting",
        "and 295 more",
    ] {
        assert!(text.contains(wanted), "{wanted}");
    }
}

#[test]
fn the_full_list_has_every_card_within_80_columns() {
    assert_eq!(shown(&fleet(), true).matches(" 140.0  █").count(), 8000);
}

#[test]
fn a_card_without_a_reading_shows_no_usage_rather_than_none_used() {
    let mut node = node(0, Mib::gib(80), |_| {});
    node.cards[0].used_mib = None;
    let text = shown(&Status { nodes: vec![node], ..Status::default() }, false);
    let first = text.lines().nth(2).unwrap().split_whitespace().collect_vec();
    assert_eq!(first, ["0", "H200", "140.0", "███████░░░", "100.0", "-", "1", "ok"]);
}
