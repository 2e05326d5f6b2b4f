//! The random choices that all chaos runs share: the mesh, each site's settings, the kinds of message, lines, consumers
//! and timetables.
//!
//! Limits are often drawn far smaller than real ones, so that a short run reaches them.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use waypost_core::{Aging, Limits, QueueSettings, Settings};
use waypost_mcl::{Address, Due, Options, Priority, Qos, QueueName, ReplyTo, RoutePolicy, SiteName};
use waypost_routing::{Contact, Timetable};

use crate::world::{Behaviour, Line, MONDAY, NOTES, SendSpec, SiteSpec};

/// By this time, every timetable has reached its last contact, which stays open for the rest of the run.
pub(super) const LAST_WINDOW: Duration = Duration::from_secs(1500);

pub(super) const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) fn queues() -> [QueueName; 2] {
    ["orders", "stock"].map(|name| name.parse().expect("the name is valid"))
}

pub(super) fn pick<T: Clone>(rng: &mut ChaCha8Rng, choices: &[T]) -> T {
    choices.choose(rng).expect("the list of choices is not empty").clone()
}

pub(super) fn millis(rng: &mut ChaCha8Rng, choices: &[u64]) -> Duration {
    Duration::from_millis(pick(rng, choices))
}

/// A connected mesh. A link is a pair of indexes into `sites`, the dialler's first.
pub(super) struct Mesh {
    pub(super) sites: Vec<SiteSpec>,
    pub(super) links: Vec<[usize; 2]>,
}

impl Mesh {
    /// Draws a mesh. With `resending` off, an origin never sends a parcel twice. Messages must still arrive while no
    /// disk is lost, so such runs expose bugs in custody transfer that resending would hide. Each site but the
    /// first is a leaf with the probability `leaves`.
    pub(super) fn draw(rng: &mut ChaCha8Rng, resending: bool, leaves: f64) -> Self {
        let mut mesh = Self { sites: Vec::new(), links: Vec::new() };
        let tight = rng.random_bool(0.5);
        for (index, name) in
            ["a", "b", "c", "d", "e", "f", "g"].into_iter().enumerate().take(rng.random_range(2..=7))
        {
            let relays: Vec<_> = (0..index).filter(|&other| !mesh.sites[other].leaf).collect();
            let mut settings = settings(rng, tight, resending);
            for link in 0..if index == 0 { 0 } else { rng.random_range(1..=3) } {
                let other = pick(rng, &relays);
                let ends = if link == 0 || rng.random() { [index, other] } else { [other, index] };
                if !mesh.links.contains(&ends) {
                    mesh.links.push(ends);
                }
                settings.default_route = rng.random_bool(0.7).then(|| mesh.sites[other].name.clone());
            }
            let (name, leaf) =
                (name.parse().expect("the name is valid"), index > 0 && rng.random_bool(leaves));
            mesh.sites.push(SiteSpec {
                generation: 0,
                name,
                leaf,
                settings,
                sync: millis(rng, &[0, 1, 1, 10, 80]),
                synchronised: rng.random(),
            });
        }
        mesh
    }

    pub(super) fn name(&self, index: usize) -> SiteName {
        self.sites[index].name.clone()
    }

    /// Whether a site takes replies to the requests of other sites, which a leaf does not by default.
    fn takes_all(&self, index: usize) -> bool {
        !self.sites[index].leaf || !self.sites[index].settings.topics.is_empty()
    }

    /// The fewest hops between two sites, with every link up.
    fn distance(&self, from: usize, to: usize, avoiding: Option<usize>) -> Option<u8> {
        let mut reached = BTreeSet::from([from]);
        (0..self.sites.len() as u8).find(|_| {
            let found = reached.contains(&to);
            let steps = self.links.iter().flat_map(|&[a, b]| [(a, b), (b, a)]);
            let open = |&(a, b): &(usize, usize)| {
                reached.contains(&a) && (a == from || !self.sites[a].leaf) && Some(b) != avoiding
            };
            reached.extend(steps.filter(open).map(|(_, b)| b).collect::<Vec<_>>());
            found
        })
    }

    /// Draws a route policy that at least one path satisfies.
    fn route(&self, rng: &mut ChaCha8Rng, from: usize, to: usize) -> RoutePolicy {
        let mut route = RoutePolicy::default();
        let other = rng.random_range(0..self.sites.len());
        if from == to || other == from || other == to {
            return route;
        }
        match rng.random_range(0..8) {
            0 if !self.sites[other].leaf => route.via.push(self.name(other)),
            1 if self.distance(from, to, Some(other)).is_some() => route.avoid.push(self.name(other)),
            2 => route.max_hops = self.distance(from, to, None).map(|hops| hops + rng.random_range(0..2)),
            _ => {}
        }
        route
    }

