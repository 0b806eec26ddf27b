//! `doctor`: says whether vramshare works and, where it does not, why and what to do.
//!
//! The facts that most checks share are read once. A check that needs more reads it itself, so that a right
//! the user lacks costs that one check and not the report.

mod admission;
mod bill;
mod certificate;
mod definition;
mod drivers;
mod facts;
mod finding;
mod limits;
mod namespaces;
mod nodes;
mod platform;
mod pods;
mod pools;
mod programs;
mod rights;
mod rivals;
mod shares;
mod test_pod;

use std::process::ExitCode;

use anyhow::Result;
use vramshare_shared::Timestamp;

use self::{
    facts::Facts,
    finding::{Finding, Report},
};
use crate::{connection, explain::world::read_settings};

#[derive(clap::Args)]
#[command(after_help = "Test pods go to the namespace given with -n, or else to one that has opted in.\n\
                        With -A, the dry run is made in every such namespace. Exits with 1 if a check fails.")]
pub struct Args {
    #[command(flatten)]
    test_pod: test_pod::Options,
    /// Print the findings for a program to read
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let facts = Facts::read(&cluster).await?;
    let mut report = Report::new(args.output.is_some());

    report.add("cluster", Ok(vec![definition::check_version(&facts.version)]));
    report.add("platform", Ok(platform::check(&facts.nodes)));
    if facts.configuration.is_none() && facts.webhook.is_none() && facts.agents.is_none() {
        let fix = "helm install vramshare deploy/chart -n vramshare-system --create-namespace";
        report.add("install", Ok(vec![Finding::fail("vramshare is not installed in this cluster", fix)]));
        return Ok(report.finish());
    }
    let namespace = options.namespace.clone().unwrap_or_else(|| facts.test_namespace(&cluster.namespace));

    report.add("CRD", definition::check(&cluster).await);
    report.add("rights", rights::check(&cluster, &facts).await);
    report.add("webhook", programs::check_webhook(&cluster, &facts).await);
    report.add("certificate", certificate::check(&cluster, &facts).await);
    let pods = pods::read(&cluster, &facts).await;
    let (index, of_nodes) = match nodes::read(&cluster, pods.as_deref().unwrap_or_default()).await {
        Ok(index) => {
            let findings = nodes::check(&facts, &index, Timestamp::now());
            (index, Ok(findings))
        }
        Err(error) => (Default::default(), Err(error)),
    };
    let everywhere = cluster.all_namespaces && !facts.opted_in.is_empty();
    for namespace in if everywhere { &facts.opted_in[..] } else { std::slice::from_ref(&namespace) } {
        report.add("admission", admission::check(&cluster, &facts, &index, namespace).await);
    }
    report.add("agents", programs::check_agents(&cluster, &facts).await);
    report.add("nodes", of_nodes);
    report.add("shares", Ok(shares::check(&index)));
    report.add("bill", Ok(bill::check(&facts, &index)));
    // With no leader, the webhook's own check has failed.
    let settings = read_settings(&cluster).await.unwrap_or_default();
    report.add("pools", Ok(pools::check(&facts, &index, &settings.pools)));
    report.add("drivers", drivers::check(&cluster, &settings.pools).await);
    report.add("limits", limits::check(&cluster, &settings).await);
    match pods {
        Ok(pods) => {
            report.add("pods", Ok(pods::check(&facts, &index, &pods, Timestamp::now())));
            report.add("namespaces", Ok(namespaces::check(&facts, &pods)));
            report.add("rivals", Ok(rivals::check(&facts, &pods)));
        }
        Err(error) => {
            report.add("namespaces", Ok(namespaces::check(&facts, &[])));
            report.add("rivals", Err(error));
        }
    }
    if args.test_pod.run_pod {
        let outcome = test_pod::check(&cluster, &facts, &index, &namespace, &args.test_pod).await;
        // It was asked for by name, so not getting to run it is a failure.
        let finding = outcome.unwrap_or_else(|error| {
            Finding::fail(
                crate::failure::describe(&error),
                "fix that, or any failure above, and run this again",
            )
        });
        report.add("test pod", Ok(vec![finding]));
    }
    Ok(report.finish())
}
