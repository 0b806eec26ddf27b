//! Which cards a pod will accept.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Denial, values::Field};
use crate::ledger::Card;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CardSelector {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<ModelPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid_models: Vec<ModelPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uuids: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid_uuids: Vec<String>,
}

impl CardSelector {
    pub fn is_any(&self) -> bool {
        self.models.is_empty() && self.avoid_models.is_empty() && !self.names_uuids()
    }

    pub fn names_uuids(&self) -> bool {
        !self.uuids.is_empty() || !self.avoid_uuids.is_empty()
    }

    pub fn accepts(&self, card: &Card) -> bool {
        let is_model =
            |patterns: &[ModelPattern]| patterns.iter().any(|pattern| pattern.matches(&card.model));
        let is_uuid = |uuids: &[String]| uuids.iter().any(|uuid| uuid.eq_ignore_ascii_case(&card.uuid));
        (self.models.is_empty() || is_model(&self.models))
            && (self.uuids.is_empty() || is_uuid(&self.uuids))
            && !is_model(&self.avoid_models)
            && !is_uuid(&self.avoid_uuids)
    }

    /// Reads the fields for models to use and avoid, then those for UUIDs to use and avoid.
    pub(super) fn read(
        fields: [Option<Field<'_>>; 4],
        pattern: fn(&str) -> Option<ModelPattern>,
    ) -> Result<Self, Denial> {
        fn items<T>(
            field: Option<Field<'_>>,
            read: impl Fn(&str) -> Option<T>,
            (cause, fix): (&str, &str),
        ) -> Result<Vec<T>, Denial> {
            let Some(field) = field else { return Ok(Vec::new()) };
            field.list()?.into_iter().map(|item| read(item).ok_or_else(|| field.deny(cause, fix))).collect()
        }
        let no_model =
            ("names no model", "write a name such as Tesla-T4, as `kubectl get gpunodes` shows it");
        let no_uuid =
            ("is not a list of UUIDs", "write them as `nvidia-smi -L` shows them, with commas between");
        let [models, avoid_models, uuids, avoid_uuids] = fields;
        Ok(Self {
            models: items(models, pattern, no_model)?,
            avoid_models: items(avoid_models, pattern, no_model)?,
            uuids: items(uuids, uuid, no_uuid)?,
            avoid_uuids: items(avoid_uuids, uuid, no_uuid)?,
        })
    }

    /// Takes `other`'s lists of cards to use where it has any, and avoids what either avoids.
    pub(super) fn overlay(&mut self, other: Self) {
        if !other.models.is_empty() {
            self.models = other.models;
        }
        if !other.uuids.is_empty() {
            self.uuids = other.uuids;
        }
        self.avoid_models.extend(other.avoid_models);
        self.avoid_uuids.extend(other.avoid_uuids);
    }
}

fn uuid(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    let digits = text.strip_prefix("gpu-").unwrap_or(&text);
    let is_plain = !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    is_plain.then(|| format!("GPU-{digits}"))
}

impl fmt::Display for CardSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            ("model", self.models.iter().join(" or ")),
            ("not model", self.avoid_models.iter().join(" or ")),
            ("card", self.uuids.join(" or ")),
            ("not card", self.avoid_uuids.join(" or ")),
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
