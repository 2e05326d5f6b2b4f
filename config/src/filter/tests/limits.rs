//! Tests the limits on filters and bodies: whatever exceeds one is refused or left unjudged, and does no harm.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::limits::{BODY, FILTER};
use waypost_mcl::{Content, LargeBody, Priority};

use super::{Filter, Judgement, Subject, judge, matches, refusal, truth};
use crate::filter::Index;

fn nested(open: &str, middle: &str, close: &str, depth: usize) -> String {
    format!("{}{middle}{}", open.repeat(depth), close.repeat(depth))
}

/// This also checks stack use: a test's thread has 2 MiB, which is the smallest stack that the agent runs on.
#[test]
fn a_filter_works_up_to_each_limit_and_is_refused_beyond() {
    let xpath = |source: String| format!("xpath('{source}')");
    let shapes: [(usize, &dyn Fn(usize) -> String); 10] = [
        (FILTER - 8, &|n| format!("'' <> '{}'", "x".repeat(n))),
        (16, &|n| nested("(", "TRUE", ")", n)),
        (16, &|n| nested("TRUE IN (", "TRUE", ")", n)),
        (256, &|n| nested("", "TRUE", " AND TRUE", n)),
        (255, &|n| nested("", "header.floor", "*1", n) + " = 3"),
        (22, &|n| nested("+ ", "1 = 1", "", n)),
        (16, &|n| xpath(nested("self::node()[", "a", "]", n))),
        (16, &|n| xpath(nested("-", "1", "", n))),
        (64, &|n| xpath(nested("", "a", "|a", n))),
        (64, &|n| xpath(nested("", "1", "+1", n))),
    ];
    for (limit, shape) in shapes {
        assert!(matches(&shape(limit), "<a/>"), "{}", shape(limit));
        for beyond in [limit + 2, 2 * limit, 2000.max(limit + 2)] {
            assert!(refusal(&shape(beyond)).why.contains(" may "), "{}", refusal(&shape(beyond)));
        }
    }
    for level in ["NOT ", "NOT TRUE OR TRUE AND 1 = 1 + 1 * (", "1 BETWEEN 0 AND NOT ", "TRUE = NOT "] {
        let deep = level.repeat(if level.ends_with('(') { 16 } else { 60 });
        assert!(refusal(&deep).why.contains(" may "), "{}", refusal(&deep));
    }
    assert!(matches(&format!("header.floor IN ({}3)", "-1,".repeat(1300)), ""));
}

