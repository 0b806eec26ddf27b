//! Following the pods that have the library: what they have been refused, whether their files are whole, and when those
//! can go.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};
use vramshare_cap::usage::Refusals;
use vramshare_runtime::events::Subject;

use super::MemoryCap;
use crate::{
    decide::{cap, proof, start, suspension},
    host::{cap_files::Contents, checkpoint},
    state::State,
};

const PERIOD: Duration = Duration::from_secs(2);
/// Between two events about one pod's refusals.
const QUIET: Duration = Duration::from_secs(300);
const NO_ROOM: &str =
    "the node's folder agent.stateDir is full or read-only, so new pods run uncapped; free space there";

/// By UID: the count that the latest event gave, and when.
type Told = HashMap<String, (u64, Instant)>;

impl MemoryCap {
    pub async fn keep_files(self: Arc<Self>) {
        self.state.until(State::is_synced).await;
        // What is there already was for the last agent to tell.
        let known = self.files.refusals(&self.files.pods()).into_iter().filter(|(_, it)| it.count > 0);
        let mut told: Told = known.map(|(uid, refusals)| (uid, (refusals.count, Instant::now()))).collect();
        loop {
            let turn = self.writing.lock().await;
            let uids = self.files.pods();
            for uid in uids.iter().filter(|uid| self.is_in_use(uid)) {
                if let Err(error) = self.mend(uid) {
                    warn!(uid, error = format!("{error:#}"), "cannot write a pod's files again");
                }
            }
            self.files.mend_tables(&uids);
            let mut pods = self.files.refusals(&uids);
            self.tell_refusals(&pods, &mut told);
            // After the events, since a pod that is refused may well end before it has had one.
            for uid in uids.iter().filter(|uid| !self.is_in_use(uid)) {
                self.files.remove(uid);
                pods.remove(uid);
            }

            let had_files: Vec<_> =
                self.state.read(|state| state.cap.pods.keys().chain(&state.cap.lost).cloned().collect());
            let lost = had_files.into_iter().filter(|uid| !pods.contains_key(uid) && self.is_in_use(uid));
            self.state.set(|state| &mut state.cap.lost, lost.collect());
            self.state.set(|state| &mut state.cap.pods, pods);
            self.state
                .set(|state| &mut state.cap.folder_problem, (!self.files.has_room()).then(|| NO_ROOM.into()));
            drop(turn);
            sleep(PERIOD).await;
        }
    }

    fn is_in_use(&self, uid: &str) -> bool {
        self.record.read(|record| record.started.iter().any(|held| held.uid() == Some(uid)))
            || self.state.read(|state| state.pods.get(uid).is_some_and(|pod| !pod.is_finished))
    }

    fn tell_refusals(&self, pods: &BTreeMap<String, Refusals>, told: &mut Told) {
        told.retain(|uid, _| pods.contains_key(uid));
        for (uid, refusals) in pods.iter().filter(|(_, refusals)| refusals.count > 0) {
            let is_due =
                told.get(uid).is_none_or(|(count, at)| *count != refusals.count && at.elapsed() >= QUIET);
            let Some(pod) = self.state.read(|state| state.pods.get(uid).filter(|_| is_due).cloned()) else {
                continue;
            };
            let container = refusals.last_container.and_then(|number| self.files.container(uid, number));
            let subject = Subject::pod(&pod.namespace, &pod.name, uid, pod.id());
            let held = self.state.read(|state| state.spec()?.started_by(uid).cloned());
            let mut notice = cap::refusal_notice(&pod, held.as_ref(), *refusals, container);
            if self.state.read(|state| held.is_some_and(|held| suspension::stops_loans(state, &held))) {
                notice.message +=
                    "; for now the card gives no new loans, as a suspended pod waits to wake there";
            }
            tokio::spawn(self.events.publish(subject, notice));
            told.insert(uid.clone(), (refusals.count, Instant::now()));
        }
    }

    /// The kubelet starts a container again with the mounts that it first had, and does not ask us.
    fn mend(&self, uid: &str) -> anyhow::Result<()> {
        for damage in self.files.damage(uid) {
            let folder = self.files.on_host(uid, damage.container);
            let name =
                checkpoint::container_with(&self.options.device_plugin_dir, &folder).unwrap_or_default();
            let contents = self.state.read(|state| {
                let (pod, spec) = (state.pods.get(uid)?, state.spec()?);
                let (wants, held) = (pod.wants.as_ref()?, spec.started_by(uid)?);
                let share = wants.shares.get(&name).copied().unwrap_or(wants.request.amount);
                let costs = proof::standing(state).map(|proof| proof.costs).unwrap_or_default();
                let cards = start::cards_of(state, held)?;
                let limits = cap::limits(spec, held, &cards, share, costs);
                let turns = Self::turns(state, pod, held).and_then(Result::ok);
                let (limits, turns) =
                    (limits.filter(|_| damage.is_capped), turns.filter(|_| damage.takes_turns));
                let grant =
                    (limits.is_some() && !self.options.driver_limit).then(|| cap::grant(held, &cards));
                Some(Contents { name, limits, grant, may_sleep: damage.may_sleep, turns })
            });
            let contents = contents.context("the pod's reservation is not known")?;
            self.files.write_container(uid, damage.container, contents)?;
            info!(uid, container = damage.container, "wrote a container's files again");
        }
        Ok(())
    }
}
