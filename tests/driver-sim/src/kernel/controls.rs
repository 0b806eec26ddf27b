//! The controls that name cards, tell their sizes, and pass memory by descriptor.

use super::{Kernel, Outcome, cast};
use crate::Card;
use crate::abi::*;

impl Kernel {
    pub fn card_by_id(&self, id: u32) -> Outcome<&Card> {
        self.driver.cards.iter().find(|card| card.id() == id).ok_or(status::INVALID_ARGUMENT)
    }

    pub(super) unsafe fn control(&mut self, it: &Control) -> Outcome {
        /// The driver refuses a struct of another size.
        macro_rules! params {
            ($type:ty) => {{
                (it.params_size as usize == size_of::<$type>())
                    .then_some(())
                    .ok_or(status::INVALID_ARGUMENT)?;
                // SAFETY: the command and the size say which struct it is.
                unsafe { cast::<$type>(it.params) }
            }};
        }
        match it.command {
            command::ATTACHED_IDS => {
                *params!([u32; 32]) =
                    std::array::from_fn(|at| self.driver.cards.get(at).map_or(u32::MAX, Card::id));
            }
            command::ID_INFO_V2 => {
                let info = params!(IdInfo);
                let device_instance = self.card_by_id(info.id)?.device_instance();
                *info = IdInfo {
                    id: info.id,
                    device_instance,
                    gpu_instance: device_instance,
                    ..Default::default()
                };
            }
            command::UUID_FROM_ID => {
                let answer = params!(UuidFromId);
                let uuid = self.card_by_id(answer.id)?.uuid.as_bytes();
                (answer.uuid, answer.length) = ([0; 256], uuid.len() as u32 + 1);
                answer.uuid[..uuid.len()].copy_from_slice(uuid);
            }
            command::FB_INFO => {
                let FbInfoList { count, list } = *params!(FbInfoList);
                // SAFETY: the list has that many entries.
                unsafe { self.sizes(it, count, list)? }
            }
            command::FB_INFO_V2 => {
                let list = it.params + std::mem::offset_of!(FbInfoListV2<1>, list);
                // SAFETY: as above.
                unsafe { self.sizes(it, cast::<FbInfoListV2<1>>(it.params).count, list)? }
            }
            command::EXPORT_OBJECT => {
                let export = params!(ExportObject);
                self.export(it.client, export.descriptor, 0, &[export.object])?;
            }
            command::EXPORT_OBJECTS => {
                let export = params!(ExportObjects);
                self.export(
                    it.client,
                    export.descriptor,
                    export.first,
                    &export.objects[..export.count.into()],
                )?;
            }
            command::IMPORT_OBJECT => {
                let import = params!(ImportObject);
                let source = self.exports.get(&(import.descriptor, 0)).cloned();
                self.copy(source, it.client, import.parent, &mut import.object)?;
            }
            command::IMPORT_OBJECTS => {
                let import = params!(ImportObjects);
                for (position, object) in (import.first..).zip(&mut import.objects[..import.count.into()]) {
                    let source = self.exports.get(&(import.descriptor, position)).cloned();
                    self.copy(source, it.client, import.parent, object)?;
                }
            }
            _ => return Err(status::NOT_SUPPORTED),
        }
        Ok(())
    }

    unsafe fn sizes(&self, it: &Control, count: u32, list: usize) -> Outcome {
        let card = self.card(it.client, it.object)?;
        for at in 0..count as usize {
            // SAFETY: the caller says that the list is this long.
            let entry = unsafe { cast::<FbInfo>(list + at * size_of::<FbInfo>()) };
            entry.kib = match entry.index {
                fb::RAM | fb::TOTAL_RAM | fb::USABLE_RAM => card.mib << 10,
                fb::HEAP => card.mib.saturating_sub(card.reserved_mib) << 10,
                fb::FREE => self.free_bytes(card) >> 10,
                _ => 0,
            } as u32;
        }
        Ok(())
    }

    fn export(&mut self, client: u32, descriptor: i32, first: u16, handles: &[u32]) -> Outcome {
        for (position, handle) in (first..).zip(handles).filter(|(_, handle)| **handle != 0) {
            let object = self.objects.get(&(client, *handle)).ok_or(status::NOT_FOUND)?;
            self.exports.insert((descriptor, position), object.clone());
        }
        Ok(())
    }
}
