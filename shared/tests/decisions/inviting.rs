//! When the pods that have waited get their invitations.

use serde_json::json;
use vramshare_shared::{
    api::{Group, Request},
    names::label,
    plan::Action,
    steering::Outage,
};

use crate::{
    site::Site,
    support::{at, gib, relabel},
};

/// Node `a`, on which pods have reservations from second 0, in the order given. A name that ends in a digit is that of a group's member.
fn reserved(names: &[&str]) -> Site {
    let mut site = Site::new(&[("a", &[40])]);
    let group_of = |name: &str| name.strip_suffix(char::is_numeric).map(str::to_owned);
    for name in names {
        let size = names.iter().filter(|other| group_of(other) == group_of(name)).count() as u32;
        let group = group_of(name).map(|it| Group { distinct_cards: false, ..Group::new(&it, size) });
        let request = Request { group, ..gib(1) };
        site.reserve(name, "a0", &request);
        site.wait(name, request, json!({}));
    }
    site
}

/// The pods that three passes at `second` invite, with spaces between them. Each write lands, but those to pods only if they may.
fn invited(site: &mut Site, second: i64, may_annotate: bool) -> String {
    let mut new = Vec::new();
    for _ in 0..3 {
        for action in site.planner.pass(&mut site.cluster, &site.settings, at(second)) {
            match action {
                Action::PatchPod(patch) if may_annotate && patch.annotations.is_some() => {
                    let labels = json!({label::RESERVATION: patch.pod.id()});
                    let metadata = json!({"annotations": patch.annotations, "labels": labels});
                    site.patch(&patch.pod.name, json!({"metadata": metadata}));
                }
                Action::PatchNode { labels, .. } => {
                    let invited = labels.iter().filter(|(_, value)| value.is_some());
                    let prefix = label::invited("");
                    new.extend(invited.filter_map(|(key, _)| Some(key.strip_prefix(&prefix)?.to_owned())));
                    relabel(&mut site.cluster, "a", labels);
                }
                _ => {}
            }
        }
    }
    new.join(" ")
}

fn bind(site: &mut Site, name: &str, second: i64) {
    let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": at(second)});
    site.patch(name, json!({"spec": {"nodeName": "a"}, "status": {"conditions": [scheduled]}}));
}

#[test]
fn a_backlog_is_invited_as_fast_as_the_kubelet_takes_it_on() {
    let mut site = reserved(&["a", "b", "c", "d", "e", "f", "g"]);
    assert_eq!(invited(&mut site, 0, true), "a b c d");
    ["a", "b", "c", "d"].into_iter().for_each(|name| bind(&mut site, name, 0));
    assert_eq!(invited(&mut site, 5, true), "");
    for name in ["a", "b"] {
        site.patch(name, json!({"status": {"startTime": at(5)}}));
    }
    assert_eq!(invited(&mut site, 5, true), "e f");
    assert_eq!(invited(&mut site, 10, true), "g");
}

#[test]
fn pods_that_the_scheduler_does_not_bind_hold_the_rest_up_only_for_a_moment() {
    let mut site = reserved(&["a", "b", "c", "d", "e"]);
    assert_eq!([0, 1, 2].map(|second| invited(&mut site, second, true)), ["a b c d", "", "e"]);
}

#[test]
fn a_group_is_invited_as_one_and_is_not_overtaken() {
    let mut site = reserved(&["a", "g1", "b", "g2", "g3", "g4", "g5"]);
    assert_eq!([0, 2, 4].map(|second| invited(&mut site, second, true)), ["a", "g1 g2 g3 g4 g5", "b"]);
}

#[test]
fn a_new_leader_annotates_before_it_invites_however_old_the_reservation_is() {
    let mut site = reserved(&["a"]);
    assert_eq!(invited(&mut site, 30, false), "");
    assert_eq!(invited(&mut site, 31, true), "a");
}

#[test]
fn a_pod_that_cannot_be_annotated_is_invited_in_the_end() {
    let mut site = reserved(&["a"]);
    assert_eq!([30, 39, 40].map(|second| invited(&mut site, second, false)), ["", "", "a"]);
}

#[test]
fn an_outage_does_not_use_up_the_time_for_annotating() {
    let mut site = reserved(&["a"]);
    assert_eq!(invited(&mut site, 0, false), "");
    let mut outage = Outage::default();
    outage.note_failure(at(20));
    site.planner.set_outage(outage);
    assert_eq!([21, 30].map(|second| invited(&mut site, second, false)), ["", "a"]);
}
