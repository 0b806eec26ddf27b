//! Pods that are suspended and woken by the real account and the real lender, in seeded random orders.

use std::sync::atomic::AtomicU64;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use vramshare_cap::{
    Account, CardLimit, Grant, Limits, Memory, Sleep, SlotLocks, Usage, Uuid,
    lending::{Borrower, Rest, Round, Spare, Terms, lend},
    sleep::{self, Phase, Summary},
};

const GIB: u64 = 1 << 30;
const LIMIT: u64 = 10 * GIB;
/// Each process pays it beside its allocations.
const SCRATCH: u64 = 32 << 20;
const SUSPEND_AFTER: u32 = 600;

struct OneProcess;

impl SlotLocks for OneProcess {
    fn own(&mut self, _: usize) -> bool {
        true
    }

    fn if_unowned(&mut self, _: usize, _: impl FnOnce()) {}
}

/// It has booked 1 GiB.
struct Pod {
    grant: Grant<'static>,
    account: Account,
    /// While it is on the card.
    memory: Option<Memory>,
    bytes: u64,
    asked: Option<u64>,
    limit: u64,
    idle_seconds: u64,
    awake_seconds: u64,
    is_overdue: bool,
    may_sleep: bool,
}

impl Pod {
    fn new() -> Self {
        let grant = Grant(Box::leak(Box::new(Grant::first([[GIB, LIMIT]]).map(AtomicU64::new))));
        let sleep = Sleep(Vec::leak((0..sleep::WORDS).map(|_| AtomicU64::new(0)).collect()));
        let limits = Limits {
            cards: vec![CardLimit { uuid: Uuid(0), container: GIB, pod: GIB }],
            ..Default::default()
        };
        let account = Account::new(limits, Usage::private(), Some(grant)).with_sleep(Some(sleep));
        Self {
            grant,
            account,
            memory: None,
            bytes: 0,
            asked: None,
            limit: LIMIT,
            idle_seconds: 0,
            awake_seconds: u64::MAX,
            is_overdue: false,
            may_sleep: true,
        }
    }

    fn summary(&self) -> Summary {
        self.account.summary(&mut OneProcess)
    }

    fn take(&mut self, bytes: u64) -> bool {
        self.memory = self.account.take(Uuid(0), bytes - SCRATCH, &mut OneProcess).ok();
        self.memory.is_some()
    }

    fn suspend(&mut self) {
        self.grant.give_order(1);
        self.account.keep_charge();
        self.memory = None;
        self.account.top_up();
        assert_eq!(self.account.fall_asleep(), self.bytes);
    }

    fn enter(&self, phase: Phase) {
        self.account.sleeping_place().expect("it has taken memory").2.enter(phase);
    }

    /// Whatever its process can do now.
    fn go_on(&mut self) {
        if self.summary().called > 0 && self.account.begin_restore(&mut OneProcess) {
            assert!(self.take(self.bytes), "a restore was refused");
            self.account.release_charge();
            self.enter(Phase::Awake);
            self.idle_seconds = 0;
        } else if let Some(bytes) = self.asked.filter(|bytes| self.take(*bytes)) {
            (self.asked, self.bytes) = (None, bytes);
        }
    }
}

fn round(pods: &[Pod], unbooked: u64) -> Round {
    let reads: Vec<_> = pods.iter().map(|pod| || pod.summary().on_card).collect();
    let borrowers = pods.iter().zip(&reads).map(|(pod, held)| Borrower {
        terms: Terms { size: GIB, new_size: GIB, limit: pod.limit, booked: GIB },
        grant: pod.grant.card(0),
        held,
        asked: pod.asked,
        is_quiet: false,
        rest: Rest {
            asleep: pod.summary().asleep,
            called: pod.summary().called,
            is_overdue: pod.is_overdue,
            idle_seconds: pod.may_sleep.then_some(if pod.memory.is_some() { pod.idle_seconds } else { 0 }),
            suspend_after_seconds: SUSPEND_AFTER,
            awake_seconds: if pod.memory.is_some() { pod.awake_seconds } else { 0 },
            is_leaving: false,
        },
    });
    lend(&borrowers.collect::<Vec<_>>(), Spare { unbooked, lendable: unbooked })
}

/// Each holds so many GiB, and has been idle for so long.
fn holding(uses: &[(u64, u64)]) -> Vec<Pod> {
    let pod = |&(gib, idle_seconds): &(u64, u64)| {
        let mut pods = [Pod { asked: (gib > 0).then_some(gib * GIB), idle_seconds, ..Pod::new() }];
        round(&pods, LIMIT);
        pods[0].go_on();
        let [pod] = pods;
        pod
    };
    uses.iter().map(pod).collect()
}

