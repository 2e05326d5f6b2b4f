//! Tests the SQL and XPath that filters accept, their errors, and the examples in the manual.

mod limits;

use waypost_mcl::{BadFilter, Content, Priority};

use super::{Filter, Judgement, Subject};

fn matches(filter: &str, body: impl AsRef<[u8]>) -> bool {
    judge(filter, body) == Judgement::Holds
}

fn judge(filter: &str, body: impl AsRef<[u8]>) -> Judgement {
    let filter: Filter = filter.parse().unwrap_or_else(|error| panic!("{filter}: {error}"));
    let content = Content::new(body.as_ref().to_vec())
        .with_header("unit", "C")
        .with_header("floor", "3")
        .with_header("content-type", "application/json");
    let (origin, topic) = ("oslo-12".parse().unwrap(), "sensors.hall".parse().unwrap());
    filter.judge(&Subject::new(&content, Priority::High, &origin, Some(&topic)))
}

/// Evaluates a filter to true, false or unknown, by testing both the filter and its negation.
fn truth(filter: &str, body: &str) -> Option<bool> {
    let (is, is_not) = (matches(filter, body), matches(&format!("NOT ({filter})"), body));
    assert!(!(is && is_not), "{filter}");
    (is || is_not).then_some(is)
}

#[track_caller]
fn all_are(expected: Option<bool>, body: &str, filters: &[&str]) {
    let others: Vec<_> = filters.iter().filter(|filter| truth(filter, body) != expected).collect();
    assert!(others.is_empty(), "not {expected:?}: {others:#?}");
}

fn refusal(filter: &str) -> BadFilter {
    filter.parse::<Filter>().expect_err(filter)
}

#[test]
fn examples_in_the_manual_give_their_stated_results() {
    let mut lines = include_str!("manual.md").lines();
    let (mut body, mut examples) = ("", 0);
    while let Some(line) = lines.next() {
        if line == "```json" || line == "```xml" {
            body = lines.next().unwrap();
        } else if line.starts_with("| Filter |") {
            for row in lines.by_ref().skip(1).take_while(|row| !row.is_empty()) {
                let (filter, outcome) = row.trim_start_matches("| `").split_once("` | ").unwrap();
                match outcome.strip_prefix('`').map(|error| error.trim_end_matches("` |")) {
                    Some(error) => {
                        assert!(refusal(filter).to_string().starts_with(error), "{}", refusal(filter))
                    }
                    None => assert_eq!(matches(filter, body), outcome.starts_with("yes"), "{filter}"),
                }
                examples += 1;
            }
        }
    }
    assert!(examples > 20);
}

#[test]
fn sql_uses_three_valued_logic() {
    let body = r#"{"n": 7, "x": 0.1, "s": "Blå_1%", "t": true, "f": false, "nil": null, "site": "OSLO-12",
        "max": 18446744073709551615, "min": -9223372036854775808, "select": {"in": [{"_id": 1}]}, "a b": "3"}"#;
    all_are(
        Some(true),
        body,
        &[
            "body.n = 7.0 and BODY.n != 8 AND 6.5 < body.n AND body.n>-1 AND body.x = 1e-1",
            "body.n / 2 = 3.5 AND body.n % 4 = 3 AND -body.n + 2 * 3 = -1 AND body.n - 1 = +6",
            "body.max = 18446744073709551615 AND body.max - 1 <> body.max AND body.max < 1e300",
            "body.min = -9223372036854775808 AND body.min < -9223372036854775807",
            "body.select.in[0].\"_id\" = 1 AND body['a b'] = '3' AND body.\"a b\" = header.floor",
            "body.s LIKE 'Bl_!_%!%' ESCAPE '!' AND body.s LIKE '%l%1_' AND body.s NOT LIKE 'bl%'",
            "body.t AND NOT body.f AND body.t = TRUE AND body.f IS FALSE AND body.none IS NOT TRUE",
            "body.nil IS NULL AND body.n.deeper IS NULL AND body.select IS NOT NULL AND header.Unit IS NULL",
            "body.none = 1 OR body.n IN (NULL, 'x', 7)",
            "body.t OR body.f AND body.f",
            "body.n NOT BETWEEN 8 AND 9 AND body.n BETWEEN 7 AND 7 AND body.n NOT IN (1, 2)",
            "header.floor = 3.0 AND header.floor + 4 = body.n AND header.floor < body.n",
            "priority IN ('low', 'HIGH') AND 'very-high' > priority AND priority BETWEEN 'low' AND 'high'",
            "origin = body.site AND 'Oslo-12' = origin AND topic IN ('Sensors.Hall')",
        ],
    );
    all_are(
        Some(false),
        body,
        &["body.none = 1 AND body.f", "header.unit = 'c'", "body.s LIKE 'Bl'", "FALSE"],
    );
    all_are(
        None,
        body,
        &[
            "body.none = 1",
            "body.none <> 1",
            "body.nil = NULL",
            "body.none NOT IN (1)",
            "body.n IN (1, NULL)",
            "body.none NOT LIKE 'x'",
            "body.none = 1 OR body.f",
            "body.n = '7'",
            "body.n LIKE '7'",
            "body.\"a b\" = 3",
            "body.select = 1",
            "body.n",
            "header.unit > 0",
            "body.n / 0 = 1",
            "body.n % 0 = 1",
            "body.max * 1e300 > 0",
        ],
    );
}

