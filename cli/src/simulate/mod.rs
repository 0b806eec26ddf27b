//! `simulate`: which pods would wait after a change to the cluster, and what would serve them.

mod files;
mod report;
mod scene;
mod sheet;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use vramshare_shared::api::Policy;

use self::{
    report::Report,
    scene::{Removal, Scene},
};
use crate::{
    connection,
    explain::{self, manifest},
    output,
};

#[derive(clap::Args)]
#[command(after_help = "Changes nothing. Nobody is evicted in a simulation, whatever the priorities.")]
pub struct Args {
    /// Apply these manifests first
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Add nodes, as in pool/t4=2, or in node/gpu-1=2 for two more like that one
    #[arg(long, value_name = "KIND/NAME=COUNT", value_parser = parse_addition)]
    add: Vec<(String, usize)>,
    /// Take away a node, a namespace, a workload or a pod, as in node/gpu-1 or deploy/web
    #[arg(long, value_name = "KIND/NAME", value_parser = Removal::parse)]
    remove: Vec<Removal>,
    /// Start from these nodes, with no cluster: CSV with the columns name, cpu_milli, memory_mib, gpu, model and gpu_memory_mib
    #[arg(long, value_name = "FILE", conflicts_with = "remove")]
    nodes: Option<PathBuf>,
    /// Add these pods: CSV with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli or gpu_memory_mib, and gpu_spec
    #[arg(long, value_name = "FILE")]
    pods: Option<PathBuf>,
    /// fragmentation, pack or spread [default: the cluster's]
    #[arg(long)]
    policy: Option<Policy>,
    /// Each pod is always placed once.
    #[arg(long, hide = true)]
    as_listed: bool,
    #[command(flatten)]
    display: output::Options,
}

fn parse_addition(text: &str) -> Result<(String, usize), String> {
    let read = text.rsplit_once('=').and_then(|(kind, nodes)| Some((kind.to_owned(), nodes.parse().ok()?)));
    read.filter(|(_, nodes)| *nodes <= files::MAX_NODES)
        .ok_or(format!("write a kind of node and a count of at most {}, as in pool/t4=2", files::MAX_NODES))
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let objects = manifest::read_all(&args.filename)?;
    let fetch = async || {
        let mut scene = match &args.nodes {
            Some(nodes) => Scene::of_file(nodes, options.namespace.as_deref().unwrap_or("default"))?,
            None => Scene::of_cluster(&options.connect().await?, &args.remove).await?,
        };
        scene.world.settings.policy = args.policy.unwrap_or(scene.world.settings.policy);
        if !args.filename.is_empty() {
            let (question, passed_over) = explain::question(&objects, &scene.namespace)?;
            scene.notes.extend(passed_over);
            scene.apply(question)?;
        }
        args.pods.iter().try_for_each(|pods| scene.add_pods(pods))?;
        args.add.iter().try_for_each(|(kind, nodes)| scene.add_nodes(kind, *nodes))?;
        Ok(Report::of(scene))
    };
    args.display.show(fetch, Report::render).await?;
    Ok(ExitCode::SUCCESS)
}
