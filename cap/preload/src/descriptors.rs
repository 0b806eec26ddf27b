//! Which descriptors are the driver's. Every `close` asks, so this takes no lock.

use core::{
    ffi::c_int,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

/// Linux's usual limit. A page of this costs nothing until a descriptor on it gets a role.
static ROLES: [AtomicU8; 1 << 20] = [const { AtomicU8::new(0) }; _];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    None,
    /// It has clients, or exported memory.
    ResourceManager,
    UnifiedMemory,
}

pub fn role(descriptor: c_int) -> Role {
    match ROLES.get(descriptor as usize).map(|role| role.load(Relaxed)) {
        Some(1) => Role::ResourceManager,
        Some(2) => Role::UnifiedMemory,
        _ => Role::None,
    }
}

pub fn set_role(descriptor: c_int, role: Role) {
    if let Some(place) = ROLES.get(descriptor as usize) {
        place.store(role as u8, Relaxed);
    }
}
