//! Traffic for several sites, for subscribers, for services and for streams, and changes of subscription.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use waypost_agent::core::{QueueSettings, Retention, Sites};
use waypost_mcl::{Address, Due, Options, Priority, Qos, QueueName, Recipients, ReplyTo, Subscription};

use super::Storm;
use super::draw::{self, Mesh, YEAR, millis, pick};
use crate::ledger::filter_for;
use crate::world::{Errand, Habit, Order};

const TOPICS: [&str; 3] = ["prices.milk", "prices.bread", "news"];
const PATTERNS: [&str; 4] = ["prices.milk", "prices.*", "#", "news"];
const SERVICE: &str = "jobs";
const STREAM: &str = "log";
const GROUP: &str = "log~audit";

/// Whether a seed has such traffic. The others stay as they were, since tests name them.
pub(super) fn is_in(seed: u64) -> bool {
    seed % 4 == 2
}

fn name(queue: &str) -> QueueName {
    queue.parse().expect("these are names")
}

pub(super) struct Many {
    orders: Vec<(usize, Order)>,
    /// Those that may be removed, with the indexes of their sites.
    subscriptions: Vec<(usize, Subscription)>,
}

impl Many {
    /// Gives every site a stream, and some a service or a subscription in their settings.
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
        let orders = (0..rng.random_range(1..=6)).map(|_| (pick(rng, &senders), order(rng, mesh))).collect();
        Self { orders, subscriptions: Vec::new() }
    }
}

/// Has some providers of the service take messages only from their own site and the first.
pub(super) fn guard_services(rng: &mut ChaCha8Rng, mesh: &mut Mesh) {
    let first = mesh.name(0).to_string();
    for site in mesh.sites.iter_mut().filter(|_| rng.random_bool(0.25)) {
        let allowed = Sites(Some(vec![first.clone(), site.name.to_string()]));
        site.settings.queues.entry(name(SERVICE)).and_modify(|service| service.allow_from = allowed);
    }
}

pub(super) fn subscription(rng: &mut ChaCha8Rng, queue: QueueName) -> Subscription {
    let pattern = pick(rng, &PATTERNS).parse().expect("these are patterns");
    Subscription::new(queue, pattern, rng.random_bool(0.3).then(|| filter_for(rng.random_range(0..2))))
}

fn topic(name: &str) -> Recipients {
    Recipients::Subscribers(name.parse().expect("these are topics"))
}

fn order(rng: &mut ChaCha8Rng, mesh: &Mesh) -> Order {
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
    Order {
        to,
        options,
        count: 1,
        size: pick(rng, &[16, 60, 200, 1500]),
        part_size: None,
        reply_size: 8,
        dedup,
    }
}

impl Storm<'_> {
    /// The queues and groups that have consumers.
    pub(super) fn queues(&self) -> Vec<QueueName> {
        let more = self.many.iter().flat_map(|_| [SERVICE, STREAM, GROUP].map(name));
        draw::queues().into_iter().chain(more).collect()
    }

    pub(super) fn prepare_many(&mut self) {
        if self.many.is_some() {
            for queue in self.queues() {
                self.nodes.iter().for_each(|&node| self.world.consume(node, &queue, Habit::default()));
            }
            (0..self.rng.random_range(0..6)).for_each(|_| self.subscribe());
        }
    }

    fn subscribe(&mut self) {
        let (site, queue) =
            (self.rng.random_range(0..self.nodes.len()), pick(&mut self.rng, &draw::queues()));
        let subscription = subscription(&mut self.rng, queue);
        self.many.iter_mut().for_each(|many| many.subscriptions.push((site, subscription.clone())));
        self.world.errand(self.nodes[site], Errand::Subscribe(subscription));
    }

    pub(super) fn act_for_many(&mut self) {
        let Some(Many { orders, subscriptions }) = &self.many else { return };
        let (from, mut order) = pick(&mut self.rng, orders);
        match self.rng.random_range(0..40) {
            0..10 => {
                draw::vary(&mut self.rng, &mut order);
                order.count = pick(&mut self.rng, &[1, 1, 2, 7]);
                self.enlarge(from, &mut order);
                let is_assured = order.options.qos.is_none();
                if matches!(order.to, Recipients::Sites(..)) && is_assured && self.side.random_bool(0.3) {
                    let answers = Address::new(name("answers"), Some(self.mesh.name(from)));
                    order.options.reply_to = Some(ReplyTo::Queue(answers));
                }
                let is_published = matches!(order.to, Recipients::Subscribers(_));
                order.options.strict =
                    is_published && !order.options.retain && is_assured && self.side.random_bool(0.2);
                self.send_from(self.nodes[from], &order);
                if order.options.retain && self.side.random_bool(0.15) {
                    let mut clear = Order::plain(order.to);
                    (clear.options.retain, clear.options.clear) = (true, true);
                    self.world.send(self.nodes[from], &clear);
                    self.count("retained value cleared");
                }
            }
            10..14 => self.world.errand(self.nodes[from], Errand::ListSites),
            14..17 => self.subscribe(),
            17 if !subscriptions.is_empty() => {
                let (site, subscription) = pick(&mut self.rng, subscriptions);
                self.world.errand(self.nodes[site], Errand::Unsubscribe(subscription));
            }
            18..22 => self.ask(),
            _ => {}
        }
    }

    /// A stream that has filled its share of the room rightly takes no more. Returns whether any was emptied.
    pub(super) fn purge_read_streams(&mut self) -> bool {
        let mut purged = false;
        for &node in &self.nodes {
            let queues = self.world.core(node).map_or(Vec::new(), |core| core.status().queues);
            let mut streams = queues.into_iter().filter_map(|queue| queue.stream);
            if streams.any(|it| it.first < it.next && it.groups.iter().all(|group| group.lag == 0)) {
                self.world.errand(node, Errand::Purge(name(STREAM)));
                purged = true;
            }
        }
        purged
    }

    /// In a mesh at rest, all agree on the subscriptions and the last values, a publication is for just those,
    /// and a message for the service goes to a provider that takes it.
    pub(super) fn judge_many(&mut self) -> Vec<String> {
        if self.many.is_none() {
            return Vec::new();
        }
        self.everywhere(&Errand::ListSites);
        self.world.expect_agreement();
        self.everywhere(&Errand::ListRetained);
        let mut violations = self.world.ledger().stale();
        for to in TOPICS.map(topic) {
            let order = Order { count: 3, ..Order::plain(to) };
            self.world.send(pick(&mut self.rng, &self.nodes), &order);
        }
        for &node in &self.nodes {
            self.world.send(node, &Order::plain(Recipients::Any(name(SERVICE))));
        }
        violations.extend(self.come_to_rest());
        self.everywhere(&Errand::Purge(name(STREAM)));
        violations
    }
}
