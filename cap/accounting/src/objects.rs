//! What keeps memory alive in the driver, for one process: handles, mappings and exported descriptors.
//!
//! Only the objects that lead to card memory are followed: clients, devices, subdevices and memory itself.

use alloc::{collections::BTreeMap, vec::Vec};
use core::{mem, ops::Range};

use rangemap::RangeMap;

use crate::{Memory, Uuid};

/// An object's name. A client's own is its number, twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle {
    pub client: u32,
    pub object: u32,
}

#[derive(Clone)]
struct Object {
    parent: u32,
    card: Option<Uuid>,
    memory: Option<Memory>,
}

/// Objects that the driver is being asked to free. They stay charged until this is dropped.
#[must_use]
pub struct Freed(Vec<(Handle, Object)>);

#[derive(Default)]
pub struct Objects {
    /// The descriptor that each client was made on.
    clients: BTreeMap<u32, i32>,
    objects: BTreeMap<Handle, Object>,
    /// By descriptor and position.
    exports: BTreeMap<(i32, u16), Memory>,
    /// By the descriptor of the unified memory driver.
    spaces: BTreeMap<i32, AddressSpace>,
    /// By address.
    managed: BTreeMap<u64, Memory>,
}

#[derive(Default)]
struct AddressSpace {
    /// Ends by start.
    ranges: BTreeMap<u64, u64>,
    /// By the card that can reach the memory there, which need not be the one that has it.
    mappings: BTreeMap<Uuid, RangeMap<u64, Memory>>,
}

impl Objects {
    pub fn card(&self, handle: Handle) -> Option<Uuid> {
        self.objects.get(&handle)?.card
    }

    /// One on which a client was made.
    pub fn any_descriptor(&self) -> Option<i32> {
        self.clients.values().next().copied()
    }

    pub fn add_client(&mut self, descriptor: i32, client: u32) {
        drop(self.free(Handle { client, object: client }));
        self.clients.insert(client, descriptor);
    }

    pub fn add_device(&mut self, handle: Handle, card: Uuid) {
        self.objects.insert(handle, Object { parent: handle.client, card: Some(card), memory: None });
    }

    /// A subdevice, or memory.
    pub fn add(&mut self, handle: Handle, parent: u32, memory: Option<Memory>) {
        let card = self.card(Handle { object: parent, ..handle });
        self.objects.insert(handle, Object { parent, card, memory });
    }

    pub fn duplicate(&mut self, source: Handle, handle: Handle, parent: u32) {
        if let Some(object) = self.objects.get(&source).cloned() {
            self.objects.insert(handle, Object { parent, ..object });
        }
    }

    /// Takes out an object and its descendants. Call it before the driver, which may give the handle to another thread at
    /// once.
    pub fn free(&mut self, handle: Handle) -> Freed {
        let mut freed = Vec::from_iter(self.objects.remove_entry(&handle));
        let is_client = handle.object == handle.client;
        let mut parents = Vec::from_iter(
            (is_client || freed.iter().any(|(_, object)| object.memory.is_none())).then_some(handle.object),
        );
        while let Some(parent) = parents.pop() {
            let of_client = Handle { object: 0, ..handle }..=Handle { object: u32::MAX, ..handle };
            for (child, object) in
                self.objects.extract_if(of_client, |_, it| is_client || it.parent == parent)
            {
                parents.extend(object.memory.is_none().then_some(child.object));
                freed.push((child, object));
            }
        }
        Freed(freed)
    }

    /// The driver did not free them.
    pub fn restore(&mut self, freed: Freed) {
        self.objects.extend(freed.0);
    }

    /// The driver has freed them.
    pub fn forget(&mut self, handle: Handle, _: Freed) {
        if handle.object == handle.client {
            self.clients.remove(&handle.client);
        }
    }

    pub fn close(&mut self, descriptor: i32) {
        let clients: Vec<_> = self.clients.extract_if(.., |_, own| *own == descriptor).collect();
        for (client, _) in clients {
            drop(self.free(Handle { client, object: client }));
        }
        self.exports.retain(|(own, _), _| *own != descriptor);
        self.spaces.remove(&descriptor);
    }

    pub fn export(&mut self, descriptor: i32, position: u16, handle: Handle) {
        match self.memory(handle) {
            Some(memory) => self.exports.insert((descriptor, position), memory),
            None => self.exports.remove(&(descriptor, position)),
        };
    }

    /// What another process exported is that one's to pay for.
    pub fn import(&mut self, descriptor: i32, position: u16, handle: Handle, parent: u32) {
        if let Some(memory) = self.exports.get(&(descriptor, position)).cloned() {
            self.add(handle, parent, Some(memory));
        }
    }

    pub fn add_range(&mut self, descriptor: i32, range: Range<u64>) {
        self.spaces.entry(descriptor).or_default().ranges.insert(range.start, range.end);
    }

    pub fn free_range(&mut self, descriptor: i32, start: u64) {
        let space = self.spaces.entry(descriptor).or_default();
        if let Some(end) = space.ranges.remove(&start).filter(|end| start < *end) {
            space.mappings.values_mut().for_each(|mapped| mapped.remove(start..end));
        }
    }

    /// Replaces what was mapped there. With no handle it only unmaps.
    pub fn map(&mut self, descriptor: i32, card: Uuid, range: Range<u64>, handle: Option<Handle>) {
        let memory = handle.and_then(|handle| self.memory(handle));
        let mapped = self.spaces.entry(descriptor).or_default().mappings.entry(card).or_default();
        match memory {
            _ if range.is_empty() => {}
            Some(memory) => mapped.insert(range, memory),
            None => mapped.remove(range),
        }
    }

    pub fn add_managed(&mut self, address: u64, memory: Memory) {
        self.managed.insert(address, memory);
    }

    pub fn remove_managed(&mut self, address: u64) -> Option<Memory> {
        self.managed.remove(&address)
    }

    /// The lowest address of managed memory above this one.
    pub fn managed_after(&self, address: u64) -> Option<u64> {
        self.managed.range(address.checked_add(1)?..).next().map(|(address, _)| *address)
    }

    /// See [`Account::leave_parent`](crate::Account::leave_parent). The child can still use the handles.
    pub fn leave_parent(&mut self) {
        self.objects.retain(|_, object| object.memory.take().map(mem::forget).is_none());
        mem::forget((
            mem::take(&mut self.exports),
            mem::take(&mut self.spaces),
            mem::take(&mut self.managed),
        ));
    }

    fn memory(&self, handle: Handle) -> Option<Memory> {
        self.objects.get(&handle)?.memory.clone()
    }
}
