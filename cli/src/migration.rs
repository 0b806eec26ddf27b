//! `migration`: previews the move from Aliyun gpushare. It only reads, and works before vramshare is installed.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Namespace, Node, Pod},
};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    Unit,
    api::{AgentState, GpuNode, Reservation},
    names::{aliyun, label, resource},
    text::count,
};

use crate::{
    connection::{self, list, list_named, parse_name},
    install,
    objects::{
        asks_for, capacity, containers, full_name, is_aliyun_extender, is_aliyun_plugin, is_finished, limit,
        node_of, phase,
    },
    terminal::{say, some_of},
};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if something should be settled before a node is moved.")]
pub struct Args {
    /// The nodes to look at [default: all that have aliyun.com/gpu-mem]
    #[arg(value_name = "NODE", value_parser = parse_name)]
    nodes: Vec<String>,
}

/// Lines to print, and how many of them stand in the way.
#[derive(Default)]
struct Preview {
    lines: Vec<String>,
    obstacles: usize,
}

impl Preview {
    fn line(&mut self, text: impl Into<String>) {
        self.lines.push(text.into());
    }

    fn obstacle(&mut self, text: impl AsRef<str>) {
        self.obstacles += 1;
        self.line(format!("  first: {}", text.as_ref()));
    }
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let chosen = |node: &Node| match args.nodes.as_slice() {
        [] => capacity(node, resource::ALIYUN_MEM) > Some(0),
        names => names.contains(&node.name_any()),
    };
    let nodes = list(&cluster.all(), ListParams::default(), chosen).await.context("cannot list nodes")?;
    if let Some(name) = args.nodes.iter().find(|name| !nodes.iter().any(|node| node.name_any() == **name)) {
        bail!("there is no node {name}");
    }
    if nodes.is_empty() {
        say(format!("No node has {}, so there is nothing to move.", resource::ALIYUN_MEM));
        return Ok(ExitCode::SUCCESS);
    }
    let matters = |pod: &Pod| {
        !is_finished(pod)
            && (asks_for(pod, resource::ALIYUN_MEM) || is_aliyun_plugin(pod) || is_aliyun_extender(pod))
    };
    let pods = list(&cluster.all(), ListParams::default(), matters).await.context("cannot list pods")?;
    // Our own agents show Aliyun's resource too.
    let is_aliyuns = |pod: &Pod| !asks_for(pod, resource::SHARE);
    if !pods.iter().any(is_aliyuns)
        && nodes
            .iter()
            .all(|node| !node.labels().contains_key("gpushare") && node.labels().contains_key(label::NODE))
        && args.nodes.is_empty()
    {
        say("Nothing of Aliyun gpushare runs in this cluster, so there is nothing to move.");
        return Ok(ExitCode::SUCCESS);
    }
    let agents =
        list_named::<DaemonSet>(&cluster, install::AGENT).await.context("cannot look for the agents")?;
    let labelled = ListParams::default().labels(&format!("{}=true", label::ENABLED));
    let opted_in = list(&cluster.all::<Namespace>(), labelled, |_| true).await;
    let opted_in: Vec<_> =
        opted_in.context("cannot list namespaces")?.iter().map(ResourceExt::name_any).collect();
    let ledgers = match list(&cluster.all::<GpuNode>(), ListParams::default(), |_| true).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        other => other.context("cannot list the ledgers")?,
    };

    let mut preview = Preview::default();
    let unit = preview_cluster(&mut preview, agents.first(), &pods, &opted_in);
    let by_node = pods.iter().into_group_map_by(|pod| node_of(pod));
    for node in &nodes {
        let ledger = ledgers.iter().find(|ledger| ledger.metadata.name == node.metadata.name);
        let pods = by_node.get(&node.metadata.name.as_deref()).map_or(&[][..], Vec::as_slice);
        preview_node(&mut preview, node, ledger, pods, unit);
    }
    preview.lines.iter().for_each(say);
    Ok(if preview.obstacles == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns the unit that Aliyun's pods are written in.
fn preview_cluster(
    preview: &mut Preview,
    agents: Option<&DaemonSet>,
    pods: &[Pod],
    opted_in: &[String],
) -> Unit {
    let template = agents.and_then(|agents| Some(&agents.spec.as_ref()?.template));
    let ours: Option<Unit> =
        template.and_then(|template| install::flag(template, "aliyun-unit")?.parse().ok());
    let theirs = pods.iter().find(|pod| is_aliyun_plugin(pod)).map(plugin_unit);
    let unit = theirs.or(ours).unwrap_or_default();
    preview.line(format!("Cluster: 1 of {} is 1 {unit}", resource::ALIYUN_MEM));
    match ours {
        None => {
            preview.obstacle(format!("install vramshare with --set migration.enabled=true,aliyunUnit={unit}"))
        }
        Some(ours) if ours != unit => {
            preview.obstacle(format!("vramshare reads it as 1 {ours}; upgrade with --set aliyunUnit={unit}"));
        }
        Some(_) => {}
    }
    let users = pods.iter().filter(|pod| asks_for(pod, resource::ALIYUN_MEM));
    let left_out =
        users.filter_map(ResourceExt::namespace).unique().filter(|name| !opted_in.contains(name)).join(" ");
    if !left_out.is_empty() {
        if template.is_some_and(|template| install::flag(template, "adopt").is_none()) {
            preview
                .obstacle(format!("upgrade with --set migration.enabled=true, for the pods in: {left_out}"));
        }
        preview
            .line(format!("  after the nodes: kubectl label namespace {left_out} {}=true", label::ENABLED));
    }
    if let Some(extender) = pods.iter().find(|pod| is_aliyun_extender(pod)) {
        let name = full_name(extender);
        preview.line(format!(
            "  last: take the extender out of the scheduler's configuration, then delete {name}"
        ));
    }
    unit
}

fn plugin_unit(plugin: &Pod) -> Unit {
    let mut words = containers(plugin).flat_map(|c| c.command.iter().chain(&c.args).flatten());
    if words.any(|word| word == "MiB" || word.contains("memory-unit=MiB")) { Unit::MiB } else { Unit::GiB }
}

fn preview_node(preview: &mut Preview, node: &Node, ledger: Option<&GpuNode>, pods: &[&Pod], unit: Unit) {
    let name = node.name_any();
    let users: Vec<_> = pods.iter().copied().filter(|pod| asks_for(pod, resource::ALIYUN_MEM)).collect();
    preview.line("");
    if let Some(ledger) = ledger.filter(|ledger| ledger.spec.agent.state == AgentState::Serving) {
        let is_booked =
            |pod: &&Pod| ledger.spec.reservations.iter().any(|r| r.uid() == pod.metadata.uid.as_deref());
        let running = users.iter().copied().filter(|pod| phase(pod) == "Running");
        let (booked, unbooked): (Vec<&Pod>, Vec<&Pod>) = running.partition(is_booked);
        preview.line(format!("Node {name}: moved, with {} booked", count(booked.len(), "running pod")));
        if !unbooked.is_empty() {
            let names: Vec<_> = unbooked.iter().map(|pod| full_name(*pod)).collect();
            preview.obstacle(format!("read the agent's log; it has not booked {}", some_of(&names)));
        }
        preview_way_back(preview, ledger, &users);
        return;
    }

    let cards = capacity(node, resource::ALIYUN_COUNT).unwrap_or(1).max(1);
    // Aliyun's plugin takes every card of a node to be the same size.
    let card_size = unit.size(capacity(node, resource::ALIYUN_MEM).unwrap_or(0) / cards);
    preview.line(format!("Node {name}: not moved, {} of {card_size}", count(cards as usize, "card")));
    let mut by_card: BTreeMap<Option<u64>, Vec<&Pod>> = BTreeMap::new();
    for pod in &users {
        let written = pod.annotations().get(aliyun::IDX).and_then(|index| index.parse().ok());
        by_card.entry(written.or((cards == 1).then_some(0))).or_default().push(pod);
    }
    for (index, pods) in &by_card {
        let size = |pod: &Pod| {
            let main = pod.spec.iter().flat_map(|spec| &spec.containers);
            unit.size(
                main.map(|container| limit(container, resource::ALIYUN_MEM)).fold(0, u64::saturating_add),
            )
        };
        let total: vramshare_shared::Mib = pods.iter().map(|pod| size(pod)).sum();
        let listed = pods.iter().map(|pod| format!("{} ({})", full_name(*pod), size(pod))).join(", ");
        match index {
            Some(index) => preview.line(format!("  card {index}: {total} will be booked for {listed}")),
            None => {
                preview.line(format!("  no card recorded, so the agent will go by their processes: {listed}"))
            }
        }
        if index.is_some() && total > card_size {
            preview
                .line("  note: that is more than the card holds; they keep running, and it takes no new pod");
        } else if index.is_some() && total == card_size && pods.len() > 1 {
            preview.line("  note: the driver's own memory comes off the card, so it may count as overbooked, and then not take them all again");
        }
    }
    let starting: Vec<_> =
        users.iter().filter(|pod| phase(pod) == "Pending").map(|pod| full_name(*pod)).collect();
    if !starting.is_empty() {
        preview.obstacle(format!("let these pods finish starting: {}", some_of(&starting)));
    }
    preview.line(format!(
        "  to move it: kubectl label node {name} {}=true gpushare- --overwrite",
        label::ENABLED
    ));
}

/// Aliyun's plugin must start after the agent has gone, or the agent's end takes its devices away. Its extender
/// remembers the cards that it chose, and reads where pods really are only as it starts.
fn preview_way_back(preview: &mut Preview, ledger: &GpuNode, users: &[&Pod]) {
    let (name, spec) = (ledger.name_any(), &ledger.spec);
    let is_counted = |held: &&Reservation| users.iter().any(|pod| pod.metadata.uid.as_deref() == held.uid());
    let uncounted = spec.started().filter(|held| !is_counted(held));
    let uncounted = uncounted
        .filter_map(|held| Some(format!("{}/{}", held.namespace, held.pod.as_ref()?.name)))
        .collect_vec();
    preview.line("  to go back:");
    if spec.cards.iter().any(|card| card.index != card.minor) {
        preview.line("    # drain it: its cards' indexes are not their minor numbers, and Aliyun's releases mix the two");
    } else if !uncounted.is_empty() {
        preview.line(format!("    # end the pods that Aliyun would not count: {}", some_of(&uncounted)));
    }
    let agent = format!(
        "-l app.kubernetes.io/name=vramshare,app.kubernetes.io/component=agent --field-selector spec.nodeName={name}"
    );
    for step in [
        format!("label node {name} {}=false --overwrite", label::ENABLED),
        format!("wait pod -A {agent} --for=delete --timeout=2m"),
        "delete pod -A -l component=gpushare-schd-extender".into(),
        format!("label node {name} gpushare=true --overwrite"),
    ] {
        preview.line(format!("    kubectl {step}"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn pod(name: &str, index: &str, units: &str, phase: &str) -> Pod {
        from_value(json!({
            "metadata": {"namespace": "ml", "name": name, "annotations": {aliyun::IDX: index}},
            "spec": {"containers": [{"name": "c", "resources": {"limits": {resource::ALIYUN_MEM: units}}}]},
            "status": {"phase": phase},
        }))
        .unwrap()
    }

    #[test]
    fn a_node_shows_each_cards_pods_and_waits_for_those_that_are_starting() {
        let capacity = json!({resource::ALIYUN_MEM: "30", resource::ALIYUN_COUNT: "2"});
        let node = from_value(json!({"metadata": {"name": "n"}, "status": {"capacity": capacity}})).unwrap();
        let pods =
            [pod("a", "1", "10", "Running"), pod("b", "1", "6", "Running"), pod("c", "", "2", "Pending")];
        let mut preview = Preview::default();
        preview_node(&mut preview, &node, None, &pods.each_ref(), Unit::GiB);
        assert_eq!(
            preview.lines[1..6],
            [
                "Node n: not moved, 2 cards of 15 GiB",
                "  no card recorded, so the agent will go by their processes: ml/c (2 GiB)",
                "  card 1: 16 GiB will be booked for ml/a (10 GiB), ml/b (6 GiB)",
                "  note: that is more than the card holds; they keep running, and it takes no new pod",
                "  first: let these pods finish starting: ml/c",
            ]
        );
        assert_eq!(preview.obstacles, 1);
    }

    #[test]
    fn a_unit_that_differs_from_the_old_plugins_is_an_obstacle() {
        let plugin =
            json!({"name": "c", "image": "k8s-gpushare-plugin", "command": ["x", "--memory-unit=MiB"]});
        let plugin = from_value(json!({"spec": {"containers": [plugin]}})).unwrap();
        let template = json!({"spec": {"containers": [{"name": "c", "args": ["--aliyun-unit=GiB"]}]}});
        let agents = from_value(json!({"spec": {"selector": {}, "template": template}})).unwrap();
        let mut preview = Preview::default();
        assert_eq!(preview_cluster(&mut preview, Some(&agents), &[plugin], &[]), Unit::MiB);
        assert!(preview.obstacles == 1 && preview.lines[1].ends_with("--set aliyunUnit=MiB"));
    }
}
