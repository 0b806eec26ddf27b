//! Each card's time, which all of a machine's processes share. Those that have work get a time slice in turn, a slice can end in
//! the middle of a kernel, and each switch between processes costs time.
//!
//! No process runs the card. Whoever looks at it first brings it up to the present.

use std::collections::VecDeque;
use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use crate::holdings::{EMPTY, QUEUE, Record, Table, WORK, writable};

/// docs/evidence.md says where these two come from.
const SLICE: u64 = 2_000_000;
const SWITCH: u64 = 200_000;
const CONTEXTS: usize = 64;
/// How many of a process's events can be waiting for the card.
const MARKS: usize = 128;
/// A lock that has been held for this long is that of a process that was killed or stopped.
const ABANDONED: u64 = 500_000_000;

/// All work is in nanoseconds, and counts from the card's first use.
#[repr(C)]
struct Context {
    submitted: u64,
    done: u64,
    /// How many marks have been set, and how many of them the card has reached.
    set: u64,
    reached: u64,
    /// The work before each mark, until the time at which it was reached takes its place.
    marks: [u64; MARKS],
}

#[repr(C)]
struct State {
    /// The time up to which the card has run.
    at: u64,
    busy: u64,
    /// Whose slice it is, when its switch is over, and when it ends.
    current: usize,
    slice: [u64; 2],
    /// A bit for each context that has work.
    ready: u64,
    contexts: [Context; CONTEXTS],
}

#[repr(C)]
struct Card {
    /// When the lock was taken, or 0.
    locked_at: AtomicU64,
    state: std::cell::UnsafeCell<State>,
}

// SAFETY: the state is reached only under the lock.
unsafe impl Sync for Card {}

impl State {
    fn run_until(&mut self, now: u64) {
        while self.at < now && self.ready != 0 {
            if self.ready >> self.current & 1 == 0 || self.at >= self.slice[1] {
                let after = self.ready.rotate_right(self.current as u32 + 1).trailing_zeros() as usize;
                let next = (self.current + 1 + after) % CONTEXTS;
                let begins = self.at + if next == self.current { 0 } else { SWITCH };
                (self.current, self.slice) = (next, [begins, begins + SLICE]);
            }
            self.at = self.at.max(self.slice[0]).min(now);
            let context = &mut self.contexts[self.current];
            let step = (context.submitted - context.done).min(self.slice[1].min(now) - self.at);
            while let Some(mark) = context.next_mark().filter(|mark| *mark <= context.done + step) {
                context.marks[context.reached as usize % MARKS] = self.at + (mark - context.done);
                context.reached += 1;
            }
            (context.done, self.at, self.busy) = (context.done + step, self.at + step, self.busy + step);
            self.ready &= !(u64::from(context.done == context.submitted) << self.current);
        }
        self.at = self.at.max(now);
    }

    fn submit(&mut self, context: usize, work: u64) -> u64 {
        self.contexts[context].submitted += work;
        self.ready |= u64::from(work > 0) << context;
        self.contexts[context].submitted
    }

    /// The card reaches this much of a context's work no sooner.
    fn time_left(&self, context: usize, work: u64) -> u64 {
        let is_anothers = self.current != context && self.ready >> self.current & 1 == 1;
        let rest = self.contexts[self.current].submitted - self.contexts[self.current].done;
        let wait = if is_anothers { self.slice[1].saturating_sub(self.at).min(rest) } else { 0 };
        work.checked_sub(self.contexts[context].done).filter(|left| *left > 0).map_or(0, |left| left + wait)
    }
}

impl Context {
    fn next_mark(&self) -> Option<u64> {
        (self.reached < self.set).then(|| self.marks[self.reached as usize % MARKS])
    }
}

/// A point in a process's work on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    minor: u32,
    work: u64,
}

/// CUDA's event.
#[derive(Default)]
pub struct Event(Mutex<Option<(Point, Option<u64>)>>);

#[derive(Default)]
struct Own {
    /// Its place in the table of work, which is also its context on every card, and its record there.
    place: Option<(usize, Box<Record>)>,
    /// The events that have no time yet, each with the number of its mark.
    waiting: VecDeque<(&'static Event, Point, u64)>,
}

/// A process opens them once, and never closes them.
pub struct Queues {
    cards: &'static [Card; EMPTY.len()],
    table: Table,
    own: Mutex<Own>,
}

/// The monotonic clock, in nanoseconds.
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it is a live buffer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Queues {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let (file, size) = (
            OpenOptions::new().read(true).write(true).open(writable(folder).join(QUEUE))?,
            size_of::<[Card; EMPTY.len()]>(),
        );
        file.set_len(size as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the file is long enough, the mapping is never undone, and a card is only integers.
        let cards = unsafe {
            match libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0) {
                libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                address => &*address.cast(),
            }
        };
        Ok(Self { cards, table: Table::open(folder, WORK)?, own: Mutex::default() })
    }

