//! `explain`: where a pod would go, or why no node takes it. The answers come from the webhook's own code.

mod advice;
mod answer;
mod controller;
mod existing;
mod manifest;
mod proposed;
#[cfg(test)]
mod tests;
mod turn;
mod workload;
pub mod world;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{LimitRange, Namespace, Pod, ResourceQuota},
    scheduling::v1::PriorityClass,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde::Serialize;
use serde_json::{Value, json};
use vramshare_shared::{Timestamp, cluster::PodFacts, text::quote};

use self::{
    answer::{Answer, Verdict},
    workload::Workload,
    world::World,
};
use crate::{
    connection::{self, Cluster, Listed, get, list, parse_name},
    failure, input,
    objects::{is_finished, node_of},
    output::{self, Page},
    terminal::{self, some_of},
};

/// How many of a workload's pods are explained while none waits.
const FEW_PODS: usize = 3;
const GPU_WORDS: [&str; 5] =
    ["vramshare.io/", "aliyun.com/gpu", "nvidia.com/gpu", "sharedgpu/", "gpu-fraction"];

#[derive(clap::Args)]
#[command(override_usage = "kubectl vramshare explain [OPTIONS] <POD | KIND/NAME | -f FILE>")]
#[command(
    after_help = "Changes nothing. With -f, exits with 1 if a pod would wait or be denied, and with 2 if it cannot tell."
)]
pub struct Args {
    /// A pod that exists, as NAME or NAMESPACE/NAME, or a workload, as in deploy/web
    #[arg(value_parser = parse_target, required_unless_present = "filename", conflicts_with = "filename")]
    target: Option<Target>,
    /// A manifest that is not applied yet, a folder of them, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    #[command(flatten)]
    display: output::Options,
}

#[derive(Serialize)]
struct Report {
    items: Vec<Answer>,
    notes: Vec<String>,
}

#[derive(Clone)]
enum Target {
    Pod { namespace: Option<String>, name: String },
    Workload { kind: ApiResource, name: String },
}

/// `KIND/NAME` is how kubectl names an object, and `NAMESPACE/NAME` how `status` names a pod.
fn parse_target(text: &str) -> Result<Target, String> {
    let (first, name) = text.split_once('/').unwrap_or(("pod", text));
    let (name, lower) = (parse_name(name)?, first.to_lowercase());
    let word = lower.trim_end_matches(".apps").trim_end_matches(".batch");
    let kinds = [
        ("deploy", ApiResource::erase::<Deployment>(&())),
        ("sts", ApiResource::erase::<StatefulSet>(&())),
        ("ds", ApiResource::erase::<DaemonSet>(&())),
        ("rs", ApiResource::erase::<ReplicaSet>(&())),
        ("job", ApiResource::erase::<Job>(&())),
        ("cj", ApiResource::erase::<CronJob>(&())),
    ];
    let kind = kinds
        .into_iter()
        .find(|(short, kind)| [short, &*kind.plural, &kind.kind.to_lowercase()].contains(&word));
    Ok(match (word, kind) {
        ("pod" | "pods" | "po", _) => Target::Pod { namespace: None, name },
        (_, Some((_, kind))) => Target::Workload { kind, name },
        _ => Target::Pod { namespace: Some(parse_name(first)?), name },
    })
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let fails = |answer: &Answer| matches!(answer.verdict, Verdict::Waits | Verdict::Denied);
    match show(&args, options).await {
        Ok(report) if args.target.is_none() && report.items.iter().any(fails) => Ok(ExitCode::FAILURE),
        Err(error) if args.target.is_none() => {
            terminal::complain(&failure::describe(&error));
            Ok(ExitCode::from(2))
        }
        shown => shown.map(|_| ExitCode::SUCCESS),
    }
}

