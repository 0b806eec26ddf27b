//! `status` and `top`: the ledgers, joined with the usage that the agents report.

mod model;
mod room;
mod shares;
pub mod status;
pub mod top;
mod totals;
mod usage;

use anyhow::{Context, Result, bail};
use kube::api::ListParams;
use vramshare_shared::api::{Decoded, GpuNode};

use crate::connection::{Cluster, list_decoded};

pub async fn ledgers(cluster: &Cluster) -> Result<Vec<Decoded<GpuNode>>> {
    match list_decoded(&cluster.all(), ListParams::default(), |_| true).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            bail!("vramshare is not installed in this cluster; check --context, or install its chart")
        }
        listed => listed.context("cannot list the cards"),
    }
}
