//! Request paths, which are passed on byte for byte and so must be checked as any origin might read them.

use percent_encoding::percent_decode_str;

use crate::{Code, Name, Result};

/// Splits `/r/{service}{rest}`. The rest is empty or starts with `/` or `?`.
pub fn split_relay(target: &str) -> Option<(&str, &str)> {
    let target = target.strip_prefix("/r/")?;
    Some(target.split_at(target.find(['/', '?']).unwrap_or(target.len())))
}

pub fn decode_name(segment: &str) -> Result<Name> {
    percent_decode_str(segment).decode_utf8_lossy().parse()
}

/// Refuses a path whose `..` segments could climb above its root.
///
/// Origins differ on whether `%2F` and `\` separate segments and `;` ends one, so each is taken in the way that climbs
/// furthest.
pub fn check_stays_below_root(path: &str) -> Result<()> {
    if !path.contains("..") && !path.contains('%') {
        return Ok(());
    }
    let mut depth = 0_usize;
    for segment in path.split('/') {
        let decoded: Vec<u8> = percent_decode_str(segment).collect();
        for (index, piece) in decoded.split(|byte| b"/\\".contains(byte)).enumerate() {
            match piece.split(|byte| b";\0".contains(byte)).next().unwrap_or_default().trim_ascii() {
                b".." if depth == 0 => {
                    return Err(Code::InvalidRequest.because("the path's '..' segments leave the service"));
                }
                b".." => depth -= 1,
                b"" | b"." => {}
                _ => depth += usize::from(index == 0),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_dot_segments_leaves_the_root() {
        for path in [
            "/..",
            "/a/../..",
            "/%2e%2E/x",
            "/..%2fx",
            "/a%2Fb/../..",
            "//..",
            "/./..",
            "/..;/x",
            "/..\\x",
            "/.%2e%5cx",
        ] {
            assert!(check_stays_below_root(path).is_err(), "{path}");
        }
        for path in ["/", "/a/../b", "/a..b/...", "/%2F/x%20y", "/a%2Fb/.."] {
            assert!(check_stays_below_root(path).is_ok(), "{path}");
        }
    }
}
