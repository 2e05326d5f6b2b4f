//! Extra traffic for one chaos seed in four: messages for several sites, topics, services and streams, and
//! subscriptions that come and go.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use waypost_core::{QueueSettings, Retention, Sites};
use waypost_mcl::{Address, Due, Options, Priority, Qos, QueueName, Recipients, ReplyTo, Subscription};

use super::draw::{self, Mesh, YEAR, millis, pick};
use super::{ChaosRun, leaves};
use crate::ledger::filter_for;
use crate::world::{Behaviour, Command, SendSpec};

const TOPICS: [&str; 3] = ["prices.milk", "prices.bread", "news"];
const PATTERNS: [&str; 4] = ["prices.milk", "prices.*", "#", "news"];
const SERVICE: &str = "jobs";
const STREAM: &str = "log";
const GROUP: &str = "log~audit";

/// Whether a seed's run has this traffic. Other seeds make no draws for it.
pub(super) fn is_enabled(seed: u64) -> bool {
    seed % 4 == 2
}

fn name(queue: &str) -> QueueName {
    queue.parse().expect("the name is valid")
}

pub(super) struct Fanout {
    send_specs: Vec<(usize, SendSpec)>,
    /// The subscriptions that the run may remove, each with the index of its site.
    subscriptions: Vec<(usize, Subscription)>,
}

impl Fanout {
    /// Gives every site a stream, and some sites a service or a subscription. Then draws the kinds of message to send.
    pub(super) fn draw(rng: &mut ChaCha8Rng, mesh: &mut Mesh) -> Self {
        let provider = rng.random_range(0..mesh.sites.len());
        for (index, site) in mesh.sites.iter_mut().enumerate() {
            let (service, max_messages) =
                (index == provider || rng.random_bool(0.4), pick(rng, &[None, None, Some(2)]));
            site.settings
                .queues
                .insert(name(SERVICE), QueueSettings { service, max_messages, ..Default::default() });
            let retention = Some(Retention { time: None, bytes: Some(1 << 30) });
            site.settings.queues.insert(name(STREAM), QueueSettings { retention, ..Default::default() });
            site.settings.limits.group_window = pick(rng, &[3, site.settings.limits.group_window]);
            site.settings.subscriptions.extend(rng.random_bool(0.3).then(|| subscription(rng, name(STREAM))));
        }
        let senders = [(); 2].map(|()| rng.random_range(0..mesh.sites.len()));
        let send_specs =
            (0..rng.random_range(1..=6)).map(|_| (pick(rng, &senders), send_spec(rng, mesh))).collect();
        Self { send_specs, subscriptions: Vec::new() }
    }
}

/// Restricts some providers of the service to messages from their own site and the first site.
pub(super) fn restrict_services(rng: &mut ChaCha8Rng, mesh: &mut Mesh) {
    let first = mesh.name(0).to_string();
    for site in mesh.sites.iter_mut().filter(|_| rng.random_bool(0.25)) {
        let allowed = Sites(Some(vec![first.clone(), site.name.to_string()]));
        site.settings.queues.entry(name(SERVICE)).and_modify(|service| service.allow_from = allowed);
    }
}

pub(super) fn subscription(rng: &mut ChaCha8Rng, queue: QueueName) -> Subscription {
    let pattern = pick(rng, &PATTERNS).parse().expect("the pattern is valid");
    Subscription::new(queue, pattern, rng.random_bool(0.3).then(|| filter_for(rng.random_range(0..2))))
}

fn topic(name: &str) -> Recipients {
    Recipients::Subscribers(name.parse().expect("the topic is valid"))
}

fn send_spec(rng: &mut ChaCha8Rng, mesh: &Mesh) -> SendSpec {
    let [orders, stock] = draw::queues();
    let (queue, site) = (pick(rng, &[orders, stock, name(STREAM)]), rng.random_range(0..mesh.sites.len()));
    let mut options = Options::default();
    options.priority =
        Some(pick(rng, &[Priority::Normal, Priority::Normal, Priority::Low, Priority::VeryHigh]));
    let to = match rng.random_range(0..12) {
        0 | 1 => {
            let sites = (0..mesh.sites.len()).filter(|&other| other == site || rng.random());
            Recipients::Sites(queue, sites.map(|site| mesh.name(site)).collect())
        }
        2 => Recipients::All(queue),
        3 => Address::new(name(STREAM), Some(mesh.name(site))).into(),
        4 | 5 => {
            options.reply_to = rng.random_bool(0.4).then_some(ReplyTo::Caller);
            Recipients::Any(name(SERVICE))
        }
        6..9 => topic(pick(rng, &TOPICS)),
        _ => {
            (options.retain, options.supersede) = pick(rng, &[(true, false), (false, true), (true, true)]);
            topic(pick(rng, &TOPICS))
        }
    };
    let is_plain = !options.retain && !options.supersede && options.reply_to.is_none();
    let mut dedup = rng.random_bool(0.2);
    match rng.random_range(0..16) {
        0..3 => options.ttl = Some(pick(rng, &[30, 3000, 3_000_000].map(std::time::Duration::from_millis))),
        3 => options.ttl = Some(YEAR),
        4 => options.due = Some(Due::After(millis(rng, &[10, 2000]))),
        5 | 6 if is_plain && to.are_several() => options.order_key = Some(String::new()),
        7 if is_plain => (options.qos, dedup) = (Some(Qos::BestEffort), false),
        _ => {}
    }
    SendSpec {
        to,
        options,
        count: 1,
        size: pick(rng, &[16, 60, 200, 1500]),
        part_size: None,
        reply_size: 8,
        dedup,
    }
}

