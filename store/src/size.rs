//! Byte sizes as people write and read them.

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Parses `4096`, `4gb`, `1.5 GiB` and the like. Every unit is a power of 1024, with or without the `i`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let fault = || format!("{text:?} is not a size; write it like 512MiB or 4GiB");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let power = match unit.as_bytes() {
        [] | [b'b'] => 0,
        [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
            1 + b"kmgtp".iter().position(|known| known == prefix).ok_or_else(fault)?
        }
        _ => return Err(fault()),
    };
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits = [whole, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) || digits.len() > 20 {
        return Err(fault());
    }
    let scaled = digits.parse::<u128>().map_err(|_| fault())? << (10 * power);
    u64::try_from(scaled / 10u128.pow(fraction.len() as u32))
        .map_err(|_| format!("size {text:?} is too large"))
}

/// Formats a size with one decimal, like `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1) {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_means_the_same() {
        for text in ["4gb", "4 GiB", " 4G\r\n", "4Gi", "4096 mb", "4294967296", "4294967296 B", "4.0GB"] {
            assert_eq!(parse_size(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(parse_size(".0625GB"), Ok(64 << 20));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "GiB", "-1", "+1", "1,5GB", "50%", "1e3", "4 gigs", "1.2.3", "1 2", "99999999P", "é"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        assert_eq!([0, 1023, 1536, 3 << 30].map(format_size), ["0 B", "1023 B", "1.5 KiB", "3.0 GiB"]);
    }
}
