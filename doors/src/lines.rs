//! Splits a byte stream into lines, each of which becomes a message, for `--lines` and the HTTP parameter `lines`.
//!
//! Text with a UTF-16 byte order mark is converted to UTF-8. Any other input passes through byte for byte, so lines
//! need not be text.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use encoding_rs::{DecoderResult, Encoding, UTF_8};
use tokio_util::codec::Decoder;
use waypost_mcl::limits::BODY;

/// The bytes requested from the system in one read. The lines of one read go to the agent together.
const READ: usize = 256 << 10;

/// Why the input cannot be split into messages.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it means")]
pub enum LineError {
    #[error("cannot read stdin: {0}")]
    Read(io::Error),
    #[error("line {0} is over the limit of {BODY} bytes; split it, and send again from that line")]
    TooLong(u64),
    #[error(
        "line {0} is not valid UTF-16, though the input starts with its byte order mark; save it as UTF-8, and send \
         again from that line"
    )]
    NotUtf16(u64),
    #[error(
        "the text looks like UTF-16 with no byte order mark; save it as UTF-8, or if it is binary, start it with a \
         UTF-8 byte order mark"
    )]
    Unmarked,
}

impl From<io::Error> for LineError {
    fn from(cause: io::Error) -> Self {
        Self::Read(cause)
    }
}

/// Converts UTF-16 input to UTF-8 as it arrives.
struct Transcoder {
    decoder: encoding_rs::Decoder,
    /// The converted text that has not been split into lines yet.
    text: BytesMut,
    /// Whether the decoder has met the end of the input, or invalid bytes. Nothing more is converted then.
    has_ended: bool,
    is_malformed: bool,
}

impl Transcoder {
    fn convert(&mut self, input: &mut BytesMut, at_end: bool) {
        if !self.has_ended {
            let most = self.decoder.max_utf8_buffer_length_without_replacement(input.len());
            let mut text = String::with_capacity(most.expect("the input fits in memory"));
            let (result, _) = self.decoder.decode_to_string_without_replacement(input, &mut text, at_end);
            self.is_malformed = result != DecoderResult::InputEmpty;
            self.has_ended = at_end || self.is_malformed;
            self.text.extend_from_slice(text.as_bytes());
        }
        input.clear();
    }
}

/// Whether exactly every other byte is zero, as in ASCII text encoded as UTF-16.
fn looks_like_utf16(line: &[u8]) -> bool {
    line.len() >= 4 && line.windows(2).all(|pair| (pair[0] == 0) != (pair[1] == 0))
}

/// A decoder that yields lines. It drops a byte order mark and the CR of each CRLF, and converts UTF-16 to UTF-8.
pub struct Lines {
    keep_empty: bool,
    /// Whether the start of the input has been checked for a byte order mark.
    has_started: bool,
    utf16: Option<Transcoder>,
    /// Whether the input has no byte order mark, and its first line has yet to be checked for unmarked UTF-16.
    may_be_unmarked_utf16: bool,
    /// The number of the line being read.
    number: u64,
    /// How many bytes of the current line are known to contain no newline.
    searched: usize,
}

impl Lines {
    /// Creates a decoder, which skips empty lines unless `keep_empty` is set.
    pub fn new(keep_empty: bool) -> Self {
        Self {
            keep_empty,
            has_started: false,
            utf16: None,
            may_be_unmarked_utf16: false,
            number: 1,
            searched: 0,
        }
    }

    fn next(&mut self, input: &mut BytesMut, at_end: bool) -> Result<Option<Bytes>, LineError> {
        if !self.has_started {
            // A byte order mark has up to three bytes, and none of them is a newline.
            if input.len() < 3 && !input.contains(&b'\n') && !at_end {
                return Ok(None);
            }
            let (encoding, mark) = Encoding::for_bom(input).unwrap_or((UTF_8, 0));
            input.advance(mark);
            (self.has_started, self.may_be_unmarked_utf16) = (true, mark == 0);
            self.utf16 = (encoding != UTF_8).then(|| Transcoder {
                decoder: encoding.new_decoder_without_bom_handling(),
                text: BytesMut::new(),
                has_ended: false,
                is_malformed: false,
            });
        }
        let Some(mut utf16) = self.utf16.take() else { return self.split(input, at_end) };
        utf16.convert(input, at_end);
        let line = self.split(&mut utf16.text, at_end && !utf16.is_malformed)?;
        if line.is_none() && utf16.is_malformed {
            return Err(LineError::NotUtf16(self.number));
        }
        self.utf16 = Some(utf16);
        Ok(line)
    }

