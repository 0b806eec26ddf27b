//! Room for what a newer release has stored, so that it survives a write by this one.

use std::collections::BTreeMap;

use arrayvec::ArrayString;
use serde_json::Value;

pub type UnknownFields = BTreeMap<String, Value>;

/// An enum's value. It is held inline, so that the enums stay `Copy`.
pub type UnknownValue = ArrayString<32>;
