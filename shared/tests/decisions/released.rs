//! A program that uses the paths of the first release.

use serde_json::json;
use vramshare_shared::{
    Mib, Settings, Unit, admit,
    cluster::{Appetite, Cluster},
    ledger::Reservation,
    mirror::{self, Mirror},
    restore::{self, REQUIRED},
    sketch::{self, NodeSketch},
    ticket::{Steering, Ticket},
};

use crate::support::{admitted, at, gib};

#[test]
fn moved_items_are_still_where_they_were_released() {
    let (mut cluster, cards) = (Cluster::default(), vec![("T4".into(), Mib::gib(16))]);
    let node = NodeSketch { name: "a".into(), cpu_milli: 1000, memory: Mib::gib(8), max_pods: 10, cards };
    node.add_to(&mut cluster);
    let pod = sketch::pod("id", Default::default(), Some(gib(4)));
    let Ok(admit::Decision::Reserve(placement)) =
        admit::decide(&cluster, &pod, &Settings::default(), at(0), None)
    else {
        panic!("it fits");
    };
    let held = Reservation::new("id", "ns", placement.cards.clone(), at(0));
    let annotations: Mirror = mirror::of("a", &node.ledger().spec.cards, &held, Unit::GiB);
    assert_eq!(annotations.len(), mirror::KEYS.len());
    sketch::settle(&mut cluster, pod, &placement);
    assert_ne!(*cluster.appetite(), Appetite::default());

    let (_, ticket): (_, Option<Ticket>) =
        restore::restore(&mut json!(admitted("p", gib(4), None, Mib::gib(4)))).unwrap();
    assert_eq!(ticket.unwrap().steering, Steering { pin: None, invited: true, open: true });
    assert!(REQUIRED.starts_with("required") && !restore::has_rules(&json!({})));
}
