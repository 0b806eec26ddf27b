//! Running other programs, and telling the user about slow steps.

use std::fmt::Display;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Runs `command` and returns its standard output. A failure carries all that it printed.
pub async fn run(command: &mut Command) -> Result<String> {
    run_with_input(command, "").await
}

/// As [`run`], with `input` on the program's standard input.
pub async fn run_with_input(command: &mut Command, input: &str) -> Result<String> {
    let words = [command.as_std().get_program()].into_iter().chain(command.as_std().get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot start `{line}`"))?;
    let mut stdin = child.stdin.take().context("the program has no standard input")?;
    // A program may end without reading its input. Its exit status says whether that is a failure.
    let (_, output) =
        tokio::join!(async move { stdin.write_all(input.as_bytes()).await }, child.wait_with_output());
    let output = output?;
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "`{line}` failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}

/// Announces `work` on standard error, and how long it took.
pub async fn step<T>(what: impl Display, work: impl Future<Output = Result<T>>) -> Result<T> {
    eprintln!("{what} ...");
    let start = Instant::now();
    let result = work.await?;
    eprintln!("  done in {:.1} s", start.elapsed().as_secs_f64());
    Ok(result)
}

pub(crate) fn tail(text: &str, lines: usize) -> String {
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
