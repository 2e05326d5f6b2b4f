//! Reads a topology in GraphML, as written by the Topology Zoo, networkx, Gephi and yEd.
//!
//! Only nodes, edges, labels and coordinates are used.

use std::collections::BTreeMap;

use roxmltree::{Document, Error, Node as Element, ParsingOptions};

use super::error::Flaw;
use super::limits::{DEPTH, XML_ATTRIBUTES, XML_NAMESPACES};
use super::topology::{Edge, Node, Topology, from_graph};

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    // XML allows nothing before its declaration, but editors leave blank lines there.
    let xml = text.trim_start();
    read_xml(xml).map_err(|flaw| Flaw { at: flaw.at + text.len() - xml.len(), ..flaw })
}

fn read_xml(xml: &str) -> Result<Topology, Flaw> {
    check_cost(xml)?;
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(xml, options).map_err(|error| explain(xml, &error))?;
    let root = document.root_element();
    if !is(root, "graphml") {
        return Err(flaw(root, format!("the root element is <{}>, not <graphml>", root.tag_name().name())));
    }
    let mut graphs = children(root, "graph");
    let graph = graphs.next().ok_or_else(|| flaw(root, "this file has no <graph>"))?;
    if let Some(second) = graphs.next() {
        return Err(flaw(second, "a second <graph> starts here; put each graph in its own file"));
    }
    let is_for_nodes = |kind: &str| ["node", "all"].iter().any(|it| it.eq_ignore_ascii_case(kind));
    let keys = children(root, "key").filter(|key| attribute(*key, "for").is_none_or(is_for_nodes));
    let attributes = keys.filter_map(|key| attribute(key, "id").zip(attribute(key, "attr.name"))).collect();
    let mut reader = Reader { attributes, nodes: Vec::new(), edges: Vec::new() };
    reader.graph(graph, 1)?;
    from_graph(&reader.nodes, &reader.edges)
}

/// Refuses XML that would take the parser time or memory out of proportion to the file's length.
fn check_cost(xml: &str) -> Result<(), Flaw> {
    if let Some(at) = xml.find("<!ENTITY") {
        return Err(Flaw::new(at, "custom entities (<!ENTITY>) are not supported; replace each by its text"));
    }
    if let Some((at, _)) = xml.match_indices("xmlns").nth(XML_NAMESPACES) {
        return Err(Flaw::new(
            at,
            format!("more than {XML_NAMESPACES} namespaces are declared, which is the limit"),
        ));
    }
    let mut at = 0;
    for tag in xml.split('<') {
        if !tag.starts_with(['!', '?']) && attribute_count(tag) > XML_ATTRIBUTES {
            return Err(Flaw::new(
                at,
                format!("this element has more than {XML_ATTRIBUTES} attributes, which is the limit"),
            ));
        }
        at += tag.len() + 1;
    }
    Ok(())
}

fn attribute_count(mut tag: &str) -> usize {
    let mut count = 0;
    while let Some((before, mark)) =
        tag.match_indices(['"', '\'', '>']).next().filter(|&(_, mark)| mark != ">")
    {
        count += 1;
        tag = tag[before + 1..].split_once(mark).map_or("", |(_, rest)| rest);
    }
    count
}

fn explain(xml: &str, error: &Error) -> Flaw {
    if matches!(error, Error::UnclosedRootNode | Error::UnexpectedEndOfStream) {
        return Flaw::new(
            xml.trim_end().len(),
            "the XML stops before its last element is closed; the file may be cut short",
        );
    }
    let lines_before = (error.pos().row as usize).saturating_sub(1);
    let at = xml.split_inclusive('\n').take(lines_before).map(str::len).sum();
    let cause = error.to_string().replace(&format!(" at {}", error.pos()), "");
    Flaw::new(at, format!("the XML is invalid at column {}: {cause}", error.pos().col))
}

fn flaw(element: Element<'_, '_>, message: impl ToString) -> Flaw {
    Flaw::new(element.range().start, message)
}

fn is(element: Element<'_, '_>, name: &str) -> bool {
    element.tag_name().name().eq_ignore_ascii_case(name)
}

fn attribute<'a>(element: Element<'a, '_>, name: &str) -> Option<&'a str> {
    let mut own = element.attributes().filter(|it| it.namespace().is_none());
    own.find(|it| it.name().eq_ignore_ascii_case(name)).map(|it| it.value())
}

fn children<'a, 'i>(parent: Element<'a, 'i>, name: &str) -> impl Iterator<Item = Element<'a, 'i>> {
    parent.children().filter(move |&child| is(child, name))
}

struct Reader<'a> {
    /// The name of each node attribute, by the id of its `<key>`.
    attributes: BTreeMap<&'a str, &'a str>,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
}

