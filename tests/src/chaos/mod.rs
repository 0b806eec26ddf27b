//! Churn under faults, judged by what containers really received and when they really ran.
//!
//! A run has three parts. First workloads come and go while components are killed. Then all is repaired and
//! left alone, which shows stuck pods. Then all is deleted, which shows leaks. The verdict uses none of the
//! product's code, and looks at the ledger only for holds and leaks.

mod card;
mod check;
mod churn;
mod excuses;
mod faults;
mod hindering;
mod hoarding;
mod holds;
mod journal;
mod manifest;
mod observer;
mod order;
mod pool;
mod queueing;
mod relists;
mod report;
mod sleeping;
mod stretching;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join5;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;

use self::card::{A10, A100, Card, T4};
use self::check::Evidence;
use self::excuses::Excuses;
use self::hoarding::Hoard;
use self::holds::Holds;
use self::journal::Journals;
use self::observer::Observer;
use self::order::Order;
pub use self::report::Report;
use crate::host::checkout;
use crate::host::process::step;
use crate::local::control_plane::SCHEDULER;
use crate::wait::until;
use crate::{Cluster, ClusterSpec, Component, Namespace, NodeSpec, PodExt};

/// After an outage the scheduler's watches can take two minutes to return, and a node that it refused meanwhile is
/// left out for up to 80 s more.
const SETTLING: Duration = Duration::from_secs(240);

const SLICES: &str = "3g.20gb+2g.10gb+1g.5gb";

fn quiet_node(name: &str, cards: &[(&str, u64)]) -> NodeSpec {
    // Nobody reads the kubelets' events here, and they would be a fifth of the API server's writes.
    let quiet = NodeSpec::new(name).kubelet_flag("--event-qps=1").kubelet_flag("--event-burst=1");
    cards.iter().fold(quiet.kubelet_flag(relists::FLAG), |node, (model, mib)| node.cards(1, model, *mib))
}

/// Two one-card nodes, one with unequal cards, one with four and a card in slices, one for sleepers, and a pool whose nodes come and go.
/// Enforcement has its default settings.
pub fn cluster() -> ClusterSpec {
    ClusterSpec::new([
        quiet_node("one-t4", &[T4]),
        quiet_node("one-a10", &[A10]),
        quiet_node("mixed", &[T4, A10]),
        quiet_node("four", &[T4, T4, T4, T4, A100])
            .driver(|driver| driver.split(4, SLICES).expect("they fit")),
        sleeping::node(),
    ])
    .pool(&pool::node(0))
    .flag(SCHEDULER, relists::FLAG)
    .set("spellings.hami=true")
    .set("spellings.kai=true")
    .set(format!("queue.claimAfter={}s", queueing::CLAIM_AFTER.as_secs()))
}

/// What the parts of a run share. They all run in one task.
struct Run {
    cluster: Cluster,
    namespace: Namespace,
    /// It has not opted in.
    other_namespace: Namespace,
    borrowers_namespace: Namespace,
    sleepers_namespace: Namespace,
    /// Those of the nodes that stay, but for the slices.
    cards: Vec<Card>,
    departed: RefCell<pool::Departed>,
    /// `None` in a run without faults.
    pause: Option<Duration>,
    /// By their number.
    orders: RefCell<Vec<Order>>,
    observer: Observer,
    borrowers: Observer,
    hoards: RefCell<Vec<Hoard>>,
    holds: RefCell<Holds>,
    /// Every request is valid and fits the empty cluster, so there should be none.
    denials: RefCell<Vec<String>>,
    faults: RefCell<Vec<faults::Injected>>,
    /// Our pods' logs, taken before a fault can remove them.
    logs: RefCell<BTreeMap<String, String>>,
}

/// Runs for `length`, and then for as long as the cluster takes to settle. `pause` is the mean time from the
/// end of one fault to the next.
pub async fn run(spec: ClusterSpec, seed: u64, length: Duration, pause: Duration) -> Result<Report> {
    start(spec, seed, length, Some(pause)).await
}

/// Every excuse needs a fault, so in this run there is none.
pub async fn run_without_faults(spec: ClusterSpec, seed: u64, length: Duration) -> Result<Report> {
    start(spec, seed, length, None).await
}

