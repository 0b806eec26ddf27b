//! The manual's table, from the `results.txt` that `run.sh` writes.

use anyhow::{Context, Result, bail};
use vramshare_shared::text::shorten;

#[derive(Default)]
struct Part<'a> {
    name: &'a str,
    passed: Vec<&'a str>,
    /// The checks, by their verdict and what they said.
    others: Vec<(String, Vec<&'a str>)>,
}

pub fn table(results: &str) -> Result<String> {
    let mut lines = results.lines().map(str::trim).filter(|line| !line.is_empty());
    let card = lines.next().and_then(|line| line.trim_start_matches('\u{feff}').strip_prefix("CARD "));
    let card = card.context("its first line names no CARD; give the results.txt that run.sh wrote")?;
    let mut parts: Vec<Part> = Vec::new();
    for line in lines {
        let (head, seen) = line.split_once(':').unwrap_or_default();
        let [verdict @ ("PASS" | "FAIL" | "MISSING" | "SKIP"), name, check] =
            head.splitn(3, ' ').collect::<Vec<_>>()[..]
        else {
            bail!("the line {line:?} is not VERDICT PART CHECK: WHAT WAS SEEN");
        };
        let part = entry(&mut parts, |part| part.name == name, Part { name, ..Default::default() });
        if verdict == "PASS" {
            part.passed.push(check);
        } else {
            let why = format!(
                "{}: `{}`",
                verdict.to_lowercase(),
                shorten(&seen.trim().replace(['|', '`'], "'"), 60)
            );
            entry(&mut part.others, |(it, _)| *it == why, (why.clone(), Vec::new())).1.push(check);
        }
    }
    let mut table = format!("| on {card} | passed | did not pass |\n| --- | --- | --- |\n");
    for Part { name, passed, others } in parts {
        let others: Vec<_> =
            others.iter().map(|(why, checks)| format!("{} ({why})", checks.join(", "))).collect();
        table += &format!("| `{name}` | {} | {} |\n", passed.join(", "), others.join("; "));
    }
    Ok(table)
}

/// The item that is wanted, which is added if there is none.
fn entry<T>(list: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool, new: T) -> &mut T {
    let position = list.iter().position(is_wanted).unwrap_or_else(|| {
        list.push(new);
        list.len() - 1
    });
    &mut list[position]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_that_failed_alike_are_named_together() {
        let results =
            "CARD T4\r\n\r\nPASS cap a: fine\nFAIL cap b c: x|y\nFAIL cap d: x|y\nMISSING loads e: none\n";
        let rows = "| `cap` | a | b c, d (fail: `x'y`) |\n| `loads` |  | e (missing: `none`) |\n";
        assert_eq!(
            table(results).unwrap(),
            format!("| on T4 | passed | did not pass |\n| --- | --- | --- |\n{rows}")
        );
    }

    #[test]
    fn another_file_is_refused_with_the_cause() {
        for (text, cause) in
            [("", "no CARD"), ("PASS cap a: b", "no CARD"), ("CARD T4\nhello", "\"hello\" is not")]
        {
            assert!(table(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn the_manual_has_the_table_of_the_kept_results() {
        let table = table(include_str!("../../hardware/results.txt")).unwrap();
        assert!(include_str!("../../README.md").contains(&table), "it should have:\n{table}");
    }
}
