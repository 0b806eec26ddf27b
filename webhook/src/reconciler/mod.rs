//! The reconciler's loop: plan a pass when something changes, and carry out its actions side by side.
//!
//! What to do is decided in `vramshare_shared::plan`. An action that fails is simply planned again.

mod actions;
mod election;
mod evictions;
mod lanes;
mod placeholders;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tracing::{info, info_span};
use vramshare_runtime::events::Events;
use vramshare_shared::{
    Settings,
    cluster::{Cluster, Edit},
    plan::{Action, Planner},
};

pub use self::election::Election;
use self::{actions::Performer, lanes::Lanes};
use crate::{cache::Cache, ledger_writer::LedgerWriter, metrics::Metrics};

/// Some steps wait on time alone.
const TICK: Duration = Duration::from_millis(500);
/// Changes that come close together share a pass.
const MIN_PAUSE: Duration = Duration::from_millis(10);
/// The pause after a pass is this many times as long, which leaves the CPU to admission.
const PAUSE_PER_PASS: u32 = 20;

pub struct Reconciler {
    performer: Arc<Performer>,
}

/// Sets the gauge back however leadership ends.
struct Leading<'a>(&'a Metrics);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.leader.set(0);
    }
}

impl Reconciler {
    pub fn new(
        client: Client,
        cache: Arc<Cache>,
        ledgers: Arc<LedgerWriter>,
        settings: Settings,
        metrics: Arc<Metrics>,
        identity: &str,
    ) -> Self {
        let events = Events::new(client.clone(), "vramshare", identity, "Reserve");
        Self { performer: Arc::new(Performer { client, cache, ledgers, settings, metrics, events }) }
    }

    pub async fn run(&self) {
        let Performer { cache, metrics, .. } = &*self.performer;
        metrics.leader.set(1);
        let _leading = Leading(metrics);
        let (mut planner, mut lanes) = (Planner::default(), Lanes::new(self.performer.clone()));
        let mut changes = cache.changes();
        for number in 1u64.. {
            changes.mark_unchanged();
            // Before the snapshot, which then has what these actions wrote.
            lanes.collect_finished();
            planner.set_outage(cache.outage());
            let (mut snapshot, performer) = (cache.update_quietly(Cluster::snapshot), self.performer.clone());
            // On a thread of its own, so that a long pass holds up neither reviews nor probes.
            let pass = spawn_blocking(move || {
                let began = Instant::now();
                let actions = planner.pass(&mut snapshot, &performer.settings, Timestamp::now());
                (planner, actions, began.elapsed())
            });
            let (returned, actions, took) =
                pass.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            planner = returned;
            if !actions.is_empty() {
                info_span!("pass", number).in_scope(|| self.start(actions, &mut lanes));
            }

            let pause = MIN_PAUSE.max(took * PAUSE_PER_PASS).min(TICK);
            sleep(pause).await;
            timeout(TICK - pause, changes.changed()).await.ok();
        }
    }

    fn start(&self, actions: Vec<Action>, lanes: &mut Lanes) {
        let Performer { cache, ledgers, .. } = &*self.performer;
        for action in actions {
            let Action::Edit { node, edit: edit @ Edit::Reserve { pod, reservation } } = &action else {
                lanes.start(action);
                continue;
            };
            info!(
                reservation = edit.id(),
                namespace = pod.namespace,
                pod = pod.name,
                node,
                "placing a waiting pod"
            );
            // The hold keeps it from being planned twice. If admission took the room meanwhile, the write refuses it.
            cache.update_quietly(|cluster| cluster.hold_reservation(node, reservation));
            drop(ledgers.submit(node, edit.clone()));
        }
    }
}
