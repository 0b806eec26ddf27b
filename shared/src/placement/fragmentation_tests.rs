use jiff::Timestamp;
use proptest::prelude::*;

use crate::{
    Fraction, Mib,
    api::{Amount, ModelPattern, Policy, Request},
    cluster::{Cluster, PodFacts, Resources},
    ledger::{Placement, Room},
    placement::{Picker, host_for},
    synthetic::{self, SyntheticNode},
};

/// Nodes of 32 cores, and the pods put on them so far.
#[derive(Default)]
struct Farm {
    cluster: Cluster,
    pods: usize,
}

fn gib(size: u64) -> Request {
    Request::of(Amount::Memory(Mib::gib(size)))
}

fn whole(cards: u8) -> Request {
    Request { cards, ..Request::of(Amount::Whole) }
}

fn cores(count: u64) -> Resources {
    Resources { cpu_milli: count * 1000, ..Default::default() }
}

impl Farm {
    fn node(mut self, name: &str, model: &str, cards: &[u64]) -> Self {
        let cards = cards.iter().map(|size| (model.to_owned(), Mib::gib(*size))).collect();
        let node = SyntheticNode {
            name: name.into(),
            cpu_milli: 32_000,
            memory: Mib::gib(128),
            max_pods: 110,
            cards,
        };
        node.add_to(&mut self.cluster);
        self
    }

    fn pod(&mut self, resources: Resources, request: Option<Request>) -> PodFacts {
        self.pods += 1;
        synthetic::pod(&self.pods.to_string(), resources, request)
    }

    fn put(&mut self, node: &str, card: usize, request: Request, resources: Resources) {
        let cards = self.cluster.node(node).unwrap().spec().unwrap().shares(&[card], request.amount);
        let pod = self.pod(resources, Some(request));
        synthetic::settle(&mut self.cluster, pod, &Placement { node: node.into(), cards });
    }

    fn put_plain(&mut self, node: &str, resources: Resources, is_daemon: bool) {
        let pod = PodFacts { is_daemon, node: Some(node.into()), ..self.pod(resources, None) };
        self.cluster.apply_pod(pod);
    }

    fn wait(&mut self, request: Request) {
        let pod = self.pod(cores(0), Some(request));
        self.cluster.apply_pod(pod);
    }

    /// Places a pod by the policy, and returns its first card as `node/index`.
    fn place_with(&mut self, request: Request, resources: Resources) -> Option<String> {
        let pod = self.pod(resources, Some(request));
        let picker = Picker::new(&self.cluster, &pod, Timestamp::UNIX_EPOCH)?;
        let placement = picker.pick(Policy::Fragmentation, None)?;
        let card = self.cluster.node(&placement.node)?.spec()?.card(placement.cards.keys().next()?)?.index;
        synthetic::settle(&mut self.cluster, pod, &placement);
        Some(format!("{}/{card}", placement.node))
    }

    fn place(&mut self, request: Request) -> String {
        self.place_with(request, cores(0)).unwrap()
    }

    fn rooms(&self) -> Vec<Room> {
        self.cluster.nodes().flat_map(|node| node.rooms.clone()).collect()
    }
}

fn two_nodes() -> Farm {
    Farm::default().node("a", "T4", &[16, 16]).node("b", "T4", &[16, 16])
}

#[test]
fn small_pods_fill_one_card_and_then_one_node() {
    let mut farm = two_nodes();
    let places: Vec<_> = (0..6).map(|_| farm.place(gib(3))).collect();
    assert_eq!(places, ["a/0", "a/0", "a/0", "a/0", "a/0", "a/1"]);
    assert_eq!(farm.place(whole(2)), "b/0");
}

#[test]
fn with_an_empty_mix_the_smallest_card_that_fits_is_taken() {
    let farm = || Farm::default().node("a", "A100", &[80]).node("b", "A10", &[24]).node("c", "T4", &[16]);
    assert_eq!(farm().place(gib(4)), "c/0");
    assert_eq!(farm().place(gib(20)), "b/0");
    assert_eq!(farm().place(whole(1)), "c/0");
}

