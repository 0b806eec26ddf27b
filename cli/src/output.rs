//! `-o` and `--watch`, and the layout that the commands which show things have in common.

use std::{
    io::{IsTerminal, stdout},
    time::{Duration, Instant},
};

use anyhow::Result;
use comfy_table::{Cell, CellAlignment, Color, Table, presets};
use serde::Serialize;
use vramshare_shared::Mib;

use crate::{failure, terminal};

const PERIOD: Duration = Duration::from_secs(2);
/// Prose is hard to read in longer lines, however wide the terminal.
const LONGEST_LINE: usize = 120;
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[group(id = "display")]
pub struct Options {
    /// More detail, or everything for a program to read
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
    /// Keep going, and show each change
    #[arg(short, long)]
    watch: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Format {
    Wide,
    Json,
    Yaml,
}

impl Options {
    /// Shows what `fetch` finds, once or until interrupted. `render` writes it for people.
    pub async fn show<T: Serialize>(
        &self,
        fetch: impl AsyncFn() -> Result<T>,
        render: impl Fn(&T, &mut Page),
    ) -> Result<T> {
        let mut found = fetch().await?;
        let mut shown = self.text(&found, &render)?;
        let redraws =
            self.watch && stdout().is_terminal() && matches!(self.output, None | Some(Format::Wide));
        let top = if redraws { CLEAR } else { "" };
        terminal::print(&format!("{top}{shown}"));
        if !self.watch {
            return Ok(found);
        }
        let mut pause = PERIOD;
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            match fetch().await {
                Ok(fresh) => found = fresh,
                Err(error) => {
                    terminal::complain(&failure::describe(&error));
                    shown.clear();
                    continue;
                }
            }
            // A large cluster's API server gets time to rest between looks.
            pause = PERIOD.max(began.elapsed() * 4);
            let text = self.text(&found, &render)?;
            if text != shown {
                let gap = if self.output == Some(Format::Yaml) { "---\n" } else { "\n" };
                if !terminal::try_print(&format!("{}{text}", if redraws { CLEAR } else { gap })) {
                    break;
                }
                shown = text;
            }
        }
        Ok(found)
    }

    fn text<T: Serialize>(&self, found: &T, render: impl Fn(&T, &mut Page)) -> Result<String> {
        Ok(match self.output {
            Some(Format::Json) => serde_json::to_string_pretty(found)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(found)?,
            format => {
                let mut page = Page::new(Table::new().width().map_or(80, usize::from), format.is_some());
                (page.is_terminal, page.has_color) = (stdout().is_terminal(), terminal::has_color());
                render(found, &mut page);
                page.text
            }
        })
    }
}

/// Text for a terminal. All that enters is cleaned.
pub struct Page {
    pub text: String,
    pub is_wide: bool,
    pub is_terminal: bool,
    width: usize,
    has_color: bool,
}

impl Page {
    pub fn new(width: usize, is_wide: bool) -> Self {
        Self { text: String::new(), is_wide, is_terminal: false, width: width.max(40), has_color: false }
    }

    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    pub fn say(&mut self, text: &str) {
        self.wrap("", "", text);
    }

    /// A paragraph whose first line starts with `first`, and its others with `rest`.
    pub fn wrap(&mut self, first: &str, rest: &str, text: &str) {
        // A size stays on one line with its unit.
        let text = terminal::clean(text).replace(" GiB", "\0GiB").replace(" MiB", "\0MiB");
        let (mut line, mut is_empty) = (first.to_owned(), true);
        for word in text.split(' ').filter(|word| !word.is_empty()) {
            if !is_empty && line.chars().count() + 1 + word.chars().count() > self.width.min(LONGEST_LINE) {
                self.row(&std::mem::replace(&mut line, rest.to_owned()));
            } else if !is_empty {
                line.push(' ');
            }
            line.push_str(&word.replace('\0', " "));
            is_empty = false;
        }
        self.row(&line);
    }

    pub fn notes(&mut self, notes: &[String]) {
        if !notes.is_empty() {
            self.gap();
        }
        notes.iter().for_each(|note| self.wrap("note: ", "  ", note));
    }

    /// A command to copy, which is never broken.
    pub fn command(&mut self, indent: &str, command: &str) {
        self.row(&format!("{indent}{}", terminal::clean(command)));
    }

    /// By how many columns a table would be wider than the terminal. What goes to a pipe is never too wide.
    pub fn excess(&self, header: &[&str], rows: Vec<Vec<Cell>>) -> usize {
        if !self.is_terminal || self.is_wide {
            return 0;
        }
        let lines = Self::new(self.width, false).table(header, rows);
        let widest = lines.iter().map(|line| line.trim_end().chars().count()).max().unwrap_or(0);
        widest.saturating_sub(self.width)
    }

    /// Adds a line of [`Self::table`].
    pub fn row(&mut self, line: &str) {
        self.text.extend([line.trim_end(), "\n"]);
    }

    /// The header's line, then one for each row. A heading that starts with `>` aligns its column right.
    pub fn table(&self, header: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Vec<String> {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).force_no_tty();
        if self.has_color {
            table.enforce_styling().style_text_only();
        }
        table.set_header(header.iter().map(|name| name.trim_start_matches('>'))).add_rows(rows);
        for (column, name) in table.column_iter_mut().zip(header) {
            column.set_padding((0, 2));
            if name.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.lines().collect()
    }
}

pub fn cell(text: impl ToString) -> Cell {
    Cell::new(terminal::clean(&text.to_string()))
}

/// A dash where it is unknown.
pub fn percent_cell(percent: Option<u32>) -> Cell {
    cell(percent.map_or("-".into(), |percent| format!("{percent}%")))
}

/// Red unless all is well.
pub fn state_cell(text: &str, is_well: bool) -> Cell {
    cell(text).fg(if is_well { Color::Green } else { Color::Red })
}

/// GiB to one decimal. Anything above nothing shows as at least 0.1.
pub fn gib(size: Mib) -> String {
    let gib = size.get() as f64 / 1024.0;
    format!("{:.1}", if size.is_zero() { 0.0 } else { gib.max(0.1) })
}

/// A bar that is empty only at nothing and full only at `whole`.
pub fn bar(part: Mib, whole: Mib) -> String {
    const CELLS: usize = 10;
    let filled = match () {
        () if part.is_zero() => 0,
        () if part >= whole => CELLS,
        () => ((part.get() as f64 / whole.get() as f64 * CELLS as f64).round() as usize).clamp(1, CELLS - 1),
    };
    "█".repeat(filled) + &"░".repeat(CELLS - filled)
}

pub fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_never_hides_the_first_or_the_last_mib() {
        let filled =
            [0, 1, 512, 1023, 1024, 9999].map(|mib| bar(Mib::new(mib), Mib::gib(1)).matches('█').count());
        assert_eq!(filled, [0, 1, 5, 9, 10, 10]);
    }

    #[test]
    fn wrapping_keeps_sizes_whole_and_escapes_controls() {
        let mut page = Page::new(40, false);
        page.wrap("- ", "  ", "the largest free share that is left: 6 GiB \x1b[2J");
        assert_eq!(page.text, "- the largest free share that is left:\n  6 GiB \\u{1b}[2J\n");
    }
}