    /// Draws a kind of message for the site `from`. A run sends each kind many times, so that lanes grow long.
    pub(super) fn send_spec(&self, rng: &mut ChaCha8Rng, from: usize) -> SendSpec {
        let [to, third] = [(); 2].map(|()| rng.random_range(0..self.sites.len()));
        let mut options = Options::default();
        options.priority = Some(pick(rng, &Priority::ALL));
        options.route = self.route(rng, from, to);
        options.reply_to = match rng.random_range(0..8) {
            0 | 1 => Some(ReplyTo::Caller),
            2 => Some(ReplyTo::Queue(Address::new(
                "answers".parse().expect("the name is valid"),
                Some(self.name(if self.takes_all(third) { third } else { from })),
            ))),
            _ => None,
        };
        let (mut queue, mut site) = (pick(rng, &queues()), self.name(to));
        let plain = options.route == RoutePolicy::default();
        let mut dedup = rng.random_bool(0.3);
        match rng.random_range(0..24) {
            // A year is longer than any run, so such a message expires only if an agent trusts a wrong clock.
            0..5 => {
                options.ttl = Some(pick(
                    rng,
                    &[Duration::from_millis(30), Duration::from_secs(3), Duration::from_secs(3000), YEAR],
                ))
            }
            5..7 => options.due = Some(Due::After(millis(rng, &[10, 2000, 600_000]))),
            7..13 if plain => options.order_key = Some(String::new()),
            13 if options.reply_to.is_none() => (options.qos, dedup) = (Some(Qos::BestEffort), false),
            14 if to != from => queue = "missing".parse().expect("the name is valid"),
            15 if plain => site = mistyped(),
            _ => {}
        }
        SendSpec {
            to: Address::new(queue, Some(site)).into(),
            options,
            count: 1,
            size: pick(rng, &[16, 16, 60, 200, 1500]),
            part_size: None,
            reply_size: 8,
            dedup,
        }
    }
}

/// The name of a site that is in no mesh.
pub(super) fn mistyped() -> SiteName {
    "typo".parse().expect("the name is valid")
}

/// Draws a new order key, priority and times for the next messages, if they are of a kind that uses order keys.
pub(super) fn vary(rng: &mut ChaCha8Rng, send_spec: &mut SendSpec) {
    if send_spec.options.order_key.is_some() {
        send_spec.options.order_key = Some(pick(rng, &["k", "l"]).into());
        send_spec.options.priority = Some(pick(rng, &Priority::ALL));
        match rng.random_range(0..8) {
            0 => send_spec.options.ttl = Some(millis(rng, &[30, 3000])),
            1 => send_spec.options.due = Some(Due::After(millis(rng, &[30, 3000]))),
            _ => {}
        }
    }
}

fn settings(rng: &mut ChaCha8Rng, tight: bool, resending: bool) -> Settings {
    let mut settings =
        Settings::with_max_bytes(if tight { pick(rng, &[2_000, 6_000, 30_000, 1 << 30]) } else { 1 << 30 });
    let usual = Limits::default();
    settings.limits = Limits {
        parcel_bytes: pick(rng, &[40, 200, 2000, usual.parcel_bytes]),
        fast_parcel_bytes: 4000,
        link_unsent_bytes: pick(rng, &[1, 1000, usual.link_unsent_bytes]),
        link_window_bytes: pick(rng, &[1, 2000, usual.link_window_bytes]),
        batch_bytes: pick(rng, &[500, 5000, usual.batch_bytes]),
        leases: pick(rng, &[3, usual.leases]),
        client_unread_bytes: pick(rng, &[1, usual.client_unread_bytes]),
        hops_without_wait: pick(rng, &[2, 8, usual.hops_without_wait]),
        resent_parcels: if resending { pick(rng, &[1, 3, usual.resent_parcels]) } else { 0 },
        compresses: false,
        ..usual
    };
    settings.aging = Aging { step: millis(rng, &[10, 60_000]), share: pick(rng, &[0.0, 0.25, 1.0]) };
    settings.auto_create = rng.random();
    for queue in ["answers", NOTES] {
        settings.queues.insert(queue.parse().expect("the name is valid"), QueueSettings::default());
    }
    for queue in queues() {
        let limits = QueueSettings {
            max_messages: pick(rng, &[None, Some(1), Some(7)]).filter(|_| tight),
            max_bytes: pick(rng, &[None, None, Some(300)]).filter(|_| tight),
            drops_oldest: tight && rng.random_bool(0.15),
            max_attempts: pick(rng, &[None, Some(2)]),
            ..QueueSettings::default()
        };
        settings.queues.insert(queue, limits);
    }
    settings
}

pub(super) fn line(rng: &mut ChaCha8Rng) -> Line {
    Line {
        delay: millis(rng, &[0, 1, 10, 10, 50, 400]),
        rate: pick(rng, &[8e3, 1e5, 1e7]),
        loss: pick(rng, &[0.0, 0.0, 0.1]),
    }
}

pub(super) fn behaviour(rng: &mut ChaCha8Rng) -> Behaviour {
    Behaviour {
        prefetch: pick(rng, &[0, 0, 1, 5, 1024]),
        work: millis(rng, &[0, 0, 20, 1500]),
        lease: pick(rng, &[None, None, Some(Duration::from_secs(1))]),
        failures: pick(rng, &[0.0, 0.0, 0.2]),
        transacts: rng.random_bool(0.3),
    }
}

/// Draws a timetable: some short contacts, and then one that lasts for a century.
pub(super) fn timetable(rng: &mut ChaCha8Rng) -> Timetable {
    let (mut contacts, mut date) = (Vec::new(), MONDAY);
    for left in (0..rng.random_range(1..6)).rev() {
        let from = date + millis(rng, &[0, 500, 5000, 200_000]);
        date = from + if left == 0 { 100 * YEAR } else { millis(rng, &[300, 3000, 100_000]) };
        contacts.push(Contact { from, to: date, delays: [millis(rng, &[0, 400]); 2] });
    }
    Timetable::Dated(contacts)
}
