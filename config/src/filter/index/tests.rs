//! Tests that the index agrees with a linear scan, and that it avoids evaluating filters that cannot match.
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{Content, Priority};

use super::*;

fn pick<'a>(random: &mut ChaCha8Rng, choices: &[&'a str]) -> &'a str {
    choices.choose(random).unwrap()
}

fn dotted(random: &mut ChaCha8Rng, words: &[&str], last: &[&str]) -> String {
    let start: String = (0..random.random_range(0..3)).map(|_| format!("{}.", pick(random, words))).collect();
    start + pick(random, last)
}

fn condition(random: &mut ChaCha8Rng, depth: u32) -> String {
    if depth > 0 && random.random_ratio(2, 3) {
        let (left, right) = (condition(random, depth - 1), condition(random, depth - 1));
        return format!("({left} {} {right})", pick(random, &["AND", "AND", "OR", "AND NOT"]));
    }
    let scalars =
        ["1", "1.0", "-0.0", "2.5", "-1", "'1'", "'1.0'", "'x'", "'true'", "TRUE", "NULL", "body.b"];
    let (field, constants) = match random.random_range(0..6) {
        0 => ("priority", &["'low'", "'HIGH'"][..]),
        1 => (pick(random, &["origin", "topic"]), &["'A'", "'b'", "'a.B'"][..]),
        _ => (pick(random, &["header.h", "body.a", "body.b"]), &scalars[..]),
    };
    let [one, other] = [(); 2].map(|()| pick(random, constants));
    match random.random_range(0..5) {
        0 => format!("{field} = {one}"),
        1 => format!("{one} = {field}"),
        2 => format!("{field} {} {one}", pick(random, &["<>", ">="])),
        _ => format!("{field} {} ({one}, {other})", pick(random, &["IN", "IN", "NOT IN"])),
    }
}

fn content(random: &mut ChaCha8Rng) -> Content {
    let values = ["1", "1.0", "0", "2.5", "-1", "\"1\"", "\"x\"", "true", "null", "[1]", "broken"];
    let body = format!("{{\"a\": {}, \"b\": {}}}", pick(random, &values), pick(random, &values));
    let header = pick(random, &["1", "1.0", " 01", "-0", "25e-1", "x", "TRUE", "true"]);
    Content::new(body).with_header(pick(random, &["h", "h", "other"]), header)
}

#[test]
fn index_agrees_with_a_linear_scan_and_frees_its_nodes() {
    let mut matched = 0;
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
            let subject =
                Subject::new(&content, *Priority::ALL.choose(random).unwrap(), &origin, Some(&topic));
            let wanted = all.iter().filter(|(pattern, filter, _)| {
                pattern.matches(&topic) && filter.is_none_or(|filter| filter.matches(&subject))
            });
            let wanted: BTreeSet<_> = wanted.map(|(.., value)| *value).collect();
            assert_eq!(index.matches(&topic, &subject), wanted, "seed {seed}");
            matched += wanted.len();
        }
        for (pattern, filter, value) in &all {
            index.remove(pattern, *filter, value);
        }
        assert!(index.root.is_empty(), "seed {seed}");
    }
    assert!(matched > 10_000, "{matched}");
}

#[test]
fn only_filters_whose_values_the_message_has_are_evaluated() {
    let shapes: [fn(u32) -> String; 5] = [
        |n| format!("header.shop = 'oslo-{n}'"),
        |n| format!("body.id IN ({n}, -{n}) AND body.row >= 0"),
        |n| format!("body.id = {n} OR -{n} = body.id"),
        |n| format!("priority IN ('normal', 'high') AND origin = 'HQ' AND body.id IN ({n}, {n}.5, -{n})"),
        |n| format!("body.row = {} AND body.column = {}", n / 10, n % 10),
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
    assert_eq!(guards(Some(&filter)).iter().map(|guard| guard.keys.len()).product::<usize>(), 64);
}
