//! `bench`.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use vramshare_dev::bench;
use vramshare_dev::host::checkout;

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    options: bench::Options,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Bench) -> Result<()> {
    let release = args.options.need_optimisations();
    let (optimised, this) = (checkout::build(release).await?.join("dev"), std::env::current_exe()?);
    // Decisions are timed in this process, and a slow client would flatter every ratio.
    if release && this != optimised {
        let error = std::process::Command::new(optimised).args(std::env::args_os().skip(1)).exec();
        return Err(error).context("cannot start the optimised build of this program");
    }
    let report = bench::run(&args.options).await;
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    ensure!(report.failures.is_empty(), "some rows were not measured: {}", report.failures.join("; "));
    Ok(())
}
