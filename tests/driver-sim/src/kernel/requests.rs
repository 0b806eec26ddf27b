//! The requests on `/dev/nvidiactl`: making, copying and freeing objects.

use std::ffi::c_int;

use super::{Kernel, Object, Outcome, cast};
use crate::Driver;
use crate::abi::*;

pub fn code(outcome: Outcome) -> u32 {
    outcome.err().unwrap_or(0)
}

/// What a new object is.
enum Kind<'a> {
    Device { instance: u32 },
    CardMemory { size: &'a mut u64 },
    Other,
}

impl Kernel {
    pub(super) unsafe fn escape(
        &mut self,
        descriptor: c_int,
        escape: u32,
        size: usize,
        params: usize,
    ) -> bool {
        // SAFETY: the escape and the size say which struct it is.
        unsafe {
            match escape {
                escape::TRANSFER => {
                    let inner: &Transfer = cast(params);
                    return self.escape(descriptor, inner.escape, inner.size as usize, inner.params);
                }
                escape::CHECK_VERSION => {
                    let version: &mut Version = cast(params);
                    (version.reply, version.text) = (1, [0; 64]);
                    version.text[..self.driver.version.len()].copy_from_slice(self.driver.version.as_bytes());
                }
                escape::ALLOC if size == size_of::<Alloc>() => {
                    let it: &mut Alloc = cast(params);
                    it.status = code(self.alloc(
                        descriptor,
                        [it.client, it.parent, it.class],
                        &mut it.object,
                        it.params,
                    ));
                }
                escape::ALLOC => {
                    let it: &mut AllocWithRights = cast(params);
                    it.status = code(self.alloc(
                        descriptor,
                        [it.client, it.parent, it.class],
                        &mut it.object,
                        it.params,
                    ));
                }
                escape::ALLOC_MEMORY => {
                    let it: &mut AllocMemory = cast(params);
                    let mut size = it.limit + 1;
                    let kind = if it.class == class::CARD_MEMORY {
                        Kind::CardMemory { size: &mut size }
                    } else {
                        Kind::Other
                    };
                    it.status = code(self.add(it.client, it.parent, &mut it.object, kind));
                    it.limit = size - 1;
                }
                escape::HEAP => {
                    let it: &mut Heap = cast(params);
                    it.status = code(self.heap(it));
                }
                escape::FREE => {
                    let it: &mut Free = cast(params);
                    it.status = code(self.free(it.client, it.object));
                }
                escape::DUP_OBJECT => {
                    let it: &mut Duplicate = cast(params);
                    // Another process's object is that one's to hold.
                    let source = self.objects.get(&(it.source_client, it.source_object)).cloned();
                    it.status = code(self.copy(source, it.client, it.parent, &mut it.object));
                }
                escape::CONTROL => {
                    let it: &mut Control = cast(params);
                    it.status = code(self.control(it));
                }
                _ => return false,
            }
        }
        true
    }

    unsafe fn alloc(
        &mut self,
        descriptor: c_int,
        [client, parent, class]: [u32; 3],
        object: &mut u32,
        params: usize,
    ) -> Outcome {
        if class::ROOTS.contains(&class) && parent == 0 {
            self.driver = Driver::load(&self.folder).map_err(|_| status::NOT_FOUND)?.visible();
            *object = self.new_handle();
            self.objects
                .insert((*object, *object), Object { parent: 0, descriptor, card: None, block: None });
            return Ok(());
        }
        // SAFETY: the class says which struct it is.
        let kind = match class {
            class::DEVICE => Kind::Device { instance: unsafe { *cast(params) } },
            class::CARD_MEMORY => {
                Kind::CardMemory { size: &mut unsafe { cast::<MemoryParams>(params) }.size }
            }
            _ => Kind::Other,
        };
        self.add(client, parent, object, kind)
    }

    fn heap(&mut self, it: &mut Heap) -> Outcome {
        let data = it.data.as_mut_ptr().expose_provenance();
        // SAFETY: the union has room for each of these.
        let (object, flags, attributes, size) = unsafe {
            match it.function {
                heap::ALLOC_SIZE => {
                    let data: &mut HeapSize = cast(data);
                    (&mut data.object, data.flags, data.attributes, &mut data.size)
                }
                heap::ALLOC_TILED => {
                    let data: &mut HeapTiled = cast(data);
                    data.size = u64::from(data.height) * data.pitch as u64;
                    (&mut data.object, data.flags, data.attributes, &mut data.size)
                }
                heap::ALLOC_RANGE => {
                    let data: &mut HeapRange = cast(data);
                    (&mut data.object, data.flags, data.attributes, &mut data.size)
                }
                heap::FREE => return self.free(it.client, cast::<HeapSize>(data).object),
                heap::INFO => {
                    let card = self.card(it.client, it.parent)?;
                    (it.total, it.free) = ((card.mib - card.reserved_mib) << 20, self.free_bytes(card));
                    return Ok(());
                }
                _ => return Err(status::NOT_SUPPORTED),
            }
        };
        let is_on_card = flags & heap::VIRTUAL == 0 && attributes >> heap::LOCATION_SHIFT & 3 == 0;
        self.add(
            it.client,
            it.parent,
            object,
            if is_on_card { Kind::CardMemory { size } } else { Kind::Other },
        )
    }

    /// Processes name each other's clients, so these differ between them.
    fn new_handle(&mut self) -> u32 {
        self.last_handle += 1;
        1 << 31 | (std::process::id() << 17).wrapping_add(self.last_handle)
    }

    fn add(&mut self, client: u32, parent: u32, handle: &mut u32, kind: Kind) -> Outcome {
        let mut object =
            Object { block: None, ..self.objects.get(&(client, parent)).ok_or(status::NOT_FOUND)?.clone() };
        match kind {
            Kind::Device { instance } => {
                let card = self.driver.cards.iter().find(|card| card.device_instance() == instance);
                object.card = Some(card.ok_or(status::NOT_FOUND)?.clone());
            }
            Kind::CardMemory { size } => {
                object.block = Some(self.take(object.card.as_ref().ok_or(status::INVALID_ARGUMENT)?, size)?);
            }
            Kind::Other => {}
        }
        self.copy(Some(object), client, parent, handle)
    }

    /// A handle of 0 is for the driver to choose.
    pub(super) fn copy(
        &mut self,
        source: Option<Object>,
        client: u32,
        parent: u32,
        handle: &mut u32,
    ) -> Outcome {
        let above = self.objects.get(&(client, parent)).ok_or(status::NOT_FOUND)?;
        let object =
            Object { parent, descriptor: above.descriptor, ..source.unwrap_or_else(|| above.clone()) };
        if *handle == 0 {
            *handle = self.new_handle();
        } else if self.objects.contains_key(&(client, *handle)) {
            return Err(status::INVALID_ARGUMENT);
        }
        self.objects.insert((client, *handle), object);
        Ok(())
    }

    fn free(&mut self, client: u32, handle: u32) -> Outcome {
        self.objects.remove(&(client, handle)).ok_or(status::NOT_FOUND)?;
        let children =
            self.objects.iter().filter(|((own, _), object)| *own == client && object.parent == handle);
        let children: Vec<_> = children.map(|((_, child), _)| *child).collect();
        children.into_iter().try_for_each(|child| self.free(client, child))
    }
}
