//! Pods that borrow and are resized, on one card, with an agent that dies at any point.

#![allow(clippy::unwrap_used, reason = "it is a test")]

use std::{
    cell::{Cell, RefCell},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use vramshare_cap::{
    Account, CardLimit, Grant, Lender, Limits, Memory, Refused, SlotLocks, Usage, Uuid,
    lending::{Borrower, Spare, Terms, lend},
};

/// All sizes here are in these, which is less than a loan's step.
const UNIT: u64 = 100 << 20;
const CARD: u64 = 40;
const PODS: usize = 3;
const FIRST_SIZE: u64 = 4;

/// Each pod has one process, which never ends.
struct OneProcess;

impl SlotLocks for OneProcess {
    fn own(&mut self, _: usize) -> bool {
        true
    }

    fn if_unowned(&mut self, _: usize, _: impl FnOnce()) {}
}

fn start(size: u64, limit: u64) -> (Usage, Grant<'static>, Account) {
    let grant = Grant(Box::leak(Box::new(Grant::first([[size, limit]]).map(AtomicU64::new))));
    let (usage, cards) = (Usage::private(), vec![CardLimit { uuid: Uuid(0), container: size, pod: size }]);
    (usage, grant, Account::new(Limits { cards, ..Default::default() }, usage, Some(grant)))
}

struct Pod {
    usage: Usage,
    grant: Grant<'static>,
    account: RefCell<Account>,
    blocks: RefCell<Vec<(u64, Memory)>>,
    /// The ledger's size, new size and limit.
    entry: Cell<[u64; 3]>,
    /// Its size in bytes, by the agent's last whole round.
    in_force: Cell<u64>,
}

impl Pod {
    fn held(&self) -> u64 {
        self.blocks.borrow().iter().map(|(size, _)| size).sum()
    }

    fn booked(&self) -> u64 {
        self.entry.get()[0].max(self.entry.get()[1])
    }

    fn granted(&self) -> u64 {
        self.grant.card(0).granted()
    }

    fn take(&self, size: u64) -> Result<(), Refused> {
        let memory = self.account.borrow_mut().take(Uuid(0), size * UNIT, &mut OneProcess)?;
        self.blocks.borrow_mut().push((size, memory));
        Ok(())
    }
}

/// What happens just after one of the agent's looks at a table.
#[derive(Clone, Copy, Debug)]
enum Mishap {
    Dies,
    /// That pod takes this much, if it may.
    Allocation(u64),
}

#[derive(Clone, Debug)]
enum Step {
    Take(usize, u64),
    Free(usize),
    Resize(usize, u64),
    Limit(usize, u64),
    /// Another pod's booking, in place of the one before. It starts once the ledger lets it.
    Book(u64),
    Round {
        is_quiet: bool,
        mishap: Option<(u32, Mishap)>,
    },
    WriteLedger,
    Kill,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let mishap = (0..8u32, prop_oneof![1 => Just(Mishap::Dies), 3 => (1..4u64).prop_map(Mishap::Allocation)]);
    prop_oneof![
        8 => (0..PODS, 1..12u64).prop_map(|(pod, size)| Step::Take(pod, size)),
        5 => (0..PODS).prop_map(Step::Free),
        2 => (0..PODS, 1..16u64).prop_map(|(pod, size)| Step::Resize(pod, size)),
        1 => (0..PODS, 0..CARD).prop_map(|(pod, size)| Step::Limit(pod, size)),
        2 => (0..28u64).prop_map(Step::Book),
        5 => (any::<bool>(), proptest::option::of(mishap)).prop_map(|(is_quiet, mishap)| Step::Round { is_quiet, mishap }),
        4 => Just(Step::WriteLedger),
        1 => Just(Step::Kill),
        3 => Just(Step::Restart),
    ]
}

struct Node {
    pods: Vec<Pod>,
    /// The other pod's size, and whether it has started and taken all of that.
    owner: Cell<(u64, bool)>,
    /// The ledger's note, in bytes.
    lendable: Cell<u64>,
    is_alive: Cell<bool>,
}

impl Lender for &Node {
    fn ring(&mut self) {
        self.round(false, None);
    }

    fn pause(&mut self) -> bool {
        self.is_alive.get()
    }
}

impl Node {
    fn new() -> Self {
        let pod = |limit| {
            let (usage, grant, account) = start(FIRST_SIZE * UNIT, limit * UNIT);
            let entry = Cell::new([FIRST_SIZE, FIRST_SIZE, limit]);
            Pod {
                usage,
                grant,
                account: account.into(),
                blocks: RefCell::default(),
                entry,
                in_force: Cell::new(0),
            }
        };
        Self {
            pods: [0, 20, 30].map(pod).into(),
            owner: Cell::default(),
            lendable: Cell::new(0),
            is_alive: true.into(),
        }
    }

    fn unbooked(&self) -> u64 {
        CARD - self.owner.get().0 - self.pods.iter().map(Pod::booked).sum::<u64>()
    }

    fn round(&self, is_quiet: bool, mishap: Option<(u32, Mishap)>) {
        let looks = &Cell::new(0);
        let read = |at: usize| {
            move || {
                let held = self.pods[at].usage.held(0, 0)[1];
                match mishap.filter(|(look, _)| *look == looks.get()) {
                    Some((_, Mishap::Dies)) => resume_unwind(Box::new(())),
                    Some((_, Mishap::Allocation(size))) => _ = self.pods[at].take(size),
                    None => {}
                }
                looks.set(looks.get() + 1);
                held
            }
        };
        let reads: Vec<_> = (0..PODS).map(read).collect();
        let open = |pod: &Pod| Some(pod.usage.ask()).filter(|ask| *ask != pod.grant.answered());
        let borrowers: Vec<_> = (self.pods.iter().zip(&reads))
            .map(|(pod, held)| {
                let [size, new_size, limit] = pod.entry.get().map(|size| size * UNIT);
                let terms = Terms { size, new_size, limit, booked: pod.booked() * UNIT };
                Borrower {
                    terms,
                    grant: pod.grant.card(0),
                    held,
                    asked: open(pod).map(|ask| ask.bytes()),
                    is_quiet,
                    rest: Default::default(),
                }
            })
            .collect();
        let unbooked = self.unbooked() * UNIT;
        let spare = Spare { unbooked, lendable: self.lendable.get().min(unbooked) };
        self.is_alive
            .set(self.is_alive.get() && catch_unwind(AssertUnwindSafe(|| lend(&borrowers, spare))).is_ok());
        for (pod, borrower) in self.pods.iter().zip(&borrowers) {
            pod.in_force.set(if self.is_alive.get() { borrower.size() } else { 0 });
        }
        for pod in self.pods.iter().filter(|_| self.is_alive.get()) {
            open(pod).inspect(|ask| pod.grant.answer(*ask));
        }
    }

    fn write_ledger(&self) {
        for pod in &self.pods {
            let [size, new, limit] = pod.entry.get();
            if new != size && pod.in_force.get() == new * UNIT {
                assert!(new > size || pod.held() <= new, "it was shrunk below its use");
                pod.entry.set([new, new, limit]);
            }
        }
        let lent: u64 = self.pods.iter().map(|pod| pod.granted().saturating_sub(pod.booked() * UNIT)).sum();
        self.lendable.set(lent.max(self.unbooked() * UNIT));
        if lent <= self.unbooked() * UNIT {
            self.owner.set((self.owner.get().0, true));
        }
    }

    fn take(mut self: &Self, pod: &Pod, size: u64) {
        self.round(false, None);
        let ([own, new, limit], total) = (pod.entry.get(), pod.held() + size);
        let used_by_others = self
            .pods
            .iter()
            .filter(|it| !std::ptr::eq(*it, pod))
            .map(|it| it.held().saturating_sub(it.booked()));
        let spare = (self.lendable.get() / UNIT).min(self.unbooked()).saturating_sub(used_by_others.sum());
        let is_owed = match self.is_alive.get() {
            true => total <= own.min(new) || (own == new && total <= limit && total <= own + spare),
            false => total * UNIT <= pod.grant.card(0).ceiling(),
        };
        let is_taken = loop {
            match pod.take(size) {
                Err(Refused { need: Some(need) }) if need.borrow(&mut self) => {}
                result => break result.is_ok(),
            }
        };
        assert!(is_taken || !is_owed, "{total} was refused, with {own} and {spare} to borrow");
        assert!(
            !is_taken || !self.is_alive.get() || total <= own.max(new).max(limit),
            "it has passed its limit"
        );
    }

    fn apply(&self, step: Step) {
        match step {
            Step::Take(pod, size) => self.take(&self.pods[pod], size),
            Step::Free(pod) => drop(self.pods[pod].blocks.borrow_mut().pop()),
            Step::Resize(pod, new) => {
                let (pod, [size, pending, limit]) = (&self.pods[pod], self.pods[pod].entry.get());
                if size == pending && new <= pod.booked() + self.unbooked() {
                    pod.entry.set([size, new, limit]);
                }
            }
            Step::Limit(pod, limit) => self.pods[pod].entry.update(|[size, new, _]| [size, new, limit]),
            Step::Book(size) if size <= self.unbooked() + self.owner.get().0 => {
                self.owner.set((size, false));
                self.owner.set((size, self.lendable.get() <= self.unbooked() * UNIT));
            }
            Step::Round { is_quiet, mishap } => self.round(is_quiet, mishap),
            Step::WriteLedger if self.is_alive.get() => self.write_ledger(),
            Step::Book(_) | Step::WriteLedger => {}
            Step::Kill => self.is_alive.set(false),
            Step::Restart => self.is_alive.set(true),
        }
    }

    fn check(&self) {
        let of_owner = if let (size, true) = self.owner.get() { size * UNIT } else { 0 };
        let at_worst = self.pods.iter().map(|pod| pod.granted().max(pod.entry.get()[0] * UNIT));
        assert!(of_owner + at_worst.sum::<u64>() <= CARD * UNIT, "the card could be passed");
        for pod in &self.pods {
            let [size, new, _] = pod.entry.get();
            assert!(pod.held() * UNIT <= pod.granted(), "it holds what was taken back");
            assert!(pod.grant.card(0).ceiling() >= size.min(new) * UNIT, "it cannot have its request");
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_card_is_passed_and_no_pod_is_refused_its_request_or_a_loan_that_can_be_had(steps in vec(step(), 1..150)) {
        let node = Node::new();
        node.write_ledger();
        for step in steps {
            node.apply(step);
            node.check();
        }
    }
}

#[test]
fn a_loan_that_is_taken_back_is_never_one_that_an_allocation_has_just_used() {
    let ((usage, grant, mut account), is_over) = (start(UNIT, 9 * UNIT), AtomicBool::new(false));
    let round = |asked, lendable| {
        let terms = Terms { size: UNIT, new_size: UNIT, limit: 9 * UNIT, booked: UNIT };
        let pod = Borrower {
            terms,
            grant: grant.card(0),
            held: &|| usage.held(0, 0)[1],
            asked,
            is_quiet: false,
            rest: Default::default(),
        };
        lend(&[pod], Spare { unbooked: lendable, lendable });
    };
    let mut short = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                round(Some(5 * UNIT), 8 * UNIT);
                round(None, 0);
            }
        });
        for _ in 0..20_000 {
            let _memory = std::iter::repeat_with(|| account.take(Uuid(0), 5 * UNIT, &mut OneProcess))
                .find(Result::is_ok);
            short += usize::from(grant.card(0).granted() < 5 * UNIT);
        }
        is_over.store(true, SeqCst);
    });
    assert_eq!(short, 0);
}

#[test]
fn only_the_first_allocation_waits_for_a_dead_agent_and_each_is_counted_once() {
    struct Dead(u32);
    impl Lender for Dead {
        fn ring(&mut self) {}
        fn pause(&mut self) -> bool {
            self.0 += 1;
            self.0 < 10
        }
    }
    let ((usage, _, mut account), mut agent) = (start(UNIT, 9 * UNIT), Dead(0));
    for _ in 0..3 {
        let need = account.take(Uuid(0), 2 * UNIT, &mut OneProcess).err().unwrap().need.unwrap();
        assert!(!need.borrow(&mut agent));
    }
    assert_eq!((agent.0, usage.refusals().count), (10, 3));
}
