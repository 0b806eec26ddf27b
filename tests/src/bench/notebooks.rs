//! A seeded day of notebooks on four cards, with fixed shares, with borrowing, and with suspending too.
//!
//! Admission, the reconciler's passes and the lender's decisions are the real code. The notebooks' use is invented, every write
//! lands at once, and there are always more users than the cards or the quota hold.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, from_value, json};
use vramshare_cap::lending::{Borrower, Rest, Round, Spare, Terms, lend};
use vramshare_cap::{Grant, grant};
use vramshare_shared::admission::{Admission, Proposal, Step};
use vramshare_shared::api::{GpuNodeSpec, PodRef, Shares, Suspension};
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
const SUSPEND_AFTER_SECONDS: u32 = 120;

#[derive(Clone, Copy)]
struct Scenario {
    request: Mib,
    /// The percentage of the cards that the notebooks may book.
    quota: u64,
    /// Whether a notebook keeps what it has once used, as PyTorch's cache does.
    keeps_memory: bool,
    suspends: bool,
}

#[derive(Default)]
struct Tally {
    running_minutes: usize,
    notebooks: usize,
    spikes: usize,
    refusals: usize,
    evictions: usize,
    /// The spikes that had to wait for a minute or more, at their start or in the middle.
    slow_wakes: usize,
}

pub fn run() -> Result<Vec<Figure>> {
    eprintln!("Simulating {SEEDS} days of notebooks in each scenario ...");
    let live = |scenario| {
        (1..=SEEDS).try_fold(Tally::default(), |tally, seed| Day::new(scenario, seed, tally).live())
    };
    let mean = |tally: &Tally| tally.running_minutes as f64 / (SEEDS as i64 * MINUTES) as f64;
    let fixed = mean(&live(Scenario { request: LIMIT, quota: 100, keeps_memory: false, suspends: false })?);
    let percent = |part: usize, all: usize| 100.0 * part as f64 / all as f64;
    let borrowing =
        |quota, keeps_memory, suspends| live(Scenario { request: REQUEST, quota, keeps_memory, suspends });
    let figure = |what: &str, tally: &Tally| {
        let held = [("borrowing", mean(tally)), ("fixed", fixed)];
        Figure::ratio(Row::Notebooks, format!("Notebooks held, {what}"), held).with([
            ("spikes_refused_percent", percent(tally.refusals, tally.spikes)),
            ("spikes_delayed_percent", percent(tally.slow_wakes, tally.spikes)),
            ("notebooks_evicted_percent", percent(tally.evictions, tally.notebooks)),
        ])
    };
    let [alone, suspending] = [borrowing(65, true, false)?, borrowing(65, true, true)?];
    let evictions = [("suspending", suspending.evictions as f64), ("borrowing", alone.evictions as f64)];
    Ok(vec![
        figure("half of the cards booked", &borrowing(50, false, false)?).at_least(2.0),
        figure("three quarters booked", &borrowing(75, false, false)?),
        figure("65% booked, and none frees memory", &alone),
        figure("the same, with suspending", &suspending).at_least(3.0),
        Figure::ratio(Row::Notebooks, "Evictions with suspending", evictions).at_most(0.1),
    ])
}

