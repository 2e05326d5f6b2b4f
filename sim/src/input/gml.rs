//! Reads a topology in GML, a format of keys and values in which a value may be a nested list in brackets.
//!
//! The parser is lenient because the Topology Zoo's files break the format's rules, with a bare `&` or with parallel
//! edges but no `multigraph`.

use super::error::Flaw;
use super::limits::{DEPTH, SITES};
use super::topology::{Edge, Node, Topology, from_graph, too_many_sites};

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
        match self.next()? {
            None | Some((_, Token::Close)) => Err(Flaw::new(at, format!("{key:?} has no value"))),
            Some((_, value)) => Ok(Some((at, key.to_ascii_lowercase(), value))),
        }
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
                Some((at, _, Token::Open)) => open.push(at),
                Some((_, key, Token::Word(value) | Token::Text(value))) => {
                    take(open.len() - 1, &key, unescape(value))
                }
                Some((_, _, Token::Close)) | None => drop(open.pop()),
            }
        }
        Ok(())
    }
}

/// Replaces the entities that GML borrows from HTML. An `&` that starts no entity is kept.
fn unescape(text: &str) -> String {
    let character = |entity: &str| match entity {
        "quot" => Some('"'),
        "amp" => Some('&'),
        "lt" => Some('<'),
        "gt" => Some('>'),
        "apos" => Some('\''),
        _ => {
            let number = entity.strip_prefix('#')?;
            let hexadecimal = number.strip_prefix('x').map(|digits| u32::from_str_radix(digits, 16));
            char::from_u32(hexadecimal.unwrap_or_else(|| number.parse()).ok()?)
        }
    };
    let mut pieces = text.split('&');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let entity = piece.split_once(';').and_then(|(entity, rest)| Some((character(entity)?, rest)));
        let (character, rest) = entity.unwrap_or(('&', piece));
        plain.push(character);
        plain.push_str(rest);
    }
    plain
}

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    let (mut tokens, mut topology) = (Tokens { text, at: 0 }, None);
    while let Some((at, key, value)) = tokens.entry(None)? {
        match (key.as_str(), value) {
            ("graph", Token::Open) if topology.is_some() => {
                return Err(Flaw::new(at, "a second graph starts here; put each graph in its own file"));
            }
            ("graph", Token::Open) => topology = Some(graph(&mut tokens, at)?),
            (_, Token::Open) => tokens.list(at, |_, _, _| {})?,
            _ => {}
        }
    }
    topology.ok_or_else(|| Flaw::new(0, "this file has no graph [ ... ]"))
}

fn graph(tokens: &mut Tokens<'_>, opened: usize) -> Result<Topology, Flaw> {
    let (mut nodes, mut edges) = (Vec::new(), Vec::new());
    while let Some((at, key, value)) = tokens.entry(Some(opened))? {
        match (key.as_str(), value) {
            ("node", Token::Open) if nodes.len() == SITES => return Err(Flaw::new(at, too_many_sites())),
            ("node", Token::Open) => {
                let node = nodes.push_mut(Node::at(at));
                tokens.list(at, |depth, key, value| match (depth, key) {
                    (0, "id") => node.id = Some(value),
                    (0, _) => node.set(key, &value),
                    // yEd writes the label as `LabelGraphics [ text "..." ]`.
                    (1, "text") => node.set("name", &value),
                    _ => {}
                })?;
            }
            ("edge", Token::Open) => {
                let edge = edges.push_mut(Edge { at, ..Edge::default() });
                tokens.list(at, |depth, key, value| match (depth, key) {
                    (0, "source") => edge.ends[0] = Some(value),
                    (0, "target") => edge.ends[1] = Some(value),
                    _ => {}
                })?;
            }
            (_, Token::Open) => tokens.list(at, |_, _, _| {})?,
            _ => {}
        }
    }
    from_graph(&nodes, &edges)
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
