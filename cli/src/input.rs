//! Reading the files that users name.

use std::io::Read;

use anyhow::{Result, ensure};

/// Parsed, a file can take some tens of times its size.
pub const MAX_BYTES: usize = 16 << 20;

/// Reads UTF-8, or UTF-16 with a byte order mark. `budget` is what is left of [`MAX_BYTES`].
pub fn read_text(source: impl Read, budget: &mut usize) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(*budget as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= *budget,
        "the input is larger than the limit of {} MiB; pass a part of it",
        MAX_BYTES >> 20
    );
    *budget -= bytes.len();
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "it is not UTF-8 text; save it as CSV, YAML or JSON in UTF-8");
    // Files that were joined with `cat` have a byte order mark at the start of each part.
    Ok(text.replace('\u{feff}', ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_input_is_refused_at_the_limit_which_several_files_share() {
        let error = read_text(std::io::repeat(b'x'), &mut { MAX_BYTES }).unwrap_err();
        assert!(error.to_string().contains("limit of 16 MiB"), "{error}");
        let mut budget = 5;
        assert_eq!(read_text(&b"abc"[..], &mut budget).unwrap(), "abc");
        assert!(read_text(&b"abc"[..], &mut budget).is_err());
    }
}
