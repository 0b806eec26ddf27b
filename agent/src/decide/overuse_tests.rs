//! The first of two cards of 16 GiB, read every 2 s.

use super::*;
use crate::decide::testing::{gib, pod, started, state};

const GRACE: SignedDuration = SignedDuration::from_secs(60);

struct Node {
    state: State,
    spec: GpuNodeSpec,
    now: Timestamp,
    /// MiB that processes of no pod hold.
    of_nobody: u64,
}

impl Node {
    /// These pods have booked so many GiB. `stray` has no share.
    fn new(bookings: &[(&str, u64)]) -> Self {
        let stray = LocalPod { wants: None, asks_for_devices: false, ..pod("stray", gib(1)) };
        let mut state = state(bookings.iter().map(|(name, size)| pod(name, gib(*size))).chain([stray]));
        state.given_by_others = Some(Default::default());
        let reservations = bookings.iter().map(|(name, size)| started(name, 0, *size)).collect();
        let spec = GpuNodeSpec {
            cards: state.shared_cards().cloned().collect(),
            reservations,
            ..Default::default()
        };
        Self { state, spec, now: Timestamp::UNIX_EPOCH, of_nobody: 0 }
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut LocalPod)) {
        let mut pod = self.state.pods.get(name).unwrap().clone();
        edit(&mut pod);
        self.state.pods.observe(pod);
    }

    /// Each pod has one process of so many MiB, which the cap holds if the pod's name says so. Returns the shortfall and
    /// who is named.
    fn read(&mut self, times: usize, used: &[(&str, u64)]) -> (u64, Vec<String>) {
        let users = used.iter().map(|&(name, mib)| PodUsage {
            namespace: "ns".into(),
            name: name.into(),
            uid: name.into(),
            used_mib: Some(Mib::new(mib)),
            loan_mib: Mib::ZERO,
            processes: 1,
            capped_processes: (name == "capped").into(),
        });
        let (others, pods): (Vec<_>, _) = users.partition(|pod| pod.name == "stray");
        let outside_mib =
            others.iter().filter_map(|pod| pod.used_mib).sum::<Mib>() + Mib::new(self.of_nobody);
        for _ in 0..times {
            self.now += SignedDuration::from_secs(2);
            let (pods, others) = (Some(pods.clone()), others.clone());
            let (used_mib, utilization, activity) = Default::default();
            let usage =
                CardUsage { read_at: self.now, used_mib, outside_mib, pods, others, utilization, activity };
            self.state.usage.record([("GPU-0".into(), usage)].into(), &self.spec.started().collect_vec());
            note(&mut self.spec, &self.state, GRACE, self.now);
        }
        self.named()
    }

    fn named(&self) -> (u64, Vec<String>) {
        (self.spec.cards[0].short_mib.get(), self.spec.offenders().map(|it| it.pod.name.clone()).collect())
    }

    fn told(&self) -> Vec<String> {
        let losses = losses(&self.spec, &self.spec.cards[0], &self.state, self.now);
        losses.map(|(held, message)| format!("{}: {message}", held.id)).collect()
    }
}

#[test]
fn use_that_takes_nobodys_memory_is_named_after_an_unbroken_grace_period_of_fresh_readings() {
    let (mut node, used) = (Node::new(&[("greedy", 1), ("neighbour", 4)]), [("greedy", 12288)]);
    assert_eq!(node.read(30, &used), (0, vec![]));
    node.state.usage.record(Default::default(), &[]);
    assert_eq!(node.read(30, &used), (0, vec![]), "the missing reading starts the grace period again");
    assert_eq!(node.read(1, &used), (0, vec!["greedy".into()]));
    let written = node.spec.clone();
    node.read(5, &[("greedy", 12000)]);
    assert_eq!(node.spec, written, "it is not written again");
    note(&mut node.spec, &node.state, GRACE, node.now + SignedDuration::from_secs(15));
    assert_eq!(node.named(), (0, vec![]), "the reading is stale");
}

#[test]
fn use_that_cuts_into_a_booking_is_named_at_the_second_reading_and_the_loser_is_told_who_has_it() {
    let mut node = Node::new(&[("greedy", 1), ("neighbour", 12), ("full", 1)]);
    let used = [("greedy", 9216), ("stray", 1024), ("neighbour", 1024), ("full", 1024)];
    assert_eq!(node.read(1, &used), (0, vec![]));
    assert_eq!(node.read(1, &used), (7168, vec!["greedy".into(), "stray".into()]));
    assert_eq!(
        node.told(),
        [
            "neighbour: up to 7 GiB of the pod's share of card 0 is held by pod ns/greedy (9 GiB used, 1 GiB booked), \
          pod ns/stray (1 GiB used, 0 MiB booked)"
        ]
    );
    assert_eq!(node.read(1, &used[1..]), (0, vec![]), "the stray alone fits into what nobody has booked");
}