async fn show(args: &Args, options: &connection::Options) -> Result<Report> {
    let mut budget = input::MAX_BYTES;
    let objects: Vec<Value> =
        args.filename.iter().map(|path| manifest::read(path, &mut budget)).flatten_ok().try_collect()?;
    let cluster = options.connect().await?;
    let fetch = async || match &args.target {
        Some(Target::Pod { namespace, name }) => {
            of_pod(&cluster, namespace.as_ref().unwrap_or(&cluster.namespace), name).await
        }
        Some(Target::Workload { kind, name }) => of_workload(&cluster, kind, name).await,
        None => of_objects(&cluster, &objects).await,
    };
    args.display.show(fetch, render).await
}

async fn of_pod(cluster: &Cluster, namespace: &str, name: &str) -> Result<Report> {
    let Some(pod) = get::<Pod>(&cluster.within(namespace), name).await.context("cannot read the pod")? else {
        bail!(
            "there is no pod {name} in namespace {namespace}; for a workload, name its kind too, as in deploy/{name}"
        );
    };
    Ok(of_pods(cluster, vec![pod]).await)
}

/// Its pods, the waiting ones first, and why it lacks any.
async fn of_workload(cluster: &Cluster, kind: &ApiResource, name: &str) -> Result<Report> {
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &cluster.namespace, kind);
    let object = api.get_opt(name).await.with_context(|| format!("cannot read the {}", kind.kind))?;
    let object =
        json!(object.with_context(|| format!(
            "there is no {} {name} in namespace {}",
            kind.kind, cluster.namespace
        ))?);
    let workload = Workload::of(&object, &cluster.namespace)?.context("it has no pod template")?;
    let is_own = |pod: &Pod| {
        !is_finished(pod) && pod.metadata.deletion_timestamp.is_none() && workload.owns(&PodFacts::of(pod))
    };
    let mut pods = list(&cluster.within(&cluster.namespace), ListParams::default(), is_own)
        .await
        .context("cannot list its pods")?;
    let (all, lacks_pods) = (pods.len(), (pods.len() as u64) < workload.replicas.unwrap_or(1));
    pods.sort_by_key(|pod| node_of(pod).is_some());
    pods.truncate(if pods.first().is_some_and(|pod| node_of(pod).is_none()) { 1 } else { FEW_PODS });

    let mut report = of_pods(cluster, pods).await;
    report.notes.extend((all > report.items.len()).then(|| format!("it has {all} pods")));
    let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let failures =
        conditions.filter(|it| it["type"] == "ReplicaFailure").filter_map(|it| it["message"].as_str());
    report.notes.extend(failures.map(|message| format!("its controller cannot create a pod: {message}")));
    match lacks_pods.then_some([object.clone()]) {
        Some(objects) => match of_objects(cluster, &objects).await {
            Ok(proposed) => report.items.extend(proposed.items),
            Err(_) => report
                .notes
                .push(format!("it lacks pods; `kubectl describe {} {name}` has its events", kind.plural)),
        },
        None if report.items.is_empty() => report.notes.push("it is scaled to 0".into()),
        None => {}
    }
    Ok(report)
}

async fn of_pods(cluster: &Cluster, pods: Vec<Pod>) -> Report {
    // A tenant may be allowed to read nothing but the pod, whose condition still says why it waits.
    let (world, notes) = match World::read(cluster, pods.iter().any(has_claims)).await {
        Ok(mut world) => {
            let notes = std::mem::take(&mut world.notes);
            (Some(world), notes)
        }
        Err(error) => {
            (None, vec![format!("this is only what the pod records: {}", failure::describe(&error))])
        }
    };
    let mut items = Vec::new();
    for mut pod in pods {
        drop_claims(&mut pod, |_| world.as_ref().is_some_and(|world| !world.knows_volumes));
        let mut answer = existing::explain(&pod, world.as_ref(), Timestamp::now());
        if answer.verdict == Verdict::Waits {
            answer.advice.splice(..0, controller::advise(cluster, &pod).await.ok().flatten());
        }
        items.push(answer);
    }
    Report { items, notes }
}

