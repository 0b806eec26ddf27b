//! The workloads of a run: what each asks for, in which spelling, and how it ends.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::card::{A10, Card, T4};

/// The label that holds the number of a pod's order.
pub const ORDER_LABEL: &str = "chaos/order";

/// One workload.
#[derive(Clone, Debug)]
pub struct Order {
    pub number: usize,
    pub kind: Kind,
    pub pods: u32,
    pub need: Need,
    pub spelling: Spelling,
    pub ending: Ending,
    /// How long its pods run.
    pub life: Duration,
    /// How long they keep running after SIGTERM.
    pub linger: Duration,
    pub rank: Rank,
    /// Whether a disruption budget forbids the eviction of its pods.
    pub has_budget: bool,
    pub role: Role,
    pub hindrance: Option<Hindrance>,
}

/// What makes a pod stay for the whole run, and so get in the way of others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// It names a scheduler that does not exist.
    NeverTried,
    /// It runs, is restarted only if it fails, and never ends.
    Notebook,
    /// It waits for a card that has a notebook, and does not fit beside that.
    TooLarge,
}

/// What its containers do with their memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Under the cap, each asks for more than its share and then takes all of it.
    Greedy,
    /// The same, once the hoarder on its card has gone.
    Neighbour,
    /// It does not load the cap, and takes whatever is free.
    Hoarder,
}

/// Each but the first is a PriorityClass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    Usual,
    Raised,
    Urgent,
    /// As urgent, but it preempts nobody.
    Patient,
}

