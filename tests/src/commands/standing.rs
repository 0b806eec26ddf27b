//! `up`, `exec`, `upgrade` and `down`: the one cluster of this checkout that stays between commands.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vramshare_dev::host::build::Build;
use vramshare_dev::host::process::step;
use vramshare_dev::host::{cache, checkout};
use vramshare_dev::local::control_plane::Access;
use vramshare_dev::wait::{PATIENCE, until};
use vramshare_dev::{ClusterSpec, DEFAULT_KUBERNETES, Machine, NodeSpec};

#[derive(clap::Args)]
pub struct Up {
    /// A node and its cards, such as a=Tesla-T4:15360,Tesla-T4:15360; a name alone has no cards
    /// [default: a and b, with two such cards each]
    #[arg(long = "node", value_name = "NAME=MODEL:MIB[/MIG+MIG…][,…]")]
    nodes: Vec<NodeSpec>,
    /// A chart value, as for helm
    #[arg(long = "set", value_name = "KEY=VALUE")]
    values: Vec<String>,
    /// The Kubernetes version, such as 1.29
    #[arg(long, value_name = "VERSION", default_value = DEFAULT_KUBERNETES)]
    kubernetes: String,
    /// Leave the chart out; the nodes still hold its image
    #[arg(long, conflicts_with = "values")]
    no_install: bool,
    /// Build vramshare with optimisations
    #[arg(long)]
    release: bool,
    /// Run this commit's programs and chart in place of the checkout's
    #[arg(long, value_name = "COMMIT")]
    at: Option<String>,
}

#[derive(clap::Args)]
pub struct Upgrade {
    /// Build vramshare with optimisations
    #[arg(long)]
    release: bool,
}

#[derive(clap::Args)]
pub struct Exec {
    /// Run inside this node, with its files and processes
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// How later commands find the cluster.
#[derive(Serialize, Deserialize)]
struct Note {
    access: Access,
    nodes: BTreeMap<String, Machine>,
}

impl Note {
    fn path() -> Result<PathBuf> {
        Ok(checkout::state()?.join("cluster.json"))
    }

    fn require() -> Result<Self> {
        Self::read()?.context("no cluster is up in this checkout; start one with `cargo dev up`")
    }

    /// `None` also for a cluster that has ended without `down`.
    fn read() -> Result<Option<Self>> {
        let note = fs::read(Self::path()?).ok().and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        Ok(note.filter(|note| note.access.control_plane.is_running()))
    }
}

pub async fn up(mut args: Up) -> Result<()> {
    let _lock = cache::lock(Note::path()?.with_extension("lock")).await?;
    ensure!(Note::read()?.is_none(), "this checkout's cluster is up already; run `cargo dev down` first");
    if args.nodes.is_empty() {
        args.nodes = ["a", "b"].map(|name| NodeSpec::new(name).cards(2, "Tesla-T4", 15360)).into();
    }
    let spec = ClusterSpec::new(args.nodes).kubernetes(&args.kubernetes).release(args.release);
    let spec = args.values.into_iter().fold(spec, ClusterSpec::set);
    let spec = args.at.iter().fold(spec, |spec, commit| spec.at(commit));
    let cluster = if args.no_install { spec.without_install() } else { spec }.start().await?;
    let nodes = cluster.nodes().iter().map(|node| (node.spec.name.clone(), node.machine)).collect();
    fs::write(Note::path()?, serde_json::to_vec(&Note { access: cluster.access(), nodes })?)?;
    cluster.detach()?;
    eprintln!(
        "The cluster is up. Try `cargo dev exec -- kubectl get nodes`, and end it with `cargo dev down`."
    );
    Ok(())
}

/// Becomes the program, so that its input, output, signals and exit status are its own.
pub fn exec(args: Exec) -> Result<()> {
    let note = Note::require()?;
    let (program, arguments) = args.command.split_first().context("name a program to run")?;
    let mut command = match args.node {
        None => note.access.command(program),
        Some(name) => {
            let known = || format!("there is no node `{name}`; the nodes are {:?}", note.nodes.keys());
            note.nodes.get(&name).with_context(known)?.command(program)
        }
    };
    Err(command.args(arguments).as_std_mut().exec()).context("cannot start nsenter")
}

pub async fn upgrade(args: Upgrade) -> Result<()> {
    let _lock = cache::lock(Note::path()?.with_extension("lock")).await?;
    let mut note = Note::require()?;
    let to = Build::of(None, args.release, &cache::runtime().await?).await?;
    let nodes: Vec<_> = note.nodes.values().copied().collect();
    step("Applying the CRD and upgrading the chart", note.access.upgrade(&nodes, &to)).await?;
    fs::write(Note::path()?, serde_json::to_vec(&note)?)?;
    for workload in ["deployment/vramshare-webhook", "daemonset/vramshare-agent"] {
        step(format!("Waiting for {workload}"), note.access.wait_for_rollout(workload)).await?;
    }
    eprintln!("The cluster runs this checkout.");
    Ok(())
}

pub async fn down() -> Result<()> {
    let _lock = cache::lock(Note::path()?.with_extension("lock")).await?;
    if let Some(note) = Note::read()? {
        note.access.control_plane.kill();
        until("the cluster to end", PATIENCE, async || {
            ensure!(!note.access.control_plane.is_running(), "some of its processes still run");
            Ok(())
        })
        .await?;
        eprintln!("The cluster is down.");
    } else {
        eprintln!("No cluster is up in this checkout.");
    }
    if Note::path()?.exists() {
        fs::remove_file(Note::path()?)?;
    }
    Ok(())
}
