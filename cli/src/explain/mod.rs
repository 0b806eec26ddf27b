//! `explain`: where a pod would go, or why no node takes it. The answers come from the webhook's own code.

mod controller;
pub mod manifest;
mod render;
#[cfg(test)]
mod tests;
pub mod workload;
pub mod world;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::Pod,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde::Serialize;
use serde_json::{Value, json};
use vramshare_shared::{
    Timestamp,
    cluster::PodFacts,
    explain::{Answer, Question, Verdict, explain_pod},
    request::Gang,
    text::quote,
};

use crate::{
    connection::{self, Cluster, Listed, get, list, parse_name},
    failure,
    objects::{is_finished, node_of},
    output::{self, Page},
    tenant::Webhook,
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
pub enum Target {
    Pod { namespace: Option<String>, name: String },
    Workload { kind: ApiResource, name: String },
}

/// `KIND/NAME` is how kubectl names an object, and `NAMESPACE/NAME` how `status` names a pod.
pub fn parse_target(text: &str) -> Result<Target, String> {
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
    let objects = manifest::read_all(&args.filename)?;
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
    let workload = workload::of(&object, &cluster.namespace)?.context("it has no pod template")?;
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

/// From the cluster's objects, or else from the webhook.
async fn ask(cluster: &Cluster, question: Question) -> Result<Report> {
    match world::read(cluster, PodFacts::of).await {
        Ok((world, note)) => {
            Ok(Report { items: world.answer(question, Timestamp::now()), notes: Vec::from_iter(note) })
        }
        Err(error) if failure::lacks_right(&error) => {
            Ok(Report { items: Webhook::find(cluster).await.explain(&question).await?, notes: Vec::new() })
        }
        Err(error) => Err(error),
    }
}

async fn of_pods(cluster: &Cluster, pods: Vec<Pod>) -> Report {
    // With no answer, a pod's condition still says why it waits.
    let mut report = ask(cluster, Question { pods: pods.clone(), ..Question::default() })
        .await
        .unwrap_or_else(|error| Report {
            items: pods.iter().map(|pod| explain_pod(pod, None, Timestamp::now())).collect(),
            notes: vec![format!("this is only what the pod records: {}", failure::describe(&error))],
        });
    for (answer, pod) in
        report.items.iter_mut().zip(&pods).filter(|(answer, _)| answer.verdict == Verdict::Waits)
    {
        answer.advice.splice(..0, controller::advise(cluster, pod).await.ok().flatten());
    }
    report
}

async fn of_objects(cluster: &Cluster, objects: &[Value]) -> Result<Report> {
    let (question, passed_over) = question(objects, &cluster.namespace)?;
    let mut report = ask(cluster, question).await?;
    report.notes.extend(passed_over);
    Ok(report)
}

/// With a note for each object that is left out, though it seems to make GPU pods.
pub fn question(objects: &[Value], namespace: &str) -> Result<(Question, Vec<String>)> {
    let (mut workloads, mut passed_over) = (Vec::new(), Vec::new());
    for object in objects {
        let found = workload::all_in(object, namespace)?;
        let spec = object["spec"].to_string();
        let is_limit = object["kind"] == "ResourceQuota" || object["kind"] == "LimitRange";
        if found.is_empty() && !is_limit && GPU_WORDS.iter().any(|word| spec.contains(word)) {
            let [kind, name] =
                [&object["kind"], &object["metadata"]["name"]].map(|it| it.as_str().unwrap_or_default());
            passed_over.push(format!("{kind} {name} names a GPU, but has no pod template, so it is left out; explain its pods once they exist"));
        }
        workloads.extend(found);
    }
    for workload in &mut workloads {
        let is_it = |object: &&Value| {
            Gang::of(&workload.pod)
                .is_some_and(|it| object["kind"] == it.kind() && object["metadata"]["name"] == it.name)
        };
        workload.gang = objects.iter().find(is_it).cloned().unwrap_or_default();
    }
    ensure!(!objects.is_empty(), "the input is empty");
    let kinds = objects.iter().filter_map(|object| object["kind"].as_str()).unique().map(quote).collect_vec();
    ensure!(!workloads.is_empty(), "found no Pod and no workload, only {}", some_of(&kinds));
    let claims = objects.iter().filter(|object| object["kind"] == "PersistentVolumeClaim");
    let question = Question {
        pods: Vec::new(),
        workloads,
        namespaces: typed(objects, None)?,
        quotas: typed(objects, Some(namespace))?,
        ranges: typed(objects, Some(namespace))?,
        classes: typed(objects, None)?,
        claims: claims.filter_map(|claim| Some(claim["metadata"]["name"].as_str()?.to_owned())).collect(),
    };
    Ok((question, passed_over))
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

fn render(report: &Report, page: &mut Page) {
    for answer in &report.items {
        page.gap();
        render::answer(answer, page);
    }
    page.notes(&report.notes);
}
