//! Turns the nodes and edges of a GraphML or GML file into sites and links, and chooses the sites' names.

use std::collections::{BTreeMap, BTreeSet};

use waypost_mcl::SiteName;
use waypost_routing::{fold, is_letter_or_digit};

use super::error::Flaw;
use super::limits::{LABEL, SITES};
use super::remarks::{Remarks, quoted};
use super::topology::{Topology, too_many_sites};

/// A node as GraphML and GML give it.
#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) at: usize,
    pub(super) id: Option<String>,
    /// Whether the node is a box around other nodes.
    pub(super) is_group: bool,
    label: Option<String>,
    /// The name to use if the node has no label.
    caption: Option<String>,
    longitude: Option<String>,
    latitude: Option<String>,
}

impl Node {
    pub(super) fn at(at: usize) -> Self {
        Self { at, ..Self::default() }
    }

    /// Records an attribute, if it is a label, name or coordinate and is not blank.
    pub(super) fn set(&mut self, attribute: &str, value: &str) {
        // The length check keeps a long attribute name from being copied for each node.
        let attribute = if attribute.len() <= "longitude".len() { attribute } else { "" };
        let field = match attribute.to_ascii_lowercase().as_str() {
            "label" => &mut self.label,
            "name" => &mut self.caption,
            "longitude" | "lon" | "long" | "lng" => &mut self.longitude,
            "latitude" | "lat" => &mut self.latitude,
            _ => return,
        };
        let line = without_html(value.trim()).split_whitespace().collect::<Vec<_>>().join(" ");
        if !line.is_empty() {
            // One character beyond the limit is kept, as the sign that a label is too long.
            *field = Some(line.chars().take(LABEL + 1).collect());
        }
    }

    /// Takes from `defaults` whatever the node does not have itself.
    pub(super) fn inherit(&mut self, defaults: &Self) {
        self.label = self.title().or(defaults.title()).map(str::to_owned);
        self.longitude = self.longitude.take().or_else(|| defaults.longitude.clone());
        self.latitude = self.latitude.take().or_else(|| defaults.latitude.clone());
    }

    fn title(&self) -> Option<&str> {
        self.label.as_deref().or(self.caption.as_deref())
    }

    /// What the user knows the node by, if it has a title or an id.
    fn shown(&self) -> &str {
        self.title().or(self.id.as_deref()).unwrap_or_default()
    }

    fn position(&self, remarks: &mut Remarks) -> Option<[f64; 2]> {
        let given = [&self.longitude, &self.latitude].map(Option::as_deref);
        let degrees = |text: Option<&str>, limit| text?.parse().ok().filter(|it: &f64| it.abs() <= limit);
        let position = degrees(given[0], 180.0).zip(degrees(given[1], 90.0));
        if position.is_none() && given != [None; 2] {
            let [longitude, latitude] = given.map(|text| text.map_or_else(|| "none".into(), quoted));
            let example =
                format!("{} with latitude {latitude} and longitude {longitude}", quoted(self.shown()));
            remarks.note(self.at, "invalid or incomplete coordinates were left out", example);
        }
        position.map(Into::into)
    }
}

/// The words of a label that yEd formats as HTML. Any other text is unchanged.
fn without_html(text: &str) -> String {
    if !text.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("<html>")) {
        return text.into();
    }
    let between_tags = text.split('<').map(|piece| piece.split_once('>').map_or(piece, |(_, after)| after));
    html_escape::decode_html_entities(&between_tags.collect::<Vec<_>>().join(" ")).into_owned()
}

/// An edge as GraphML and GML give it.
#[derive(Clone, Debug, Default)]
pub(super) struct Edge {
    pub(super) at: usize,
    /// The ids of the source and target nodes.
    pub(super) ends: [Option<String>; 2],
    pub(super) is_directed: bool,
    /// An attribute that the user may expect to set the link's delay, rate, loss or cost.
    measure: Option<&'static str>,
}

impl Edge {
    pub(super) fn at(at: usize) -> Self {
        Self { at, ..Self::default() }
    }

