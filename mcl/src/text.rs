//! Reads text files however an editor saved them: in UTF-8, or in UTF-16 with a byte order mark, and with any
//! line ends. Configs, key files, invitations and scenarios are all read this way.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

/// Reads a file and [decodes](decode) it. Fails if the file is larger than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is larger than {limit} bytes, which is the limit for such a file");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(decode(&bytes))
}

/// Turns UTF-8 or UTF-16 into text with no byte order mark, whose lines end in `\n`.
///
/// Invalid bytes become U+FFFD, so a comment that was saved in a legacy code page does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let text = UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    // Where files were concatenated, a byte order mark may start a later line.
    text.replace("\n\u{feff}", "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_reads_the_same() {
        assert_eq!(decode("é = 1\nb\n".as_bytes()), "é = 1\nb\n");
        for saved in ["\u{feff}é = 1\nb\n", "\u{feff}é = 1\r\nb\r\n", "\u{feff}é = 1\rb\r"] {
            let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes), "é = 1\nb\n", "{bytes:?}");
            }
        }
        assert_eq!(decode(b"# caf\xe9\n"), "# caf\u{fffd}\n");
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(read(Path::new("/dev/zero"), 100).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
    }
}
