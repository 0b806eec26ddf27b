//! What NVIDIA's libraries ask about a card before they will use it. Each is a Turing card with one multiprocessor pair.
//!
//! None of this bears on memory, and several structs grow with each release, so they are written as 32-bit words.

use std::ffi::{c_ulong, c_void};
use std::{ptr, slice};

use driver_sim::abi::{AllocWithRights, Control, escape, request, status};
use driver_sim::kernel::{Kernel, Outcome};

use crate::channels;

const CHANNEL: u32 = 0xc46f;
const CLASSES: [u32; 21] = [
    0xc597, 0xc5c0, 0xc5b5, CHANNEL, 0xc461, 0xc361, 0x2080, 0x2081, 0x90f1, 0xa06c, 0x9067, 0x40, 0x3e,
    0x50a0, 0x71, 0x902d, 0xa140, 0x83de, 0x503c, 0x503b, 0x90e7,
];

unsafe fn words<'a>(address: usize, bytes: usize) -> &'a mut [u32] {
    // A struct of single bytes can be anywhere, and none of those is answered.
    if address == 0 || !address.is_multiple_of(4) {
        &mut []
    } else {
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), bytes / 4) }
    }
}

fn pointer(words: &[u32]) -> usize {
    words[0] as usize | (words[1] as usize) << 32
}

fn put_bytes(words: &mut [u32], bytes: &[u8]) {
    let byte = |at: usize| bytes.get(at).copied().unwrap_or(0);
    for (at, word) in words.iter_mut().enumerate().take(bytes.len() / 4 + 1) {
        *word = u32::from_ne_bytes(std::array::from_fn(|offset| byte(4 * at + offset)));
    }
}

/// Call it after the simulated kernel has had the request.
pub unsafe fn complete(kernel: &Kernel, number: c_ulong, params: *mut c_void) {
    let number = number & 0xffff_ffff;
    unsafe {
        if number == request::<Control>(escape::CONTROL) {
            let control = &mut *params.cast::<Control>();
            if control.status == status::NOT_SUPPORTED {
                control.status = answer(kernel, control).err().unwrap_or(0);
            }
        } else if number == request::<AllocWithRights>(escape::ALLOC) {
            let alloc = &*params.cast::<AllocWithRights>();
            if alloc.class == CHANNEL {
                let channel = words(alloc.params, 20);
                channels::add(pointer(&channel[2..]), channel[4] as usize);
            }
        } else if number as u32 & 0xff == escape::CARD_INFO {
            let all = words(params.expose_provenance(), (number >> 16 & 0x3fff) as usize);
            all.fill(0);
            for (info, card) in all.chunks_mut(18).zip(&kernel.driver.cards) {
                (info[0], info[2], info[3], info[4], info[14]) =
                    (1, card.pci_bus.into(), 0x1eb8_10de, card.id(), card.minor);
            }
        }
    }
}

unsafe fn answer(kernel: &Kernel, control: &Control) -> Outcome {
    let (params, cards) =
        (unsafe { words(control.params, control.params_size as usize) }, &kernel.driver.cards);
    let own = || kernel.card(control.client, control.object);
    match control.command {
        // The driver's version, into the caller's buffer.
        0x101 => {
            params[0] = 80;
            let version = format!("{}\0", kernel.driver.version);
            if let Some(buffer) =
                ptr::NonNull::new(ptr::with_exposed_provenance_mut::<u8>(pointer(&params[2..])))
            {
                unsafe { buffer.as_ptr().copy_from(version.as_ptr(), version.len()) };
            }
        }
        // A card's device instance, by its id.
        0x202 => params[2] = kernel.card_by_id(params[0])?.device_instance(),
        // The probed cards' ids.
        0x214 => {
            params.fill(u32::MAX);
            params.iter_mut().zip(cards).for_each(|(id, card)| *id = card.id());
        }
        // A card's PCI bus.
        0x21b => params[2] = kernel.card_by_id(params[0])?.pci_bus.into(),
        // The active cards, with no MIG instances.
        0x288 => {
            params[0] = cards.len() as u32;
            for (entry, card) in params[1..].chunks_mut(3).zip(cards) {
                entry.copy_from_slice(&[card.id(), u32::MAX, u32::MAX]);
            }
        }
        // What is mapped is registers.
        0xd01 => params[2] = 3,
        // One subdevice.
        0x80_0280 => params[0] = 1,
        0x80_0292 => {
            params[0] = CLASSES.len() as u32;
            params[1..=CLASSES.len()].copy_from_slice(&CLASSES);
        }
        // Its UUID, in binary or as text.
        0x2080_014a => {
            let uuid = if params[1] & 2 == 0 { own()?.uuid.as_bytes() } else { &own()?.binary_uuid() };
            params[2] = uuid.len() as u32;
            put_bytes(&mut params[3..], uuid);
        }
        // The graphics engine, and two that copy.
        0x2080_0170 => params[..4].copy_from_slice(&[3, 1, 9, 10]),
        // Figures of the graphics engine: its version, and the sizes of warps.
        0x2080_1201 => {
            for pair in unsafe { words(pointer(&params[2..]), 8 * params[0] as usize) }.chunks_mut(2) {
                pair[1] = match pair[0] {
                    0xc => 0x703,
                    0xd | 0xe => 32,
                    _ => 2,
                };
            }
        }
        // The multiprocessors: 512 entries of 16-bit fields, then the counts.
        0x2080_121b => {
            let fields = params.len() / 256;
            params[256 * fields] = 2 | 1 << 16;
            params[(fields + 2) / 2] = 1 << (16 * (fields % 2));
        }
        // The masks of its processing clusters.
        0x2080_122a => params[4] = 1,
        0x2080_122b => params[5] = 1,
        // The architecture.
        0x2080_1701 => params[..3].copy_from_slice(&[0x160, 4, 0xa1]),
        _ => {}
    }
    Ok(())
}
