//! The pods of a training job get distinct cards of one model, close together.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    site::{Site, annotated, manifest, priority},
    support::{gib, merge},
};

fn create(site: &mut Site, name: &str, size: u64, mut patch: Value) {
    merge(&mut patch, json!({"metadata": {"name": name}}));
    let pod = manifest(&[json!({"vramshare.io/gpu-mem": format!("{size}Gi")})], patch);
    site.create(pod, &Value::Null).expect("it is admitted");
}

/// Creates the members `m0`, `m1` and so on, of 2 GiB each.
fn group(site: &mut Site, members: usize, patch: Value) {
    let mut pod =
        annotated(json!({"vramshare.io/group": "g", "vramshare.io/group-size": members.to_string()}));
    merge(&mut pod, patch);
    (0..members).for_each(|n| create(site, &format!("m{n}"), 2, pod.clone()));
    site.pass(3);
}

/// The cards of the pods whose names begin so, as in "a0 a1".
fn cards(site: &Site, prefix: &str) -> String {
    let pods = site.cluster.pods().iter().filter(|pod| pod.name.starts_with(prefix));
    pods.map(|pod| site.card_of(&pod.name)).filter(|card| !card.is_empty()).sorted().join(" ")
}

fn allows(what: &str) -> Value {
    annotated(json!({"vramshare.io/group-allows": what}))
}

fn mixed() -> Site {
    Site::of_models(&[("a", "A100", &[40]), ("b", "L4", &[24]), ("c", "T4", &[16; 2]), ("d", "T4", &[16; 2])])
}

#[test]
fn four_ranks_get_four_cards_of_one_model_under_every_policy() {
    for policy in ["fragmentation", "pack", "spread"] {
        let mut site = mixed();
        group(&mut site, 4, annotated(json!({"vramshare.io/policy": policy})));
        assert_eq!(cards(&site, "m"), "c0 c1 d0 d1", "{policy}");
    }
}

#[test]
fn five_ranks_wait_and_are_told_why_unless_they_may_share_or_mix() {
    let placed = |patch| {
        let mut site = mixed();
        group(&mut site, 5, patch);
        (cards(&site, "m"), site.told.values().join("; "))
    };
    let (none, told) = placed(json!({}));
    assert!(none.is_empty() && told.contains("starts when 5 members fit, and 4 do"), "{told}");
    assert_eq!(placed(allows("mixed-models")).0, "b0 c0 c1 d0 d1");
    assert_eq!(placed(allows("Shared-Cards")).0, "c0 c0 c0 c0 c0");
    let mut pod = annotated(json!({"vramshare.io/group": "g", "vramshare.io/group-size": "2"}));
    merge(&mut pod, allows("sharing"));
    let denial = mixed().denial(manifest(&[json!({"vramshare.io/gpu-mem": "2Gi"})], pod));
    assert!(denial.contains("shared-cards"), "{denial}");
}

#[test]
fn a_group_takes_a_larger_model_only_where_the_smaller_cannot_hold_all_of_it() {
    for (members, expected) in [(2, "b0 b1"), (3, "a0 a1 a2")] {
        let mut site = Site::of_models(&[("a", "A100", &[40; 3]), ("b", "T4", &[16; 2])]);
        group(&mut site, members, json!({}));
        assert_eq!(cards(&site, "m"), expected);
    }
}

#[test]
fn a_group_goes_on_as_few_nodes_as_it_can_though_cards_in_use_have_room() {
    for (members, nodes) in [(2, 1), (4, 1), (6, 2), (7, 3)] {
        let mut site = Site::new(&[("a", &[16]), ("b", &[16; 2]), ("c", &[16; 4]), ("d", &[16])]);
        site.run("other", "a0", gib(8), json!({}));
        group(&mut site, members, json!({}));
        let held = cards(&site, "m");
        assert_eq!(held.split(' ').unique().count(), members, "{held}");
        assert_eq!(held.split(' ').map(|card| &card[..1]).unique().count(), nodes, "{held}");
    }
}

#[test]
fn a_group_gets_the_best_linked_cards_of_the_best_linked_node() {
    let mut site = Site::new(&[("a", &[16; 4]), ("b", &[16; 4])]);
    site.run("other", "a0", gib(8), json!({}));
    site.change("b", |spec| {
        (spec.cards[1].links, spec.cards[3].links) = (vec![0, 0, 0, 9], vec![0, 9, 0, 0]);
    });
    group(&mut site, 2, json!({}));
    assert_eq!(cards(&site, "m"), "b1 b3");
}

