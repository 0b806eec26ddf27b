//! `chaos`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vramshare_dev::{DEFAULT_KUBERNETES, chaos};

#[derive(clap::Args)]
pub struct Chaos {
    /// Picks the workloads and the faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How long to churn
    #[arg(long, value_name = "M", default_value = "5", value_parser = minutes)]
    minutes: Duration,
    /// The mean time between faults
    #[arg(long, value_name = "SECONDS", default_value_t = 3)]
    pause: u16,
    /// Inject no faults, and so excuse nothing
    #[arg(long, conflicts_with = "pause")]
    no_faults: bool,
    /// The Kubernetes version, such as 1.29
    #[arg(long, value_name = "VERSION", default_value = DEFAULT_KUBERNETES)]
    kubernetes: String,
    /// A chart value, as for helm
    #[arg(long = "set", value_name = "KEY=VALUE")]
    values: Vec<String>,
    /// Build vramshare with optimisations
    #[arg(long)]
    release: bool,
}

fn minutes(text: &str) -> Result<Duration> {
    let minutes = text.parse::<f64>().ok().filter(|minutes| *minutes > 0.0 && *minutes <= 1440.0);
    Ok(Duration::from_secs_f64(60.0 * minutes.context("write a number above 0 and at most 1440, such as 5")?))
}

pub async fn run(args: Chaos) -> Result<()> {
    let spec = chaos::cluster().kubernetes(&args.kubernetes).release(args.release);
    let spec = args.values.into_iter().fold(spec, |spec, value| spec.set(value));
    let report = match args.no_faults {
        true => chaos::run_without_faults(spec, args.seed, args.minutes).await?,
        false => chaos::run(spec, args.seed, args.minutes, Duration::from_secs(args.pause.into())).await?,
    };
    println!("{report}");
    ensure!(report.is_clean(), "the run broke a promise");
    Ok(())
}
