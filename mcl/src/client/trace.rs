//! Tracing and cancelling messages that were sent from this site, and pinging other sites.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Client, Error, Named, Query};
use crate::protocol::{Answer, Request};
use crate::{Address, Cancelled, MessageId, Ping, SiteName, State, Trace};

/// How many copies of one message are traced at a time.
const TRACES: usize = 128;

impl Client {
    /// Tries to cancel a message that was sent from this site, so that no consumer receives it. The result says whether
    /// the cancellation was in time.
    ///
    /// Fails with [`NotFound`](crate::ErrorKind::NotFound) if the site has no record of the message.
    pub fn cancel(&self, id: &MessageId) -> Query<Cancelled> {
        Query::new(self, Request::Cancel(id.clone()), |answer| match answer {
            Answer::Cancelled(result) => Ok(result),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Finds where a message that was sent from this site is, and why it waits there. The reachable sites on its path
    /// are asked, and have ten seconds to answer.
    ///
    /// Fails with [`NotFound`](crate::ErrorKind::NotFound) if the site has no record of the message.
    pub fn trace(&self, id: &MessageId) -> Query<Trace> {
        let (client, id) = (self.clone(), id.clone());
        Query::of(async move |timeout| {
            let ask = |copy| {
                let (client, request) = (client.clone(), Request::Trace(id.clone(), copy));
                async move { client.ask(&request, timeout).await }
            };
            let read = |answer| {
                if let Answer::Trace(trace) = answer { Ok(trace) } else { Err(Error::from_answer(answer)) }
            };
            let copies = match ask(None).await? {
                Answer::Copies(copies) => copies,
                other => return read(other),
            };
            let asks: Vec<_> = copies.iter().cloned().map(Some).map(ask).collect();
            let answers: Vec<_> = stream::iter(asks).buffered(TRACES).try_collect().await?;
            let traces = answers.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
            Ok(summarise(client.site(), copies.into_iter().zip(traces).collect()))
        })
    }

    /// Asks each site on the path to `site` to answer within ten seconds. An unreachable site is not an error:
    /// [`Ping::why`] explains it.
    pub fn ping(&self, site: impl Named<SiteName>) -> Query<Ping> {
        let (client, site) = (self.clone(), site.named());
        Query::of(async move |timeout| match client.ask(&Request::Ping(site?), timeout).await? {
            Answer::Ping(ping) => Ok(ping),
            other => Err(Error::from_answer(other)),
        })
    }
}

/// Summarises the traces of a message's copies: the trace of the least advanced copy, with a count of those delivered.
fn summarise(here: SiteName, copies: Vec<(Address, Trace)>) -> Trace {
    let order = [State::Waiting, State::InTransit, State::Failed, State::Expired, State::Cancelled];
    let slowest = order.iter().find_map(|&state| copies.iter().find(|(_, trace)| trace.state == state));
    let delivered = copies.iter().filter(|(_, trace)| trace.state == State::Delivered).count();
    let count = format!("the message has reached {delivered} of its {} queues", copies.len());
    let (state, at, waiting_s, why) = match slowest {
        Some((to, copy)) => {
            (copy.state, copy.at.clone(), copy.waiting_s, format!("{count}; for {to}: {}", copy.why))
        }
        None if copies.is_empty() => {
            (State::Delivered, here, None, "no subscription matched the message".into())
        }
        None => (State::Delivered, here, None, count),
    };
    let way = slowest.map(|(_, copy)| copy.way.clone()).unwrap_or_default();
    let progress = slowest.and_then(|(_, copy)| copy.progress);
    let encrypted = copies.iter().all(|(_, copy)| copy.encrypted);
    Trace { state, at, waiting_s, why, way, progress, copies, encrypted }
}
