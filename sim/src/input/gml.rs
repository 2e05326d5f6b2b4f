//! Reads a topology in GML, a format of keys and values in which a value may be a nested list in brackets.
//!
//! The parser is lenient because the Topology Zoo's files break the format's rules, with a bare `&` or with parallel
//! edges but no `multigraph`.

use html_escape::decode_html_entities;

use super::error::Flaw;
use super::limits::{DEPTH, SITES};
use super::nodes::{Edge, Node, from_graph, is_true};
use super::remarks::Remarks;
use super::topology::{Topology, too_many_sites};

#[derive(Clone, Copy, Debug)]
enum Token<'a> {
    Open,
    Close,
    Word(&'a str),
    Text(&'a str),
}

struct Tokens<'a> {
    text: &'a str,
    at: usize,
    /// Whether the file says that Gephi wrote it.
    is_from_gephi: bool,
    remarks: Remarks,
}

impl<'a> Tokens<'a> {
    /// The next token, and its byte offset.
    fn next(&mut self) -> Result<Option<(usize, Token<'a>)>, Flaw> {
        let mut rest = self.text[self.at..].trim_start();
        while rest.starts_with('#') {
            rest = rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        let start = self.text.len() - rest.len();
        let (token, length) = match rest.chars().next() {
            None => return Ok(None),
            Some('[') => (Token::Open, 1),
            Some(']') => (Token::Close, 1),
            Some('"') => {
                let unclosed = || Flaw::new(start, "a string starts here and has no closing quote");
                let (text, _) = rest[1..].split_once('"').ok_or_else(unclosed)?;
                (Token::Text(text), text.len() + 2)
            }
            Some(_) => {
                let length =
                    rest.find(|c: char| c.is_whitespace() || "[]\"".contains(c)).unwrap_or(rest.len());
                (Token::Word(&rest[..length]), length)
            }
        };
        self.at = start + length;
        Ok(Some((start, token)))
    }

    /// The next entry of a list: its offset, its key in lower case, and the first token of its value. `opened` is the
    /// offset at which the list starts, or `None` at the top level.
    fn entry(&mut self, opened: Option<usize>) -> Result<Option<(usize, String, Token<'a>)>, Flaw> {
        let (at, key) = match (self.next()?, opened) {
            (None, None) | (Some((_, Token::Close)), Some(_)) => return Ok(None),
            (None, Some(at)) => {
                return Err(Flaw::new(at, "this list has no closing ]; the file may be cut short"));
            }
            (Some((at, Token::Close)), None) => return Err(Flaw::new(at, "this ] has no matching [")),
            (Some((at, Token::Word(key))), _) if key.starts_with(|c: char| c.is_alphabetic() || c == '_') => {
                (at, key)
            }
            (Some((at, _)), _) => {
                return Err(Flaw::new(
                    at,
                    "a key is expected here; look for a missing value or quote before it",
                ));
            }
        };
        if let Some(value) = self.gephi_value(at, key) {
            return Ok(Some((at, key.into(), Token::Text(value))));
        }
        match self.next()? {
            None | Some((_, Token::Close)) => Err(Flaw::new(at, format!("{key:?} has no value"))),
            Some((_, value)) => Ok(Some((at, key.to_ascii_lowercase(), value))),
        }
    }

    /// The rest of the line after the key at the offset `at`, if that is a value as Gephi writes it. Gephi gives each
    /// entry a line, but neither quotes an id that has blanks nor escapes the quotes in a label.
    fn gephi_value(&mut self, at: usize, key: &str) -> Option<&'a str> {
        if !self.is_from_gephi || !self.text[..at].trim_end_matches([' ', '\t']).ends_with('\n') {
            return None;
        }
        let rest = self.text[self.at..].lines().next()?;
        let has_more_entries = || rest.contains(['"', '[', ']']) || rest.contains(" target ");
        let value = match key {
            "label" => rest.trim().strip_prefix('"')?.strip_suffix('"')?,
            "id" | "source" | "target" if !has_more_entries() => rest.trim(),
            _ => return None,
        };
        (!value.is_empty()).then(|| self.at += rest.len())?;
        Some(value)
    }

