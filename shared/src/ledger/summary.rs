//! The totals that `kubectl get gpunodes` shows.

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;

use crate::{
    Mib,
    api::{GpuNode, Reservation, Summary},
};

impl GpuNode {
    /// Readies a changed ledger for writing.
    pub fn sealed(mut self) -> Self {
        let spec = &self.spec;
        let in_service = spec.cards.iter().filter(|card| spec.in_service(card)).count();
        self.status = Some(Summary {
            cards: format!("{in_service}/{}", spec.cards.len()),
            models: spec.cards.iter().map(|card| &card.model).unique().join(", "),
            capacity: spec.cards.iter().map(|card| card.capacity_mib).sum::<Mib>().to_string(),
            booked: spec.reservations.iter().map(Reservation::total).sum::<Mib>().to_string(),
            largest_free: spec.rooms().iter().map(|room| room.free).max().unwrap_or_default().to_string(),
            pods: spec.reservations.len() as u32,
        });
        // One empty entry turns field tracking off. Nobody applies a ledger, and tracking slows every write.
        self.metadata.managed_fields = Some(vec![ManagedFieldsEntry::default()]);
        self
    }
}
