//! The controls that tell a card's size, and those that pass memory by descriptor.

use core::ffi::c_int;

use vramshare_cap::{Handle, View};

use crate::{
    descriptors::{self, Role},
    params::Params,
    process,
};

const FB_GET_INFO: u32 = 0x2080_1301;
const FB_GET_INFO_V2: u32 = 0x2080_1303;
const EXPORT_OBJECT: u32 = 0x3d05;
const IMPORT_OBJECT: u32 = 0x3d06;
const EXPORT_OBJECTS: u32 = 0x3d0b;
const IMPORT_OBJECTS: u32 = 0x3d0c;

/// The indexes of RAM, total RAM, the heap, the mappable heap and usable RAM.
const TOTALS: [u32; 5] = [0x07, 0x08, 0x09, 0x0a, 0x20];
/// Those of the largest free region and the free heap.
const FREES: [u32; 2] = [0x12, 0x16];
/// What the driver keeps for itself, which is no part of a share.
const TAX: u32 = 0x10;

/// Call it after a control has succeeded.
pub fn follow(object: Handle, outer: Params) -> Option<()> {
    let (params, size) = (outer.follow(16)?, outer.get::<u32>(24));
    let handle = |offset| Handle { object: params.get(offset), ..object };
    // Where the list is, and how long and from which position.
    let listed = |list: usize, count: usize| {
        let positions =
            (0..params.get::<u16>(count)).map(move |at| (at, params.get::<u16>(count + 2).wrapping_add(at)));
        positions.map(move |(at, position)| (position, handle(list + 4 * usize::from(at))))
    };
    match (outer.get::<u32>(8), size) {
        (FB_GET_INFO, 16) => show_share(object, params.get(0), params.follow(8)?),
        (FB_GET_INFO_V2, 4..) => show_share(object, params.get::<u32>(0).min((size - 4) / 8), params.at(4)),
        (EXPORT_OBJECT, 24) => export(params.get(16), [(0, handle(12))]),
        (EXPORT_OBJECTS, 2128) => export(params.get(0), listed(76, 2124).take(512)),
        (IMPORT_OBJECT, 20) => import(params.get(0), params.get(12), [(0, handle(16))]),
        (IMPORT_OBJECTS, 652) => import(params.get(0), params.get(4), listed(8, 648).take(128)),
        _ => None,
    }
}

fn view(object: Handle) -> Option<View> {
    process::with(|process| process.view(process.objects.card(object)?))?
}

/// The list has pairs of an index and KiB. No figure is raised, so no more shows as free than the card has.
fn show_share(subdevice: Handle, count: u32, list: Params) -> Option<()> {
    let pairs = (0..count as usize).map(|at| list.at(8 * at));
    pairs.clone().find(|pair| TOTALS.contains(&pair.get(0)) || FREES.contains(&pair.get(0)))?;
    let View { total, free } = view(subdevice)?;
    for pair in pairs {
        let most = match pair.get::<u32>(0) {
            index if TOTALS.contains(&index) => total,
            index if FREES.contains(&index) => free,
            TAX => 0,
            _ => continue,
        };
        pair.set(4, u64::from(pair.get::<u32>(4)).min(most >> 10) as u32);
    }
    Some(())
}

pub fn show_heap(device: Handle, params: Params) -> Option<()> {
    let View { total, free } = view(device)?;
    for (offset, most) in [(24, total), (32, free)] {
        params.set(offset, params.get::<u64>(offset).min(most));
    }
    Some(())
}

fn export(descriptor: c_int, handles: impl IntoIterator<Item = (u16, Handle)>) -> Option<()> {
    descriptors::set_role(descriptor, Role::ResourceManager);
    process::with(|process| {
        handles
            .into_iter()
            .for_each(|(position, handle)| process.objects.export(descriptor, position, handle));
    })
}

fn import(descriptor: c_int, parent: u32, handles: impl IntoIterator<Item = (u16, Handle)>) -> Option<()> {
    process::with(|process| {
        for (position, handle) in handles {
            process.objects.import(descriptor, position, handle, parent);
        }
    })
}
