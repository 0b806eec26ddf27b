//! Which pods may be suspended, by their namespace's label and their own request.

use super::{Cluster, PodFacts};
use crate::{
    api::Amount,
    names::{annotation, label},
    request::Denial,
    text::{parse_time, quote},
};

impl Cluster {
    /// In seconds. `None` for a namespace that suspends nobody.
    pub fn suspend_after(&self, namespace: &str) -> Result<Option<u32>, Denial> {
        let Some(text) = self.label(namespace, label::SUSPEND_AFTER) else { return Ok(None) };
        let wrong = |cause| {
            Denial(format!("the namespace's label {} is {}; {cause}", label::SUSPEND_AFTER, quote(text)))
        };
        match parse_time(text).map_err(wrong)?.as_secs() {
            0 => Err(wrong("make it at least 1s")),
            seconds => Ok(Some(seconds.try_into().unwrap_or(u32::MAX))),
        }
    }

    /// As [`Self::suspend_after`], for one pod. The error says why the label does not apply to it.
    pub fn suspend_after_for(&self, pod: &PodFacts) -> Result<Option<u32>, String> {
        let seconds = self.suspend_after(&pod.namespace).map_err(|denial| denial.0)?;
        let Some(request) = seconds.and(pod.sharing.as_ref()).map(|sharing| &sharing.request) else {
            return Ok(None);
        };
        match pod.stretching() {
            _ if request.amount == Amount::Whole => Err("it has whole cards or a slice".into()),
            _ if request.cards > 1 => Err("it has several cards".into()),
            _ if request.group.is_some() => {
                Err("it is in a group, whose other members would wait for it".into())
            }
            Some(it) if it.stays_awake => Err(format!("its annotation {} forbids that", annotation::SUSPEND)),
            _ if pod.wish().limit.is_none() => Err("it has no limit, and so borrows nothing".into()),
            _ => Ok(seconds),
        }
    }
}