#[test]
fn a_body_in_another_format_is_unknown() {
    for body in ["", "plain", "{\"a\": 1", "{\"a\": 1} x", "<a>"] {
        all_are(None, body, &["body.a <> 2", "body.a IS NULL", "xpath('/a')", "xpath('/a') IS NULL"]);
        assert!(matches("body.a = 1 OR header.unit = 'C'", body));
    }
    assert!(!matches("body IS NOT NULL OR xpath('/*')", b"\"\xff\""));
}

#[test]
fn a_byte_order_mark_is_skipped() {
    assert!(matches("body.a = 1", "\u{feff}{\"a\": 1}"));
    assert!(matches("xpath('/a') = 1", "\u{feff}<?xml version=\"1.0\"?><a>1</a>"));
}

#[test]
fn xpath_is_a_condition_or_a_value() {
    let body = r#"<s:e xmlns:s="urn:s" xml:lang="nb"><!--c--><?p q?><b xmlns:t="urn:t" t:id="9007199254740993">
        <i n="1">a&amp;<![CDATA[b]]></i><i n="2"> 5 </i><i n="3" m="3">true</i></b></s:e>"#;
    all_are(
        Some(true),
        body,
        &[
            "xpath('/s:e/b/i[2]') = 5 AND xpath('/e/b/i[last()]') = TRUE AND xpath('//i') = 'a&b'",
            "xpath('//@t:id') = 9007199254740993 AND xpath('//@t:id') <> 9007199254740992",
            "xpath('//i[@n = ''2'']/preceding-sibling::i[1]/@n') = 1",
            "xpath('(//i | //b)[2]/@n') = 1 AND xpath('//i[@n = @m]/../..') IS NOT NULL",
            "xpath('name(/*)') = 's:e' AND xpath('namespace-uri(/s:*)') = 'urn:s' AND xpath('//b[lang(\"nb\")]')",
            "xpath('//comment()') = 'c' AND xpath('//processing-instruction(\"p\")') = 'q'",
            "xpath('translate(//i, \"ab\", \"AB\")') LIKE 'A_B' AND xpath('count(//i[@n > 1])') * 2 = 4",
            "xpath('//none') IS NULL AND xpath('//i/@n = //i/@m')",
        ],
    );
    all_are(
        Some(false),
        body,
        &["xpath('//none')", "xpath('/t:e')", "xpath('/u:e')", "xpath('count(//none)')"],
    );
    all_are(None, body, &["xpath('//none') <> 1", "xpath('number(//i)') <> 1"]);
}

#[test]
fn a_bad_filter_says_where_and_why() {
    // The caret marks the expected position of the error.
    let cases = [
        ("^", "expected an expression"),
        ("body.a = ^'open", "unterminated"),
        ("(body.a = 1^", "expected )"),
        ("body.a = 1^)", "expected AND, OR or the end"),
        ("body.a = 1 ^body.b", "cannot stand here"),
        ("body.a = 1^; DROP TABLE t", "cannot stand here"),
        ("body.å = 'ø' AND\n  ^orign = 'x'", "did you mean origin?"),
        ("^temp > 30", "body.temp"),
        ("^xpth('/a')", "did you mean xpath?"),
        ("body.a = ^\"C\"", "single quotes"),
        ("header.content^-type = 'x'", "double quotes"),
        ("^header.a.b = 1", "one name"),
        ("body.a[^-1] = 1", "index from 0"),
        ("body.^= 1", "a name"),
        ("body.a ^ILIKE 'x'", "cannot stand here"),
        ("body.a IN (^SELECT 1)", "no field"),
        ("body.a LIKE ^body.b", "single quotes"),
        ("body.a LIKE ^'a!' ESCAPE '!'", "escape character"),
        ("body.a = ^1e999", "too large"),
        ("body.t AND ^header.unit", "not a condition"),
        ("^'yes'", "not a condition"),
        ("1 + ^'a' = 2", "expected a number"),
        ("^origin = 5", "cannot be compared"),
        ("priority > ^2", "with a name"),
        ("priority IN ('low', ^'urgent')", "very-high"),
        ("(body.a^, 1) = 1", "expected )"),
        ("body.t AND ^OR body.f", "expected an expression"),
        ("body.a[0]^._id = 1", "double quotes"),
        ("xpath(^body.a)", "single quotes"),
        ("xpath('/a[. = ''é'']^]')", "in XPath"),
        ("xpath('/a[^contians(., 1)]')", "did you mean contains?"),
        ("xpath('^document(\"a.xml\")')", "no XPath function"),
        ("xpath('^contains(.)')", "more arguments"),
        ("xpath('^count(1)')", "takes a path"),
        ("xpath('/a = ^$b')", "no variables"),
    ];
    let wrong = cases.iter().filter_map(|(marked, why)| {
        let error = refusal(&marked.replace('^', ""));
        let place = marked.chars().position(|c| c == '^').unwrap() + 1;
        (error.position as usize != place || !error.why.contains(why)).then(|| format!("{marked}: {error}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn filter_round_trips_as_text_and_can_move_between_threads() {
    let filter: Filter = "topic IS NULL".parse().unwrap();
    assert_eq!(filter.to_string().parse(), Ok(filter.clone()));
    let (content, origin) = (Content::new(""), "hq".parse().unwrap());
    let elsewhere =
        std::thread::spawn(move || filter.matches(&Subject::new(&content, Priority::Low, &origin, None)));
    assert!(elsewhere.join().unwrap());
}
