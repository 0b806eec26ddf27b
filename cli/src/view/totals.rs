//! `top --by`: the shares of each namespace or owner, added up.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;
use vramshare_shared::{Mib, cluster::Quota};

use super::model::Holder;
use crate::{
    connection::{Cluster, list},
    output::{Page, age, cell},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    namespace: String,
    owner: Option<String>,
    pods: usize,
    booked_mib: Mib,
    /// `None` unless it is known for every pod that has started.
    used_mib: Option<Mib>,
    /// The namespace's.
    quota_mib: Option<Mib>,
    /// That of the oldest share.
    age_seconds: Option<u64>,
}

/// The lowest quota of GPU memory in each namespace that has one.
pub async fn quotas(cluster: &Cluster, namespace: Option<&str>) -> kube::Result<BTreeMap<String, Mib>> {
    let api = namespace.map_or_else(|| cluster.all(), |namespace| cluster.within(namespace));
    let quotas: Vec<ResourceQuota> = list(&api, ListParams::default(), |_| true).await?;
    let sizes = quotas.iter().filter_map(|quota| Some((quota.namespace()?, Quota::from(quota).gpu_mem()?)));
    Ok(sizes.into_grouping_map().min().into_iter().collect())
}

/// Each share comes with its owner, if they are to be told apart by that. The largest total is first.
pub fn add_up<'a>(
    shares: impl Iterator<Item = (&'a Holder, Option<&'a String>)>,
    quotas: &BTreeMap<String, Mib>,
) -> Vec<Total> {
    let groups = shares.map(|(share, owner)| ((&share.namespace, owner), share)).into_group_map();
    let total = |((namespace, owner), shares): ((&String, Option<&String>), Vec<&Holder>)| Total {
        namespace: namespace.clone(),
        owner: owner.cloned(),
        pods: shares.iter().unique_by(|share| &share.reservation).count(),
        booked_mib: shares.iter().map(|share| share.booked_mib).sum(),
        used_mib: shares.iter().filter(|share| share.name.is_some()).map(|share| share.used_mib).sum(),
        quota_mib: quotas.get(namespace).copied(),
        age_seconds: shares.iter().filter_map(|share| share.age_seconds).max(),
    };
    groups
        .into_iter()
        .map(total)
        .sorted_by_key(|it| (Reverse(it.booked_mib), it.namespace.clone(), it.owner.clone()))
        .collect()
}

pub fn render(totals: &[Total], page: &mut Page) {
    let has_owners = totals.iter().any(|total| total.owner.is_some());
    let mut header = vec!["NAMESPACE", "OWNER", ">PODS", ">BOOKED", ">USED", ">QUOTA", ">AGE"];
    header.retain(|name| has_owners || *name != "OWNER");
    let rows = totals.iter().map(|total| {
        let size = |size: Option<Mib>| size.map_or(cell("-"), cell);
        let figures = [
            cell(total.pods),
            cell(total.booked_mib),
            size(total.used_mib),
            size(total.quota_mib),
            cell(total.age_seconds.map_or("-".into(), age)),
        ];
        [cell(&total.namespace)].into_iter().chain(total.owner.as_ref().map(cell)).chain(figures).collect()
    });
    for line in page.table(&header, rows) {
        page.row(&line);
    }
}
