//! Keeping the pods' grants: answering their questions, taking loans back, and putting new sizes in force.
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
    /// By UID, for the pods whose grants may change. Each has the time at which it last asked or gave back.
    pages: HashMap<String, (Page, Instant)>,
    /// The UIDs of the capped pods whose files have been looked at.
    seen: HashSet<String>,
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
            let mut bells: FuturesUnordered<_> = lender.pages.values().map(|(page, _)| page.rung()).collect();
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

impl Lender {
    fn round(&mut self, state: &State) -> BTreeMap<String, Granted> {
        let mut grants = state.grants.clone().unwrap_or_default();
        grants.retain(|uid, _| state.cap.pods.contains_key(uid));
        self.pages.retain(|uid, (page, _)| grants.contains_key(uid) && !page.is_stale());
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
                    Ok(page) => self.pages.extend(page.map(|page| (uid.to_owned(), (page, Instant::now())))),
                    Err(error) => warn!(uid, %error, "cannot open a pod's grant"),
                }
            }
        }
        let pods: Vec<_> = started().filter(|(uid, _)| self.pages.contains_key(*uid)).collect();
        grants.extend(self.serve(spec, &pods));
        self.pages
            .retain(|uid, _| spec.started_by(uid).is_some_and(|held| loans::may_change(held, &grants[uid])));
        grants
    }

    fn serve(&mut self, spec: &GpuNodeSpec, pods: &[(&str, &Reservation)]) -> BTreeMap<String, Granted> {
        let asks: HashMap<_, _> =
            pods.iter().filter_map(|(uid, _)| Some((*uid, self.pages[*uid].0.open_ask()?))).collect();
        let mut grants = BTreeMap::<String, Granted>::new();
        for card in &spec.cards {
            let on_card = pods.iter().filter_map(|&(uid, held)| {
                let (at, (page, since)) =
                    (held.cards.keys().position(|uuid| *uuid == card.uuid)?, &self.pages[uid]);
                Some((uid, held, at, page, since.elapsed() >= QUIET, move || page.held(at)))
            });
            let on_card: Vec<_> = on_card.collect();
            let borrowers: Vec<_> = on_card
                .iter()
                .map(|(uid, held, at, page, is_quiet, read)| Borrower {
                    terms: loans::terms(spec, held, card),
                    grant: page.grant().card(*at),
                    held: read,
                    asked: asks.get(uid).filter(|ask| ask.card() == *at).map(|ask| ask.bytes()),
                    is_quiet: *is_quiet,
                })
                .collect();
            let is_recalled = !borrowers.is_empty() && lend(&borrowers, loans::spare(spec, card));
            for ((uid, ..), borrower) in on_card.iter().zip(borrowers) {
                let granted = grants.entry((*uid).to_owned()).or_default();
                granted.cards.insert(card.uuid.clone(), Mib::from_bytes_up(borrower.grant.granted()));
                granted.sizes.insert(card.uuid.clone(), Mib::from_bytes_up(borrower.size()));
                granted.is_recalled |= is_recalled;
            }
        }
        for (uid, _) in pods {
            let Some((page, since)) = self.pages.get_mut(*uid) else { continue };
            asks.get(uid).inspect(|ask| page.grant().answer(**ask));
            if asks.contains_key(uid) || since.elapsed() >= QUIET + TICK {
                *since = Instant::now();
            }
            grants.entry((*uid).to_owned()).or_default();
        }
        grants
    }
}
