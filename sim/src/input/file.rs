//! Reads an input file, and detects its format from its content. The file's name and extension are ignored.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use waypost_config::text;

use super::error::InputError;
use super::limits::{FILE_BYTES, JSON_BYTES};
use super::topology::Topology;
use super::{encoding, gml, graphml, hdtn, ion};

/// The content of an input file.
pub(super) enum Content {
    /// The text of a scenario.
    Scenario(String),
    /// A topology or a contact plan.
    Topology(Topology),
}

#[derive(Debug, PartialEq, Eq)]
enum Format {
    Toml,
    GraphMl,
    Gml,
    Ion,
    Hdtn,
}

fn format_of(text: &str) -> Option<Format> {
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let is_toml = |line: &str| {
        let is_key = |key: &str| !key.trim().contains(char::is_whitespace);
        line.starts_with('[') || line.split_once('=').is_some_and(|(key, _)| is_key(key))
    };
    let opens_graph = |before: &str| {
        before.split_whitespace().next_back().is_some_and(|key| key.eq_ignore_ascii_case("graph"))
    };
    match lines().next()? {
        first if first.starts_with('<') => Some(Format::GraphMl),
        first if first.starts_with('{') => Some(Format::Hdtn),
        first if is_toml(first) => Some(Format::Toml),
        _ if ion::is_plan(text) => Some(Format::Ion),
        _ if text.split('[').any(opens_graph) => Some(Format::Gml),
        _ => lines().any(is_toml).then_some(Format::Toml),
    }
}

pub(super) fn read(path: &Path) -> Result<Content, InputError> {
    let refuse = |cause: &str| InputError::new(path.display(), cause);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(JSON_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("cannot read it: {error}")))?;
    let text = text::decode(&bytes);
    let limit = if text.trim_start().starts_with('{') { JSON_BYTES } else { FILE_BYTES };
    if bytes.len() as u64 > limit {
        return Err(refuse(&format!(
            "cannot read it: it is larger than {limit} bytes, which is the limit for such a file"
        )));
    }
    let format = format_of(&text).filter(|_| !text.contains('\0'));
    let has_labels = matches!(format, Some(Format::GraphMl | Format::Gml));
    let (text, remarks) = if has_labels { encoding::decode(&bytes) } else { (text, Vec::new()) };
    let read = match format {
        Some(Format::Toml) => return Ok(Content::Scenario(text)),
        Some(Format::GraphMl) => graphml::read,
        Some(Format::Gml) => gml::read,
        Some(Format::Ion) => ion::read,
        Some(Format::Hdtn) => hdtn::read,
        None => {
            return Err(refuse(
                "line 1: this file is not a scenario (TOML), a topology (GraphML, GML) or a contact plan (ION, HDTN); \
                 `waypost sim example` prints a scenario",
            ));
        }
    };
    let mut topology = read(&text).map_err(|flaw| flaw.in_file(path.display(), &text))?;
    topology.remarks.extend(remarks);
    if topology.sites.is_empty() {
        let hint =
            topology.remarks.first().map_or("a topology needs nodes, and a plan needs contacts", |it| it);
        return Err(refuse(&format!("this file has no sites; {hint}")));
    }
    Ok(Content::Topology(topology))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::input::Study;

    #[test]
    fn bom_and_crlf_change_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for clean in [
            "graph [\nnode [ id 1 label \"Zürich\" ]\nedge [ source 1 target 1 ] ]",
            "<?xml version='1.0'?>\n<graphml><graph>\n<node id='東京'/><edge source='東京' target='東京'/></graph></graphml>",
            "s\na contact +0 +9 1 2 5\nq\n",
            "{\"contacts\": [\n{\"source\": 1, \"dest\": 2, \"endTime\": 9}]}",
        ] {
            let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
            let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let [clean, saved, utf16] = [clean.as_bytes(), saved.as_bytes(), &utf16].map(|bytes| {
                fs::write(&file, bytes).unwrap();
                let Content::Topology(topology) = read(file.path()).unwrap() else { panic!("{clean}") };
                (topology.outline(), topology.remarks)
            });
            assert_eq!([&saved, &utf16], [&clean; 2]);
        }
    }

    #[test]
    fn remarks_name_the_topology_file_of_a_scenario() {
        let folder = tempfile::tempdir().unwrap();
        let scenario = folder.path().join("s");
        fs::write(&scenario, "topology.file = 'map'\nsite = { name = 'Zürich', leaf = true }").unwrap();
        fs::write(folder.path().join("map"), b"graph [\nnode [ id 1 label \"Z\xfcrich\" ] ]").unwrap();
        let built =
            Study { files: vec![scenario], ..Study::default() }.variants().unwrap()[0].build(1).unwrap();
        assert_eq!(
            built.remarks,
            ["map: lines that are not UTF-8 were read as Latin-1 (1: \"Zürich\" on line 2)"]
        );
    }

    #[test]
    fn format_is_detected_from_content() {
        for (text, format) in [
            ("# graph [\n\n[topology]", Some(Format::Toml)),
            ("name = 'a graph [1]'", Some(Format::Toml)),
            ("oops\nuntil = '1h'", Some(Format::Toml)),
            ("\n<?xml version='1.0'?>", Some(Format::GraphMl)),
            ("Creator \"a=b\"\ngraph\n[\n]", Some(Format::Gml)),
            ("## begin ionadmin\n1 1 ''\ns\na  contact +0 +1 1 2 3", Some(Format::Ion)),
            ("{\"a=b\":1}", Some(Format::Hdtn)),
            ("# nothing\n", None),
            ("Dear reader,", None),
        ] {
            assert_eq!(format_of(text), format, "{text:?}");
        }
    }
}
