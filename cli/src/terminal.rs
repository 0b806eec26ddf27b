//! All output goes through here. Names and messages come from the cluster, so from other people, and
//! must not be able to move the cursor or retitle the window.

use std::io::{self, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
pub use vramshare_shared::text::some_of;

/// `text` as one line: whitespace controls become spaces, and other controls are spelt out.
pub fn clean(text: &str) -> String {
    let mut cleaned = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' => cleaned.push(' '),
            // The ranges are the marks that reverse the direction of text.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => cleaned.extend(c.escape_unicode()),
            c if c.is_control() => cleaned.extend(c.escape_unicode()),
            c => cleaned.push(c),
        }
    }
    cleaned
}

/// Whether standard output is a terminal whose user has not asked for plain text.
pub fn has_color() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// `text`, cleaned, and coloured where that is wanted.
pub fn paint(text: &str, color: AnsiColor) -> String {
    let style = if has_color() { color.on_default() } else { Style::new() };
    format!("{style}{}{style:#}", clean(text))
}

/// Prints one cleaned line.
pub fn say(text: impl AsRef<str>) {
    print(&format!("{}\n", clean(text.as_ref())));
}

/// Prints text whose parts are already clean. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) {
    try_print(text);
}

/// As [`print`], and says whether the reader is still there.
pub fn try_print(text: &str) -> bool {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
}

/// Prints an error on standard error.
pub fn complain(text: &str) {
    let _ = writeln!(io::stderr(), "error: {}", clean(text).trim_end());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_survives() {
        assert_eq!(clean("a\x1b[2Jb\r\nc\u{9b}\u{202e}é"), "a\\u{1b}[2Jb  c\\u{9b}\\u{202e}é");
    }
}
