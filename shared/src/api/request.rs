//! What a pod asks for, as its ticket stores it.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    card::Card,
    compute::Compute,
    reservation::is_default,
    selector::{CardSelector, Slices},
};
use crate::{Fraction, Mib, text::count};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// How much of each card.
    pub amount: Amount,
    /// How many distinct cards, all on one node.
    pub cards: u8,
    #[serde(default, skip_serializing_if = "CardSelector::is_any")]
    pub selector: CardSelector,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
    #[serde(default, skip_serializing_if = "Compute::is_none")]
    pub compute: Compute,
    /// Whether it holds its cards alone because the pod or its namespace is isolated, though it asked for less.
    #[serde(default, skip_serializing_if = "is_default")]
    pub isolated: bool,
    /// The [features](super::feature) without which an agent would serve the pod wrongly.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub requires: BTreeSet<String>,
}

impl Request {
    pub const MAX_CARDS: u8 = 32;
    /// Far above any card, and above any sum of containers that the webhook admits.
    const MAX_SIZE: Mib = Mib::new(1 << 48);

    /// `amount` of any one card.
    pub fn of(amount: Amount) -> Self {
        let (selector, compute, requires) = Default::default();
        Self { amount, cards: 1, selector, policy: None, group: None, compute, isolated: false, requires }
    }

    /// Whether the card would do as one of its cards, if it were empty.
    pub fn suits(&self, card: &Card) -> bool {
        self.amount.on(card.capacity_mib) <= card.capacity_mib && self.selector.accepts(card)
    }

    /// Whether the webhook could have written it.
    pub(super) fn is_sane(&self) -> bool {
        let amount_is_sane = match self.amount {
            Amount::Memory(size) => !size.is_zero() && size <= Self::MAX_SIZE,
            Amount::Fraction(part) => Fraction::from_millionths(part.millionths().into()).is_some(),
            Amount::Whole => true,
        };
        amount_is_sane && self.compute.is_sane() && (1..=Self::MAX_CARDS).contains(&self.cards)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.amount, self.cards) {
            (Amount::Memory(size), 1) => write!(f, "{size} on one card"),
            (Amount::Memory(size), n) => write!(f, "{size} on each of {n} cards"),
            (Amount::Fraction(part), 1) => write!(f, "{part} of one card"),
            (Amount::Fraction(part), n) => write!(f, "{part} of each of {n} cards"),
            (Amount::Whole, n) => match &self.selector.slices {
                None => f.write_str(&count(n.into(), "whole card")),
                Some(Slices::AtLeast(_)) => f.write_str("a slice or a card of its own"),
                Some(Slices::Profile(profile)) => write!(f, "{} of {profile}", count(n.into(), "slice")),
            },
        }?;
        if !self.compute.is_none() {
            write!(f, " with {}", self.compute)?;
        }
        let selector = self.selector.to_string();
        if selector.is_empty() { Ok(()) } else { write!(f, " ({selector})") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Amount {
    #[serde(rename = "mib")]
    Memory(Mib),
    #[serde(rename = "millionths")]
    Fraction(Fraction),
    /// The whole card, held alone.
    Whole,
}

impl Amount {
    /// The size on a card that can hand out `capacity`.
    pub fn on(self, capacity: Mib) -> Mib {
        match self {
            Self::Memory(size) => size,
            Self::Fraction(part) => part.of(capacity),
            Self::Whole => capacity,
        }
    }
}

impl From<Fraction> for Amount {
    fn from(part: Fraction) -> Self {
        if part == Fraction::ONE { Self::Whole } else { Self::Fraction(part) }
    }
}

/// How to choose among the cards that fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Leave the memory that the cluster's usual requests can best use.
    #[default]
    Fragmentation,
    /// Best fit: the fullest card.
    Pack,
    /// The emptiest card.
    Spread,
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "fragmentation" => Ok(Self::Fragmentation),
            "pack" | "binpack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err("write pack, spread or fragmentation"),
        }
    }
}

/// Pods of one namespace that start together or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    pub name: String,
    /// How many members must fit before any is placed.
    pub size: u32,
    /// NCCL refuses two ranks on one card.
    #[serde(default, skip_serializing_if = "is_default")]
    pub distinct_cards: bool,
    /// All ranks go at the pace of the slowest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub one_model: bool,
    /// Whether the size also counts the pods that name the group and ask for no GPU, as a PodGroup's does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub counts_all_pods: bool,
}

impl Group {
    pub const MAX_SIZE: u32 = 1000;

    pub fn new(name: impl Into<String>, size: u32) -> Self {
        Self { name: name.into(), size, distinct_cards: true, one_model: true, counts_all_pods: false }
    }
}
