//! What pods get of a card's time, on both kinds of card.

mod latency;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use proptest::{prelude::*, test_runner::RngSeed};
use vramshare_turns::{Budget, Kernel, Nanos, Pacer, Row, Terms, Timers, Verdict, WHOLE};

use self::world::{Card, MS, Program, SECOND, US, World};

const CARDS: [Card; 2] = [Card::InOrder, Card::TimeSliced];
const SHORT: Nanos = 100 * US;
const LONG: Nanos = 40 * MS;

#[track_caller]
fn assert_near(got: &[f64], wanted: &[f64], points: f64, case: impl std::fmt::Debug) {
    assert!(
        got.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= points),
        "{got:.1?}, not {wanted:?}: {case:?}"
    );
}

#[track_caller]
fn assert_shares(programs: &[Program], wanted: &[f64], points: f64) {
    for card in CARDS {
        let got = World::new(card, programs.to_vec()).run(10 * SECOND);
        assert_near(&got, wanted, points, (card, programs.iter().map(|it| it.step[0].1).collect::<Vec<_>>()));
    }
}

#[test]
fn a_pair_gets_its_guarantees_whatever_the_lengths_of_its_kernels_and_with_or_without_limits() {
    for [a, b] in [[SHORT, SHORT], [SHORT, LONG], [LONG, SHORT], [LONG, LONG], [3 * MS, 700 * US]] {
        for [small, large] in [[100, 100], [30, 70], [30, 100]] {
            let pair = [Program::busy(0, [30, small], a), Program::busy(1, [70, large], b)];
            assert_shares(&pair, &[30.0, 70.0], 1.5);
        }
    }
}

#[test]
fn a_newcomer_gets_its_guarantee_beside_very_long_kernels() {
    for (card, start) in CARDS.into_iter().flat_map(|card| [0, 130, 1010].map(|start| (card, start * MS))) {
        let newcomer = Program { life: start..Nanos::MAX / 2, ..Program::busy(0, [80, 100], SHORT) };
        let mut world = World::new(card, [newcomer, Program::busy(1, [0, 100], 110 * MS)]);
        world.run(start + SECOND);
        assert_near(&world.run(6 * SECOND), &[80.0, 20.0], 4.0, (card, start));
    }
}

#[test]
fn a_lone_pod_with_no_limit_is_never_held_or_timed() {
    let mut world = World::new(Card::InOrder, [0, 0].map(|pod| Program::busy(pod, [50, 100], SHORT)));
    assert_eq!(world.run(SECOND).iter().sum::<f64>().round(), 100.0);
    assert!(world.processes.iter().all(|process| (process.longest_hold, process.timed) == (0, 0)));
}

#[test]
fn a_lone_pod_gets_its_limit_however_many_processes_it_has() {
    for (limit, kernel) in [(5, SHORT), (40, SHORT), (40, LONG), (90, 3 * MS)] {
        for (card, processes) in [(Card::InOrder, 1), (Card::InOrder, 3), (Card::TimeSliced, 3)] {
            let got =
                World::new(card, vec![Program::busy(0, [0, limit], kernel); processes]).run(10 * SECOND);
            assert_near(&[got.iter().sum()], &[limit as f64], 1.5, (card, processes, kernel));
        }
    }
}

#[test]
fn a_long_kernel_at_the_end_of_each_step_is_charged_too() {
    let step = [vec![(1, 10 * US); 10], vec![(2, 20 * MS)]].concat();
    assert_shares(&[Program { step, pause: Some(2 * MS), ..Program::busy(0, [0, 30], SHORT) }], &[30.0], 1.5);
}

#[test]
fn a_kernel_whose_length_varies_is_charged_what_it_takes() {
    let step = (0..100).map(|at| (1, 10 * US + at * at % 17 * 40 * US)).collect();
    let varied = Program { step, ..Program::busy(0, [30, 100], SHORT) };
    assert_shares(&[varied, Program::busy(1, [70, 100], SHORT)], &[30.0, 70.0], 2.0);
}

#[test]
fn a_pod_that_waits_for_each_result_keeps_its_turn_and_pays_for_the_pauses() {
    let waiting =
        Program { step: vec![(1, 2 * MS)], pause: Some(50 * US), ..Program::busy(0, [70, 100], SHORT) };
    for kernel in [SHORT, LONG] {
        assert_shares(&[waiting.clone(), Program::busy(1, [30, 100], kernel)], &[68.0, 30.0], 2.0);
    }
}