    fn with<T>(&self, minor: u32, work: impl FnOnce(&mut State) -> T) -> T {
        let card = &self.cards[minor as usize];
        let taken_at = loop {
            let now = now();
            let is_free = |at: u64| (at == 0 || now.saturating_sub(at) > ABANDONED).then_some(now);
            match card.locked_at.fetch_update(SeqCst, SeqCst, is_free) {
                Ok(_) => break now,
                Err(_) => std::thread::yield_now(),
            }
        };
        // SAFETY: the lock is held.
        let state = unsafe { &mut *card.state.get() };
        state.run_until(taken_at);
        let result = work(state);
        card.locked_at.compare_exchange(taken_at, 0, SeqCst, SeqCst).ok();
        result
    }

    fn context(&self, own: &mut Own) -> usize {
        own.place.get_or_insert_with(|| (self.table.claim(), Box::new(EMPTY))).0 % CONTEXTS
    }

    /// Returns the point at which the work ends.
    pub fn push(&self, minor: u32, nanoseconds: u64) -> Point {
        let own = &mut *lock(&self.own);
        let context = self.context(own);
        if let Some((at, record)) = &mut own.place {
            record[minor as usize] += nanoseconds;
            self.table.write(*at, record);
        }
        Point { minor, work: self.with(minor, |card| card.submit(context, nanoseconds)) }
    }

    pub fn time_left(&self, Point { minor, work }: Point) -> u64 {
        let context = self.context(&mut lock(&self.own));
        self.with(minor, |card| card.time_left(context, work))
    }

    pub fn wait_for(&self, point: Point) {
        while let left @ 1.. = self.time_left(point) {
            std::thread::sleep(Duration::from_nanos(left));
        }
    }

    /// An event too needs a time slice, so it counts as the least work.
    pub fn record(&self, minor: u32, event: &'static Event) {
        let mut own = lock(&self.own);
        while own.waiting.len() >= MARKS && !self.collect(&mut own) {
            let oldest = own.waiting[0].1;
            drop(own);
            self.wait_for(oldest);
            own = lock(&self.own);
        }
        let context = self.context(&mut own);
        let (work, number) = self.with(minor, |card| {
            let (work, context) = (card.submit(context, 1), &mut card.contexts[context]);
            context.marks[context.set as usize % MARKS] = work;
            context.set += 1;
            (work, context.set - 1)
        });
        *lock(&event.0) = Some((Point { minor, work }, None));
        own.waiting.push_back((event, Point { minor, work }, number));
    }

    /// Gives their times to the events that the card has reached, and returns whether there were any.
    fn collect(&self, own: &mut Own) -> bool {
        let (context, before) = (self.context(own), own.waiting.len());
        while let Some(&(event, point, number)) = own.waiting.front() {
            let time = |card: &mut State| {
                let context = &card.contexts[context];
                (number < context.reached).then(|| context.marks[number as usize % MARKS])
            };
            let Some(time) = self.with(point.minor, time) else { break };
            // It may have been recorded again since.
            lock(&event.0).iter_mut().filter(|(own, _)| *own == point).for_each(|(_, at)| *at = Some(time));
            own.waiting.pop_front();
        }
        own.waiting.len() < before
    }

    /// Where it was recorded, and when the card got there. `None` if it has not been recorded.
    pub fn read(&self, event: &Event) -> Option<(Point, Option<u64>)> {
        self.collect(&mut lock(&self.own));
        *lock(&event.0)
    }

    /// For how long the card has ever been busy.
    pub fn busy(&self, minor: u32) -> u64 {
        self.with(minor, |card| card.busy)
    }

    /// By PID, the work that each live process has launched.
    pub fn launched(&self, minor: u32) -> Vec<(u32, u64)> {
        self.table.read().into_iter().map(|(pid, record)| (pid, record[minor as usize])).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_kernel_is_interrupted_for_a_short_one_and_each_switch_costs_time() {
        // SAFETY: it is only integers.
        let mut card: Box<State> = Box::new(unsafe { std::mem::zeroed() });
        card.submit(0, 10 * SLICE);
        card.run_until(SLICE / 2);
        (card.contexts[1].marks[0], card.contexts[1].set) = (card.submit(1, 1000), 1);
        card.run_until(10 * SLICE);
        assert_eq!(card.contexts[1].marks[0], SLICE + SWITCH + 1000);
        assert_eq!((card.time_left(0, 10 * SLICE), card.busy), (2 * SWITCH + 1000, 10 * SLICE - 2 * SWITCH));
    }
}
