//! `resize`: change a running pod's share, and wait until the change is in force.

use std::{pin::pin, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use vramshare_shared::{
    Mib,
    api::{Resize, ResizeReason},
    cluster::PodFacts,
    names::annotation,
};

use crate::{
    connection::{self, parse_name, parse_timeout},
    terminal::say,
};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    /// The pod, as NAME or pod/NAME
    #[arg(value_parser = parse_pod)]
    pod: String,
    /// What it is to have of each of its cards, such as 6Gi
    size: Mib,
    /// How far it may borrow; the same as SIZE ends its borrowing [default: unchanged]
    #[arg(long, value_name = "SIZE")]
    limit: Option<Mib>,
    /// How long to wait for the change; 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_pod(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        None => parse_name(text),
        Some(("pod" | "pods" | "po", name)) => parse_name(name),
        Some(_) => Err("name a pod; to resize a workload, use `kubectl set resources`".into()),
    }
}

pub async fn run(
    Args { pod: name, size, limit, timeout }: Args,
    options: &connection::Options,
) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let pods = cluster.within::<Pod>(&cluster.namespace);
    let before = PodFacts::of(&pods.get(&name).await.context("cannot read the pod")?);
    let sharing = before.sharing.as_ref().with_context(|| format!("pod {name} has no share of a card"))?;
    ensure!(
        before.node.is_some() && before.end.is_none() && !before.terminating,
        "pod {name} is not running, so it cannot be resized; create it again with the new size"
    );

    let mut annotations = json!({annotation::REQUEST: size.quantity()});
    limit.inspect(|limit| annotations[annotation::LIMIT] = limit.quantity().into());
    let patch = Patch::Merge(json!({"metadata": {"uid": before.uid, "annotations": annotations}}));
    let wish = PodFacts::of(
        &pods.patch(&name, &PatchParams::default(), &patch).await.context("cannot resize the pod")?,
    )
    .wish();

    let only_it = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let (mut updates, deadline) = (
        pin!(watcher(pods, only_it).touched_objects()),
        Instant::now() + if timeout.is_zero() { YEAR } else { timeout.min(YEAR) },
    );
    let (mut answer, mut has_evicted) = (None, false);
    while let Ok(Some(pod)) = timeout_at(deadline, updates.next()).await {
        let pod = PodFacts::of(&pod.context("cannot watch the pod")?);
        ensure!(!pod.terminating && pod.end.is_none() && pod.uid == before.uid, "pod {name} has ended");
        answer = pod
            .stretching()
            .and_then(|it| it.condition.clone())
            .filter(|it| it.message.starts_with(&format!("{wish}: ")));
        has_evicted |= answer.as_ref().is_some_and(|it| it.message.ends_with(Resize::EVICTING));
        if answer
            .as_ref()
            .is_some_and(|it| matches!(it.reason, ResizeReason::Resized | ResizeReason::Infeasible))
        {
            break;
        }
    }
    if has_evicted {
        say("Pods that have borrowed this memory are evicted for it.");
    }
    match answer {
        Some(Resize { message, .. }) if message.ends_with(Resize::IN_FORCE) => {
            say(format!("pod/{name} has {wish}"))
        }
        Some(Resize { reason: ResizeReason::Resized, message }) => {
            ensure!(limit.is_none(), "pod {name} asks for {message}");
            say(format!("pod/{name} asks for {message}"));
        }
        Some(Resize { reason: ResizeReason::Infeasible, message }) => {
            bail!("pod {name} cannot have {message}")
        }
        Some(Resize { message, .. }) => {
            bail!(
                "pod {name} does not yet have {message}; it is resized as soon as it can be, unless you ask for another size"
            )
        }
        None => bail!(
            "vramshare has not answered yet; the pod's condition vramshare.io/Resized will say what happens"
        ),
    }
    if size * sharing.request.cards.into() < sharing.charged {
        let why = if sharing.request.compute.guarantee.is_some() {
            "its first size or its guarantee"
        } else {
            "its first size"
        };
        say(format!("A quota still counts {} for it, which is {why}.", sharing.charged));
    }
    if before.has_controller {
        say("A pod that replaces it will have the size in its template.");
    }
    Ok(ExitCode::SUCCESS)
}