#[test]
fn a_whole_card_pod_leaves_the_large_card_to_others() {
    let mut farm = Farm::default().node("a", "A100", &[80]).node("b", "T4", &[16]);
    farm.wait(gib(3));
    assert_eq!(farm.place(whole(1)), "b/0");
}

#[test]
fn a_gap_that_suits_the_usual_pod_is_kept_where_best_fit_would_spoil_it() {
    let mut farm = two_nodes();
    farm.put("a", 0, gib(8), cores(0));
    farm.put("b", 0, gib(5), cores(0));
    farm.put("b", 1, gib(8), cores(0));
    assert_eq!(farm.place(gib(3)), "b/0");
    for _ in 0..3 {
        assert_ne!(farm.place(gib(8)), "a/1");
    }
}

#[test]
fn where_idle_cards_are_plenty_one_is_opened_before_a_gap_that_will_be_filled_is_spoiled() {
    for (nodes, place) in [(2, "0/0"), (10, "0/1")] {
        let mut farm = (0..nodes).fold(Farm::default(), |farm, n| farm.node(&n.to_string(), "T4", &[16; 8]));
        farm.put("0", 0, gib(8), cores(0));
        [8, 11, 8, 11].into_iter().for_each(|size| farm.wait(gib(size)));
        assert_eq!(farm.place(gib(5)), place);
    }
}

#[test]
fn idle_cards_that_the_pod_cannot_take_do_not_make_its_own_plenty() {
    let farm = Farm::default().node("a", "A100", &[16, 16]);
    let mut farm = (0..10).fold(farm, |farm, n| farm.node(&n.to_string(), "T4", &[16; 8]));
    farm.put("a", 0, gib(8), cores(0));
    [8, 11, 8, 11].into_iter().for_each(|size| farm.wait(gib(size)));
    let mut request = gib(5);
    request.selector.models.extend(ModelPattern::words("A100"));
    assert_eq!(farm.place(request), "a/0");
}

