//! Calling a driver that may never answer.

use std::{collections::HashMap, time::Duration};

use tokio::{
    sync::oneshot,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

/// Starting NVML takes a few seconds on a node with many cards and no persistence daemon.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NvmlOp {
    Open,
    Count,
    Probe(u32),
    Links,
    Close,
}

/// A call that hangs cannot be cancelled, so it is not made again until it returns. That bounds the threads lost.
#[derive(Default)]
pub struct NvmlOps {
    hung: HashMap<NvmlOp, JoinHandle<()>>,
}

impl NvmlOps {
    /// `None` if there is no answer in time.
    pub async fn make<T: Send + 'static>(
        &mut self,
        op: NvmlOp,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        self.hung.retain(|_, thread| !thread.is_finished());
        if self.hung.contains_key(&op) {
            return None;
        }
        let (reply, answer) = oneshot::channel();
        let thread = spawn_blocking(move || drop(reply.send(work())));
        let answer = timeout(PATIENCE, answer).await;
        if answer.is_err() {
            self.hung.insert(op, thread);
        }
        answer.ok()?.ok()
    }
}
