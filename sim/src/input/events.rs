//! Expands a scenario's `[[event]]` tables into events, one for each site or link that a table names.

use std::time::Duration;

use toml::Spanned;

use super::error::Flaw;
use super::limits::EVENTS;
use super::mesh::LinkIndex;
use super::scenario::{EventTable, MaybeSpanned};
use super::values::{Links, Names, Parsed, Step};
use crate::experiment::Event;

pub(super) fn expand(
    tables: &[Spanned<EventTable>],
    link_index: &LinkIndex<'_>,
) -> Result<Vec<(Duration, Event)>, Flaw> {
    let mut events = Vec::new();
    for table in tables {
        let (Parsed(at), actions) = (table.get_ref().at, actions(table, link_index)?);
        events.extend(actions.iter().map(|event| (at, event.clone())));
        if let Some(Parsed(length)) = table.get_ref().length {
            let ends =
                actions.iter().map(|event| Some((at + length, end_of(event)?))).collect::<Option<Vec<_>>>();
            events.extend(
                ends.ok_or_else(|| Flaw::of(table, "`for` can be given only with crash, cut or partition"))?,
            );
        }
        if events.len() > EVENTS {
            return Err(Flaw::of(table, format!("there are more than {EVENTS} events, which is the limit")));
        }
    }
    Ok(events)
}

/// The event that undoes another, if one does.
fn end_of(event: &Event) -> Option<Event> {
    match event {
        Event::Crash(site) => Some(Event::Restart(*site)),
        Event::Cut(link) => Some(Event::Mend(*link)),
        Event::Partition(_) => Some(Event::Heal),
        _ => None,
    }
}

fn actions(placed: &Spanned<EventTable>, link_index: &LinkIndex<'_>) -> Result<Vec<Event>, Flaw> {
    let table = placed.get_ref();
    let step = match (&table.clock, table.step) {
        (Some(_), Some(Parsed(Step(seconds)))) => seconds,
        (None, None) => 0,
        _ => {
            return Err(Flaw::of(
                placed,
                "clock and step must be given together, as in clock = \"hq\" and step = \"-2h\"",
            ));
        }
    };
    let sites = |names: &MaybeSpanned<Names>| {
        names.as_ref().map(|names| link_index.site_index.sites(names)).transpose()
    };
    let links = |links: &MaybeSpanned<Links>| links.as_ref().map(|links| link_index.links(links)).transpose();
    let each = |found: Option<Vec<usize>>, event: &dyn Fn(usize) -> Event| {
        found.map(|found| found.into_iter().map(event).collect())
    };
    let actions = [
        each(sites(&table.crash)?, &Event::Crash),
        each(sites(&table.restart)?, &Event::Restart),
        each(sites(&table.wipe)?, &Event::Wipe),
        each(links(&table.cut)?, &Event::Cut),
        each(links(&table.mend)?, &Event::Mend),
        each(sites(&table.clock)?, &|site| Event::ClockStep(site, step)),
        sites(&table.partition)?.map(|sites| vec![Event::Partition(sites)]),
        table.heal.then(|| vec![Event::Heal]),
    ];
    let mut given = actions.into_iter().flatten();
    let (first, second) = (given.next(), given.next());
    first.filter(|_| second.is_none()).ok_or_else(|| {
        Flaw::of(
            placed,
            "an [[event]] needs exactly one of crash, restart, wipe, cut, mend, partition, heal and clock",
        )
    })
}
