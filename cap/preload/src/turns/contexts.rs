//! A pacer for each CUDA context of this process, each behind a lock that no thread holds while it sleeps or launches.
//!
//! A forked child cannot use its parent's CUDA, so it never gets here with the lock of a thread that it lacks.

use core::{
    cell::UnsafeCell,
    hint,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use vramshare_cap::usage::CARDS;
use vramshare_turns::{Kernel, Pacer, ROWS, Row, Verdict};

use super::{events::Events, seat::Seat};
use crate::{
    driver::{Handle, current_card},
    system,
};

pub struct Context {
    pub pacer: Pacer,
    seat: Seat,
    events: Events,
    rows: [Row; ROWS],
}

impl Context {
    /// With the events for a launch that is to be timed. `None` if the card's file cannot be read.
    pub fn check(&mut self, kernel: Kernel) -> Option<(Verdict, [Handle; 2])> {
        let (file, before) = (self.seat.open()?, self.pacer.row);
        let others = self.seat.read_others(&file, &mut self.rows)?;
        let verdict = self.pacer.check(kernel, others, &self.events, self.seat.budget(), system::now());
        let is_the_only_one = IDS[1].load(Relaxed) == u64::MAX;
        ALONE_UNTIL.store(if is_the_only_one { self.pacer.alone_until() } else { 0 }, Relaxed);
        if self.pacer.row != before {
            self.seat.show(&file, &self.pacer.row);
        }
        let mark = if let Verdict::LaunchTimed(mark) = verdict { Some(mark) } else { None };
        Some((verdict, mark.map(|mark| self.events.pair(mark)).unwrap_or_default()))
    }

    pub fn note_timers(&mut self, mark: usize, is_timed: bool) {
        self.events.note(mark, is_timed);
        self.pacer.note_timers(mark);
    }
}

/// How often a lock is tried before the thread sleeps. Most hold it for well under a microsecond.
const SPINS: usize = 200;

#[repr(align(64))]
struct Locked<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only under the lock, and CUDA's handles belong to no thread.
unsafe impl<T> Sync for Locked<T> {}

impl<T> Locked<T> {
    const fn new(value: T) -> Self {
        Self { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut tries = 0;
        while self.is_locked.swap(true, Acquire) {
            tries += 1;
            if tries < SPINS { hint::spin_loop() } else { system::pause() }
        }
        // SAFETY: the lock is held.
        let result = work(unsafe { &mut *self.value.get() });
        self.is_locked.store(false, Release);
        result
    }
}

static CONTEXTS: [Locked<Option<&'static mut Context>>; CARDS] = [const { Locked::new(None) }; _];
/// Each changes only under its context's lock, and under that for adding.
static IDS: [AtomicU64; CARDS] = [const { AtomicU64::new(u64::MAX) }; _];
static ADDING: Locked<()> = Locked::new(());

/// While the process has one context, and nobody on its card asks for anything: when it is to look again.
static ALONE_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Whether a launch can go with no look at its context. A new context is thus noticed only at the next lookout.
pub fn is_left_alone() -> bool {
    system::coarse_now() < ALONE_UNTIL.load(Relaxed)
}

/// `id` is that of this thread's context. `None` if it takes no turns.
pub fn with<T>(id: u64, work: impl FnOnce(&mut Context) -> T) -> Option<T> {
    let find = || IDS.iter().position(|known| known.load(Relaxed) == id);
    let at = find().or_else(|| ADDING.with(|()| find().or_else(|| add(id))))?;
    CONTEXTS[at].with(|context| context.as_deref_mut().filter(|_| IDS[at].load(Relaxed) == id).map(work))
}

/// With no place left, it takes that of the context that has been idle for longest, and so has most likely ended.
#[cold]
#[inline(never)]
fn add(id: u64) -> Option<usize> {
    let (terms, seat) = Seat::take(current_card()?)?;
    let seen_at = |at: &usize| CONTEXTS[*at].with(|context| context.as_ref().map(|it| it.pacer.row.seen_at));
    let at = (0..CARDS).min_by_key(seen_at)?;
    let context =
        Context { pacer: Pacer::new(terms), seat, events: Events::default(), rows: [Row::default(); _] };
    CONTEXTS[at].with(|slot| {
        match slot {
            Some(old) => **old = context,
            empty => {
                let mut place = system::new_pages(size_of::<Context>())?.cast();
                // SAFETY: the pages are new, large enough and never given back.
                *empty = Some(unsafe {
                    place.write(context);
                    place.as_mut()
                });
            }
        }
        IDS[at].store(id, Relaxed);
        Some(at)
    })
}
