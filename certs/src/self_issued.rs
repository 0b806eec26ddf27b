//! Keeps the self-issued Secret, the `caBundle` and the served pair in step.
//!
//! Every replica runs the same loop, and every write is a compare-and-swap, so none has to lead. A change
//! travels in one direction: into the Secret, from there into the `caBundle`, and only once API servers
//! have had time to load that, into handshakes.

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
    serde::de::DeserializeOwned,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use vramshare_shared::api::Decoded;

use crate::{
    Certificates, Error, Options, SETTLE, START_TIMEOUT,
    pair::{Pair, Pem},
    renewal::{Schedule, Step},
    served,
};

const MANAGER: &str = "vramshare-webhook";
const RETRY: Duration = Duration::from_secs(1);
/// Watches report changes at once. This only bounds the harm of a watch that has gone quiet.
const RESYNC: Duration = Duration::from_secs(60);

pub async fn start(
    options: Options,
    client: Client,
    namespace: &str,
    host: String,
) -> Result<Certificates, Error> {
    let mut keeper = Keeper {
        secrets: Api::namespaced(client.clone(), namespace),
        configurations: Api::all(client),
        schedule: Schedule { host, lifetime: options.tls_lifetime },
        options,
        trusted_since: None,
    };
    let deadline = Instant::now() + START_TIMEOUT;
    let first = loop {
        match keeper.sync().await {
            Ok(Progress::Serve { pair, .. }) => break pair,
            Ok(Progress::Again(wait)) => sleep(wait).await,
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "waiting for a certificate");
                sleep(RETRY).await;
            }
        }
    };
    let (certificates, served) = Certificates::new(first)?;
    tokio::spawn(async move {
        let mut changes = stream::select(
            changes(keeper.secrets.clone(), &keeper.options.tls_secret).boxed(),
            changes(keeper.configurations.clone(), &keeper.options.webhook_configuration).boxed(),
        );
        while !served.is_closed() {
            let wait = match keeper.sync().await {
                Ok(Progress::Serve { pair, good_for }) => {
                    served::replace(&served, pair);
                    good_for.min(RESYNC)
                }
                Ok(Progress::Again(wait)) => wait,
                Err(error) => {
                    tracing::warn!(%error, "keeping the last good certificate");
                    RETRY
                }
            };
            let _ = timeout(wait, changes.next()).await;
        }
    });
    Ok(certificates)
}

enum Progress {
    Serve { pair: Pair, good_for: Duration },
    Again(Duration),
}

struct Keeper {
    secrets: Api<Decoded<Secret>>,
    configurations: Api<Decoded<MutatingWebhookConfiguration>>,
    options: Options,
    schedule: Schedule,
    /// The newest pair, and since when this replica has known the `caBundle` to cover it.
    trusted_since: Option<(Pair, Instant)>,
}

impl Keeper {
    async fn sync(&mut self) -> Result<Progress, Error> {
        match self.step().await {
            Err(Error::Api { reason, .. }) if matches!(&*reason, kube::Error::Api(s) if s.code == 409) => {
                // Another replica got there first; what it wrote is as good as ours.
                Ok(Progress::Again(Duration::from_millis(100)))
            }
            other => other,
        }
    }

