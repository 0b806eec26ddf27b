//! Reading CSV as spreadsheets save it: any of their separators and line ends, with titles above the
//! header and empty rows between the others.

use std::{fmt::Display, fs::File, io::Read, ops::RangeInclusive, path::Path};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use csv::StringRecord;
use itertools::Itertools;
use vramshare_shared::text::quote;

use crate::input::{MAX_BYTES, read_text};

const MAX_LINE_BYTES: usize = 64 << 10;
pub const MAX_ROWS: usize = 100_000;
const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows may come before the header.
const TITLE_ROWS: usize = 30;

pub struct Sheet {
    file: String,
    separator: u8,
    header: Vec<String>,
    /// Each with its line.
    rows: Vec<(usize, StringRecord)>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    sheet: &'a Sheet,
    pub line: usize,
    cells: &'a StringRecord,
}

impl Sheet {
    pub fn open(path: &Path, required: &[&str]) -> Result<Self> {
        let source = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&path.display().to_string(), source, required)
    }

    /// The header is the first row that has the most of the `required` columns.
    pub fn parse(file: &str, source: impl Read, required: &[&str]) -> Result<Self> {
        let text = read_text(source, &mut { MAX_BYTES }).with_context(|| format!("cannot read {file}"))?;
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        if let Some(at) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
            bail!(
                "{file}, line {}: it is longer than the limit of {} KiB; save the file as CSV",
                at + 1,
                MAX_LINE_BYTES >> 10
            );
        }
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            records(&text, separator).take(TITLE_ROWS).map(move |(line, cells)| {
                let header = cells.iter().map(column_name).collect_vec();
                let missing = required.iter().filter(|name| !header.iter().any(|has| has == *name));
                (missing.collect_vec(), line, separator, header)
            })
        });
        let Some((missing, line, separator, header)) = candidates.min_by_key(|(missing, ..)| missing.len())
        else {
            bail!("{file} is empty; it needs a header with the columns {}", required.join(", "));
        };
        ensure!(
            missing.is_empty(),
            "{file}, line {line}: the header lacks {}; it needs the columns {}",
            missing.iter().join(", "),
            required.join(", ")
        );
        if let Some(twice) = header.iter().filter(|name| !name.is_empty()).duplicates().next() {
            bail!("{file}, line {line}: two columns are named {}; keep one", quote(twice));
        }

        // Files that were joined repeat the header.
        let is_header = |cells: &StringRecord| cells.iter().map(column_name).eq(header.iter().cloned());
        let rows = records(&text, separator).filter(|(at, cells)| *at > line && !is_header(cells));
        let rows = rows.take(MAX_ROWS + 1).collect_vec();
        ensure!(
            rows.len() <= MAX_ROWS,
            "{file} has more than the limit of {MAX_ROWS} rows; pass a part of it"
        );
        ensure!(!rows.is_empty(), "{file} has no rows below its header; add some");
        for (line, cells) in &rows {
            ensure!(
                cells.iter().skip(header.len()).all(str::is_empty),
                "{file}, line {line}, column {}: the row is longer than the header; put quotes around values \
                 that hold {:?}",
                header.len() + 1,
                char::from(separator)
            );
            // A quote that is never closed swallows the rows below it.
            let swallows = |cell: &str| {
                cell.lines().skip(1).any(|row| row.split(char::from(separator)).count() >= header.len())
            };
            if let Some(at) = cells.iter().position(swallows) {
                bail!("{file}, line {line}, column {}: a quote is not closed; close or remove it", at + 1);
            }
        }
        Ok(Self { file: file.to_owned(), separator, header, rows })
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.rows.iter().map(|(line, cells)| Row { sheet: self, line: *line, cells })
    }

    pub fn file(&self) -> &str {
        &self.file
    }

    /// The named columns that are not among these.
    pub fn other_columns(&self, known: &[&str]) -> Vec<String> {
        self.header
            .iter()
            .filter(|name| !name.is_empty() && !known.contains(&name.as_str()))
            .map(|name| quote(name))
            .collect()
    }

    pub fn has(&self, column: &str) -> bool {
        self.position(column).is_some()
    }

    fn position(&self, column: &str) -> Option<usize> {
        self.header.iter().position(|name| name == column)
    }
}

impl<'a> Row<'a> {
    /// Empty where the file has no such column.
    pub fn text(self, column: &str) -> &'a str {
        self.sheet.position(column).and_then(|at| self.cells.get(at)).unwrap_or_default()
    }

    /// `None` for an empty cell.
    pub fn optional(self, column: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        (!self.text(column).is_empty()).then(|| self.number(column, range)).transpose()
    }

    pub fn number(self, column: &str, range: RangeInclusive<u64>) -> Result<u64> {
        let text = self.text(column);
        let fix =
            || format!("write a whole number from {} to {}, in plain digits", range.start(), range.end());
        match whole_number(text, self.sheet.separator == b',') {
            Some(number) if range.contains(&number) => Ok(number),
            _ if text.is_empty() => Err(self.error(column, format!("the value is missing; {}", fix()))),
            Some(_) => Err(self.error(column, format!("{} is out of range; {}", quote(text), fix()))),
            None => Err(self.error(column, format!("cannot read {}; {}", quote(text), fix()))),
        }
    }

    pub fn error(self, column: &str, problem: impl Display) -> Error {
        let place = match self.sheet.position(column) {
            Some(at) => format!("column {} ({column})", at + 1),
            None => format!("missing column {column}"),
        };
        anyhow!("{}, line {}, {place}: {problem}", self.sheet.file, self.line)
    }
}