#[test]
fn a_pod_is_suspended_only_if_that_is_needed_and_enough_and_then_the_longest_idle_that_suffices() {
    let plan = |gib: u64| {
        let mut pods = holding(&[(2, 9000), (4, 700), (4, 800), (4, 599), (0, 0)]);
        pods[4].asked = Some(gib * GIB);
        let Round { suspend, postponed, .. } = round(&pods, 11 * GIB);
        (suspend.map(|(at, _)| at), !postponed.is_empty())
    };
    assert_eq!(
        [2, 3, 5, 9, 10].map(plan),
        [(None, false), (Some(0), true), (Some(2), true), (Some(0), true), (None, false)]
    );
}

#[test]
fn a_booking_suspends_even_a_busy_pod_and_recalls_only_from_those_that_cannot_be_suspended() {
    let plan = |idle_seconds, may_sleep| {
        let mut pods = holding(&[(5, 0), (5, idle_seconds)]);
        pods.iter_mut().for_each(|pod| pod.may_sleep = may_sleep);
        let round = round(&pods, 6 * GIB);
        (round.suspend, round.is_recalled)
    };
    assert_eq!(
        [plan(700, true), plan(2, true), plan(700, false)],
        [(Some((1, 600)), false), (Some((1, 0)), false), (None, true)]
    );
}

#[test]
fn a_called_sleeper_stops_new_loans_and_displaces_a_busy_pod_only_once_it_is_overdue() {
    let mut pods = holding(&[(9, 900), (9, 0), (0, 0)]);
    pods[0].suspend();
    pods[0].enter(Phase::Called);
    pods[2].asked = Some(2 * GIB);
    assert_eq!(round(&pods, 12 * GIB), Round { waiting: vec![0], ..Default::default() });
    assert_eq!(pods[2].grant.card(0).granted(), GIB);
    pods[0].is_overdue = true;
    assert_eq!(
        round(&pods, 12 * GIB),
        Round { waiting: vec![0], suspend: Some((1, 0)), ..Default::default() }
    );
    pods[1].awake_seconds = 599;
    assert_eq!(
        round(&pods, 12 * GIB),
        Round { waiting: vec![0], ..Default::default() },
        "it has not had its turn"
    );
    pods[1].may_sleep = false;
    assert_eq!(
        round(&pods, 12 * GIB),
        Round { waiting: vec![0], overdue: Some(0), is_recalled: true, ..Default::default() }
    );
}

#[test]
fn a_sleeper_that_has_just_got_its_memory_is_not_evicted_for_the_next() {
    let mut pods = holding(&[(9, 900), (9, 900)]);
    for pod in &mut pods {
        pod.suspend();
        pod.enter(Phase::Called);
        pod.is_overdue = true;
    }
    round(&pods, 0);
    assert_eq!(round(&pods, 12 * GIB), Round { waiting: vec![1], ..Default::default() });
}

#[test]
fn the_card_is_never_overfilled_no_restore_is_refused_and_each_called_sleeper_wakes_once_the_others_rest() {
    const UNBOOKED: u64 = 11 * GIB;
    let mut wakes = 0;
    for seed in 0..100 {
        let (mut random, mut pods) = (StdRng::seed_from_u64(seed), holding(&[(0, 0); 4]));
        let serve = |pods: &mut [Pod]| {
            let round = round(pods, UNBOOKED);
            round.suspend.into_iter().for_each(|(at, _)| pods[at].suspend());
            for (_, pod) in pods.iter_mut().enumerate().filter(|(at, _)| !round.postponed.contains(at)) {
                pod.asked = pod.asked.filter(|bytes| *bytes <= pod.grant.card(0).ceiling());
            }
        };
        for _ in 0..600 {
            let pod = &mut pods[random.random_range(0..4)];
            let is_asleep = pod.summary().asleep > 0;
            match random.random_range(0..9) {
                0 if !is_asleep => {
                    (pod.memory, pod.asked, pod.idle_seconds) =
                        (None, Some(random.random_range(SCRATCH..=LIMIT)), 0)
                }
                1 if is_asleep => pod.enter(Phase::Called),
                2 => pod.idle_seconds += 400,
                3 => pod.limit = if random.random_bool(0.2) { 0 } else { LIMIT },
                4..=6 => {
                    pod.go_on();
                    wakes += usize::from(is_asleep && pod.memory.is_some());
                }
                _ => serve(&mut pods),
            }
            let lent: u64 = pods.iter().map(|pod| pod.summary().on_card.saturating_sub(GIB)).sum();
            assert!(lent <= UNBOOKED, "seed {seed}");
        }
        for _ in 0..20 {
            pods.iter_mut().for_each(|pod| pod.idle_seconds = SUSPEND_AFTER.into());
            serve(&mut pods);
            pods.iter_mut().for_each(Pod::go_on);
        }
        assert!(pods.iter().all(|pod| pod.summary().called == 0), "seed {seed}");
    }
    assert!(wakes > 100, "only {wakes} woke");
}
