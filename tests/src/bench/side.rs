//! One side of a comparison. The sides take turns, so that a change in the machine's speed touches all alike.

use std::any::Any;
use std::time::Duration;

use anyhow::Result;

use super::load::{self, Arrivals, BOUND, Kind};
use super::process::{self, Profile};
use super::report::percentile;
use super::{Figure, Row};
use crate::{Cluster, Namespace, TestPod};

pub struct Side {
    /// What works on the cluster from this process. It ends first.
    helpers: Vec<Box<dyn Any>>,
    pub cluster: Cluster,
    pub kind: Kind,
    pub name: &'static str,
    /// The median milliseconds of each turn's creates, or the seconds of each burst.
    pub turns: Vec<f64>,
    /// What each turn cost the API server: CPU time for a pod, and memory.
    pub api_cpu_ms: Vec<f64>,
    pub api_peak_mib: Vec<f64>,
    creates: Vec<Duration>,
    profile: Profile,
}

impl Side {
    pub fn new(cluster: Cluster, kind: Kind) -> Self {
        let name = if kind == Kind::Plain { "baseline" } else { "vramshare" };
        let (helpers, turns, api_cpu_ms, api_peak_mib, creates, profile) = Default::default();
        Self { helpers, cluster, kind, name, turns, api_cpu_ms, api_peak_mib, creates, profile }
    }

    /// Keeps `helper` for as long as the cluster.
    pub fn with(mut self, helper: impl Any) -> Self {
        self.helpers.push(Box::new(helper));
        self
    }

    /// Notes the figure that `work` returns. Its cost is counted until the cluster is idle, so none can be put off.
    pub async fn turn(&mut self, pods: usize, work: impl Future<Output = Result<f64>>) -> Result<()> {
        let cluster = &self.cluster;
        let whole = async {
            let figure = work.await?;
            process::wait_until_idle(cluster).await.map(|()| figure)
        };
        let before = self.profile.api_seconds();
        process::take_api_peak_mib(cluster)?;
        self.turns.push(self.profile.add(cluster, pods, whole).await?);
        self.api_peak_mib.push(process::take_api_peak_mib(cluster)?);
        self.api_cpu_ms.push(1000.0 * (self.profile.api_seconds() - before) / pods as f64);
        Ok(())
    }

    /// Times each create but the first, which pays for the API server's look-ups of the namespace.
    pub async fn one_at_a_time(&mut self, pods: &[TestPod]) -> Result<()> {
        let (cluster, namespace, mut times) =
            (self.cluster.clone(), self.cluster.namespace().await?, Vec::new());
        let work = async {
            for pod in pods {
                times.push(load::create(&cluster, &namespace, pod).await?);
            }
            Arrivals::watch(&namespace, BOUND).await?.reach(pods.len()).await?;
            Ok(percentile(&times[1..], 50))
        };
        self.turn(pods.len(), work).await?;
        self.creates.extend(&times[1..]);
        Ok(())
    }

    /// Times the whole of a [`load::burst`]. Every pod must come to run.
    pub async fn burst(&mut self, pods: &[TestPod], fields: &str) -> Result<Namespace> {
        let (cluster, namespace) = (self.cluster.clone(), self.cluster.namespace().await?);
        let burst = async { Ok(load::burst(&cluster, &namespace, pods, fields).await?.as_secs_f64()) };
        self.turn(pods.len(), burst).await?;
        Arrivals::watch(&namespace, load::RUNNING).await?.reach(pods.len()).await?;
        Ok(namespace)
    }

    /// So that the other side's turn has the cores to itself.
    pub async fn finish_turn(&self) -> Result<()> {
        process::wait_until_idle(&self.cluster).await
    }

    /// Of all single creates, in milliseconds.
    pub fn percentile(&self, percent: usize) -> f64 {
        percentile(&self.creates, percent)
    }

    pub fn forget(&mut self) {
        (self.turns, self.api_cpu_ms, self.api_peak_mib, self.creates, self.profile) = Default::default();
    }

    pub fn profile(&self) -> Vec<(String, f64)> {
        self.profile.named(self.name)
    }

    /// This side's figure of each turn over the baseline's.
    pub fn over(
        &self,
        baseline: &Self,
        row: Row,
        what: &str,
        unit: &str,
        turns: impl Fn(&Self) -> Vec<f64>,
    ) -> Figure {
        let [ours, theirs] = [self, baseline].map(|side| (format!("{}_{unit}", side.name), turns(side)));
        Figure::of_turns(row, what, [(&ours.0, &ours.1), (&theirs.0, &theirs.1)])
    }
}

/// vramshare's turns over the baseline's, with their profiles.
pub fn compare(row: Row, what: String, [baseline, ours]: [&Side; 2], unit: &str) -> Figure {
    ours.over(baseline, row, &what, unit, |side| side.turns.clone())
        .with(ours.profile())
        .with(baseline.profile())
}