#[test]
fn among_very_many_nodes_the_few_that_can_take_the_pod_are_still_compared() {
    let mut farm = (0..4000).fold(Farm::default(), |farm, n| farm.node(&format!("{n:04}"), "T4", &[16]));
    for n in (0..4000).filter(|n| !(2000..2010).contains(n)) {
        farm.put_plain(&format!("{n:04}"), cores(32), false);
    }
    farm.put("2005", 0, gib(8), cores(0));
    // Each workload's search begins at another node.
    for owner in 0..8 {
        let pod = PodFacts { owner: owner.to_string(), ..farm.pod(cores(1), Some(gib(4))) };
        let picker = Picker::new(&farm.cluster, &pod, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(picker.pick(Policy::Pack, None).unwrap().node, "2005");
    }
}

#[test]
fn among_very_many_nodes_the_only_card_in_use_or_with_room_is_still_found() {
    let mut farm = (0..4000).fold(Farm::default(), |farm, n| farm.node(&format!("{n:04}"), "T4", &[16]));
    (0..3990)
        .for_each(|n| farm.put(&format!("{n:04}"), 0, gib(if n % 1000 == 999 { 8 } else { 14 }), cores(0)));
    let mut places = [(); 3].map(|()| farm.place(gib(8)));
    places.sort();
    assert_eq!(places, ["0999/0", "1999/0", "2999/0"]);
    assert!(farm.place(gib(1)).as_str() < "3990");
}

#[test]
fn a_fraction_is_weighed_at_its_size_on_each_card() {
    let half = || Request::of(Amount::Fraction(Fraction::from_millionths(500_000).unwrap()));
    let mut farm = Farm::default().node("a", "T4", &[16]).node("b", "A100", &[80, 80]);
    farm.put("a", 0, half(), cores(0));
    farm.put("a", 0, half(), cores(0));
    farm.put("b", 0, half(), cores(0));
    farm.put("b", 1, gib(50), cores(0));
    // The 30 GiB on the last card are the only gap that is of no use to a half.
    assert_eq!(farm.place(gib(4)), "b/1");
}

#[test]
fn the_model_that_waiting_pods_insist_on_is_left_to_them() {
    let mut farm = Farm::default().node("a", "V100", &[16, 16]).node("b", "T4", &[16, 16]);
    let mut picky = whole(1);
    picky.selector.models.extend(ModelPattern::words("V100"));
    farm.wait(picky);
    assert_eq!(farm.place(whole(1)), "b/0");
}

#[test]
fn pairs_of_cards_are_kept_for_pods_that_take_two() {
    let mut farm = Farm::default().node("a", "T4", &[16, 16]).node("b", "T4", &[16, 16, 16]);
    farm.wait(whole(2));
    assert_eq!(farm.place(whole(1)), "b/0");
}

#[test]
fn a_pod_that_needs_much_cpu_does_not_starve_the_cards_beside_it() {
    let mut farm = Farm::default().node("a", "T4", &[16; 4]).node("b", "T4", &[16; 4]);
    farm.put("a", 0, whole(1), cores(8));
    farm.put("b", 0, whole(1), cores(1));
    assert_eq!(farm.place_with(whole(1), cores(24)).unwrap(), "b/1");
    assert_eq!(host_for(&farm.cluster, &cores(4), Policy::Fragmentation).unwrap().name, "a");
    assert!(host_for(&farm.cluster, &cores(25), Policy::Fragmentation).is_none());
}

#[test]
fn daemons_and_the_pods_of_cpu_nodes_do_not_make_pods_look_hungry() {
    let mut farm = two_nodes().node("cpu", "", &[]);
    farm.put_plain("a", cores(20), true);
    farm.put_plain("b", cores(20), true);
    farm.put_plain("cpu", cores(30), false);
    assert_eq!([farm.place(whole(1)), farm.place(whole(1))], ["a/0", "a/1"]);
    assert_eq!(farm.cluster.request_totals().gpu_per_cpu_and_memory(), [None, None]);
}

#[test]
fn what_was_learnt_is_forgotten_with_the_pods() {
    let mut farm = two_nodes();
    farm.put("a", 0, gib(4), cores(2));
    assert_eq!(farm.cluster.request_totals().gpu_per_cpu_and_memory(), [Some(4096.0 / 2000.0), None]);
    assert_eq!(farm.cluster.pods().mix().commonest(9).len(), 1);
    farm.cluster.remove_pod("1");
    farm.cluster.remove_ledger("a");
    assert_eq!(*farm.cluster.request_totals(), Default::default());
    assert!(farm.cluster.pods().mix().commonest(9).is_empty());
}

proptest! {
    #[test]
    fn an_idle_card_is_opened_only_when_no_card_in_use_that_is_as_small_has_room(
        pods in prop::collection::vec((1..=20u64, 0..=1u64), 1..24),
    ) {
        let mut farm = Farm::default().node("a", "T4", &[16, 16]).node("b", "A10", &[24, 24]);
        let idle = |farm: &Farm| farm.rooms().iter().filter(|card| card.idle).count();
        for (size, cpu) in pods {
            let fitting: Vec<_> = farm.rooms().into_iter().filter(|card| card.free >= Mib::gib(size)).collect();
            let before = idle(&farm);
            prop_assert_eq!(farm.place_with(gib(size), cores(cpu)).is_some(), !fitting.is_empty());
            let smallest = fitting.iter().map(|card| card.capacity).min();
            if fitting.iter().any(|card| !card.idle && Some(card.capacity) == smallest) {
                prop_assert_eq!(idle(&farm), before);
            }
        }
    }
}
