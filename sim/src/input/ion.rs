//! Reads ION contact plans: the `ionadmin` commands that say when one node can send to another.
//!
//! Other tools write this format too, with fractions, padded numbers and times that lack their `+`. Those are read as
//! their authors mean them, with a remark that ION would read them otherwise.

use std::borrow::Cow;

use jiff::SignedDuration;
use jiff::civil::DateTime;

use super::error::Flaw;
use super::plan::{Entry, LAST, Moment, Number, Plan, amount, light_time};
use super::remarks::quoted;
use super::topology::Topology;

const DATE: &str = "%Y/%m/%d-%H:%M:%S";

/// How long before its first date a plan starts, if its dates are all ends. Such a date stands for the far future.
const LEAD: SignedDuration = SignedDuration::from_hours(365 * 24);

/// One line of a plan.
struct Command {
    at: usize,
    /// The first ten words, in lower case. No command needs more.
    words: Vec<String>,
    is_after_quit: bool,
}

fn commands(text: &str) -> impl Iterator<Item = Command> {
    let (mut next, mut has_quit) = (0, false);
    text.split_inclusive('\n').map(move |line| {
        let at = next;
        next += line.len();
        let (command, comment) = line.split_once('#').unwrap_or((line, ""));
        let words: Vec<_> = command.split_whitespace().take(10).map(str::to_ascii_lowercase).collect();
        // In a file for `ionstart`, each `## begin` starts the input of another program.
        let begins = comment.strip_prefix('#').and_then(|rest| rest.split_whitespace().next());
        has_quit &= !begins.is_some_and(|word| word.eq_ignore_ascii_case("begin"));
        has_quit |= words.first().is_some_and(|verb| verb.starts_with('q'));
        Command { at, words, is_after_quit: has_quit }
    })
}

impl Command {
    /// The words, with the verb cut to its first character, which is all that ION looks at.
    fn words(&self) -> Vec<&str> {
        let mut words: Vec<_> = self.words.iter().map(String::as_str).collect();
        if let [verb, "contact" | "range", ..] = &mut words[..] {
            *verb = verb.get(..1).unwrap_or(verb);
        }
        words
    }
}

/// Whether `text` has an `a contact` or `a range` command, which only a contact plan has.
pub(super) fn is_plan(text: &str) -> bool {
    commands(text).any(|command| match &command.words[..] {
        [verb, kind, ..] => (verb == "a" || verb == "add") && (kind == "contact" || kind == "range"),
        _ => false,
    })
}

fn date(word: &str) -> Option<DateTime> {
    word.contains('/').then(|| DateTime::strptime(DATE, word).ok())?
}

/// The date at which a plan starts, if it has dates. ION would use the time at which it loads the plan.
///
/// This is the earliest date in a reference time or at the start of a contact. The starts of ranges count only if there
/// is no such date, because ranges often start long before the contacts.
fn start_date(text: &str) -> Option<DateTime> {
    let [mut start, mut contact_end, mut range_start, mut range_end] = [None; 4];
    let lower = |least: &mut Option<DateTime>, word| *least = least.iter().copied().chain(word).min();
    for command in commands(text).filter(|command| !command.is_after_quit) {
        match command.words()[..] {
            ["@", time, ..] => lower(&mut start, date(time)),
            ["a", "contact", from, to, ..] => {
                lower(&mut start, date(from));
                lower(&mut contact_end, date(to));
            }
            ["a", "range", from, to, ..] => {
                lower(&mut range_start, date(from));
                lower(&mut range_end, date(to));
            }
            _ => {}
        }
    }
    let range_start = range_start.filter(|&start| contact_end.is_none_or(|end| start < end));
    let first_end = contact_end.into_iter().chain(range_end).min();
    start.or(range_start).or(first_end.map(|end| end.saturating_sub(LEAD)))
}

fn is_time(word: &str) -> bool {
    word.strip_prefix('+').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        || date(word).is_some()
}