struct Notebook {
    object: Value,
    page: Box<[AtomicU64; grant::WORDS]>,
    usual: Mib,
    used: Mib,
    is_spiking: bool,
    idle_minutes: u64,
    awake_minutes: u64,
    displacements: u32,
    is_asleep: bool,
    /// For how many minutes a spike has waited for it to wake.
    called: Option<u64>,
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
        let notebook = self.notebook(id)?;
        notebook.idle_minutes = if notebook.is_spiking { 0 } else { notebook.idle_minutes + 1 };
        notebook.awake_minutes = if notebook.is_asleep { 0 } else { notebook.awake_minutes + 1 };
        let (is_spiking, called, keeps_memory) =
            (notebook.is_spiking, notebook.called, self.scenario.keeps_memory);
        if is_spiking && self.random.random_bool(1.0 / SPIKE_LASTS) {
            let notebook = self.notebook(id)?;
            notebook.is_spiking = false;
            notebook.used = if keeps_memory { notebook.used } else { notebook.usual };
        } else if !is_spiking && (called.is_some() || self.random.random_bool(1.0 / CALM)) {
            self.tally.spikes += usize::from(called.is_none());
            let notebook = self.notebook(id)?;
            (notebook.idle_minutes, notebook.called) = (0, Some(called.map_or(0, |minutes| minutes + 1)));
            if notebook.is_asleep {
                self.serve(None)?;
            }
            if self.notebook(id)?.is_asleep {
                self.tally.slow_wakes += usize::from(called.is_none());
                return Ok(());
            }
            let wanted = Mib::new(self.random.random_range(SPIKE)).max(self.notebook(id)?.used);
            self.serve(Some((id, wanted)))?;
            let notebook = self.notebook(id)?;
            let is_granted = Grant(&notebook.page).card(0).ceiling() >= wanted.bytes();
            (notebook.is_spiking, notebook.called) = (is_granted, None);
            notebook.used = if is_granted { wanted } else { notebook.used };
            self.tally.refusals += usize::from(!is_granted);
        }
        Ok(())
    }

    fn notebook(&mut self, id: &str) -> Result<&mut Notebook> {
        self.notebooks.get_mut(id).context("a notebook is missing")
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
        self.notebooks.insert(
            id,
            Notebook {
                object,
                page,
                usual,
                used: usual,
                is_spiking: false,
                idle_minutes: 0,
                awake_minutes: Suspension::LONGEST_WAIT,
                displacements: 0,
                is_asleep: false,
                called: None,
            },
        );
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

    /// The agent's rounds and its write. A suspension takes less than a minute, and so does a wake.
    fn serve(&mut self, ask: Option<(&str, Mib)>) -> Result<()> {
        let mut spec = self.spec()?.clone();
        for at in 0..CARDS {
            while let Some(id) = self.lend(&mut spec, at, ask)? {
                let notebook = self.notebook(&id)?;
                let was_at_work = std::mem::take(&mut notebook.is_spiking);
                (notebook.is_asleep, notebook.called) = (true, was_at_work.then_some(0));
                notebook.displacements = if was_at_work { notebook.displacements + 1 } else { 0 };
                self.tally.slow_wakes += usize::from(was_at_work);
            }
        }
        for notebook in self.notebooks.values_mut().filter(|it| it.is_asleep && it.called.is_some()) {
            notebook.is_asleep = Grant(&notebook.page).card(0).granted() < notebook.used.bytes();
            notebook.idle_minutes = 0;
        }
        self.store(spec);
        Ok(())
    }

    /// One round on one card. Returns the notebook to suspend. A minute is longer than an unused loan stands.
    fn lend(&self, spec: &mut GpuNodeSpec, at: usize, ask: Option<(&str, Mib)>) -> Result<Option<String>> {
        let card = spec.cards[at].clone();
        let spare =
            Spare { unbooked: spec.unbooked(&card).bytes(), lendable: spec.worth_lending(&card).bytes() };
        let on_card = spec
            .reservations
            .iter_mut()
            .filter(|held| held.is_started() && held.cards.contains_key(&card.uuid));
        let mut pods: Vec<_> = on_card
            .map(|held| (&self.notebooks[&held.id], held))
            .map(|(it, held)| (it, held, || if it.is_asleep { 0 } else { it.used.bytes() }))
            .collect();
        pods.sort_by_key(|(it, ..)| std::cmp::Reverse(it.called));
        ensure!(
            pods.iter().map(|(.., read)| read()).sum::<u64>() <= CARD.bytes(),
            "a card's use has passed its size"
        );
        let size = self.scenario.request.bytes();
        let borrowers = pods.iter().map(|(notebook, held, read)| Borrower {
            terms: Terms { size, new_size: size, limit: held.limit_on(&card).bytes(), booked: size },
            grant: Grant(&notebook.page).card(0),
            held: read,
            asked: ask.filter(|(id, _)| *id == held.id).map(|(_, wanted)| wanted.bytes()),
            is_quiet: true,
            rest: if self.scenario.suspends { notebook.rest() } else { Rest::default() },
        });
        let Round { is_recalled, suspend, overdue, .. } = lend(&borrowers.collect::<Vec<_>>(), spare);
        let suspend = suspend.map(|(at, _)| pods[at].1.id.clone());
        for (at, (notebook, held, _)) in pods.into_iter().enumerate() {
            held.suspension.overdue = overdue == Some(at);
            let granted = Grant(&notebook.page).card(0).granted();
            let loan = Mib::from_bytes_up(
                if held.suspension.overdue { notebook.used.bytes() } else { granted } - size,
            );
            (held.loans, held.recalled) =
                (Shares::from_iter([(card.uuid.clone(), loan)]), is_recalled && !loan.is_zero());
            held.idle = held.recalled && !notebook.is_spiking;
        }
        spec.cards[at].lendable_mib = spec.worth_lending(&card).max(spec.borrowed(&card));
        Ok(suspend)
    }
}

impl Notebook {
    fn rest(&self) -> Rest {
        let asleep = if self.is_asleep { self.used.bytes() } else { 0 };
        Rest {
            asleep,
            called: self.called.map_or(0, |_| asleep),
            is_overdue: self.called >= Some(Suspension::longest_wait(self.displacements)),
            awake_seconds: if self.is_asleep { 0 } else { 60 * self.awake_minutes + 1 },
            idle_seconds: Some(if self.is_asleep { 0 } else { 60 * self.idle_minutes }),
            suspend_after_seconds: SUSPEND_AFTER_SECONDS,
            is_leaving: false,
        }
    }
}
