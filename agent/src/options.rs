//! The command line.

use std::{net::SocketAddr, path::PathBuf};

use clap::Parser;
use vramshare_runtime::logs;
use vramshare_shared::{Mib, Unit};

use crate::{decide::handover::Handover, host::nvml::XidOptions, state::BillOptions};

#[derive(Parser, Debug)]
#[command(version, about = "Shares this node's NVIDIA cards by memory")]
pub struct Options {
    /// This node's name in Kubernetes.
    #[arg(long, env = "NODE_NAME", required_unless_present = "print_cards")]
    #[arg(default_value = "", hide_default_value = true)]
    pub node_name: String,
    /// Where /healthz, /readyz, /metrics and /usage are served.
    #[arg(long, default_value = "0.0.0.0:8080")]
    pub http_listen: SocketAddr,
    /// The kubelet's folder for device plugin sockets.
    #[arg(long, default_value = "/var/lib/kubelet/device-plugins")]
    pub device_plugin_dir: PathBuf,
    #[arg(long, default_value = "/var/lib/kubelet/pod-resources/kubelet.sock")]
    pub pod_resources_socket: PathBuf,
    /// Where the agent keeps its record of the pods that it has started. It must outlive the agent's pod.
    #[arg(long, default_value = "/var/lib/vramshare")]
    pub state_dir: PathBuf,
    /// The same folder, as the node sees it [default: the same path].
    #[arg(long)]
    pub host_state_dir: Option<PathBuf>,
    /// Where the memory cap's library and probe are.
    #[arg(long, default_value = "/usr/local/lib/vramshare")]
    pub cap_dir: PathBuf,
    /// Where the driver's files are mounted, if the container runtime does not supply libnvidia-ml.so.1.
    #[arg(long)]
    pub driver_root: Option<PathBuf>,
    /// Where --host-dev-dir is mounted. Without it, the driver's device files are taken to be there.
    #[arg(long)]
    pub dev_dir: Option<PathBuf>,

    /// What one of aliyun.com/gpu-mem means: GiB or MiB.
    #[arg(long, default_value = "GiB")]
    pub aliyun_unit: Unit,
    /// Memory to keep back on every card, such as 256Mi.
    #[arg(long, default_value = "0")]
    pub headroom: Mib,
    /// Give a card to pods that ask for aliyun.com/gpu-mem and were not seen by the webhook.
    #[arg(long)]
    pub adopt: bool,
    /// Hold each container to its share, unless its namespace says otherwise.
    #[arg(long)]
    pub memory_cap: bool,
    /// Also have NVIDIA's toolkit set the driver's own limit, on nodes that have driver 615 or later and cgroup v2.
    #[arg(long)]
    pub driver_limit: bool,
    /// Have the pods on each card take turns, so that each gets its share of the card's time.
    #[arg(long)]
    pub compute_shares: bool,
    /// How long a pod may stay outside its share before it is reported, while that takes no memory that another has booked.
    #[arg(long, default_value_t = 60)]
    pub grace_seconds: u32,
    #[command(flatten)]
    pub xids: XidOptions,
    #[command(flatten)]
    pub bill: BillOptions,
    #[command(flatten)]
    pub handover: Handover,

    #[arg(long, value_enum, default_value_t = logs::Format::Text)]
    pub log_format: logs::Format,
    /// Print what the driver says of the cards and their processes, as JSON, and exit. It needs no cluster.
    #[arg(long)]
    pub print_cards: bool,
}

impl Options {
    /// The field selector for this node's pods.
    pub fn own_pods(&self) -> String {
        format!("spec.nodeName={}", self.node_name)
    }
}