#[test]
fn the_card_does_not_idle_through_a_pods_long_pauses() {
    for (card, [work, pause]) in
        CARDS.into_iter().flat_map(|card| [[1, 3], [3, 7], [5, 5], [30, 30]].map(|it| (card, it)))
    {
        let step = vec![(1, SHORT); (work * MS / SHORT) as usize];
        let pausing = Program { step, pause: Some(pause * MS), ..Program::busy(0, [70, 100], SHORT) };
        let got = World::new(card, [pausing, Program::busy(1, [30, 100], SHORT)]).run(5 * SECOND);
        assert!(got[0] > 5.0 && got[0] + got[1] > 95.0, "{got:?} on {card:?}, {work} ms in {}", work + pause);
    }
}

#[test]
fn a_pod_that_mostly_pauses_is_hardly_held_and_leaves_its_time_to_the_others() {
    for card in CARDS {
        let light =
            Program { step: vec![(1, MS)], pause: Some(20 * MS), ..Program::busy(0, [70, 100], SHORT) };
        let busy = [Program::busy(1, [30, 100], SHORT), Program::busy(2, [0, 100], SHORT)];
        let mut world = World::new(card, busy.into_iter().chain([light]));
        world.run(3 * SECOND);
        world.processes[2].longest_hold = 0;
        assert_near(&world.run(5 * SECOND), &[48.0, 48.0, 4.0], 2.0, card);
        assert_eq!(world.processes[2].longest_hold, 0);
    }
}

#[test]
fn a_pod_with_no_guarantee_keeps_a_tenth_even_of_a_card_that_is_fully_booked() {
    for card in CARDS {
        let mut world =
            World::new(card, [Program::busy(0, [100, 100], SHORT), Program::busy(1, [0, 100], SHORT)]);
        world.run(SECOND);
        let got = world.run(5 * SECOND);
        assert!(got[0] > 89.0 && got[1] > 8.5 && world.processes[1].longest_hold < 2 * SECOND, "{got:?}");
    }
}

#[test]
fn a_neighbour_gets_its_share_as_it_comes_and_holds_up_nobody_wherever_it_is_stopped() {
    for stop in (0..100).step_by(7) {
        let brief = Program { life: SECOND..3 * SECOND + stop * MS, ..Program::busy(1, [70, 100], SHORT) };
        let mut world = World::new(Card::TimeSliced, [Program::busy(0, [30, 100], SHORT), brief]);
        world.run(SECOND);
        assert_near(&world.run(2 * SECOND), &[30.0, 70.0], 3.0, stop);
        world.run((stop + 20) * MS);
        assert_near(&world.run(SECOND / 4), &[100.0], 0.5, stop);
    }
}

#[test]
fn what_is_left_from_before_a_reboot_holds_up_nobody() {
    let mut world = World::new(Card::InOrder, [Program::busy(0, [0, 50], SHORT)]);
    let later = world.now() + 1000 * SECOND;
    world.budgets[0].store(later, Ordering::Relaxed);
    world.rows.push(Row {
        pod: 1,
        running_until: later,
        waiting_until: later,
        seen_at: later,
        ..Default::default()
    });
    assert_near(&world.run(5 * SECOND), &[50.0], 1.5, ());
}

#[test]
fn a_neighbour_that_claims_the_card_for_ever_stops_nobody_for_good() {
    let mut world = World::new(Card::InOrder, [Program::busy(0, [50, 100], SHORT)]);
    world.rows.push(Row::default());
    let mut got = 0.0;
    for _ in 0..50 {
        let (seen_at, running_until) = (world.now(), world.now() + SECOND);
        world.rows[1] =
            Row { pod: 1, guarantee: WHOLE, limit: WHOLE, seen_at, running_until, ..Default::default() };
        got += world.run(SECOND / 2)[0];
    }
    assert!(got > 0.0 && world.processes[0].longest_hold < 11 * SECOND);
}

#[test]
fn a_row_that_has_gone_too_far_leaves_the_others_their_shares() {
    let mut world = World::new(
        Card::InOrder,
        [(0, 30), (1, 70)].map(|(pod, part)| Program::busy(pod, [part, 100], SHORT)),
    );
    world.rows.push(Row { pod: 2, progress_at_launch: u64::MAX, seen_at: world.now(), ..Default::default() });
    world.run(11 * SECOND);
    assert_near(&world.run(5 * SECOND), &[30.0, 70.0], 1.5, ());
}

