//! Applies a scenario's `[links]` and `[[link]]` tables: the line, cost, timetable and outages of each link.
//!
//! A later table overrides an earlier one, key by key.

use std::num::NonZeroU32;
use std::time::Duration;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rangemap::RangeSet;
use toml::Spanned;
use waypost_routing::CONTACTS;

use super::error::Flaw;
use super::limits::{ALL_CONTACTS, DELAY, OUTAGE, TIME};
use super::mesh::LinkIndex;
use super::scenario::{LinkTable, OutageTable, RepeatTable, Scenario, or_default};
use super::topology::{Topology, fibre_delay};
use super::values::{Opening, Parsed, Rate, Share, Span};
use crate::experiment::{Contact, Link, Outages, Schedule};
use crate::world::Line;

/// The default cost of a link, which is the same as that of a `[[peer]]`.
const COST: u32 = 10;

/// The settings of one link. Each comes from the last table that gave it.
#[derive(Clone, Default)]
struct LinkSettings<'a> {
    delay: Option<Duration>,
    rate: Option<f64>,
    loss: Option<f64>,
    cost: Option<NonZeroU32>,
    /// The last table that gave a timetable, and this link's position among those that the table names, for `stagger`.
    timetable: Option<(&'a Spanned<LinkTable>, u32)>,
    outages: Option<&'a Spanned<OutageTable>>,
}

impl LinkSettings<'_> {
    fn over(&self, line: Line) -> Line {
        Line {
            delay: self.delay.unwrap_or(line.delay),
            rate: self.rate.unwrap_or(line.rate),
            loss: self.loss.unwrap_or(line.loss),
        }
    }
}

/// Builds the links of `topology`, applying `[links]` to all of them and then each `[[link]]` to those that it names.
pub(super) fn configure(
    scenario: &Scenario,
    topology: &Topology,
    link_index: &LinkIndex<'_>,
    rng: &mut ChaCha8Rng,
) -> Result<Vec<Link>, Flaw> {
    let mut settings = vec![LinkSettings::default(); topology.links.len()];
    if let Some(table) = &scenario.links {
        if let Some(between) = &table.get_ref().between {
            return Err(Flaw::of(
                between,
                "[links] applies to every link, and takes no `between`; use [[link]] to select links",
            ));
        }
        record_table(table, 0..settings.len(), &mut settings)?;
    }
    for table in &scenario.link {
        let unnamed = || {
            Flaw::of(table, "this [[link]] has no `between`; give its ends, or use [links] for every link")
        };
        record_table(
            table,
            link_index.links(table.get_ref().between.as_ref().ok_or_else(unnamed)?)?,
            &mut settings,
        )?;
    }

    let (until, mut contacts) = (scenario.until.map(|Parsed(until)| until), 0);
    let link = |((&[a, b], planned), settings): ((&[usize; 2], &Option<Vec<Contact>>), &LinkSettings<'_>)| {
        let distance = topology.sites[a].position.zip(topology.sites[b].position);
        let delay = distance.map_or(Line::default().delay, |(a, b)| fibre_delay(a, b));
        let line = settings.over(Line { delay, ..Line::default() });
        // A leaf dials its hub, as it would from behind NAT.
        let is_reversed = topology.sites[b].spec.leaf && !topology.sites[a].spec.leaf;
        let schedule = match (settings.timetable, planned) {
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
                    lines: swap_if(contact.lines.map(|line| settings.over(line)), is_reversed),
                    ..contact
                };
                Schedule::Contacts(planned.iter().map(contact).collect())
            }
            (None, None) => Schedule::Always,
        };
        // Draw for every link, so that changing the settings of one link does not affect the others.
        let fraction = rng.random();
        let outages = settings.outages.map(|table| outages(table, fraction)).transpose()?.flatten();
        Ok(Link {
            ends: swap_if([a, b], is_reversed),
            cost: settings.cost.map_or(COST, NonZeroU32::get),
            line,
            schedule,
            outages,
        })
    };
    topology.links.iter().zip(&settings).map(link).collect()
}

