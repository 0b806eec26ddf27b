//! What containers themselves wrote down, in a folder of their node.

use std::fs;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::card::Card;
use super::order::{Ending, Order, Role};
use crate::diagnostics::entries;
use crate::{Cluster, GPU_WORKLOAD_IMAGE, IDLE, Node, Signal, TestPod};

const FOLDER: &str = "/var/lib/journal";
/// Each allocation that succeeds adds a line to the file `beyond` or `within` here.
const TAKEN: &str = "/var/lib/taken";

/// One run of one container.
#[derive(Clone, Debug)]
pub struct ContainerRun {
    pub order: usize,
    pub pod_uid: String,
    pub pod: String,
    pub container: String,
    pub node: String,
    /// Its `VRAMSHARE_GPU_MEM_BYTES`, or 0.
    pub share: u64,
    /// Its `NVIDIA_VISIBLE_DEVICES`.
    pub devices: Vec<String>,
    /// Its first and last heartbeats. It was surely alive from the one to the other.
    pub first: u64,
    pub last: u64,
    /// The first, by the clock.
    pub started: Timestamp,
    /// Whether it ended by itself, with its work done.
    pub finished: bool,
}

/// Makes the pod's latest container keep a journal.
pub fn keep(pod: TestPod, order: &Order, container: &str) -> TestPod {
    let life = match order.ending {
        _ if container == "init" => 200,
        Ending::Exits => order.life.as_millis(),
        _ => u32::MAX.into(),
    };
    using_memory(pod, order.role)
        .env("ORDER", &order.number.to_string())
        .env("CONTAINER", container)
        .env("LIFE", &(life / 10).to_string())
        .env("LINGER", &(order.linger.as_millis() / 10).to_string())
        .host_path(FOLDER, "/journal")
        .script(include_str!("journal.sh"))
}

fn using_memory(pod: TestPod, role: Role) -> TestPod {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    pod.merge_container(
        json!({"env": [field("POD_UID", "metadata.uid"), field("POD_NAME", "metadata.name")]}),
    )
    .env("ROLE", &format!("{role:?}"))
    // Kubernetes would take `$(` for one of its own references.
    .env("USE_MEMORY", &include_str!("use-memory.sh").replace('$', "$$"))
    .image(GPU_WORKLOAD_IMAGE)
    .host_path(TAKEN, "/taken")
}

/// A hoarder that has no share, and names its card to the runtime itself.
pub fn stray(name: &str, card: &Card) -> TestPod {
    let pod = using_memory(TestPod::new(name), Role::Hoarder).env("NVIDIA_VISIBLE_DEVICES", &card.uuid);
    pod.spec(json!({"hostNetwork": true, "nodeName": card.node}))
        .script(&format!("eval \"$USE_MEMORY\"; {IDLE}"))
}

/// It has 1 GiB, and may borrow up to 8.
pub fn borrower(name: &str) -> TestPod {
    let pod = using_memory(TestPod::new(name), Role::Greedy)
        .gpu_mem("1Gi")
        .annotation("vramshare.io/gpu-mem-limit", "8Gi");
    pod.spec(json!({"hostNetwork": true})).script(include_str!("stretch.sh"))
}

/// It has 512 MiB, and keeps 2 GiB and a context.
pub fn sleeper(name: &str, is_killed: bool) -> TestPod {
    let pod = using_memory(TestPod::notebook(name, "512Mi", "3Gi"), Role::Greedy);
    pod.env("KILLED", &u8::from(is_killed).to_string())
        .spec(json!({"hostNetwork": true}))
        .script(include_str!("sleep.sh"))
}

pub fn cells(node: &Node, pod: &str) -> String {
    fs::read_to_string(node.machine.path(TAKEN).join(format!("{pod}.cells"))).unwrap_or_default()
}

/// Tells a borrower how much it must be able to take.
pub fn note_size(node: &Node, pod: &str, mib: u64) -> Result<()> {
    let [draft, file] = ["draft", "size"].map(|end| node.machine.path(TAKEN).join(format!("{pod}.{end}")));
    fs::write(&draft, mib.to_string())?;
    Ok(fs::rename(draft, file)?)
}