async fn start(spec: ClusterSpec, seed: u64, length: Duration, pause: Option<Duration>) -> Result<Report> {
    let cluster = spec.start().await?;
    for node in cluster.nodes() {
        node.favour_container_starts().await?;
    }
    let run = Run {
        namespace: cluster.open_namespace("chaos", true).await?,
        other_namespace: cluster.open_namespace("chaos-other", false).await?,
        borrowers_namespace: cluster.open_namespace("chaos-borrowers", true).await?,
        sleepers_namespace: cluster.open_namespace("chaos-sleepers", true).await?,
        hoards: RefCell::default(),
        holds: RefCell::default(),
        cards: open_cards(&cluster).into_iter().filter(|card| !card.is_slice).collect(),
        departed: RefCell::default(),
        cluster,
        pause,
        orders: RefCell::default(),
        observer: Observer::default(),
        borrowers: Observer::default(),
        denials: RefCell::default(),
        faults: RefCell::default(),
        logs: RefCell::default(),
    };
    run.namespace.apply(queueing::OBJECTS).await?;
    tokio::select! {
        never = run.observer.watch(run.namespace.api()) => match never {},
        never = run.borrowers.watch(run.borrowers_namespace.api()) => match never {},
        never = run.watch_holds() => match never {},
        report = run.conduct(seed, length) => report,
    }
}

impl Run {
    async fn conduct(&self, seed: u64, length: Duration) -> Result<Report> {
        // A generator each, so that the sequence of one does not depend on the timing of the other.
        let [orders, faults, hoards] = [seed, !seed, seed.rotate_left(32) ^ 1].map(StdRng::seed_from_u64);
        self.start_sleepers().await?;
        self.place_hindrances().await?;
        let (.., resizes) = step(format!("Churning for {} s", length.as_secs()), async {
            tokio::select! {
                never = self.churn(orders) => match never {},
                never = self.show_progress() => match never {},
                done = try_join5(self.inject_faults(faults, length), self.hinder(length), self.replace_nodes(length), self.hoard(hoards, length), self.stretch(seed, length)) => done,
            }
        })
        .await?;
        let stuck = step("Letting the cluster settle", self.stuck_pods()).await?;
        let (wakes, lost_sleepers) = step("Calling the sleepers", self.judge_sleepers()).await?;
        let leaks = step("Deleting all workloads", self.leaks()).await?;

        let moves_in_vain = step("Rebalancing under a lowered quota", self.moves_in_vain()).await?;
        let innocent_victims = self.innocent_victims().await?;
        let borrowers_evicted = self.borrowers_evicted().await?;
        let Journals { runs, shares_filled, loans, mut overuses, exhaustions } = self.journals()?;
        let hoards = self.hoards.take();
        let (hoarded, unexplained): (Vec<_>, _) =
            exhaustions.iter().partition(|line| hoards.iter().any(|hoard| hoard.explains(line)));
        overuses.extend(unexplained.iter().map(|line| format!("a card was full: {line}")));
        let (orders, pods) = (self.orders.borrow(), self.observer.all());
        let (faults, departed) = (self.faults.borrow(), self.departed.borrow());
        let cards = [self.present_cards(), departed.cards.clone()].concat();
        let evidence = Evidence { cards: &cards, orders: &orders, runs: &runs, pods: &pods };
        let mut excuses = Excuses::new(
            &evidence,
            &faults,
            [relists::read(&self.cluster), departed.relists.clone()].concat(),
        );
        Ok(Report {
            pods_run: evidence.pods_run(),
            shares_filled,
            loans,
            runs_on_slices: evidence.runs_on_slices(),
            resizes,
            borrowers_evicted,
            wakes,
            lost_sleepers,
            nodes_replaced: departed.count,
            faults: report::count(faults.iter().map(|fault| fault.kind.to_string())),
            overbookings: evidence.overbookings(),
            overuses,
            hoards,
            met_a_hoarder: hoarded.len(),
            wrong_shares: evidence.wrong_shares(),
            misplaced_members: evidence.misplaced_members(),
            wrong_cards: evidence
                .wrong_cards()
                .into_iter()
                .map(|(run, what)| excuses.wrong_card(run, what))
                .collect(),
            failed: self.observer.failures().iter().map(|failed| excuses.failed_pod(failed)).collect(),
            evictions: evidence.evictions(),
            wrong_evictions: [evidence.wrong_evictions(), innocent_victims, moves_in_vain].concat(),
            late_holds: self.holds.borrow().late(),
            wrong_holds: self.holds.borrow().findings(),
            most_overtaken: evidence.most_overtaken(),
            denials: report::count(self.denials.take()),
            stuck,
            leaks,
            evidence: self.save_evidence(seed, &evidence)?,
        })
    }

    fn present_cards(&self) -> Vec<Card> {
        open_cards(&self.cluster)
    }

    fn journals(&self) -> Result<Journals> {
        let mut journals = self.departed.borrow().journals.clone();
        self.cluster.nodes().iter().try_for_each(|node| journals.add(node))?;
        Ok(journals)
    }