    async fn step(&mut self) -> Result<Progress, Error> {
        // Read before the Secret: its resourceVersion then stops us from writing back an older bundle.
        let name = &self.options.webhook_configuration;
        let configuration = self.configurations.get_opt(name).await;
        let configuration =
            configuration.map_err(failed(format!("read MutatingWebhookConfiguration {name}")))?;
        let configuration = configuration.map(|read| read.object);
        let secret = self.read_secret().await?.object;
        let stored = contents(&secret);

        let trusted = configuration.iter().flat_map(bundles).find(|bundle| !bundle.is_empty());
        let now = Timestamp::now();
        let (pair, until, overlapping) =
            match self.schedule.next(&stored, trusted.unwrap_or_default(), now)? {
                Step::Keep { pair, until, overlapping } => (pair, until, overlapping),
                Step::Write { pem, why } => {
                    self.write_secret(secret, pem).await?;
                    tracing::info!(secret = self.options.tls_secret, why, "rewrote the certificate's Secret");
                    return Ok(Progress::Again(Duration::ZERO));
                }
            };
        if let Some(configuration) = &configuration {
            self.publish(configuration, &stored.authorities).await?;
        }

        let since = match &self.trusted_since {
            Some((known, since)) if known.is_same(&pair) => *since,
            _ => self.trusted_since.insert((pair.clone(), Instant::now())).1,
        };
        // With no earlier CA there is no working pair to hold on to in the meantime.
        if overlapping && since.elapsed() < SETTLE {
            return Ok(Progress::Again(SETTLE.saturating_sub(since.elapsed())));
        }
        Ok(Progress::Serve { pair, good_for: until.duration_since(now).unsigned_abs() })
    }

    async fn read_secret(&self) -> Result<Decoded<Secret>, Error> {
        let name = &self.options.tls_secret;
        if let Some(secret) =
            self.secrets.get_opt(name).await.map_err(failed(format!("read Secret {name}")))?
        {
            return Ok(secret);
        }
        // An apply, unlike a plain create, can be granted for one name. Being empty, it overwrites nothing.
        let empty = Patch::Apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}));
        let created = self.secrets.patch(name, &PatchParams::apply(MANAGER), &empty).await;
        created.map_err(failed(format!("create Secret {name}")))
    }

    async fn write_secret(&self, mut secret: Secret, pem: Pem) -> Result<(), Error> {
        let entries = [(Pem::CHAIN, pem.chain), (Pem::KEY, pem.key), (Pem::AUTHORITIES, pem.authorities)];
        secret.data = Some(entries.map(|(key, value)| (key.to_owned(), ByteString(value))).into());
        let name = &self.options.tls_secret;
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), ..PostParams::default() };
        self.secrets
            .replace(name, &params, &secret.into())
            .await
            .map_err(failed(format!("update Secret {name}")))?;
        Ok(())
    }

    /// Touches the `caBundle`s alone: Helm, and on AKS the platform, own the other fields.
    async fn publish(
        &self,
        configuration: &MutatingWebhookConfiguration,
        bundle: &[u8],
    ) -> Result<(), Error> {
        if bundles(configuration).all(|present| present == bundle) {
            return Ok(());
        }
        let bundle = ByteString(bundle.to_vec());
        let webhooks: Vec<_> = (configuration.webhooks.iter().flatten())
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
            .collect();
        let patch =
            json!({"metadata": {"resourceVersion": configuration.resource_version()}, "webhooks": webhooks});
        let name = &self.options.webhook_configuration;
        let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() };
        let patched = self.configurations.patch(name, &params, &Patch::Strategic(patch)).await;
        patched.map_err(failed(format!("set the caBundle of MutatingWebhookConfiguration {name}")))?;
        tracing::info!(configuration = name, "set the caBundle");
        Ok(())
    }
}

fn contents(secret: &Secret) -> Pem {
    let entry = |key| secret.data.as_ref().and_then(|data| data.get(key)).cloned().unwrap_or_default().0;
    Pem { chain: entry(Pem::CHAIN), key: entry(Pem::KEY), authorities: entry(Pem::AUTHORITIES) }
}

fn bundles(configuration: &MutatingWebhookConfiguration) -> impl Iterator<Item = &[u8]> {
    (configuration.webhooks.iter().flatten())
        .map(|webhook| webhook.client_config.ca_bundle.as_ref().map_or(&[][..], |bundle| &bundle.0))
}

/// Yields whenever the named object may have changed.
fn changes<K>(api: Api<K>, name: &str) -> impl Stream<Item = ()> + Send + use<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let only_ours = watcher::Config::default().fields(&format!("metadata.name={name}"));
    watcher(api, only_ours).default_backoff().map(drop)
}

fn failed(action: String) -> impl FnOnce(kube::Error) -> Error {
    |reason| Error::Api { action, reason: Box::new(reason) }
}
