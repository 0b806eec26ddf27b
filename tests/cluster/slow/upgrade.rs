//! From each release to this checkout, and back to the last one, while pods run, wait, come and go.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_dev::host::build::RELEASES;
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec, PodExt, SYSTEM_NAMESPACE, TestPod};

use crate::cap;
use crate::install::support::kubectl;
use crate::sharing::{check_cards, ledger, sized, wait_for_clean_ledgers, waits};
use crate::stuck_nodes::small_container_keeps_its_share;

const NODES: [&str; 3] = ["a", "b", "one"];
const CAPPED: &str = "capped";
const WEBHOOK: &str = "deployment/vramshare-webhook";

#[tokio::test]
#[ignore = "slow tier"]
async fn an_upgrade_and_a_rollback_under_load_restart_no_container_lift_no_cap_and_lose_no_booking_or_waiter()
-> Result<()> {
    for release in RELEASES {
        let nodes =
            NODES.map(|name| NodeSpec::new(name).cards(if name == "one" { 1 } else { 3 }, "Tesla T4", 16384));
        let (mut spec, is_last) = (ClusterSpec::new(nodes).at(release), RELEASES.last() == Some(&release));
        if is_last {
            spec = spec.set("enforcement.memoryCap=true,queue.claimAfter=0");
        }
        let cluster = spec.start().await?;
        let site = Site {
            kept: cluster.namespace().await?,
            load: cluster.namespace().await?,
            cluster,
            cycles: Default::default(),
        };
        site.fill().await?;
        if is_last {
            site.kept.run(&cap::pods::pod(CAPPED).gpu_mem("1Gi").on_node("a")).await?;
        }
        tokio::select! {
            failure = site.cycle_pods(0) => failure?,
            failure = site.cycle_pods(1) => failure?,
            failure = site.cycle_pods(2) => failure?,
            done = site.there_and_back(is_last) => done?,
        }
        eprintln!(
            "{:?} pods came and went on {NODES:?}, and none failed",
            site.cycles.each_ref().map(Cell::get)
        );
        site.load.delete_pods().await?;
        site.kept.delete_pods().await?;
        wait_for_clean_ledgers(&site.cluster).await?;
    }
    Ok(())
}

/// Its pods ask for one device in each container, so only the kubelet's status tells the containers apart.
#[tokio::test]
#[ignore = "slow tier"]
async fn a_container_that_the_first_release_admitted_keeps_its_own_share() -> Result<()> {
    let cluster =
        ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).at(RELEASES[0]).start().await?;
    let namespace = cluster.namespace().await?;
    let pod = namespace.run(&pair("pair", "a")).await?;
    cluster.upgrade().await?;
    for workload in [WEBHOOK, "daemonset/vramshare-agent"] {
        cluster.access().wait_for_rollout(workload).await?;
    }
    small_container_keeps_its_share(&cluster, &namespace, &pod).await
}

struct Site {
    cluster: Cluster,
    /// The pods that run or wait throughout.
    kept: Namespace,
    load: Namespace,
    /// How many pods have come and gone on each node.
    cycles: [Cell<usize>; 3],
}

fn pair(name: &str, node: &str) -> TestPod {
    sized(name, 3).container("small").gpu_mem("1Gi").on_node(node).spec(json!({"restartPolicy": "Always"}))
}

impl Site {
    fn on_card(&self, pod: TestPod, node: &str, card: usize) -> TestPod {
        pod.annotation("vramshare.io/uuids", self.cluster.node(node).uuid(card))
    }