    /// Makes a remark if a list that is skipped is a node or an edge.
    fn note_skipped(&mut self, at: usize, key: &str) {
        if key == "node" || key == "edge" {
            let what = "nodes and edges that are not directly in the graph were left out";
            self.remarks.note(at, what, format_args!("the {key}"));
        }
    }

    fn skip(&mut self, opened: usize, key: &str) -> Result<(), Flaw> {
        self.note_skipped(opened, key);
        self.list(opened, |_, _, _| {})
    }

    /// Reads to the end of a list, and calls `take` with the depth, key and value of each entry that is not itself a
    /// list.
    fn list(&mut self, opened: usize, mut take: impl FnMut(usize, &str, String)) -> Result<(), Flaw> {
        let mut open = vec![opened];
        while let Some(&innermost) = open.last() {
            match self.entry(Some(innermost))? {
                Some((at, _, Token::Open)) if open.len() == DEPTH => {
                    return Err(Flaw::new(
                        at,
                        format!("lists are nested more than {DEPTH} deep, which is the limit"),
                    ));
                }
                Some((at, key, Token::Open)) => {
                    self.note_skipped(at, &key);
                    open.push(at);
                }
                Some((_, key, Token::Word(value) | Token::Text(value))) => {
                    take(open.len() - 1, &key, decode_html_entities(value).into_owned())
                }
                Some((_, _, Token::Close)) | None => drop(open.pop()),
            }
        }
        Ok(())
    }
}

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    let mut tokens = Tokens { text, at: 0, is_from_gephi: false, remarks: Remarks::default() };
    let mut topology = None;
    while let Some((at, key, value)) = tokens.entry(None)? {
        match (key.as_str(), value) {
            ("graph", Token::Open) if topology.is_some() => {
                return Err(Flaw::new(at, "a second graph starts here; put each graph in its own file"));
            }
            ("graph", Token::Open) => topology = Some(graph(&mut tokens, at)?),
            ("creator", Token::Text("Gephi")) => tokens.is_from_gephi = true,
            (_, Token::Open) => tokens.skip(at, &key)?,
            _ => {}
        }
    }
    let topology = topology.ok_or_else(|| Flaw::new(0, "this file has no graph [ ... ]"))?;
    Ok(Topology { remarks: tokens.remarks.into_sentences(text), ..topology })
}

