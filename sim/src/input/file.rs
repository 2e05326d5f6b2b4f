//! Reads an input file, and detects its format from its content. The file's name and extension are ignored.

use std::path::Path;

use waypost_config::text;

use super::error::InputError;
use super::limits::FILE_BYTES;
use super::topology::Topology;
use super::{gml, graphml, plan};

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
    Plan,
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
        first if is_toml(first) => Some(Format::Toml),
        _ if plan::is_plan(text) => Some(Format::Plan),
        _ if text.split('[').any(opens_graph) => Some(Format::Gml),
        _ => lines().any(is_toml).then_some(Format::Toml),
    }
}

pub(super) fn read(path: &Path) -> Result<Content, InputError> {
    let refuse = |cause: &str| InputError::new(path.display(), cause);
    let text = text::read(path, FILE_BYTES).map_err(|error| refuse(&format!("cannot read it: {error}")))?;
    let read = match format_of(&text).filter(|_| !text.contains('\0')) {
        Some(Format::Toml) => return Ok(Content::Scenario(text)),
        Some(Format::GraphMl) => graphml::read,
        Some(Format::Gml) => gml::read,
        Some(Format::Plan) => plan::read,
        None => {
            return Err(refuse(
                "line 1: this file is not a scenario (TOML), a topology (GraphML, GML) or a contact plan (ION); \
                 `waypost sim example` prints a scenario",
            ));
        }
    };
    let topology = read(&text).map_err(|flaw| flaw.in_file(path.display(), &text))?;
    if topology.sites.is_empty() {
        return Err(refuse("this file has no sites; a topology needs nodes, and a plan needs contacts"));
    }
    Ok(Content::Topology(topology))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_is_detected_from_content() {
        for (text, format) in [
            ("# graph [\n\n[topology]", Some(Format::Toml)),
            ("name = 'a graph [1]'", Some(Format::Toml)),
            ("oops\nuntil = '1h'", Some(Format::Toml)),
            ("\n<?xml version='1.0'?>", Some(Format::GraphMl)),
            ("Creator \"a=b\"\ngraph\n[\n]", Some(Format::Gml)),
            ("## begin ionadmin\n1 1 ''\ns\na  contact +0 +1 1 2 3", Some(Format::Plan)),
            ("# nothing\n", None),
            ("Dear reader,", None),
        ] {
            assert_eq!(format_of(text), format, "{text:?}");
        }
    }
}
