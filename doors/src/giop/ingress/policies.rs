//! Translates the policies of CORBA Messaging in a request into the options of a message.
//!
//! A request may ask for less time and fewer hops than its door's config allows, but never for more.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use waypost_mcl::limits::LONGEST_TIME;
use waypost_mcl::{Due, Options, Priority, Recipients};

use super::Ingress;
use crate::giop::wire::{Completed, Exception, Malformed, Reader, Request, Tagged};

const REQUEST_PRIORITY: u32 = 25;
const REPLY_PRIORITY: u32 = 26;
const REQUEST_START_TIME: u32 = 27;
const REQUEST_END_TIME: u32 = 28;
const REPLY_START_TIME: u32 = 29;
const REPLY_END_TIME: u32 = 30;
const RELATIVE_REQUEST_TIMEOUT: u32 = 31;
const RELATIVE_ROUNDTRIP_TIMEOUT: u32 = 32;
const ROUTING: u32 = 33;
const MAX_HOPS: u32 = 34;
const QUEUE_ORDER: u32 = 35;

const ORDER_ANY: u16 = 1;
const ORDER_TEMPORAL: u16 = 2;
const ORDER_PRIORITY: u16 = 4;

/// The start of 1970 in CORBA's time, which counts steps of 100 ns from 15 October 1582.
const UNIX_EPOCH: u64 = 122_192_928_000_000_000;

#[derive(Clone, Copy, Default)]
pub(super) enum Ordering {
    #[default]
    Default,
    Strict,
    Any,
}

/// The options of one call: those of its door, narrowed by the request's policies.
#[derive(Default)]
pub(in crate::giop) struct CallPolicy {
    pub(super) options: Options,
    pub(super) ordering: Ordering,
    /// Whether the call is refused unless a route to the server is up.
    pub(super) needs_route: bool,
    /// The earliest time at which the client may be given the reply.
    pub(super) not_before: Option<Instant>,
    /// When the client stops waiting for the reply.
    pub(super) not_after: Option<Instant>,
}

impl CallPolicy {
    pub(super) fn of(door: &Ingress, request: &Request<'_>) -> Result<Self, Exception> {
        let mut call_policy = Self {
            options: door.options.clone(),
            not_after: door.wait.map(|wait| Instant::now() + wait),
            ..Self::default()
        };
        let priority = call_policy.follow(request).map_err(|why| {
            Exception::new("INV_POLICY", Completed::No, format!("a policy is invalid: {why}"))
        })?;

        // Very-high priority may use a full site's reserve, so only the door's config can allow it.
        let highest = Priority::High.max(door.options.priority.unwrap_or_default());
        call_policy.options.priority = priority.map(|asked| highest.min(asked)).or(door.options.priority);
        let here = door.client.site();
        let is_local = matches!(&door.to, Recipients::One(to) if to.site().is_none_or(|site| *site == here));
        if is_local {
            (call_policy.options.route, call_policy.needs_route) = Default::default();
        }
        if call_policy.options.ttl == Some(Duration::ZERO) {
            return Err(Exception::request_expired(Completed::No));
        }
        Ok(call_policy)
    }

    /// Applies a request's policies, and returns the priority that they ask for.
    pub(in crate::giop) fn follow(&mut self, request: &Request<'_>) -> Result<Option<Priority>, Malformed> {
        let mut priority = None;
        request.policies()?.into_iter().try_for_each(|policy| self.apply(policy, &mut priority))?;
        Ok(priority)
    }

    fn apply(
        &mut self,
        (policy, value): Tagged<'_>,
        priority: &mut Option<Priority>,
    ) -> Result<(), Malformed> {
        // Other policies are left for the server, which receives all of them.
        if !(REQUEST_PRIORITY..=QUEUE_ORDER).contains(&policy) {
            return Ok(());
        }
        let mut value = Reader::encapsulated(value)?;
        match policy {
            // A reply has the priority of its request, so the higher of the two policies applies.
            REQUEST_PRIORITY | REPLY_PRIORITY => {
                let (least, most) = range(&mut value)?;
                // CORBA's priorities -2 to 2 map to the five levels. The one nearest to normal is chosen.
                let nearest_to_normal = 0.clamp(least, most);
                let level = nearest_to_normal.clamp(-2, 2) + 2;
                *priority = (*priority).max(Some(Priority::ALL[level as usize]));
            }
            REQUEST_START_TIME => self.options.due = Some(Due::After(until(value.u64()?))),
            REQUEST_END_TIME => self.expire_in(until(value.u64()?)),
            RELATIVE_REQUEST_TIMEOUT => self.expire_in(span(value.u64()?)),
            REPLY_START_TIME => self.not_before = Some(Instant::now() + until(value.u64()?)),
            REPLY_END_TIME => self.end_in(until(value.u64()?)),
            RELATIVE_ROUNDTRIP_TIMEOUT => self.end_in(span(value.u64()?)),
            ROUTING => match range(&mut value)? {
                (_, 0) => {
                    self.needs_route = true;
                    self.limit_hops(1);
                }
                (_, 1) => self.needs_route = true,
                (..=2, 2..) => {}
                _ => return Err(Malformed("it allows no supported kind of routing")),
            },
            MAX_HOPS => self.limit_hops(value.u16()?.try_into().unwrap_or(u8::MAX)),
            _ => {
                self.ordering = match value.u16()? {
                    allowed if allowed & (ORDER_ANY | ORDER_PRIORITY) != 0 => Ordering::Any,
                    allowed if allowed & ORDER_TEMPORAL != 0 => Ordering::Strict,
                    _ => {
                        return Err(Malformed(
                            "queues are ordered by time and priority, and not by deadline",
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    fn expire_in(&mut self, time: Duration) {
        lower(&mut self.options.ttl, time);
    }

    fn end_in(&mut self, time: Duration) {
        self.expire_in(time);
        lower(&mut self.not_after, Instant::now() + time);
    }

    fn limit_hops(&mut self, hops: u8) {
        lower(&mut self.options.route.max_hops, hops);
    }
}

fn lower<T: Ord + Copy>(limit: &mut Option<T>, to: T) {
    *limit = Some(limit.map_or(to, |limit| limit.min(to)));
}

fn range(value: &mut Reader<'_>) -> Result<(i16, i16), Malformed> {
    let (least, most) = (value.i16()?, value.i16()?);
    if least <= most { Ok((least, most)) } else { Err(Malformed("a range ends before it starts")) }
}

fn span(steps: u64) -> Duration {
    Duration::from_nanos(steps.saturating_mul(100)).min(LONGEST_TIME)
}

/// The time from now until a CORBA date. Dates are converted at this end, whose clock is most likely the client's own.
fn until(date: u64) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() / 100;
    span(date.saturating_sub(UNIX_EPOCH).saturating_sub(now as u64))
}
