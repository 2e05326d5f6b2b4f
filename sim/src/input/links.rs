//! What a scenario sets for links: their lines, timetables and outages.

use std::num::NonZeroU32;
use std::time::Duration;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rangemap::RangeSet;
use toml::Spanned;
use waypost_routing::CONTACTS;

use super::error::Flaw;
use super::limits::{ALL_CONTACTS, DELAY, OUTAGE, TIME};
use super::mesh::Atlas;
use super::scenario::{LinkTable, OutageTable, RepeatTable, Scenario, or_default};
use super::topology::{Topology, fibre_delay};
use super::values::{Given, Opening, Rate, Share, Span};
use crate::experiment::{Contact, Link, Outages, Schedule};
use crate::world::Line;

/// The cost of a `[[peer]]` that gives none.
const COST: u32 = 10;

/// The last that any table said of one link.
#[derive(Clone, Default)]
struct Said<'a> {
    delay: Option<Duration>,
    rate: Option<f64>,
    loss: Option<f64>,
    cost: Option<NonZeroU32>,
    /// The last table that gave a timetable, and how many links it named before this one.
    timetable: Option<(&'a Spanned<LinkTable>, u32)>,
    outages: Option<&'a Spanned<OutageTable>>,
}

impl Said<'_> {
    fn over(&self, line: Line) -> Line {
        Line {
            delay: self.delay.unwrap_or(line.delay),
            rate: self.rate.unwrap_or(line.rate),
            loss: self.loss.unwrap_or(line.loss),
        }
    }
}

/// The links of `topology`, with `[links]` applied to all and then each `[[link]]` to those that it names.
pub(super) fn configure(
    scenario: &Scenario,
    topology: &Topology,
    atlas: &Atlas<'_>,
    rng: &mut ChaCha8Rng,
) -> Result<Vec<Link>, Flaw> {
    let mut said = vec![Said::default(); topology.links.len()];
    if let Some(table) = &scenario.links {
        if let Some(between) = &table.get_ref().between {
            return Err(Flaw::of(between, "[links] is for every link; head this table [[link]]"));
        }
        take_note(table, 0..said.len(), &mut said)?;
    }
    for table in &scenario.link {
        let unnamed = || {
            Flaw::of(table, "this [[link]] has no `between`; give its ends, or use [links] for every link")
        };
        take_note(table, atlas.links(table.get_ref().between.as_ref().ok_or_else(unnamed)?)?, &mut said)?;
    }

    let (until, mut contacts) = (scenario.until.map(|Given(until)| until), 0);
    let link = |((&[a, b], planned), said): ((&[usize; 2], &Option<Vec<Contact>>), &Said<'_>)| {
        let distance = topology.sites[a].position.zip(topology.sites[b].position);
        let delay = distance.map_or(Line::default().delay, |(a, b)| fibre_delay(a, b));
        let line = said.over(Line { delay, ..Line::default() });
        // A leaf dials its hub, as it would from behind NAT.
        let turned = topology.sites[b].spec.leaf && !topology.sites[a].spec.leaf;
        let schedule = match (said.timetable, planned) {
            (Some((table, rank)), _) => {
                let schedule = schedule(table.get_ref(), rank, line, until)?;
                contacts += if let Schedule::Contacts(dated) = &schedule { dated.len() } else { 0 };
                if contacts > ALL_CONTACTS {
                    return Err(Flaw::of(
                        table,
                        format!("the links have more than {ALL_CONTACTS} contacts, which is the limit"),
                    ));
                }
                schedule
            }
            (None, Some(planned)) => {
                let contact = |&contact: &Contact| Contact {
                    lines: turn(contact.lines.map(|line| said.over(line)), turned),
                    ..contact
                };
                Schedule::Contacts(planned.iter().map(contact).collect())
            }
            (None, None) => Schedule::Always,
        };
        // Drawn for every link, so that what is set for one leaves the others as they were.
        let luck = rng.random();
        let outages = said.outages.map(|table| outages(table, luck)).transpose()?.flatten();
        Ok(Link {
            ends: turn([a, b], turned),
            cost: said.cost.map_or(COST, NonZeroU32::get),
            line,
            schedule,
            outages,
        })
    };
    topology.links.iter().zip(&said).map(link).collect()
}

fn turn<T>([a, b]: [T; 2], turned: bool) -> [T; 2] {
    if turned { [b, a] } else { [a, b] }
}