#[test]
fn a_member_that_is_replaced_keeps_to_its_groups_model_and_off_its_cards() {
    let mut site = Site::of_models(&[("a", "A100", &[40]), ("b", "T4", &[16; 2])]);
    group(&mut site, 2, json!({}));
    let left = site.card_of("m1");
    site.end("m1");
    site.run("other", &left, gib(16), json!({}));
    create(&mut site, "m2", 2, annotated(json!({"vramshare.io/group": "g", "vramshare.io/group-size": "2"})));
    site.pass(2);
    assert!(!site.runs("m2") && site.told["m2"].contains("keeps to one model, T4"), "{:?}", site.told);
    site.end("other");
    site.pass(2);
    assert_eq!(site.card_of("m2"), left);
}

#[test]
fn a_group_preempts_on_the_one_model_that_can_hold_it() {
    let mut site = Site::of_models(&[("a", "A100", &[16; 2]), ("b", "T4", &[16; 2])]);
    for (name, card, rank) in [("p", "a0", 0), ("q", "a1", 1), ("r", "b0", 9)] {
        site.run(name, card, gib(16), priority(rank));
    }
    group(&mut site, 2, priority(5));
    assert_eq!((site.preempt(), cards(&site, "m")), (vec!["p".into(), "q".into()], "a0 a1".into()));
}

#[test]
fn a_pool_is_asked_for_a_card_for_each_member() {
    for (patch, placeholders) in [(json!({}), 3), (allows("shared-cards"), 1)] {
        let mut site = Site::new(&[]).with_pool(4);
        group(&mut site, 3, patch);
        assert_eq!(site.placeholders().len(), placeholders);
    }
}

#[test]
fn the_pods_of_an_indexed_job_keep_apart_while_there_is_room() {
    let mut site = Site::new(&[("a", &[16; 3])]);
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true});
    for n in 0..4 {
        let annotations = json!({"batch.kubernetes.io/job-completion-index": n.to_string()});
        let metadata = json!({"annotations": annotations, "ownerReferences": [owner]});
        create(&mut site, &format!("m{n}"), 2, json!({"metadata": metadata}));
    }
    site.pass(2);
    let held = cards(&site, "m");
    assert_eq!((held.split(' ').count(), held.split(' ').unique().count()), (4, 3), "{held}");
}

/// What real controllers made; see `tests/cluster/teams/training.rs`. On too few cards, so many of its pods start.
#[test]
fn the_gangs_of_other_projects_start_whole_and_on_distinct_cards() {
    for (file, ranks, on_too_few) in [
        ("jobset", 4, 0),
        ("trainer-coscheduling", 3, 0),
        ("trainer-volcano", 3, 0),
        ("kuberay-coscheduling", 3, 0),
        ("kuberay-volcano", 3, 0),
        ("kuberay-yunikorn", 3, 0),
        // Each replica of two hosts is a gang, and may share its cards with the other.
        ("kuberay-multihost", 4, 2),
        // Ray's workers are independent by default.
        ("kuberay", 3, 2),
    ] {
        let path = format!("{}/../tests/cluster/teams/made/{file}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(path).unwrap();
        let objects = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect_vec();
        let held = |sizes: &[u64]| {
            let mut site = Site::new(&[("a", sizes)]);
            for (n, mut pod) in objects[1..].iter().cloned().enumerate() {
                pod["metadata"]["name"] = format!("p{n}").into();
                site.create(pod, &objects[0]).unwrap();
            }
            site.pass(3);
            cards(&site, "").split_whitespace().map(str::to_owned).collect_vec()
        };
        assert_eq!(held(&vec![2; ranks - 1]).len(), on_too_few, "{file}");
        let on_roomy = held(&vec![16; ranks]);
        let apart = if file == "kuberay-multihost" { 2 } else { ranks };
        assert_eq!((on_roomy.len(), on_roomy.iter().unique().count()), (ranks, apart), "{file}");
    }
}

#[test]
fn kubernetes_own_scheduling_group_is_a_group_if_its_policy_is_gang() {
    for (policy, expected) in [(json!({"gang": {"minCount": 3}}), ""), (json!({"basic": {}}), "a0 a0")] {
        let mut site = Site::new(&[("a", &[16; 2])]);
        for name in ["m0", "m1"] {
            let patch =
                json!({"metadata": {"name": name}, "spec": {"schedulingGroup": {"podGroupName": "g"}}});
            let pod = manifest(&[json!({"vramshare.io/gpu-mem": "2Gi"})], patch);
            site.create(pod, &json!({"spec": {"schedulingPolicy": policy}})).unwrap();
        }
        site.pass(3);
        assert_eq!(cards(&site, "m"), expected);
    }
}
