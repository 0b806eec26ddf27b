//! The limits file. A container gets it together with the library that reads it. A later agent reads it too.

use alloc::vec::Vec;
use core::fmt;

use crate::usage::CARDS;

/// A card's UUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(pub u128);

impl Uuid {
    /// Reads what `nvidia-smi -L` shows.
    pub fn parse(text: &str) -> Option<Self> {
        let mut digits = text.strip_prefix("GPU-")?.chars().filter(|letter| *letter != '-');
        let number =
            (0..32).try_fold(0, |sum, _| Some(sum << 4 | u128::from(digits.next()?.to_digit(16)?)))?;
        digits.next().is_none().then_some(Self(number))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |from: u32, digits: u32| self.0 << (4 * from) >> (128 - 4 * digits);
        let [a, b, c, d, e] = [part(0, 8), part(8, 4), part(12, 4), part(16, 4), part(20, 12)];
        write!(f, "GPU-{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Tells this container's slots from those of the pod's other containers.
    pub container: u64,
    /// Bytes that the driver takes for each process on a card, and that no request shows.
    pub overhead: u64,
    /// Bytes of that which the card has kept back for the pod, and which it may therefore take beyond its share.
    pub allowance: u64,
    /// In the same order for all containers of a pod. Nothing may be taken of any other card.
    pub cards: Vec<CardLimit>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardLimit {
    pub uuid: Uuid,
    pub container: u64,
    pub pod: u64,
}

impl Limits {
    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace().peekable();
        let mut number = |name| words.next_if_eq(&name).and_then(|_| words.next())?.parse().ok();
        let (container, overhead) = (number("container")?, number("overhead")?);
        let allowance = number("allowance").unwrap_or(0);
        let mut cards = Vec::new();
        while let Some(uuid) = words.next() {
            let mut bytes = || words.next()?.parse().ok();
            cards.push(CardLimit { uuid: Uuid::parse(uuid)?, container: bytes()?, pod: bytes()? });
        }
        (cards.len() <= CARDS).then_some(Self { container, overhead, allowance, cards })
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "container {}\noverhead {}\nallowance {}",
            self.container, self.overhead, self.allowance
        )?;
        self.cards.iter().try_for_each(|card| writeln!(f, "{} {} {}", card.uuid, card.container, card.pod))
    }
}
