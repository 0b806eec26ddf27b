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
        let work = async {
            for number in 0..count {
                let pod = load::nth_pod(self.kind, number);
                self.times.push(load::create(&self.cluster, &namespace, &pod).await?);
            }
            Arrivals::watch(&namespace, BOUND).await?.reach(count).await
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

    pub fn forget(&mut self) {
        (self.times, self.cpu) = Default::default();
    }
}

/// The ratio of vramshare's median to the baseline's, with their extremes and profiles. `convert` takes milliseconds.
pub fn compare(
    row: Row,
    what: String,
    [baseline, ours]: [&Side; 2],
    unit: &str,
    convert: impl Fn(f64) -> f64,
) -> Figure {
    let number = |side: &Side, name, percent| {
        (format!("{}{name}_{unit}", side.name()), convert(side.percentile(percent)))
    };
    let medians = [ours, baseline].map(|side| number(side, "", 50));
    let figure = Figure::ratio(row, what, medians.each_ref().map(|(name, value)| (name.as_str(), *value)));
    [ours, baseline].into_iter().fold(figure, |figure, side| {
        figure
            .with([number(side, "_fastest", 0), number(side, "_slowest", 100)])
            .with(side.cpu.named(side.name()))
    })
}
