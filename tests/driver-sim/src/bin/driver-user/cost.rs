//! How long calls take. Run it with and without the cap.

use std::os::fd::AsRawFd;
use std::time::Instant;

use driver_sim::client::Client;

use crate::MIB;

const BATCHES: usize = 200;
const BATCH: u32 = 32;

fn median(mut nanoseconds: Vec<u128>) -> f64 {
    nanoseconds.sort_unstable();
    nanoseconds[nanoseconds.len() / 2] as f64 / f64::from(BATCH)
}

fn time(call: impl FnMut(u32)) -> u128 {
    let began = Instant::now();
    (0..BATCH).for_each(call);
    began.elapsed().as_nanos()
}

/// The nanoseconds of an ioctl that is not the driver's, of an allocation, and of a free.
pub fn print(client: &Client) {
    let ((pipe, _writer), mut handles) = (std::io::pipe().unwrap(), Vec::new());
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..BATCHES {
        // SAFETY: the request writes one integer.
        times[0].push(time(|_| _ = unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut 0i32) }));
        times[1].push(time(|_| handles.push(client.take(2 * MIB).unwrap())));
        times[2].push(time(|_| client.free(handles.pop().unwrap()).unwrap()));
    }
    println!("{:?}", times.map(median));
}