/// Whether a hoarder or a neighbour is `ready`, or has `hoarded` or `filled`.
pub fn has_noted(node: &Node, pod: &str, what: &str) -> bool {
    let note = fs::metadata(node.machine.path(TAKEN).join(format!("{pod}.{what}")));
    note.is_ok_and(|note| note.len() > 0 || what == "ready")
}

pub fn let_begin(node: &Node, pod: &str) {
    // A pod that is not told goes on waiting, and the run reports that.
    fs::write(node.machine.path(TAKEN).join(format!("{pod}.begin")), "").ok();
}

/// What some nodes' containers and drivers have noted.
#[derive(Clone, Default)]
pub struct Journals {
    pub runs: Vec<ContainerRun>,
    pub shares_filled: usize,
    /// The allocations beyond a request that were granted.
    pub loans: usize,
    pub overuses: Vec<String>,
    /// The simulated driver refuses what would pass a card's size, and notes that. A borrower notes a refusal within its
    /// request likewise.
    pub exhaustions: Vec<String>,
}

impl Journals {
    pub fn add(&mut self, node: &Node) -> Result<()> {
        let (name, uptime) = (&node.spec.name, fs::read_to_string("/proc/uptime")?);
        let uptime: f64 = uptime.split(' ').next().context("/proc/uptime is empty")?.parse()?;
        let boot = Timestamp::now() - SignedDuration::from_secs_f64(uptime);
        for file in entries(&node.machine.path(FOLDER)) {
            self.runs.extend(parse(name, boot, &fs::read_to_string(file)?));
        }
        let taken = |file| fs::read_to_string(node.machine.path(TAKEN).join(file)).unwrap_or_default();
        self.shares_filled += taken("within").lines().count();
        self.overuses.extend(
            taken("beyond").lines().map(|line| format!("a container on {name} passed its share: {line}")),
        );
        self.loans += taken("borrowed").lines().count();
        self.exhaustions.extend(taken("refused").lines().map(String::from));
        self.exhaustions.extend(node.exhaustions()?);
        Ok(())
    }
}

/// Kills the containers of the pods with these UIDs, as an operator would. containerd can lose track of one
/// whose kubelet is killed while it starts; it then runs for ever, and its memory is rightly held.
pub async fn end_strays(cluster: &Cluster, ended: &[String]) {
    for node in cluster.nodes() {
        for process in entries(&node.machine.path("/proc")) {
            let Some(pid) = process.file_name().and_then(|name| name.to_str()?.parse().ok()) else {
                continue;
            };
            // One that never got past `runc init` has its pod's mounts, but not its variables.
            let mounts = fs::read_to_string(process.join("mountinfo")).unwrap_or_default();
            let log = mounts.lines().find(|line| line.contains(" /dev/termination-log "));
            if log.is_some_and(|log| ended.iter().any(|uid| log.contains(uid))) {
                node.machine.signal(pid, Signal::SIGKILL).await.ok();
            }
        }
    }
}

/// `None` for a container that was killed before its first heartbeat.
fn parse(node: &str, boot: Timestamp, text: &str) -> Option<ContainerRun> {
    let mut lines = text.lines();
    let [order, pod_uid, pod, container, share, devices] =
        lines.next()?.splitn(6, ' ').collect::<Vec<_>>().try_into().ok()?;
    let first: u64 = lines.next()?.parse().ok()?;
    Some(ContainerRun {
        order: order.parse().ok()?,
        pod_uid: pod_uid.into(),
        pod: pod.into(),
        container: container.into(),
        node: node.into(),
        share: share.parse().ok()?,
        started: boot + SignedDuration::from_millis(10 * first as i64),
        devices: devices.split(',').map(String::from).collect(),
        first,
        last: lines.rev().find_map(|line| line.parse().ok()).unwrap_or(first),
        finished: text.ends_with("finished\n"),
    })
}
