//! Every request that takes memory, under a limit of 1,025 MiB.

use driver_sim::abi::*;
use driver_sim::client::{Client, address, check as outcome};
use driver_sim::kernel::Outcome;

use crate::{MIB, shown};

fn on_heap<T>(client: &Client, function: u32, data: T) -> Outcome<Heap> {
    let mut asked = Heap { client: client.root, parent: client.device, function, ..Default::default() };
    // SAFETY: the union has room for it.
    unsafe { asked.data.as_mut_ptr().cast::<T>().write(data) };
    let answer = client.escape(escape::HEAP, asked)?;
    outcome(answer.status).map(|()| answer)
}

fn take(client: &Client, route: &str, size: u64) -> Outcome<u32> {
    let handle = |answer: Heap| (answer.data[0] >> 32) as u32;
    let mut params = MemoryParams { size, ..Default::default() };
    let (root, parent, class) = (client.root, client.subdevice, class::CARD_MEMORY);
    let mut short = Alloc { client: root, parent, class, params: address(&mut params), ..Default::default() };
    match route {
        "alloc" => client.take(size),
        "short alloc" => {
            client.escape(escape::ALLOC, short).and_then(|it| outcome(it.status).map(|()| it.object))
        }
        "transfer" => {
            let size = size_of::<Alloc>() as u32;
            client.escape(
                escape::TRANSFER,
                Transfer { escape: escape::ALLOC, size, params: address(&mut short) },
            )?;
            outcome(short.status).map(|()| short.object)
        }
        "alloc memory" => {
            let asked = AllocMemory { client: root, parent, class, limit: size - 1, ..Default::default() };
            client.escape(escape::ALLOC_MEMORY, asked).and_then(|it| outcome(it.status).map(|()| it.object))
        }
        "heap" => on_heap(client, heap::ALLOC_SIZE, HeapSize { size, ..Default::default() }).map(handle),
        "heap range" => {
            on_heap(client, heap::ALLOC_RANGE, HeapRange { size, ..Default::default() }).map(handle)
        }
        // Its size is known only once the driver has answered.
        _ => {
            let tiles = HeapTiled { height: (size >> 12) as u32, pitch: 1 << 12, ..Default::default() };
            on_heap(client, heap::ALLOC_TILED, tiles).map(handle)
        }
    }
}

pub fn check(client: &Client) {
    let limit = 1025 * MIB;
    for route in ["alloc", "short alloc", "transfer", "alloc memory", "heap", "heap range", "heap tiles"] {
        let first = take(client, route, 600 * MIB).unwrap();
        assert_eq!(take(client, route, 600 * MIB), Err(status::NO_MEMORY), "{route}");
        assert_eq!(shown(client), [limit, 425 * MIB], "{route}");
        on_heap(client, heap::FREE, HeapSize { object: first, ..Default::default() }).unwrap();
        // The driver rounds this up to 1,026 MiB.
        assert_eq!(take(client, route, limit), Err(status::NO_MEMORY), "{route}");
        assert_eq!((shown(client), crate::lifetimes::really_held()), ([limit; 2], 0), "{route}");
    }

    let size = 4 * limit;
    client
        .alloc(client.device, class::HOST_MEMORY, &mut MemoryParams { size, ..Default::default() })
        .unwrap();
    for (flags, attributes) in [(heap::VIRTUAL, 0), (0, 1 << heap::LOCATION_SHIFT)] {
        on_heap(client, heap::ALLOC_SIZE, HeapSize { size, flags, attributes, ..Default::default() })
            .unwrap();
    }
    client.take(24 * MIB).unwrap();
    let info = on_heap(client, heap::INFO, ()).unwrap();
    let mut list = [fb::RAM, fb::USABLE_RAM, fb::FREE].map(|index| FbInfo { index, kib: 0 });
    client
        .control(client.subdevice, command::FB_INFO, &mut FbInfoList { count: 3, list: address(&mut list) })
        .unwrap();
    assert_eq!([info.total, info.free], [limit, 1001 * MIB]);
    assert_eq!(list.map(|entry| entry.kib >> 10), [1025, 1025, 1001]);
}
