//! Run-length encoding of deliveries and verdicts in the client protocol.
//!
//! Consecutive messages in a queue usually differ only in their content, so their shared metadata is written once. A
//! decoded frame never expands to more than [`BATCH`] items.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use waypost_routing::at_most;

use crate::limits::BATCH;
use crate::protocol::Verdict;
use crate::{Content, Lease, Message};

/// Splits `items` into runs, and serialises what `write` makes of each. The runs are collected first, because bincode
/// needs a sequence's length.
fn serialize_runs<'a, T, R: Serialize, S: Serializer>(
    items: &'a [T],
    is_next: impl FnMut(&T, &T) -> bool,
    write: impl FnMut(&'a [T]) -> R,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    items.chunk_by(is_next).map(write).collect::<Vec<_>>().serialize(serializer)
}

/// Encodes a run of deliveries as its first lease and message, followed by the content of each later message.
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
        let is_next = |(lease, message): &(Lease, Message), (next_lease, next): &(Lease, Message)| {
            lease.precedes(next_lease) && message.precedes(next)
        };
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

/// Encodes a run of verdicts as its first lease and verdict, followed by the number of later leases with that verdict.
pub(crate) mod verdicts {
    use super::*;

    /// Only acks form runs. If replies did, a small frame could expand to a great many bytes.
    fn can_repeat(verdict: &Verdict) -> bool {
        *verdict == Verdict::Ack
    }

    pub(crate) fn serialize<S: Serializer>(
        items: &[(Lease, Verdict)],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let is_next = |(lease, verdict): &(Lease, Verdict), (next_lease, next): &(Lease, Verdict)| {
            can_repeat(verdict) && verdict == next && lease.precedes(next_lease)
        };
        serialize_runs(items, is_next, |run| (&run[0].0, &run[0].1, run.len() as u32 - 1), serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<(Lease, Verdict)>, D::Error> {
        let runs: Vec<(Lease, Verdict, u32)> = at_most::<_, _, BATCH>(deserializer)?;
        let mut items = Vec::with_capacity(total(runs.iter().map(|run| run.2 as usize))?);
        for (lease, verdict, more) in runs {
            if more > 0 && !can_repeat(&verdict) {
                return Err(D::Error::custom("only acknowledgements may be encoded as a run"));
            }
            items.extend((0..=more).map(|places| (lease.later(places.into()), verdict.clone())));
        }
        Ok(items)
    }
}

/// The total length of some runs, given how many items each has after its first. Fails if that exceeds [`BATCH`].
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
    fn any_mix_of_runs_round_trips() {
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
    fn run_is_compact_and_cannot_expand_beyond_a_batch() {
        let acks = |count| (0..count).map(|place| (delivery(place, place, 1).0, Verdict::Ack)).collect();
        let [full, over] = [BATCH, BATCH + 1].map(|count| wire::encode(&Request::Settle(acks(count as u64))));
        assert!(full.len() < 32 && wire::decode::<Request>(&full).is_ok());
        assert!(wire::decode::<Request>(&over).is_err());
    }
}