fn graph(tokens: &mut Tokens<'_>, opened: usize) -> Result<Topology, Flaw> {
    let (mut nodes, mut edges, mut is_directed) = (Vec::new(), Vec::new(), false);
    while let Some((at, key, value)) = tokens.entry(Some(opened))? {
        match (key.as_str(), value) {
            ("node", Token::Open) if nodes.len() == SITES => return Err(Flaw::new(at, too_many_sites())),
            ("node", Token::Open) => {
                let node = nodes.push_mut(Node::at(at));
                tokens.list(at, |depth, key, value| match (depth, key) {
                    (0, "id") => node.id = Some(value),
                    (0, "isgroup") => node.is_group = is_true(&value),
                    (0, _) => node.set(key, &value),
                    // yEd writes the label as `LabelGraphics [ text "..." ]`.
                    (1, "text") => node.set("name", &value),
                    _ => {}
                })?;
            }
            ("edge", Token::Open) => {
                let (edge, own_direction) = edges.push_mut((Edge::at(at), None));
                tokens.list(at, |depth, key, value| match (depth, key) {
                    (0, "source") => edge.ends[0] = Some(value),
                    (0, "target") => edge.ends[1] = Some(value),
                    (0, "directed") => *own_direction = Some(is_true(&value)),
                    (0, _) => edge.set(key, &value),
                    _ => {}
                })?;
            }
            ("directed", Token::Word(value) | Token::Text(value)) => is_directed = is_true(value),
            ("creator", Token::Text("Gephi")) => tokens.is_from_gephi = true,
            (_, Token::Open) => tokens.skip(at, &key)?,
            _ => {}
        }
    }
    // The graph's `directed` may come after its edges.
    let settle = |(mut edge, own_direction): (Edge, Option<bool>)| {
        edge.is_directed = own_direction.unwrap_or(is_directed);
        edge
    };
    from_graph(&nodes, &Vec::from_iter(edges.into_iter().map(settle)), &mut tokens.remarks)
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::*;

    #[test]
    fn strings_may_contain_brackets_and_hashes() {
        let topology = read(
            r#"Creator "yFiles" # a [ comment
            Graph[ directed 1 multigraph 1 Note "] # [
                 two lines" style [ node [ id 9 ] ]
              node [ id 0 label "R&D [&quot;1&quot;] #&#50;" Longitude -1.5E1 Latitude 2 graphics [ id 7 ] ]
              node [ id "b" LabelGraphics [ text "Bergen" ] weight NAN ]
              edge [ source 0 target "b" key 0 ] edge [ source "b" target 0 ] edge [ source 0 target 0 ]
            ]"#,
        )
        .unwrap();
        assert_eq!(topology.outline(), "r-d-1-2=R&D [\"1\"] #2, bergen=Bergen, 0-1");
        assert_eq!(topology.sites[0].position, Some([-15.0, 2.0]));
    }

    #[test]
    fn reads_named_entities_groups_and_nodes_without_ids() {
        let topology = read(
            r#"graph [
              node [ id 0 label "Alps" isGroup 1 ]
              node [ id 1 label "Z&uuml;rich" gid 0 ] node [ id 2 label "&#x6771;&#20140;" ] node [ label "A&B" ]
              edge [ source 1 target 2 ] directed 1 ]
              edge [ source 2 target 1 ]"#,
        )
        .unwrap();
        assert_eq!(topology.outline(), "zürich=Zürich, 東京=東京, a-b=A&B, 0-1");
        let expected = [
            "groups were left out, and their members kept (1: \"Alps\" on line 2)",
            "directed edges became two-way links (1: zürich to 東京 on line 4)",
            "nodes and edges that are not directly in the graph were left out (1: the edge on line 5)",
        ];
        assert_eq!(topology.remarks, expected);
    }

    #[test]
    fn reads_bare_ids_and_quotes_from_gephi() {
        let text = "graph\n[\n Creator \"Gephi\"\n directed 1\n node\n [\n  id Mo i Rana\n  label \"The \"Mo\" hub\"\n ]\n \
                    node\n [\n  id San Jose\n  label \"\"\n ]\n \
                    edge\n [\n  source Mo i Rana\n  target San Jose\n  value 1.0\n  directed 0\n ]\n]";
        let topology = read(text).unwrap();
        assert_eq!(topology.outline(), "the-mo-hub=The \"Mo\" hub, san-jose=San Jose, 0-1");
        assert_eq!(topology.remarks, [""; 0]);
    }

    #[test]
    fn errors_give_the_line() {
        assert_refused(
            read,
            &[
                ("graph [\nnode [ id 1\n", 2, "no closing ]"),
                ("graph [\nnode [ label \"a ]\n]", 2, "no closing quote"),
                ("graph [ ]\n]", 2, "no matching ["),
                ("graph [\nnode [ id ] ]", 2, "\"id\" has no value"),
                ("graph [\nnode [ id 1 2 ] ]", 2, "a key is expected"),
                ("graph [ node [ id 1 ]\nedge [ source 1 ] ]", 2, "no target"),
                ("graph [ ]\ngraph [ ]", 2, "a second graph"),
                (&format!("graph [\n{}", "a [ ".repeat(100_000)), 2, "nested more than 32"),
            ],
        );
    }
}
