//! Critical servers, small pods, and cards on which nobody has asked for anything.

use vramshare_turns::Nanos;

use super::{
    SHORT, assert_near,
    world::{Card, MS, Program, SECOND, US, World},
};

fn critical(mut program: Program) -> Program {
    program.terms.is_critical = true;
    program
}

/// So many short kernels, and then a pause.
fn pausing(pod: u64, guarantee: u64, kernels: usize, pause: Nanos) -> Program {
    Program {
        step: vec![(1, SHORT); kernels],
        pause: Some(pause),
        ..Program::busy(pod, [guarantee, 100], SHORT)
    }
}

/// The 99th percentile of the first program's steps, and what each program got.
fn serve(programs: impl IntoIterator<Item = Program>) -> (Nanos, Vec<f64>) {
    let mut world = World::new(Card::Switching, programs);
    world.run(SECOND);
    world.processes[0].steps.clear();
    let got = world.run(10 * SECOND);
    let steps = &mut world.processes[0].steps;
    steps.sort();
    (steps[steps.len() * 99 / 100], got)
}

#[test]
fn a_critical_server_waits_for_one_kernel_and_leaves_its_pauses_to_training() {
    let server = pausing(0, 50, 80, 23_456 * US);
    let (alone, _) = serve([server.clone()]);
    for kernel in [SHORT, MS] {
        let training = Program::busy(1, [0, 100], kernel);
        let (beside, got) = serve([critical(server.clone()), training.clone()]);
        assert!(beside <= alone + kernel + 700 * US, "{beside} against {alone}, beside kernels of {kernel}");
        assert!(got[1] >= 0.9 * (100.0 - got[0]), "{got:?}");
        assert!(serve([server.clone(), training]).0 > beside + 4 * MS);
    }
}

#[test]
fn a_critical_pod_that_never_pauses_gets_what_an_ordinary_one_would() {
    for (guarantee, wanted) in [(20, [50.0, 50.0]), (70, [70.0, 30.0])] {
        let mut world = World::new(
            Card::TimeSliced,
            [critical(Program::busy(0, [guarantee, 100], SHORT)), Program::busy(1, [0, 100], MS)],
        );
        world.run(4 * SECOND);
        assert_near(&world.run(10 * SECOND), &wanted, 3.0, guarantee);
    }
}

#[test]
fn nobody_is_held_or_timed_until_a_pod_that_asks_arrives_and_then_at_once() {
    let asking = Program { life: 2 * SECOND..Nanos::MAX / 2, ..Program::busy(2, [80, 100], SHORT) };
    let mut world = World::new(
        Card::TimeSliced,
        [Program::busy(0, [0, 100], SHORT), Program::busy(1, [0, 100], MS), asking],
    );
    world.run(2 * SECOND);
    assert!(world.processes.iter().all(|process| (process.longest_hold, process.timed) == (0, 0)));
    world.run(SECOND / 2);
    assert_near(&world.run(4 * SECOND), &[10.0, 10.0, 80.0], 3.0, ());
}

#[test]
fn two_pods_that_wait_for_each_result_and_hardly_pause_get_their_guarantees() {
    let (_, got) = serve([pausing(0, 70, 20, 50 * US), pausing(1, 30, 20, 60 * US)]);
    assert_near(&got, &[68.0, 29.0], 3.0, ());
}

#[test]
fn four_small_pods_lose_little_when_one_has_a_guarantee() {
    let mut all = Vec::new();
    for (kernels, pause) in [(1, 400 * US), (3, MS), (10, 3 * MS), (10, 6 * MS), (10, MS), (50, 10 * MS)] {
        let rate = |guarantee| {
            let pods = (0..4)
                .map(|pod| pausing(pod, if pod == 0 { guarantee } else { 0 }, kernels, pause + pod * 7 * US));
            serve(pods).1
        };
        let [with, without] = [rate(50), rate(0)];
        all.push((
            with.iter().sum::<f64>() / without.iter().sum::<f64>(),
            with[0] / without[0],
            kernels,
            pause,
        ));
    }
    assert!(all.iter().all(|(together, own, ..)| *together >= 0.95 && *own >= 0.95), "{all:.2?}");
}
