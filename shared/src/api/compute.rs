//! A pod's share of each of its cards' time.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Fraction;

/// In millionths of a card's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Compute {
    /// What it gets whenever it has work. A card's guarantees add up to all of its time at most.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guarantee: Option<Fraction>,
    /// The most that it gets. Absent: the whole card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Fraction>,
    /// Whether its neighbours stand back while it has work, within its guarantee.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub critical: bool,
}

impl Compute {
    pub fn new(guarantee: Option<Fraction>, limit: Option<Fraction>) -> Self {
        Self { guarantee, limit: limit.filter(|limit| *limit != Fraction::ONE), critical: false }
    }

    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    /// What it books of a card's time.
    pub fn booked(self) -> Fraction {
        self.guarantee.unwrap_or(Fraction::ZERO)
    }

    pub(super) fn is_sane(self) -> bool {
        let limit = self.limit.unwrap_or(Fraction::ONE);
        self.booked() <= limit && Fraction::ZERO < limit && limit <= Fraction::ONE
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let compute = if self.critical { "critical compute" } else { "compute" };
        match (self.guarantee, self.limit) {
            (Some(least), Some(most)) if least == most => write!(f, "{least} {compute}"),
            (Some(least), Some(most)) => write!(f, "{least} to {most} {compute}"),
            (Some(least), None) => write!(f, "at least {least} {compute}"),
            (None, Some(most)) => write!(f, "at most {most} compute"),
            (None, None) => f.write_str("no compute share"),
        }
    }
}
