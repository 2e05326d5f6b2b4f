//! The encoding of deliveries and verdicts. Those that follow each other in a queue differ in little but their
//! content, so what they share is written once.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use waypost_routing::at_most;

use crate::limits::BATCH;
use crate::protocol::Verdict;
use crate::{Content, Lease, Message};

/// Serializes each run as `write` has it. A sequence must know its length, hence the list.
fn serialize_runs<'a, T, R: Serialize, S: Serializer>(
    items: &'a [T],
    is_next: impl FnMut(&T, &T) -> bool,
    write: impl FnMut(&'a [T]) -> R,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    items.chunk_by(is_next).map(write).collect::<Vec<_>>().serialize(serializer)
}

/// A run is its first lease and message, and the content of each later one.
pub(crate) mod deliveries {
    use super::*;

    struct Contents<'a>(&'a [(Lease, Message)]);

    impl Serialize for Contents<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(self.0.iter().map(|(_, message)| &message.content))
        }
    }

    #[derive(Deserialize)]
    struct Run(Lease, Message, #[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<Content>);

    pub(crate) fn serialize<S: Serializer>(
        items: &[(Lease, Message)],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let is_next = |(a, b): &(Lease, Message), (c, d): &(Lease, Message)| a.precedes(c) && b.precedes(d);
        serialize_runs(items, is_next, |run| (&run[0].0, &run[0].1, Contents(&run[1..])), serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<(Lease, Message)>, D::Error> {
        let runs: Vec<Run> = at_most::<_, _, BATCH>(deserializer)?;
        let mut items = Vec::with_capacity(total(runs.iter().map(|run| run.2.len()))?);
        for Run(lease, first, rest) in runs {
            items.push((lease.clone(), first.clone()));
            items.extend(
                (1..).zip(rest).map(|(places, content)| (lease.later(places), first.later(places, content))),
            );
        }
        Ok(items)
    }
}

/// A run is its first lease and verdict, and how many later leases have that verdict too.
pub(crate) mod verdicts {
    use super::*;

    /// A reply is never repeated, or a small frame could stand for a great many bytes.
    fn can_repeat(verdict: &Verdict) -> bool {
        *verdict == Verdict::Ack
    }

    pub(crate) fn serialize<S: Serializer>(
        items: &[(Lease, Verdict)],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let is_next =
            |(a, b): &(Lease, Verdict), (c, d): &(Lease, Verdict)| can_repeat(b) && b == d && a.precedes(c);
        serialize_runs(items, is_next, |run| (&run[0].0, &run[0].1, run.len() as u32 - 1), serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<(Lease, Verdict)>, D::Error> {
        let runs: Vec<(Lease, Verdict, u32)> = at_most::<_, _, BATCH>(deserializer)?;
        let mut items = Vec::with_capacity(total(runs.iter().map(|run| run.2 as usize))?);
        for (lease, verdict, more) in runs {
            if more > 0 && !can_repeat(&verdict) {
                return Err(D::Error::custom("only acknowledgements come in runs"));
            }
            items.extend((0..=more).map(|places| (lease.later(places.into()), verdict.clone())));
        }
        Ok(items)
    }
}

/// The items in runs that have so many beside their first.
fn total<E: Error>(more: impl Iterator<Item = usize>) -> Result<usize, E> {
    let total = more.fold(0_usize, |total, more| total.saturating_add(more).saturating_add(1));
    if total <= BATCH { Ok(total) } else { Err(E::invalid_length(total, &"a batch")) }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use waypost_routing::Epoch;

    use super::*;
    use crate::protocol::{Answer, Request};
    use crate::{MessageId, Place, Priority, wire};

    fn delivery(offset: u64, counter: u64, attempt: u32) -> (Lease, Message) {
        let (epoch, priority) = (Epoch::from_bits(7), Priority::Normal);
        let place = Place { queue: "orders".parse().unwrap(), priority, offset };
        let id = MessageId::new("shop".parse().unwrap(), epoch, counter);
        (Lease::new(place, epoch, attempt), Message::new(id, priority, offset.to_string().into()))
    }

    #[test]
    fn any_mix_of_runs_reads_back_as_it_was() {
        for seed in 0..200 {
            let mut rng = rand::rngs::StdRng::seed_from_u64(seed);
            let mut odd = || rng.random_bool(0.1);
            let (mut deliveries, mut verdicts) = (Vec::new(), Vec::new());
            for place in 0..30 {
                let (lease, mut message) =
                    delivery(place + u64::from(odd()), place + u64::from(odd()), odd().into());
                (message.late, message.order_key) = (odd(), odd().then(|| "key".into()));
                verdicts.push((lease.clone(), if odd() { Verdict::Nack } else { Verdict::Ack }));
                deliveries.push((lease, message));
            }
            let (answer, request) = (Answer::Delivered(deliveries), Request::Settle(verdicts));
            assert_eq!(wire::decode::<Answer>(&wire::encode(&answer)).unwrap(), answer, "seed {seed}");
            assert_eq!(wire::decode::<Request>(&wire::encode(&request)).unwrap(), request, "seed {seed}");
        }
    }

    #[test]
    fn a_run_is_short_and_cannot_stand_for_more_than_a_batch() {
        let acks = |count| (0..count).map(|place| (delivery(place, place, 1).0, Verdict::Ack)).collect();
        let [full, over] = [BATCH, BATCH + 1].map(|count| wire::encode(&Request::Settle(acks(count as u64))));
        assert!(full.len() < 32 && wire::decode::<Request>(&full).is_ok());
        assert!(wire::decode::<Request>(&over).is_err());
    }
}
