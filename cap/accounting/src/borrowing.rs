//! The library's side of a loan: it asks, and waits for a moment.

use crate::{Usage, grant::Grant};

/// The way to the agent.
pub trait Lender {
    /// Tells it that the pod has a question.
    fn ring(&mut self);
    /// Waits for a moment. False once the allocation has waited long enough.
    fn pause(&mut self) -> bool;
    /// The agent is alive and making room, so the wait begins anew.
    fn be_patient(&mut self) {}
}

/// An allocation that is within the pod's limit, and beyond what it may hold now.
#[derive(Clone, Copy)]
pub struct Need {
    pub(crate) usage: Usage,
    pub(crate) grant: Grant<'static>,
    pub(crate) container: u64,
    pub(crate) card: usize,
    /// The allocation's bytes, and the pod's with it.
    pub(crate) bytes: u64,
    pub(crate) total: u64,
}

impl Need {
    /// Whether the allocation should be tried again. Otherwise it counts as refused.
    pub fn borrow(self, lender: &mut impl Lender) -> bool {
        let is_lent = self.ask(lender);
        if !is_lent {
            self.usage.note_refusal(self.container, self.bytes);
        }
        is_lent
    }

    /// A pod has one open question at a time.
    fn ask(self, lender: &mut impl Lender) -> bool {
        let (Self { usage, grant, card, total, .. }, mut own, mut rung_for) = (self, None, None);
        let mut pulse = grant.pulse();
        loop {
            if core::mem::replace(&mut pulse, grant.pulse()) != pulse {
                lender.be_patient();
            }
            let (mut open, answered) = (usage.ask(), grant.answered());
            if grant.card(card).ceiling() >= total {
                return true;
            }
            // Only the first allocation waits for an agent that is dead.
            if own == Some(grant.refused()) || (open != answered && open == usage.given_up()) {
                return false;
            }
            if open == answered && usage.replace_ask(open, open.next(card, total)) {
                open = open.next(card, total);
                own = Some(open);
            }
            if rung_for.replace(open) != Some(open) {
                lender.ring();
            }
            if !lender.pause() {
                usage.give_up(open);
                return false;
            }
        }
    }
}
