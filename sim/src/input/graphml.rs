//! Reads a topology in GraphML, as written by the Topology Zoo, networkx, Gephi and yEd.
//!
//! Only nodes, edges, labels and coordinates are used.

use std::collections::BTreeMap;

use roxmltree::{Document, Error, Node as Element, ParsingOptions};

use super::error::Flaw;
use super::limits::{DEPTH, XML_ATTRIBUTES, XML_NAMESPACES};
use super::nodes::{Edge, Node, from_graph, is_true};
use super::remarks::Remarks;
use super::topology::Topology;

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    // XML allows nothing before its declaration, but editors leave blank lines there.
    let xml = text.trim_start();
    let (skipped, mut remarks) = (text.len() - xml.len(), Remarks::default());
    let topology = read_xml(xml, &mut remarks).map_err(|flaw| Flaw { at: flaw.at + skipped, ..flaw })?;
    remarks.shift(skipped);
    Ok(Topology { remarks: remarks.into_sentences(text), ..topology })
}

fn parse(xml: &str) -> Result<Document<'_>, Flaw> {
    check_cost(xml)?;
    let parsed = match (Document::parse(xml), xml.find("<!ENTITY")) {
        // Entities can expand out of proportion to the file's length. Without a DTD, this text is only quoted.
        (Err(Error::DtdDetected), Some(at)) => {
            return Err(Flaw::new(
                at,
                "custom entities (<!ENTITY>) are not supported; replace each by its text",
            ));
        }
        (Err(Error::DtdDetected), None) => {
            Document::parse_with_options(xml, ParsingOptions { allow_dtd: true, ..ParsingOptions::default() })
        }
        (parsed, _) => parsed,
    };
    parsed.map_err(|error| explain(xml, &error))
}

fn read_xml(xml: &str, remarks: &mut Remarks) -> Result<Topology, Flaw> {
    let document = parse(xml)?;
    let root = document.root_element();
    if !is(root, "graphml") {
        return Err(flaw(root, format!("the root element is <{}>, not <graphml>", root.tag_name().name())));
    }
    let mut graphs = children(root, "graph");
    let graph = graphs.next().ok_or_else(|| flaw(root, "this file has no <graph>"))?;
    if let Some(second) = graphs.next() {
        return Err(flaw(second, "a second <graph> starts here; put each graph in its own file"));
    }
    let mut reader = Reader::default();
    // Keys belong before the graph, but some tools write them inside it.
    children(root, "key").chain(children(graph, "key")).for_each(|key| reader.key(key));
    reader.graph(graph, 1, false)?;
    for &at in &reader.locators {
        remarks.note(at, "graphs in other files were left out", "the <locator>");
    }
    from_graph(&reader.nodes, &reader.edges, remarks)
}

/// Refuses XML that would take the parser time or memory out of proportion to the file's length.
fn check_cost(xml: &str) -> Result<(), Flaw> {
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

/// The text directly in an element, which comments may split.
fn own_text(element: Element<'_, '_>) -> String {
    element.children().filter(Element::is_text).filter_map(|child| child.text()).collect()
}

/// The first label with any text in a node's drawing instructions, which is where yEd and yEd Live put it.
fn drawn_label(data: Element<'_, '_>) -> Option<String> {
    let text = |element| match attribute(element, "Text") {
        Some(text) if is(element, "Label") => Some(text.to_owned()),
        _ => (is(element, "NodeLabel") || is(element, "Label.Text")).then(|| own_text(element)),
    };
    data.descendants().filter_map(text).find(|text| !text.trim().is_empty())
}

/// The name of each attribute, by the id of its `<key>`.
type Keys<'a> = BTreeMap<&'a str, &'a str>;

/// The attribute that a `<data>` sets. A key that is not declared is taken as the attribute's name.
fn name_of<'a>(data: Element<'a, '_>, keys: &Keys<'a>) -> &'a str {
    let key = attribute(data, "key").unwrap_or_default();
    keys.get(key).copied().unwrap_or(key)
}

#[derive(Default)]
struct Reader<'a> {
    node_keys: Keys<'a>,
    edge_keys: Keys<'a>,
    default_node: Node,
    default_edge: Edge,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
    /// The offset of each reference to another file.
    locators: Vec<usize>,
}

impl<'a> Reader<'a> {
    fn key(&mut self, key: Element<'a, '_>) {
        let Some(id) = attribute(key, "id") else { return };
        let name = attribute(key, "attr.name").unwrap_or(id);
        let default: String = children(key, "default").map(own_text).collect();
        let domain = attribute(key, "for").unwrap_or("all").to_ascii_lowercase();
        if domain == "node" || domain == "all" {
            self.node_keys.insert(id, name);
            self.default_node.set(name, &default);
        }
        if domain == "edge" || domain == "all" {
            self.edge_keys.insert(id, name);
            self.default_edge.set(name, &default);
        }
    }

