//! The webhook's view of the cluster, built again from the API: its index and its settings.

use std::{cell::RefCell, fmt::Debug};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, PodTemplateSpec, Toleration},
    storage::v1::StorageClass,
};
use kube::{Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use vramshare_shared::{
    Settings,
    cluster::{Cluster as Index, PodFacts},
    request::Spellings,
};

use crate::{
    connection::{Cluster, list},
    failure::describe,
    install, view,
};

#[derive(Default)]
pub struct World {
    pub index: Index,
    pub settings: Settings,
    /// Those that the webhook adds to sharing pods.
    pub tolerations: Vec<Toleration>,
    pub knows_volumes: bool,
    /// What could not be read, and how that bears on the answer.
    pub notes: Vec<String>,
}

impl World {
    /// Only the ledgers and the nodes are indispensable.
    pub async fn read(cluster: &Cluster, with_volumes: bool) -> Result<Self> {
        let mut world = Self::default();
        let index = &mut world.index;
        view::ledgers(cluster).await?.into_iter().for_each(|ledger| index.apply_ledger(ledger));
        each(cluster, |node: &Node| index.apply_node(node)).await?;
        let mut note = |read: Result<()>, effect: &str| {
            world.notes.extend(read.err().map(|error| format!("{effect}: {}", describe(&error))));
        };

        let pods = each(cluster, |pod: &Pod| index.apply_pod(PodFacts::of(pod))).await;
        note(pods, "other pods' CPU, ports and affinity are not counted");
        let labels =
            |space: &Namespace| drop(index.namespaces.insert(space.name_any(), space.labels().clone()));
        note(each(cluster, labels).await, "the namespace is taken to have opted in");
        if with_volumes {
            let read = read_volumes(cluster, index).await;
            world.knows_volumes = read.is_ok();
            note(read, "volumes are not considered");
        }
        let installed = read_settings(cluster).await.map(|found| (world.settings, world.tolerations) = found);
        note(installed, "the chart's default settings are assumed");
        Ok(world)
    }
}

/// Visits every object of a kind, and keeps none.
async fn each<K>(cluster: &Cluster, visit: impl FnMut(&K)) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let visit = RefCell::new(visit);
    let keep = |object: &K| {
        visit.borrow_mut()(object);
        false
    };
    let listed = list(&cluster.all(), ListParams::default(), keep).await;
    listed.map(drop).with_context(|| format!("cannot list {}", K::plural(&())))
}

async fn read_volumes(cluster: &Cluster, index: &mut Index) -> Result<()> {
    let volumes = &mut index.volumes;
    each(cluster, |claim: &PersistentVolumeClaim| {
        volumes
            .claims
            .insert(format!("{}/{}", claim.namespace().unwrap_or_default(), claim.name_any()), claim.into());
    })
    .await?;
    each(cluster, |volume: &PersistentVolume| drop(volumes.volumes.insert(volume.name_any(), volume.into())))
        .await?;
    each(cluster, |class: &StorageClass| drop(volumes.classes.insert(class.name_any(), class.into()))).await
}

async fn read_settings(cluster: &Cluster) -> Result<(Settings, Vec<Toleration>)> {
    let namespace = install::find_namespace(cluster).await;
    let webhook = cluster.within::<Deployment>(&namespace).get(install::WEBHOOK).await?;
    settings_of(&webhook.spec.unwrap_or_default().template)
}

fn settings_of(webhook: &PodTemplateSpec) -> Result<(Settings, Vec<Toleration>)> {
    fn parsed<T: std::str::FromStr>(webhook: &PodTemplateSpec, name: &str) -> Result<Option<T>> {
        let parse =
            |text: &str| text.parse().map_err(|_| anyhow!("cannot read the webhook's --{name}={text}"));
        install::flag(webhook, name).map(parse).transpose()
    }
    let flag = |name| install::flag(webhook, name);
    let settings = Settings {
        spellings: Spellings {
            aliyun_unit: parsed(webhook, "aliyun-unit")?.unwrap_or_default(),
            hami: flag("read-hami").is_some(),
            kai: flag("read-kai").is_some(),
        },
        policy: parsed(webhook, "policy")?.unwrap_or_default(),
        strict: flag("placement") == Some("strict"),
        largest_card: parsed(webhook, "largest-card")?,
        evict: flag("enforcement") == Some("evict"),
    };
    let tolerations = serde_json::from_str(flag("tolerations").unwrap_or("[]"));
    Ok((settings, tolerations.context("cannot read the webhook's --tolerations")?))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use vramshare_shared::{Mib, Unit, request::Policy};

    use super::*;

    #[test]
    fn the_webhooks_arguments_give_its_settings() {
        let tolerations = r#"--tolerations=[{"key":"gpu","operator":"Exists"}]"#;
        let args = ["--aliyun-unit=MiB", "--policy=spread", "--largest-card=80Gi", "--read-kai", tolerations];
        let webhook =
            from_value(json!({"spec": {"containers": [{"name": "webhook", "args": args}]}})).unwrap();
        let (Settings { spellings, policy, largest_card, .. }, tolerations) = settings_of(&webhook).unwrap();
        assert_eq!((spellings.aliyun_unit, spellings.hami, spellings.kai), (Unit::MiB, false, true));
        assert_eq!((policy, largest_card), (Policy::Spread, Some(Mib::gib(80))));
        assert_eq!(tolerations[0].key.as_deref(), Some("gpu"));
    }
}