impl Rank {
    pub fn priority(self) -> i32 {
        match self {
            Self::Usual => 0,
            Self::Raised => 100,
            Self::Urgent | Self::Patient => 1000,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod,
    /// Bare pods that start together.
    Group,
    Job,
    Deployment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Native,
    Aliyun,
    KubeShare,
    Hami,
    Kai,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exits,
    Deleted,
    ForceDeleted,
    /// Deleted just after its creation, wherever it has got to. In a run with faults, by force.
    Abandoned,
}

/// What each pod of an order needs.
#[derive(Clone, Debug)]
pub struct Need {
    /// For the container `main`, on each card.
    pub size: Size,
    /// The GiB of a second container, `extra`, and of an init container, `init`.
    pub extra: Option<u64>,
    pub init: Option<u64>,
    pub cards: usize,
    /// Whether it takes all of a slice or a card that holds its size.
    pub isolated: bool,
    pub model: Option<&'static str>,
    pub uuid: Option<String>,
    pub avoid_uuid: Option<String>,
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Gib(u64),
    Percent(u64),
}

impl Need {
    pub fn of(size: Size) -> Self {
        Self {
            size,
            extra: None,
            init: None,
            cards: 1,
            isolated: false,
            model: None,
            uuid: None,
            avoid_uuid: None,
            node: None,
        }
    }

    /// Each container's name and size.
    pub fn containers(&self) -> impl Iterator<Item = (&'static str, Size)> {
        let others = [("extra", self.extra), ("init", self.init)];
        [("main", self.size)]
            .into_iter()
            .chain(others.into_iter().filter_map(|(name, gib)| Some((name, Size::Gib(gib?)))))
    }

    /// The MiB that one container takes on `card`.
    pub fn mib_of(&self, container: &str, card: &Card) -> u64 {
        match self.containers().find(|(name, _)| *name == container) {
            Some((_, Size::Gib(gib))) if self.isolated => card.mib.max(gib * 1024),
            Some((_, Size::Gib(gib))) => gib * 1024,
            Some((_, Size::Percent(percent))) => card.mib * percent / 100,
            None => 0,
        }
    }

    /// The MiB that the pod holds of `card`.
    pub fn mib_on(&self, card: &Card) -> u64 {
        (self.mib_of("main", card) + self.mib_of("extra", card)).max(self.mib_of("init", card))
    }

    pub fn accepts(&self, card: &Card) -> bool {
        (self.isolated || !card.is_slice)
            && self.model.is_none_or(|model| model == card.model)
            && self.uuid.as_ref().is_none_or(|uuid| *uuid == card.uuid)
            && self.avoid_uuid.as_ref() != Some(&card.uuid)
            && self.node.as_ref().is_none_or(|node| *node == card.node)
    }

    /// Each of these fits the empty cluster.
    fn random(rng: &mut StdRng, cards: &[Card]) -> (Self, Spelling) {
        use Spelling::*;
        let gib = Self::of(Size::Gib(pick(rng, &[1, 2, 3, 3, 4, 5, 6, 7, 9, 12])));
        let part = Self::of(Size::Percent(pick(rng, &[25, 25, 50, 75])));
        let small = Self::of(Size::Gib(rng.random_range(1..=4)));
        let (card, model) = (&cards[rng.random_range(0..cards.len())], Some(pick(rng, &[T4.0, A10.0])));
        let whole = Self { cards: rng.random_range(1..=2), ..Self::of(Size::Percent(100)) };
        // Each with the spellings that can say it.
        let (need, spellings): (_, &[_]) = match rng.random_range(0..100) {
            0..8 => (Self { isolated: true, ..gib }, &[Native, Native, Aliyun]),
            8..49 => (gib, &[Native, Native, Native, Aliyun, Aliyun, KubeShare, Hami, Kai]),
            49..55 => (Self { init: Some(rng.random_range(1..=6)), ..small }, &[Native, Aliyun]),
            55..68 => (part, &[Native, KubeShare, Hami, Kai]),
            68..75 => (Self { extra: Some(rng.random_range(1..=4)), ..small }, &[Native, Aliyun, Hami]),
            75..82 => (Self { cards: 2, ..small }, &[Native, Hami, Kai]),
            82..84 => (whole, &[Native, KubeShare, Hami]),
            84..91 => (Self { model, ..gib }, &[Native, KubeShare, Hami]),
            91..95 => (Self { avoid_uuid: Some(card.uuid.clone()), ..gib }, &[Native, Hami]),
            _ => (Self { node: Some(card.node.clone()), ..gib }, &[Native]),
        };
        (need, pick(rng, spellings))
    }
}

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

impl Order {
    pub fn random(number: usize, rng: &mut StdRng, cards: &[Card]) -> Self {
        use Ending::*;
        let (mut need, mut spelling) = Need::random(rng, cards);
        let (kind, pods, ending) = match rng.random_range(0..100) {
            0..62 => (
                Kind::Pod,
                1,
                pick(rng, &[Exits, Exits, Deleted, Deleted, ForceDeleted, ForceDeleted, Abandoned]),
            ),
            62..78 => (Kind::Job, rng.random_range(1..=3), Exits),
            78..93 => (Kind::Deployment, rng.random_range(1..=3), pick(rng, &[Deleted, ForceDeleted])),
            _ => (Kind::Group, rng.random_range(2..=3), Deleted),
        };
        // The pods of these must all run at once.
        if matches!(kind, Kind::Group | Kind::Deployment) && pods > 1 {
            need = Need::of(Size::Gib(rng.random_range(2..=7)));
            spelling = pick(rng, &[Spelling::Native, Spelling::Aliyun, Spelling::KubeShare]);
        }
        let life = Duration::from_millis(rng.random_range(500..3000));
        let linger = Duration::from_millis(pick(rng, &[0, 0, 0, 1000, 10_000]));
        let rank = [Rank::Raised, Rank::Raised, Rank::Urgent, Rank::Urgent, Rank::Patient];
        let (rank, has_budget) =
            (rank.get(rng.random_range(0..20)).copied().unwrap_or(Rank::Usual), rng.random_bool(0.2));
        Self {
            number,
            kind,
            pods,
            need,
            spelling,
            ending,
            life,
            linger,
            rank,
            has_budget,
            role: Role::Greedy,
            hindrance: None,
        }
    }

    /// One pod that nothing may preempt, and that runs until it is deleted.
    pub fn on_card(number: usize, role: Role, gib: u64, card: &Card) -> Self {
        Self {
            number,
            kind: Kind::Pod,
            pods: 1,
            need: Need { uuid: Some(card.uuid.clone()), ..Need::of(Size::Gib(gib)) },
            spelling: Spelling::Native,
            ending: Ending::Deleted,
            life: Duration::ZERO,
            linger: Duration::ZERO,
            rank: Rank::Patient,
            has_budget: false,
            role,
            hindrance: None,
        }
    }

    pub fn name(&self) -> String {
        format!("{:?}-{}", self.kind, self.number).to_lowercase()
    }
}