    /// Reads a graph and those within it. `is_directed` applies if the graph has no `edgedefault`.
    fn graph(&mut self, graph: Element<'a, '_>, depth: usize, is_directed: bool) -> Result<(), Flaw> {
        if depth > DEPTH {
            return Err(flaw(graph, format!("graphs are nested more than {DEPTH} deep, which is the limit")));
        }
        let is_directed =
            attribute(graph, "edgedefault").map_or(is_directed, |it| it.eq_ignore_ascii_case("directed"));
        self.locators.extend(children(graph, "locator").map(|it| it.range().start));
        for element in graph.children() {
            if is(element, "node") {
                self.node(element)?;
            } else if is(element, "edge") {
                self.edge(element, is_directed);
            } else if is(element, "hyperedge") {
                return Err(flaw(
                    element,
                    "a link has two ends; replace this <hyperedge> by a node and edges",
                ));
            } else {
                continue;
            }
            children(element, "graph").try_for_each(|inner| self.graph(inner, depth + 1, is_directed))?;
        }
        Ok(())
    }

    fn node(&mut self, element: Element<'a, '_>) -> Result<(), Flaw> {
        let id = attribute(element, "id").ok_or_else(|| flaw(element, "this node has no id; give it one"))?;
        let mut node = Node::at(element.range().start);
        node.id = Some(id.into());
        node.is_group = children(element, "graph").next().is_some();
        for data in children(element, "data") {
            match drawn_label(data) {
                Some(label) => node.set("name", &label),
                None => node.set(name_of(data, &self.node_keys), &own_text(data)),
            }
        }
        node.inherit(&self.default_node);
        self.nodes.push(node);
        self.locators.extend(children(element, "locator").map(|it| it.range().start));
        Ok(())
    }

    fn edge(&mut self, element: Element<'a, '_>, is_directed: bool) {
        let edge = self.edges.push_mut(self.default_edge.clone());
        edge.at = element.range().start;
        edge.ends = ["source", "target"].map(|end| attribute(element, end).map(str::to_owned));
        edge.is_directed = attribute(element, "directed").map_or(is_directed, is_true);
        children(element, "data").for_each(|data| edge.set(name_of(data, &self.edge_keys), &own_text(data)));
    }
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::*;
    use crate::input::limits::SITES;

    #[test]
    fn reads_attributes_and_joins_opposite_edges() {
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
        let expected = [
            "self loops were left out (1: c to c on line 6)",
            "invalid or incomplete coordinates were left out (1: \"b\" with latitude \"NaN\" and longitude \"1\" on line 8)",
        ];
        assert_eq!(topology.remarks, expected);
    }

    #[test]
    fn defaults_apply_to_nodes_without_a_value() {
        let topology = read(
            r#"<graphml><key id="k" for="node" attr.name="lat"><default>60</default></key>
            <key id="label"><default>Depot</default></key><key id="lon" for="edge"><default>9</default></key><graph>
              <node id="a"><data key="lon">5</data></node>
              <node id="b"><data key="name">Ber<!-- c -->gen</data><data key="k">1</data><data key="lon">2</data></node>
            </graph></graphml>"#,
        )
        .unwrap();
        assert_eq!(topology.outline(), "depot=Depot, bergen=Bergen");
        assert_eq!([0, 1].map(|site| topology.sites[site].position), [Some([5.0, 60.0]), Some([2.0, 1.0])]);
    }

    #[test]
    fn altered_edges_and_graphs_are_remarked() {
        let topology = read(
            r#"<graphml><key id="k" for="edge" attr.name="Delay"/><graph edgedefault="undirected">
              <node id="a"/><node id="b"/><edge source="a" target="b"><data key="weight">1.0</data></edge>
              <edge source="b" target="a"/><edge source="a" target="b"/>
              <edge source="a" target="c" directed="true"><data key="k">5</data><graph><node id="c"/></graph></edge>
              <node id="d"><locator/></node>
            </graph></graphml>"#,
        )
        .unwrap();
        let expected = [
            "parallel edges were merged into one link (2, such as b to a on line 3)",
            "the attributes of edges were not used; set delay, rate, loss and cost in a scenario \
             (1: the delay of a to c on line 4)",
            "directed edges became two-way links (1: a to c on line 4)",
            "graphs in other files were left out (1: the <locator> on line 5)",
        ];
        assert_eq!(topology.remarks, expected);
    }

    #[test]
    fn finds_the_label_among_yed_drawing_instructions() {
        let text = r#"<graphml xmlns:y="y"><data><![CDATA[<!ENTITY icon "svg">]]></data><graph>
            <node id="g"><graph>
              <node id="a"><data><y:NodeLabel> <y:LabelModel/></y:NodeLabel><y:NodeLabel>Oslo</y:NodeLabel></data></node>
              <node id="b"><data><y:Label><y:Label.Text><![CDATA[Bodø]]></y:Label.Text></y:Label></data></node>
              <node id="c"><data><y:Label Text="&lt;html>&lt;b>Gen&amp;egrave;ve&lt;/b>&lt;br>2"/></data></node>
            </graph></node></graph></graphml>"#;
        let topology = read(text).unwrap();
        assert_eq!(topology.outline(), "oslo=Oslo, bodø=Bodø, genève-2=Genève 2");
        assert_eq!(topology.remarks, ["groups were left out, and their members kept (1: \"g\" on line 2)"]);
    }

    #[test]
    fn group_with_an_edge_is_a_site() {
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
