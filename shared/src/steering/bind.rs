//! The last look before a sharing pod is bound. A pod that the kubelet rejects is Failed for good, while one whose
//! bind is denied is simply tried again.
//!
//! The scheduler can be wrong about a node. It does not know that a kubelet is down, and after an outage of the API server
//! its copy of the Node can be a minute old.

use jiff::Timestamp;

use crate::{
    api::{AgentState, Amount, Request},
    cluster::{Cluster, NodeState, PodFacts},
    names::{label, resource},
    placement::Reason,
    request::Denial,
    text::quote,
};

const MAX_ON_THEIR_WAY: usize = 4;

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

/// Why the pod should not be sent to the node just yet. If an agent or its kubelet dies, every pod on its way there fails, so
/// only a few are sent at once. `sent` are the UIDs of pods whose binds there this replica has just allowed.
pub fn deny_crowding(cluster: &Cluster, uid: &str, node: &str, sent: &[&str]) -> Option<Denial> {
    cluster.pods().get(uid)?.sharing.as_ref()?;
    let node = cluster.node(node)?;
    node.spec()?.agent.registered_at.as_ref()?;
    // A started reservation says nothing here: the agent starts those of all queued pods with the first.
    let bound = node.bound.values().filter(|pod| pod.awaits_kubelet_since.is_some());
    // One bind at a time, so that two replicas that decide at once add only one pod between them.
    let mut sent = sent.iter().filter_map(|uid| cluster.pods().get(uid));
    let is_binding = sent.any(|pod| pod.uid != uid && pod.unbound().is_some());
    (is_binding || bound.count() >= MAX_ON_THEIR_WAY).then(|| {
        Denial(format!(
            "node {} is still taking on other sharing pods; the scheduler will try again",
            node.name
        ))
    })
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
