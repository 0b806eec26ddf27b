//! The least of a card that lets libcuda go on: it reads each channel's commands, and releases the semaphores.
//!
//! libcuda gives the card the process's own addresses, so they can be followed as they are.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{ptr, thread};

struct Channel {
    /// The address of its ring, whose entries point to commands.
    ring: usize,
    entries: usize,
    next: usize,
    /// The latest value of each method.
    methods: HashMap<u32, u32>,
}

/// The methods that carry a kernel's launch, as the 64 words of a `QMDV02_03`.
const FIRST_OF_LAUNCH: u32 = 0x320;
const LAST_OF_LAUNCH: u32 = 0x41c;
/// In the upper half of a semaphore's address there: the payload is added, and not stored.
const ADDS: u32 = 1 << 26;

static CHANNELS: Mutex<Vec<Channel>> = Mutex::new(Vec::new());

pub fn add(ring: usize, entries: usize) {
    let mut channels = CHANNELS.lock().unwrap_or_else(PoisonError::into_inner);
    if channels.is_empty() {
        thread::spawn(run);
    }
    channels.retain(|channel| channel.ring != ring);
    channels.push(Channel { ring, entries, next: 0, methods: HashMap::new() });
}

fn run() {
    loop {
        for channel in CHANNELS.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            while channel.run_entry().is_some() {}
        }
        thread::sleep(Duration::from_micros(500));
    }
}

/// Through the kernel, since libcuda may unmap the address at any time.
fn transfer(address: usize, bytes: &mut [u8], is_write: bool) -> Option<()> {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), ..local };
    let call = if is_write { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the local buffer is live, and the other address is one that libcuda has given to the card.
    (unsafe { call(libc::getpid(), &local, 1, &remote, 1, 0) } == bytes.len() as isize).then_some(())
}

/// No kernel runs, but each releases the two semaphores that its launch may name.
fn end_launch(word: impl Fn(u32) -> u32) {
    for (enabled, at) in [(1 << 10, 23), (1 << 11, 26)] {
        if word(4) & enabled != 0 {
            let address = word(at) as usize | (word(at + 1) as usize & 0xff) << 32;
            let mut before = [0; 4];
            if word(at + 1) & ADDS != 0 {
                transfer(address, &mut before, false);
            }
            transfer(address, &mut u32::from_ne_bytes(before).wrapping_add(word(at + 2)).to_ne_bytes(), true);
        }
    }
}

impl Channel {
    fn run_entry(&mut self) -> Option<()> {
        let (place, mut entry) = (self.ring + 8 * self.next, [0; 8]);
        transfer(place, &mut entry, false)?;
        let entry = Some(usize::from_ne_bytes(entry)).filter(|entry| entry >> 42 != 0)?;
        transfer(place, &mut [0; 8], true)?;
        self.next = (self.next + 1) % self.entries;

        let mut commands = vec![0; 4 * (entry >> 42 & 0x1f_ffff)];
        transfer(entry & 0xff_ffff_fffc, &mut commands, false)?;
        let mut words = commands.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word));
        while let Some(header) = words.next() {
            let (operation, count, first) = (header >> 29, header >> 16 & 0x1fff, header & 0xfff);
            match operation {
                4 => self.call(4 * first, count),
                _ => (0..count).zip(&mut words).for_each(|(at, value)| {
                    let step = match operation {
                        1 => at,
                        5 => at.min(1),
                        _ => 0,
                    };
                    self.call(4 * (first + step), value);
                }),
            }
        }
        Some(())
    }

    fn call(&mut self, method: u32, value: u32) {
        self.methods.insert(method, value);
        if method == LAST_OF_LAUNCH {
            end_launch(|word| self.methods.get(&(FIRST_OF_LAUNCH + 4 * word)).copied().unwrap_or(0));
        }
        // The methods that hold the address's halves and the payload's, for the host, compute and copy engines.
        let (address, payload, bytes) = match method {
            0x6c if value & 7 == 1 => ([0x5c, 0x60], [0x64, 0x68], 4 << (value >> 24 & 1)),
            0x1b0c if value & 3 == 0 => ([0x1b04, 0x1b00], [0x1b08; 2], 4),
            0x300 if value >> 3 & 3 != 0 => ([0x244, 0x240], [0x248; 2], 4),
            // One word that is copied in, as a semaphore's first value is.
            0x1b4 if self.methods.get(&0x180) == Some(&4) => ([0x18c, 0x188], [0x1b4; 2], 4),
            _ => return,
        };
        let joined = |halves: [u32; 2]| {
            let [low, high] = halves.map(|method| self.methods.get(&method).copied().unwrap_or(0) as usize);
            low | high << 32
        };
        transfer(joined(address), &mut joined(payload).to_ne_bytes()[..bytes], true);
    }
}