impl Reader<'_> {
    fn graph(&mut self, graph: Element<'_, '_>, depth: usize) -> Result<(), Flaw> {
        if depth > DEPTH {
            return Err(flaw(graph, format!("graphs are nested more than {DEPTH} deep, which is the limit")));
        }
        for element in graph.children() {
            if is(element, "node") {
                self.node(element);
                children(element, "graph").try_for_each(|inner| self.graph(inner, depth + 1))?;
            } else if is(element, "edge") {
                let ends = ["source", "target"].map(|end| attribute(element, end).map(str::to_owned));
                self.edges.push(Edge { at: element.range().start, ends });
            } else if is(element, "hyperedge") {
                return Err(flaw(
                    element,
                    "a link has two ends; replace this <hyperedge> by a node and edges",
                ));
            }
        }
        Ok(())
    }

    fn node(&mut self, element: Element<'_, '_>) {
        let mut node = Node::at(element.range().start);
        node.id = attribute(element, "id").map(str::to_owned);
        for data in children(element, "data") {
            let key = attribute(data, "key").unwrap_or_default();
            // yEd puts the label inside the node's drawing instructions.
            match data.descendants().find(|&drawn| is(drawn, "NodeLabel")) {
                Some(label) => node.set("name", label.text().unwrap_or_default()),
                None => node.set(self.attributes.get(key).unwrap_or(&key), data.text().unwrap_or_default()),
            }
        }
        self.nodes.push(node);
    }
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::*;
    use crate::input::limits::SITES;

    #[test]
    fn reads_attributes_and_merges_parallel_edges() {
        let topology = read(
            r#"
            <?xml version="1.0"?><!DOCTYPE graphml><graphml xmlns="http://graphml.graphdrawing.org/xmlns">
            <key id="d1" for="node" attr.name="label"/><key id="d2" for="edge" attr.name="label"/>
            <key id="d3" for="node" attr.name="Latitude"/><key id="d4" attr.name="Longitude"/>
            <graph edgedefault="directed">
              <edge source="b" target="a"/><edge source="a" target="b"/><edge source="c" target="c"/>
              <node id="a"><data key="d1">AT&amp;T </data><data key="d3">60</data><data key="d4">-5.5</data></node>
              <node id="b"><data key="d1"/><data key="d2">no</data><data key="d3">NaN</data><data key="d4">1</data></node>
              <node id="c"/>
            </graph></graphml>"#,
        )
        .unwrap();
        assert_eq!(topology.outline(), "at-t=AT&T, b=b, c=c, 0-1");
        assert_eq!([0, 1].map(|site| topology.sites[site].position), [Some([-5.5, 60.0]), None]);
    }

    #[test]
    fn reads_yed_labels_and_groups() {
        let text = r#"<graphml xmlns:y="y"><key for="node" id="d6" yfiles.type="nodegraphics"/><graph>
            <node id="n0"><data key="d6"><y:ShapeNode><y:NodeLabel>Oslo</y:NodeLabel></y:ShapeNode></data>
              <graph><node id="n0::n0"/></graph></node>
            <edge source="n0" target="n0::n0"/></graph></graphml>"#;
        assert_eq!(read(text).unwrap().outline(), "oslo=Oslo, n0-n0=n0::n0, 0-1");
    }

    #[test]
    fn errors_give_the_line() {
        let graph = |inside: &str| format!("<graphml><graph>\n{inside}</graph></graphml>");
        let nested = "<node id='a'><graph>".repeat(50_000) + &"</graph></node>".repeat(50_000);
        let attributes: String = (0..200).map(|n| format!(" a{n}='>'")).collect();
        let crowd: String = (0..=SITES).map(|n| format!("<node id='{n}'/>\n")).collect();
        assert_refused(
            read,
            &[
                ("\n<graphml>\n<graph>\n<node id='a'>\n", 4, "cut short"),
                ("\n<svg/>", 2, "not <graphml>"),
                ("<graphml/>", 1, "no <graph>"),
                ("<!DOCTYPE g [\n<!ENTITY a 'b'>]><graphml/>", 2, "entities"),
                (&graph("<node id='a'></edge>"), 2, "expected 'node' tag"),
                (&graph("<node/>"), 2, "no id"),
                (&graph("<node id='a'/>\n<node id='a'/>"), 3, "ids must differ"),
                (&graph("<node id='a'/>\n<edge source='a' target='b'/>"), 3, "target is \"b\""),
                (&graph("</graph><graph>"), 2, "a second <graph>"),
                (&graph(&nested), 2, "nested more than 32"),
                (&graph(&format!("<node{attributes}/>")), 2, "more than 128 attributes"),
                (&graph(&crowd), SITES + 2, "more than 50000 sites"),
            ],
        );
    }
}
