//! Keeping the pods' grants: answering their questions, taking loans back, having idle pods suspended, and putting new
//! sizes in force.
//!
//! An allocation waits for each answer, so this has a thread of its own. A round holds the state's lock, and so never
//! overlaps with a repair of the ledger.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{runtime::Builder, time::sleep};
use tracing::warn;
use vramshare_cap::lending::{Borrower, lend};
use vramshare_shared::{
    Mib,
    api::{GpuNodeSpec, Reservation, Stretch},
};

use super::sleeper::{Seen, Sleeper};
use crate::{
    decide::loans,
    host::cap_files::{CapFiles, Page},
    state::{Granted, SharedState, State},
};

/// Freed memory rings no bell.
const TICK: Duration = Duration::from_millis(250);
/// A pod that has not asked for this long gives back what it does not use.
const QUIET: Duration = Duration::from_secs(30);
/// The least between two rounds, so that a pod that keeps ringing cannot keep the thread busy.
const REST: Duration = Duration::from_micros(500);

struct Lender {
    files: CapFiles,
    /// By UID, for the pods whose grants may change.
    pages: HashMap<String, Pod>,
    /// The UIDs of the capped pods whose files have been looked at.
    seen: HashSet<String>,
}

struct Pod {
    page: Page,
    /// When it last asked or gave back.
    stirred_at: Instant,
    /// Since when its question has been left open.
    postponed_at: Option<Instant>,
    sleeper: Sleeper,
}

/// It blocks, and returns only if it cannot start.
pub fn run(files: CapFiles, state: SharedState) {
    let (mut lender, mut changes) =
        (Lender { files, pages: HashMap::new(), seen: HashSet::new() }, state.changes());
    let rounds = async {
        state.until(State::has_listed).await;
        loop {
            changes.mark_unchanged();
            let began = Instant::now();
            state.update_if(|state| {
                let grants = Some(lender.round(state));
                std::mem::replace(&mut state.grants, grants) != state.grants
            });
            std::thread::sleep(began.elapsed().clamp(REST, TICK));
            let mut bells: FuturesUnordered<_> = lender.pages.values().map(|pod| pod.page.rung()).collect();
            tokio::select! {
                _ = changes.changed() => {}
                Some(()) = bells.next() => {}
                () = sleep(TICK), if !lender.pages.is_empty() => {}
            }
        }
    };
    Builder::new_current_thread()
        .enable_all()
        .build()
        .map_or_else(|error| warn!(%error, "cannot lend"), |it| it.block_on(rounds));
}

impl Pod {
    fn new(page: Page) -> Self {
        Self { page, stirred_at: Instant::now(), postponed_at: None, sleeper: Sleeper::default() }
    }
}

impl Lender {
    fn round(&mut self, state: &State) -> BTreeMap<String, Granted> {
        let mut grants = state.grants.clone().unwrap_or_default();
        grants.retain(|uid, _| state.cap.pods.contains_key(uid));
        self.pages.retain(|uid, pod| grants.contains_key(uid) && !pod.page.is_stale());
        self.seen.retain(|uid| state.cap.pods.contains_key(uid));
        let Some(spec) = state.spec() else { return grants };
        let started = || spec.started().filter_map(|held| Some((held.uid()?, held)));

        for (uid, held) in started().filter(|(uid, _)| state.cap.pods.contains_key(*uid)) {
            let is_wanted = match grants.get(uid) {
                Some(granted) => loans::may_change(held, granted),
                None => self.seen.insert(uid.to_owned()) || held.stretch != Stretch::default(),
            };
            if is_wanted && !self.pages.contains_key(uid) {
                // What was granted before stays counted.
                match self.files.page(uid) {
                    Ok(page) => self.pages.extend(page.map(|page| (uid.to_owned(), Pod::new(page)))),
                    Err(error) => warn!(uid, %error, "cannot open a pod's grant"),
                }
            }
        }
        let pods: Vec<_> = started().filter(|(uid, _)| self.pages.contains_key(*uid)).collect();
        grants.extend(self.serve(state, spec, pods));
        self.pages
            .retain(|uid, _| spec.started_by(uid).is_some_and(|held| loans::may_change(held, &grants[uid])));
        grants
    }

