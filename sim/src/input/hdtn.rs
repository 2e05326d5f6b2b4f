//! Reads the JSON contact plans of NASA's HDTN.
//!
//! Values are kept as raw JSON until they are used. That gives each contact a place in the file, and accepts a number
//! in quotes, as HDTN does. Raw values are skipped without recursion, so only the size of the file
//! limits their depth.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::Flaw;
use super::plan::{Entry, LAST, Moment, Number, Plan, amount, light_time};
use super::remarks::quoted;
use super::topology::Topology;

/// The rate in bits a second that HDTN's routing assumes for a contact with no limit.
const UNLIMITED: f64 = 1e9;

/// A plan whose contacts all start after this many seconds is in Unix time. The file itself does not say so, because
/// HDTN is told by a flag.
const UNIX_TIMES: f64 = 1e9;

/// The keys of a contact, in lower case. `contact` is only a serial number.
const KEYS: [&str; 8] =
    ["contact", "source", "dest", "starttime", "endtime", "ratebitspersec", "rate", "owlt"];

type Object<'a> = BTreeMap<String, &'a RawValue>;

struct Contact {
    at: usize,
    ends: [Number; 2],
    /// The start and the end, in seconds.
    times: [f64; 2],
    /// The rate in bits a second, or 0 for no limit.
    rate: f64,
    light: f64,
}

fn offset(text: &str, value: &RawValue) -> usize {
    value.get().as_ptr().addr() - text.as_ptr().addr()
}

/// Parses a value within `text`, which must have the given `shape`.
fn parse<'a, T: Deserialize<'a>>(text: &str, value: &'a RawValue, shape: &str) -> Result<T, Flaw> {
    serde_json::from_str(value.get()).map_err(|_| Flaw::new(offset(text, value), format!("write {shape}")))
}

fn field<'a>(object: &Object<'a>, key: &str) -> Option<&'a RawValue> {
    object.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, &value)| value)
}

fn contact(at: usize, object: &Object<'_>) -> Result<Contact, String> {
    let word = |key| field(object, key).map(|value| value.get().trim_matches('"').trim());
    let required = |key| word(key).ok_or_else(|| format!("this contact has no {key:?}"));
    let node = |key| {
        let word = required(key)?;
        word.parse().map(|node| (None, node)).map_err(|_| format!("{key} is {word:?}, not a node number"))
    };
    let time = |word| amount(word, "a time in seconds", 1e15);
    let rate = match (word("rateBitsPerSec"), word("rate")) {
        (Some(bits), _) => amount(bits, "a rate in bits a second", 1e15)?,
        (None, Some(megabits)) => amount(megabits, "a rate in megabits a second", 1e9)? * 1e6,
        (None, None) => 0.0,
    };
    Ok(Contact {
        at,
        ends: [node("source")?, node("dest")?],
        times: [time(word("startTime").unwrap_or("0"))?, time(required("endTime")?)?],
        rate,
        light: light_time(word("owlt").unwrap_or("0"))?,
    })
}

