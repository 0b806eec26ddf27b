//! Turning each survey into usage, and publishing the two together.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use itertools::Itertools;
use tokio::{sync::watch, task::spawn_blocking};
use vramshare_shared::{
    Mib,
    api::{Fault, FaultReason, Reservation},
    usage::CardUsage,
};

use crate::{
    decide::{
        proof,
        usage::{Owner, card_usage, known_pods},
    },
    host::{cap_files::CapFiles, checkpoint, device_files, processes, record_file::RecordFile},
    options::Options,
    state::{BillOptions, Item, SharedState, State, Survey},
};

pub async fn attribute(
    options: Arc<Options>,
    state: SharedState,
    record: Arc<RecordFile>,
    files: CapFiles,
    mut surveys: watch::Receiver<Survey>,
) {
    state.until(State::has_listed).await;
    while surveys.changed().await.is_ok() {
        let mut survey = surveys.borrow_and_update().clone();
        for card in
            survey.cards.iter_mut().map(|it| &mut it.card).filter(|card| !options.handover.can_give(card))
        {
            let words =
                "/proc/driver/nvidia-caps/mig-minors does not name its device files; choose another handover";
            card.fault.get_or_insert(Fault::new(FaultReason::MigMode, words));
        }
        record.change(|record| record.xids.clone_from(&survey.xids));
        let record_problem = record.check();
        let device_problem = options.handover.problem(&device_files::missing(options.dev_dir.as_deref()));

        let (shared, files, folder) = (state.clone(), files.clone(), options.device_plugin_dir.clone());
        let look = spawn_blocking(move || {
            let survey = without_the_probe(survey, &shared);
            let cards = read_cards(&survey, &shared, &files);
            // The checkpoint can be megabytes long, so it is read only where it decides something.
            let asks =
                |uid: &str| shared.read(|state| state.pods.get(uid).is_some_and(|pod| pod.asks_for_devices));
            let decides = cards.values().flat_map(|usage| &usage.others).any(|pod| asks(&pod.uid));
            let capped: Vec<_> = shared.read(|state| state.cap.pods.keys().cloned().collect());
            let peaks = capped.into_iter().filter_map(|uid| files.peak(&uid).map(|peak| (uid, peak)));
            (
                survey,
                cards,
                peaks.collect(),
                decides.then(|| checkpoint::given_by_others(&folder).ok()).flatten(),
            )
        });
        let Ok((survey, cards, peaks, given_by_others)) = look.await else { return };

        state.update(|state| {
            let started = state.ledger.iter().flat_map(|ledger| ledger.spec.started()).collect_vec();
            state.usage.record(cards, &started);
            state.usage.note_peaks(&started, &peaks);
            count_the_bill(state, &options.bill);
            (state.survey, state.given_by_others) = (Some(survey), given_by_others);
            (state.record_problem, state.device_problem) = (record_problem, device_problem);
        });
    }
}

fn count_the_bill(State { bill, ledger, pods, usage, .. }: &mut State, options: &BillOptions) {
    let Some(spec) = ledger.as_ref().map(|ledger| &ledger.spec) else { return };
    let shares = spec
        .started()
        .cartesian_product(&spec.cards)
        .filter(|(held, card)| held.cards.contains_key(&card.uuid));
    let items = shares.map(|(held, card)| {
        let labels = held.uid().and_then(|uid| pods.get(uid)).map_or(&[][..], |pod| &pod.bill_labels);
        Item { held, card, labels, usage: usage.latest(&card.uuid) }
    });
    bill.count(options, items, jiff::Timestamp::now());
}

fn without_the_probe(mut survey: Survey, state: &SharedState) -> Survey {
    let Some(group) = state.read(|state| state.cap.probe_group) else { return survey };
    for reading in survey.cards.iter_mut().flat_map(|sighting| &mut sighting.reading) {
        let all = reading.processes.iter_mut();
        let probes = all.flat_map(|all| all.extract_if(.., |pid, _| processes::is_in_group(*pid, group)));
        reading.used = reading.used - Mib::from_bytes_down(probes.filter_map(|(_, bytes)| bytes).sum());
    }
    survey
}

/// By UUID, for the cards that have answered.
fn read_cards(survey: &Survey, state: &SharedState, files: &CapFiles) -> BTreeMap<String, CardUsage> {
    let (pods, started, has_foreign_pids) = state.read(|state| {
        let started: Vec<Reservation> =
            state.spec().iter().flat_map(|spec| spec.started()).cloned().collect();
        (known_pods(state), started, proof::standing(state).is_some_and(|proof| proof.costs.foreign_pids))
    });
    let grants = state.read(|state| state.grants.clone().unwrap_or_default());
    // Before the processes are looked up, so that one which ends in between counts as unseen, and not as uncapped.
    let capped: HashMap<_, _> = started
        .iter()
        .filter_map(|held| Some((held.uid()?, files.live_processes(held.uid()?, held.cards.keys())?)))
        .collect();

    let readings = survey.cards.iter().flat_map(|sighting| &sighting.reading);
    let with_memory = readings.clone().flat_map(|reading| &reading.processes).flat_map(BTreeMap::keys);
    let with_work = readings.flat_map(|reading| &reading.utilization.by_process).flat_map(BTreeMap::keys);
    // A foreign PID that is in use here too is another process's.
    let pids = with_memory.chain(with_work).copied().unique().filter(|_| !has_foreign_pids);
    let uids: HashSet<_> = pods.keys().cloned().collect();
    let owners = pids.map(|pid| (pid, processes::pod_of(pid, &uids)));
    let owners: HashMap<_, _> =
        owners.filter(|(pid, pod)| pod.is_some() || processes::exists(*pid)).collect();
    let owner = |pid| match owners.get(&pid).map(|uid| pods.get(uid.as_ref()?)) {
        Some(Some((pod, true))) => Owner::Pod(pod),
        Some(Some((pod, false))) => Owner::Other(pod),
        Some(None) => Owner::Outside,
        None => Owner::Unseen,
    };

    let cards = survey.cards.iter().filter_map(|sighting| {
        let uuid = &sighting.card.uuid;
        let holders = started.iter().filter(|held| held.cards.contains_key(uuid)).collect_vec();
        let mut usage = card_usage(sighting.reading.as_ref()?, uuid, &holders, owner);
        for pod in usage.pods.iter_mut().flatten() {
            let live = capped.get(&*pod.uid).and_then(|by_card| by_card.get(uuid));
            // The ledger is a write behind the grant, and the grant is ahead of the reading.
            let granted = grants.get(&pod.uid).and_then(|it| it.cards.get(uuid)).copied().unwrap_or_default();
            let held = holders.iter().find(|held| held.uid() == Some(&pod.uid));
            pod.loan_mib = held.map_or(Mib::ZERO, |held| (granted - held.on(uuid)).max(held.loan(uuid)));
            pod.capped_processes = live.map_or(0, |count| pod.processes.min(*count));
        }
        Some((uuid.clone(), usage))
    });
    cards.collect()
}
