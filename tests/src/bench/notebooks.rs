//! A seeded day of notebooks on four cards, with fixed shares and with borrowing.
//!
//! Admission, the reconciler's passes and the lender's decisions are the real code. The notebooks' use is invented, every write
//! lands at once, and there are always more users than the cards or the quota hold.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, from_value, json};
use vramshare_cap::lending::{Borrower, Spare, Terms, lend};
use vramshare_cap::{Grant, grant};
use vramshare_shared::admission::{Admission, Proposal, Step};
use vramshare_shared::api::{GpuNodeSpec, PodRef};
use vramshare_shared::cluster::{Cluster, Edit, Outcome, PodFacts};
use vramshare_shared::names::{annotation, resource};
use vramshare_shared::plan::{Action, Planner};
use vramshare_shared::synthetic::SyntheticNode;
use vramshare_shared::{Mib, Settings, SignedDuration, Timestamp};

use super::{Figure, Row};

const SEEDS: u64 = 5;
const MINUTES: i64 = 24 * 60;
const NODE: &str = "a";
const CARDS: usize = 4;
const CARD: Mib = Mib::gib(40);
/// A fixed share is as large as the limit.
const REQUEST: Mib = Mib::gib(2);
const LIMIT: Mib = Mib::gib(10);
/// In MiB.
const USUAL_USE: std::ops::Range<u64> = 500..2000;
const SPIKE: std::ops::RangeInclusive<u64> = 4096..=10240;
/// The mean minutes of a notebook's life, between its spikes, and of a spike.
const LIFE: f64 = 240.0;
const CALM: f64 = 90.0;
const SPIKE_LASTS: f64 = 10.0;

#[derive(Clone, Copy)]
struct Scenario {
    request: Mib,
    /// The percentage of the cards that the notebooks may book.
    quota: u64,
    /// Whether a notebook keeps what it has once used, as PyTorch's cache does.
    keeps_memory: bool,
}

#[derive(Default)]
struct Tally {
    running_minutes: usize,
    notebooks: usize,
    spikes: usize,
    refusals: usize,
    evictions: usize,
}

pub fn run() -> Result<Vec<Figure>> {
    eprintln!("Simulating {SEEDS} days of notebooks, four times ...");
    let live = |scenario| {
        (1..=SEEDS).try_fold(Tally::default(), |tally, seed| Day::new(scenario, seed, tally).live())
    };
    let mean = |tally: &Tally| tally.running_minutes as f64 / (SEEDS as i64 * MINUTES) as f64;
    let fixed = mean(&live(Scenario { request: LIMIT, quota: 100, keeps_memory: false })?);
    let figure = |what: &str, quota, keeps_memory| {
        let tally = live(Scenario { request: REQUEST, quota, keeps_memory })?;
        let percent = |part: usize, all: usize| 100.0 * part as f64 / all as f64;
        let held = [("borrowing", mean(&tally)), ("fixed", fixed)];
        anyhow::Ok(Figure::ratio(Row::Notebooks, format!("Notebooks held, {what}"), held).with([
            ("spikes_refused_percent", percent(tally.refusals, tally.spikes)),
            ("notebooks_evicted_percent", percent(tally.evictions, tally.notebooks)),
        ]))
    };
    Ok(vec![
        figure("half of the cards booked", 50, false)?.at_least(2.0),
        figure("three quarters booked", 75, false)?,
        figure("half booked, and none frees memory", 50, true)?,
    ])
}

struct Notebook {
    object: Value,
    page: Box<[AtomicU64; grant::WORDS]>,
    usual: Mib,
    used: Mib,
    is_spiking: bool,
}

struct Day {
    scenario: Scenario,
    random: StdRng,
    cluster: Cluster,
    settings: Settings,
    planner: Planner,
    now: Timestamp,
    /// By id, which is also the pod's name and UID.
    notebooks: BTreeMap<String, Notebook>,
    tally: Tally,
}

