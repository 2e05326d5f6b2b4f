//! Tests that the index agrees with a linear scan, and that it avoids evaluating filters that cannot match.
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{Content, Priority};

use super::*;
use crate::filter::Judgement;

fn pick<'a>(random: &mut ChaCha8Rng, choices: &[&'a str]) -> &'a str {
    choices.choose(random).unwrap()
}

fn dotted(random: &mut ChaCha8Rng, words: &[&str], last: &[&str]) -> String {
    let start: String = (0..random.random_range(0..3)).map(|_| format!("{}.", pick(random, words))).collect();
    start + pick(random, last)
}

/// Numbers that are close together, some so close that they share a point.
const NUMBERS: [&str; 10] =
    ["-1e300", "-1", "-0.0", "1", "1.0", "2.5", "3", "9007199254740992", "9007199254740993", "1e300"];

/// Texts without their quotes. The last two differ only beyond the bytes that make a point.
const TEXTS: [&str; 8] = [
    "",
    "1",
    "1.0",
    "x",
    "é",
    "true",
    "2026-01-01T00:00:00.000000000+00:00",
    "2026-01-01T00:00:00.000000000+00:30",
];

fn scalar(random: &mut ChaCha8Rng, quote: &str, others: &[&str]) -> String {
    match random.random_range(0..6) {
        0 => pick(random, others).into(),
        1 | 2 => format!("{quote}{}{quote}", pick(random, &TEXTS)),
        _ => pick(random, &NUMBERS).into(),
    }
}

fn condition(random: &mut ChaCha8Rng, depth: u32) -> String {
    if depth > 0 && random.random_ratio(2, 3) {
        let (left, right) = (condition(random, depth - 1), condition(random, depth - 1));
        return format!("({left} {} {right})", pick(random, &["AND", "AND", "OR", "AND NOT"]));
    }
    let field = match random.random_range(0..6) {
        0 => pick(random, &["priority", "origin", "topic"]),
        _ => pick(random, &["header.h", "body.a", "body.b"]),
    };
    let [one, other] = [(); 2].map(|()| match field {
        "priority" => pick(random, &["'low'", "'HIGH'"]).into(),
        "origin" | "topic" => pick(random, &["'A'", "'b'", "'a.B'"]).into(),
        _ => scalar(random, "'", &["TRUE", "NULL", "body.b"]),
    });
    let [first, second] = [(); 2].map(|()| pick(random, &["=", "=", "<>", "<", "<=", ">", ">="]));
    match random.random_range(0..6) {
        0 => format!("{field} {first} {one}"),
        1 => format!("{one} {first} {field}"),
        2 => format!("({field} {first} {one} {} {field} {second} {other})", pick(random, &["AND", "OR"])),
        3 => format!("{field} {} {one} AND {other}", pick(random, &["BETWEEN", "BETWEEN", "NOT BETWEEN"])),
        _ => format!("{field} {} ({one}, {other})", pick(random, &["IN", "IN", "NOT IN"])),
    }
}