    /// Card 0 of `a` and of `b` is held whole, and two pods wait for each. Another waits for `one`.
    async fn fill(&self) -> Result<()> {
        let whole = |node| {
            self.on_card(
                TestPod::new(format!("whole-{node}")).annotation("vramshare.io/fraction", "1"),
                node,
                0,
            )
        };
        self.kept.create_all(["a", "b"].map(whole)).await?;
        // Before the pods that may go to any node, and could take its room.
        self.kept.run(&sized("open-running", 10).on_node("one")).await?;
        let grouped = |name| {
            sized(name, 2).annotation("vramshare.io/group", "g").annotation("vramshare.io/group-size", "2")
        };
        let others = [
            pair("pair", "b"),
            TestPod::new("aliyun").aliyun(3).on_node("one"),
            sized("two-cards", 2).annotation("vramshare.io/cards", "2"),
            sized("with-init", 2).init_container("init").gpu_mem("3Gi").on_node("a"),
            grouped("member-1"),
            grouped("member-2"),
        ];
        self.kept.create_all(others).await?;
        self.kept.wait_for_running(9).await?;
        let open = self.kept.create(&sized("open-first", 10).on_node("one")).await?;
        assert!(json!(open.spec).to_string().contains("invite-only"));
        for (name, node) in [("first-a", "a"), ("second-a", "a"), ("first-b", "b"), ("second-b", "b")] {
            self.kept.create(&self.on_card(sized(name, 10), node, 0)).await?;
        }
        self.cluster.kubectl(&["vramshare", "cordon", "b/2"]).await.map(drop)
    }

    /// Runs one short pod after another on a node. It returns only if one of them fails.
    async fn cycle_pods(&self, which: usize) -> Result<()> {
        loop {
            let name = format!("load-{}-{}", NODES[which], self.cycles[which].get());
            self.load.create(&sized(&name, 1).on_node(NODES[which])).await?;
            let pod = self.load.wait_for_pod(&name, "start", |pod| pod.phase() != "Pending").await?;
            ensure!(pod.is_running(), "{name} is {}", json!(pod.status));
            check_cards(&self.cluster, &self.load, &[pod]).await?;
            self.load.delete(&name).await?;
            self.cycles[which].update(|cycles| cycles + 1);
        }
    }

    /// By pod: its UID and containers, and the id and cards of its booking.
    async fn state(&self) -> Result<BTreeMap<String, Value>> {
        let (reservations, mut state) = (self.cluster.reservations().await?, BTreeMap::new());
        for pod in self.kept.pods().await? {
            let held =
                reservations.iter().filter(|held| held["id"] == pod.labels()["vramshare.io/reservation"]);
            let held: Vec<_> = held.map(|held| json!([held["id"], held["cards"], held["pod"]])).collect();
            let containers =
                pod.spec.iter().flat_map(|spec| &spec.containers).filter(|_| pod.node().is_some());
            let pids = containers
                .map(|it| self.cluster.container_pid(&pod, &it.name))
                .collect::<Result<Vec<_>>>()?;
            state.insert(pod.name_any(), json!([pod.uid(), pod.phase(), pids, held]));
        }
        Ok(state)
    }

    /// Waits until the agents of exactly these nodes are new and pods have run on every node since, and compares.
    async fn check(
        &self,
        stage: &str,
        new_agents: &[&str],
        expected: &BTreeMap<String, Value>,
    ) -> Result<()> {
        let are_in_place = async || {
            for node in NODES {
                let agent = self.cluster.agent_pod(node).await?;
                let is_new = json!(agent.spec)["containers"][0]["image"].to_string().contains(":dev");
                ensure!(
                    agent.is_ready() && is_new == new_agents.contains(&node),
                    "the agent of {node} is not"
                );
            }
            Ok(())
        };
        self.cluster.wait_for(&format!("the agents to be as wanted {stage}"), are_in_place).await?;
        let before = self.cycles.each_ref().map(Cell::get);
        let have_run = async || {
            self.cycles
                .iter()
                .zip(before)
                .all(|(now, before)| now.get() > before + 2)
                .then_some(())
                .context("too few have")
        };
        self.cluster.wait_for("pods to come and go on every node", have_run).await?;

        assert_eq!(&self.state().await?, expected, "{stage}");
        for pod in self.kept.pods().await?.iter().filter(|pod| pod.node().is_none()) {
            self.kept.wait_for_pod(&pod.name_any(), "say why it waits", |pod| waits(pod, "10 GiB")).await?;
        }
        if expected.contains_key(CAPPED) {
            let takes = async |mib| {
                cap::pods::take(&self.kept, CAPPED, "main", "sh -c", mib).await.map(|code| code == 0)
            };
            assert_eq!([takes(512).await?, takes(1100).await?], [true, false], "{stage}");
        }
        assert_eq!(ledger(&self.cluster, "b").await?.spec.cordoned.len(), 1, "{stage}");
        eprintln!("Nothing is lost {stage}");
        Ok(())
    }

