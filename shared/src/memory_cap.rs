//! Whether a namespace's pods are held to their shares.

use crate::{names::label, request::Denial, text::quote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryCap {
    Off,
    /// Wherever the node has proved it.
    On,
    /// Its pods go only to such nodes.
    Required,
}

/// Where a capped container has the library and its files, and the file that loads the library.
pub const FOLDER: &str = "/.vramshare";
pub const PRELOAD_FILE: &str = "/etc/ld.so.preload";

impl MemoryCap {
    /// From the namespace's label, or else from the chart's value.
    pub fn of(label: Option<&str>, is_on: bool) -> Result<Self, Denial> {
        match label.map(str::to_ascii_lowercase).as_deref() {
            None => Ok(if is_on { Self::On } else { Self::Off }),
            Some("true" | "on") => Ok(Self::On),
            Some("false" | "off") => Ok(Self::Off),
            Some("required") => Ok(Self::Required),
            Some(_) => Err(Denial(format!(
                "the namespace's label {} is {}; make it true, false or required",
                label::MEMORY_CAP,
                quote(label.unwrap_or_default())
            ))),
        }
    }
}
