//! Programs with pacers, on a card, in simulated time. The card runs contexts in time slices, as real ones do, or
//! kernels in the order of their launches.

use std::{collections::VecDeque, sync::atomic::AtomicU64};

use vramshare_turns::{Budget, Kernel, MARKS, Nanos, Pacer, Row, Terms, Timers, Verdict, WHOLE};

pub const US: Nanos = 1000;
pub const MS: Nanos = 1000 * US;
pub const SECOND: Nanos = 1000 * MS;
/// The clock does not start at 0.
const BOOTED: Nanos = 100 * SECOND;
const LAUNCH: Nanos = 5 * US;
const WAKE_UP: Nanos = 80 * US;
const SLICE: Nanos = 2 * MS;
const SWITCH: Nanos = 200 * US;

#[derive(Clone, Copy, Debug)]
pub enum Card {
    /// Kernels run whole, in the order of their launches.
    InOrder,
    TimeSliced,
    /// The same, and each switch between contexts takes time.
    Switching,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub terms: Terms,
    /// One step's launches: each kernel's name, and its length.
    pub step: Vec<(u64, Nanos)>,
    /// If set, it waits for each step's end, and then pauses for this long. Otherwise it keeps two steps queued.
    pub pause: Option<Nanos>,
    /// It makes no move outside this time, as if it had not started or had been stopped.
    pub life: std::ops::Range<Nanos>,
}

impl Program {
    /// The guarantee and the limit are in percent.
    pub fn busy(pod: u64, [guarantee, limit]: [u64; 2], kernel: Nanos) -> Self {
        let terms =
            Terms { pod, guarantee: guarantee * WHOLE / 100, limit: limit * WHOLE / 100, is_critical: false };
        Self {
            terms,
            step: vec![(1, kernel); (20 * MS).div_ceil(kernel) as usize],
            pause: None,
            life: 0..Nanos::MAX / 2,
        }
    }
}

struct Work {
    order: u64,
    left: Nanos,
    mark: Option<usize>,
}

#[derive(Default)]
struct Stamps([[Option<Nanos>; 2]; MARKS]);

impl Timers for Stamps {
    fn is_running(&self, mark: usize) -> bool {
        self.0[mark][1].is_none()
    }
    fn length(&self, mark: usize) -> Option<Nanos> {
        Some(self.0[mark][1]? - self.0[mark][0]?)
    }
    fn between(&self, from: usize, to: usize) -> Option<i64> {
        Some(self.0[to][1]? as i64 - self.0[from][1]? as i64)
    }
}

pub struct Process {
    program: Program,
    pacer: Pacer,
    stamps: Stamps,
    queue: VecDeque<Work>,
    next: usize,
    /// `None` while it waits for the card.
    wakes_at: Option<Nanos>,
    held_since: Option<Nanos>,
    used: Nanos,
    pub longest_hold: Nanos,
    pub timed: usize,
    step_began: Option<Nanos>,
    /// How long each step has taken, if the program waits for them.
    pub steps: Vec<Nanos>,
}

pub struct World {
    card: Card,
    now: Nanos,
    pub processes: Vec<Process>,
    /// The processes' rows, and then any others.
    pub rows: Vec<Row>,
    pub budgets: [AtomicU64; 8],
    launches: u64,
    /// Whose time slice it is, and until when.
    slice: (usize, Nanos),
    switched_at: Nanos,
}

