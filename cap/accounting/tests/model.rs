//! The accounting against a model that keeps everything, and works each sum out afresh.

#![allow(clippy::unwrap_used, reason = "it is a test")]

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Barrier, Mutex, atomic::Ordering},
};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use vramshare_cap::{
    Account, CardLimit, Handle, Limits, Objects, SlotLocks, Usage, Uuid, View, usage::SLOTS,
};

const CONTAINER_LIMIT: u64 = 100;
const POD_LIMIT: u64 = 150;
const OVERHEAD: u64 = 7;
const CLIENT: u32 = 1000;
/// By card.
const DEVICES: [u32; 2] = [100, 101];
const DESCRIPTOR: i32 = 3;

/// The kernel's file locks, as one process sees them.
#[derive(Clone, Default)]
struct Locks {
    owners: Arc<Mutex<BTreeMap<usize, usize>>>,
    process: usize,
}

impl SlotLocks for Locks {
    fn own(&mut self, slot: usize) -> bool {
        let mut owners = self.owners.lock().unwrap();
        !owners.contains_key(&slot) && owners.insert(slot, self.process).is_none()
    }

    fn if_unowned(&mut self, slot: usize, clear: impl FnOnce()) {
        if !self.owners.lock().unwrap().contains_key(&slot) {
            clear();
        }
    }
}

fn limits(container: u64, overhead: u64) -> Limits {
    let card = |card| CardLimit { uuid: Uuid(card), container: CONTAINER_LIMIT, pod: POD_LIMIT };
    Limits { container, overhead, allowance: 0, cards: vec![card(0), card(1)] }
}

fn handle(object: u32) -> Handle {
    Handle { client: CLIENT, object }
}

#[derive(Clone, Debug)]
enum Step {
    Take {
        object: u32,
        card: usize,
        asked: u64,
        given: u64,
    },
    Duplicate {
        from: u32,
        to: u32,
        card: usize,
    },
    Free {
        object: u32,
        succeeds: bool,
    },
    FreeDevice {
        card: usize,
    },
    Map {
        object: u32,
        card: usize,
        pages: (u64, u64),
    },
    Unmap {
        card: usize,
        pages: (u64, u64),
    },
    FreeRange,
    Export {
        object: u32,
        descriptor: i32,
    },
    Import {
        object: u32,
        descriptor: i32,
        card: usize,
    },
    Close {
        descriptor: i32,
    },
    Kill,
    /// The child goes on in its parent's place, and the parent stands still.
    Fork,
}

fn step() -> impl Strategy<Value = Step> {
    let (object, card, pages, descriptor) = (|| 1..6u32, || 0..2usize, || (0..6u64, 0..6u64), || 4..6);
    prop_oneof![
        8 => (object(), card(), 0..60u64, 0..60u64).prop_map(|(object, card, asked, given)| Step::Take { object, card, asked, given }),
        2 => (object(), object(), card()).prop_map(|(from, to, card)| Step::Duplicate { from, to, card }),
        6 => (object(), any::<bool>()).prop_map(|(object, succeeds)| Step::Free { object, succeeds }),
        1 => card().prop_map(|card| Step::FreeDevice { card }),
        4 => (object(), card(), pages()).prop_map(|(object, card, pages)| Step::Map { object, card, pages }),
        3 => (card(), pages()).prop_map(|(card, pages)| Step::Unmap { card, pages }),
        1 => Just(Step::FreeRange),
        2 => (object(), descriptor()).prop_map(|(object, descriptor)| Step::Export { object, descriptor }),
        2 => (object(), descriptor(), card()).prop_map(|(object, descriptor, card)| Step::Import { object, descriptor, card }),
        1 => (DESCRIPTOR..6).prop_map(|descriptor| Step::Close { descriptor }),
        1 => Just(Step::Kill),
        1 => Just(Step::Fork),
    ]
}

/// Who refers to a block of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Object(u32),
    Page(usize, u64),
    Descriptor(i32),
}

/// A serial number, the card and the size.
type Block = (usize, usize, u64);

#[derive(Clone, Default)]
struct Model {
    container: u64,
    blocks: BTreeMap<Holder, Block>,
    /// The card whose device is each object's parent.
    parents: BTreeMap<u32, usize>,
}

impl Model {
    fn held(&self, card: usize) -> u64 {
        let blocks: BTreeSet<_> = self.blocks.values().filter(|block| block.1 == card).collect();
        blocks.iter().map(|block| block.2).sum::<u64>() + if blocks.is_empty() { 0 } else { OVERHEAD }
    }

    fn copy(&mut self, from: Holder, to: Holder) {
        match self.blocks.get(&from).copied() {
            Some(block) => self.blocks.insert(to, block),
            None => self.blocks.remove(&to),
        };
    }

