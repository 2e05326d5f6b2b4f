//! Decodes GraphML and GML files, which older tools save in Latin-1 or another legacy encoding.

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use waypost_config::text;

use super::remarks::{Remarks, quoted};

/// The text of a file, and a remark if its encoding had to be guessed.
///
/// Valid UTF-8 is read as such whatever the file declares, since editors convert a file and leave its declaration.
pub(super) fn decode(bytes: &[u8]) -> (String, Vec<String>) {
    let is_utf16 = Encoding::for_bom(bytes).is_some_and(|(encoding, _)| encoding != UTF_8);
    // ISO-2022-JP uses only the bytes of ASCII, so those alone do not prove that a file is in UTF-8.
    if is_utf16 || (!bytes.is_ascii() && str::from_utf8(bytes).is_ok()) {
        return (text::decode(bytes), Vec::new());
    }
    match declared(bytes) {
        Some(encoding) => (text::decode(encoding.decode(bytes).0.as_bytes()), Vec::new()),
        None => with_latin_1(bytes),
    }
}

/// The legacy encoding that the XML declaration names, if any.
fn declared(bytes: &[u8]) -> Option<&'static Encoding> {
    let tag = bytes.trim_ascii_start().split(|&byte| byte == b'>').next()?;
    let tag = str::from_utf8(tag).ok()?.to_ascii_lowercase();
    let (_, rest) = tag.strip_prefix("<?xml")?.split_once("encoding")?;
    let label = rest.split(['"', '\'']).nth(1)?;
    // The output encoding of UTF-16 is UTF-8. A declaration that could be read as ASCII is not in UTF-16.
    Encoding::for_label(label.as_bytes()).filter(|encoding| encoding.output_encoding() != UTF_8)
}

/// Reads each line that is not UTF-8 as Windows-1252, which extends Latin-1.
fn with_latin_1(bytes: &[u8]) -> (String, Vec<String>) {
    let (mut all, mut remarks, mut first) = (String::new(), Remarks::default(), None);
    for line in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
        if let Ok(line) = str::from_utf8(line) {
            all.push_str(line);
            continue;
        }
        let line = WINDOWS_1252.decode_without_bom_handling(line).0;
        let at = *first.get_or_insert_with(|| text::decode(all.as_bytes()).len());
        let word = line.split([' ', '\t', '\r', '\n', '"', '<', '>']).find(|word| !word.is_ascii());
        remarks.note(at, "lines that are not UTF-8 were read as Latin-1", quoted(word.unwrap_or_default()));
        all.push_str(&line);
    }
    let text = text::decode(all.as_bytes());
    let remarks = remarks.into_sentences(&text);
    (text, remarks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn declared_encoding_applies_unless_the_file_is_utf_8() {
        for (label, bytes, word) in [
            ("ISO-8859-1", &b"Z\xfcrich"[..], "Zürich"),
            ("ISO-8859-1", "Zürich".as_bytes(), "Zürich"),
            ("windows-1251", b"\xcc\xee\xf1\xea\xe2\xe0", "Москва"),
            ("Shift_JIS", b"\x93\x8c\x8b\x9e", "東京"),
            ("UTF-16", b"Oslo", "Oslo"),
        ] {
            let declaration = format!("<?xml version='1.0' encoding = \"{label}\"?>");
            let (text, remarks) = decode(&[declaration.as_bytes(), b"\r\n", bytes].concat());
            assert_eq!((text, remarks), (format!("{declaration}\n{word}"), vec![]));
        }
    }

    #[test]
    fn undeclared_legacy_text_is_latin_1_with_a_remark() {
        let (text, remarks) = decode(b"\xef\xbb\xbfK\xc3\xb6ln\r\n\r\nlabel \"Z\xfcrich\"\r\nTroms\xf8");
        assert_eq!(text, "Köln\n\nlabel \"Zürich\"\nTromsø");
        assert_eq!(
            remarks,
            ["lines that are not UTF-8 were read as Latin-1 (2, such as \"Zürich\" on line 3)"]
        );
    }
}