    fn serve(
        &mut self,
        state: &State,
        spec: &GpuNodeSpec,
        mut pods: Vec<(&str, &Reservation)>,
    ) -> BTreeMap<String, Granted> {
        let (mut grants, mut rests, now) =
            (BTreeMap::<String, Granted>::new(), HashMap::new(), Instant::now());
        for (uid, held) in &pods {
            let Some(pod) = self.pages.get_mut(*uid) else { continue };
            let Seen { rest, suspension, waking_ms } = pod.sleeper.look(state, held, &pod.page);
            grants.insert((*uid).to_owned(), Granted { suspension, waking_ms, ..Default::default() });
            rests.insert(*uid, rest);
        }
        pods.sort_by_key(|(uid, _)| {
            self.pages[*uid].sleeper.called_at.or(self.pages[*uid].postponed_at).unwrap_or(now)
        });
        let asks: HashMap<_, _> =
            pods.iter().filter_map(|(uid, _)| Some((*uid, self.pages[*uid].page.open_ask()?))).collect();
        // One pod leaves at a time, so that two cannot both count on the same memory of the host's.
        let (mut is_one_leaving, mut postponed) =
            (rests.values().any(|rest| rest.is_leaving), HashSet::new());
        for card in &spec.cards {
            let on_card = pods.iter().filter_map(|&(uid, held)| {
                let (at, pod) = (held.cards.keys().position(|uuid| *uuid == card.uuid)?, &self.pages[uid]);
                Some((uid, held, at, pod, move || pod.page.held(at)))
            });
            let on_card: Vec<_> = on_card.collect();
            if on_card.is_empty() {
                continue;
            }
            let borrowers: Vec<_> = on_card
                .iter()
                .map(|(uid, held, at, pod, read)| Borrower {
                    terms: loans::terms(spec, held, card),
                    grant: pod.page.grant().card(*at),
                    held: read,
                    asked: asks.get(uid).filter(|ask| ask.card() == *at).map(|ask| ask.bytes()),
                    is_quiet: now - pod.stirred_at >= QUIET,
                    rest: rests[uid],
                })
                .collect();
            let round = lend(&borrowers, loans::spare(spec, card));
            if let Some((at, seconds)) =
                round.suspend.filter(|_| !std::mem::replace(&mut is_one_leaving, true))
            {
                on_card[at].3.page.grant().give_order(seconds);
            }
            postponed.extend(round.postponed.iter().map(|at| on_card[*at].0));
            for (at, ((uid, .., pod, _), borrower)) in on_card.iter().zip(borrowers).enumerate() {
                let granted = grants.entry((*uid).to_owned()).or_default();
                granted.cards.insert(card.uuid.clone(), Mib::from_bytes_up(borrower.grant.granted()));
                granted.sizes.insert(card.uuid.clone(), Mib::from_bytes_up(borrower.size()));
                granted.is_recalled |= round.is_recalled;
                // With its grant in hand it still waits if the card is full.
                let is_stuck = pod.sleeper.called_at.is_some_and(|at| now - at >= 4 * TICK);
                granted.suspension.waits_to_wake = is_stuck || round.waiting.contains(&at);
                if let Some(bytes) = borrower.to_wake().filter(|_| round.overdue == Some(at)) {
                    (granted.suspension.overdue, granted.overdue_for) = (true, Mib::from_bytes_up(bytes));
                }
            }
        }
        for (uid, _) in pods {
            let Some(pod) = self.pages.get_mut(uid) else { continue };
            pod.postponed_at = postponed.contains(uid).then(|| pod.postponed_at.unwrap_or(now));
            match asks.get(uid) {
                Some(_) if pod.postponed_at.is_some() => pod.page.grant().postpone(),
                Some(ask) => pod.page.grant().answer(*ask),
                None => {}
            }
            if asks.contains_key(uid) || now - pod.stirred_at >= QUIET + TICK {
                pod.stirred_at = now;
            }
        }
        grants
    }
}
