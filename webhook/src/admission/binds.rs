//! The binds that this replica has just allowed, and that its cache may not show yet.

use std::{collections::VecDeque, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use vramshare_shared::{
    cluster::Cluster,
    request::Denial,
    steering::{deny_binding, deny_crowding},
};

/// A bind that has not shown by then has failed.
const KEPT: Duration = Duration::from_secs(2);

/// When, on which node, and of the pod with which UID.
#[derive(Default)]
pub struct Binds(Mutex<VecDeque<(Instant, String, String)>>);

impl Binds {
    /// Notes the bind unless it is denied.
    pub fn allow(&self, cluster: &Cluster, uid: &str, node: &str) -> Result<(), Denial> {
        let mut recent = self.0.lock();
        while recent.pop_front_if(|(at, ..)| at.elapsed() > KEPT).is_some() {}
        let sent: Vec<_> =
            recent.iter().filter(|(_, to, _)| to == node).map(|(.., uid)| uid.as_str()).collect();
        let denial = deny_binding(cluster, uid, node, Timestamp::now())
            .or_else(|| deny_crowding(cluster, uid, node, &sent));
        denial.map_or(Ok(()), Err)?;
        recent.push_back((Instant::now(), node.to_owned(), uid.to_owned()));
        Ok(())
    }
}
