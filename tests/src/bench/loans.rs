//! What borrowing and resizing cost in time, on one real node with one simulated card.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::wait::{await_condition, conditions::is_pod_running};

use super::report::percentile;
use super::{Figure, Options, Row};
use crate::host::process::step;
use crate::wait::PATIENCE;
use crate::{ClusterSpec, GPU_WORKLOAD_IMAGE, IDLE, Namespace, NodeSpec, TestPod};

const TURNS: usize = 7;
/// Each allocation is a loan's step, so that each needs a new loan. The first few lie within the request.
const STEPS: &str = "gpu-use steps 256 54";
const WITHIN_THE_REQUEST: usize = 4;

#[derive(Default)]
struct Times {
    /// Of allocations.
    booked: Vec<Duration>,
    new_loan: Vec<Duration>,
    standing_loan: Vec<Duration>,
    /// Of starts.
    on_empty_card: Vec<Duration>,
    on_lent_card: Vec<Duration>,
    resize: Vec<Duration>,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let spec = ClusterSpec::new([NodeSpec::new("a").cards(1, "Tesla T4", 16384)]);
    let cluster = spec.kubernetes(&options.kubernetes).start().await?;
    let (namespace, mut times) = (cluster.namespace().await?, Times::default());
    for _ in 0..TURNS {
        step("Borrowing and resizing", turn(&namespace, &mut times)).await?;
    }
    let added = |what: &str, [with, without]: [&[Duration]; 2], percent, unit| {
        let (with, without) = (percentile(with, percent), percentile(without, 50));
        let in_unit = if unit == "s" { 1000.0 } else { 1.0 };
        Figure::new(Row::Loans, what, (with - without) / in_unit, unit)
            .with([("with_ms", with), ("without_ms", without)])
    };
    let Times { booked, new_loan, standing_loan, on_empty_card, on_lent_card, resize } = &times;
    Ok(vec![
        added("Added to an allocation by a new loan, median", [new_loan, booked], 50, "ms").at_most(5.0),
        added("Added to an allocation by a new loan, slowest", [new_loan, booked], 100, "ms").at_most(5.0),
        added("Added to an allocation in a standing loan, median", [standing_loan, booked], 50, "ms"),
        Figure::new(Row::Loans, "`kubectl vramshare resize`, slowest", percentile(resize, 100) / 1000.0, "s")
            .at_most(2.0),
        added("Added to a start by unused loans, median", [on_lent_card, on_empty_card], 50, "s")
            .at_most(1.0),
        added("Added to a start by unused loans, slowest", [on_lent_card, on_empty_card], 100, "s")
            .at_most(1.0),
    ])
}

async fn turn(namespace: &Namespace, times: &mut Times) -> Result<()> {
    let pod = |name, size| TestPod::new(name).image(GPU_WORKLOAD_IMAGE).script(IDLE).gpu_mem(size);
    let allocate = async |name| {
        let nanoseconds: Vec<u64> = serde_json::from_str(&namespace.exec(name, "main", STEPS).await?)?;
        anyhow::Ok(nanoseconds.into_iter().skip(WITHIN_THE_REQUEST).map(Duration::from_nanos))
    };
    let start_owner = async || {
        let began = Instant::now();
        namespace.create(&pod("owner", "15Gi")).await?;
        tokio::time::timeout(PATIENCE, await_condition(namespace.api::<Pod>(), "owner", is_pod_running()))
            .await??;
        anyhow::Ok(began.elapsed())
    };
    let clear = async || {
        namespace.delete_pods().await?;
        namespace.cluster.wait_for_empty_ledger().await
    };

    times.on_empty_card.push(start_owner().await?);
    times.booked.extend(allocate("owner").await?);
    for size in ["4Gi", "12Gi"] {
        let began = Instant::now();
        namespace.kubectl(&["vramshare", "resize", "owner", size]).await?;
        times.resize.push(began.elapsed());
    }
    clear().await?;

    namespace.run(&pod("borrower", "1Gi").annotation("vramshare.io/gpu-mem-limit", "16Gi")).await?;
    times.new_loan.extend(allocate("borrower").await?);
    times.standing_loan.extend(allocate("borrower").await?);
    times.on_lent_card.push(start_owner().await?);
    clear().await
}
