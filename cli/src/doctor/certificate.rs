//! The serving certificate's Secret, and the `caBundle` that has to trust it.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use vramshare_shared::text::count;
use x509_parser::pem::Pem;

use super::{facts::Facts, finding::Finding};
use crate::{
    connection::{Cluster, get},
    install::WEBHOOK,
};

pub async fn check(cluster: &Cluster, facts: &Facts) -> Result<Vec<Finding>> {
    let namespace = &facts.namespace;
    let (name, source, fix) = if facts.webhook_flag("tls-dir").is_some() {
        let fix = format!(
            "check that cert-manager runs, then: kubectl describe certificate -n {namespace} {WEBHOOK}"
        );
        ("vramshare-webhook-tls", "from cert-manager", fix)
    } else {
        let fix = format!(
            "a running webhook repairs this by itself; see why it does not: {}",
            facts.webhook_logs()
        );
        ("vramshare-webhook-self-issued", "self-issued", fix)
    };
    let secret = get(&cluster.within::<Secret>(namespace), name).await;
    let secret = secret.context("cannot read the certificate's Secret")?;
    let chain = secret.and_then(|secret| secret.data?.remove("tls.crt")).unwrap_or_default();
    let Some((from, until)) = validity(&chain.0) else {
        return Ok(vec![Finding::fail(format!("the Secret {name} holds no readable certificate"), fix)]);
    };
    let mut findings = vec![judge(source, from, until, Timestamp::now(), fix)];

    let mut webhooks = facts.configuration.iter().flat_map(|found| found.webhooks.iter().flatten());
    if webhooks.any(|webhook| webhook.client_config.ca_bundle.as_ref().is_none_or(|ca| ca.0.is_empty())) {
        let cause = "the webhook configuration has no caBundle, so the API server trusts no certificate";
        findings.push(Finding::fail(cause, fix_for_distrust(facts)));
    }
    Ok(findings)
}

pub fn fix_for_distrust(facts: &Facts) -> String {
    if facts.webhook_flag("tls-dir").is_some() {
        format!(
            "check that cert-manager's cainjector runs, or do without it: {}",
            facts.set("tls.mode=self-issued")
        )
    } else {
        format!(
            "a running webhook sets the caBundle by itself; see why it does not: {}",
            facts.webhook_logs()
        )
    }
}

fn validity(pem: &[u8]) -> Option<(Timestamp, Timestamp)> {
    let block = Pem::iter_from_buffer(pem).next()?.ok()?;
    let dates = block.parse_x509().ok()?.validity().clone();
    let until = Timestamp::from_second(dates.not_after.timestamp()).unwrap_or(Timestamp::MAX);
    Some((Timestamp::from_second(dates.not_before.timestamp()).ok()?, until))
}

/// Both issuers renew with a third of the lifetime left, so less than a quarter means that renewal is stuck.
fn judge(source: &str, from: Timestamp, until: Timestamp, now: Timestamp, fix: String) -> Finding {
    let left = until.duration_since(now);
    if !left.is_positive() {
        Finding::fail(format!("the certificate ({source}) expired at {until}"), fix)
    } else if left < until.duration_since(from) / 4 {
        Finding::warn(
            format!("the certificate ({source}) expires at {until}, and its renewal is overdue"),
            fix,
        )
    } else {
        Finding::Ok(format!("{source}, {} left (until {until})", count(left.as_hours() as usize / 24, "day")))
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn a_certificate_warns_once_its_renewal_is_overdue_and_fails_once_it_has_expired() {
        let day = |n: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * n);
        let on = |n| judge("self-issued", day(0), day(90), day(n), String::new());
        assert_eq!(on(61), Finding::Ok("self-issued, 29 days left (until 1970-04-01T00:00:00Z)".to_owned()));
        assert!(matches!(on(70), Finding::Warn { .. }));
        assert!(on(90).is_failure());
    }
}
