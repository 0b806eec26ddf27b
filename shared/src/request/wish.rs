//! The annotations that can change a running pod's share.

use std::{collections::BTreeMap, fmt};

use super::{Denial, memory, values::Field};
use crate::{
    Mib,
    names::annotation::{LIMIT, REQUEST, SUSPEND},
};

/// Both are sizes on each card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wish {
    pub size: Option<Mib>,
    pub limit: Option<Mib>,
}

impl Wish {
    pub fn of(annotations: Option<&BTreeMap<String, String>>) -> Result<Self, Denial> {
        let read = |key| {
            let Some(field) = annotations.and_then(|all| Field::get(all, key)) else { return Ok(None) };
            match memory::size(Field { text: field.text.trim(), ..field })? {
                Mib::ZERO => Err(field.deny("asks for no memory", "write a size such as 4Gi")),
                size => Ok(Some(size)),
            }
        };
        Ok(Self { size: read(REQUEST)?, limit: read(LIMIT)? })
    }

    pub fn stays_awake(annotations: Option<&BTreeMap<String, String>>) -> Result<bool, Denial> {
        annotations.and_then(|all| Field::get(all, SUSPEND)).map_or(Ok(false), |field| Ok(!field.boolean()?))
    }
}

impl fmt::Display for Wish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.size, self.limit) {
            (Some(size), Some(limit)) if limit > size => write!(f, "{size} with a limit of {limit}"),
            (Some(size), _) => size.fmt(f),
            (None, Some(limit)) => write!(f, "a limit of {limit}"),
            (None, None) => f.write_str("its present size"),
        }
    }
}