async fn of_objects(cluster: &Cluster, objects: &[Value]) -> Result<Report> {
    let (mut workloads, mut passed_over) = (Vec::new(), Vec::new());
    for object in objects {
        let found = Workload::all_in(object, &cluster.namespace)?;
        let spec = object["spec"].to_string();
        let is_limit = object["kind"] == "ResourceQuota" || object["kind"] == "LimitRange";
        if found.is_empty() && !is_limit && GPU_WORDS.iter().any(|word| spec.contains(word)) {
            let [kind, name] =
                [&object["kind"], &object["metadata"]["name"]].map(|it| it.as_str().unwrap_or_default());
            passed_over.push(format!("{kind} {name} names a GPU, but has no pod template, so it is left out; explain its pods once they exist"));
        }
        workloads.extend(found);
    }
    ensure!(!objects.is_empty(), "the input is empty");
    let kinds = objects.iter().filter_map(|object| object["kind"].as_str()).unique().map(quote).collect_vec();
    ensure!(!workloads.is_empty(), "found no Pod and no workload, only {}", some_of(&kinds));
    let mut world = World::read(cluster, workloads.iter().any(|workload| has_claims(&workload.pod))).await?;
    world.notes.append(&mut passed_over);

    // The namespaces, quotas, classes and claims that come in the same files will exist when the pods do.
    let named = |kind: &'static str| {
        let metas =
            objects.iter().filter(move |object| object["kind"] == kind).map(|object| &object["metadata"]);
        metas.filter_map(|meta| Some((meta["name"].as_str()?, meta)))
    };
    if world.index.namespaces().next().is_some() {
        for mut namespace in typed::<Namespace>(objects, None)? {
            let mut labels = world.index.namespace(&namespace.name_any()).cloned().unwrap_or_default();
            labels.append(namespace.labels_mut());
            namespace.metadata.labels = Some(labels);
            world.index.apply(&namespace);
        }
    }
    let here = Some(cluster.namespace.as_str());
    typed::<ResourceQuota>(objects, here)?.iter().for_each(|quota| world.index.assume_quota(quota));
    typed::<LimitRange>(objects, here)?.iter().for_each(|range| world.index.apply(range));
    if let Err(error) = world::read_into::<PriorityClass>(cluster, &mut world.index).await {
        world.notes.push(format!("priority classes are not considered: {}", failure::describe(&error)));
    }
    typed::<PriorityClass>(objects, None)?.iter().for_each(|class| world.index.apply(class));
    for Workload { pod, .. } in &mut workloads {
        let namespace = pod.namespace().unwrap_or_default();
        let is_new = |claim: &str| {
            named("PersistentVolumeClaim").any(|(name, _)| name == claim)
                && !world.index.volumes().has_claim(&namespace, claim)
        };
        drop_claims(pod, |claim| !world.knows_volumes || is_new(claim));
    }
    Ok(Report { items: proposed::explain(&workloads, &world, Timestamp::now()), notes: world.notes })
}

/// The objects of one kind. Those that name no namespace get this one, which is `None` for a kind that has none.
fn typed<K: Listed>(objects: &[Value], namespace: Option<&str>) -> Result<Vec<K>> {
    let read = |object: &Value| {
        let mut object: K = serde_json::from_value(object.clone())
            .with_context(|| format!("cannot read a {}", K::kind(&())))?;
        let own = &mut object.meta_mut().namespace;
        *own = namespace.map(|namespace| own.take().unwrap_or(namespace.to_owned()));
        Ok(object)
    };
    objects.iter().filter(|object| object["kind"] == *K::kind(&())).map(read).collect()
}

fn has_claims(pod: &Pod) -> bool {
    let mut volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    volumes.any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some())
}

/// Leaves out claims of which nothing is known, as the picker would take them to be missing.
fn drop_claims(pod: &mut Pod, is_unknown: impl Fn(&str) -> bool) {
    for volumes in pod.spec.iter_mut().flat_map(|spec| &mut spec.volumes) {
        volumes.retain(|volume| {
            volume.persistent_volume_claim.as_ref().is_none_or(|it| !is_unknown(&it.claim_name))
        });
    }
}

fn render(report: &Report, page: &mut Page) {
    for answer in &report.items {
        page.gap();
        answer.render(page);
    }
    page.notes(&report.notes);
}
