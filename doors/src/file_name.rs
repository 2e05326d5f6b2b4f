//! Carries a file's name in the headers of a message, and derives a safe name for the receiver to save it under.
//!
//! A file name can be any bytes, but a header is UTF-8 text. So the header `filename` always has a readable form of the
//! name. If that form loses information, `filename-base64` has the exact bytes. Received names are untrusted.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use base64::prelude::{BASE64_STANDARD, Engine};
use waypost_mcl::Content;

const READABLE: &str = "filename";
const EXACT: &str = "filename-base64";

/// The most bytes that file systems allow in a name.
const NAME_BYTES: usize = 255;

/// Adds the headers for the file name `name`, unless the user has already set `filename`.
pub fn attach(content: Content, name: &OsStr) -> Content {
    if content.header(READABLE).is_some() {
        return content;
    }
    let content = content.with_header(READABLE, readable(name.as_bytes()));
    // A receiver treats a backslash in the readable form as a Windows path separator, so such a name needs the exact
    // form too.
    if name.to_str().is_some_and(|name| !name.contains('\\')) || content.header(EXACT).is_some() {
        return content;
    }
    content.with_header(EXACT, BASE64_STANDARD.encode(name.as_bytes()))
}

/// The name as text, with `%XX` for each byte that is not UTF-8.
fn readable(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    text
}

/// The paths that a message names, best first, each with the separator bytes that apply to it.
fn paths(content: &Content) -> impl Iterator<Item = (Vec<u8>, &'static [u8])> + use<> {
    let text = content.header(READABLE);
    let exact = content.header(EXACT).and_then(|exact| BASE64_STANDARD.decode(exact).ok());
    // A program that forwards the file may have changed `filename` alone, which makes the exact form stale.
    let exact = exact.filter(|exact| text == Some(&readable(exact)));
    exact.map(|exact| (exact, &b"/"[..])).into_iter().chain(text.map(|text| (text.into(), &b"/\\"[..])))
}

/// The names to save `content` under, best first. There may be two, since a file system can refuse the exact name.
pub fn choices(content: &Content) -> impl Iterator<Item = OsString> {
    paths(content).filter_map(|(path, separators)| safe(&path, separators)).map(OsString::from_vec)
}

/// Like [`choices`], but keeps the folders, and returns each path as its components. No component is hidden or leads
/// out of its folder.
pub(crate) fn choices_with_folders(content: &Content) -> impl Iterator<Item = Vec<OsString>> {
    let part = |part: &[u8]| {
        let is_unfit = |(at, byte): (usize, &u8)| *byte == 0 || (at == 0 && *byte == b'.');
        OsString::from_vec(
            part.iter().enumerate().map(|it| if is_unfit(it) { b'_' } else { *it.1 }).collect(),
        )
    };
    let split = move |(path, separators): (Vec<u8>, &[u8])| {
        let parts = path.split(|byte| separators.contains(byte));
        Vec::from_iter(parts.filter(|part| !matches!(*part, b"" | b"." | b"..")).map(part))
    };
    paths(content).map(split).filter(|parts| !parts.is_empty())
}

/// Whether a file system has refused a name for its length, its encoding or one of its characters.
pub fn is_refused(error: &std::io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::NAMETOOLONG | Errno::ILSEQ | Errno::INVAL))
}

/// The last component of an untrusted path, changed so that it is not hidden, does not look like an option, and has no
/// control characters.
fn safe(path: &[u8], separators: &[u8]) -> Option<Vec<u8>> {
    let mut parts = path.rsplit(|byte| separators.contains(byte));
    let last = parts.find(|part| part.iter().any(|byte| !b". ".contains(byte)))?;
    let mut name: Vec<u8> = match str::from_utf8(last) {
        Ok(text) => text.replace(char::is_control, "_").into(),
        Err(_) => last.iter().map(|&byte| if byte.is_ascii_control() { b'_' } else { byte }).collect(),
    };
    if b".- ".contains(&name[0]) {
        name[0] = b'_';
    }
    Some(name)
}

/// Inserts `number` before the extensions of `name`, unless it is 0, and shortens the result to fit a file system.
pub fn numbered(name: &OsStr, number: u64) -> OsString {
    let (name, number) = (name.as_bytes(), if number == 0 { String::new() } else { format!(".{number}") });
    let (stem, extension) = name.split_at(name.iter().position(|&byte| byte == b'.').unwrap_or(name.len()));
    let available = NAME_BYTES - number.len();
    let extension = cut(extension, available.saturating_sub(stem.len()).max(available / 2));
    OsString::from_vec([cut(stem, available - extension.len()), number.as_bytes(), extension].concat())
}

/// Truncates `text` to at most `most` bytes, at a character boundary if it is UTF-8.
fn cut(text: &[u8], most: usize) -> &[u8] {
    &text[..str::from_utf8(text).map_or(most.min(text.len()), |text| text.floor_char_boundary(most))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_in_its_folder_and_on_one_line() {
        let cases = [
            ("../../etc/passwd", Some("passwd")),
            ("/etc/", Some("etc")),
            (r"C:\Users\report.pdf", Some("report.pdf")),
            (".bashrc", Some("_bashrc")),
            ("-rf", Some("_rf")),
            ("a\nb\0", Some("a_b_")),
            ("blåbær 1.txt", Some("blåbær 1.txt")),
            ("..", None),
            ("/./ /", None),
            ("", None),
        ];
        for (given, saved) in cases {
            let content = Content::default().with_header(READABLE, given);
            assert_eq!(choices(&content).next(), saved.map(OsString::from), "{given:?}");
        }
        let content = attach(Content::default(), OsStr::from_bytes(b"../.\xff\n"));
        assert_eq!(Vec::from_iter(choices(&content)), [OsStr::from_bytes(b"_\xff_"), OsStr::new("_%FF_")]);
    }

    #[test]
    fn a_long_name_is_cut_only_as_far_as_it_must_be() {
        let name = OsString::from("€".repeat(83) + ".tar.z");
        assert_eq!(numbered(&name, 0), name);
        assert_eq!(numbered(&name, 1), OsString::from("€".repeat(82) + ".1.tar.z"));
        assert_eq!(numbered(OsStr::new(&format!("a.{}", "b".repeat(300))), 7).len(), NAME_BYTES);
    }
}
