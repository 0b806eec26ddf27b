//! Reading which cards a pod will accept.

use super::{Denial, values::Field};
use crate::api::{CardSelector, ModelPattern};

impl CardSelector {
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
            ..Self::default()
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
        self.min_mib = self.min_mib.max(other.min_mib);
    }
}

fn uuid(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    let (kind, digits) =
        text.strip_prefix("mig-").map_or(("GPU", text.trim_start_matches("gpu-")), |it| ("MIG", it));
    let is_plain = !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    is_plain.then(|| format!("{kind}-{digits}"))
}
