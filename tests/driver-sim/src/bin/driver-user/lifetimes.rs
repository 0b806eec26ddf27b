//! Seeded random requests. After each, the use that is shown must be what the driver holds for this process.

use std::ffi::c_ulong;
use std::fs::File;
use std::os::fd::AsRawFd;

use driver_sim::abi::*;
use driver_sim::client::{Client, ioctl};
use driver_sim::{Card, Driver};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::{MIB, folder, shown};

const PAGES: u64 = 8;
const PAGE: u64 = 2 * MIB;

pub fn really_held() -> u64 {
    let card = Driver::load_with_cuda(&folder()).unwrap().cards.remove(0);
    card.processes
        .iter()
        .filter(|process| process.pid == std::process::id())
        .map(|process| process.bytes)
        .sum()
}

fn map<const N: usize>(
    file: &File,
    client: &Client,
    object: u32,
    (base, length): (u64, u64),
    cards: &[[u8; 16]],
) {
    let count = cards.len() as u64;
    let mut params = UvmMap::<N> { base, length, count, client: client.root, object, ..Default::default() };
    params.cards.iter_mut().zip(cards).for_each(|(entry, uuid)| entry.uuid = *uuid);
    ioctl(file, uvm::MAP.into(), &mut params).unwrap();
}

/// The driver marks a descriptor by its first request.
fn device_file(request: c_ulong) -> File {
    let file = File::open("/dev/null").unwrap();
    ioctl(&file, request, &mut Version::default()).unwrap();
    file
}

pub fn check(card: &Card) {
    let (release, mut random) = (Driver::load(&folder()).unwrap().release(), StdRng::seed_from_u64(1));
    let new_export = || device_file(request::<Version>(escape::CHECK_VERSION));
    let (watcher, unified) = (Client::open(card).unwrap(), device_file(uvm::INITIALIZE.into()));
    let (mut clients, mut export) = ([(); 2].map(|()| Client::open(card).unwrap()), new_export());
    // Handles are kept after they are freed, so some requests fail.
    let mut handles: Vec<(usize, u32)> = vec![(0, 1)];
    let mut seen = std::collections::BTreeSet::new();

    for step in 0..3000 {
        let (at, recent) = (random.random_range(0..2), &handles[handles.len().saturating_sub(8)..]);
        let ((owner, object), client) = (*recent.choose(&mut random).unwrap(), &clients[at]);
        let first = random.random_range(0..PAGES);
        let range = (first * PAGE, random.random_range(1..=PAGES - first) * PAGE);
        let (cards, descriptor) = ([card.binary_uuid(), [7; 16]], export.as_raw_fd());
        let kind = random.random_range(0..40);
        match kind {
            0..8 => handles.extend(client.take(random.random_range(1..40 * MIB)).map(|object| (at, object))),
            8..18 => _ = clients[owner].free(object),
            18..21 => {
                let (source_client, source_object) = (clients[owner].root, object);
                let asked = Duplicate {
                    client: client.root,
                    parent: client.device,
                    source_client,
                    source_object,
                    ..Default::default()
                };
                handles.push((at, client.escape(escape::DUP_OBJECT, asked).unwrap().object));
            }
            21..26 => {
                ioctl(
                    &unified,
                    uvm::CREATE_RANGE.into(),
                    &mut UvmRange { base: 0, length: PAGES * PAGE, status: 1 },
                )
                .unwrap();
                let map = if release < 550 { map::<32> } else { map::<256> };
                map(&unified, &clients[owner], object, range, &cards[..=at]);
            }
            26..30 => {
                let mut params = UvmUnmap { base: range.0, length: range.1, card: cards[at], status: 1 };
                ioctl(&unified, uvm::UNMAP.into(), &mut params).unwrap();
            }
            30 => {
                // What follows the shorter struct must not be taken for its status.
                let mut params = [0, u64::from(release < 590) * PAGES * PAGE, 1];
                ioctl(&unified, uvm::FREE.into(), &mut params).unwrap();
            }
            31 => {
                let mut params = ExportObject { object, descriptor, ..Default::default() };
                clients[owner].control(clients[owner].root, command::EXPORT_OBJECT, &mut params).ok();
            }
            32 => {
                let mut params = ExportObjects { descriptor, count: 1, first: 1, ..Default::default() };
                params.objects[0] = object;
                clients[owner].control(clients[owner].root, command::EXPORT_OBJECTS, &mut params).ok();
            }
            33 => {
                let mut params = ImportObject { descriptor, parent: client.device, ..Default::default() };
                client.control(client.root, command::IMPORT_OBJECT, &mut params).ok();
                handles.push((at, params.object));
            }
            34 => {
                let mut params =
                    ImportObjects { descriptor, parent: client.device, count: 2, ..Default::default() };
                client.control(client.root, command::IMPORT_OBJECTS, &mut params).ok();
                handles.extend(params.objects[..2].iter().map(|object| (at, *object)));
            }
            35 | 36 => export = new_export(),
            // Each is replaced. That closes its descriptor, which is all that the last one does.
            _ => {
                [client.device, client.root].get(kind - 37).map(|object| client.free(*object));
                let [total, free] = shown(&watcher);
                assert_eq!(total - free, really_held(), "in step {step}, of kind {kind}");
                clients[at] = Client::open(card).unwrap();
            }
        }
        let [total, free] = shown(&watcher);
        assert_eq!(total - free, really_held(), "after step {step}, of kind {kind}");
        seen.insert(free);
    }
    assert!(seen.len() > 100, "the requests took hardly anything");
}
