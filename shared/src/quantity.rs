//! Kubernetes quantities (`4Gi`, `500m`, `1e3`), read exactly.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is not a number")]
    Malformed,
    #[error("is negative")]
    Negative,
    #[error("is too large")]
    TooLarge,
}

/// Far longer than any quantity that fits 64 bits.
const MAX_LENGTH: usize = 64;

/// Reads a quantity in millionths, rounding up.
pub fn micros(text: &str) -> Result<u128, Error> {
    let text = text.trim();
    if text.len() > MAX_LENGTH {
        return Err(Error::Malformed);
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_ends = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_ends);
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    if decimals.contains('.') || whole.len() + decimals.len() == 0 {
        return Err(Error::Malformed);
    }
    let (twos, tens) = scale(suffix).ok_or(Error::Malformed)?;
    let digits: u128 = format!("{whole}{decimals}").parse().map_err(|_| Error::TooLarge)?;
    if digits == 0 {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err(Error::Negative);
    }

    let value = digits.checked_mul(1 << twos).ok_or(Error::TooLarge)?;
    let tens = i64::from(tens) + 6 - decimals.len() as i64;
    let power = u32::try_from(tens.unsigned_abs()).ok().and_then(|tens| 10u128.checked_pow(tens));
    if tens >= 0 {
        power.and_then(|power| value.checked_mul(power)).ok_or(Error::TooLarge)
    } else {
        Ok(power.map_or(1, |power| value.div_ceil(power)))
    }
}

/// Reads a quantity in whole units, rounding up as Kubernetes does.
pub fn units(text: &str) -> Result<u64, Error> {
    micros(text)?.div_ceil(1_000_000).try_into().map_err(|_| Error::TooLarge)
}

/// Reads a quantity in thousandths, rounding up.
pub fn millis(text: &str) -> Result<u64, Error> {
    micros(text)?.div_ceil(1_000).try_into().map_err(|_| Error::TooLarge)
}

/// A suffix as powers of two and of ten.
fn scale(suffix: &str) -> Option<(u32, i32)> {
    Some(match suffix {
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_gives_its_exact_value() {
        for (text, value) in [
            ("4Gi", 4 << 30),
            ("1.5Gi", 3 << 29),
            ("4G", 4_000_000_000),
            ("3000m", 3),
            ("1e3", 1000),
            ("+.5k", 500),
            ("1n", 1),
            ("1e-999", 1),
            ("-0", 0),
        ] {
            assert_eq!(units(text), Ok(value), "{text}");
        }
        assert_eq!(millis("0.25"), Ok(250));
    }

    #[test]
    fn bad_quantities_are_told_apart() {
        for text in ["", ".", "Gi", "4GB", "1.2.3", "0,5", "4 Gi", "1e", "--1"] {
            assert_eq!(units(text), Err(Error::Malformed), "{text}");
        }
        assert_eq!(units("-1"), Err(Error::Negative));
        for text in ["1e100", "99999999999999999999Ei", "1e2147483647"] {
            assert_eq!(units(text), Err(Error::TooLarge), "{text}");
        }
    }
}
