//! What a check found, and how it is printed.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use vramshare_shared::text::count;

use crate::{
    failure,
    terminal::{clean, paint, print, say, some_of},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    Fail { cause: String, fix: String },
    Warn { cause: String, fix: String },
    Ok(String),
}

impl Finding {
    pub fn fail(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Fail { cause: cause.into(), fix: fix.into() }
    }

    pub fn warn(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Warn { cause: cause.into(), fix: fix.into() }
    }

    #[cfg(test)]
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Fail { .. })
    }

    /// One finding for all the nodes that have the same trouble. `NODE` in a fix becomes the first of them.
    pub fn by_node(troubles: impl IntoIterator<Item = (String, Self)>) -> Vec<Self> {
        let mut grouped: BTreeMap<Self, Vec<String>> = BTreeMap::new();
        for (node, finding) in troubles {
            grouped.entry(finding).or_default().push(node);
        }
        let named = grouped.into_iter().map(|(mut finding, nodes)| {
            if let Self::Fail { cause, fix } | Self::Warn { cause, fix } = &mut finding {
                *cause = format!("{}: {cause}", some_of(&nodes));
                *fix = fix.replace("NODE", &nodes[0]);
            }
            finding
        });
        named.collect()
    }
}

#[derive(Default)]
pub struct Report {
    failures: usize,
    warnings: usize,
    unchecked: usize,
}

impl Report {
    /// Prints at once, because some checks wait for a timeout.
    pub fn add(&mut self, topic: &str, findings: Result<Vec<Finding>>) {
        let line = |mark: &str, color, text: &str| {
            print(&format!("{} {topic:<11} {}\n", paint(&format!("{mark:<4}"), color), clean(text)));
        };
        let findings = findings.unwrap_or_else(|error| {
            self.unchecked += 1;
            line("?", AnsiColor::Yellow, &failure::describe(&error));
            Vec::new()
        });
        for finding in findings {
            match &finding {
                Finding::Ok(text) => line("ok", AnsiColor::Green, text),
                Finding::Warn { cause, .. } => {
                    self.warnings += 1;
                    line("warn", AnsiColor::Yellow, cause);
                }
                Finding::Fail { cause, .. } => {
                    self.failures += 1;
                    line("FAIL", AnsiColor::Red, cause);
                }
            }
            if let Finding::Warn { fix, .. } | Finding::Fail { fix, .. } = finding {
                say(format!("{:>16} {fix}", "fix:"));
            }
        }
    }

    /// A report with holes does not pass, or a script would take "could not look" for "works".
    pub fn finish(self) -> ExitCode {
        let (failures, warnings) = (count(self.failures, "failure"), count(self.warnings, "warning"));
        match self.unchecked {
            0 => print(&format!("\n{failures}, {warnings}.\n")),
            some => print(&format!("\n{failures}, {warnings}, {} not made.\n", count(some, "check"))),
        }
        if self.failures + self.unchecked == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_nodes_with_one_trouble_make_one_finding() {
        let troubles = (0..1000).map(|n| (format!("n{n}"), Finding::fail("no driver", "look at NODE")));
        assert_eq!(
            Finding::by_node(troubles),
            [Finding::fail("n0, n1, n2 and 997 more: no driver", "look at n0")]
        );
    }
}