impl Day {
    fn new(scenario: Scenario, seed: u64, tally: Tally) -> Self {
        let (mut cluster, cards) = (Cluster::default(), vec![("A100".into(), CARD); CARDS]);
        SyntheticNode { name: NODE.into(), cpu_milli: 96_000, memory: Mib::gib(512), max_pods: 110, cards }
            .add_to(&mut cluster);
        let (settings, (planner, now, notebooks)) =
            (Settings { memory_cap: true, ..Default::default() }, Default::default());
        Self {
            scenario,
            random: StdRng::seed_from_u64(seed),
            cluster,
            settings,
            planner,
            now,
            notebooks,
            tally,
        }
    }

    fn live(mut self) -> Result<Tally> {
        let most = CARD.get() * CARDS as u64 * self.scenario.quota / 100 / self.scenario.request.get();
        for _ in 0..MINUTES {
            self.now += SignedDuration::from_mins(1);
            for id in self.spec()?.started().map(|held| held.id.clone()).collect::<Vec<_>>() {
                self.work(&id)?;
            }
            while self.notebooks.len() < most as usize {
                self.create()?;
            }
            // A reservation, an eviction and a start take a pass each.
            for _ in 0..3 {
                self.reconcile()?;
            }
            self.tally.running_minutes += self.spec()?.started().count();
        }
        Ok(self.tally)
    }

    fn spec(&self) -> Result<&GpuNodeSpec> {
        self.cluster.node(NODE).and_then(|node| node.spec()).context("the ledger is missing")
    }

    /// One minute of a running notebook. A spike that is refused is given up.
    fn work(&mut self, id: &str) -> Result<()> {
        if self.random.random_bool(1.0 / LIFE) {
            return self.end(id);
        }
        let notebook = self.notebooks.get_mut(id).context("a notebook is missing")?;
        if notebook.is_spiking && self.random.random_bool(1.0 / SPIKE_LASTS) {
            notebook.is_spiking = false;
            notebook.used = if self.scenario.keeps_memory { notebook.used } else { notebook.usual };
        } else if !notebook.is_spiking && self.random.random_bool(1.0 / CALM) {
            let wanted = Mib::new(self.random.random_range(SPIKE)).max(notebook.used);
            self.serve(Some((id, wanted)))?;
            let notebook = self.notebooks.get_mut(id).context("a notebook is missing")?;
            notebook.is_spiking = Grant(&notebook.page).card(0).ceiling() >= wanted.bytes();
            notebook.used = if notebook.is_spiking { wanted } else { notebook.used };
            self.tally.spikes += 1;
            self.tally.refusals += usize::from(!notebook.is_spiking);
        }
        Ok(())
    }

    fn create(&mut self) -> Result<()> {
        self.tally.notebooks += 1;
        let (id, request) = (format!("n{:05}", self.tally.notebooks), self.scenario.request);
        let object = json!({
            "metadata": {"name": id, "uid": id, "namespace": "hub", "annotations": {annotation::LIMIT: LIMIT.quantity()}},
            "spec": {"containers": [{"name": "main", "resources": {"limits": {resource::GPU_MEM: request.quantity()}}}]},
        });
        let mut admission = Admission::new(Proposal::read(object, "hub", &self.settings)?, &id, false);
        while let Step::Write { edit, .. } = admission.step(&mut self.cluster, &self.settings, self.now, None)
        {
            admission.written(if self.write(&edit) { Outcome::Written } else { Outcome::Unknown });
        }
        let mut object = admission.answer(&self.settings)?.object;
        object["metadata"]["resourceVersion"] = "1".into();
        object["status"] =
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
        self.cluster.apply_pod(PodFacts::of(&from_value(object.clone())?));
        let page = Box::new(Grant::first([[request.bytes(), LIMIT.bytes()]]).map(AtomicU64::new));
        let usual = Mib::new(self.random.random_range(USUAL_USE));
        self.notebooks.insert(id, Notebook { object, page, usual, used: usual, is_spiking: false });
        Ok(())
    }

