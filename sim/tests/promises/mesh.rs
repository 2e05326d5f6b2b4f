//! The harness for these tests: a small simulated mesh whose sites and links are named by strings.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::{Options, Recipients, Status, Subscription, Trace};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Behaviour, Command, Cut, Line, LinkNo, LinkSpec, Node, SendSpec, SiteSpec, World};

pub(crate) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) struct Mesh {
    pub(crate) world: World,
    nodes: BTreeMap<String, Node>,
    links: BTreeMap<String, LinkNo>,
}

impl Mesh {
    /// Builds a mesh from links written as `"a-b b-c"`. All links are up, each costs more than the one before, and the
    /// first site of each pair dials.
    pub(crate) fn of(links: &str) -> Self {
        Self::with(links, |_| {})
    }

    /// Like [`of`](Self::of), but lets `adjust` change the setup of each site.
    pub(crate) fn with(links: &str, adjust: impl Fn(&mut SiteSpec)) -> Self {
        let mut mesh = Self { world: World::new(1), nodes: BTreeMap::new(), links: BTreeMap::new() };
        for (cost, link) in (1..).zip(links.split_whitespace()) {
            let ends = <[&str; 2]>::from(link.split_once('-').unwrap()).map(|name| {
                *mesh.nodes.entry(name.into()).or_insert_with(|| {
                    let mut spec = SiteSpec::new(name.parse().unwrap());
                    adjust(&mut spec);
                    mesh.world.add_site(spec)
                })
            });
            mesh.links.insert(link.into(), mesh.world.add_link(LinkSpec::new(ends, cost)));
            mesh.open(link, Line::default());
        }
        mesh.world.run_for(secs(10));
        mesh
    }

    /// Adds a site with no link.
    pub(crate) fn add_site(&mut self, name: &str, adjust: impl Fn(&mut SiteSpec)) {
        let mut spec = SiteSpec::new(name.parse().unwrap());
        adjust(&mut spec);
        self.nodes.insert(name.into(), self.world.add_site(spec));
    }

    pub(crate) fn node(&self, site: &str) -> Node {
        self.nodes[site]
    }

    pub(crate) fn link(&self, link: &str) -> LinkNo {
        self.links[link]
    }

    pub(crate) fn open(&mut self, link: &str, line: Line) {
        self.world.open(self.link(link), [line; 2]);
    }

    pub(crate) fn cut(&mut self, link: &str) {
        self.world.cut(self.link(link), Cut::Announced);
    }

    /// Cuts the power at every site, starts only these sites, and runs for 20 seconds.
    pub(crate) fn run_only(&mut self, sites: &[&str]) {
        self.nodes.values().for_each(|&node| self.world.crash(node));
        sites.iter().for_each(|&site| self.world.start(self.nodes[site]));
        self.world.run_for(secs(20));
    }

    pub(crate) fn send(&mut self, from: &str, to: &str, count: usize) -> Vec<Serial> {
        self.send_with(from, to, count, |_| {})
    }

    /// Sends messages of 1,000 bytes.
    pub(crate) fn send_with(
        &mut self,
        from: &str,
        to: &str,
        count: usize,
        adjust: impl Fn(&mut Options),
    ) -> Vec<Serial> {
        self.submit(from, to.parse().unwrap(), (count, 1000, None), adjust)
    }

    /// Publishes `count` messages of `size` bytes each.
    pub(crate) fn publish(
        &mut self,
        from: &str,
        topic: &str,
        (count, size): (usize, usize),
        adjust: impl Fn(&mut Options),
    ) -> Vec<Serial> {
        self.submit(from, Recipients::Subscribers(topic.parse().unwrap()), (count, size, None), adjust)
    }

    /// Sends a large body to an address or a topic, in `parts` parts of 1,000 bytes each.
    pub(crate) fn send_file(
        &mut self,
        from: &str,
        to: &str,
        parts: usize,
        adjust: impl Fn(&mut Options),
    ) -> Serial {
        let to =
            if to.contains('@') { to.parse().unwrap() } else { Recipients::Subscribers(to.parse().unwrap()) };
        self.submit(from, to, (1, parts * 1000, Some(1000)), adjust)[0]
    }

    fn submit(
        &mut self,
        from: &str,
        to: Recipients,
        (count, size, part_size): (usize, usize, Option<usize>),
        adjust: impl Fn(&mut Options),
    ) -> Vec<Serial> {
        let mut options = Options::default();
        adjust(&mut options);
        self.world.send(
            self.node(from),
            &SendSpec { to, options, count, size, part_size, reply_size: 8, dedup: false },
        )
    }

    /// Subscribes a queue, and gives it a consumer.
    pub(crate) fn subscribe(
        &mut self,
        site: &str,
        queue: &str,
        pattern: &str,
        filter: Option<String>,
    ) -> Subscription {
        let subscription = Subscription::new(queue.parse().unwrap(), pattern.parse().unwrap(), filter);
        self.consume(site, queue, 1024);
        self.world.command(self.node(site), Command::Subscribe(subscription.clone()));
        subscription
    }

    /// The queues that have delivered a copy of a message, sorted. A queue appears once for each copy.
    pub(crate) fn receivers(&self, message: Serial) -> Vec<String> {
        let ledger = self.world.ledger();
        let copies = ledger.entry(message).copies.iter().map(|&copy| ledger.entry(copy));
        let mut queues: Vec<_> =
            copies.filter(|copy| copy.delivered.is_some()).map(|copy| copy.to.to_string()).collect();
        queues.sort();
        queues
    }

    /// The links that a message's body has crossed, sorted, as one `"a>b"` for each crossing. Call `keep_hops` on the
    /// world first.
    pub(crate) fn crossings(&self, message: Serial) -> Vec<String> {
        let path = self.world.ledger().entry(message).path.iter();
        let mut links: Vec<_> =
            path.map(|hop| format!("{}>{}", self.world.name(hop.from), self.world.name(hop.to))).collect();
        links.sort();
        links
    }

    /// The bytes that a link has carried, from its dialler and to it.
    pub(crate) fn bytes(&self, link: &str) -> [u64; 2] {
        self.world.carried(self.link(link))
    }

    pub(crate) fn consume(&mut self, site: &str, queue: &str, prefetch: u32) {
        self.world.consume(
            self.node(site),
            &queue.parse().unwrap(),
            Behaviour { prefetch, ..Behaviour::default() },
        );
    }

    pub(crate) fn status(&mut self, site: &str) -> Status {
        self.world.core(self.nodes[site]).unwrap().status()
    }

    pub(crate) fn trace(&mut self, site: &str, message: Serial) -> Trace {
        self.world.command(self.node(site), Command::Trace(message));
        self.world.run_for(secs(1));
        self.world.ledger().entry(message).trace.clone().unwrap()
    }

    pub(crate) fn delivered(&self, messages: &[Serial]) -> usize {
        messages.iter().filter(|&&serial| self.world.ledger().entry(serial).delivered.is_some()).count()
    }

    /// Asserts that the mesh settles within this many seconds, with every promise kept.
    #[track_caller]
    pub(crate) fn settles_within(&mut self, seconds: u64) {
        assert!(self.world.settle(secs(seconds), u64::MAX), "{:?}", self.world.unsettled());
        self.assert_promises_kept();
    }

    #[track_caller]
    pub(crate) fn assert_promises_kept(&mut self) {
        self.world.audit();
        self.world.run_for(secs(1));
        let ledger = self.world.ledger();
        let broken =
            [ledger.violations().to_vec(), ledger.vanished(&Default::default()), ledger.unanswered()];
        assert_eq!(broken.concat(), [""; 0]);
    }
}
