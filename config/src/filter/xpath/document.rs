//! Reading a body as XML, in a time that grows no faster than the body.

use std::collections::BTreeSet;

use roxmltree::{Document, Error};

use crate::filter::subject::Unparsed;

/// How deep elements may nest. It is what the JSON parser allows.
const DEPTH: usize = 127;

/// The most attributes on an element. The parser compares each with all the others.
const ATTRIBUTES: usize = 256;

/// The most namespace prefixes in a document. The parser copies them all wherever one is declared.
const PREFIXES: usize = 64;

/// The longest name of a namespace, in bytes. The parser compares them for each pair of like attributes.
const NAMESPACE: usize = 1024;

/// The document, if `text` is one and is within the limits. A DTD is refused, and with it all entities but
/// the five of XML itself, so nothing expands and nothing is fetched.
pub(in crate::filter) fn read(text: &str) -> Result<Document<'_>, Unparsed> {
    if !text.trim_start().starts_with('<') {
        return Err(Unparsed::OtherFormat);
    }
    if !has_modest_tags(text) {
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

/// No tag holds a `<`, so this sees every one. It may also count what only looks like one, in a comment.
fn has_modest_tags(text: &str) -> bool {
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