    /// Takes the next line out of `buffer`, if all of it is there.
    fn split(&mut self, buffer: &mut BytesMut, at_end: bool) -> Result<Option<Bytes>, LineError> {
        loop {
            let newline = memchr::memchr(b'\n', &buffer[self.searched..]);
            let length = match newline {
                Some(at) => self.searched + at,
                None if at_end && !buffer.is_empty() => buffer.len(),
                // The longest line may be followed by a CR.
                None if buffer.len() > BODY + 1 => return Err(LineError::TooLong(self.number)),
                None => {
                    self.searched = buffer.len();
                    buffer.reserve(READ);
                    return Ok(None);
                }
            };
            let mut line = buffer.split_to(length).freeze();
            if newline.is_some() {
                buffer.advance(1);
                line.truncate(line.len() - usize::from(line.ends_with(b"\r")));
            }
            if line.len() > BODY {
                return Err(LineError::TooLong(self.number));
            }
            if !line.is_empty() && std::mem::take(&mut self.may_be_unmarked_utf16) && looks_like_utf16(&line)
            {
                return Err(LineError::Unmarked);
            }
            (self.number, self.searched) = (self.number + 1, 0);
            if self.keep_empty || !line.is_empty() {
                return Ok(Some(line));
            }
        }
    }
}

impl Decoder for Lines {
    type Item = Bytes;
    type Error = LineError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, LineError> {
        self.next(buffer, false)
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, LineError> {
        self.next(buffer, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes `input` as if it arrived `step` bytes at a time.
    fn read(input: &[u8], step: usize, keep_empty: bool) -> Result<Vec<Bytes>, LineError> {
        let (mut codec, mut buffer, mut lines) = (Lines::new(keep_empty), BytesMut::new(), Vec::new());
        for (piece, at_end) in input.chunks(step).map(|piece| (piece, false)).chain([(&[][..], true)]) {
            buffer.extend_from_slice(piece);
            while let Some(line) = codec.next(&mut buffer, at_end)? {
                lines.push(line);
            }
        }
        Ok(lines)
    }

    #[test]
    fn lines_are_the_same_for_every_encoding_and_read_size() {
        let text = "\u{feff}one\r\n\r\n t\rwo \n\n\u{a0a}\u{1f4e6}";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for input in [text.into(), text[3..].into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            for step in 1..=input.len() {
                assert_eq!(read(&input, step, false).unwrap(), ["one", " t\rwo ", "\u{a0a}\u{1f4e6}"]);
                assert_eq!(read(&input, step, true).unwrap().len(), 5);
            }
        }
    }

    #[test]
    fn binary_lines_pass_unchanged() {
        assert_eq!(read(b"\xEF\xBB", 1, false).unwrap(), [&b"\xEF\xBB"[..]]);
        assert_eq!(read(b"\xFF\0\n", 1, false).unwrap(), [&b"\xFF\0"[..]]);
        assert_eq!(read(b"\xEF\xBB\xBFa\0b\0\n", 1, false).unwrap(), ["a\0b\0"]);
        assert_eq!(read(b"a\na\0b\0\n", 1, false).unwrap(), ["a", "a\0b\0"]);
    }

    #[test]
    fn errors_give_the_line_number() {
        let line = |length, end: &str| format!("first\n{}{end}", "x".repeat(length)).into_bytes();
        assert_eq!(read(&line(BODY, "\r\n"), 4096, false).unwrap()[1].len(), BODY);
        for too_long in [line(BODY + 1, "\n"), line(BODY + 1, ""), line(3 * BODY, "")] {
            assert!(matches!(read(&too_long, 4096, false), Err(LineError::TooLong(2))));
        }
        assert!(matches!(read(b"\xFF\xFEa\0\n\0\0\xD8", 1, false), Err(LineError::NotUtf16(2))));
    }
}
