//! Topologies of a given shape and size. Every one is connected.

use std::collections::BTreeSet;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use toml::{Spanned, Value};
use waypost_config::spelling::nearest;

use super::error::Flaw;
use super::limits::LINKS;
use super::scenario::{Placed, TopologyTable};
use super::topology::Topology;
use super::values::{Count, Given, Span, Written};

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

impl Written for Shape {
    fn read(value: &Value) -> Result<Self, String> {
        let (word, names) = (value.as_str().unwrap_or_default(), SHAPES.map(|(name, _)| name));
        let known = SHAPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        known.map(|&(_, shape)| shape).ok_or_else(|| match nearest(word, names) {
            Some(name) => format!("there is no generator {value}; did you mean {name:?}?"),
            None => format!("there is no generator {value}; they are {}", names.join(", ")),
        })
    }
}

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
    let idle = keys.into_iter().find_map(|(at, used, user)| at.filter(|_| !used).zip(Some(user)));
    idle.map_or(Ok(()), |(at, user)| Err(Flaw::new(at, format!("this key does nothing without {user}"))))
}

/// What `table` asks a generator for, if it does.
pub(super) fn generate(table: &TopologyTable, rng: &mut ChaCha8Rng) -> Result<Option<Topology>, Flaw> {
    check_keys(table, table.generator.as_ref().map(|shape| shape.get_ref().0))?;
    let Some(generator) = &table.generator else { return Ok(None) };
    let (&Given(shape), refuse) = (generator.get_ref(), |cause: String| Flaw::of(generator, cause));
    let size = table
        .size
        .as_ref()
        .ok_or_else(|| refuse("a generator needs the number of sites; add size = 20".into()))?;
    let &Given(Span(Count(least), Count(most))) = size.get_ref();
    let size = rng.random_range(least..=most);

    let degree = match &table.degree {
        Some(degree) if *degree.get_ref() >= 2.0 && degree.get_ref() * most as f64 <= 2.0 * LINKS as f64 => {
            *degree.get_ref()
        }
        Some(degree) => {
            return Err(Flaw::of(
                degree,
                format!("give a degree of at least 2 that makes at most {LINKS} links"),
            ));
        }
        None => 3.0,
    };
    let count = |value: &Placed<Count>| value.as_ref().map(|count| count.get_ref().0.0);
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

/// A random tree, and then random links until the mean degree is reached.
fn random(size: usize, degree: f64, rng: &mut ChaCha8Rng) -> BTreeSet<[usize; 2]> {
    let mut links: BTreeSet<_> = (1..size).map(|site| [rng.random_range(0..site), site]).collect();
    let wanted = ((size as f64 * degree / 2.0).round() as usize).min(size * (size - 1) / 2);
    while links.len() < wanted {
        let [a, b] = [(); 2].map(|()| rng.random_range(0..size));
        links.extend((a < b).then_some([a, b]));
    }
    links
}

/// Barabási and Albert's growth: a new site picks its neighbours in proportion to the links that they have.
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
