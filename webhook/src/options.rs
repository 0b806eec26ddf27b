//! The command line.

use std::{net::SocketAddr, num::NonZeroUsize};

use anyhow::{anyhow, ensure};
use clap::Parser;
use k8s_openapi::api::core::v1::Toleration;
use serde_json::Value;
use vramshare_runtime::logs;
use vramshare_shared::{
    Mib, Pool, Settings, SignedDuration, Unit,
    api::Policy,
    enforcement::{Enforcement, FailedCardEviction},
    names::{POOL_TAINT, resource::is_nvidias},
    quantity,
    request::Spellings,
};

#[derive(Parser, Debug)]
#[command(version, about = "Reserves GPU memory for pods as they are created, and keeps the ledgers true")]
pub struct Options {
    /// Where admission is served, over TLS.
    #[arg(long, default_value = "0.0.0.0:8443")]
    pub listen: SocketAddr,
    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "0.0.0.0:8080")]
    pub http_listen: SocketAddr,
    /// The namespace that vramshare is installed in.
    #[arg(long, env = "POD_NAMESPACE", default_value = "vramshare-system")]
    pub namespace: String,
    /// This replica's name in the Lease and in events [default: a random one].
    #[arg(long, env = "POD_NAME")]
    pub identity: Option<String>,
    /// The Lease that decides which replica reconciles.
    #[arg(long, default_value = "vramshare")]
    pub lease_name: String,
    /// How long to go on serving after SIGTERM, while the API server learns that this replica is leaving.
    #[arg(long, default_value_t = 5)]
    pub drain_seconds: u64,
    /// How many replicas there are. They divide the limits on binds among them.
    #[arg(long, default_value = "2")]
    pub replicas: NonZeroUsize,

    /// The scheduler for sharing pods that name none, the default one or a legacy one.
    #[arg(long, default_value = "default-scheduler")]
    scheduler_name: String,
    /// A scheduler name to replace, beside those of Aliyun gpushare and KubeShare. May be repeated.
    #[arg(long)]
    legacy_scheduler_name: Vec<String>,
    /// The RuntimeClass for sharing pods that name none.
    #[arg(long)]
    runtime_class: Option<String>,
    /// Tolerations to add to sharing pods, as a JSON list.
    #[arg(long, default_value = "[]", value_parser = tolerations)]
    tolerations: Tolerations,

    /// What one of aliyun.com/gpu-mem means: GiB or MiB.
    #[arg(long, default_value = "GiB")]
    aliyun_unit: Unit,
    /// Read HAMi's resources and annotations.
    #[arg(long)]
    read_hami: bool,
    /// Read KAI Scheduler's annotations.
    #[arg(long)]
    read_kai: bool,
    /// Serve nvidia.com/gpu, as whole cards.
    #[arg(long)]
    read_nvidia: bool,
    /// How to choose among the cards that fit: fragmentation, pack or spread.
    #[arg(long, default_value = "fragmentation")]
    policy: Policy,
    /// The largest card that may yet join the cluster, such as 80Gi. Requests up to it wait and are not denied.
    #[arg(long)]
    largest_card: Option<Mib>,
    /// What happens to a pod that uses a card beyond a booking, where its namespace does not say: protect, evict or warn.
    #[arg(long, default_value = "protect")]
    enforcement: Enforcement,
    /// Whether the agents hold pods to their shares, where their namespace does not say.
    #[arg(long)]
    memory_cap: bool,
    /// Book the pods' shares of the cards' time, which the agents enforce.
    #[arg(long)]
    compute_shares: bool,
    /// Evict no pod to make room for one of higher priority.
    #[arg(long)]
    no_preemption: bool,
    /// How long a pod waits before it claims cards, such as 5m; 0 for never.
    #[arg(long, default_value = "5m", value_parser = duration)]
    claim_after: SignedDuration,
    /// Which pods to evict from a card that has failed: replaceable, true for all, or false.
    #[arg(long, default_value = "replaceable", num_args = 0..=1, default_missing_value = "true")]
    evict_from_failed_cards: FailedCardEviction,
    /// A pool of GPU nodes, as JSON in the form of the chart's autoscaling.pools. May be repeated.
    #[arg(long, value_parser = pool)]
    pool: Vec<Pool>,
    /// Empty the pools' thinly used nodes, once their pods have run for this long.
    #[arg(long, value_parser = duration)]
    consolidate_after: Option<SignedDuration>,
    /// Where the agents serve usage.
    #[arg(long, default_value_t = 8080)]
    pub agent_http_port: u16,

    #[arg(long, value_enum, default_value_t = logs::Format::Text)]
    pub log_format: logs::Format,
    /// Print the GpuNode CustomResourceDefinition and exit.
    #[arg(long)]
    pub print_crd: bool,
    /// Take vramshare.io/gpu-mem off the nodes and exit. The chart runs this after an uninstall.
    #[arg(long)]
    pub remove_capacity: bool,
    #[command(flatten)]
    pub tls: vramshare_certs::Options,
}

