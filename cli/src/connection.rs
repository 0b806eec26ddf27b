//! Finds the cluster as kubectl does. Exec plugins (EKS, AKS, GKE) and OIDC logins come with the kubeconfig.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ListMeta};
use kube::{
    Api, Client, Config, Resource,
    api::{GetParams, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use vramshare_shared::api::Decoded;

/// Objects in one answer, as kubectl has it.
const PAGE: u32 = 500;

#[derive(clap::Args, Debug, Default)]
#[group(id = "connection")]
#[command(next_help_heading = "Cluster")]
pub struct Options {
    /// The kubeconfig file [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,

    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = parse_name)]
    pub namespace: Option<String>,

    /// All namespaces, whatever -n says
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,

    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    pub impersonate: Option<String>,

    /// Act as a member of this group; may be repeated
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "impersonate")]
    pub impersonate_groups: Vec<String>,

    /// How long to wait for the API server, such as 30s; 0 waits for ever
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_timeout)]
    pub request_timeout: Option<Duration>,
}

/// A cluster, and the namespaces that the user means.
#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// From `-n`, or else the context.
    pub namespace: String,
    pub all_namespaces: bool,
}

impl Options {
    pub async fn connect(&self) -> Result<Cluster> {
        self.connect_with(self.config().await?)
    }

    /// kube would repeat a request that a disruption budget refuses, for minutes and without a word.
    pub async fn connect_without_retries(&self) -> Result<Cluster> {
        let mut config = self.config().await?;
        config.default_retry = false;
        self.connect_with(config)
    }

    fn connect_with(&self, mut config: Config) -> Result<Cluster> {
        config.connect_timeout = Some(Duration::from_secs(10));
        if let Some(timeout) = self.request_timeout {
            config.read_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        }
        if self.impersonate.is_some() {
            config.auth_info.impersonate = self.impersonate.clone();
            config.auth_info.impersonate_groups = Some(self.impersonate_groups.clone());
        }
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let login = match config.auth_info.exec.as_ref().and_then(|exec| exec.command.as_ref()) {
            Some(command) => format!("cannot log in with `{command}`, which the kubeconfig names"),
            None => format!("cannot set up a connection to {}", config.cluster_url),
        };
        let client = Client::try_from(config).context(login)?;
        Ok(Cluster { client, namespace, all_namespaces: self.all_namespaces })
    }

    async fn config(&self) -> Result<Config> {
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let is_chosen = self.kubeconfig.is_some()
            || self.context.is_some()
            || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        // In a pod, and only when nothing points elsewhere: a mistyped path must not reach another cluster.
        if kubeconfig.is_err()
            && !is_chosen
            && let Ok(config) = Config::incluster()
        {
            return Ok(config);
        }
        let kubeconfig = kubeconfig.context("no usable kubeconfig (set KUBECONFIG or pass --kubeconfig)")?;
        let names: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect();
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        match self.context.as_deref().or(kubeconfig.current_context.as_deref()) {
            Some(name) if names.contains(&name) => {}
            None | Some("") => {
                bail!("the kubeconfig has no current context; pass --context (it has: {known})")
            }
            Some(name) => bail!("the kubeconfig has no context `{name}` (it has: {known})"),
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")
    }
}

impl Cluster {
    /// Objects of a kind throughout the cluster.
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }
}

/// `None` if there is no such object. A field that cannot be read is left out.
pub async fn get<K: Listed>(api: &Api<K>, name: &str) -> kube::Result<Option<K>> {
    let request = Request::new(api.resource_url()).get(name, &GetParams::default());
    match api.clone().into_client().request::<Decoded<K>>(request.map_err(kube::Error::BuildRequest)?).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        read => read.map(|read| Some(read.object)),
    }
}

/// The objects of this name, in any namespace.
pub async fn list_named<K: Listed>(cluster: &Cluster, name: &str) -> kube::Result<Vec<K>> {
    list(&cluster.all(), ListParams::default().fields(&format!("metadata.name={name}")), |_| true).await
}

/// Lists page by page and drops what `keep` refuses, so that a large cluster's pods need not fit in memory. A field that
/// cannot be read is left out.
pub async fn list<K: Listed>(
    api: &Api<K>,
    params: ListParams,
    keep: impl Fn(&K) -> bool,
) -> kube::Result<Vec<K>> {
    Ok(list_decoded(api, params, keep).await?.into_iter().map(|read| read.object).collect())
}

/// As [`list`], with what could not be read of each object.
pub async fn list_decoded<K: Listed>(
    api: &Api<K>,
    params: ListParams,
    keep: impl Fn(&K) -> bool,
) -> kube::Result<Vec<Decoded<K>>> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: ListMeta,
        #[serde(borrow)]
        items: Option<Vec<&'a RawValue>>,
    }
    // A task of its own, so that the API server makes the next page while this one is read.
    let fetch = |continue_token| {
        let params = ListParams { continue_token, ..params.clone().limit(PAGE) };
        let (client, request) = (api.clone().into_client(), Request::new(api.resource_url()).list(&params));
        tokio::spawn(async move { client.request_text(request.map_err(kube::Error::BuildRequest)?).await })
    };
    let (mut next, mut kept) = (Some(fetch(None)), Vec::new());
    while let Some(fetched) = next {
        let text = fetched.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
        let page: Page = serde_json::from_str(&text).map_err(kube::Error::SerdeError)?;
        next = page.metadata.continue_.filter(|token| !token.is_empty()).map(|token| fetch(Some(token)));
        for item in page.items.into_iter().flatten() {
            let read: Decoded<K> = serde_json::from_str(item.get()).map_err(kube::Error::SerdeError)?;
            kept.extend(keep(&read.object).then_some(read));
        }
    }
    Ok(kept)
}

pub trait Listed: Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned> Listed for K {}

/// Names become parts of URLs, so anything that Kubernetes would never accept stops here.
pub fn parse_name(text: &str) -> Result<String, String> {
    let is_inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_inner) {
        Ok(text.to_owned())
    } else {
        Err("a name has only lower-case letters, digits, '-' and '.'".to_owned())
    }
}

/// As in kubectl, a bare number is seconds.
pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let parsed = text.parse().ok().map(Duration::from_secs).or_else(with_unit);
    let sane = parsed.filter(|timeout: &Duration| timeout.as_secs() <= u64::from(u32::MAX));
    sane.ok_or_else(|| "give a duration such as 30s or 2m".to_owned())
}
