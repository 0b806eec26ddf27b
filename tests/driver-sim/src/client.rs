//! The program's side of the requests, made through the C library's `ioctl` as NVIDIA's libraries make them.

use std::ffi::c_ulong;
use std::fs::File;
use std::os::fd::AsRawFd;

use crate::Card;
use crate::abi::*;
use crate::kernel::Outcome;

/// A client of the driver, with one card's device and subdevice.
pub struct Client {
    /// Any open file will do, since the simulator goes by the request.
    pub file: File,
    pub root: u32,
    pub device: u32,
    pub subdevice: u32,
}

pub fn address<T>(params: &mut T) -> usize {
    std::ptr::from_mut(params).expose_provenance()
}

pub fn ioctl<T>(file: &File, request: c_ulong, params: &mut T) -> Outcome {
    // SAFETY: each caller passes the request's own struct.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(params)) };
    if result == 0 { Ok(()) } else { Err(status::INVALID_ARGUMENT) }
}

pub fn check(status: u32) -> Outcome {
    if status == 0 { Ok(()) } else { Err(status) }
}

impl Client {
    pub fn open(card: &Card) -> Outcome<Self> {
        let file = File::open("/dev/null").map_err(|_| status::NOT_FOUND)?;
        let mut client = Self { file, root: 0, device: 0, subdevice: 0 };
        client.root = client.alloc(0, class::ROOTS[0], &mut 0u32)?;
        client.device = client.alloc(client.root, class::DEVICE, &mut card.device_instance())?;
        client.subdevice = client.alloc(client.device, class::SUBDEVICE, &mut 0u32)?;
        Ok(client)
    }

    pub fn escape<T>(&self, escape: u32, mut params: T) -> Outcome<T> {
        ioctl(&self.file, request::<T>(escape), &mut params).map(|()| params)
    }

    pub fn alloc<T>(&self, parent: u32, class: u32, params: &mut T) -> Outcome<u32> {
        let asked = AllocWithRights {
            client: self.root,
            parent,
            class,
            params: address(params),
            ..Default::default()
        };
        let answer = self.escape(escape::ALLOC, asked)?;
        check(answer.status).map(|()| answer.object)
    }

    pub fn take(&self, size: u64) -> Outcome<u32> {
        self.alloc(self.device, class::CARD_MEMORY, &mut MemoryParams { size, ..Default::default() })
    }

    pub fn free(&self, object: u32) -> Outcome {
        check(self.escape(escape::FREE, Free { client: self.root, object, ..Default::default() })?.status)
    }

    pub fn control<T>(&self, object: u32, command: u32, params: &mut T) -> Outcome {
        let (params, params_size) = (address(params), size_of::<T>() as u32);
        let asked = Control { client: self.root, object, command, params, params_size, ..Default::default() };
        check(self.escape(escape::CONTROL, asked)?.status)
    }

    /// The bytes of the card, of its heap, and that are free.
    pub fn sizes(&self) -> Outcome<[u64; 3]> {
        let list = [fb::TOTAL_RAM, fb::HEAP, fb::FREE].map(|index| FbInfo { index, kib: 0 });
        let mut params = FbInfoListV2 { count: 3, list };
        self.control(self.subdevice, command::FB_INFO_V2, &mut params)?;
        Ok(params.list.map(|entry| u64::from(entry.kib) << 10))
    }

    /// The same, by a client that ends at once.
    pub fn sizes_of(card: &Card) -> Outcome<[u64; 3]> {
        let client = Self::open(card)?;
        let sizes = client.sizes();
        client.free(client.root).and(sizes)
    }
}
