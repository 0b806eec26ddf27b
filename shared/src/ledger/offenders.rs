//! The pods that a ledger names for using a card beyond a booking, whether they have a share or not.

use crate::{
    Mib,
    api::{Card, GpuNodeSpec, PodRef, Violation, ViolationKind},
};

#[derive(Clone, Copy, Debug)]
pub struct Offender<'a> {
    pub namespace: &'a str,
    pub pod: &'a PodRef,
    /// The id of its reservation, if it has one.
    pub id: Option<&'a str>,
    /// On the violation's card.
    pub booked: Mib,
    pub violation: &'a Violation,
}

impl Offender<'_> {
    pub fn excess(&self) -> Mib {
        self.violation.used_mib - self.booked
    }

    /// What is wrong, in words. `None` for a kind that this release does not know.
    pub fn offence(&self) -> Option<String> {
        let Violation { kind, card, used_mib, .. } = self.violation;
        let fault = match kind {
            ViolationKind::OverShare => format!("but booked {}", self.booked),
            ViolationKind::WrongCard => "which is not its own".into(),
            ViolationKind::NoShare => "but asked for no GPU share".into(),
            ViolationKind::Unknown(_) => return None,
        };
        Some(format!("uses {used_mib} of card {card}, {fault}"))
    }
}

impl GpuNodeSpec {
    /// The card's outside memory, less what its offenders are named for.
    pub fn unowned(&self, card: &Card) -> Mib {
        card.outside_mib
            - self.offenders().filter(|it| it.violation.card == card.uuid).map(|it| it.excess()).sum()
    }

    pub fn offenders(&self) -> impl Iterator<Item = Offender<'_>> {
        let sharers = self.reservations.iter().filter_map(|held| {
            let (pod, violation) = (held.pod.as_ref()?, held.violation.as_ref()?);
            let booked = held.on(&violation.card);
            Some(Offender { namespace: &held.namespace, pod, id: Some(&held.id), booked, violation })
        });
        sharers.chain(self.strays.iter().map(|stray| Offender {
            namespace: &stray.namespace,
            pod: &stray.pod,
            id: None,
            booked: Mib::ZERO,
            violation: &stray.violation,
        }))
    }

    /// Takes out what an old reading said of a pod, and of the card that it offends on. If that still holds, the agent
    /// writes it again.
    pub fn forget_violation(&mut self, uid: &str) {
        let card = self.offenders().find(|it| it.pod.uid == uid).map(|it| it.violation.card.clone());
        self.cards
            .iter_mut()
            .filter(|it| Some(&it.uuid) == card.as_ref())
            .for_each(|it| it.short_mib = Mib::ZERO);
        self.reservations.iter_mut().filter(|it| it.uid() == Some(uid)).for_each(|it| it.violation = None);
        self.strays.retain(|stray| stray.pod.uid != uid);
    }
}