struct Reader {
    plan: Plan,
    /// The offset of the current command.
    at: usize,
    start: Option<DateTime>,
    /// The moment that relative (`+`) times count from.
    reference: Moment,
    /// Whether an `@` command has tied the reference to a date.
    is_reference_dated: bool,
}

impl Reader {
    /// Makes a remark that quotes some words of the current command.
    fn note(&mut self, what: &str, words: &[&str]) {
        self.plan.remarks.note(self.at, what, quoted(&words.join(" ")));
    }

    /// A number in decimal. ION reads numbers with C's `strtol`, so they may be hexadecimal.
    fn decimal<'a>(&mut self, word: &'a str) -> Cow<'a, str> {
        let digits = word.strip_prefix('+').unwrap_or(word);
        if let Some(number) = digits.strip_prefix("0x").and_then(|it| u64::from_str_radix(it, 16).ok()) {
            return number.to_string().into();
        }
        match digits.parse::<f64>() {
            Ok(number) if number.fract() != 0.0 || digits.contains('e') => {
                self.note("numbers keep their fractions and exponents, which ION would drop", &[word]);
            }
            Ok(8.0..) if digits.starts_with('0') => {
                self.note(
                    "numbers with a leading 0 were read as decimal, which ION would read as octal",
                    &[word],
                );
            }
            _ => {}
        }
        word.into()
    }

    fn node(&mut self, word: &str) -> Result<Number, String> {
        let parsed = match word.split_once('.') {
            Some((allocator, node)) => allocator.parse().ok().map(Some).zip(node.parse().ok()),
            None => self.decimal(word).parse().ok().map(|node| (None, node)),
        };
        parsed.ok_or_else(|| format!("{word:?} is not a node number"))
    }

    fn ends(&mut self, a: &str, b: &str) -> Result<[Number; 2], String> {
        Ok([self.node(a)?, self.node(b)?])
    }

    /// The rate of a contact. `rest` has the words after it.
    fn rate(&mut self, word: &str, rest: &[&str]) -> Result<f64, String> {
        if let Some(&confidence) = rest.first().filter(|confidence| confidence.parse() != Ok(1.0)) {
            self.note("contacts were taken as certain, whatever their confidence", &[confidence]);
        }
        amount(&self.decimal(word), "a rate in bytes a second", 1e15)
    }

    fn moment(&mut self, word: &str) -> Result<Moment, String> {
        let moment = match date(word) {
            Some(date) => date.duration_since(self.start.unwrap_or_default()).as_millis() as Moment,
            None => self.relative(word)?,
        };
        if moment > LAST {
            self.note("times were cut off 100 years after the plan's start", &[word]);
        }
        Ok(moment.min(LAST))
    }

    fn relative(&mut self, word: &str) -> Result<Moment, String> {
        let seconds = amount(&self.decimal(word), "a time", f64::MAX)
            .map_err(|_| format!("{word:?} is not a time; write +SECONDS or yyyy/mm/dd-hh:mm:ss"))?;
        if !word.starts_with('+') {
            self.note("times without a + were read as if they had one, which ION would not do", &[word]);
        }
        if let Some(start) = self.start.filter(|_| !self.is_reference_dated) {
            let what = format!(
                "the plan mixes dates with + times, which were counted from {}; to choose, start it with @ and a date",
                start.strftime(DATE)
            );
            self.note(&what, &[word]);
        }
        Ok(self.reference.saturating_add((seconds * 1e3).round() as Moment))
    }

    /// Applies one command.
    fn apply(&mut self, words: &[&str]) -> Result<(), String> {
        const UNMATCHED: &str = "changes and deletions match no contact or range";
        match *words {
            ["@", "0"] => (self.reference, self.is_reference_dated) = (0, false),
            ["@", time] => {
                self.reference = self.moment(time)?;
                self.is_reference_dated |= date(time).is_some();
            }
            // A registration contact says only that its node exists.
            ["a", "contact", "-1", _, a, b, ..] => {
                let ends = self.ends(a, b)?;
                self.plan.add_nodes(ends)?;
            }
            ["a", "contact", "0", _, a, b, _, ..] => {
                let ends = self.ends(a, b)?;
                let what =
                    "contacts from 0 are hypothetical in ION and were left out; write +0 for the start";
                self.plan.note(self.at, what, ends);
                self.plan.add_nodes(ends)?;
            }
            ["a", "contact", from, to, a, b, rate, ref rest @ ..] => {
                let (ends, rate, from) = (self.ends(a, b)?, self.rate(rate, rest)?, self.moment(from)?);
                let to = match to {
                    "-1" => LAST,
                    "0" => Moment::MIN,
                    _ => self.moment(to)?,
                };
                self.plan.add_contact(ends, from, Entry::new(self.at, to, rate))?;
            }
            ["a", "range", from, to, a, b, light, ..] => {
                let (ends, light) = (self.ends(a, b)?, light_time(&self.decimal(light))?);
                if from == "-1" || to == "0" {
                    self.plan.note(self.at, "ranges from -1 or until 0 were left out", ends);
                } else {
                    let (from, to) = (self.moment(from)?, self.moment(to)?);
                    self.plan.add_range(ends, from, Entry::new(self.at, to, light));
                }
            }
            // Registration and hypothetical contacts are not kept, so there is nothing to change.
            ["c" | "d", "contact", "-1" | "0", ..] => {}
            ["c", "contact", from, a, b, rate, ref rest @ ..] => {
                let (ends, rate, from) = (self.ends(a, b)?, self.rate(rate, rest)?, self.moment(from)?);
                match self.plan.contacts.get_mut(&ends).and_then(|contacts| contacts.get_mut(&from)) {
                    Some(contact) => contact.amount = rate,
                    None => self.note(UNMATCHED, words),
                }
            }
            ["d", kind @ ("contact" | "range"), from, a, b, ..] => {
                let (ends, from) = (self.ends(a, b)?, (from != "*").then(|| self.moment(from)).transpose()?);
                let entries = if kind == "contact" { &mut self.plan.contacts } else { &mut self.plan.ranges };
                let is_found = match from {
                    Some(from) => entries.get_mut(&ends).and_then(|entries| entries.remove(&from)).is_some(),
                    None => entries.remove(&ends).is_some(),
                };
                if !is_found {
                    self.note(UNMATCHED, words);
                }
            }
            ["@", ..] => return Err("write @ +SECONDS, or @ yyyy/mm/dd-hh:mm:ss".into()),
            [verb @ ("a" | "d"), kind @ ("contact" | "range"), ..] | [verb @ "c", kind @ "contact", ..] => {
                let fields = match (verb, kind) {
                    ("a", "contact") => "FROM TO SENDER RECEIVER BYTES_PER_SECOND",
                    ("a", _) => "FROM TO NODE NODE SECONDS",
                    ("c", _) => "FROM SENDER RECEIVER BYTES_PER_SECOND",
                    _ => "FROM NODE NODE",
                };
                return Err(format!("a field is missing; write {verb} {kind} {fields}"));
            }
            _ => self.skip(words),
        }
        Ok(())
    }

    /// Skips a command, with a remark if it could affect contacts or ranges.
    fn skip(&mut self, words: &[&str]) {
        let what = match *words {
            ["^", region] if region != "1" => "regions were merged into one mesh",
            ["r", ..] if words.iter().any(|word| word.contains("ionadmin")) => {
                "commands that load other plans were skipped"
            }
            // These commands take a time, but only manage the node or print something.
            [verb, ..] if verb.starts_with(['m', 'i']) => return,
            _ if words.iter().any(|word| is_time(word.trim_start_matches('@'))) => {
                "commands with times were not understood, and were skipped"
            }
            _ => return,
        };
        self.note(what, words);
    }
}

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    let mut reader = Reader {
        plan: Plan::default(),
        at: 0,
        start: start_date(text),
        reference: 0,
        is_reference_dated: false,
    };
    for command in commands(text) {
        reader.at = command.at;
        let words = command.words();
        if !command.is_after_quit {
            reader.apply(&words).map_err(|cause| Flaw::new(command.at, cause))?;
        } else if let ["a" | "c" | "d", "contact" | "range", ..] = words[..] {
            reader.note("commands after q were skipped", &words);
        }
    }
    reader.plan.into_topology(text)
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::super::topology::PlanFigures;
    use super::*;

    fn contacts(text: &str) -> Vec<String> {
        read(text).unwrap().first_contacts()
    }

    #[test]
    fn link_is_open_only_while_both_directions_are() {
        let text = "a contact +50 +200 10 2 7\nA  Contact\t+0 +100 2 10 5 0.5 # out\na contact +300 +400 2 10 5\n\
                    a contact +0 +9 3 3 1\na contact -1 -1 4 4 0\na contact +0 0 2 5 1\na contact +9 +9 2 5 1\n\
                    a range +0 +9 6 7 1\nm horizon +0\na span 1 2";
        assert_eq!(contacts(text), ["50s-100s 5 0ns, 7 0ns"]);
        let topology = read(text).unwrap();
        assert_eq!(topology.outline(), "2=2, 3=3, 4=4, 5=5, 10=10, 0-4");
        assert_eq!(topology.plan, Some(PlanFigures { contacts: 3, one_way_contacts: 1 }));
    }

    #[test]
    fn delay_comes_from_range_at_contact_start() {
        let meeting = "a contact +0 +10 1 2 1\na contact +0 +10 2 1 1\n@ +100\n";
        let text = format!("a range +0 +105 1 2 3\na range +100 +205 2 1 8\n{}", meeting.repeat(4));
        let expected =
            ["0ns-10s 1 3s, 1 3s", "100s-110s 1 3s, 1 8s", "200s-210s 1 0ns, 1 8s", "300s-310s 1 0ns, 1 0ns"];
        assert_eq!(contacts(&text), expected);
    }

    #[test]
    fn contacts_may_touch_and_overlap() {
        let text = "a contact +0 +99 2 1 1\na contact +0 +10 1 2 5\na contact +10 +30 1 2 5\na contact +20 +40 1 2 6";
        assert_eq!(contacts(text), ["0ns-20s 5 0ns, 1 0ns", "20s-40s 6 0ns, 1 0ns"]);
    }

    #[test]
    fn absolute_dates_and_later_edits_apply() {
        let text = "a range 2000/01/01-00:00:00 2040/01/01-00:00:00 1 2 2\n\
                    a contact 2024/02/28-23:59:00 2024/03/01-00:00:00 1 2 5\n\
                    @ 2024/02/29-00:00:00\na contact +0 +10 2 1 5\na contact +20 +30 2 1 5\n\
                    c contact +0 2 1 9\nd contact 2024/02/29-00:00:20 2 1\n\
                    a contact +0 +10 1 3 5\na contact +0 +10 3 1 5\nd contact * 3 1";
        assert_eq!(contacts(text), ["60s-70s 5 2s, 9 2s"]);
        assert_eq!(read(text).unwrap().plan, Some(PlanFigures { contacts: 3, one_way_contacts: 1 }));
    }

    fn both_ways(times: &str) -> String {
        format!("a contact {times} 1 2 5\na contact {times} 2 1 5\n")
    }

    #[test]
    fn plan_with_only_end_dates_starts_a_year_before_the_first() {
        let topology = read(&both_ways("+0 2040/01/01-00:00:00")).unwrap();
        assert_eq!(topology.first_contacts(), ["0ns-31536000s 5 0ns, 5 0ns"]);
        let expected = "the plan mixes dates with + times, which were counted from 2039/01/01-00:00:00; \
                        to choose, start it with @ and a date (2, such as \"+0\" on line 1)";
        assert_eq!(topology.remarks, [expected]);

        let dated = read(&format!("@ 2039/12/31-23:59:00\n{}", both_ways("+0 2040/1/1-0:00:00"))).unwrap();
        assert_eq!(dated.first_contacts(), ["0ns-60s 5 0ns, 5 0ns"]);
        assert_eq!(dated.remarks, [""; 0]);
    }

    #[test]
    fn reads_hexadecimal_whole_words_and_endless_contacts() {
        let topology =
            read("add contact +0x10 -1 0xA 2 0X100\na contact +16 -1 2 10 5\na range +0 +99 2 10 0x3")
                .unwrap();
        assert_eq!(topology.first_contacts(), [format!("16s-{:?} 5 3s, 256 3s", super::super::limits::TIME)]);
        assert_eq!(topology.remarks, [""; 0]);
    }

    #[test]
    fn quit_ends_the_plan_or_its_section() {
        let [early, late] = ["+0 +10", "2030/01/01-00:00:00 2030/01/02-00:00:00"].map(both_ways);
        let topology =
            read(&format!("## begin ltpadmin\nq\n## begin ionadmin\n{early}Quit\n{late}s")).unwrap();
        assert_eq!(topology.first_contacts(), ["0ns-10s 5 0ns, 5 0ns"]);
        assert!(
            matches!(&topology.remarks[..], [it] if it.starts_with("commands after q were skipped (2, "))
        );
    }

    #[test]
    fn whatever_is_skipped_or_altered_gets_one_remark() {
        let clean = format!("1 1 ''\ns\nm horizon +0\na contact -1 -1 1 1 0\n{}", both_ways("+0 +10"));
        assert_eq!(read(&clean).unwrap().remarks, [""; 0]);
        for (line, words) in [
            ("a contact 0 +99 1 2 5", "hypothetical"),
            ("a contact +20 0 1 2 5", "do not end after"),
            ("a contact +20 +20 1 2 5", "do not end after"),
            ("a range +20 +10 1 2 5", "do not end after"),
            ("a contact +0 +10 1 1 5", "loopback"),
            ("a contact +20 +30 1 2 0", "a rate of 0"),
            ("a contact +20 +30 1 2 5", "1 of 3 contacts are one-way"),
            ("a contact +0 +10 1 2 6", "overlap"),
            ("a contact +5 +10 1 2 6", "overlap"),
            ("c contact +0 1 2 5 0.5", "confidence"),
            ("c contact +0 1 2 010", "octal"),
            ("a range +0 +10 1 2 0.5", "fractions"),
            ("a range +0 10 1 2 1", "without a +"),
            ("a range +0 +9999999999 1 2 1", "100 years"),
            ("a range +0 +10 2 1 1\nd range +1 2 1", "match no"),
            ("c contact +1 1 2 9", "match no"),
            ("a range +0 +10 1 2 1\na range +5 +10 1 2 2", "another light time"),
            ("a range +5 +10 2 1 1", "light time of 0"),
            ("d contact +0 1 2\na contact +0 +20 1 2 5", "shortened"),
            ("a contcat +0 +10 1 3 5", "not understood"),
            ("r 'ionadmin more.rc'", "other plans"),
            ("^ 2", "regions"),
        ] {
            let remarks = read(&format!("{clean}{line}")).unwrap().remarks;
            assert!(matches!(&remarks[..], [remark] if remark.contains(words)), "{line:?} gives {remarks:?}");
        }
    }

    #[test]
    fn errors_give_the_line() {
        assert_refused(
            read,
            &[
                ("\na contact +0 +10 1 2", 2, "a field is missing"),
                ("a contact +0 soon 1 2 5", 1, "\"soon\" is not a time"),
                ("a contact 2024/02/30-00:00:00 +9 1 2 5", 1, "is not a time"),
                ("a contact +0 +10 1 b 5", 1, "not a node number"),
                ("a contact +0 +10 1 2 nan", 1, "not a rate"),
                ("a range +0 +10 1 2 -1", 1, "not a light time"),
                (
                    &"a contact +0 +1 1 2 5\na contact +0 +1 2 1 5\n@ +2\n".repeat(2049),
                    6146,
                    "more than 2048 times",
                ),
            ],
        );
    }
}