#[derive(Clone, Debug)]
struct Tolerations(Vec<Toleration>);

fn tolerations(json: &str) -> serde_json::Result<Tolerations> {
    serde_json::from_str(json).map(Tolerations)
}

/// The chart writes sizes as quantities.
fn pool(json: &str) -> anyhow::Result<Pool> {
    let mut pool: Value = serde_json::from_str(json)?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    for key in ["cardMemory", "memory"] {
        if let Some(size) = pool.get_mut(key) {
            *size = text(size.take()).parse::<Mib>().map_err(|error| anyhow!("{key}: {error}"))?.get().into();
        }
    }
    if let Some(cpu) = pool.get_mut("cpu") {
        pool["cpuMilli"] =
            quantity::millis(&text(cpu.take())).map_err(|error| anyhow!("cpu {error}"))?.into();
    }
    for (name, amount) in pool.get_mut("resources").and_then(Value::as_object_mut).into_iter().flatten() {
        ensure!(
            !["cpu", "memory"].contains(&name.as_str()) && !is_nvidias(name),
            "resources: leave {name} out there"
        );
        *amount = quantity::units(&text(amount.take()))
            .map_err(|error| anyhow!("resources: {name} {error}"))?
            .into();
    }
    let pool: Pool = serde_json::from_value(pool)?;
    let is_whole = !pool.name.is_empty()
        && !pool.node_selector.is_empty()
        && pool.cards > 0
        && !pool.card_memory.is_zero();
    ensure!(is_whole, "a pool needs a name, a nodeSelector, cards and cardMemory");
    Ok(pool)
}

fn duration(text: &str) -> Result<SignedDuration, &'static str> {
    let read = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    let range = SignedDuration::ZERO..=SignedDuration::from_hours(1000);
    read.filter(|time| range.contains(time)).ok_or("write a time of up to 1000h, such as 90s, 5m or 1h30m")
}

impl Options {
    pub fn settings(&self) -> Settings {
        let always = ["gpushare-scheduler", "gpushare-schd-extender", "kubeshare-scheduler"].map(Some);
        let opted = [self.read_hami.then_some("hami-scheduler"), self.read_kai.then_some("kai-scheduler")];
        let built_in = always.into_iter().chain(opted).flatten().map(str::to_owned);
        let of_pools = (!self.pool.is_empty()).then(|| Toleration {
            key: Some(POOL_TAINT.into()),
            operator: Some("Exists".into()),
            ..Default::default()
        });
        Settings {
            spellings: Spellings {
                aliyun_unit: self.aliyun_unit,
                hami: self.read_hami,
                kai: self.read_kai,
                nvidia: self.read_nvidia,
            },
            policy: self.policy,
            largest_card: self.largest_card,
            enforcement: self.enforcement,
            memory_cap: self.memory_cap,
            compute_shares: self.compute_shares,
            preemption: !self.no_preemption,
            claim_after: Some(self.claim_after).filter(|time| !time.is_zero()),
            failed_cards: self.evict_from_failed_cards,
            scheduler: Some(self.scheduler_name.clone()),
            legacy_schedulers: built_in.chain(self.legacy_scheduler_name.iter().cloned()).collect(),
            runtime_class: self.runtime_class.clone().filter(|name| !name.is_empty()),
            tolerations: self.tolerations.0.iter().cloned().chain(of_pools).collect(),
            pools: self.pool.clone(),
            consolidate: self.consolidate_after.is_some(),
            consolidate_after: self.consolidate_after.unwrap_or_default(),
        }
    }
}