impl World {
    pub fn new(card: Card, programs: impl IntoIterator<Item = Program>) -> Self {
        let process = |program: Program| Process {
            pacer: Pacer::new(program.terms),
            wakes_at: Some(BOOTED + program.life.start),
            program,
            stamps: Stamps::default(),
            queue: VecDeque::new(),
            next: 0,
            held_since: None,
            used: 0,
            longest_hold: 0,
            timed: 0,
            step_began: None,
            steps: Vec::new(),
        };
        let processes: Vec<_> = programs.into_iter().map(process).collect();
        let rows = vec![Row::default(); processes.len()];
        Self {
            card,
            now: BOOTED,
            processes,
            rows,
            budgets: Default::default(),
            launches: 0,
            slice: (0, 0),
            switched_at: 0,
        }
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Goes on for this long, and returns the percentage of it that each process had.
    pub fn run(&mut self, time: Nanos) -> Vec<f64> {
        let end = self.now + time;
        self.processes.iter_mut().for_each(|process| process.used = 0);
        while self.now < end {
            for at in 0..self.processes.len() {
                if self.processes[at].wakes_at.is_some_and(|time| time <= self.now) {
                    self.launch(at);
                }
            }
            let next = self.processes.iter().filter_map(|process| process.wakes_at).fold(end, Nanos::min);
            self.work(next);
        }
        self.processes.iter().map(|process| 100.0 * process.used as f64 / time as f64).collect()
    }

    fn launch(&mut self, at: usize) {
        let (process, now) = (&mut self.processes[at], self.now);
        let Program { terms, step, pause, life } = &process.program;
        let may_queue = if pause.is_some() { 0 } else { step.len() };
        if now >= BOOTED + life.end || (process.next == 0 && process.queue.len() > may_queue) {
            process.wakes_at = None;
            return;
        }
        process.step_began.get_or_insert(now);
        let (name, length) = step[process.next];
        let (kernel, mut mark) = (Kernel::new(name, 1), None);
        if !process.pacer.pass(kernel, now) {
            self.rows[at] = Row::default();
            let budget = Budget(&self.budgets[terms.pod as usize]);
            let verdict = process.pacer.check(kernel, &self.rows, &process.stamps, budget, now);
            self.rows[at] = process.pacer.row;
            match verdict {
                Verdict::Launch => {}
                Verdict::LaunchTimed(number) => {
                    (process.stamps.0[number], mark) = ([None; 2], Some(number));
                    process.pacer.note_timers(number);
                    process.timed += 1;
                }
                Verdict::Wait(time) => {
                    process.held_since.get_or_insert(now);
                    process.wakes_at = Some(now + time + WAKE_UP);
                    return;
                }
            }
        }
        process.longest_hold = process.longest_hold.max(now - process.held_since.take().unwrap_or(now));
        self.launches += 1;
        process.queue.push_back(Work { order: self.launches, left: length, mark });
        (process.next, process.wakes_at) = ((process.next + 1) % step.len(), Some(now + LAUNCH));
    }

    /// Runs the card until then, or until a kernel or a time slice ends.
    fn work(&mut self, mut until: Nanos) {
        let count = self.processes.len();
        let first = |at: &usize| self.processes[*at].queue.front().map(|work| work.order);
        let ready =
            |from: usize| (from..from + count).map(move |at| at % count).filter(|at| first(at).is_some());
        let chosen = match self.card {
            Card::InOrder => ready(0).min_by_key(first),
            Card::TimeSliced | Card::Switching => {
                ready(self.slice.0 + usize::from(self.now >= self.slice.1)).next()
            }
        };
        let Some(at) = chosen else { return self.now = until };
        if at != self.slice.0 || self.now >= self.slice.1 {
            self.switched_at = self.now
                + if matches!(self.card, Card::Switching) && at != self.slice.0 { SWITCH } else { 0 };
            self.slice = (at, self.switched_at + SLICE);
        }
        if self.now < self.switched_at {
            return self.now = until.min(self.switched_at);
        }
        let process = &mut self.processes[at];
        let Some(work) = process.queue.front_mut() else { return };
        until = until.min(self.slice.1).min(self.now + work.left);
        let mut stamps = work.mark.map(|mark| &mut process.stamps.0[mark]);
        stamps.iter_mut().for_each(|stamps| _ = stamps[0].get_or_insert(self.now));
        work.left -= until - self.now;
        process.used += until - self.now;
        self.now = until;
        if work.left == 0 {
            stamps.iter_mut().for_each(|stamps| stamps[1] = Some(until));
            process.queue.pop_front();
            let Program { step, pause, .. } = &process.program;
            if process.wakes_at.is_none()
                && process.queue.len() <= if pause.is_some() { 0 } else { step.len() }
            {
                process.steps.extend(process.step_began.take().map(|began| until - began));
                process.wakes_at = Some(until + pause.unwrap_or(0) + LAUNCH);
            }
        }
    }
}
