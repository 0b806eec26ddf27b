//! `kubectl vramshare`: one module for each command.

mod cleanup;
mod completion;
mod connection;
mod cordon;
mod doctor;
mod drain;
mod explain;
mod failure;
mod input;
mod install;
mod migration;
mod objects;
mod output;
mod rebalance;
mod resize;
mod simulate;
mod tenant;
mod terminal;
mod view;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    /// Show every card, with what is booked and used, and the pods that wait
    Status(view::status::Args),
    /// Show each pod's card, and how much of its share it uses
    Top(view::top::Args),
    /// Say where a pod would go, or why it waits and what would make it fit
    Explain(explain::Args),
    /// Change a running pod's share, with no restart
    Resize(resize::Args),
    /// Close one card to new pods; its pods keep running
    Cordon(cordon::Args),
    /// Open a cordoned card again
    Uncordon(cordon::CardArg),
    /// Cordon one card and evict its pods
    Drain(drain::Args),
    /// Free whole cards by moving pods together
    Rebalance(rebalance::Args),
    /// Check the install, and print the fix for whatever is wrong
    Doctor(doctor::Args),
    /// Preview the move from Aliyun gpushare; changes nothing
    Migration(migration::Args),
    /// After an uninstall, remove what is left wherever no pod depends on it
    Cleanup(cleanup::Args),
    /// Say which pods would wait after a change, and which nodes would serve them
    Simulate(simulate::Args),
    /// Print a completion script, for kubectl or for a shell
    Completion(completion::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, connection } = Cli::parse();
    let outcome = match command {
        Command::Status(args) => view::status::run(args, &connection).await,
        Command::Top(args) => view::top::run(args, &connection).await,
        Command::Explain(args) => explain::run(args, &connection).await,
        Command::Resize(args) => resize::run(args, &connection).await,
        Command::Cordon(args) => cordon::cordon(args, &connection).await,
        Command::Uncordon(args) => cordon::uncordon(args, &connection).await,
        Command::Drain(args) => drain::run(args, &connection).await,
        Command::Rebalance(args) => rebalance::run(args, &connection).await,
        Command::Completion(args) => completion::run(args, Cli::command()),
        Command::Doctor(args) => doctor::run(args, &connection).await,
        Command::Migration(args) => migration::run(args, &connection).await,
        Command::Cleanup(args) => cleanup::run(args, &connection).await,
        Command::Simulate(args) => simulate::run(args, &connection).await,
    };
    outcome.unwrap_or_else(|error| {
        terminal::complain(&failure::describe(&error));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_sound_arguments() {
        Cli::command().debug_assert();
    }
}
