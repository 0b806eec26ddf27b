//! A program that talks to the driver with no CUDA, as Vulkan and the video engines do. The memory cap's tests and its
//! benchmark run it, with the cap and `driver-preload` preloaded. It panics where it sees something wrong.

#![expect(unsafe_code, clippy::unwrap_used, reason = "it is a test that forks and takes signals")]

mod cost;
mod lifetimes;
mod routes;
mod storm;

use std::path::PathBuf;

use driver_sim::client::Client;
use driver_sim::{Driver, kernel};

const MIB: u64 = 1 << 20;

fn folder() -> PathBuf {
    std::env::var_os("DRIVER_SIM").expect("DRIVER_SIM names the driver's folder").into()
}

/// The size and the free part of the first card, as they are shown.
fn shown(client: &Client) -> [u64; 2] {
    let [_, heap, free] = client.sizes().unwrap();
    [heap, free]
}

fn main() {
    // Other threads would spin on, and a deadlock would never end.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort()
    }));
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(300) };

    let card = Driver::load(&folder()).unwrap().cards.remove(0);
    // This keeps the table of holdings open, so that reading it drops no lock.
    kernel::load(&folder()).unwrap();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["routes"] => routes::check(&Client::open(&card).unwrap()),
        ["lifetimes"] => lifetimes::check(&card),
        ["storm"] => storm::check(&card),
        ["churn"] => storm::churn(&Client::open(&card).unwrap()),
        ["cost"] => cost::print(&Client::open(&card).unwrap()),
        // For each line of input, it takes that many MiB and says whether it got them.
        ["take"] => {
            let client = Client::open(&card).unwrap();
            for line in std::io::stdin().lines() {
                println!("{}", client.take(line.unwrap().parse::<u64>().unwrap() * MIB).is_ok());
            }
        }
        _ => panic!("usage: driver-user routes|lifetimes|storm|churn|cost|take"),
    }
}