    fn is_free(&self, object: u32) -> bool {
        !self.blocks.contains_key(&Holder::Object(object))
    }
}

struct Process {
    account: Account,
    objects: Objects,
    locks: Locks,
    model: Model,
}

struct Pod {
    usage: Usage,
    /// The first two are of one container.
    processes: Vec<Process>,
    forked_from: Vec<Model>,
    serial: usize,
}

impl Pod {
    fn new() -> Self {
        let (mut pod, locks) = (
            Self { usage: Usage::private(), processes: Vec::new(), forked_from: Vec::new(), serial: 0 },
            Locks::default(),
        );
        pod.processes = [0, 0, 1].map(|container| pod.spawn(container, &locks)).into();
        pod
    }

    fn spawn(&mut self, container: u64, locks: &Locks) -> Process {
        self.serial += 1;
        Process {
            account: Account::new(limits(container, OVERHEAD), self.usage, None),
            objects: Objects::default(),
            locks: Locks { process: self.serial, ..locks.clone() },
            model: Model { container, ..Default::default() },
        }
    }

    fn room(&self, container: u64, card: usize) -> u64 {
        let all = || self.processes.iter().map(|process| &process.model).chain(&self.forked_from);
        let own: u64 = all().filter(|model| model.container == container).map(|model| model.held(card)).sum();
        (CONTAINER_LIMIT - own).min(POD_LIMIT - all().map(|model| model.held(card)).sum::<u64>())
    }

