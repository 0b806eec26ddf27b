//! The agent's decision on when a pod's memory is really free.
//!
//! The API server is not enough to go by. A force-deleted pod outlives its object, and a pod can be marked Failed
//! while it still runs. So a reservation is released only once the node is known to have no process of that pod's.

use std::time::Duration;

use crate::api::{GpuNodeSpec, Reservation};

/// A pod that is deleted while it starts may get its first process a moment later.
const STARTUP: Duration = Duration::from_secs(1);
/// A finished pod's last processes go within moments. After this long, it is taken to be still running.
const LINGERING: Duration = Duration::from_secs(3);

/// What the node shows of a pod that the API server has as finished or deleted. `None` is unknown.
#[derive(Clone, Copy, Debug)]
pub struct EndedPod {
    /// For how long it has been so.
    pub age: Duration,
    /// Whether it was deleted without the kubelet having reported its end.
    pub has_vanished: bool,
    pub has_processes: Option<bool>,
    /// A kubelet that still lists a vanished pod has not heard of the deletion, and may yet start it.
    pub is_listed: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stopping,
    /// Its pod has ended or been deleted, and its processes run on.
    Lingering,
    Gone,
}

impl EndedPod {
    /// What is unknown keeps the reservation.
    pub fn ending(self) -> Ending {
        let may_yet_start = self.has_vanished && (self.age < STARTUP || self.is_listed != Some(false));
        if self.has_processes == Some(false) && !may_yet_start {
            Ending::Gone
        } else if self.age >= LINGERING || (self.has_vanished && self.has_processes == Some(true)) {
            Ending::Lingering
        } else {
            Ending::Stopping
        }
    }
}

impl GpuNodeSpec {
    /// Puts back the started reservations of the agent's record, whatever was done to the ledger.
    pub fn restore<'a>(&mut self, recorded: impl IntoIterator<Item = &'a Reservation>) {
        for started in recorded {
            match self.reservations.iter_mut().find(|held| held.id == started.id) {
                Some(held) => {
                    // These are newer in the ledger than in the record.
                    let (violation, uncapped, stretch) = (held.violation.take(), held.uncapped, held.stretch);
                    let unknown = std::mem::take(&mut held.unknown);
                    *held = Reservation { violation, uncapped, stretch, unknown, ..started.clone() };
                }
                None => self.reservations.push(started.clone()),
            }
        }
    }

    /// Releases the reservations of pods that are gone. `ending` takes a UID, and has no answer for a live pod.
    pub fn release(&mut self, ending: impl Fn(&str) -> Option<Ending>) {
        self.reservations.retain_mut(|held| {
            let ending = held.uid().and_then(&ending);
            held.uncounted |= ending == Some(Ending::Lingering);
            ending != Some(Ending::Gone)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::{Ending::*, *};

    fn force_deleted(seconds: u64, has_processes: Option<bool>, is_listed: Option<bool>) -> Ending {
        EndedPod { age: Duration::from_secs(seconds), has_vanished: true, has_processes, is_listed }.ending()
    }

    #[test]
    fn a_force_deleted_pod_is_gone_once_it_has_no_process_and_cannot_get_one() {
        assert_eq!(force_deleted(0, Some(false), Some(false)), Stopping);
        assert_eq!(force_deleted(2, Some(false), Some(true)), Stopping);
        assert_eq!(force_deleted(0, Some(true), Some(false)), Lingering);
        assert_eq!(force_deleted(2, Some(false), Some(false)), Gone);
    }

    #[test]
    fn what_is_unknown_keeps_the_reservation_however_long_it_lasts() {
        assert_eq!(force_deleted(9000, None, Some(false)), Lingering);
        assert_eq!(force_deleted(9000, Some(false), None), Lingering);
    }

    #[test]
    fn a_finished_pod_is_gone_with_its_last_process_whatever_the_kubelet_lists() {
        let finished = |has_processes| {
            EndedPod { age: Duration::ZERO, has_vanished: false, has_processes, is_listed: None }.ending()
        };
        assert_eq!([Some(false), Some(true), None].map(finished), [Gone, Stopping, Stopping]);
    }
}
