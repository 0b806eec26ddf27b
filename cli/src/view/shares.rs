//! Reading the shares that `top` shows: from the ledgers and the agents, or from the webhook for a tenant who may read neither.

use anyhow::{Context, Result};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    api::GpuNode,
    names::label,
    usage::{MAX_OWN_PODS, OwnShares},
};

use super::usage::{self, Readings};
use crate::{
    connection::{Cluster, list},
    failure::lacks_right,
    objects::is_finished,
    tenant::Webhook,
};

/// The unfinished pods of one namespace or of all that match a label selector.
pub async fn pods(cluster: &Cluster, namespace: Option<&str>, selector: &str) -> Result<Vec<Pod>> {
    let api = namespace.map_or_else(|| cluster.all(), |namespace| cluster.within(namespace));
    list(&api, ListParams::default().labels(selector), |pod| !is_finished(pod))
        .await
        .context("cannot list the pods")
}

/// The ledgers have only the reservations of the namespace.
pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<(Vec<GpuNode>, Readings)> {
    let mut ledgers = match (super::ledgers(cluster).await, namespace) {
        (Err(denial), Some(namespace)) if lacks_right(&denial) => {
            return as_tenant(cluster, namespace)
                .await
                .map_err(|error| if lacks_right(&error) { denial } else { error });
        }
        (read, _) => read?.into_iter().map(|read| read.object).collect_vec(),
    };
    for ledger in &mut ledgers {
        ledger.spec.reservations.retain(|held| namespace.is_none_or(|wanted| held.namespace == wanted));
    }
    ledgers.retain(|ledger| !ledger.spec.reservations.is_empty());
    let readings = usage::read(cluster, &ledgers.iter().map(ResourceExt::name_any).collect_vec()).await;
    Ok((ledgers, readings))
}

async fn as_tenant(cluster: &Cluster, namespace: &str) -> Result<(Vec<GpuNode>, Readings)> {
    let (pods, webhook) =
        (pods(cluster, Some(namespace), label::RESERVATION).await?, Webhook::find(cluster).await);
    let (mut ledgers, mut readings) = (Vec::new(), Readings::default());
    for some in pods.chunks(MAX_OWN_PODS) {
        let uids = some.iter().filter_map(ResourceExt::uid).join(",");
        for OwnShares { ledger, usage } in webhook.get::<Vec<_>>(&format!("usage/{uids}")).await? {
            match usage {
                Some(usage) => readings.by_node.entry(ledger.name_any()).or_default().add(usage),
                None => readings
                    .notes
                    .push(format!("no usage from {}: its agent did not answer", ledger.name_any())),
            }
            ledgers.push(ledger);
        }
    }
    ledgers.sort_by_key(ResourceExt::name_any);
    Ok((ledgers, readings))
}
