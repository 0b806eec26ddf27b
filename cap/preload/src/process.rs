//! This process's account and objects, behind a lock that survives signals and forks.
//!
//! The lock is never held across a call to the driver. Nothing may be allocated or dropped outside it.

use core::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicI64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use vramshare_cap::{Account, Handle, Memory, Objects, Refused, Uuid, View};

use crate::{
    bell::Bell,
    files::{self, Locks},
    heap::HEAP,
    system::{self, BlockedSignals, Errno},
};

pub struct Process {
    pub account: Account,
    pub locks: Locks,
    pub objects: Objects,
}

impl Process {
    pub fn take(&mut self, card: Uuid, bytes: u64) -> Result<Memory, Refused> {
        self.account.take(card, bytes, &mut self.locks)
    }

    /// A handle is not known if its client's descriptor was replaced by a copy, or a fork came in the middle of a change.
    pub fn card_to_charge(&self, parent: Handle) -> Option<Uuid> {
        self.objects.card(parent).or(self.account.only_card())
    }

    pub fn settle(&mut self, memory: &mut Memory, bytes: u64) -> Result<(), Refused> {
        self.account.settle(memory, bytes, &mut self.locks)
    }

    pub fn view(&mut self, card: Uuid) -> Option<View> {
        self.account.view(card, &mut self.locks)
    }
}

struct Guarded(UnsafeCell<Option<Process>>);

// SAFETY: it is reached only under the lock.
unsafe impl Sync for Guarded {}

static STATE: Guarded = Guarded(UnsafeCell::new(None));
/// The PID of the process one of whose threads holds the lock, or 0.
static HOLDER: AtomicI64 = AtomicI64::new(0);
/// The PID of the process that the state is about.
static OWNER: AtomicI64 = AtomicI64::new(0);

/// False in a child that has not yet called the driver.
pub fn is_owner() -> bool {
    OWNER.load(Relaxed) == system::pid()
}

/// As [`with`], for work that takes memory. It is done again after each loan, and the lock is free in between.
pub fn borrowing<T>(
    mut work: impl FnMut(&mut Process) -> Option<Result<T, Refused>>,
) -> Option<Result<T, Refused>> {
    let mut bell = None;
    loop {
        match with(&mut work)?? {
            Err(Refused { need: Some(need) }) if need.borrow(bell.get_or_insert_with(Bell::new)) => {}
            result => return Some(result),
        }
    }
}

/// `None` where there are no limits.
pub fn with<T>(work: impl FnOnce(&mut Process) -> T) -> Option<T> {
    let (_errno, _signals, pid) = (Errno::keep(), BlockedSignals::all(), system::pid());
    let holder = loop {
        match HOLDER.swap(pid, Acquire) {
            holder if holder == pid => system::pause(),
            holder => break holder,
        }
    };
    // SAFETY: the lock is held. If the parent had it at the fork, its thread is not here to finish, and what it left is
    // not touched.
    let state = unsafe {
        if holder != 0 {
            STATE.0.get().write(None);
            HEAP.forget_free_blocks();
        }
        &mut *STATE.0.get()
    };
    let is_new = OWNER.swap(pid, Relaxed) != pid;
    match state {
        None => {
            *state =
                files::open().map(|(account, locks)| Process { account, locks, objects: Objects::default() })
        }
        Some(process) if is_new => {
            process.account.leave_parent();
            process.objects.leave_parent();
        }
        Some(_) => {}
    }
    let result = state.as_mut().map(|process| {
        let result = work(process);
        process.account.top_up();
        result
    });
    HOLDER.store(0, Release);
    result
}
