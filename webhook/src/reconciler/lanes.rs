//! Running actions side by side, so that none that is slow or keeps failing holds up another kind.
//!
//! A pass does not wait for the last one's actions, so it often plans them again. Only one runs for each subject at a
//! time, and after a failure the subject rests, without taking a place in its lane.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Semaphore,
    task::{Id, JoinSet},
    time::{Instant, timeout},
};
use tracing::{Instrument, warn};
use vramshare_runtime::Backoff;
use vramshare_shared::{cluster::Edit, plan::Action};

use super::actions::Performer;

const ACTION_TIMEOUT: Duration = Duration::from_secs(10);
/// A subject that has not been planned again for this long after its rest starts afresh.
const FORGET: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
enum Lane {
    /// What a pod's start waits for.
    Steering,
    Informing,
    Evicting,
    Preempting,
}

impl Lane {
    const WIDTHS: [usize; 4] = [16, 4, 4, 8];

    fn of(action: &Action) -> Self {
        match action {
            // An invitation waits for this one.
            Action::PatchPod(patch)
                if patch.pod.node.is_none() && patch.annotations.iter().flatten().next().is_some() =>
            {
                Self::Steering
            }
            Action::PatchPod(_)
            | Action::ShowResize { .. }
            | Action::ShowAwake { .. }
            | Action::Moving { .. } => Self::Informing,
            Action::CreatePlaceholder(_) | Action::MarkPlaceholder(_) => Self::Informing,
            Action::Evict { .. } => Self::Evicting,
            Action::Preempt(_) => Self::Preempting,
            _ => Self::Steering,
        }
    }

    fn backoff(self) -> Backoff {
        let (first, longest) = match self {
            Self::Steering => (250, 6_000),
            Self::Informing => (1_000, 60_000),
            Self::Evicting => (5_000, 30_000),
            Self::Preempting => (1_000, 10_000),
        };
        Backoff::new(Duration::from_millis(first), Duration::from_millis(longest))
    }
}

/// What an action works on.
fn subject(action: &Action) -> String {
    match action {
        // While a pod's claim is being written, no pass gives it another elsewhere.
        Action::Edit { edit: Edit::Claim(claim), .. } => format!("claim {}", claim.id),
        Action::Preempt(preempt) => {
            format!("preemption for {}/{}", preempt.waiter.namespace, preempt.waiter.name)
        }
        Action::Edit { node, edit } => format!("reservation {node}/{}", edit.id()),
        Action::Verify(check) => format!("reservation {}/{}", check.node, check.id),
        Action::RefreshLedger { node } | Action::DeleteLedger { node } => format!("ledger {node}"),
        Action::PatchNode { node, .. } => format!("node {node}"),
        // Annotations that cannot be written must not keep the condition waiting.
        Action::PatchPod(patch) => {
            let what = if patch.condition.is_some() { "condition" } else { "annotations" };
            format!("{what} of pod {}/{}", patch.pod.namespace, patch.pod.name)
        }
        Action::CreatePlaceholder(placeholder) => format!("placeholder {}", placeholder.name),
        Action::MarkPlaceholder(pod) => format!("condition of placeholder {}", pod.name),
        Action::DeletePlaceholder(pod) => format!("deletion of placeholder {}", pod.name),
        Action::ShowAwake { pod, .. } => format!("sleep of {}/{}", pod.namespace, pod.name),
        Action::ShowResize { pod, .. } => format!("resize of {}/{}", pod.namespace, pod.name),
        Action::Moving { pod, .. } => format!("move of {}/{}", pod.namespace, pod.name),
        Action::Evict { pod, .. } => format!("eviction of {}/{}", pod.namespace, pod.name),
    }
}

pub(super) struct Lanes {
    performer: Arc<Performer>,
    places: [Arc<Semaphore>; 4],
    tasks: JoinSet<anyhow::Result<()>>,
    running: HashMap<String, (Id, Lane)>,
    /// By subject, with the end of its rest.
    failing: HashMap<String, (Backoff, Instant)>,
}

impl Lanes {
    pub fn new(performer: Arc<Performer>) -> Self {
        let places = Lane::WIDTHS.map(|width| Arc::new(Semaphore::new(width)));
        Self { performer, places, tasks: JoinSet::new(), running: HashMap::new(), failing: HashMap::new() }
    }

    /// Does nothing if the action's subject is busy or resting.
    pub fn start(&mut self, action: Action) {
        let Entry::Vacant(idle) = self.running.entry(subject(&action)) else { return };
        if self.failing.get(idle.key()).is_some_and(|(_, until)| Instant::now() < *until) {
            return;
        }
        let lane = Lane::of(&action);
        let (places, performer) = (self.places[lane as usize].clone(), self.performer.clone());
        let attempt = async move {
            let _place = places.acquire().await;
            timeout(ACTION_TIMEOUT, performer.perform(action)).await?
        };
        idle.insert((self.tasks.spawn(attempt.in_current_span()).id(), lane));
    }

    pub fn collect_finished(&mut self) {
        let mut results = HashMap::new();
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            results.extend([ended.unwrap_or_else(|error| (error.id(), Err(error.into())))]);
        }
        let now = Instant::now();
        self.failing.retain(|_, (_, until)| now < *until + FORGET);
        self.running.retain(|subject, (task, lane)| {
            match results.remove(task) {
                None => return true,
                Some(Ok(())) => _ = self.failing.remove(subject),
                Some(Err(error)) => {
                    let (backoff, until) =
                        self.failing.entry(subject.clone()).or_insert_with(|| (lane.backoff(), now));
                    if backoff.is_worth_logging() {
                        warn!(subject, %error, "an action failed and will be planned again");
                    }
                    *until = now + backoff.fail();
                }
            }
            false
        });
    }
}
