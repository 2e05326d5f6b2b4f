//! Presents an XML document to the XPath evaluator, and charges the budget for each read. Once the budget is spent, the
//! document appears empty.

use std::cmp::Ordering;

use roxmltree::{Attribute, Document, NS_XML_URI, Namespace, NodeType};
use xpath_eval::{ExpandedName, NodeKind};

use crate::filter::Budget;
use crate::filter::value::BYTES_PER_STEP;

/// The cost, in steps, of visiting a node or of evaluating one part of an expression.
pub(super) const VISIT: usize = 8;

pub(super) struct Meter<'a> {
    pub(super) budget: &'a Budget,
    /// The steps that each byte of text costs.
    pub(super) passes: usize,
}

impl Meter<'_> {
    fn visit(&self) -> bool {
        self.budget.spend(VISIT).is_some()
    }

    fn read<'t>(&self, text: &'t str) -> &'t str {
        self.budget.spend(VISIT + text.len() * self.passes).map_or("", |()| text)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    node: roxmltree::Node<'a, 'a>,
    part: Part,
    meter: &'a Meter<'a>,
}

/// In XPath an element's namespaces and attributes are nodes too. The variants are in document order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Itself,
    Namespace(usize),
    Attribute(usize),
}

impl<'a> Node<'a> {
    pub(super) fn root(document: &'a Document, meter: &'a Meter<'a>) -> Self {
        Self { node: document.root(), part: Part::Itself, meter }
    }

    /// The URI in the document's first declaration of `prefix`.
    pub(super) fn first_declared(self, prefix: &str) -> Option<String> {
        if prefix == "xml" {
            return Some(NS_XML_URI.into());
        }
        let nodes = self.node.descendants().take_while(|_| self.meter.visit());
        let mut declared = nodes.flat_map(|node| node.namespaces()).take_while(|_| self.meter.visit());
        declared.find(|found| found.name() == Some(prefix)).map(|found| self.meter.read(found.uri()).into())
    }

    fn attribute(self, index: usize) -> Option<Attribute<'a, 'a>> {
        self.node.attributes().nth(index)
    }

    fn namespace(self, index: usize) -> Option<&'a Namespace<'a>> {
        self.node.namespaces().nth(index)
    }

    fn parts(self, count: usize, part: fn(usize) -> Part) -> impl Iterator<Item = Self> + 'a {
        let count = if self.part == Part::Itself { count } else { 0 };
        (0..count)
            .take_while(move |_| self.meter.visit())
            .map(move |index| Self { part: part(index), ..self })
    }

    /// The node's namespace and local name.
    fn name(self) -> Option<(Option<&'a str>, &'a str)> {
        match self.part {
            Part::Attribute(index) => self.attribute(index).map(|found| (found.namespace(), found.name())),
            Part::Namespace(index) => self.namespace(index).map(|found| (None, found.name().unwrap_or(""))),
            Part::Itself if self.node.is_element() => {
                Some((self.node.tag_name().namespace(), self.node.tag_name().name()))
            }
            Part::Itself => self.node.pi().map(|instruction| (None, instruction.target)),
        }
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.node.id(), self.part) == (other.node.id(), other.part)
    }
}

impl Eq for Node<'_> {}

impl<'a> xpath_eval::Node<'a> for Node<'a> {
    fn kind(self) -> NodeKind {
        match (self.part, self.node.node_type()) {
            (Part::Attribute(_), _) => NodeKind::Attribute,
            (Part::Namespace(_), _) => NodeKind::Namespace,
            (_, NodeType::Root) => NodeKind::Root,
            (_, NodeType::Element) => NodeKind::Element,
            (_, NodeType::PI) => NodeKind::ProcessingInstruction,
            (_, NodeType::Comment) => NodeKind::Comment,
            (_, NodeType::Text) => NodeKind::Text,
        }
    }

    fn parent(self) -> Option<Self> {
        match self.part {
            Part::Itself => {
                self.node.parent().filter(|_| self.meter.visit()).map(|node| Self { node, ..self })
            }
            // This ignores the budget, because the evaluator panics if an attribute has no parent.
            _ => Some(Self { part: Part::Itself, ..self }),
        }
    }

    fn children(self) -> impl Iterator<Item = Self> + 'a {
        let children =
            self.node.children().take_while(move |_| self.part == Part::Itself && self.meter.visit());
        children.map(move |node| Self { node, ..self })
    }

    fn attributes(self) -> impl Iterator<Item = Self> + 'a {
        self.parts(self.node.attributes().len(), Part::Attribute)
    }

    fn namespaces(self) -> impl Iterator<Item = Self> + 'a {
        self.parts(self.node.namespaces().len(), Part::Namespace)
    }

    fn expanded_name(self) -> Option<ExpandedName> {
        let copy = |text| self.meter.read(text).to_owned();
        self.name().map(|(uri, local)| ExpandedName { namespace_uri: uri.map(copy), local_name: copy(local) })
    }

    /// A name without a prefix matches in any namespace, since a filter cannot declare a default one.
    fn has_expanded_name(self, namespace: Option<&str>, local: &str) -> bool {
        let same = |left: &str, right: &str| {
            left.len() == right.len()
                && self.meter.budget.spend(left.len() / BYTES_PER_STEP).is_some()
                && left == right
        };
        self.name().is_some_and(|(uri, name)| {
            same(name, local) && namespace.is_none_or(|wanted| uri.is_some_and(|uri| same(uri, wanted)))
        })
    }

    fn string_value(self) -> String {
        let text = match (self.part, self.node.node_type()) {
            (Part::Attribute(index), _) => self.attribute(index).map(|found| found.value()),
            (Part::Namespace(index), _) => self.namespace(index).map(Namespace::uri),
            (_, NodeType::PI) => self.node.pi().and_then(|instruction| instruction.value),
            (_, NodeType::Comment | NodeType::Text) => self.node.text(),
            (_, NodeType::Root | NodeType::Element) => {
                let within = self.node.descendants().take_while(|_| self.meter.visit());
                let texts = within.filter(|node| node.is_text()).filter_map(|node| node.text());
                return texts.map(|text| self.meter.read(text)).collect();
            }
        };
        self.meter.read(text.unwrap_or("")).to_owned()
    }

    fn document_order(self, other: Self) -> Ordering {
        (self.node.id().get(), self.part).cmp(&(other.node.id().get(), other.part))
    }
}
