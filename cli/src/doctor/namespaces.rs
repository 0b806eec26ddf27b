//! Which namespaces have opted in, and which should.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_shared::names::label;

use super::{
    facts::{Facts, is_left_out},
    finding::Finding,
};
use crate::terminal::some_of;

pub fn check(facts: &Facts, pods: &[Pod]) -> Vec<Finding> {
    let mut findings = Vec::new();
    if facts.opted_in.is_empty() {
        let level = if facts.agent_flag("adopt").is_some() { Finding::warn } else { Finding::fail };
        findings.push(level("no namespace has opted in, so no pod gets a reservation", opt_in("NAMESPACE")));
    } else {
        findings.push(Finding::Ok(format!("opted in: {}", some_of(&facts.opted_in))));
    }
    let left_out = pods.iter().filter(|pod| is_left_out(facts, pod));
    let left_out: Vec<_> = left_out.filter_map(ResourceExt::namespace).unique().collect();
    if !left_out.is_empty() {
        let cause = format!("sharing pods run in namespaces that have not opted in: {}", some_of(&left_out));
        findings.push(Finding::warn(cause, opt_in(&left_out.join(" "))));
    }
    findings
}

pub fn opt_in(namespace: &str) -> String {
    format!("kubectl label namespace {namespace} {}=true", label::ENABLED)
}
