//! Threads, signals and forks, all at once, under a limit of 1,025 MiB.

use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{ptr, thread};

use driver_sim::Card;
use driver_sim::client::Client;

use crate::{MIB, shown};

static CLIENT: OnceLock<Client> = OnceLock::new();
static SIGNALS: AtomicUsize = AtomicUsize::new(0);

fn cycle(client: &Client) {
    client.free(client.take(2 * MIB).unwrap()).unwrap();
}

/// Takes 600 MiB, says so, and then allocates and frees until it is killed.
pub fn churn(client: &Client) {
    client.take(600 * MIB).unwrap();
    println!("true");
    loop {
        cycle(client);
    }
}

extern "C" fn on_signal(_: i32) {
    cycle(CLIENT.get().unwrap());
    SIGNALS.fetch_add(1, SeqCst);
}

/// It shares its parent's memory, as a child of vfork does.
extern "C" fn close_the_driver(_: *mut libc::c_void) -> i32 {
    // SAFETY: the descriptor is this child's own copy.
    unsafe { libc::close(CLIENT.get().unwrap().file.as_raw_fd()) }
}

fn wait_for(child: i32) {
    let mut status = 0;
    // SAFETY: the status is a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

pub fn check(card: &Card) {
    let (client, is_over) = (CLIENT.get_or_init(|| Client::open(card).unwrap()), AtomicBool::new(false));
    client.take(600 * MIB).unwrap();
    // SAFETY: the handler interrupts only threads that call the driver, and nothing else.
    unsafe { libc::signal(libc::SIGUSR1, on_signal as *const () as usize) };

    thread::scope(|scope| {
        let (sender, started) = std::sync::mpsc::channel();
        for sender in [sender.clone(), sender] {
            let is_over = &is_over;
            scope.spawn(move || {
                // SAFETY: it takes no arguments.
                sender.send(unsafe { libc::pthread_self() }).unwrap();
                while !is_over.load(SeqCst) {
                    cycle(client);
                }
            });
        }
        let threads: Vec<_> = started.iter().take(2).collect();
        for round in 0..300 {
            // SAFETY: the threads are alive, and the child ends without returning.
            let child = unsafe {
                libc::pthread_kill(threads[round % 2], libc::SIGUSR1);
                libc::fork()
            };
            if child == 0 {
                // Its parent's 600 MiB still count. It frees nothing, and gives nothing of its parent's back.
                let is_limited = client.take(500 * MIB).is_err();
                let own = Client::open(card).unwrap();
                let is_limited = is_limited && own.take(500 * MIB).is_err() && own.take(400 * MIB).is_ok();
                // SAFETY: it ends the process.
                unsafe { libc::_exit(i32::from(!is_limited)) };
            }
            wait_for(child);
            while SIGNALS.load(SeqCst) <= round {
                thread::yield_now();
            }
        }
        is_over.store(true, SeqCst);
    });
    assert_eq!(shown(client)[1], 425 * MIB);

    let mut stack = vec![0u128; 1 << 14];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    let watcher = Client::open(card).unwrap();
    // SAFETY: the stack outlives the child, for which the parent waits.
    wait_for(unsafe {
        libc::clone(close_the_driver, stack.as_mut_ptr_range().end.cast(), flags, ptr::null_mut())
    });
    assert_eq!(shown(&watcher)[1], 425 * MIB);
}