fn explain(text: &str, error: &serde_json::Error) -> Flaw {
    if error.is_eof() {
        return Flaw::new(text.trim_end().len(), "the JSON stops before its end; the file may be cut short");
    }
    let at = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let cause =
        error.to_string().replace(&format!(" at line {} column {}", error.line(), error.column()), "");
    Flaw::new(at, format!("the JSON is invalid at column {}: {cause}", error.column()))
}

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    let root: Object<'_> = serde_json::from_str(text).map_err(|error| explain(text, &error))?;
    let list = field(&root, "contacts")
        .ok_or_else(|| Flaw::new(0, "this JSON has no \"contacts\", so it is not a contact plan of HDTN"))?;
    let (mut plan, mut contacts) = (Plan::default(), Vec::new());
    for value in parse::<Vec<&RawValue>>(text, list, "the contacts as a list, in [ ]")? {
        let (at, object) = (offset(text, value), parse(text, value, "each contact as an object, in { }")?);
        contacts.push(contact(at, &object).map_err(|cause| Flaw::new(at, cause))?);
        for key in object.keys().filter(|key| !KEYS.iter().any(|known| known.eq_ignore_ascii_case(key))) {
            plan.remarks.note(at, "unknown keys were skipped", quoted(key));
        }
    }
    let earliest = contacts.iter().map(|contact| contact.times[0]).reduce(f64::min);
    let start = earliest.filter(|&earliest| earliest >= UNIX_TIMES);
    let unix_time =
        start.map(|start| format!("contacts were taken to be in Unix time, so the plan starts at {start}"));
    for Contact { at, ends, times, rate, light } in contacts {
        if let Some(what) = &unix_time {
            plan.note(at, what, ends);
        }
        if rate == 0.0 {
            plan.note(at, "contacts with an unlimited rate got 1 Gbit/s", ends);
        }
        let [from, to] = times.map(|time| ((time - start.unwrap_or_default()) * 1e3).round() as Moment);
        if to > LAST {
            plan.note(at, "contacts were cut off 100 years after the plan's start", ends);
        }
        let bytes = if rate == 0.0 { UNLIMITED } else { rate } / 8.0;
        let entry = Entry { light: Some(light), ..Entry::new(at, to.min(LAST), bytes) };
        plan.add_contact(ends, from, entry).map_err(|cause| Flaw::new(at, cause))?;
    }
    plan.into_topology(text)
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::*;

    #[test]
    fn each_contact_has_its_own_rate_and_light_time() {
        let topology = read(
            r#"{ "contacts": [
              { "contact": 0, "source": 7, "dest": 20, "startTime": 5, "endTime": 60, "rateBitsPerSec": "8000", "owlt": 2 },
              { "Source": "20", "DEST": 7, "starttime": 5, "endTime": 60, "rate": 4 }
            ] }"#,
        )
        .unwrap();
        assert_eq!(topology.outline(), "7=7, 20=20, 0-1");
        assert_eq!(topology.first_contacts(), ["5s-60s 1000 2s, 500000 0ns"]);
        assert_eq!(topology.remarks, [""; 0]);
    }

    #[test]
    fn guesses_and_omissions_are_remarked() {
        let topology = read(
            r#"{ "contacts": [
              { "source": 1, "dest": 2, "startTime": 1700000000, "endTime": 1700000060, "rateBitsPerSec": 0 },
              { "source": 2, "dest": 1, "startTime": 1700000000, "endTime": 1700000060, "rate": 8, "olwt": 3 },
              { "source": 2, "dest": 3, "startTime": 1700000030, "endTime": 1700000060, "rate": 8 }
            ] }"#,
        )
        .unwrap();
        assert_eq!(topology.first_contacts(), ["0ns-60s 125000000 0ns, 1000000 0ns"]);
        let expected = [
            "1 of 3 contacts are one-way and were left out: a link needs both directions open at once \
             (the first is 2 to 3 on line 4)",
            "contacts were taken to be in Unix time, so the plan starts at 1700000000 (3, such as 1 to 2 on line 2)",
            "contacts with an unlimited rate got 1 Gbit/s (1: 1 to 2 on line 2)",
            "unknown keys were skipped (1: \"olwt\" on line 3)",
        ];
        assert_eq!(topology.remarks, expected);
    }

    #[test]
    fn errors_give_the_line() {
        let plan = |contact: &str| format!("{{\"contacts\": [\n{contact}]}}");
        assert_refused(
            read,
            &[
                ("{\"nodes\": []}", 1, "no \"contacts\""),
                ("{\"contacts\": [\n{\n", 2, "cut short"),
                ("{\n\"contacts\": 3}", 2, "as a list"),
                (&plan("{},"), 2, "the JSON is invalid at column 4"),
                (&plan(&("[".repeat(100_000) + &"]".repeat(100_000))), 2, "as an object"),
                (&plan(r#"{"source": 1, "dest": 2}"#), 2, "no \"endTime\""),
                (&plan(r#"{"source": "a", "dest": 2, "endTime": 1}"#), 2, "not a node number"),
                (&plan(r#"{"source": 1, "dest": 2, "endTime": -1}"#), 2, "not a time"),
                (&plan(r#"{"source": 1, "dest": 2, "endTime": 1, "owlt": 1e99}"#), 2, "not a light time"),
            ],
        );
    }
}
