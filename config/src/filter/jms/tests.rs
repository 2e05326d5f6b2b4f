use waypost_mcl::{Content, Priority};

use crate::filter::{Filter, Index, Subject};

fn embedded(selector: &str) -> String {
    format!("jms('{}')", selector.replace('\'', "''"))
}

/// Evaluates a selector to true, false or unknown, and checks that the index of subscriptions agrees.
fn truth(selector: &str) -> Option<bool> {
    let headers = [
        ("amqp.body", "text"),
        ("amqp.types", "n=int big=long x=float d=double ok=boolean none=null"),
        ("amqp.priority", "7"),
        ("amqp.subject", "order"),
        ("message-id", "17"),
        ("n", "7"),
        ("big", "-9223372036854775808"),
        ("x", "1.1"),
        ("d", "NaN"),
        ("ok", "true"),
        ("none", ""),
        ("digits", "7"),
        ("a$b", "it's 5%"),
    ];
    let content =
        headers.into_iter().fold(Content::default(), |content, (name, it)| content.with_header(name, it));
    let (origin, topic) = ("hq".parse().unwrap(), "t".parse().unwrap());
    let subject = Subject::new(&content, Priority::High, &origin, Some(&topic));
    let [is, is_not] = [selector, &format!("NOT ({selector})")].map(|selector| {
        let filter: Filter = embedded(selector).parse().unwrap_or_else(|error| panic!("{selector}: {error}"));
        let mut index = Index::default();
        index.insert(&"t".parse().unwrap(), Some(&filter), ());
        assert_eq!(index.matches(&topic, &subject).is_empty(), !filter.matches(&subject), "{selector}");
        filter.matches(&subject)
    });
    (is || is_not).then_some(is)
}

#[track_caller]
fn all_are(expected: Option<bool>, selectors: &str) {
    let others = Vec::from_iter(selectors.split(';').filter(|selector| truth(selector) != expected));
    assert!(others.is_empty(), "not {expected:?}: {others:#?}");
}

#[test]
fn selectors_have_the_types_and_arithmetic_of_java() {
    all_are(
        Some(true),
        "n = 7.0; n--1 = 8; n / 2 = 3; n / 2.0 = 3.5; -n = -7L; n = 07 and n = 0x7; 010 = 8; x = 1.1f; x > 1.1; 7E0 = 7.; ok;
         ok = TRUE; big = -9223372036854775808; d <> d; digits = '7'; digits IN ('6', '7') OR missing = 1; none IS NULL;
         a$b LIKE 'it''s _!%' ESCAPE '!'; n BETWEEN 7 AND 8; n NOT BETWEEN 8 AND missing; JMSPriority = 7; JMSTimestamp IS NULL;
         JMSType = 'order'; JMSDeliveryMode = 'PERSISTENT'; JMSMessageID = 'ID:AMQP_NO_PREFIX:17'; N IS NULL",
    );
    all_are(
        Some(false),
        "digits = 7; digits <> 7; digits > 1; n = '7'; n LIKE '7'; n IN ('7'); digits + 1 = 8; ok = 'true'; d < 1",
    );
    all_are(
        None,
        "missing = 1; missing + 1 > 0; missing IN ('a'); missing LIKE '%'; missing; n / 0 = 1; JMSCorrelationID = 'a'",
    );
}

#[test]
fn invalid_selector_is_refused_with_its_position() {
    for (selector, position, why) in [
        ("a > 'b'", 10, "expected a number, found a string"),
        ("a IN (1)", 12, "expected a string"),
        ("1 + 2", 6, "expected a condition"),
        ("a = 09", 10, "09 is not a valid number"),
        ("a.b = 1", 7, "cannot stand here"),
    ] {
        let error = embedded(selector).parse::<Filter>().unwrap_err();
        assert!(error.position == position && error.why.contains(why), "{selector}: {error}");
    }
}