/// Makes a message. Some bodies are not JSON, and some cannot be judged because they hold a number beyond `f64`.
fn content(random: &mut ChaCha8Rng) -> Content {
    let [a, b] = [(); 2].map(|()| scalar(random, "\"", &["true", "null", "[1]", "broken", "1e999", "1e999"]));
    let header = scalar(random, "", &[" 01", "-0", "25e-1", "TRUE"]);
    Content::new(format!(r#"{{"a": {a}, "b": {b}}}"#)).with_header(pick(random, &["h", "h", "other"]), header)
}

#[test]
fn index_agrees_with_a_linear_scan_and_frees_its_nodes() {
    let (mut matched, mut unjudged) = (0, 0);
    for seed in 0..20 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let filters: Vec<Filter> = (0..40).map(|_| condition(random, 3).parse().unwrap()).collect();
        let mut index = Index::default();
        let mut all: Vec<(Pattern, Option<&Filter>, u8)> = Vec::new();
        for _ in 0..300 {
            let pattern = dotted(random, &["a", "b", "*"], &["a", "b", "*", "#"]).parse().unwrap();
            let mut one = (pattern, filters.get(random.random_range(0..44)), random.random());
            if random.random_ratio(2, 3) {
                index.insert(&one.0, one.1, one.2);
                all.push(one);
            } else {
                // Usually remove a subscription that exists.
                one = all.get(random.random_range(0..all.len() + 5)).cloned().unwrap_or(one);
                index.remove(&one.0, one.1, &one.2);
                all.retain(|other| *other != one);
            }

            let topic: Topic = dotted(random, &["a", "b"], &["a", "b"]).parse().unwrap();
            let (content, origin) = (content(random), pick(random, &["a", "b"]).parse().unwrap());
            let priority = *Priority::ALL.choose(random).unwrap();
            let [subject, indexed] =
                [(); 2].map(|()| Subject::new(&content, priority, &origin, Some(&topic)));
            let wanted = all.iter().filter(|(pattern, filter, _)| {
                pattern.matches(&topic) && filter.is_none_or(|filter| filter.matches(&subject))
            });
            let wanted: BTreeSet<_> = wanted.map(|(.., value)| *value).collect();
            assert_eq!(index.matches(&topic, &indexed), wanted, "seed {seed}");
            assert_eq!(indexed.was_unjudged(), subject.was_unjudged(), "seed {seed}");
            unjudged += usize::from(subject.was_unjudged());
            matched += wanted.len();
        }
        for (pattern, filter, value) in &all {
            index.remove(pattern, *filter, value);
        }
        assert!(index.root.is_empty(), "seed {seed}");
    }
    assert!(matched > 10_000 && unjudged > 200, "{matched} matched, {unjudged} unjudged");
}

#[test]
fn index_agrees_with_a_filter_that_runs_out_of_work() {
    let costly = ["body LIKE '%b%c%'"; 100].join(" OR ");
    let filter: Filter = format!("({costly}) AND header.floor > 3").parse().unwrap();
    let (origin, topic): (_, Topic) = ("hq".parse().unwrap(), "prices".parse().unwrap());
    let mut index = Index::default();
    index.insert(&"#".parse().unwrap(), Some(&filter), ());
    for (floor, judgement) in [("2", Judgement::Fails), ("4", Judgement::Unjudged)] {
        let content = Content::new(format!("{:?}", "a".repeat(100_000))).with_header("floor", floor);
        let subject = Subject::new(&content, Priority::Normal, &origin, Some(&topic));
        assert_eq!(filter.judge(&subject), judgement);
        assert_eq!(index.matches(&topic, &subject).is_empty(), judgement == Judgement::Fails);
    }
}

#[test]
fn only_filters_whose_values_the_message_has_are_evaluated() {
    let shapes: [fn(u32) -> String; 11] = [
        |n| format!("header.shop = 'oslo-{n}'"),
        |n| format!("body.id IN ({n}, -{n}) AND body.row >= 0"),
        |n| format!("body.id = {n} OR -{n} = body.id"),
        |n| format!("priority IN ('normal', 'high') AND origin = 'HQ' AND body.id IN ({n}, {n}.5, -{n})"),
        |n| format!("body.row = {} AND body.column = {}", n / 10, n % 10),
        |n| format!("body.id > {n} - 0.5 AND body.row >= 0 AND {n}.5 >= body.id"),
        |n| format!("body.id BETWEEN {n} AND {n}.5 OR body.id = -{n}"),
        |n| format!("NOT (body.id < {n} OR body.id > {n}.5)"),
        |n| format!("header.shop >= 'oslo-{n:02}' AND header.shop < 'oslo-{n:02}z'"),
        |n| format!("body.row BETWEEN {0} AND {0}.5 AND body.column BETWEEN {1} AND {1}.5", n / 10, n % 10),
        |n| format!("body.id >= {}", 42 + n.abs_diff(42)),
    ];
    let content = Content::new(r#"{"id": 42, "row": 4, "column": 2}"#).with_header("shop", "oslo-42");
    let (origin, topic): (_, Topic) = ("hq".parse().unwrap(), "prices".parse().unwrap());
    let subject = Subject::new(&content, Priority::Normal, &origin, Some(&topic));
    for shape in shapes {
        let mut index = Index::default();
        for n in 0..100 {
            index.insert(&"#".parse().unwrap(), Some(&shape(n).parse().unwrap()), n);
        }
        let mut candidates = Vec::<u32>::new();
        index.root.visit(topic.words(), &subject, &mut |_, values| candidates.extend(values));
        assert_eq!(candidates, [42], "{}", shape(42));
    }
}

#[test]
fn entries_for_one_filter_are_bounded() {
    let lists: Vec<_> = (0..20).map(|n| format!("body.f{n} IN (0, 1, 2, 3, 4, 5, 6, 7)")).collect();
    let filter = lists.join(" AND ").parse().unwrap();
    assert_eq!(guards(Some(&filter)).iter().map(|guard| guard.choices()).product::<usize>(), 64);
}
