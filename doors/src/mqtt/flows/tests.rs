//! Joins two ends by a line that is cut at random, and crashes them at random, to show that QoS 2 is exactly once.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::super::codec::Publish;
use super::*;

const MESSAGES: u32 = 40;

/// Few ids, so that they are used again.
const IDS: u32 = 7;

/// What survives a crash of one end.
#[derive(Default)]
struct Disk {
    unfinished: Unfinished,
    /// The messages still to send, and those that have arrived.
    queue: BTreeSet<u32>,
    arrived: Vec<u32>,
}

struct End {
    disk: Disk,
    flows: Flows<u32>,
    /// The lowest message that has not been sent on this connection.
    next: u32,
    input: VecDeque<Packet>,
}

impl End {
    fn new() -> Self {
        let disk = Disk { queue: (0..MESSAGES).collect(), ..Disk::default() };
        Self { disk, flows: Flows::new(Unfinished::default()), next: 0, input: VecDeque::new() }
    }

    fn send(&mut self) {
        let Some(&number) = self.disk.queue.range(self.next..).next() else { return };
        let (id, qos) = (NonZeroU16::new((number % IDS + 1) as u16).unwrap(), QoS::ExactlyOnce);
        if self.flows.is_free(id) {
            let (topic, payload) = ("t".into(), number.to_string().into());
            let publish = Publish {
                dup: false,
                retain: false,
                qos,
                topic,
                packet_id: Some(id),
                payload,
                properties: None,
            };
            self.flows.output.push(publish.into());
            self.flows.note_sent(id, qos, number);
            self.next = number + 1;
        }
    }

    fn read(&mut self) {
        match self.input.pop_front() {
            Some(Packet::Publish(it)) => {
                self.flows.publish(it.packet_id.zip(Some(it.qos)), Publication::new(*it, &[]))
            }
            Some(other) => assert!(self.flows.acknowledge(other).is_none()),
            None => {}
        }
    }

    /// Commits a plan, and returns its steps.
    fn commit(&mut self, with_steps: bool) -> Option<usize> {
        let plan = self.flows.plan(with_steps)?;
        let number = |it: &&Publication| str::from_utf8(&it.content.body).unwrap().parse::<u32>().unwrap();
        self.disk.arrived.extend(plan.publications.iter().map(number));
        plan.deliveries.iter().for_each(|number| assert!(self.disk.queue.remove(number)));
        self.disk.unfinished = plan.unfinished.unwrap_or(self.disk.unfinished.clone());
        Some(plan.steps)
    }

    fn reconnect(&mut self) {
        (self.next, self.input) = Default::default();
        self.flows.reconnect(true);
    }
}

#[test]
fn qos_2_is_exactly_once_and_in_order_through_cuts_and_crashes() {
    for seed in 0..300 {
        let (mut rng, mut ends) = (SmallRng::seed_from_u64(seed), [End::new(), End::new()]);
        while ends
            .iter()
            .any(|end| !end.disk.queue.is_empty() || end.disk.unfinished != Unfinished::default())
        {
            let side = rng.random_range(0..2);
            let [end, other] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
            match rng.random_range(0..100) {
                0 => {
                    // The crash comes before or after a commit whose answers never leave.
                    rng.random_bool(0.5).then(|| end.commit(true));
                    end.flows = Flows::new(end.disk.unfinished.clone());
                    ends.iter_mut().for_each(End::reconnect);
                }
                1 => ends.iter_mut().for_each(End::reconnect),
                2..5 => _ = end.flows.halve(rng.random_range(1..4)),
                5..20 => end
                    .commit(rng.random_bool(0.8))
                    .into_iter()
                    .for_each(|steps| drop(end.flows.committed(steps))),
                20..40 => end.send(),
                40..55 => other.input.extend(end.flows.output.drain(..)),
                _ => end.read(),
            }
        }
        assert!(ends.iter().all(|end| end.disk.arrived.iter().copied().eq(0..MESSAGES)), "seed {seed}");
    }
}