#[test]
fn a_body_is_read_up_to_each_limit() {
    let tag =
        |name: &str, n| format!("<a{}/>", (0..n).map(|i| format!(" {name}{i}='>'")).collect::<String>());
    let shapes: [(usize, &dyn Fn(usize) -> String); 5] = [
        (127, &|n| nested("[", "", "]", n)),
        (127, &|n| nested("<a>", "", "</a>", n)),
        (256, &|n| tag("b", n)),
        (64, &|n| tag("xmlns:p", n)),
        (1024, &|n| format!("<a xmlns='{}'/>", "u".repeat(n))),
    ];
    for (limit, shape) in shapes {
        let answers = [limit, limit + 1, 50_000].map(|n| judge("body IS NOT NULL OR xpath('/a')", shape(n)));
        assert_eq!(answers, [Judgement::Holds, Judgement::Unjudged, Judgement::Unjudged], "{}", shape(1));
    }
    assert_eq!(judge("body.a > 1", r#"{"a": 2, "b": 1e999}"#), Judgement::Unjudged);
    assert_eq!(judge("xpath('/a')", "<!DOCTYPE a><a/>"), Judgement::Unjudged);
    for body in ["plain text", "{\"a\": ", "<a>", ""] {
        assert_eq!(judge("body IS NOT NULL OR xpath('/a')", body), Judgement::Fails, "{body}");
    }
}

#[test]
fn a_large_body_is_let_through_unless_the_rest_of_the_filter_decides() {
    let mut content = Content::default().with_header("unit", "C");
    content.large = Some(LargeBody { size: 2 << 20, hash: [0; 32], parts: 9, handle: 1 }.into());
    let (origin, topic) = ("oslo".parse().unwrap(), "sensors.hall".parse().unwrap());
    let cases = [
        ("body.temp > 30", Judgement::Unjudged),
        ("NOT body.temp > 30", Judgement::Unjudged),
        ("body.kind = 'probe' AND body.floor IN (1, 2)", Judgement::Unjudged),
        ("body.kind = 'probe' AND header.unit = 'C'", Judgement::Unjudged),
        ("xpath('/a') OR header.unit = 'K'", Judgement::Unjudged),
        ("(body.temp > 30) IS TRUE", Judgement::Unjudged),
        ("body.kind = 'probe' AND header.unit = 'K'", Judgement::Fails),
        ("body.temp > 30 AND header.absent = 1", Judgement::Fails),
        ("NOT (body.temp > 30 OR header.unit = 'C')", Judgement::Fails),
        ("body.temp > 30 OR header.unit = 'C'", Judgement::Holds),
    ];
    for (text, expected) in cases {
        let filter: Filter = text.parse().unwrap();
        let subject = || Subject::new(&content, Priority::Normal, &origin, Some(&topic));
        assert_eq!(filter.judge(&subject()), expected, "{text}");

        let (mut index, subject) = (Index::default(), subject());
        index.insert(&"sensors.#".parse().unwrap(), Some(&filter), ());
        assert_eq!(index.matches(&topic, &subject).is_empty(), expected == Judgement::Fails, "{text}");
        assert_eq!(subject.was_unjudged(), expected == Judgement::Unjudged, "{text}");
    }
}

#[test]
fn no_entity_is_expanded() {
    let laughs: String =
        (1..10).map(|n| format!("<!ENTITY e{n} '{}'>", format!("&e{};", n - 1).repeat(10))).collect();
    assert_eq!(truth("xpath('/a')", &format!("<!DOCTYPE a [<!ENTITY e0 'ha'>{laughs}]><a>&e9;</a>")), None);
    assert_eq!(truth("xpath('/a')", "<!DOCTYPE a [<!ENTITY e 'ha'>]><a>&e;</a>"), None);
}

#[test]
fn the_largest_body_can_be_searched() {
    let line = "<line sku=\"a-1\"><qty>2</qty><name>milk</name></line>\n";
    let xml =
        format!("<order>{}<line sku=\"z\"><qty>9</qty></line></order>", line.repeat(BODY / line.len() - 1));
    assert!(matches("xpath('//line[@sku = \"z\" and qty > 5]') AND xpath('sum(//qty)') > 9", xml));
    let json = format!("\"{}needle\"", "hay ".repeat(BODY / 4 - 2));
    assert!(matches("body LIKE '%needle' AND body NOT LIKE '%thread%'", json));
}

#[test]
fn too_much_work_is_cut_off() {
    let text = format!("\"{}\"", "a".repeat(50_000));
    assert_eq!(truth(&format!("body LIKE '{}b'", "%a".repeat(1000)), &text), Some(false));
    assert_eq!(judge(&format!("body LIKE '%{}b'", "a".repeat(1000)), &text), Judgement::Unjudged);

    let xml = format!("<r>{}</r>", "<a n='1'>some text</a>".repeat(2000));
    let costly = [
        nested("//*[", "//b", "]", 15),
        "//*[count(//*[count(//*) > 0]) > 0]".into(),
        "//a/following::*/preceding::*/@n/following::*".into(),
        "//a[contains(/, \"z\")]".into(),
        "//a != //a".into(),
        format!("//a{}/b", "/.".repeat(1500)),
        format!("//a[translate(\"{0}\", \"{0}\", \"\")]", "x".repeat(1500)),
    ];
    for source in costly {
        assert_eq!(judge(&format!("xpath('{source}')"), &xml), Judgement::Unjudged, "{source}");
    }
}

#[test]
fn random_token_sequences_evaluate_or_fail_at_a_valid_position() {
    let sql = "body.a|header.floor|priority|origin|xpath('/a')|'high'|'é%'|1|0|.5|1e38|NULL|TRUE|AND|OR|NOT|IN|IS|\
               LIKE|ESCAPE|BETWEEN|(|)|(|)|,|=|<|-|+|*|/|%|[|]|.|'|\"|\n|--|/*|$|\\|CASE";
    let xpath = "a / // . .. @ * [ ] ( ) , | = < - 1 \"é\" '' or div $ p:a text() count( name( following:: namespace::";
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut valid = 0;
    for (words, open, close) in [(sql.split('|'), "", ""), (xpath.split(' '), "xpath('", "')")] {
        let words: Vec<_> = words.collect();
        for _ in 0..10_000 {
            let length = random.random_range(1..7);
            let run: Vec<_> = (0..length).map(|_| *words.choose(&mut random).unwrap()).collect();
            let text = format!("{open}{}{close}", run.join(" "));
            match text.parse::<Filter>() {
                Ok(_) => {
                    valid +=
                        ["{\"a\": 1}", "<a xmlns:p='u' p:a='1'>é</a>"].map(|body| matches(&text, body)).len()
                }
                Err(error) => {
                    assert!((1..=text.chars().count() + 1).contains(&(error.position as usize)), "{text}")
                }
            }
        }
    }
    assert!(valid > 500, "{valid}");
}
