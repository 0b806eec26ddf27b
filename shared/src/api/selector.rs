//! Which cards a pod will accept.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::card::Card;
use crate::{Fraction, Mib};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CardSelector {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<ModelPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid_models: Vec<ModelPattern>,
    /// Those that its namespace was kept to when the pod was created.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed_models: Vec<ModelPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uuids: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid_uuids: Vec<String>,
    /// The least capacity, for a pod that holds its cards alone and has named a size.
    #[serde(skip_serializing_if = "Mib::is_zero")]
    pub min_mib: Mib,
    /// The most capacity, for a pod whose namespace could not be charged for a larger card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_mib: Option<Mib>,
    /// Without this it takes no MIG slice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slices: Option<Slices>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Slices {
    /// A slice that is at least this part of its card, or else a whole card.
    AtLeast(Fraction),
    /// Only slices of this profile, written as in the name of NVIDIA's resource.
    Profile(String),
}

impl CardSelector {
    /// Whether it takes every physical card, and no slice.
    pub fn is_any(&self) -> bool {
        [&self.models, &self.avoid_models, &self.allowed_models].iter().all(|list| list.is_empty())
            && self.goes_by_model()
            && self.slices.is_none()
    }

    /// Whether cards of one model are all alike to it.
    pub fn goes_by_model(&self) -> bool {
        !self.names_uuids() && self.min_mib.is_zero() && self.max_mib.is_none()
    }

    pub fn names_uuids(&self) -> bool {
        !self.uuids.is_empty() || !self.avoid_uuids.is_empty()
    }

    pub fn accepts(&self, card: &Card) -> bool {
        let is_model =
            |patterns: &[ModelPattern]| patterns.iter().any(|pattern| pattern.matches(&card.model));
        let is_uuid = |uuids: &[String]| uuids.iter().any(|uuid| card.answers_to(uuid));
        self.accepts_kind(card)
            && (self.models.is_empty() || is_model(&self.models))
            && (self.allowed_models.is_empty() || is_model(&self.allowed_models))
            && (self.uuids.is_empty() || is_uuid(&self.uuids))
            && !is_model(&self.avoid_models)
            && !is_uuid(&self.avoid_uuids)
            && card.capacity_mib >= self.min_mib
            && self.max_mib.is_none_or(|most| card.capacity_mib <= most)
    }

    /// By whether the card is a slice, and which.
    pub fn accepts_kind(&self, card: &Card) -> bool {
        match (&self.slices, &card.slice) {
            (None | Some(Slices::AtLeast(_)), None) => true,
            (Some(Slices::AtLeast(part)), Some(slice)) => slice.part >= *part,
            (Some(Slices::Profile(wanted)), Some(slice)) => wanted
                .chars()
                .eq(slice.profile.chars().map(|letter| if letter == '+' { '.' } else { letter })),
            (None, Some(_)) | (Some(Slices::Profile(_)), None) => false,
        }
    }
}

impl fmt::Display for CardSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            ("model", self.models.iter().join(" or ")),
            ("not model", self.avoid_models.iter().join(" or ")),
            ("in a namespace kept to", self.allowed_models.iter().join(" or ")),
            ("card", self.uuids.join(" or ")),
            ("not card", self.avoid_uuids.join(" or ")),
            ("at least", if self.min_mib.is_zero() { String::new() } else { self.min_mib.to_string() }),
            (
                "at least",
                match self.slices {
                    Some(Slices::AtLeast(part)) if part > Fraction::ZERO => format!("{part} of a card"),
                    _ => String::new(),
                },
            ),
            ("within its namespace's limits when it was created, so at most", self.max_mib.iter().join("")),
        ];
        let parts = parts.iter().filter(|(_, list)| !list.is_empty());
        write!(f, "{}", parts.map(|(what, list)| format!("{what} {list}")).format(", "))
    }
}

/// Part of a model's name, in capitals, with dashes between its words and without "NVIDIA".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ModelPattern {
    /// Whole words of the name: `A10` is not an A100.
    Words(String),
    /// Any run of its letters and digits, as in HAMi.
    Substring(String),
}

impl ModelPattern {
    pub fn words(text: &str) -> Option<Self> {
        normalise(text).map(Self::Words)
    }

    pub fn substring(text: &str) -> Option<Self> {
        normalise(text).map(Self::Substring)
    }

    /// Ignores case and separators. It runs for every card of a placement, so it allocates nothing.
    pub fn matches(&self, model: &str) -> bool {
        let (Self::Words(wanted) | Self::Substring(wanted)) = self;
        let model = model.as_bytes();
        let is_edge = |at: usize| {
            matches!(self, Self::Substring(_)) || !model.get(at).is_some_and(u8::is_ascii_alphanumeric)
        };
        (0..model.len()).filter(|&start| start == 0 || is_edge(start - 1)).any(|start| {
            let mut rest = (start..model.len()).filter(|&at| model[at].is_ascii_alphanumeric());
            let mut end = start;
            let mut wanted = wanted.bytes().filter(u8::is_ascii_alphanumeric);
            wanted.all(|letter| {
                rest.next()
                    .inspect(|at| end = at + 1)
                    .is_some_and(|at| model[at].eq_ignore_ascii_case(&letter))
            }) && is_edge(end)
        })
    }
}

impl fmt::Display for ModelPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Words(text) | Self::Substring(text)) = self;
        f.write_str(text)
    }
}

fn normalise(text: &str) -> Option<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).map(str::to_ascii_uppercase);
    let name = words.filter(|word| !word.is_empty() && word != "NVIDIA").join("-");
    (!name.is_empty()).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_matches_however_it_is_written() {
        for text in ["Tesla T4", "tesla-t4", "NVIDIA Tesla_T4", "T4", " nvidia-t4 "] {
            assert!(ModelPattern::words(text).unwrap().matches("Tesla T4"), "{text}");
        }
        assert!(ModelPattern::words("rtx4090").unwrap().matches("NVIDIA GeForce RTX 4090"));
    }

    #[test]
    fn words_match_whole_and_substrings_anywhere() {
        assert!(!ModelPattern::words("A10").unwrap().matches("NVIDIA A100-SXM4-40GB"));
        assert!(!ModelPattern::words("100").unwrap().matches("NVIDIA A100-SXM4-40GB"));
        assert!(ModelPattern::substring("A10").unwrap().matches("NVIDIA A100-SXM4-40GB"));
    }
}