    fn end(&mut self, id: &str) -> Result<()> {
        self.notebooks.remove(id);
        self.cluster.remove_pod(id);
        let mut spec = self.spec()?.clone();
        spec.reservations.retain(|held| held.id != id);
        self.store(spec);
        Ok(())
    }

    fn store(&mut self, spec: GpuNodeSpec) {
        self.cluster.apply_ledger(vramshare_shared::api::GpuNode::new(NODE, spec));
    }

    fn write(&mut self, edit: &Edit) -> bool {
        let write = self.cluster.prepare(NODE, std::slice::from_ref(edit), self.now);
        write.ledger.into_iter().for_each(|ledger| self.cluster.apply_ledger(ledger));
        self.cluster.let_go(NODE, [edit]);
        write.accepted == [true]
    }

    fn reconcile(&mut self) -> Result<()> {
        for action in self.planner.pass(&mut self.cluster.snapshot(), &self.settings, self.now) {
            match action {
                Action::Edit { edit, .. } => _ = self.write(&edit),
                Action::Evict { pod, .. } => {
                    self.tally.evictions += 1;
                    self.end(&pod.uid)?;
                }
                _ => {}
            }
        }
        self.serve(None)?;
        let mut spec = self.spec()?.clone();
        for at in 0..spec.reservations.len() {
            if !spec.reservations[at].is_started() && !spec.awaits_loans(&spec.reservations[at]) {
                let id = spec.reservations[at].id.clone();
                let mut object = self.notebooks[&id].object.clone();
                json_patch::merge(
                    &mut object,
                    &json!({"spec": {"nodeName": NODE}, "status": {"startTime": self.now}}),
                );
                self.cluster.apply_pod(PodFacts::of(&from_value(object)?));
                spec.reservations[at].pod = Some(PodRef { name: id.clone(), uid: id });
            }
        }
        self.store(spec);
        Ok(())
    }

    /// The agent's round and its write. A minute is longer than an unused loan stands.
    fn serve(&mut self, ask: Option<(&str, Mib)>) -> Result<()> {
        let mut spec = self.spec()?.clone();
        for at in 0..CARDS {
            let card = spec.cards[at].clone();
            let spare =
                Spare { unbooked: spec.unbooked(&card).bytes(), lendable: spec.worth_lending(&card).bytes() };
            let on_card = spec
                .reservations
                .iter_mut()
                .filter(|held| held.is_started() && held.cards.contains_key(&card.uuid));
            let pods: Vec<_> = on_card
                .map(|held| (&self.notebooks[&held.id], held))
                .map(|(it, held)| (it, held, || it.used.bytes()))
                .collect();
            ensure!(
                pods.iter().map(|(it, ..)| it.used).sum::<Mib>() <= CARD,
                "a card's use has passed its size"
            );
            let size = self.scenario.request.bytes();
            let borrowers = pods.iter().map(|(notebook, held, read)| Borrower {
                terms: Terms { size, new_size: size, limit: held.limit_on(&card).bytes(), booked: size },
                grant: Grant(&notebook.page).card(0),
                held: read,
                asked: ask.filter(|(id, _)| *id == held.id).map(|(_, wanted)| wanted.bytes()),
                is_quiet: true,
            });
            let is_recalled = lend(&borrowers.collect::<Vec<_>>(), spare);
            for (notebook, held, _) in pods {
                let loan = Mib::from_bytes_up(Grant(&notebook.page).card(0).granted() - size);
                (held.loans, held.recalled) =
                    ([(card.uuid.clone(), loan)].into(), is_recalled && !loan.is_zero());
                held.idle = held.recalled && !notebook.is_spiking;
            }
            spec.cards[at].lendable_mib = spec.worth_lending(&card).max(spec.borrowed(&card));
        }
        self.store(spec);
        Ok(())
    }
}
