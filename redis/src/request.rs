//! Reading commands: an array of bulk strings, or a plain line of words.

use bytes::{Buf, Bytes, BytesMut};

const LINE_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Limits {
    pub arguments: usize,
    /// For all the arguments together.
    pub bytes: usize,
}

/// Takes each argument off the input as it completes, so a long command is never parsed twice.
#[derive(Default)]
pub struct Parser {
    arguments: Vec<Bytes>,
    missing: usize,
    bytes: usize,
}

impl Parser {
    /// `None` until a whole command has arrived. After an error the connection cannot go on.
    pub fn next(&mut self, input: &mut BytesMut, limits: Limits) -> Result<Option<Vec<Bytes>>, &'static str> {
        loop {
            let Some(end) = input.iter().take(LINE_BYTES_MAX).position(|&byte| byte == b'\n') else {
                return if input.len() < LINE_BYTES_MAX { Ok(None) } else { Err("a line is too long") };
            };
            let line = input[..end].trim_ascii_end();
            match (self.missing, line) {
                (0, [b'*', count @ ..]) => {
                    self.missing =
                        number(count).filter(|count| *count <= limits.arguments).ok_or("invalid multibulk length")?;
                    self.bytes = 0;
                    input.advance(end + 1);
                }
                (0, _) => {
                    let line = input.split_to(end + 1);
                    let words = line[..].split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
                    let words: Vec<Bytes> = words.map(Bytes::copy_from_slice).collect();
                    if !words.is_empty() {
                        return Ok(Some(words));
                    }
                }
                (_, [b'$', len @ ..]) => {
                    let len = number(len).ok_or("invalid bulk length")?;
                    if len > limits.bytes.saturating_sub(self.bytes) {
                        return Err("the command is too large");
                    }
                    let Some(bulk) = input.get(end + 1..end + 3 + len) else { return Ok(None) };
                    // Copied, so that a message waiting for a slow listener does not keep the whole input alive.
                    self.arguments.push(Bytes::copy_from_slice(
                        bulk.strip_suffix(b"\r\n").ok_or("a bulk string does not end in CRLF")?,
                    ));
                    input.advance(end + 3 + len);
                    self.bytes += len;
                    self.missing -= 1;
                    if self.missing == 0 {
                        return Ok(Some(std::mem::take(&mut self.arguments)));
                    }
                }
                _ => return Err("expected '$'"),
            }
        }
    }
}

fn number(digits: &[u8]) -> Option<usize> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMITS: Limits = Limits { arguments: 8, bytes: 64 };

    fn parse_in_pieces(bytes: &[u8], piece_len: usize) -> Result<Vec<Vec<Bytes>>, &'static str> {
        let (mut parser, mut input, mut commands) = (Parser::default(), BytesMut::new(), Vec::new());
        for piece in bytes.chunks(piece_len) {
            input.extend_from_slice(piece);
            while let Some(command) = parser.next(&mut input, LIMITS)? {
                commands.push(command);
            }
        }
        Ok(commands)
    }

    #[test]
    fn both_forms_are_read_and_values_are_binary_safe() {
        let commands = parse_in_pieces(b"PING  x\r\n\r\n*2\r\n$4\r\nECHO\r\n$3\r\n\r\n\0\r\n", 1).unwrap();
        assert_eq!(commands, [["PING", "x"], ["ECHO", "\r\n\0"]]);
    }

    #[test]
    fn a_declared_size_is_refused_before_its_bytes_arrive() {
        for bytes in
            [&b"*9\r\n"[..], b"*1\r\n$65\r\n", b"*1\r\n$-1\r\n", b"*1\r\n$99999999999999999999\r\n", b"*1\r\n*1\r\n"]
        {
            assert!(parse_in_pieces(bytes, 64).is_err());
        }
    }

    proptest! {
        #[test]
        fn the_result_does_not_depend_on_how_the_bytes_arrive(text in "([*$][0-3]\r\n|[a-c ]{0,3}\r?\n|.){0,12}", piece_len in 1_usize..9) {
            prop_assert_eq!(parse_in_pieces(text.as_bytes(), piece_len), parse_in_pieces(text.as_bytes(), 1024));
        }
    }
}
