//! `drain`: cordon one card, evict its pods, and wait until their memory is free.

use std::{collections::HashSet, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    ResourceExt,
    api::{DeleteParams, EvictParams, ListParams, PostParams, Preconditions},
};
use tokio::time::{Instant, sleep};
use vramshare_shared::{
    api::Reservation,
    cluster::{Cluster as Index, PodFacts},
    text::count,
};

use crate::{
    connection::{self, Cluster, list, parse_timeout},
    cordon::{self, Chosen},
    objects::{full_name, is_finished},
    terminal::{say, some_of},
};

const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Disruption budgets are kept. The card stays cordoned until `uncordon`.")]
pub struct Args {
    #[command(flatten)]
    cordon: cordon::Args,
    /// Only say what would be done, and whether the API server would refuse it
    #[arg(long, value_name = "server|client|none", num_args = 0..=1, require_equals = true, hide_possible_values = true,
        default_missing_value = "server", default_value = "none", hide_default_value = true,
        value_parser = ["server", "client", "none"])]
    dry_run: String,
    /// Also evict pods that no controller will create again
    #[arg(long)]
    force: bool,
    /// Leave the pods of DaemonSets running
    #[arg(long)]
    ignore_daemonsets: bool,
    /// Also evict pods with emptyDir volumes, whose data is lost
    #[arg(long)]
    delete_emptydir_data: bool,
    /// Seconds for each pod to stop [default: the pod's own]
    #[arg(long, value_name = "SECONDS")]
    grace_period: Option<u32>,
    /// How long to wait, such as 10m; 0 waits for ever
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout, default_value = "0")]
    timeout: Duration,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect_without_retries().await?;
    if args.dry_run != "none" {
        return preview(&args, &cluster).await;
    }
    say(args.cordon.close(&cluster).await?.1);
    let (began, mut said) = (Instant::now(), HashSet::new());
    loop {
        let card = args.cordon.card().read(&cluster).await?;
        ensure!(
            card.ledger.spec.cordoned.contains(&card.uuid),
            "card {} was uncordoned meanwhile",
            card.name
        );
        let (pods, staying) = args.pods_to_evict(&cluster, &card).await?;
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            let line = match args.evict(&cluster, pod, false).await? {
                None => format!("evicting pod {}", full_name(pod)),
                Some(refusal) => format!("waiting to evict pod {}: {refusal}", full_name(pod)),
            };
            said.insert((pod.uid(), line.clone())).then(|| say(line));
        }
        let left = holders(&card).count() - staying;
        if left == 0 {
            let kept = if staying > 0 {
                format!("; it keeps {} of DaemonSets", count(staying, "pod"))
            } else {
                String::new()
            };
            say(format!("card {} drained{kept}", card.name));
            return Ok(ExitCode::SUCCESS);
        }
        if !args.timeout.is_zero() && began.elapsed() >= args.timeout {
            bail!(
                "card {} still has {}, and stays cordoned; run this again to go on",
                card.name,
                count(left, "pod")
            );
        }
        sleep(POLL).await;
    }
}

async fn preview(args: &Args, cluster: &Cluster) -> Result<ExitCode> {
    let card = args.cordon.card().read(cluster).await?;
    say(format!("card {} cordoned (dry run)", card.name));
    let (mut index, mut evicted) = (Index::default(), Vec::new());
    let (pods, _) = args.pods_to_evict(cluster, &card).await?;
    let is_on_server = args.dry_run == "server";
    // The API server judges each dry run by itself.
    for namespace in pods.iter().filter_map(Pod::namespace).duplicates().filter(|_| is_on_server) {
        let listed =
            list(&cluster.within::<PodDisruptionBudget>(&namespace), ListParams::default(), |_| true).await;
        listed.context("cannot list the disruption budgets")?.iter().for_each(|budget| index.apply(budget));
    }
    for pod in &pods {
        let (facts, refusal) =
            (PodFacts::of(pod), if is_on_server { args.evict(cluster, pod, true).await? } else { None });
        let protection =
            || index.budgets().protection([&facts].into_iter(), evicted.iter()).map(|it| it.to_string());
        match refusal.or_else(protection) {
            Some(refusal) => say(format!("would wait to evict pod {}: {refusal}", full_name(pod))),
            None => {
                say(format!("evicting pod {} (dry run)", full_name(pod)));
                evicted.push(facts);
            }
        }
    }
    (evicted.len() == pods.len()).then(|| say(format!("card {} drained (dry run)", card.name)));
    Ok(ExitCode::SUCCESS)
}

fn holders(card: &Chosen) -> impl Iterator<Item = &Reservation> {
    card.ledger.spec.reservations.iter().filter(|held| held.cards.contains_key(&card.uuid))
}

impl Args {
    /// With the number of pods that are to stay. A pod that is not bound yet is moved by the webhook.
    async fn pods_to_evict(&self, cluster: &Cluster, card: &Chosen) -> Result<(Vec<Pod>, usize)> {
        let is_on_card = |pod: &Pod| {
            let facts = PodFacts::of(pod);
            let is_its =
                |held: &Reservation| held.uid().map_or(facts.id() == Some(&held.id), |uid| uid == facts.uid);
            !is_finished(pod) && holders(card).any(is_its)
        };
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", card.ledger.name_any()));
        let mut pods =
            list(&cluster.all(), on_node, is_on_card).await.context("cannot list the node's pods")?;
        let staying =
            pods.extract_if(.., |pod| self.ignore_daemonsets && PodFacts::of(pod).is_daemon).count();
        let present = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let objections =
            present.flat_map(|pod| self.objections(pod).map(|why| (why, full_name(pod)))).into_group_map();
        let objections =
            objections.iter().sorted().map(|(why, pods)| format!("{}: {why}", some_of(pods))).join("; ");
        ensure!(objections.is_empty(), "cannot drain card {}: {objections}", card.name);
        Ok((pods, staying))
    }

    fn objections(&self, pod: &Pod) -> impl Iterator<Item = &'static str> + use<> {
        let (facts, mut volumes) =
            (PodFacts::of(pod), pod.spec.iter().flat_map(|spec| &spec.volumes).flatten());
        let has_data = !facts.is_daemon && volumes.any(|volume| volume.empty_dir.is_some());
        let rules = [
            (facts.is_daemon, "managed by a DaemonSet (pass --ignore-daemonsets)"),
            (!facts.has_controller && !self.force, "no controller would replace it (pass --force)"),
            (
                has_data && !self.delete_emptydir_data,
                "its emptyDir data would be lost (pass --delete-emptydir-data)",
            ),
        ];
        rules.into_iter().filter_map(|(applies, why)| applies.then_some(why))
    }

    /// Returns the API server's reason, if it refuses for now.
    async fn evict(&self, cluster: &Cluster, pod: &Pod, dry_run: bool) -> Result<Option<String>> {
        let only_this_pod = Preconditions { uid: pod.uid(), resource_version: None };
        let delete = DeleteParams { grace_period_seconds: self.grace_period, ..Default::default() };
        let params = EvictParams {
            delete_options: Some(delete.preconditions(only_this_pod)),
            post_options: PostParams { dry_run, ..Default::default() },
        };
        match cluster
            .within::<Pod>(&pod.namespace().unwrap_or_default())
            .evict(&pod.name_any(), &params)
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 429 => Ok(Some(status.message)),
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(None),
            evicted => evicted.map(|_| None).with_context(|| format!("cannot evict pod {}", full_name(pod))),
        }
    }
}
