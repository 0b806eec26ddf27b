//! The last look before a sharing pod is bound. A pod that the kubelet rejects is Failed for good, while one whose
//! bind is denied is simply tried again.
//!
//! The scheduler can be wrong about a node. It does not know that a kubelet is down, and after an outage of the API server
//! its copy of the Node can be a minute old.

use jiff::Timestamp;

use super::timing::TAKING_ON;
use crate::{
    api::{AgentState, Amount, Request},
    cluster::{Cluster, NodeState, PodFacts},
    names::{label, resource},
    placement::Reason,
    request::Denial,
    text::quote,
};

/// One more can join them for each further replica, if all decide at once.
pub const ON_THEIR_WAY: usize = 4;

/// Why the pod with this UID would fail on the node now. A pod or a ledger that the index lacks is left to the agent,
/// unless that has gone with its node.
pub fn deny_binding(cluster: &Cluster, uid: &str, node: &str, now: Timestamp) -> Option<Denial> {
    let gone = || Denial(format!("node {} is gone; the scheduler will try again", quote(node)));
    let Some(pod) = cluster.pods().get(uid) else {
        return cluster
            .node(node)
            .filter(|node| node.ledger.is_some() && node.facts.is_none())
            .map(|_| gone());
    };
    let Some(sharing) = &pod.sharing else { return deny_unticketed(cluster.node(node)?, pod) };
    let Some((node, facts)) = cluster.node(node).and_then(|node| Some((node, node.facts.as_ref()?))) else {
        return Some(gone());
    };
    let spec = node.spec()?;
    // An agent that is stopping, or about to register other cards, still serves the pods that are on their way.
    let is_draining = spec.agent.registered_at.is_some()
        && matches!(spec.agent.state, AgentState::Starting | AgentState::Stopped);
    let is_awaited = spec.reservation(&sharing.id).is_some_and(|held| !held.is_withdrawn());
    let constraints = pod.unbound().map(|unbound| &unbound.constraints);
    let cause = if !facts.has_plugin {
        Reason::NoAgent.to_string()
    } else if facts.cordoned && constraints.is_some_and(|pod| !pod.tolerates_cordon()) {
        Reason::Cordoned.to_string()
    } else if let Some(taint) = constraints.and_then(|pod| pod.barred_by(&facts.taints)) {
        Reason::Taint(taint.key.clone()).to_string()
    } else if spec.agent.state != AgentState::Serving && !(is_draining && is_awaited) {
        Reason::Agent(spec.agent.state).to_string()
    } else if node.is_resting(now) {
        Reason::Resting.to_string()
    } else if spec.reservation(&sharing.id).is_none() {
        "the pod has no reservation there".into()
    } else {
        return None;
    };
    Some(Denial(format!(
        "node {} cannot start the pod now: {cause}; the scheduler will try again",
        node.name
    )))
}

/// Why a pod should not be sent to a node just yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crowding {
    /// The kubelet is taking on the pods before it, so its bind can wait for its turn.
    Passing,
    /// The kubelet is not, or the pod is about to lose its place.
    Lasting,
}

impl Crowding {
    /// If an agent or its kubelet dies, every pod on its way there fails, so only a few are sent at once. `sent` are the UIDs
    /// of pods whose binds there this replica has just allowed.
    pub fn of(
        cluster: &Cluster,
        uid: &str,
        node: &str,
        sent: &[&str],
        replicas: usize,
        now: Timestamp,
    ) -> Option<Self> {
        let (id, node) = (cluster.pods().get(uid)?.id()?, cluster.node(node)?);
        let spec = node.spec().filter(|spec| spec.agent.registered_at.is_some())?;
        // A started reservation says nothing here: the agent starts those of all queued pods with the first.
        let mut bound = node.bound.values().filter_map(|pod| pod.awaits_kubelet_since);
        let others = sent.iter().filter(|other| **other != uid).filter_map(|other| cluster.pods().get(other));
        let binding = others.filter(|pod| pod.unbound().is_some()).count();
        // Each other replica may be sending as many.
        if bound.clone().count() + replicas * binding < ON_THEIR_WAY {
            return None;
        }
        let is_passing = bound.all(|since| now.duration_since(since) < TAKING_ON)
            && spec.reservation(id).is_some_and(|held| !held.is_withdrawn());
        Some(if is_passing { Self::Passing } else { Self::Lasting })
    }

    pub fn denial(node: &str) -> Denial {
        Denial(format!("node {node} is still taking on other sharing pods; the scheduler will try again"))
    }
}

/// For the pods that the webhook never saw.
fn deny_unticketed(node: &NodeState, pod: &PodFacts) -> Option<Denial> {
    if pod.lacks_ticket {
        let cause =
            "the pod was created while vramshare did not see its namespace, and would run with no card";
        return Some(Denial(format!("{cause}; create it again")));
    }
    if pod.resources.get(resource::NVIDIA_GPU) > 0
        && node.facts.as_ref()?.labels.contains_key(label::SHOWS_CARDS)
    {
        let cause = format!("no plugin serves {} on node {}", resource::NVIDIA_GPU, node.name);
        return Some(Denial(format!(
            "{cause}; set the chart's spellings.nvidia=true, and create the pod again"
        )));
    }
    // The scheduler's sum of Aliyun's units leaves out the pods in other spellings, and knows nothing of cards.
    let spec = node.spec().filter(|spec| spec.agent.state == AgentState::Serving)?;
    let request_of = |pod: &PodFacts| {
        let (unit, units) = (spec.agent.aliyun_unit, pod.resources.get(resource::ALIYUN_MEM));
        (units > 0).then(|| Request::of(unit.meaning(Amount::Memory(unit.size(units)), &spec.cards)))
    };
    let (request, mut rooms) = (request_of(pod)?, spec.rooms());
    let ahead =
        node.bound.values().filter(|pod| pod.sharing.is_none() && spec.started_by(&pod.uid).is_none());
    for ahead in ahead.filter_map(|pod| request_of(pod)) {
        if let Some(room) = rooms.iter_mut().filter(|room| room.fits(&ahead)).min_by_key(|room| room.free) {
            *room = room.less(&ahead);
        }
    }
    (!rooms.iter().any(|room| room.fits(&request))).then(|| {
        Denial(format!(
            "the pod needs {request} of node {}, but: {}; the scheduler will try again",
            node.name,
            spec.shortfall(&rooms, &request)
        ))
    })
}