    /// Records an attribute, if it looks like a property of a link.
    pub(super) fn set(&mut self, attribute: &str, value: &str) {
        const MEASURES: [&str; 9] =
            ["delay", "latency", "rate", "bandwidth", "capacity", "speed", "LinkSpeed", "loss", "cost"];
        const WEIGHTS: [&str; 2] = ["weight", "value"];
        let find =
            |names: &[&'static str]| names.iter().copied().find(|it| it.eq_ignore_ascii_case(attribute));
        // Gephi gives every edge a weight, which is 1 unless the user sets it.
        let weight = find(&WEIGHTS).filter(|_| value.trim().parse() != Ok(1.0));
        self.measure = self.measure.or(find(&MEASURES).or(weight).filter(|_| !value.trim().is_empty()));
    }
}

/// Reads a boolean, which is `1` or `true` in both formats.
pub(super) fn is_true(value: &str) -> bool {
    value.trim() == "1" || value.trim().eq_ignore_ascii_case("true")
}

/// Turns `text` into a valid site name in the same script, if possible, by joining its words with hyphens.
fn name_from(text: &str) -> Option<SiteName> {
    let text = fold(text);
    let words = text.split(|c: char| !is_letter_or_digit(c) && c != '_').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").parse().ok()
}

/// A unique site name for each node: from its label if no other label gives the same name, else from its id, else
/// `site-N`.
fn names(nodes: &[&Node], remarks: &mut Remarks) -> Vec<SiteName> {
    let wanted: Vec<_> = nodes.iter().map(|node| node.title().and_then(name_from)).collect();
    let mut claims = BTreeMap::<_, usize>::new();
    wanted.iter().flatten().for_each(|name| *claims.entry(name).or_default() += 1);
    let mut taken: BTreeSet<_> = claims.keys().map(|&name| name.clone()).collect();
    let mut spare = (1..).filter_map(|number: usize| name_from(&format!("site-{number}")));
    let name = |(node, wanted): (&&Node, &Option<SiteName>)| {
        if let Some(name) = wanted.as_ref().filter(|name| claims[name] == 1) {
            return name.clone();
        }
        let from_id = node.id.as_deref().and_then(name_from);
        let mut candidates = from_id.clone().into_iter().chain(&mut spare);
        let name = candidates.find(|name| taken.insert(name.clone())).expect("the spare names are endless");
        let what = match (wanted, node.title()) {
            (Some(_), _) => "sites whose labels give the same name were named otherwise",
            (None, Some(_)) => "sites whose labels give no valid name were named otherwise",
            (None, None) if from_id.as_ref() == Some(&name) => return name,
            (None, None) => "sites with no label and no usable id were numbered",
        };
        remarks.note(node.at, what, format_args!("{name} for {}", quoted(node.shown())));
        name
    };
    nodes.iter().zip(&wanted).map(name).collect()
}

/// The nodes that become sites: all but the groups at which no edge ends.
fn without_groups<'a>(nodes: &'a [Node], edges: &[Edge], remarks: &mut Remarks) -> Vec<&'a Node> {
    let linked: BTreeSet<_> = edges.iter().flat_map(|edge| edge.ends.iter().flatten()).collect();
    let is_site = |node: &&Node| {
        if !node.is_group {
            return true;
        }
        let has_edges = node.id.as_ref().is_some_and(|id| linked.contains(id));
        let what = if has_edges {
            "groups with edges became sites of their own, beside their members"
        } else {
            "groups were left out, and their members kept"
        };
        remarks.note(node.at, what, quoted(node.shown()));
        has_edges
    };
    nodes.iter().filter(is_site).collect()
}

/// Makes a site of each node, and a two-way link of each edge.
pub(super) fn from_graph(nodes: &[Node], edges: &[Edge], remarks: &mut Remarks) -> Result<Topology, Flaw> {
    if let Some(excess) = nodes.get(SITES) {
        return Err(Flaw::new(excess.at, too_many_sites()));
    }
    let mut ids = BTreeSet::new();
    for node in nodes {
        if let Some(id) = node.id.as_deref().filter(|&id| !ids.insert(id)) {
            return Err(Flaw::new(node.at, format!("an earlier node has the id {id:?}; ids must differ")));
        }
    }
    let (nodes, mut topology) = (without_groups(nodes, edges, remarks), Topology::default());
    for (node, name) in nodes.iter().zip(names(&nodes, remarks)) {
        let site = topology.add_site(name).map_err(|cause| Flaw::new(node.at, cause))?;
        let label = node.shown();
        if !label.is_empty() {
            site.label = label.chars().take(LABEL).collect();
        }
        if label.chars().nth(LABEL).is_some() {
            remarks.note(node.at, &format!("labels were cut to {LABEL} characters"), quoted(label));
        }
        if label.contains(char::REPLACEMENT_CHARACTER) {
            remarks.note(node.at, "labels have characters that could not be decoded", quoted(label));
        }
        site.position = node.position(remarks);
    }
    add_links(&mut topology, &nodes, edges, remarks)?;
    Ok(topology)
}