#[test]
fn a_kernel_that_waits_for_another_card_does_not_keep_this_one() {
    let step = [vec![(1, SHORT); 500], vec![(1, 3 * SECOND)], vec![(1, SHORT); 500]].concat();
    let waiting = Program { step, ..Program::busy(0, [50, 100], SHORT) };
    let mut world = World::new(Card::TimeSliced, [waiting, Program::busy(1, [50, 100], SHORT)]);
    world.run(3 * SECOND);
    assert!(world.processes[1].longest_hold < 200 * MS, "{}", world.processes[1].longest_hold);
}

#[test]
fn a_program_that_cannot_launch_as_fast_as_the_card_works_is_checked_about_once_a_millisecond() {
    let eager = Program { step: vec![(1, 6 * US)], pause: Some(13 * US), ..Program::busy(0, [0, 90], SHORT) };
    let mut world = World::new(Card::InOrder, [eager]);
    assert_near(&world.run(SECOND), &[25.0], 1.0, ());
    assert!(world.processes[0].timed < 1100, "{}", world.processes[0].timed);
}

/// Each launch ends at once, but for the first one if it `waits`.
struct Instant {
    waits: bool,
    length: Option<Nanos>,
}

impl Timers for Instant {
    fn is_running(&self, mark: usize) -> bool {
        self.waits && mark == 0
    }
    fn length(&self, _: usize) -> Option<Nanos> {
        self.length
    }
    fn between(&self, _: usize, _: usize) -> Option<i64> {
        None
    }
}

/// How long a lone pod with a limit of 50% takes over this many launches.
fn time_for(launches: usize, timers: &Instant) -> Nanos {
    let mut pacer = Pacer::new(Terms { pod: 0, guarantee: 0, limit: WHOLE / 2, is_critical: false });
    let (budget, kernel, mut now, mut done) = (AtomicU64::new(0), Kernel::new(1, 1), SECOND, 0);
    while done < launches {
        let is_free = pacer.pass(kernel, now);
        match if is_free { Verdict::Launch } else { pacer.check(kernel, &[], timers, Budget(&budget), now) } {
            Verdict::Wait(time) => {
                now += time;
                continue;
            }
            Verdict::LaunchTimed(mark) => pacer.note_timers(mark),
            Verdict::Launch => {}
        }
        (now, done) = (now + 5 * US, done + 1);
    }
    now - SECOND
}

#[test]
fn a_kernel_that_waits_for_later_launches_holds_them_up_only_briefly() {
    assert!(time_for(20, &Instant { waits: true, length: Some(SHORT) }) < 200 * MS);
}

#[test]
fn launches_that_cannot_be_timed_are_charged_as_short_ones() {
    assert!((100 * MS..300 * MS).contains(&time_for(1000, &Instant { waits: false, length: None })));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn busy_pods_get_their_guarantees_keep_their_limits_and_fill_the_card(
        pods in prop::collection::vec((0..=100u64, 0..=150u64, prop::sample::select(&[200 * US, 2 * MS, LONG][..])), 2..5),
        card in prop::sample::select(&CARDS[..]),
    ) {
        // As in the ledger, pods with no guarantee are left a tenth.
        let booked = (pods.iter().map(|pod| pod.0).sum::<u64>() * 10).div_ceil(9).max(100);
        let terms: Vec<_> =
            pods.iter().map(|pod| pod.0 * 100 / booked).zip(&pods).map(|(least, pod)| [least, (least + pod.1).clamp(1, 100)]).collect();
        let programs = (0..).zip(&terms).zip(&pods).map(|((number, terms), pod)| Program::busy(number, *terms, pod.2));
        let got = World::new(card, programs).run(10 * SECOND);
        for (got, [least, most]) in got.iter().zip(&terms) {
            prop_assert!((*least as f64 - 3.0..=*most as f64 + 3.0).contains(got), "{got} for {terms:?}");
        }
        let possible = terms.iter().map(|[_, most]| most).sum::<u64>().min(100) as f64;
        prop_assert!(got.iter().sum::<f64>() >= possible - 4.0, "{got:?} for {terms:?}");
    }

    #[test]
    fn no_row_makes_a_pacer_panic_or_wait_long(words in prop::array::uniform9(prop_oneof![Just(0), Just(u64::MAX), any::<u64>()])) {
        let mut world = World::new(Card::InOrder, [Program::busy(0, [10, 90], 2 * MS)]);
        let [pod, guarantee, limit, demand, progress, progress_at_launch, work_ends, running_until, waiting_until] = words;
        world.rows.push(Row {
            pod, guarantee, limit, demand, progress, progress_at_launch, work_ends, running_until, waiting_until,
            seen_at: world.now(),
            ..Default::default()
        });
        prop_assert!(world.run(SECOND)[0] > 80.0);
    }
}
