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

/// A suggested request is the peak and a tenth, rounded up to this.
const STEP_MIB: u64 = 256;
/// A pod that is younger may not have done its real work yet.
const YOUNG_SECONDS: u64 = 3600;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    namespace: String,
    owner: Option<String>,
    pods: usize,
    booked_mib: Mib,
    /// `None` unless it is known for every pod that has started.
    used_mib: Option<Mib>,
    loan_mib: Mib,
    /// For an owner: the most that any of its pods has used of a card, the request that this suggests, and what that would
    /// free in all.
    peak_mib: Option<Mib>,
    suggested_mib: Option<Mib>,
    frees_mib: Option<Mib>,
    /// The namespace's.
    quota_mib: Option<Mib>,
    #[serde(skip)]
    has_guarantee: bool,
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

fn peak(shares: &[&Holder]) -> Option<Mib> {
    shares.iter().filter_map(|share| share.peak_mib).max().filter(|peak| !peak.is_zero())
}

/// The peak of a pod that has been refused memory says too little of what it wants.
fn suggest(shares: &[&Holder]) -> Option<Mib> {
    let was_refused = shares.iter().any(|share| share.refused_allocations > Some(0));
    let peak = peak(shares).filter(|_| !was_refused)?.get();
    Some(Mib::new((peak + peak / 10).next_multiple_of(STEP_MIB)))
}

/// Each share comes with its owner, if they are to be told apart by that. The largest total is first.
pub fn add_up<'a>(
    shares: impl Iterator<Item = (&'a Holder, Option<&'a String>)>,
    quotas: &BTreeMap<String, Mib>,
) -> Vec<Total> {
    let groups = shares.map(|(share, owner)| ((&share.namespace, owner), share)).into_group_map();
    let total = |((namespace, owner), shares): ((&String, Option<&String>), Vec<&Holder>)| {
        let suggested_mib = owner.and(suggest(&shares));
        Total {
            namespace: namespace.clone(),
            owner: owner.cloned(),
            pods: shares.iter().unique_by(|share| &share.reservation).count(),
            booked_mib: shares.iter().map(|share| share.booked_mib).sum(),
            used_mib: shares.iter().filter(|share| share.name.is_some()).map(|share| share.used_mib).sum(),
            loan_mib: shares.iter().map(|share| share.loan_mib).sum(),
            peak_mib: owner.and(peak(&shares)),
            suggested_mib,
            frees_mib: suggested_mib.map(|size| shares.iter().map(|share| share.booked_mib - size).sum()),
            quota_mib: quotas.get(namespace).copied(),
            has_guarantee: shares.iter().any(|share| share.compute.guarantee.is_some()),
            age_seconds: shares.iter().filter_map(|share| share.age_seconds).max(),
        }
    };
    groups
        .into_iter()
        .map(total)
        .sorted_by_key(|it| (Reverse(it.booked_mib), it.namespace.clone(), it.owner.clone()))
        .collect()
}

pub fn render(totals: &[Total], page: &mut Page) {
    let header = [
        "NAMESPACE",
        "OWNER",
        ">PODS",
        ">BOOKED",
        ">LOAN",
        ">USED",
        ">QUOTA",
        ">PEAK",
        ">SUGGESTED",
        ">FREES",
        ">AGE",
    ];
    let is_shown = header.map(|name| match name {
        "OWNER" => totals.iter().any(|total| total.owner.is_some()),
        ">LOAN" => totals.iter().any(|total| !total.loan_mib.is_zero()),
        ">PEAK" | ">SUGGESTED" | ">FREES" => totals.iter().any(|total| total.peak_mib.is_some()),
        _ => true,
    });
    fn shown<T>(all: impl IntoIterator<Item = T>, is_shown: &[bool]) -> Vec<T> {
        all.into_iter().zip(is_shown).filter_map(|(it, is_shown)| is_shown.then_some(it)).collect()
    }
    let rows = totals.iter().map(|total| {
        let size = |size: Option<Mib>| size.map_or(cell("-"), cell);
        let cells = [
            cell(&total.namespace),
            cell(total.owner.as_deref().unwrap_or_default()),
            cell(total.pods),
            cell(total.booked_mib),
            cell(total.loan_mib),
            size(total.used_mib),
            size(total.quota_mib),
            size(total.peak_mib),
            size(total.suggested_mib),
            size(total.frees_mib),
            cell(total.age_seconds.map_or("-".into(), age)),
        ];
        shown(cells, &is_shown)
    });
    for line in page.table(&shown(header, &is_shown), rows) {
        page.row(&line);
    }
    if totals.iter().any(|total| total.has_guarantee && total.quota_mib.is_some()) {
        page.notes(&[
            "a quota also counts guarantees of compute; `kubectl get quota` shows what it has counted".into(),
        ]);
    }
    if totals.iter().any(|total| total.suggested_mib.is_some() && total.age_seconds < Some(YOUNG_SECONDS)) {
        page.notes(&["a suggestion for pods that have run for less than an hour may be too low".into()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_sized_by_its_hungriest_pod_unless_one_was_refused() {
        let share = |(id, peak, refused): (&str, u64, u64)| Holder {
            reservation: id.into(),
            booked_mib: Mib::gib(10),
            peak_mib: Some(Mib::new(peak)),
            refused_allocations: Some(refused),
            ..Default::default()
        };
        let advice = |pods: [(&str, u64, u64); 2]| {
            let (shares, owner) = (pods.map(share), "Deployment/web".to_owned());
            let total = add_up(shares.iter().map(|share| (share, Some(&owner))), &BTreeMap::new()).remove(0);
            total.suggested_mib.zip(total.frees_mib)
        };
        assert_eq!(advice([("a", 900, 0), ("b", 1800, 0)]), Some((Mib::gib(2), Mib::gib(16))));
        assert_eq!([advice([("a", 900, 1), ("b", 1800, 0)]), advice([("a", 0, 0), ("b", 0, 0)])], [None; 2]);
    }
}
