//! `kubectl vramshare`: one module for each command.

mod cleanup;
mod connection;
mod doctor;
mod failure;
mod install;
mod migration;
mod objects;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Inspect and look after GPU sharing with vramshare
#[derive(Parser)]
#[command(name = "kubectl-vramshare", bin_name = "kubectl vramshare", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: connection::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Check the install, and print the fix for whatever is wrong
    Doctor(doctor::Args),
    /// Preview the move from Aliyun gpushare; changes nothing
    Migration(migration::Args),
    /// After an uninstall, remove what is left wherever no pod depends on it
    Cleanup(cleanup::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, connection } = Cli::parse();
    let outcome = match command {
        Command::Doctor(args) => doctor::run(args, &connection).await,
        Command::Migration(args) => migration::run(args, &connection).await,
        Command::Cleanup(args) => cleanup::run(args, &connection).await,
    };
    outcome.unwrap_or_else(|error| {
        terminal::complain(&failure::describe(&error));
        ExitCode::FAILURE
    })
}