    fn apply(&mut self, at: usize, step: Step) {
        self.serial += 1;
        let rooms = [0, 1].map(|card| self.room(self.processes[at].model.container, card));
        let Process { account, objects, locks, model } = &mut self.processes[at];
        if objects.card(handle(DEVICES[0])).or(objects.card(handle(DEVICES[1]))).is_none() {
            objects.add_client(DESCRIPTOR, CLIENT);
        }
        (0..2).for_each(|card| objects.add_device(handle(DEVICES[card]), Uuid(card as u128)));
        objects.add_range(9, 0..6);

        match step {
            Step::Take { object, card, asked, given } if model.is_free(object) => {
                let taken = account.take(Uuid(card as u128), asked, locks);
                let taken =
                    taken.and_then(|mut memory| account.settle(&mut memory, given, locks).map(|()| memory));
                let overhead = if model.held(card) == 0 { OVERHEAD } else { 0 };
                assert_eq!(taken.is_ok(), asked.max(given) + overhead <= rooms[card]);
                if let Ok(memory) = taken {
                    objects.add(handle(object), DEVICES[card], Some(memory));
                    model.blocks.insert(Holder::Object(object), (self.serial, card, given));
                    model.parents.insert(object, card);
                }
            }
            Step::Duplicate { from, to, card } if model.is_free(to) => {
                objects.duplicate(handle(from), handle(to), DEVICES[card]);
                model.copy(Holder::Object(from), Holder::Object(to));
                model.parents.insert(to, card);
            }
            Step::Import { object, descriptor, card } if model.is_free(object) => {
                objects.import(descriptor, 0, handle(object), DEVICES[card]);
                model.copy(Holder::Descriptor(descriptor), Holder::Object(object));
                model.parents.insert(object, card);
            }
            Step::Take { .. } | Step::Duplicate { .. } | Step::Import { .. } => {}
            Step::Free { object, succeeds } => match (objects.free(handle(object)), succeeds) {
                (_, true) => _ = model.blocks.remove(&Holder::Object(object)),
                (freed, false) => objects.restore(freed),
            },
            Step::FreeDevice { card } => {
                drop(objects.free(handle(DEVICES[card])));
                model
                    .blocks
                    .retain(|holder, _| !matches!(holder, Holder::Object(it) if model.parents[it] == card));
            }
            Step::Map { object, card, pages: (from, to) } => {
                objects.map(9, Uuid(card as u128), from..to, Some(handle(object)));
                (from..to).for_each(|page| model.copy(Holder::Object(object), Holder::Page(card, page)));
            }
            Step::Unmap { card, pages: (from, to) } => {
                objects.map(9, Uuid(card as u128), from..to, None);
                (from..to).for_each(|page| _ = model.blocks.remove(&Holder::Page(card, page)));
            }
            Step::FreeRange => {
                objects.free_range(9, 0);
                model.blocks.retain(|holder, _| !matches!(holder, Holder::Page(..)));
            }
            Step::Export { object, descriptor } => {
                objects.export(descriptor, 0, handle(object));
                model.copy(Holder::Object(object), Holder::Descriptor(descriptor));
            }
            Step::Close { descriptor } => {
                objects.close(descriptor);
                model.blocks.retain(|holder, _| match holder {
                    Holder::Object(_) => descriptor != DESCRIPTOR,
                    holder => *holder != Holder::Descriptor(descriptor),
                });
            }
            Step::Kill => {
                let (container, locks) = (model.container, locks.clone());
                locks.owners.lock().unwrap().retain(|_, owner| *owner != locks.process);
                let next = self.spawn(container, &locks);
                std::mem::forget(std::mem::replace(&mut self.processes[at], next));
            }
            Step::Fork => {
                account.leave_parent();
                objects.leave_parent();
                locks.process = self.serial;
                self.forked_from.push(model.clone());
                model.blocks.clear();
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_process_is_refused_and_shown_exactly_what_the_model_says(steps in vec((0..3usize, step(), any::<bool>()), 1..120)) {
        let mut pod = Pod::new();
        for (at, step, looks) in steps {
            pod.apply(at, step);
            // A look reaps the dead, so half of the allocations must do that for themselves.
            for card in (0..2).filter(|_| looks) {
                let free = pod.room(pod.processes[at].model.container, card);
                let Process { account, locks, .. } = &mut pod.processes[at];
                prop_assert_eq!(account.view(Uuid(card as u128), locks), Some(View { total: CONTAINER_LIMIT, free }));
            }
        }
    }

    #[test]
    fn a_table_that_a_tenant_has_scribbled_on_crashes_and_hangs_nobody(
        words in vec((0..200usize, prop_oneof![any::<u64>(), 0..200u64, Just(u64::MAX)]), 0..40),
        asked in any::<u64>(),
    ) {
        let (usage, mut locks) = (Usage::private(), Locks::default());
        let mut account = Account::new(limits(0, OVERHEAD), usage, None);
        let _first = account.take(Uuid(0), 1, &mut locks);
        words.into_iter().for_each(|(at, word)| usage.0[at].store(word, Ordering::SeqCst));
        prop_assert_eq!(account.take(Uuid(0), asked, &mut locks).is_ok() && asked > CONTAINER_LIMIT, false);
        prop_assert!(account.view(Uuid(0), &mut locks).unwrap().free <= CONTAINER_LIMIT);
    }

    #[test]
    fn limits_are_read_back_as_they_were_written(container: u64, overhead: u64, allowance: u64, cards in vec(any::<(u128, u64, u64)>(), 0..=32)) {
        let cards = cards.into_iter().map(|(uuid, container, pod)| CardLimit { uuid: Uuid(uuid), container, pod });
        let limits = Limits { container, overhead, allowance, cards: cards.collect() };
        prop_assert!(limits.to_string().len() < 4096);
        prop_assert_eq!(Limits::parse(&limits.to_string()), Some(limits));
    }
}

#[test]
fn of_processes_that_race_for_the_last_bytes_exactly_one_wins() {
    const ROUNDS: usize = 3000;
    let (usage, locks, barrier) = (Usage::private(), Locks::default(), Barrier::new(3));
    let race = |process| {
        let (mut account, mut locks) =
            (Account::new(limits(0, 0), usage, None), Locks { process, ..locks.clone() });
        let round = |_| {
            barrier.wait();
            let taken = account.take(Uuid(0), 60, &mut locks);
            barrier.wait();
            taken.is_ok()
        };
        (0..ROUNDS).map(round).collect::<Vec<_>>()
    };
    let wins = std::thread::scope(|scope| {
        [0, 1, 2].map(|at| scope.spawn(move || race(at))).map(|it| it.join().unwrap())
    });
    assert!((0..ROUNDS).all(|round| wins.iter().filter(|wins| wins[round]).count() == 1));
    assert_eq!(usage.refusals().count, 2 * ROUNDS as u64);
}

#[test]
fn a_neighbours_card_and_a_process_past_the_last_slot_are_refused() {
    let (usage, locks) = (Usage::private(), Locks::default());
    let take = |process, card| {
        Account::new(limits(0, 0), usage, None)
            .take(Uuid(card), 0, &mut Locks { process, ..locks.clone() })
            .is_ok()
    };
    assert!(!take(0, 2));
    assert_eq!((0..=SLOTS).filter(|process| take(*process, 0)).count(), SLOTS);
}

#[test]
fn an_allowance_pays_for_a_part_of_the_first_process_and_is_never_shown() {
    let (usage, mut locks) = (Usage::private(), Locks::default());
    let mut account = Account::new(Limits { allowance: 5, ..limits(3, OVERHEAD) }, usage, None);
    assert_eq!(
        account.view(Uuid(0), &mut locks),
        Some(View { total: CONTAINER_LIMIT, free: CONTAINER_LIMIT })
    );
    let most = CONTAINER_LIMIT - OVERHEAD + 5;
    assert_eq!([most + 1, most].map(|bytes| account.take(Uuid(0), bytes, &mut locks).is_ok()), [false, true]);
    assert_eq!(usage.refusals().last_container, Some(3));
}
