//! Generates topologies of a given shape and size, for the `generator` key of `[topology]`. Every generated topology is
//! connected.

use std::collections::BTreeSet;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use toml::{Spanned, Value};
use waypost_config::spelling::nearest;

use super::error::Flaw;
use super::limits::LINKS;
use super::scenario::{MaybeSpanned, TopologyTable};
use super::topology::Topology;
use super::values::{Count, FromToml, Parsed, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Line,
    Ring,
    Star,
    Tree,
    Grid,
    Random,
    ScaleFree,
}

const SHAPES: [(&str, Shape); 7] = [
    ("line", Shape::Line),
    ("ring", Shape::Ring),
    ("star", Shape::Star),
    ("tree", Shape::Tree),
    ("grid", Shape::Grid),
    ("random", Shape::Random),
    ("scale-free", Shape::ScaleFree),
];

impl FromToml for Shape {
    fn read(value: &Value) -> Result<Self, String> {
        let (word, names) = (value.as_str().unwrap_or_default(), SHAPES.map(|(name, _)| name));
        let known = SHAPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        known.map(|&(_, shape)| shape).ok_or_else(|| match nearest(word, names) {
            Some(name) => format!("there is no generator {value}; did you mean {name:?}?"),
            None => format!("there is no generator {value}; choose one of {}", names.join(", ")),
        })
    }
}

/// Refuses keys that have no effect with the chosen generator.
fn check_keys(table: &TopologyTable, shape: Option<Shape>) -> Result<(), Flaw> {
    fn place<T>(value: &Option<Spanned<T>>) -> Option<usize> {
        value.as_ref().map(|value| value.span().start)
    }
    let keys = [
        (place(&table.size).or(place(&table.prefix)).or(place(&table.hub)), shape.is_some(), "a generator"),
        (place(&table.branches), shape == Some(Shape::Tree), "generator = \"tree\""),
        (place(&table.columns), shape == Some(Shape::Grid), "generator = \"grid\""),
        (
            place(&table.degree),
            matches!(shape, Some(Shape::Random | Shape::ScaleFree)),
            "generator = \"random\" or \"scale-free\"",
        ),
    ];
    let unused = keys.into_iter().find_map(|(at, used, needs)| at.filter(|_| !used).zip(Some(needs)));
    unused.map_or(Ok(()), |(at, needs)| Err(Flaw::new(at, format!("this key has no effect without {needs}"))))
}

/// Generates the topology that `table` asks for, or returns `None` if it names no generator.
pub(super) fn generate(table: &TopologyTable, rng: &mut ChaCha8Rng) -> Result<Option<Topology>, Flaw> {
    check_keys(table, table.generator.as_ref().map(|shape| shape.get_ref().0))?;
    let Some(generator) = &table.generator else { return Ok(None) };
    let (&Parsed(shape), refuse) = (generator.get_ref(), |cause: String| Flaw::of(generator, cause));
    let size = table
        .size
        .as_ref()
        .ok_or_else(|| refuse("a generator needs the number of sites; add size = 20".into()))?;
    let &Parsed(Span(Count(least), Count(most))) = size.get_ref();
    let size = rng.random_range(least..=most);

    let degree = match &table.degree {
        Some(degree) if *degree.get_ref() >= 2.0 && degree.get_ref() * most as f64 <= 2.0 * LINKS as f64 => {
            *degree.get_ref()
        }
        Some(degree) => {
            return Err(Flaw::of(
                degree,
                format!("degree must be at least 2, and small enough to make at most {LINKS} links"),
            ));
        }
        None => 3.0,
    };
    let count = |value: &MaybeSpanned<Count>| value.as_ref().map(|count| count.get_ref().0.0);
    let tree = |branches: usize| (1..size).map(move |site| [(site - 1) / branches, site]);
    let links = match shape {
        Shape::Line => tree(1).collect(),
        Shape::Ring => tree(1).chain([[0, size - 1]]).collect(),
        Shape::Star => tree(size).collect(),
        Shape::Tree => tree(count(&table.branches).unwrap_or(2)).collect(),
        Shape::Grid => grid(size, count(&table.columns).unwrap_or((size - 1).isqrt() + 1)),
        Shape::Random => random(size, degree, rng),
        Shape::ScaleFree => scale_free(size, degree, rng),
    };

    let mut topology = Topology::default();
    let hub =
        table.hub.as_ref().map(|hub| hub.get_ref().clone()).or((shape == Shape::Star).then(|| "hub".into()));
    let prefix = table.prefix.as_ref().map_or("site", |prefix| prefix.get_ref());
    for name in hub.into_iter().chain((1..).map(|number| format!("{prefix}-{number}"))).take(size) {
        topology.add_named(&name).map_err(refuse)?;
    }
    links.into_iter().try_for_each(|[a, b]| topology.join(a, b)).map_err(refuse)?;
    Ok(Some(topology))
}

fn grid(size: usize, columns: usize) -> BTreeSet<[usize; 2]> {
    let across = (1..size).filter(|site| site % columns != 0).map(|site| [site - 1, site]);
    across.chain((columns..size).map(|site| [site - columns, site])).collect()
}

/// Draws a random tree, and then adds random links until the mean degree is reached.
fn random(size: usize, degree: f64, rng: &mut ChaCha8Rng) -> BTreeSet<[usize; 2]> {
    let mut links: BTreeSet<_> = (1..size).map(|site| [rng.random_range(0..site), site]).collect();
    let wanted = ((size as f64 * degree / 2.0).round() as usize).min(size * (size - 1) / 2);
    while links.len() < wanted {
        let [a, b] = [(); 2].map(|()| rng.random_range(0..size));
        links.extend((a < b).then_some([a, b]));
    }
    links
}

/// Grows a Barabási–Albert graph: each new site picks neighbours with a probability proportional to their degree.
fn scale_free(size: usize, degree: f64, rng: &mut ChaCha8Rng) -> BTreeSet<[usize; 2]> {
    let (mut links, mut ends) = (BTreeSet::new(), vec![0]);
    for site in 1..size {
        let wanted = (degree / 2.0 + rng.random::<f64>()) as usize;
        let mut chosen = BTreeSet::new();
        while chosen.len() < wanted.min(site) {
            chosen.insert(ends[rng.random_range(0..ends.len())]);
        }
        links.extend(chosen.iter().map(|&other| [other, site]));
        ends.extend(chosen.iter().flat_map(|&other| [other, site]));
    }
    links
}
