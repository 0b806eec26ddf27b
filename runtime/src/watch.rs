//! Following one kind of object, for ever. No object can fail the list or the watch.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use tracing::{Instrument, info_span, warn};
use vramshare_shared::api::Decoded;

use crate::Backoff;

/// The watch has failed, and will be tried again.
pub struct Interrupted;

/// Which objects to follow.
#[derive(Clone, Copy)]
pub enum Selector<'a> {
    All,
    Fields(&'a str),
    Labels(&'a str),
}

/// Small pages bound the memory of a list.
pub async fn watch<K>(
    api: Api<Decoded<K>>,
    selector: Selector<'_>,
    page_size: u32,
    mut receive: impl FnMut(Result<Event<Decoded<K>>, Interrupted>),
) where
    K: Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned + Send + 'static,
{
    // A short timeout bounds how long a dead connection goes unnoticed.
    let config = Config::default().page_size(page_size).timeout(60);
    let config = match selector {
        Selector::All => config,
        Selector::Fields(fields) => config.fields(fields),
        Selector::Labels(labels) => config.labels(labels),
    };
    let mut events = pin!(watcher(api, config));
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(6));
    let follow = async {
        while let Some(event) = events.next().await {
            match event {
                // Sent before every try at a list, so it says nothing of the API server.
                Ok(Event::Init) => receive(Ok(Event::Init)),
                Ok(event) => {
                    backoff.succeed();
                    if let Event::Apply(read) | Event::InitApply(read) = &event
                        && let Some(problem) = &read.problem
                    {
                        warn!(
                            namespace = read.namespace(),
                            name = read.name_any(),
                            problem,
                            "cannot read all of an object"
                        );
                    }
                    receive(Ok(event));
                }
                Err(error) => {
                    if backoff.is_worth_logging() {
                        warn!(%error, "cannot watch; retrying");
                    }
                    receive(Err(Interrupted));
                    tokio::time::sleep(backoff.fail()).await;
                }
            }
        }
    };
    follow.instrument(info_span!("watch", kind = %K::kind(&()))).await;
}
