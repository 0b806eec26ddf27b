//! Asking the webhook, for a user who may not read the whole cluster.
//!
//! The API server's service proxy does not pass on who is asking. So a question names the UIDs of the objects that it is
//! about, which only those know who may read them.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use vramshare_shared::explain::{Answer, NamespaceRoom, Question};

use crate::{connection::Cluster, install};

pub struct Webhook<'a> {
    cluster: &'a Cluster,
    url: String,
}

impl<'a> Webhook<'a> {
    pub async fn find(cluster: &'a Cluster) -> Self {
        let home = install::find_namespace(cluster).await;
        Self {
            cluster,
            url: format!("/api/v1/namespaces/{home}/services/https:{}:https/proxy", install::WEBHOOK),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.ask(http::Method::GET, path, Vec::new()).await
    }

    pub async fn room(&self, namespace: &str) -> Result<NamespaceRoom> {
        self.get(&format!("{}/room", self.path_of(namespace).await?)).await
    }

    pub async fn explain(&self, question: &Question) -> Result<Vec<Answer>> {
        let mut answers = Vec::new();
        for namespace in question.asked_namespaces() {
            let (path, part) = (self.path_of(&namespace).await?, question.clone().within(&namespace));
            part.excess().map_or(Ok(()), |excess| Err(anyhow::anyhow!(excess)))?;
            let more: Vec<Answer> =
                self.ask(http::Method::PUT, &format!("{path}/explain"), serde_json::to_vec(&part)?).await?;
            answers.extend(more);
        }
        Ok(answers)
    }

    async fn path_of(&self, namespace: &str) -> Result<String> {
        let object = self.cluster.all::<Namespace>().get(namespace).await;
        let object =
            object.with_context(|| format!("cannot read namespace {namespace} (-n names another)"))?;
        Ok(format!("namespaces/{namespace}/{}", object.uid().unwrap_or_default()))
    }

    async fn ask<T: DeserializeOwned>(&self, method: http::Method, path: &str, body: Vec<u8>) -> Result<T> {
        let request = http::Request::builder().method(method).uri(format!("{}/{path}", self.url));
        let answer =
            self.cluster.client.request(request.header("content-type", "application/json").body(body)?).await;
        answer.context("cannot ask the webhook, which answers tenants if the chart's tenantUsage is true")
    }
}