impl ChaosRun<'_> {
    /// The queues and consumer groups that have consumers.
    pub(super) fn queues(&self) -> Vec<QueueName> {
        let more = self.fanout.iter().flat_map(|_| [SERVICE, STREAM, GROUP].map(name));
        draw::queues().into_iter().chain(more).collect()
    }

    pub(super) fn prepare_fanout(&mut self) {
        if self.fanout.is_some() {
            for queue in self.queues() {
                self.nodes.iter().for_each(|&node| self.world.consume(node, &queue, Behaviour::default()));
            }
            (0..self.rng.random_range(0..6)).for_each(|_| self.subscribe());
        }
    }

    fn subscribe(&mut self) {
        let (site, queue) =
            (self.rng.random_range(0..self.nodes.len()), pick(&mut self.rng, &draw::queues()));
        let subscription = subscription(&mut self.rng, queue);
        self.fanout.iter_mut().for_each(|fanout| fanout.subscriptions.push((site, subscription.clone())));
        self.world.command(self.nodes[site], Command::Subscribe(subscription));
    }

    pub(super) fn act_for_fanout(&mut self) {
        let Some(Fanout { send_specs, subscriptions }) = &self.fanout else { return };
        let (from, mut send_spec) = pick(&mut self.rng, send_specs);
        match self.rng.random_range(0..40) {
            0..10 => {
                draw::vary(&mut self.rng, &mut send_spec);
                send_spec.count = pick(&mut self.rng, &[1, 1, 2, 7]);
                self.enlarge(from, &mut send_spec);
                let is_assured = send_spec.options.qos.is_none();
                if matches!(send_spec.to, Recipients::Sites(..))
                    && is_assured
                    && self.side_rng.random_bool(0.3)
                {
                    let answers = Address::new(name("answers"), Some(self.mesh.name(from)));
                    send_spec.options.reply_to = Some(ReplyTo::Queue(answers));
                }
                let is_published = matches!(send_spec.to, Recipients::Subscribers(_));
                send_spec.options.strict =
                    is_published && !send_spec.options.retain && is_assured && self.side_rng.random_bool(0.2);
                self.send_from(self.nodes[from], &send_spec);
                if send_spec.options.retain && self.side_rng.random_bool(0.15) {
                    let mut clear = SendSpec::plain(send_spec.to);
                    (clear.options.retain, clear.options.clear) = (true, true);
                    self.world.send(self.nodes[from], &clear);
                    self.count("retained value cleared");
                }
            }
            // A leaf that has listed the sites knows them all, and would never have to ask.
            10..14 if leaves::are_many(self.seed) && self.mesh.sites[from].leaf => {}
            10..14 => self.world.command(self.nodes[from], Command::ListSites),
            14..17 => self.subscribe(),
            17 if !subscriptions.is_empty() => {
                let (site, subscription) = pick(&mut self.rng, subscriptions);
                self.world.command(self.nodes[site], Command::Unsubscribe(subscription));
            }
            18..22 => self.ask(),
            _ => {}
        }
    }

    /// Purges the streams that every consumer group has read, because a stream that has filled its quota legitimately
    /// accepts nothing more. Returns whether any was purged.
    pub(super) fn purge_read_streams(&mut self) -> bool {
        let mut purged = false;
        for &node in &self.nodes {
            let queues = self.world.core(node).map_or(Vec::new(), |core| core.status().queues);
            let mut streams = queues.into_iter().filter_map(|queue| queue.stream);
            if streams.any(|it| it.first < it.next && it.groups.iter().all(|group| group.lag == 0)) {
                self.world.command(node, Command::Purge(name(STREAM)));
                purged = true;
            }
        }
        purged
    }

    /// Checks in a settled mesh that all sites agree on the subscriptions and the latest values, that a publication
    /// reaches exactly those subscriptions, and that a message for the service reaches a provider that allows it.
    pub(super) fn check_fanout(&mut self) -> Vec<String> {
        if self.fanout.is_none() {
            return Vec::new();
        }
        self.everywhere(&Command::ListSites);
        self.world.expect_agreement();
        self.everywhere(&Command::ListRetained);
        let mut violations = self.world.ledger().stale();
        for to in TOPICS.map(topic) {
            let send_spec = SendSpec { count: 3, ..SendSpec::plain(to) };
            self.world.send(pick(&mut self.rng, &self.nodes), &send_spec);
        }
        for &node in &self.nodes {
            self.world.send(node, &SendSpec::plain(Recipients::Any(name(SERVICE))));
        }
        violations.extend(self.settle_and_check());
        self.everywhere(&Command::Purge(name(STREAM)));
        violations
    }
}
