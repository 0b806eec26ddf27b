//! The protocol's timers.

use jiff::SignedDuration;

const fn seconds(seconds: i64) -> SignedDuration {
    SignedDuration::from_secs(seconds)
}

/// A write has reached the watches of the scheduler and of both replicas by then.
pub const WATCH_LAG: SignedDuration = seconds(2);
/// A bind that the scheduler has begun is made or denied by then. The API server waits 2 s for our check of it, and a bind
/// waits no longer for its turn once its pod has gone or its reservation is withdrawn.
pub const BIND_UNDER_WAY: SignedDuration = seconds(3);
/// A working kubelet has taken on a bound pod by then. The time of a bind is cut to the second.
pub const TAKING_ON: SignedDuration = seconds(5);
/// For how long a bind waits for its turn at a working kubelet. The API server waits 8 s for the answer.
pub const BIND_QUEUED: SignedDuration = seconds(7);
/// Each step takes moments. After this long a pod is told what it waits for, an invitation is held back no longer for
/// tidiness, and a pod that no scheduler has tried yields its room to those that wait.
pub const LATE: SignedDuration = seconds(10);
/// An invited pod was Unschedulable before, so only time tells that it was refused again. The scheduler retries within its
/// longest backoff, 10 s.
pub const SCHEDULER_RETRY: SignedDuration = seconds(12);
/// For how long a node that the scheduler has refused is left out. It doubles with each refusal, twice.
pub const REFUSAL_PAUSE: SignedDuration = seconds(20);

/// The deadline for a pod to be stored. The API server gives a create 34 s.
pub const CREATE: SignedDuration = seconds(60);
/// The same while other pods wait. Should the pod come after all, it waits its turn.
pub const CREATE_WHILE_OTHERS_WAIT: SignedDuration = seconds(5);
/// The deadline for a pod to be bound, whatever keeps it.
pub const BIND: SignedDuration = seconds(120);
/// The same while its volume is being made. The scheduler itself gives up after this long.
pub const BIND_WITH_VOLUME: SignedDuration = seconds(600);
/// A bound pod with no running container is reported after this long. Large images take minutes to pull.
pub const START: SignedDuration = seconds(300);

/// Failures of a watch that are closer together than this are one outage. Our watches try again within 6 s.
pub const SAME_OUTAGE: SignedDuration = seconds(10);
/// No API server restarts faster, so failures that span less are only a broken connection.
pub const SHORTEST_OUTAGE: SignedDuration = seconds(1);
/// The longest pause of a kubelet's watch after an outage: 30 s, and as much again at random.
pub const KUBELET_BACKOFF: SignedDuration = seconds(60);

/// For how long the agent holds the kubelet for a pod that the Node shuts out. Leadership passes on within that time.
pub const LETTING_IN: SignedDuration = seconds(15);
/// The same for a pod that is let in and not yet confirmed. With no leader to confirm it, none shuts it out either.
pub const CONFIRMING: SignedDuration = seconds(3);

const _: () = {
    let orders: [&[SignedDuration]; 5] = [
        &[WATCH_LAG, BIND_UNDER_WAY, CREATE_WHILE_OTHERS_WAIT, CREATE],
        // A pod is told what it waits for before it is moved, and a node is left out for longer than one try takes.
        &[LATE, SCHEDULER_RETRY, REFUSAL_PAUSE],
        // A pod that is held after an outage still gets its try.
        &[seconds(KUBELET_BACKOFF.as_secs() + SCHEDULER_RETRY.as_secs()), BIND, BIND_WITH_VOLUME],
        &[WATCH_LAG, CONFIRMING, LETTING_IN],
        // A pod whose bind is queued looks as if no scheduler had tried it.
        &[TAKING_ON, BIND_QUEUED, LATE],
    ];
    let mut order = 0;
    while order < orders.len() {
        let mut at = 1;
        while at < orders[order].len() {
            assert!(orders[order][at - 1].as_secs() < orders[order][at].as_secs());
            at += 1;
        }
        order += 1;
    }
};
