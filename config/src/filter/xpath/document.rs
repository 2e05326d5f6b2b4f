//! Parses a body as XML, with limits that keep the time linear in the size of the body.

use std::collections::BTreeSet;

use roxmltree::{Document, Error};

use crate::filter::subject::Unparsed;

/// The deepest nesting of elements. This matches the JSON parser's limit.
const DEPTH: usize = 127;

/// The most attributes on an element. The parser compares each with all the others.
const ATTRIBUTES: usize = 256;

/// The most namespace prefixes in a document. The parser copies them all wherever one is declared.
const PREFIXES: usize = 64;

/// The longest namespace URI, in bytes. The parser compares URIs for each pair of attributes with the same name.
const NAMESPACE: usize = 1024;

/// Parses `text`, if it is XML and within the limits. A DTD is refused, and with it every entity except XML's five
/// predefined ones, so nothing can expand and nothing is fetched.
pub(in crate::filter) fn read(text: &str) -> Result<Document<'_>, Unparsed> {
    if !text.trim_start().starts_with('<') {
        return Err(Unparsed::OtherFormat);
    }
    if !tags_are_within_limits(text) {
        return Err(Unparsed::BeyondLimits);
    }
    match Document::parse(text) {
        Ok(document) if is_shallow(&document) => Ok(document),
        Ok(_) | Err(Error::DtdDetected | Error::NodesLimitReached | Error::NamespacesLimitReached) => {
            Err(Unparsed::BeyondLimits)
        }
        Err(_) => Err(Unparsed::OtherFormat),
    }
}

/// Checks the limits on attributes and namespaces before parsing. No tag contains a `<`, so splitting there finds every
/// tag. Text in a comment that looks like a tag may be counted too.
fn tags_are_within_limits(text: &str) -> bool {
    let mut prefixes = BTreeSet::new();
    for mut rest in text.split('<').skip(1).filter(|tag| !tag.starts_with(['!', '?'])) {
        let mut attributes = 0;
        while let Some(end) = rest.find(['"', '\'', '>']) {
            let (name, mark, after) = (&rest[..end], char::from(rest.as_bytes()[end]), &rest[end + 1..]);
            if mark == '>' {
                break;
            }
            let (value, next) = after.split_once(mark).unwrap_or_default();
            attributes += 1;
            prefixes.extend(name.rsplit_once("xmlns:").map(|(_, prefix)| prefix));
            let long = value.len() > NAMESPACE && name.contains("xmlns");
            if attributes > ATTRIBUTES || prefixes.len() > PREFIXES || long {
                return false;
            }
            rest = next;
        }
    }
    true
}

fn is_shallow(document: &Document) -> bool {
    let mut open = Vec::new();
    document.descendants().filter(|node| node.is_element()).all(|element| {
        while open.pop_if(|last| Some(*last) != element.parent()).is_some() {}
        open.push(element);
        open.len() <= DEPTH
    })
}
