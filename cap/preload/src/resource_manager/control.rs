//! The controls that tell a card's size, and those that pass memory by descriptor.

use core::ffi::c_int;

use vramshare_cap::{Handle, View};

use super::abi::{
    Control, ExportObject, ExportObjects, FbInfo, FbInfoCount, FbInfoList, Heap, ImportObject, ImportObjects,
};
use crate::{
    descriptors::{self, Role},
    params::Params,
    process,
};

const FB_GET_INFO: u32 = 0x2080_1301;
pub const FB_GET_INFO_V2: u32 = 0x2080_1303;
const EXPORT_OBJECT: u32 = 0x3d05;
const IMPORT_OBJECT: u32 = 0x3d06;
const EXPORT_OBJECTS: u32 = 0x3d0b;
const IMPORT_OBJECTS: u32 = 0x3d0c;

/// The indexes of RAM, total RAM, the heap, the mappable heap and usable RAM.
const TOTALS: [u32; 5] = [0x07, 0x08, 0x09, 0x0a, 0x20];
/// Those of the largest free region and the free heap.
const FREES: [u32; 2] = [0x12, FREE_HEAP];
pub const FREE_HEAP: u32 = 0x16;
/// What the driver keeps for itself, which is no part of a share.
const TAX: u32 = 0x10;

/// # Safety
/// The driver has just accepted the control, and so has checked its pointers.
pub unsafe fn follow(control: Control) -> Option<()> {
    let Control { client, object, command, params, size, .. } = control;
    let handle = |object| Handle { client, object };
    match command {
        FB_GET_INFO => {
            // SAFETY: the struct is the command's own, and its list is as long as it says.
            let list = unsafe {
                let FbInfoList { count, list } = inner(&control)?;
                Params::new(list)?.array(count as usize)
            };
            show_share(handle(object), list)
        }
        FB_GET_INFO_V2 => {
            super::free_memory::note_list_size(size);
            let room = (size as usize).checked_sub(size_of::<FbInfoCount>())? / size_of::<FbInfo>();
            // SAFETY: the list is kept within the struct's size.
            let list = unsafe {
                let start = Params::<FbInfoCount>::new(params.cast())?;
                start.after::<FbInfo>(1).array(room.min(start.read().count as usize))
            };
            show_share(handle(object), list)
        }
        EXPORT_OBJECT => {
            // SAFETY: it is the command's own struct.
            let it: ExportObject = unsafe { inner(&control) }?;
            export(it.descriptor, [(0, handle(it.exported.object))])
        }
        EXPORT_OBJECTS => {
            // SAFETY: it is the command's own struct.
            let it: ExportObjects = unsafe { inner(&control) }?;
            export(it.descriptor, listed(client, &it.objects, it.count, it.first_position))
        }
        IMPORT_OBJECT => {
            // SAFETY: it is the command's own struct.
            let it: ImportObject = unsafe { inner(&control) }?;
            import(it.descriptor, it.exported.parent, [(0, handle(it.exported.object))])
        }
        IMPORT_OBJECTS => {
            // SAFETY: it is the command's own struct.
            let it: ImportObjects = unsafe { inner(&control) }?;
            import(it.descriptor, it.parent, listed(client, &it.objects, it.count, it.first_position))
        }
        _ => None,
    }
}

/// `None` if the control's struct has another size, as it may in a release that we do not know.
///
/// # Safety
/// The control's pointer is valid, and any bytes are a valid `T`.
unsafe fn inner<T>(control: &Control) -> Option<T> {
    // SAFETY: the size is checked before anything is read.
    let params = unsafe { Params::<T>::new(control.params.cast()) };
    params.filter(|_| control.size as usize == size_of::<T>()).map(Params::read)
}

/// Each handle with its position in the descriptor.
fn listed(client: u32, objects: &[u32], count: u16, first: u16) -> impl Iterator<Item = (u16, Handle)> {
    (0..count).zip(objects).map(move |(at, &object)| (first.wrapping_add(at), Handle { client, object }))
}

fn view(object: Handle) -> Option<View> {
    process::with(|process| process.view(process.objects.card(object)?))?
}

/// No figure is raised, so no more shows as free than the card has.
fn show_share(subdevice: Handle, list: impl Iterator<Item = Params<FbInfo>> + Clone) -> Option<()> {
    list.clone().map(|info| info.read().index).find(|it| TOTALS.contains(it) || FREES.contains(it))?;
    let View { total, free } = view(subdevice)?;
    for info in list {
        let most = match info.read().index {
            index if TOTALS.contains(&index) => total,
            index if FREES.contains(&index) => free,
            TAX => 0,
            _ => continue,
        };
        info.update(|info| info.kib = u64::from(info.kib).min(most >> 10) as u32);
    }
    Some(())
}

pub fn show_heap(params: Params<Heap>) -> Option<()> {
    let Heap { client, parent: device, .. } = params.read();
    let View { total, free } = view(Handle { client, object: device })?;
    params.update(|heap| (heap.total, heap.free) = (heap.total.min(total), heap.free.min(free)));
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
