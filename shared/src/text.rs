//! Small helpers for putting text, some of it from users, into messages and keys.

/// Quotes a user's text for a message: control characters are escaped and long values cut short.
pub fn quote(text: &str) -> String {
    format!("{:?}", shorten(text, 64))
}

/// Cuts text to at most `bytes` bytes, marking the cut.
pub fn shorten(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(bytes.saturating_sub(3))])
}

/// "1 card", "2 cards".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// "a, b, c and 4 more": enough to act on, at any cluster size.
pub fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 3;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// FNV-1a. Digests are stored in labels and ledgers, so they must not change with the compiler's hasher.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = parts.into_iter().flat_map(|part| part.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

pub fn parse_time(text: &str) -> Result<jiff::SignedDuration, &'static str> {
    let time = text
        .parse::<jiff::Span>()
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()));
    time.ok().filter(|time| !time.is_negative()).ok_or("write a time with its unit, such as 30m, 2h or 1d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_escapes_control_characters_and_cuts_between_characters() {
        assert_eq!(quote("a\u{1b}[2J\n"), r#""a\u{1b}[2J\n""#);
        assert_eq!(shorten("ééééé", 8), "éé...");
    }
}
