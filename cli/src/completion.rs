//! `completion`: for the shells, which complete `kubectl-vramshare`, and for kubectl, which completes
//! `kubectl vramshare` by running a program named `kubectl_complete-vramshare`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, ValueHint};
use clap_complete::Shell;

use crate::terminal::print;

const FOR_KUBECTL: &str = "#!/bin/sh\nexec kubectl-vramshare completion kubectl -- \"$@\"\n";
/// The last line tells kubectl whether the shell should offer files.
const FILES: &str = ":0";
const NO_FILES: &str = ":4";

#[derive(clap::Args)]
#[command(
    after_help = "To complete `kubectl vramshare`, save the script for kubectl on PATH, as an executable \
                        named kubectl_complete-vramshare."
)]
pub struct Args {
    #[arg(value_parser = ["kubectl", "bash", "zsh", "fish", "powershell"])]
    target: String,
    /// What has been typed so far, from that script
    #[arg(last = true, hide = true)]
    words: Vec<String>,
}

pub fn run(args: Args, mut cli: Command) -> Result<ExitCode> {
    match (args.target.parse::<Shell>(), args.words.split_last()) {
        (Ok(shell), _) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli, "kubectl-vramshare", &mut script);
            print(&String::from_utf8(script)?);
        }
        (Err(_), None) => print(FOR_KUBECTL),
        (Err(_), Some((partial, before))) => print(&(candidates(cli, before, partial).join("\n") + "\n")),
    }
    Ok(ExitCode::SUCCESS)
}

fn candidates(mut cli: Command, before: &[String], partial: &str) -> Vec<String> {
    cli.build();
    let command = before.iter().find_map(|word| cli.find_subcommand(word)).unwrap_or(&cli);
    let flags = || command.get_arguments().filter(|flag| !flag.is_hide_set());
    let awaited = flags().filter(|flag| flag.get_action().takes_values()).find(|flag| {
        let names = [
            flag.get_long().map(|name| format!("--{name}")),
            flag.get_short().map(|name| format!("-{name}")),
        ];
        names.iter().flatten().any(|name| before.last() == Some(name))
    });
    let values =
        |flag: &clap::Arg| flag.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
    let mut words: Vec<String> = match awaited {
        Some(flag) if flag.get_value_hint() == ValueHint::AnyPath => return vec![FILES.into()],
        Some(flag) => values(flag).collect(),
        None if partial.starts_with('-') => {
            flags().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
        }
        None => {
            let commands = command.get_subcommands().map(|command| command.get_name().to_owned());
            commands.chain(command.get_positionals().flat_map(values)).collect()
        }
    };
    words.retain(|word| word.starts_with(partial));
    words.push(NO_FILES.into());
    words
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn complete(line: &str) -> String {
        let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
        let (partial, before) = words.split_last().unwrap();
        candidates(crate::Cli::command(), before, partial).join(" ")
    }

    #[test]
    fn kubectl_is_offered_commands_flags_values_and_files() {
        assert_eq!(complete("sta"), "status :4");
        assert_eq!(complete("top --con"), "--context :4");
        assert_eq!(complete("top -o "), "wide json yaml :4");
        assert_eq!(complete("explain -f "), ":0");
    }
}
