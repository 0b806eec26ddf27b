//! Alibaba's openb lists of nodes and pods.

use std::io::Read;

use anyhow::{Context, Result};
use serde::{Deserialize, de::DeserializeOwned};
use vramshare_shared::{
    Fraction, Mib,
    api::{ModelPattern, Request},
    cluster::Resources,
    synthetic::SyntheticNode,
};

use super::replay::PodRow;

/// The trace gives no sizes. Thousandths of this are whole MiB, so nothing is rounded.
const CARD: Mib = Mib::new(16_000);

#[derive(Deserialize)]
struct Node {
    cpu_milli: u64,
    memory_mib: u64,
    gpu: usize,
    model: String,
}

#[derive(Deserialize)]
struct Pod {
    cpu_milli: u64,
    memory_mib: u64,
    num_gpu: u8,
    gpu_milli: u32,
    gpu_spec: Option<String>,
}

fn rows<T: DeserializeOwned>(file: impl Read) -> Result<Vec<T>> {
    Ok(csv::ReaderBuilder::new().flexible(true).from_reader(file).deserialize().collect::<Result<_, _>>()?)
}

pub fn nodes(file: impl Read) -> Result<Vec<SyntheticNode>> {
    let node = |(at, it): (usize, Node)| SyntheticNode {
        // Ties go by name, and so here by the order of the file.
        name: format!("{at:07}"),
        cpu_milli: it.cpu_milli,
        memory: Mib::new(it.memory_mib),
        max_pods: 110,
        cards: vec![(it.model, CARD); it.gpu],
    };
    Ok(rows(file)?.into_iter().enumerate().map(node).collect())
}

pub fn pods(file: impl Read) -> Result<Vec<PodRow>> {
    let request = |it: &Pod| {
        let part = Fraction::from_millionths(u128::from(it.gpu_milli) * 1000)
            .context("a pod's gpu_milli is wrong")?;
        let mut request = Request { cards: it.num_gpu, ..Request::of(part.into()) };
        request.selector.models =
            it.gpu_spec.iter().flat_map(|it| it.split('|')).filter_map(ModelPattern::words).collect();
        request.selector.models.sort();
        request.selector.models.dedup();
        anyhow::Ok(request)
    };
    let pod = |it: Pod| {
        let resources = Resources {
            cpu_milli: it.cpu_milli,
            memory_bytes: Mib::new(it.memory_mib).bytes(),
            other: Vec::new(),
        };
        Ok(PodRow { resources, request: (it.num_gpu > 0).then(|| request(&it)).transpose()? })
    };
    rows(file)?.into_iter().map(pod).collect()
}