    async fn show_progress(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(20)).await;
            eprintln!("  {} pods created, {} faults", self.observer.count(), self.faults.borrow().len());
        }
    }

    async fn pods_without_strays(&self) -> Result<Vec<Pod>> {
        let pods = self.namespace.pods().await?;
        journal::end_strays(&self.cluster, &[self.observer.ended(), self.borrowers.ended()].concat()).await;
        Ok(pods)
    }

    async fn stuck_pods(&self) -> Result<Vec<String>> {
        self.cluster
            .wait_within("vramshare to serve again", SETTLING, async || self.cluster.check_serving().await)
            .await?;
        let stuck = findings_that_last(async || {
            let pods = self.pods_without_strays().await?;
            let (runs, orders, cards) = (self.journals()?.runs, self.orders.borrow(), self.present_cards());
            let evidence = Evidence { cards: &cards, orders: &orders, runs: &runs, pods: &pods };
            let split = Evidence { pods: &self.observer.all(), ..evidence }.split_groups();
            Ok([evidence.unsettled(), split].concat())
        })
        .await?;
        if !stuck.is_empty() {
            let diagnostics = self.cluster.diagnostics().await;
            // Shown at once, since a run that got this far is often interrupted before its report.
            eprintln!("{diagnostics}--- stuck\n{}", stuck.join("\n"));
            self.logs.borrow_mut().insert("stuck".into(), diagnostics);
        }
        Ok(stuck)
    }

    async fn leaks(&self) -> Result<Vec<String>> {
        self.namespace.kubectl(&["delete", "deployments,jobs,pods", "--all", "--wait=false"]).await?;
        findings_that_last(async || {
            let mut pods = self.pods_without_strays().await?;
            let placeholders = ListParams::default().fields("metadata.namespace=vramshare-placeholders");
            pods.extend(self.cluster.api::<Pod>().list(&placeholders).await?);
            let pod = |pod: &Pod| format!("pod {} is still {}", pod.name_any(), pod.phase());
            let mut leaks: Vec<_> = pods.iter().map(pod).collect();
            leaks.extend(self.cluster.reservations().await?.iter().map(|held| format!("reservation {held}")));
            for ledger in self.cluster.ledgers().list(&ListParams::default()).await? {
                let is_there = self.cluster.nodes().iter().any(|node| node.spec.name == ledger.name_any());
                leaks.extend((!is_there).then(|| format!("ledger {}", ledger.name_any())));
                leaks.extend(ledger.data["spec"].get("claims").map(|claims| format!("claims {claims}")));
            }
            for node in self.cluster.api::<Node>().list(&ListParams::default()).await? {
                let steers = |key: &&String| {
                    key.starts_with("invited.vramshare.io/") || key.starts_with("revoked.vramshare.io/")
                };
                leaks.extend(
                    node.labels()
                        .keys()
                        .filter(steers)
                        .map(|key| format!("label {key} on {}", node.name_any())),
                );
            }
            Ok(leaks)
        })
        .await
    }

    fn keep_logs(&self) {
        // The kubelet removes a deleted pod's log files before their folder.
        let logs = self.cluster.product_logs().into_iter().filter(|(_, log)| !log.is_empty());
        self.logs.borrow_mut().extend(logs);
    }

    fn save_evidence(&self, seed: u64, evidence: &Evidence) -> Result<PathBuf> {
        let folder = checkout::state()?.join(format!("chaos-{seed}"));
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        self.keep_logs();
        for (name, log) in self.logs.borrow().iter() {
            fs::write(folder.join(format!("{}.log", name.replace(' ', "-"))), log)?;
        }
        fs::write(folder.join("api-server.log"), self.cluster.log_of(Component::ApiServer))?;
        fs::write(folder.join("scheduler.log"), self.cluster.log_of(Component::Scheduler))?;
        for name in self.cluster.nodes().iter().map(|node| &node.spec.name) {
            fs::write(
                folder.join(format!("kubelet-on-{name}.log")),
                self.cluster.log_of(Component::Kubelet(name)),
            )?;
        }
        let lines = |lines: Vec<String>| lines.join("\n");
        fs::write(
            folder.join("faults.txt"),
            lines(self.faults.borrow().iter().map(|it| format!("{it:?}")).collect()),
        )?;
        fs::write(
            folder.join("containers.txt"),
            lines(evidence.runs.iter().map(|it| format!("{it:?}")).collect()),
        )?;
        fs::write(
            folder.join("pods.jsonl"),
            lines(evidence.pods.iter().map(|it| json!(it).to_string()).collect()),
        )?;
        Ok(folder)
    }
}

/// Those that the churning pods can get.
fn open_cards(cluster: &Cluster) -> Vec<Card> {
    let nodes = cluster.nodes();
    nodes
        .iter()
        .filter(|node| node.spec.name != sleeping::NODE)
        .flat_map(|node| Card::all_of(&node.spec))
        .collect()
}

/// Looks until there are no findings, and returns those that outlast [`SETTLING`].
async fn findings_that_last(mut look: impl AsyncFnMut() -> Result<Vec<String>>) -> Result<Vec<String>> {
    let cleared = until("the findings to clear", SETTLING, async || {
        ensure!(look().await?.is_empty());
        Ok(())
    });
    if cleared.await.is_ok() { Ok(Vec::new()) } else { look().await }
}
