//! Reaching into a machine's network from this process.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::machine::Machine;

/// A port on the host's loopback that leads to an address in the cluster, until dropped.
pub struct Forward {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Forward {
    /// A network namespace belongs to a thread, so the forwarding gets a thread and a runtime of its own. That
    /// also lets it outlive the runtime of the test that started the cluster.
    pub(crate) async fn start(machine: Machine, to: SocketAddr) -> Result<Self> {
        let (listener, network) = (listen(Ipv4Addr::LOCALHOST)?, network_of(machine)?);
        let address = listener.local_addr()?;
        let (stop, stopped) = oneshot::channel();
        let (report, entered) = oneshot::channel();
        thread::spawn(move || -> Result<()> {
            let outcome = setns(network, CloneFlags::CLONE_NEWNET);
            let _ = report.send(outcome);
            outcome?;
            tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
                tokio::select! {
                    _ = stopped => Ok(()),
                    failure = serve(TcpListener::from_std(listener)?, to) => failure,
                }
            })
        });
        entered.await?.context("cannot enter the cluster's network")?;
        Ok(Self { address, _stop: stop })
    }
}

async fn serve(listener: TcpListener, to: SocketAddr) -> Result<()> {
    loop {
        let (mut near, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut far = TcpStream::connect(to).await?;
            near.set_nodelay(true)?;
            far.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        });
    }
}

/// A free port on one of the machine's addresses. A socket stays in the network in which it was made.
pub(crate) fn listen_in(machine: Machine, address: Ipv4Addr) -> Result<TcpListener> {
    let network = network_of(machine)?;
    let bind = move || {
        setns(network, CloneFlags::CLONE_NEWNET).context("cannot enter the cluster's network")?;
        listen(address)
    };
    let listener = thread::spawn(bind).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(TcpListener::from_std(listener)?)
}

fn listen(address: Ipv4Addr) -> Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind((address, 0))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn network_of(machine: Machine) -> Result<File> {
    Ok(File::open(format!("/proc/{}/ns/net", machine.pid()))?)
}