fn take_note<'a>(
    placed: &'a Spanned<LinkTable>,
    links: impl IntoIterator<Item = usize>,
    said: &mut [Said<'a>],
) -> Result<(), Flaw> {
    let table = placed.get_ref();
    if let Some(delay) = table.delay.as_ref().filter(|delay| delay.get_ref().0 > DELAY) {
        return Err(Flaw::of(delay, "a delay is at most 7 days"));
    }
    if let Some(loss) = table.loss.as_ref().filter(|loss| loss.get_ref().0 > Share(0.99)) {
        return Err(Flaw::of(loss, "a link loses at most 99% of its packets; cut it with an [[event]]"));
    }
    if let Some(always) = table.always.as_ref().filter(|always| !always.get_ref()) {
        return Err(Flaw::of(always, "say when the link is open instead: by windows, contacts or repeat"));
    }
    let timetables =
        [table.always.is_some(), table.windows.is_some(), table.contacts.is_some(), table.repeat.is_some()];
    if timetables.iter().filter(|&&given| given).count() > 1 {
        return Err(Flaw::of(placed, "give only one of always, windows, contacts and repeat"));
    }
    for (link, rank) in links.into_iter().zip(0..) {
        let said = &mut said[link];
        said.delay = table.delay.as_ref().map(|delay| delay.get_ref().0).or(said.delay);
        said.rate = table.rate.map(|Given(Rate(rate))| rate).or(said.rate);
        said.loss = table.loss.as_ref().map(|loss| loss.get_ref().0.0).or(said.loss);
        said.cost = table.cost.or(said.cost);
        said.timetable = timetables.contains(&true).then_some((placed, rank)).or(said.timetable);
        said.outages = table.outages.as_ref().or(said.outages);
    }
    Ok(())
}

fn schedule(table: &LinkTable, rank: u32, line: Line, until: Option<Duration>) -> Result<Schedule, Flaw> {
    let openings = match (&table.windows, &table.contacts, &table.repeat) {
        (Some(Given(windows)), ..) => return Ok(Schedule::Weekly(windows.clone())),
        (_, Some(contacts), _) if (1..=CONTACTS).contains(&contacts.get_ref().len()) => {
            contacts.get_ref().iter().map(|&Given(Opening([from, to]))| from..to).collect()
        }
        (_, Some(contacts), _) => {
            return Err(Flaw::of(contacts, format!("give from 1 to {CONTACTS} contacts")));
        }
        (.., Some(repeat)) => {
            repeated(repeat.get_ref(), rank, until).map_err(|cause| Flaw::of(repeat, cause))?
        }
        _ => return Ok(Schedule::Always),
    };
    let contacts =
        openings.into_iter().map(|open| Contact { from: open.start, to: open.end, lines: [line; 2] });
    Ok(Schedule::Contacts(contacts.collect()))
}

fn repeated(table: &RepeatTable, rank: u32, until: Option<Duration>) -> Result<RangeSet<Duration>, String> {
    let (Given(period), Given(open)) = (table.period, table.open);
    if open.is_zero() || open > period {
        return Err("`open` must be above zero, and no longer than `period`".into());
    }
    let until = until.ok_or("a timetable that repeats needs an end; set until, or use --until")?;
    let lag = (or_default(table.stagger) * rank).as_nanos() % period.as_nanos();
    let first = or_default(table.offset) + Duration::from_nanos(lag as u64);
    // The first opening is kept even if it lies beyond the end, so that the timetable is never empty.
    let later = until.saturating_sub(first).as_nanos() / period.as_nanos();
    if later >= CONTACTS as u128 {
        return Err(format!(
            "it opens more than {CONTACTS} times, which is the limit; lengthen the period or shorten the run"
        ));
    }
    Ok((0..=later as u32).map(|turn| first + period * turn).map(|from| from..from + open).collect())
}

/// `luck`, from 0 to 1, places the link in a range of availabilities.
fn outages(placed: &Spanned<OutageTable>, luck: f64) -> Result<Option<Outages>, Flaw> {
    let table = placed.get_ref();
    let [up, down] = [table.up, table.down].map(|time| time.map(|Given(time)| time.as_secs_f64()));
    let share =
        table.availability.map(|Given(Span(Share(least), Share(most)))| least + (most - least) * luck);
    let means = match (up, down, share) {
        (_, _, Some(1.0)) => return Ok(None),
        (Some(up), Some(down), None) => [up, down],
        (Some(up), None, Some(share)) => [up, up * (1.0 - share) / share],
        (None, Some(down), Some(share)) => [down * share / (1.0 - share), down],
        _ => return Err(Flaw::of(placed, "give two of up, down and availability")),
    };
    let mean =
        |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|mean| (OUTAGE..=TIME).contains(mean));
    let outages = mean(means[0]).zip(mean(means[1])).map(|(up, down)| Some(Outages { up, down }));
    outages.ok_or_else(|| {
        Flaw::of(placed, format!("the mean times up and down must be from {OUTAGE:?} to 100 years"))
    })
}