/// The rows that are neither empty nor comments, with their lines.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    // Text in memory, with rows of any length, gives the reader nothing to fail on.
    reader.from_reader(text.as_bytes()).into_records().flatten().filter_map(|cells| {
        let position = cells.position()?;
        // The reader's position is that of the empty lines before the row.
        let empty_lines = text.as_bytes()[position.byte() as usize..].iter().take_while(|b| **b == b'\n');
        let line = position.line() as usize + empty_lines.count();
        let first = cells.iter().find(|cell| !cell.trim_matches('\u{1a}').is_empty())?;
        let is_comment = first.starts_with("# ") && cells.iter().all(|cell| cell.parse::<u64>().is_err());
        // `a, "b"` keeps its quotes, since they do not start the field.
        let bare =
            |cell: &'_ str| cell.strip_prefix('"').and_then(|c| c.strip_suffix('"')).map(str::to_owned);
        let cells = cells.iter().map(|cell| bare(cell).unwrap_or_else(|| cell.to_owned()));
        (!is_comment).then(|| (line, cells.collect()))
    })
}

fn column_name(cell: &str) -> String {
    cell.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).join("_").to_lowercase()
}

/// Takes `64000`, `64000.00`, `6.4E+04` and `64 000`. `64,000` is taken only where commas separate the columns, since other
/// files may have decimal commas, and `64.000` never: it may mean 64.
fn whole_number(text: &str, commas_group: bool) -> Option<u64> {
    if text.contains(['e', 'E']) {
        let number: f64 = text.replace(',', ".").parse().ok()?;
        return (number >= 0.0 && number.fract() == 0.0).then_some(number as u64);
    }
    let zero_decimals = [".0", ".00", ",0", ",00"].into_iter().find_map(|end| text.strip_suffix(end));
    let is_mark = |c: char| c.is_whitespace() || matches!(c, '\'' | '\u{2019}') || (commas_group && c == ',');
    let groups = zero_decimals.unwrap_or(text).split(is_mark).collect_vec();
    let (first, rest) = groups.split_first()?;
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.iter().all(|group| group.len() == 3);
    (rest.is_empty() || is_grouped).then(|| groups.concat().parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(bytes: impl AsRef<[u8]>) -> Result<Vec<(usize, u64)>> {
        let sheet = Sheet::parse("f.csv", bytes.as_ref(), &["name", "cpu_milli"])?;
        sheet.rows().map(|row| Ok((row.line, row.number("cpu_milli", 1..=99_000)?))).collect()
    }

    #[test]
    fn a_spreadsheets_forms_give_the_same_value_and_the_true_line() {
        let utf16 = "\u{feff}name\tcpu_milli\r\né\t64000\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        for (text, line) in [
            (&b"name,cpu_milli\na,64000"[..], 2),
            (b"\xef\xbb\xbfName , CPU milli,\r\n\r\na,\"64,000\",\r\n,,\r\n", 3),
            (b"sep=;\nOur nodes;\n\nname;cpu_milli\ncaf\xe9;64000,00\n", 5),
            (b"cpu_milli,name\r\r\r64 000,a\r", 4),
            (b"name,cpu_milli\na,6.40E+04", 2),
            (&utf16.collect_vec(), 2),
        ] {
            assert_eq!(values(text).unwrap(), [(line, 64000)], "{}", text.escape_ascii());
        }
    }

    #[test]
    fn a_bad_or_ambiguous_value_is_named_with_its_line_and_column() {
        for value in ["64.000", "64,000", "0,500", "1.5", "-1", "6.4E-04", "8 cores", "", "0", "100000"] {
            let error = values(format!("name;cpu_milli\na;1\n\nb;{value}\n")).unwrap_err().to_string();
            assert!(error.starts_with("f.csv, line 4, column 2 (cpu_milli): "), "{error}");
            assert!(error.contains(value) && error.contains("from 1 to 99000"), "{error}");
        }
    }

    #[test]
    fn a_file_of_the_wrong_shape_is_refused_with_the_cause() {
        for (text, cause) in [
            ("", "is empty"),
            ("name,cpu\na,1", "line 1: the header lacks cpu_milli"),
            ("name,cpu_milli\n", "no rows"),
            ("name,cpu_milli,name\na,1,b", "two columns"),
            ("name,cpu_milli\na,64,000", "line 2, column 3: the row is longer"),
            ("cpu_milli,name\n1,\"a\n2,b\n", "line 2, column 2: a quote is not closed"),
            ("PK\x03\x04\0\0", "save it as CSV"),
            (&",".repeat(1 << 20), "line 1: it is longer than the limit of 64 KiB"),
        ] {
            let error = format!("{:#}", values(text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
