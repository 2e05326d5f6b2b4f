//! The report's list of messages, each with the sites on its way and the cause of each wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use waypost_mcl::Priority;

use super::Run;
use super::limits::thin;
use super::mesh::Mesh;
use crate::experiment::{Explainer, Fate, MessageResult};

#[derive(Serialize)]
pub(super) struct Journeys {
    /// The messages that the report has room for, in the order in which they were sent.
    messages: Vec<Journey>,
    /// Each distinct cause, since many waits share one.
    sentences: Vec<String>,
}

/// A message's number, origin, destination, priority, size, time of sending, fate, time of that fate, least possible delay and
/// stops. It is a tuple because a report has thousands.
#[derive(Serialize)]
struct Journey(usize, usize, usize, Priority, usize, f64, Fate, f64, Option<f64>, Vec<Stop>);

/// A site's index, when the message reached that site, and each wait there as its length and the index of its sentence.
#[derive(Serialize)]
struct Stop(usize, f64, Vec<(f64, usize)>);

/// A time in seconds, rounded to microseconds so that it is short to write.
fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

impl Journeys {
    /// Explains as many messages as have at most `room` waits together.
    pub(super) fn new(run: &Run<'_>, mesh: &Mesh, mut room: usize) -> Self {
        let (all, explainer) = (&run.results.messages, Explainer::new(run.experiment, run.results));
        let (mut messages, mut sentences) = (Vec::new(), BTreeMap::new());
        for index in by_interest(all, room) {
            let message @ &MessageResult { from, to, priority, size, fate, .. } = &all[index];
            let stops = explainer.stops(message);
            let waits = stops.iter().map(|stop| stop.waits.len().max(1)).sum();
            let Some(left) = room.checked_sub(waits) else { break };
            room = left;
            let stops = stops.iter().map(|stop| {
                let waits = stop.waits.iter().map(|wait| {
                    let (text, next) = (
                        explainer.sentence(message, stop, wait, |site| mesh.site_label(site)),
                        sentences.len(),
                    );
                    (seconds(wait.time), *sentences.entry(text).or_insert(next))
                });
                Stop(stop.site, seconds(stop.reached), waits.collect())
            });
            let (sent, ended, least) =
                (seconds(message.sent), seconds(message.ended), message.least_delay.map(seconds));
            messages.push(Journey(
                index + 1,
                from,
                to,
                priority,
                size,
                sent,
                fate,
                ended,
                least,
                stops.collect(),
            ));
        }
        messages.sort_by_key(|journey| journey.0);
        let by_index = BTreeMap::from_iter(sentences.into_iter().map(|(text, index)| (index, text)));
        Self { messages, sentences: by_index.into_values().collect() }
    }
}

/// The indexes of up to `most` messages, in the order in which they get room. The slowest, those that did not arrive, and an even
/// spread of all take turns, so that the list shows each kind wherever it is cut off.
fn by_interest(messages: &[MessageResult], most: usize) -> impl Iterator<Item = usize> {
    let (mut slowest, missing): (Vec<_>, Vec<_>) =
        (0..messages.len()).partition(|&index| messages[index].fate == Fate::Delivered);
    slowest.sort_by_key(|&index| Reverse(messages[index].delay()));
    // Reversing the bits of a position gives an order in which every prefix is spread evenly.
    let spread = |indexes: &[usize]| {
        let mut kept = Vec::from_iter(thin(indexes, most).map(|(_, index)| *index).enumerate());
        kept.sort_by_key(|(position, _)| position.reverse_bits());
        Vec::from_iter(kept.into_iter().map(|(_, index)| index))
    };
    let (kinds, mut seen) =
        ([slowest, spread(&missing), spread(&Vec::from_iter(0..messages.len()))], BTreeSet::new());
    let turns = (0..most.min(messages.len()))
        .flat_map(move |nth| kinds.each_ref().map(|kind| kind.get(nth).copied()));
    turns.flatten().filter(move |index| seen.insert(*index))
}
