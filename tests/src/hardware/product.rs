//! The whole product, with the chart's defaults, on one node that has this machine's driver and first card.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nvml_sim::INJECTED;
use tokio::process::Command;

use super::pieces;
use crate::{Cluster, ClusterSpec, GPU_WORKLOAD_IMAGE, Namespace, NodeSpec, PodExt, TestPod, run};

const NODE: &str = "card";
const SHARE: u64 = 4096;
/// Takes all that the container is told is free, less two of the driver's pages. The argument is the program.
const FILL: &str = r#"fill() { "$1" memory $(($("$1" info | cut -d ' ' -f 5) - 4)) --hold "$2"; }"#;

/// This machine's `python3`, if it has PyTorch.
struct Python {
    program: String,
    prefixes: Vec<String>,
}

impl Python {
    async fn find() -> Option<Self> {
        let script = "import importlib.util, sys; assert importlib.util.find_spec('torch'); \
                      print(sys.executable, *{sys.prefix, sys.base_prefix} - {'/usr'}, sep='\\n')";
        let said = run(Command::new("python3").args(["-c", script])).await.ok()?;
        let mut lines = said.lines().map(String::from);
        Some(Self { program: lines.next()?, prefixes: lines.collect() })
    }
}

struct Checks {
    cluster: Cluster,
    namespace: Namespace,
}

/// Prints a line for each check. `driver` is the folder of the driver's libraries.
pub async fn check(driver: &Path) {
    let python = Python::find().await;
    let checks = match Checks::install(driver, python.as_ref()).await {
        Ok(checks) => checks,
        Err(error) => return report("install", Err(error)),
    };
    report("install", checks.capacity().await.map(|mib| format!("the card can hand out {mib} MiB")));
    report("proof", checks.proof().await);
    match &python {
        Some(python) => report("torch", checks.torch(python).await),
        None => println!("MISSING product torch: python3 has no torch"),
    }
    report("full-card", checks.full_card().await);
    report("no-request", checks.no_request().await);
    report("borrowing", checks.borrowing().await);
    report("resizing", checks.resizing().await);
    // Last, since what its pod took counts as outside memory for some seconds more.
    report("eviction", checks.eviction().await);
    eprintln!("{}", checks.cluster.diagnostics().await);
}

fn report(name: &str, outcome: Result<String>) {
    match outcome {
        Ok(seen) => println!("PASS product {name}: {seen}"),
        Err(error) => {
            let words = format!("{error:#}");
            println!("FAIL product {name}: {}", words.split_whitespace().collect::<Vec<_>>().join(" "));
        }
    }
}

/// The number in the name of the card's device file.
fn minor_of(uuid: &str) -> Option<u32> {
    let cards = fs::read_dir("/proc/driver/nvidia/gpus").ok()?.flatten();
    let mut facts = cards.filter_map(|card| fs::read_to_string(card.path().join("information")).ok());
    facts.find(|it| it.contains(uuid))?.split_once("Device Minor:")?.1.split_whitespace().next()?.parse().ok()
}

fn pod(name: &str) -> TestPod {
    TestPod::new(name).image(GPU_WORKLOAD_IMAGE).env("LD_LIBRARY_PATH", INJECTED)
}

impl Checks {
    async fn install(driver: &Path, python: Option<&Python>) -> Result<Self> {
        let query = ["--query-gpu=uuid,memory.total,name", "--format=csv,noheader,nounits"];
        let cards = run(Command::new("nvidia-smi").args(query)).await?;
        let first: Vec<_> = cards.lines().next().unwrap_or_default().splitn(3, ", ").collect();
        let [uuid, mib, model] = first[..] else { anyhow::bail!("nvidia-smi says {cards:?}") };
        let mut node = NodeSpec::new(NODE).cards(1, model, mib.parse()?);
        node.driver.cards[0].uuid = uuid.into();
        node.driver.cards[0].minor = minor_of(uuid).unwrap_or(0);
        node.host_folders = python.iter().flat_map(|it| &it.prefixes).map(PathBuf::from).collect();

        let spec = ClusterSpec::new([node]).without_install();
        let cluster = spec.start_from(pieces::unpacked().await?).await?;
        cluster.node(NODE).use_host_driver(driver).await?;
        let only_first =
            serde_json::json!({"metadata": {"annotations": {"vramshare.io/include-cards": uuid}}});
        cluster.patch_node(NODE, only_first).await?;
        cluster.install(&[]).await?;
        Ok(Self { namespace: cluster.open_namespace("default", true).await?, cluster })
    }

    async fn capacity(&self) -> Result<u64> {
        let ledger = self.cluster.ledgers().get(NODE).await?.data;
        let card = &ledger["spec"]["cards"][0];
        let capacity = card["capacityMib"].as_u64().context("the ledger has no card")?;
        Ok(capacity - card["outsideMib"].as_u64().unwrap_or(0))
    }

    async fn proof(&self) -> Result<String> {
        let agent = self.cluster.ledgers().get(NODE).await?.data["spec"]["agent"].take();
        ensure!(agent["memoryCapProblem"].is_null(), "{}", agent["memoryCapProblem"]);
        ensure!(agent["features"].to_string().contains("memory-cap"), "the agent has not tried it: {agent}");
        Ok("the agent has proved the cap".into())
    }