/// Adds the links to a topology that has a site for each of `nodes`. A directed edge and its reverse make one link,
/// which needs no remark.
fn add_links(
    topology: &mut Topology,
    nodes: &[&Node],
    edges: &[Edge],
    remarks: &mut Remarks,
) -> Result<(), Flaw> {
    let by_id: BTreeMap<_, _> =
        nodes.iter().zip(0..).filter_map(|(node, index)| Some((node.id.as_deref()?, index))).collect();
    let names: Vec<_> = topology.sites.iter().map(|site| site.spec.name.clone()).collect();
    // The offset of the first edge that leads from one site to another.
    let mut arcs = BTreeMap::<[usize; 2], usize>::new();
    for edge in edges {
        let end = |side: usize, role: &str| {
            let refuse = |cause: String| Flaw::new(edge.at, cause);
            let id = edge.ends[side].as_deref().ok_or_else(|| refuse(format!("this edge has no {role}")))?;
            let unknown = || refuse(format!("this edge's {role} is {id:?}, but no node has that id"));
            by_id.get(id).copied().ok_or_else(unknown)
        };
        let (a, b): (usize, usize) = (end(0, "source")?, end(1, "target")?);
        let example = format_args!("{} to {}", names[a], names[b]);
        if a == b {
            remarks.note(edge.at, "self loops were left out", example);
            continue;
        }
        topology.join(a, b).map_err(|cause| Flaw::new(edge.at, cause))?;
        let directions = if edge.is_directed { &[[a, b]][..] } else { &[[a, b], [b, a]] };
        if directions.iter().any(|arc| arcs.contains_key(arc)) {
            remarks.note(edge.at, "parallel edges were merged into one link", example);
        }
        for &arc in directions {
            arcs.entry(arc).or_insert(edge.at);
        }
        if let Some(measure) = edge.measure {
            let what = "the attributes of edges were not used; set delay, rate, loss and cost in a scenario";
            remarks.note(edge.at, what, format_args!("the {measure} of {example}"));
        }
    }
    for (&[a, b], &at) in arcs.iter().filter(|&(&[a, b], _)| !arcs.contains_key(&[b, a])) {
        remarks.note(at, "directed edges became two-way links", format_args!("{} to {}", names[a], names[b]));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The topology of nodes whose ids count from 0, with its remarks.
    fn labelled(labels: &[&str]) -> (Topology, Vec<String>) {
        let node = |(id, label): (usize, &&str)| {
            let mut node = Node { id: Some(id.to_string()), ..Node::default() };
            node.set("Label", label);
            node
        };
        let (nodes, mut remarks) = (Vec::from_iter(labels.iter().enumerate().map(node)), Remarks::default());
        (from_graph(&nodes, &[], &mut remarks).unwrap(), remarks.into_sentences(""))
    }

    #[test]
    fn valid_unique_labels_become_site_names() {
        let (topology, remarks) = labelled(&["New\nYork ", "None", "none", "?", "All", "1", ""]);
        assert_eq!(topology.outline(), "new-york=New York, site-1=None, 2=none, 3=?, 4=All, 1=1, 6=6");
        let expected = [
            "sites whose labels give the same name were named otherwise (2, such as site-1 for \"None\" on line 1)",
            "sites whose labels give no valid name were named otherwise (2, such as 3 for \"?\" on line 1)",
        ];
        assert_eq!(remarks, expected);
    }

    #[test]
    fn names_keep_the_script_of_their_labels() {
        let (topology, remarks) =
            labelled(&["Zürich", "Zurich", "Москва 2", "東京", "नई दिल्ली", "Ko\u{308}ln"]);
        let names: Vec<_> = topology.sites.iter().map(|site| site.spec.name.as_str()).collect();
        assert_eq!(names, ["zürich", "zurich", "москва-2", "東京", "नई-दिल्ली", "köln"]);
        assert_eq!((topology.sites[2].label.as_str(), remarks), ("Москва 2", vec![]));
    }

    #[test]
    fn label_is_cut_only_beyond_the_limit() {
        let (topology, remarks) = labelled(&[&"é".repeat(LABEL), &"ø".repeat(LABEL + 1)]);
        assert!(topology.sites.iter().all(|site| site.label.chars().count() == LABEL));
        assert!(remarks[1].starts_with("labels were cut to 200 characters (1: \"øø"), "{remarks:?}");
    }
}
