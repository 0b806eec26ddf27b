//! Telling pods and nodes what happened, in Kubernetes events and the log.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use tracing::{info, warn};
use vramshare_shared::{plan::Notice, text::shorten};

/// The object that an event is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// `None` for a node.
    namespace: Option<String>,
    name: String,
    uid: String,
    reservation: Option<String>,
}

impl Subject {
    pub fn pod(namespace: &str, name: &str, uid: &str, reservation: Option<&str>) -> Self {
        let (namespace, reservation) = (Some(namespace.to_owned()), reservation.map(String::from));
        Self { namespace, name: name.to_owned(), uid: uid.to_owned(), reservation }
    }

    /// The kubelet too gives a node's name as its UID, and `kubectl describe node` looks for that.
    pub fn node(name: &str) -> Self {
        Self { namespace: None, name: name.to_owned(), uid: name.to_owned(), reservation: None }
    }
}

#[derive(Clone)]
pub struct Events {
    client: Client,
    reporter: Reporter,
    action: &'static str,
}

impl Events {
    pub fn new(client: Client, controller: &str, instance: &str, action: &'static str) -> Self {
        let reporter = Reporter { controller: controller.into(), instance: Some(shorten(instance, 128)) };
        Self { client, reporter, action }
    }

    /// Logs at once. The future records the event, and can be spawned; a failure is only logged.
    pub fn publish(&self, subject: Subject, notice: Notice) -> impl Future<Output = ()> + use<> {
        let (Subject { namespace, name, uid, reservation }, Notice { is_warning, reason, message }) =
            (subject, notice);
        let pod = namespace.as_ref().map(|_| &name);
        match is_warning {
            true => warn!(reservation, namespace, pod, object = name, reason, "{message}"),
            false => info!(reservation, namespace, pod, object = name, reason, "{message}"),
        }
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(if namespace.is_some() { "Pod" } else { "Node" }.into()),
            namespace,
            name: Some(name),
            uid: Some(uid),
            ..Default::default()
        };
        let type_ = if is_warning { EventType::Warning } else { EventType::Normal };
        let note = Some(shorten(&message, 1024));
        let event = Event { type_, reason, note, action: self.action.into(), secondary: None };
        // A lasting Recorder would fold events that share a reason into one, and lose the later messages.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        async move {
            if let Err(error) = recorder.publish(&event, &regarding).await {
                warn!(%error, "cannot record an event");
            }
        }
    }
}
