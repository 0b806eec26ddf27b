//! Telling pods and the node what happened, in Kubernetes events and the log.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tracing::{info, warn};
use vramshare_shared::{ledger::Reservation, text::shorten};

use crate::{node::Node, pods::LocalPod};

pub enum Subject<'a> {
    Node,
    Pod(&'a LocalPod),
    /// The pod that has started this reservation.
    Holder(&'a Reservation),
}

impl Node {
    /// Does not wait for the API server: the kubelet may be waiting for the caller.
    pub fn tell(&self, subject: Subject<'_>, type_: EventType, reason: &str, message: &str) {
        let (namespace, name, uid, reservation) = match subject {
            // The kubelet too gives a node's name as its UID, and `kubectl describe node` looks for that.
            Subject::Node => (None, self.name(), self.name(), None),
            Subject::Pod(pod) => (Some(&pod.namespace), &*pod.name, &*pod.uid, pod.id()),
            Subject::Holder(held) => {
                let Some(pod) = &held.pod else { return };
                (Some(&held.namespace), &*pod.name, &*pod.uid, Some(&*held.id))
            }
        };
        match type_ {
            EventType::Normal => info!(reservation, namespace, object = name, reason, "{message}"),
            EventType::Warning => warn!(reservation, namespace, object = name, reason, "{message}"),
        }
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(if namespace.is_some() { "Pod" } else { "Node" }.into()),
            namespace: namespace.cloned(),
            name: Some(name.to_owned()),
            uid: Some(uid.to_owned()),
            ..Default::default()
        };
        let note = Some(shorten(message, 1024));
        let event = Event { type_, reason: reason.to_owned(), note, action: "Share".into(), secondary: None };
        // A lasting Recorder would fold events that share a reason into one, and lose the later messages.
        let reporter =
            Reporter { controller: "vramshare-agent".into(), instance: Some(shorten(self.name(), 128)) };
        let recorder = Recorder::new(self.client.clone(), reporter);
        tokio::spawn(async move {
            if let Err(error) = recorder.publish(&event, &regarding).await {
                warn!(%error, "cannot record an event");
            }
        });
    }
}
