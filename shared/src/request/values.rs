//! Values as people write them. Every error quotes the field and gives a line that would work.

use std::collections::BTreeMap;

use super::Denial;
use crate::{
    Fraction, Mib,
    api::{Policy, Request},
    quantity,
    text::quote,
};

/// No card comes near this, and sums of such sizes stay far from overflow.
pub const MAX_SIZE: Mib = Mib::gib(1 << 20);
const MAX_LIST: usize = 64;
const MAX_ITEM: usize = 128;

/// A field and the text that the user gave it.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub key: &'a str,
    pub text: &'a str,
}

impl<'a> Field<'a> {
    pub fn get(map: &'a BTreeMap<String, String>, key: &'a str) -> Option<Self> {
        map.get(key).map(|text| Self { key, text })
    }

    /// As [`Self::get`], for a field whose 0 asks for nothing.
    pub fn nonzero(map: &'a BTreeMap<String, String>, key: &'a str) -> Option<Self> {
        Self::get(map, key).filter(|field| quantity::micros(field.text.trim().trim_end_matches('%')) != Ok(0))
    }

    pub fn deny(self, cause: impl std::fmt::Display, fix: impl std::fmt::Display) -> Denial {
        Denial(format!("{}: {} {cause}; {fix}", self.key, quote(self.text)))
    }

    fn write(self, example: &str) -> String {
        format!("write {}: \"{example}\"", self.key)
    }

    /// A decimal number, in millionths.
    pub fn decimal(self, example: &str) -> Result<u128, Denial> {
        let text = self.text.trim();
        let pointed = text.replace(',', ".");
        if pointed != text && quantity::micros(&pointed).is_ok() {
            return Err(self.deny("has a comma", self.write(&pointed)));
        }
        quantity::micros(text).map_err(|error| self.deny(error, self.write(example)))
    }

    /// A whole number, which may be zero.
    pub fn integer(self, example: &str) -> Result<u64, Denial> {
        let micros = self.decimal(example)?;
        if !micros.is_multiple_of(1_000_000) {
            return Err(self.deny("is not a whole number", self.write(example)));
        }
        (micros / 1_000_000).try_into().map_err(|_| self.deny("is too large", self.write(example)))
    }

    pub fn within(self, range: std::ops::RangeInclusive<u64>, example: &str) -> Result<u64, Denial> {
        let value = self.integer(example)?;
        if !range.contains(&value) {
            let cause = format!("is not between {} and {}", range.start(), range.end());
            return Err(self.deny(cause, self.write(example)));
        }
        Ok(value)
    }

    pub fn cards(self) -> Result<u8, Denial> {
        Ok(self.within(1..=Request::MAX_CARDS.into(), "2")? as u8)
    }

    /// A size written as a bare number of MiB.
    pub fn mib(self) -> Result<Mib, Denial> {
        let value = self.integer("4096")?;
        if value >= 1 << 28 {
            let meant = Mib::from_bytes_up(value).min(MAX_SIZE).get().to_string();
            return Err(self.deny("is counted in MiB and takes no unit", self.write(&meant)));
        }
        if value == 0 {
            return Err(self.deny("asks for no memory", self.write("4096")));
        }
        Ok(Mib::new(value))
    }

    /// `0.5`, `.5` or `50%`.
    pub fn fraction(self) -> Result<Fraction, Denial> {
        let millionths = match self.text.trim().strip_suffix('%') {
            Some(percent) => {
                let percent =
                    quantity::micros(percent).map_err(|error| self.deny(error, self.write("50%")))?;
                percent.div_ceil(100)
            }
            None => self.decimal("0.5")?,
        };
        Fraction::from_millionths(millionths).ok_or_else(|| {
            let looks_like_percent =
                (2_000_000..=100_000_000).contains(&millionths) && !self.text.contains('%');
            let example = if looks_like_percent { format!("{}%", self.text.trim()) } else { "0.5".into() };
            self.deny(
                if self.text.contains('%') {
                    "is not above 0% and at most 100%"
                } else {
                    "is not above 0 and at most 1"
                },
                self.write(&example),
            )
        })
    }

    /// A comma list. Spaces and empty items are dropped.
    pub fn list(self) -> Result<Vec<&'a str>, Denial> {
        let items = self.text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let items: Vec<_> = items.take(MAX_LIST + 1).collect();
        if items.len() > MAX_LIST || items.iter().any(|item| item.len() > MAX_ITEM) {
            return Err(
                self.deny("is too long", format!("list at most {MAX_LIST} items of {MAX_ITEM} bytes"))
            );
        }
        Ok(items)
    }

    pub fn boolean(self) -> Result<bool, Denial> {
        self.text
            .trim()
            .to_ascii_lowercase()
            .parse()
            .map_err(|_| self.deny("is not known", "write \"true\" or \"false\""))
    }

    pub fn policy(self) -> Result<Policy, Denial> {
        self.text.parse().map_err(|fix| self.deny("is not a policy", fix))
    }

    pub fn group_name(self) -> Result<String, Denial> {
        let name = self.text.trim();
        let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        if name.is_empty() || name.len() > 63 || !is_plain {
            return Err(
                self.deny("is not a group name", "use 1 to 63 letters, digits, dashes, dots or underscores")
            );
        }
        Ok(name.to_owned())
    }
}

/// The known key that `key` is most likely a slip for.
pub fn nearest<'a>(key: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = |key: &str| key.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let slip = name(key);
    if slip.len() > 63 {
        return None;
    }
    let distance = |candidate: &str| {
        let candidate = name(candidate);
        let without_gpu = slip.strip_prefix("gpu-").unwrap_or(&slip);
        let edits = [&slip, without_gpu].map(|slip| strsim::damerau_levenshtein(slip, &candidate));
        edits[0].min(edits[1])
    };
    known
        .iter()
        .map(|known| (distance(known), *known))
        .min()
        .filter(|(edits, _)| *edits <= 3)
        .map(|(_, key)| key)
}
