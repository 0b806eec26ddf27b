//! The memory that a card really has free, for a process that is suspended. A grant cannot know what a process outside any
//! share has just taken. NVML is suspended together with CUDA, so this asks the kernel driver, as a client of its own.

use core::{
    ffi::{CStr, c_int},
    fmt::{Display, Write},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use arrayvec::ArrayString;
use vramshare_cap::{Handle, Uuid, usage::CARDS};

use super::{
    DEVICE, SUBDEVICE, ask,
    control::{FB_GET_INFO_V2, FREE_HEAP},
};
use crate::system::File;

const CLIENT: u32 = 0x41;
/// More than the struct of any release has.
const LONGEST_LIST: usize = 512;

/// The size of `NV2080_CTRL_FB_GET_INFO_V2_PARAMS` in this release, as libcuda has used it.
static LIST_BYTES: AtomicU32 = AtomicU32::new(0);

pub fn note_list_size(bytes: u32) {
    LIST_BYTES.store(bytes, Relaxed);
}

fn open(start: &str, number: impl Display, access: c_int) -> Option<File> {
    let mut path = ArrayString::<32>::new();
    write!(path, "{start}{number}\0").ok()?;
    File::open(CStr::from_bytes_with_nul(path.as_bytes()).ok()?, access)
}

/// The place of the driver's control file. It does not keep the file open.
pub struct Gauge(File);

impl Gauge {
    /// `descriptor` is one on which the program has made a client.
    pub fn beside(descriptor: c_int) -> Option<Self> {
        open("/proc/self/fd/", descriptor, libc::O_PATH).map(Self)
    }

    pub fn free_bytes(&self, card: Uuid) -> Option<u64> {
        let control = open("/proc/self/fd/", self.0.descriptor(), libc::O_RDWR)?;
        // The driver lets a process use only the cards whose files it has open. A container has just its own.
        let _cards: [_; CARDS] = core::array::from_fn(|minor| open("/dev/nvidia", minor, libc::O_RDWR));
        let descriptor = control.descriptor();
        let client = ask::alloc(descriptor, [0, 0, 0, CLIENT], None)?;
        let free = read(descriptor, client, card);
        ask::free(descriptor, Handle { client, object: client }, 0);
        // Other libraries may be following the descriptor by the C library's `close`.
        // SAFETY: nothing else has it.
        unsafe { libc::close(core::mem::ManuallyDrop::new(control).descriptor()) };
        free
    }
}

fn read(descriptor: c_int, client: u32, card: Uuid) -> Option<u64> {
    let instance =
        (0..CARDS as u32).find(|instance| ask::card(descriptor, client, *instance) == Some(card))?;
    let device = ask::alloc(descriptor, [client, client, 1, DEVICE], Some(instance))?;
    let subdevice = ask::alloc(descriptor, [client, device, 2, SUBDEVICE], Some(0))?;
    // A count of 1, and then pairs of an index and its KiB.
    let mut list = [0u32; LONGEST_LIST];
    list[..2].copy_from_slice(&[1, FREE_HEAP]);
    let size = Some(LIST_BYTES.load(Relaxed))
        .filter(|size| (12..=size_of_val(&list)).contains(&(*size as usize)))?;
    let answer =
        ask::control_of(descriptor, Handle { client, object: subdevice }, FB_GET_INFO_V2, list, size)?;
    Some(u64::from(answer[2]) << 10)
}
