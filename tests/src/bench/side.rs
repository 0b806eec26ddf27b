//! One side of a comparison. The two take turns, so that a change in the machine's speed touches both alike.

use std::time::Duration;

use anyhow::Result;

use super::load::{self, Arrivals, BOUND, Kind};
use super::process::Profile;
use super::report::percentile;
use super::{Figure, Row};
use crate::{Cluster, Namespace, TestPod};

pub struct Side {
    pub cluster: Cluster,
    pub kind: Kind,
    times: Vec<Duration>,
    cpu: Profile,
}

impl Side {
    pub fn new(cluster: Cluster, kind: Kind) -> Self {
        Self { cluster, kind, times: Vec::new(), cpu: Profile::default() }
    }

    pub fn name(&self) -> &'static str {
        if self.kind == Kind::Plain { "baseline" } else { "vramshare" }
    }

    /// Times each create, and returns once the pods are bound.
    pub async fn one_at_a_time(&mut self, count: usize) -> Result<()> {
        let namespace = self.cluster.namespace().await?;
        // The first create in a namespace pays for the API server's look-ups of it.
        load::create(&self.cluster, &namespace, &load::nth_pod(self.kind, count)).await?;
        let work = async {
            for number in 0..count {
                let pod = load::nth_pod(self.kind, number);
                self.times.push(load::create(&self.cluster, &namespace, &pod).await?);
            }
            Arrivals::watch(&namespace, BOUND).await?.reach(count + 1).await
        };
        self.cpu.add(&self.cluster, count, work).await
    }

    /// Times the whole of a [`load::burst`].
    pub async fn burst(&mut self, pods: &[TestPod], fields: &str) -> Result<Namespace> {
        let namespace = self.cluster.namespace().await?;
        let burst = load::burst(&self.cluster, &namespace, pods, fields);
        self.times.push(self.cpu.add(&self.cluster, pods.len(), burst).await?);
        Ok(namespace)
    }

    /// In milliseconds.
    pub fn percentile(&self, percent: usize) -> f64 {
        percentile(&self.times, percent)
    }

    pub fn mean_seconds(&self) -> f64 {
        self.times.iter().sum::<Duration>().as_secs_f64() / self.times.len() as f64
    }

    pub fn forget(&mut self) {
        (self.times, self.cpu) = Default::default();
    }
}

/// vramshare's `figure` over the baseline's, with their profiles.
pub fn compare(
    row: Row,
    what: String,
    [baseline, ours]: [&Side; 2],
    unit: &str,
    figure: impl Fn(&Side) -> f64,
) -> Figure {
    let names = [ours, baseline].map(|side| format!("{}_{unit}", side.name()));
    let ratio = Figure::ratio(row, what, [(&names[0], figure(ours)), (&names[1], figure(baseline))]);
    ratio.with(ours.cpu.named(ours.name())).with(baseline.cpu.named(baseline.name()))
}