#[test]
fn what_a_pod_held_until_it_went_is_not_blamed_on_those_that_stay() {
    let used = [("stray", 8000), ("greedy", 2000)];
    let short = || {
        let mut node = Node::new(&[("greedy", 1), ("neighbour", 12)]);
        assert_eq!(node.read(2, &used), (5952, vec!["greedy".into(), "stray".into()]));
        node
    };
    // The pod has gone before the next reading.
    let mut node = short();
    node.state.pods = crate::decide::testing::state([pod("greedy", gib(1)), pod("neighbour", gib(12))]).pods;
    note(&mut node.spec, &node.state, GRACE, node.now);
    assert_eq!(node.named(), (0, vec![]));

    // Its process ends during a reading, which then cannot tell whose the memory is.
    let mut node = short();
    node.of_nobody = 8000;
    assert_eq!(node.read(1, &used[1..]), (0, vec![]));
}

#[test]
fn a_capped_pod_may_pass_its_share_by_what_the_proof_tolerates() {
    let mut node = Node::new(&[("capped", 8), ("neighbour", 8)]);
    assert_eq!(node.read(40, &[("capped", 8192 + 16)]), (0, vec![]));
    assert_eq!(node.read(2, &[("capped", 8192 + 17)]), (64, vec!["capped".into()]));
}

#[test]
fn a_pod_that_is_ending_or_has_not_started_loses_nothing() {
    let (mut node, used) = (Node::new(&[("greedy", 1), ("neighbour", 15)]), [("greedy", 9216)]);
    node.edit("neighbour", |pod| pod.is_terminating = true);
    assert_eq!(node.read(3, &used), (0, vec![]));
    node.edit("neighbour", |pod| pod.is_terminating = false);
    node.spec.reservations[1].pod = None;
    assert_eq!(node.read(3, &used), (0, vec![]));
}

#[test]
fn a_process_of_no_pod_is_blamed_on_nobody_and_the_headroom_absorbs_it() {
    let mut node = Node::new(&[("a", 8), ("b", 8)]);
    node.of_nobody = 200;
    assert_eq!(node.read(3, &[("a", 8192)]), (256, vec![]));
    assert_eq!(
        node.told(),
        ["b: up to 200 MiB of the pod's share of card 0 is held by processes of no known pod (200 MiB)"]
    );
    node.spec.cards[0].headroom_mib = Mib::new(256);
    assert_eq!(node.read(1, &[("a", 8192)]), (0, vec![]));
}

#[test]
fn a_pod_with_no_share_is_spared_where_it_may_have_a_right_to_the_card() {
    let is_named = |edit: fn(&mut LocalPod), given: Option<&str>| {
        let mut node = Node::new(&[("neighbour", 16)]);
        node.edit("stray", edit);
        node.state.given_by_others = given.map(|name| [("stray".into(), vec![name.into()])].into());
        let (short, named) = node.read(40, &[("stray", 4096)]);
        assert!(short == 4096 && node.told()[0].contains("pod ns/stray"));
        !named.is_empty()
    };
    assert!(is_named(|_| {}, None));
    assert!(!is_named(|pod| pod.is_daemon = true, Some("")));
    assert!(!is_named(|pod| pod.may_have_another_sharer = true, Some("")));
    let given = [None, Some("GPU-0::3"), Some("0"), Some("nvidia0/vgpu1"), Some("GPU-1"), Some("nvidia01")];
    let named = given.map(|name| is_named(|pod| pod.asks_for_devices = true, name));
    assert_eq!(named, [false, false, false, false, true, true]);
}

#[test]
fn a_card_that_is_left_to_another_plugin_has_no_strays() {
    let mut node = Node::new(&[("neighbour", 16)]);
    let annotations = [("vramshare.io/exclude-cards".into(), "0".into())].into();
    node.state.choice = Some(crate::state::CardChoice::of(&annotations));
    assert_eq!(node.read(40, &[("stray", 4096)]).1, [""; 0]);
}

#[test]
fn a_device_is_matched_by_uuid_or_by_the_whole_minor_number() {
    let card = Card { uuid: "GPU-a".into(), index: 0, minor: 1, ..Default::default() };
    let ids = ["GPU-a", "GPU-a::3", "nvidia1", "nvidia1/vgpu0", "nvidia10", "nvidia0", "GPU-b"];
    assert_eq!(ids.map(|id| names_card(id, &card)), [true, true, true, true, false, false, false]);
}
