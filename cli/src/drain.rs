//! `drain`: cordon one card, evict its pods, and wait until their memory is free.

use std::{collections::HashSet, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::{
    api::{core::v1::Pod, events::v1::Event, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, EvictParams, ListParams, ObjectMeta, PostParams, Preconditions},
};
use tokio::time::{Instant, sleep};
use vramshare_shared::{
    cluster::{Cluster as Index, PodFacts},
    names::label,
    queue::group_of,
    text::{count, shorten},
};

use crate::{
    connection::{self, Cluster, list, parse_timeout},
    cordon::{self, Chosen},
    failure::describe_kube,
    objects::{full_name, is_finished, node_of},
    terminal::{say, some_of},
};

const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Disruption budgets are kept, and a group goes whole or not at all. The card stays cordoned until `uncordon`."
)]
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
        let (units, staying) = args.pods_to_evict(&cluster, &card).await?;
        for pods in &units {
            // A group goes whole or not at all.
            let mut refusal = None;
            if pods.len() > 1 {
                refusal = args.foresee(&cluster, pods, &[]).await?;
            }
            for pod in pods {
                if refusal.is_none() {
                    refusal = args.evict(&cluster, pod, false).await?;
                }
                let line = match &refusal {
                    None => {
                        tell_owner(&cluster, pod, &card).await;
                        format!("evicting pod {}", full_name(pod))
                    }
                    Some(refusal) => format!("waiting to evict pod {}: {refusal}", full_name(pod)),
                };
                said.insert((pod.uid(), line.clone())).then(|| say(line));
            }
        }
        let left = card.holders().count() - staying;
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
    let (mut evicted, mut is_drained) = (Vec::new(), true);
    for pods in args.pods_to_evict(cluster, &card).await?.0 {
        let refusal =
            if args.dry_run == "server" { args.foresee(cluster, &pods, &evicted).await? } else { None };
        for pod in &pods {
            match &refusal {
                Some(refusal) => say(format!("would wait to evict pod {}: {refusal}", full_name(pod))),
                None => say(format!("evicting pod {} (dry run)", full_name(pod))),
            }
        }
        is_drained &= refusal.is_none();
        evicted.extend(pods.iter().filter(|_| refusal.is_none()).map(PodFacts::of));
    }
    is_drained.then(|| say(format!("card {} drained (dry run)", card.name)));
    Ok(ExitCode::SUCCESS)
}

/// The pod's owner cannot read the ledger, which has the reason.
async fn tell_owner(cluster: &Cluster, pod: &Pod, card: &Chosen) {
    let whose = if is_on(card, pod) { "its" } else { "its group's" };
    let reason = card.ledger.spec.cordon_reasons.get(&card.uuid).map(|reason| format!(": {reason}"));
    let event = Event {
        metadata: ObjectMeta { generate_name: Some("drain-".into()), ..Default::default() },
        regarding: Some(pod.object_ref(&())),
        type_: Some("Warning".into()),
        reason: Some("Drained".into()),
        action: Some("Evict".into()),
        note: Some(shorten(
            &format!(
                "evicted because {whose} card {} is being drained{}",
                card.name,
                reason.unwrap_or_default()
            ),
            1024,
        )),
        event_time: Some(MicroTime(jiff::Timestamp::now())),
        reporting_controller: Some("vramshare.io/drain".into()),
        reporting_instance: Some("kubectl-vramshare".into()),
        ..Default::default()
    };
    let events = cluster.within::<Event>(&pod.namespace().unwrap_or_default());
    if let Err(error) = events.create(&PostParams::default(), &event).await {
        say(format!(
            "warning: the owner of pod {} is not told why: {}",
            full_name(pod),
            describe_kube(&error)
        ));
    }
}

fn is_on(card: &Chosen, pod: &Pod) -> bool {
    let facts = PodFacts::of(pod);
    card.holders().any(|held| held.uid().map_or(facts.id() == Some(&held.id), |uid| uid == facts.uid))
}

/// Each pod by itself, or with the other running members of its group, which come first. So for as long as any member is
/// left, so is one on the card.
async fn with_their_groups(cluster: &Cluster, pods: Vec<Pod>) -> Result<Vec<Vec<Pod>>> {
    let group = |pod: &Pod| Some((pod.namespace()?, group_of(&PodFacts::of(pod))?.name.clone()));
    let (grouped, single): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| group(pod).is_some());
    let mut units = single.into_iter().map(|pod| vec![pod]).collect_vec();
    for (key, on_card) in
        grouped.into_iter().into_group_map_by(group).into_iter().sorted_by_key(|(key, _)| key.clone())
    {
        let is_other = |pod: &Pod| {
            group(pod) == key
                && node_of(pod).is_some()
                && is_staying(pod)
                && on_card.iter().all(|it| it.uid() != pod.uid())
        };
        let (api, sharing) = (
            cluster.within(&on_card[0].namespace().unwrap_or_default()),
            ListParams::default().labels(label::RESERVATION),
        );
        let others = list(&api, sharing, is_other).await.context("cannot list a group's pods")?;
        units.push([others, on_card].concat());
    }
    Ok(units)
}

fn is_staying(pod: &Pod) -> bool {
    !is_finished(pod) && pod.metadata.deletion_timestamp.is_none()
}

impl Args {
    /// Those that go together, with the number of pods that are to stay. A pod that is not bound yet is moved by the webhook.
    async fn pods_to_evict(&self, cluster: &Cluster, card: &Chosen) -> Result<(Vec<Vec<Pod>>, usize)> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", card.ledger.name_any()));
        let pods = list(&cluster.all(), on_node, |pod| is_staying(pod) && is_on(card, pod)).await;
        let mut pods = pods.context("cannot list the node's pods")?;
        let staying =
            pods.extract_if(.., |pod| self.ignore_daemonsets && PodFacts::of(pod).is_daemon).count();
        let units = with_their_groups(cluster, pods).await?;
        let objections = units
            .iter()
            .flatten()
            .flat_map(|pod| self.objections(pod).map(|why| (why, full_name(pod))))
            .into_group_map();
        let objections =
            objections.iter().sorted().map(|(why, pods)| format!("{}: {why}", some_of(pods))).join("; ");
        ensure!(objections.is_empty(), "cannot drain card {}: {objections}", card.name);
        Ok((units, staying))
    }

    /// Why these pods could not all be evicted after the `earlier` ones. The API server judges each dry run by itself.
    async fn foresee(&self, cluster: &Cluster, pods: &[Pod], earlier: &[PodFacts]) -> Result<Option<String>> {
        for pod in pods {
            if let Some(refusal) = self.evict(cluster, pod, true).await? {
                return Ok(Some(refusal));
            }
        }
        let (facts, mut index) = (pods.iter().map(PodFacts::of).collect_vec(), Index::default());
        let namespace = &facts[0].namespace;
        if facts.len() > 1 || earlier.iter().any(|pod| pod.namespace == *namespace) {
            let budgets =
                list(&cluster.within::<PodDisruptionBudget>(namespace), ListParams::default(), |_| true)
                    .await;
            budgets
                .context("cannot list the disruption budgets")?
                .iter()
                .for_each(|budget| index.apply(budget));
        }
        Ok(index.budgets().protection(facts.iter(), earlier.iter()).map(|it| it.to_string()))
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
