//! Converts a scenario's `[[traffic]]` tables into [`Traffic`], and checks that the total stays within the limits on
//! messages and bytes.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use toml::Spanned;

use super::error::Flaw;
use super::limits::{MESSAGES, TRAFFIC_BYTES};
use super::mesh::SiteIndex;
use super::scenario::{MaybeSpanned, TrafficTable, or_default};
use super::values::{Body, Frequency, Names, Parsed, Span};
use crate::experiment::{Pace, Traffic};

/// Returns the traffic, and an estimate of its number of messages.
pub(super) fn expand(
    tables: &[Spanned<TrafficTable>],
    site_index: &SiteIndex,
    until: Option<Duration>,
) -> Result<(Vec<Traffic>, u64), Flaw> {
    let (mut all, mut messages, mut bytes) = (Vec::new(), 0_u64, 0);
    for table in tables {
        let traffic = traffic(table, site_index)?;
        let count = expected_messages(&traffic, until).map_err(|cause| Flaw::of(table, cause))?;
        messages = messages.saturating_add(count);
        if messages > MESSAGES {
            return Err(Flaw::of(
                table,
                format!("the traffic comes to {messages} messages, and the limit is {MESSAGES}; send fewer"),
            ));
        }
        let each = traffic.size[0].midpoint(traffic.size[1]) as u64 + traffic.reply_size.unwrap_or(0) as u64;
        bytes = count.saturating_mul(each).saturating_add(bytes);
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

fn traffic(placed: &Spanned<TrafficTable>, site_index: &SiteIndex) -> Result<Traffic, Flaw> {
    let (table, refuse) = (placed.get_ref(), |cause: &str| Err(Flaw::of(placed, cause)));
    let everyone = Spanned::new(placed.span(), Parsed(Names(vec!["*".into()])));
    let sites = |names: &MaybeSpanned<Names>| site_index.sites(names.as_ref().unwrap_or(&everyone));
    let pace = match (table.every, table.rate) {
        (Some(_), Some(_)) => {
            return refuse("give `every` for a fixed interval or `rate` for random intervals, not both");
        }
        (Some(Parsed(Duration::ZERO)), _) => {
            return refuse("`every` must be above zero; to send at once, give only `count`");
        }
        (Some(Parsed(interval)), _) => Pace::Every(interval),
        (_, Some(Parsed(Frequency(interval)))) => Pace::Poisson(interval),
        _ if table.end.is_some() => return refuse("`end` has no effect without `every` or `rate`"),
        _ => Pace::AtOnce,
    };
    let (start, end) = (or_default(table.start), table.end.map(|Parsed(end)| end));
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
        size: table.size.map_or([Body::SMALLEST; 2], |Parsed(Span(Body(least), Body(most)))| [least, most]),
        priority: or_default(table.priority),
        ttl: table.ttl.map(|ttl| ttl.get().min(waypost_mcl::limits::LONGEST_TIME)),
        reply_size: table.reply.map(|Parsed(Body(bytes))| bytes),
    })
}

fn expected_messages(traffic: &Traffic, until: Option<Duration>) -> Result<u64, &'static str> {
    let receivers = |from: &usize| traffic.to.len() - usize::from(traffic.to.binary_search(from).is_ok());
    let most = if traffic.scattered { 1 } else { usize::MAX };
    let streams: usize = traffic.from.iter().map(|from| receivers(from).min(most)).sum();
    if streams == 0 {
        return Err(
            "this traffic has no receiver, because a site never sends to itself; add another site to `to`",
        );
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