    /// The pod borrows this machine's Python and C library.
    async fn torch(&self, python: &Python) -> Result<String> {
        let scripts = &self.cluster.running.parts.built;
        let script = format!("exec '{}' /checks/memory_work.py torch_training", python.program);
        let pod = TestPod::new("torch").gpu_mem(&format!("{SHARE}Mi")).script(&script);
        let pod = pod.env("LD_LIBRARY_PATH", INJECTED).env("USER", "root");
        let folders =
            ["/usr/lib", "/usr/bin", "/lib", "/lib64"].into_iter().filter(|it| Path::new(it).exists());
        let folders = folders.chain(python.prefixes.iter().map(String::as_str));
        let pod = folders.fold(pod, |pod, folder| pod.host_path(folder, folder));
        self.namespace.create(&pod.host_path(&scripts.to_string_lossy(), "/checks")).await?;

        let has_ended = |pod: &_| ["Succeeded", "Failed"].contains(&PodExt::phase(pod));
        self.namespace.wait_for_pod("torch", "end", has_ended).await?;
        let log = self.namespace.logs("torch", "main").await?;
        let last = log.lines().last().unwrap_or("it said nothing");
        ensure!(log.contains(r#""refusedWith": "OutOfMemoryError""#), "{last}");
        ensure!(
            log.contains(r#""isRight": true"#),
            "it was refused with its usual error, and then said {last}"
        );
        Ok(format!("it trained in {SHARE} MiB, was refused more with its usual error, and went on"))
    }

    /// Two pods that together book all of the card. Returns the neighbour's MiB.
    async fn run_pair(&self) -> Result<u64> {
        self.namespace.delete_pods().await?;
        self.cluster.wait_for_empty_ledger().await?;
        let rest = self.capacity().await? - SHARE;
        let pods = [("greedy", SHARE), ("neighbour", rest)];
        self.namespace.create_all(pods.map(|(name, mib)| pod(name).gpu_mem(&format!("{mib}Mi")))).await?;
        self.namespace.wait_for_running(2).await.map(|_| rest)
    }

    async fn exec(&self, pod: &str, script: &str) -> Result<String> {
        self.namespace.exec(pod, "main", &format!("{FILL}; {script}")).await
    }

    /// Returns once the program holds the memory, which it then keeps.
    async fn hold_all(&self, pod: &str, program: &str) -> Result<()> {
        let script = format!("mkfifo /tmp/held; fill {program} 600 >/tmp/held 2>&1 & head -n 1 /tmp/held");
        let said = self.exec(pod, &script).await?;
        ensure!(said.starts_with('{'), "{pod} said: {said}");
        Ok(())
    }

    async fn full_card(&self) -> Result<String> {
        let rest = self.run_pair().await?;
        let refused = self.exec("greedy", &format!("gpu-use memory {SHARE}; [ $? = 2 ]")).await;
        refused.context("the greedy pod was not refused")?;
        self.namespace.wait_for_event("greedy", "GpuMemoryRefused").await?;
        self.hold_all("greedy", "gpu-use").await?;
        self.take_whole_share(rest).await?;
        Ok(format!("one pod was refused beyond its {SHARE} MiB, and the other then took its {rest} MiB"))
    }

    async fn take_whole_share(&self, mib: u64) -> Result<()> {
        let told = self.exec("neighbour", "gpu-use info").await?;
        let free = told.split(' ').nth(4).and_then(|mib| mib.parse::<u64>().ok());
        ensure!(free.is_some_and(|free| free + 1024 >= mib), "of its {mib} MiB the neighbour has: {told}");
        self.exec("neighbour", "fill gpu-use 0").await.map(drop)
    }

    async fn no_request(&self) -> Result<String> {
        self.namespace.run(&pod("no-request")).await?;
        self.exec("no-request", "! ls /dev/nvidia[0-9]* && ! gpu-use info").await?;
        Ok("its image asks for every card, and it has none".into())
    }

    async fn borrowing(&self) -> Result<String> {
        self.namespace.delete_pods().await?;
        self.cluster.wait_for_empty_ledger().await?;
        let capacity = self.capacity().await?;
        let greedy = pod("greedy").gpu_mem(&format!("{SHARE}Mi"));
        self.namespace
            .run(&greedy.annotation("vramshare.io/gpu-mem-limit", &format!("{capacity}Mi")))
            .await?;
        self.exec("greedy", &format!("gpu-use memory {}", 2 * SHARE)).await.context("it was lent nothing")?;
        self.hold_all("greedy", "gpu-use").await?;
        self.namespace.run(&pod("neighbour").gpu_mem(&format!("{}Mi", capacity - SHARE))).await?;
        self.take_whole_share(capacity - SHARE).await?;
        self.namespace.wait_for_event("greedy", "EvictedForBorrowing").await?;
        Ok("one pod borrowed the whole card, and was evicted before the next took its share".into())
    }

    async fn resizing(&self) -> Result<String> {
        let rest = self.run_pair().await?;
        for (pod, mib) in [("neighbour", rest - SHARE), ("greedy", 2 * SHARE)] {
            self.namespace.kubectl(&["vramshare", "resize", pod, &format!("{mib}Mi")]).await?;
        }
        self.exec("greedy", &format!("gpu-use memory {SHARE}")).await.context("it has not grown")?;
        self.hold_all("greedy", "gpu-use").await?;
        self.take_whole_share(rest - SHARE).await?;
        Ok(format!("{SHARE} MiB passed from one running pod to the other, and both took their new shares"))
    }

    async fn eviction(&self) -> Result<String> {
        let rest = self.run_pair().await?;
        self.hold_all("greedy", "gpu-use-unloaded").await?;
        let began = std::time::Instant::now();
        self.namespace.wait_for_event("greedy", "EvictedForGpuMemory").await?;
        let seconds = began.elapsed().as_secs_f64();
        let has_gone = async || {
            ensure!(self.namespace.pods().await?.len() == 1, "it is there");
            self.take_whole_share(rest).await
        };
        self.cluster.wait_for("the neighbour to get its share", has_gone).await?;
        Ok(format!("a program that does not load the library was evicted after {seconds:.0} s"))
    }
}