fn swap_if<T>([a, b]: [T; 2], is_reversed: bool) -> [T; 2] {
    if is_reversed { [b, a] } else { [a, b] }
}

/// Validates one table, and records its settings for each of `links`.
fn record_table<'a>(
    placed: &'a Spanned<LinkTable>,
    links: impl IntoIterator<Item = usize>,
    settings: &mut [LinkSettings<'a>],
) -> Result<(), Flaw> {
    let table = placed.get_ref();
    if let Some(delay) = table.delay.as_ref().filter(|delay| delay.get_ref().0 > DELAY) {
        return Err(Flaw::of(delay, "delay must be at most 7 days"));
    }
    if let Some(loss) = table.loss.as_ref().filter(|loss| loss.get_ref().0 > Share(0.99)) {
        return Err(Flaw::of(
            loss,
            "loss must be at most 99%; to take a link down, cut it with an [[event]]",
        ));
    }
    if let Some(always) = table.always.as_ref().filter(|always| !always.get_ref()) {
        return Err(Flaw::of(
            always,
            "always = false is not allowed; say when the link is open with windows, contacts or repeat",
        ));
    }
    let timetables =
        [table.always.is_some(), table.windows.is_some(), table.contacts.is_some(), table.repeat.is_some()];
    if timetables.iter().filter(|&&given| given).count() > 1 {
        return Err(Flaw::of(placed, "give only one of always, windows, contacts and repeat"));
    }
    for (link, rank) in links.into_iter().zip(0..) {
        let settings = &mut settings[link];
        settings.delay = table.delay.as_ref().map(|delay| delay.get_ref().0).or(settings.delay);
        settings.rate = table.rate.map(|Parsed(Rate(rate))| rate).or(settings.rate);
        settings.loss = table.loss.as_ref().map(|loss| loss.get_ref().0.0).or(settings.loss);
        settings.cost = table.cost.or(settings.cost);
        settings.timetable = timetables.contains(&true).then_some((placed, rank)).or(settings.timetable);
        settings.outages = table.outages.as_ref().or(settings.outages);
    }
    Ok(())
}

fn schedule(table: &LinkTable, rank: u32, line: Line, until: Option<Duration>) -> Result<Schedule, Flaw> {
    let openings = match (&table.windows, &table.contacts, &table.repeat) {
        (Some(Parsed(windows)), ..) => return Ok(Schedule::Weekly(windows.clone())),
        (_, Some(contacts), _) if (1..=CONTACTS).contains(&contacts.get_ref().len()) => {
            contacts.get_ref().iter().map(|&Parsed(Opening([from, to]))| from..to).collect()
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
    let (Parsed(period), Parsed(open)) = (table.period, table.open);
    if open.is_zero() || open > period {
        return Err("`open` must be above zero, and no longer than `period`".into());
    }
    let until = until.ok_or("a repeating timetable needs an end time; set until, or use --until")?;
    let lag = (or_default(table.stagger) * rank).as_nanos() % period.as_nanos();
    let first = or_default(table.offset) + Duration::from_nanos(lag as u64);
    // The first opening is kept even if it is after the end of the run, so that the timetable is never empty.
    let later = until.saturating_sub(first).as_nanos() / period.as_nanos();
    if later >= CONTACTS as u128 {
        return Err(format!(
            "the link opens more than {CONTACTS} times, which is the limit; lengthen the period or shorten the run"
        ));
    }
    Ok((0..=later as u32).map(|turn| first + period * turn).map(|from| from..from + open).collect())
}

/// The mean times up and down that a table gives. `fraction`, from 0 to 1, selects the link's availability from a
/// range.
fn outages(placed: &Spanned<OutageTable>, fraction: f64) -> Result<Option<Outages>, Flaw> {
    let table = placed.get_ref();
    let [up, down] = [table.up, table.down].map(|time| time.map(|Parsed(time)| time.as_secs_f64()));
    let share =
        table.availability.map(|Parsed(Span(Share(least), Share(most)))| least + (most - least) * fraction);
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
        Flaw::of(
            placed,
            format!("the mean times up and down must be from {}ms to 100 years", OUTAGE.as_millis()),
        )
    })
}
