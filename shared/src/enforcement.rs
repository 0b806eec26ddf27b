//! The choices of who is evicted.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What happens to a pod that uses a card beyond a booking. It is named in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Enforcement {
    Warn,
    /// It is evicted once it cuts into memory that another pod has booked.
    #[default]
    Protect,
    /// It is also evicted after the grace period.
    Evict,
}

impl FromStr for Enforcement {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "warn" => Ok(Self::Warn),
            "protect" => Ok(Self::Protect),
            "evict" => Ok(Self::Evict),
            _ => Err("write protect, evict or warn"),
        }
    }
}

/// Which pods are evicted from a card that has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FailedCardEviction {
    None,
    /// Those that a controller will start again elsewhere.
    #[default]
    Replaceable,
    All,
}

impl FromStr for FailedCardEviction {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "false" => Ok(Self::None),
            "replaceable" => Ok(Self::Replaceable),
            "true" => Ok(Self::All),
            _ => Err("write replaceable, true or false"),
        }
    }
}
