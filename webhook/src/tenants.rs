//! Answering tenants from objects and programs that they may not read.
//!
//! The API server's service proxy does not pass on who is asking. So a question names the UIDs of some pods or of a
//! namespace, which only those know who may read them, and the answer has nothing of any other.

use std::{sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures::{StreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};
use vramshare_shared::{
    Settings,
    cluster::PodFacts,
    explain::{Answer, NamespaceRoom, Question, World},
    usage::{MAX_OWN_PODS, NodeUsage, OwnShares},
};

use crate::cache::Cache;

const AT_ONCE: usize = 32;
const PER_AGENT: Duration = Duration::from_secs(4);

type Refusal = (StatusCode, String);

pub struct Tenants {
    pub client: Client,
    pub cache: Arc<Cache>,
    /// Where the agents run, and their port.
    pub namespace: String,
    pub agent_port: u16,
    pub settings: Settings,
    pub turn: Arc<Mutex<()>>,
}

impl Tenants {
    pub async fn room(&self, namespace: String, uid: &str) -> Result<NamespaceRoom, Refusal> {
        self.work_out(namespace, uid, |world, namespace| {
            NamespaceRoom::of(&world.index, namespace, Timestamp::now())
        })
        .await
    }

    pub async fn explain(
        &self,
        namespace: String,
        uid: &str,
        question: Question,
    ) -> Result<Vec<Answer>, Refusal> {
        question.excess().map_or(Ok(()), |excess| Err((StatusCode::PAYLOAD_TOO_LARGE, excess)))?;
        self.work_out(namespace, uid, |world, namespace| {
            world.answer(question.within(namespace), Timestamp::now())
        })
        .await
    }

    /// On a copy of the index, and one question at a time, so that admission is not held up.
    async fn work_out<T: Send + 'static>(
        &self,
        namespace: String,
        uid: &str,
        work: impl FnOnce(World, &str) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let failed = |error: &dyn std::fmt::Display| (StatusCode::SERVICE_UNAVAILABLE, error.to_string());
        let is_known = self.cache.read(|cluster| cluster.namespace(&namespace).is_some());
        let live = match is_known {
            true => Api::<Namespace>::all(self.client.clone())
                .get_metadata_opt(&namespace)
                .await
                .map_err(|it| failed(&it))?,
            false => None,
        };
        if live.is_none_or(|live| live.metadata.uid.as_deref() != Some(uid)) {
            return Err((StatusCode::NOT_FOUND, "no namespace has that name and UID".into()));
        }
        let turn = self.turn.clone().lock_owned().await;
        let (index, tenant) = (self.cache.read(Clone::clone), Some(namespace.clone()));
        let world = World { index, settings: self.settings.clone(), tenant };
        spawn_blocking(move || (work(world, &namespace), turn).0).await.map_err(|it| failed(&it))
    }

    /// `uids` have commas between them.
    pub async fn shares(&self, uids: &str) -> Vec<OwnShares> {
        let is_agent = |pod: &&Arc<PodFacts>| {
            pod.namespace == self.namespace
                && pod.labels.get("app.kubernetes.io/component").is_some_and(|it| it == "agent")
        };
        let nodes: Vec<_> = self.cache.read(|cluster| {
            let ids = uids.split(',').take(MAX_OWN_PODS).filter_map(|uid| cluster.pods().get(uid)?.id());
            let by_node =
                ids.filter_map(|id| Some((cluster.holders(id).first()?, id.to_owned()))).into_group_map();
            let about = |(name, ids): (&String, _)| {
                let node = cluster.node(name)?;
                Some((
                    name.clone(),
                    node.spec()?.clone(),
                    ids,
                    node.bound.values().find(is_agent).map(|pod| pod.name.clone()),
                ))
            };
            by_node.into_iter().filter_map(about).collect()
        });
        let answers =
            stream::iter(nodes).map(|(node, spec, ids, agent): (String, _, Vec<String>, _)| async move {
                OwnShares::of(&node, &spec, &ids, self.ask(agent).await)
            });
        answers.buffer_unordered(AT_ONCE).collect().await
    }

    async fn ask(&self, agent: Option<String>) -> Option<NodeUsage> {
        let url =
            format!("/api/v1/namespaces/{}/pods/{}:{}/proxy/usage", self.namespace, agent?, self.agent_port);
        timeout(PER_AGENT, self.client.request(http::Request::get(url).body(Vec::new()).ok()?))
            .await
            .ok()?
            .ok()
    }
}
