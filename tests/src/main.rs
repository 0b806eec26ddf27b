//! `cargo dev`.

mod commands;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use commands::{bench, chaos, demo, hardware, standing, test};

/// Run vramshare on a real local Kubernetes with simulated cards.
#[derive(Parser)]
#[command(bin_name = "cargo dev")]
enum Command {
    /// Show a few pods sharing cards on two nodes, then clean up
    Demo,
    /// Run the unit and cluster tests, or another tier
    Test(test::Test),
    /// Start a cluster with vramshare installed, and leave it running
    Up(standing::Up),
    /// Run a program against that cluster, with kubectl, helm and our programs on PATH
    Exec(standing::Exec),
    /// Upgrade that cluster to this checkout, by the documented steps
    Upgrade(standing::Upgrade),
    /// End that cluster
    Down,
    /// Churn pods while components are killed, and check what every container received
    Chaos(chaos::Chaos),
    /// Measure packing, speed and memory against plain Kubernetes
    Bench(bench::Bench),
    /// Write a folder whose script checks vramshare on a machine with a real NVIDIA card
    Hardware(hardware::Hardware),
    /// What that script runs for its part `product`
    #[command(hide = true)]
    CheckProduct { driver: PathBuf },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo => demo::run().await,
        Command::Chaos(args) => chaos::run(args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Test(args) => test::run(args).await,
        Command::Up(args) => standing::up(args).await,
        Command::Exec(args) => standing::exec(args),
        Command::Upgrade(args) => standing::upgrade(args).await,
        Command::Hardware(args) => hardware::run(args).await,
        Command::CheckProduct { driver } => {
            vramshare_dev::hardware::product::check(&driver).await;
            Ok(())
        }
        Command::Down => standing::down().await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