    /// Frees a card, and waits until the pod that has waited longest for it runs.
    async fn hand_over(&self, from: &str, to: &str) -> Result<BTreeMap<String, Value>> {
        self.kept.delete(from).await?;
        check_cards(&self.cluster, &self.kept, &[self.kept.wait_for_phase(to, "Running").await?]).await?;
        let is_gone = async || self.kept.pod(from).await.err().map(drop).context("it is there");
        self.cluster.wait_for("the pod to go", is_gone).await?;
        self.state().await
    }

    async fn replace_agent(&self, node: &str) -> Result<()> {
        let agent = self.cluster.agent_pod(node).await?.name_any();
        kubectl(&self.cluster, &format!("delete pod {agent} -n {SYSTEM_NAMESPACE}")).await.map(drop)
    }

    async fn set_strategy(&self, kind: &str) -> Result<()> {
        let patch = json!({"spec": {"updateStrategy": {"type": kind}}});
        kubectl(&self.cluster, &format!("patch daemonset vramshare-agent -n {SYSTEM_NAMESPACE} -p {patch}"))
            .await
            .map(drop)
    }

    async fn there_and_back(&self, is_last: bool) -> Result<()> {
        let (access, state) = (self.cluster.access(), self.state().await?);
        self.check("at the start", &[], &state).await?;

        // The agents are held back, and replaced by hand.
        self.set_strategy("OnDelete").await?;
        self.cluster.upgrade().await?;
        access.wait_for_rollout(WEBHOOK).await?;
        self.check("with new webhooks and old agents", &[], &state).await?;
        self.replace_agent("a").await?;
        self.check("with one new agent", &["a"], &state).await?;
        let state = self.hand_over("whole-b", "first-b").await?;
        self.set_strategy("RollingUpdate").await?;
        access.wait_for_rollout("daemonset/vramshare-agent").await?;
        self.check("after the upgrade", &NODES, &state).await?;
        assert!(ledger(&self.cluster, "a").await?.spec.reservations.iter().any(|held| held.exclusive));
        self.hand_over("whole-a", "first-a").await?;
        // It has the open term, and has waited since before the upgrade.
        self.hand_over("open-running", "open-first").await?;
        if !is_last {
            return Ok(());
        }
        self.kept.create(&sized("waits-with-no-open-term", 10).on_node("one")).await?;
        self.kept.run(&pair("admitted-by-the-new-webhook", "a")).await?;
        let state = self.state().await?;

        self.set_strategy("OnDelete").await?;
        access.roll_back().await?;
        access.wait_for_rollout(WEBHOOK).await?;
        self.check("with old webhooks and new agents", &NODES, &state).await?;
        self.replace_agent("a").await?;
        self.check("with one agent rolled back", &["b", "one"], &state).await?;
        let state = self.hand_over("first-b", "second-b").await?;
        self.set_strategy("RollingUpdate").await?;
        access.wait_for_rollout("daemonset/vramshare-agent").await?;
        self.check("after the rollback", &[], &state).await?;
        self.hand_over("open-first", "waits-with-no-open-term").await?;
        self.hand_over("first-a", "second-a").await.map(drop)
    }
}
