//! Sizes of GPU memory. Requests round up, capacity rounds down, and arithmetic saturates.

use std::{fmt, iter::Sum, ops, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::quantity;

/// An amount of memory in mebibytes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct Mib(u64);

impl Mib {
    pub const ZERO: Self = Self(0);

    pub const fn new(mib: u64) -> Self {
        Self(mib)
    }

    pub const fn gib(gib: u64) -> Self {
        Self(gib.saturating_mul(1024))
    }

    pub const fn from_bytes_up(bytes: u64) -> Self {
        Self(bytes.div_ceil(1 << 20))
    }

    pub const fn from_bytes_down(bytes: u64) -> Self {
        Self(bytes >> 20)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    pub const fn bytes(self) -> u64 {
        self.0.saturating_mul(1 << 20)
    }

    pub const fn is_zero(&self) -> bool {
        self.0 == 0
    }

    /// The size as it is written in a manifest.
    pub fn quantity(self) -> String {
        if self.0.is_multiple_of(1024) { format!("{}Gi", self.0 / 1024) } else { format!("{}Mi", self.0) }
    }
}

/// Always exact, so that two sizes in one message never look equal when they are not.
impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 >= 1024 && self.0.is_multiple_of(256) {
            f.pad(&format!("{} GiB", self.0 as f64 / 1024.0))
        } else {
            f.pad(&format!("{} MiB", self.0))
        }
    }
}

impl FromStr for Mib {
    type Err = String;

    /// Reads a setting such as `256Mi`.
    fn from_str(text: &str) -> Result<Self, String> {
        match quantity::units(text) {
            Ok(bytes @ 1..0x10_0000) => {
                Err(format!("it means {bytes} bytes; add a unit, as in 512Mi or 80Gi"))
            }
            Ok(bytes) => Ok(Self::from_bytes_up(bytes)),
            Err(error) => Err(format!("it {error}; write a size such as 512Mi or 80Gi")),
        }
    }
}

impl ops::Add for Mib {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Mib {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl ops::Mul<u64> for Mib {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl Sum for Mib {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, ops::Add::add)
    }
}

/// Part of a card, in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Fraction(u32);

impl Fraction {
    /// No request is this, but a sum or a remainder can be.
    pub const ZERO: Self = Self(0);
    pub const TENTH: Self = Self(100_000);
    pub const ONE: Self = Self(1_000_000);

    /// `None` unless the fraction is above 0 and at most 1.
    pub fn from_millionths(millionths: u128) -> Option<Self> {
        (1..=u128::from(Self::ONE.0)).contains(&millionths).then_some(Self(millionths as u32))
    }

    pub const fn millionths(self) -> u32 {
        self.0
    }

    pub fn percent(self) -> f64 {
        f64::from(self.0) / 10_000.0
    }

    /// Rounds down, unlike other requests, so that two halves always fit on one card.
    pub fn of(self, card: Mib) -> Mib {
        Mib((card.0.saturating_mul(u64::from(self.0)) / u64::from(Self::ONE.0)).max(1))
    }
}

impl ops::Sub for Fraction {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl ops::Add for Fraction {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl fmt::Display for Fraction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.percent())
    }
}

/// What one of `aliyun.com/gpu-mem` means in this cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Unit {
    #[default]
    GiB,
    MiB,
}

impl Unit {
    pub fn size(self, units: u64) -> Mib {
        match self {
            Self::GiB => Mib::gib(units),
            Self::MiB => Mib::new(units),
        }
    }

    /// Whole units in `size`, rounded down.
    pub fn count(self, size: Mib) -> u64 {
        size.0 / self.size(1).0
    }

    /// A share as Aliyun's variables give it. Programs size themselves by it, so it rounds down, but never to 0.
    pub fn share(self, size: Mib) -> u64 {
        self.count(size).max(1)
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for Unit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "GiB" => Ok(Self::GiB),
            "MiB" => Ok(Self::MiB),
            _ => Err("the unit is GiB or MiB"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_exactly() {
        let printed = [512, 1536, 3072, 32510].map(|mib| Mib::new(mib).to_string());
        assert_eq!(printed, ["512 MiB", "1.5 GiB", "3 GiB", "32510 MiB"]);
    }

    #[test]
    fn requests_round_up_and_capacity_rounds_down() {
        assert_eq!(Mib::from_bytes_up(4_000_000_000), Mib::new(3815));
        assert_eq!(Mib::from_bytes_down(4_000_000_000), Mib::new(3814));
        assert_eq!(Unit::GiB.count(Mib::new(32510)), 31);
        assert_eq!(Mib::new(1) - Mib::new(2), Mib::ZERO);
    }

    #[test]
    fn two_halves_fit_a_card_of_odd_size() {
        let card = Mib::new(15109);
        assert!(Fraction::from_millionths(500_000).unwrap().of(card) * 2 <= card);
    }
}
