//! What a scenario's applications send.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use toml::Spanned;

use super::error::Flaw;
use super::limits::{MESSAGES, TRAFFIC_BYTES};
use super::mesh::Directory;
use super::scenario::{Placed, TrafficTable, or_default};
use super::values::{Body, Frequency, Given, Names, Span};
use crate::experiment::{Pace, Traffic};

/// The traffic, and about how many messages it comes to.
pub(super) fn expand(
    tables: &[Spanned<TrafficTable>],
    directory: &Directory,
    until: Option<Duration>,
) -> Result<(Vec<Traffic>, u64), Flaw> {
    let (mut all, mut messages, mut bytes) = (Vec::new(), 0_u64, 0);
    for table in tables {
        let traffic = traffic(table, directory)?;
        let count = expected_messages(&traffic, until).map_err(|cause| Flaw::of(table, cause))?;
        messages = messages.saturating_add(count);
        if messages > MESSAGES {
            return Err(Flaw::of(
                table,
                format!("the traffic comes to {messages} messages, and the limit is {MESSAGES}; send fewer"),
            ));
        }
        bytes += count * (traffic.size[0].midpoint(traffic.size[1]) + traffic.reply_size.unwrap_or(0)) as u64;
        if bytes > TRAFFIC_BYTES {
            let [bytes, limit] = [bytes, TRAFFIC_BYTES].map(ByteSize);
            return Err(Flaw::of(
                table,
                format!("the traffic comes to {bytes}, and the limit is {limit}; send less"),
            ));
        }
        all.push(traffic);
    }
    Ok((all, messages))
}

fn traffic(placed: &Spanned<TrafficTable>, directory: &Directory) -> Result<Traffic, Flaw> {
    let (table, refuse) = (placed.get_ref(), |cause: &str| Err(Flaw::of(placed, cause)));
    let everyone = Spanned::new(placed.span(), Given(Names(vec!["*".into()])));
    let sites = |names: &Placed<Names>| directory.sites(names.as_ref().unwrap_or(&everyone));
    let pace = match (table.every, table.rate) {
        (Some(_), Some(_)) => {
            return refuse("give `every` for an even pace or `rate` for a random one, not both");
        }
        (Some(Given(Duration::ZERO)), _) => {
            return refuse("`every` must be above zero; to send at once, give only `count`");
        }
        (Some(Given(interval)), _) => Pace::Every(interval),
        (_, Some(Given(Frequency(interval)))) => Pace::Poisson(interval),
        _ if table.end.is_some() => return refuse("`end` does nothing without `every` or `rate`"),
        _ => Pace::AtOnce,
    };
    let (start, end) = (or_default(table.start), table.end.map(|Given(end)| end));
    if end.is_some_and(|end| end < start) {
        return refuse("this traffic ends before it starts");
    }
    Ok(Traffic {
        from: sites(&table.from)?,
        to: sites(&table.to)?,
        scattered: table.scatter,
        start,
        end,
        count: table.count.map(NonZeroU64::get),
        pace,
        size: table.size.map_or([Body::SMALLEST; 2], |Given(Span(Body(least), Body(most)))| [least, most]),
        priority: or_default(table.priority),
        ttl: table.ttl.map(|ttl| ttl.get().min(waypost_mcl::limits::LONGEST_TIME)),
        reply_size: table.reply.map(|Given(Body(bytes))| bytes),
    })
}

fn expected_messages(traffic: &Traffic, until: Option<Duration>) -> Result<u64, &'static str> {
    let receivers = |from: &usize| traffic.to.len() - usize::from(traffic.to.binary_search(from).is_ok());
    let most = if traffic.scattered { 1 } else { usize::MAX };
    let streams: usize = traffic.from.iter().map(|from| receivers(from).min(most)).sum();
    if streams == 0 {
        return Err("a site sends nothing to itself, so this traffic has no receiver");
    }
    let each = match traffic.pace {
        Pace::AtOnce => traffic.count.unwrap_or(1),
        Pace::Every(interval) | Pace::Poisson(interval) => {
            let end = traffic.end.into_iter().chain(until).min();
            let in_time = end.map(|end| {
                end.saturating_sub(traffic.start).div_duration_f64(interval).ceil().max(1.0) as u64
            });
            in_time
                .into_iter()
                .chain(traffic.count)
                .min()
                .ok_or("this traffic never ends; give it `end` or `count`, or set until")?
        }
    };
    Ok(each.saturating_mul(streams as u64))
}
