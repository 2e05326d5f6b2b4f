//! Upgrades a mesh site by site while messages flow through it, in every order of its sites.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::scope;

use crate::harness::{Process, Site, assert_numbered, numbered, wait_until};
use crate::{install, old_chain};

/// How many messages a sender writes at a time. It runs at most one such batch ahead of its site's disk.
const BATCH: usize = 50;

/// The most messages that are on their way, so that a backlog does not outgrow the unoptimised programs of release 0.1.0.
const BACKLOG: usize = 10 * BATCH;

/// A stream of numbered messages between two sites. Its sender and its receiver are programs of release 0.1.0, which run on
/// through the upgrades.
struct Flow {
    sender: Process,
    receiver: Process,
}

impl Flow {
    fn start(from: &Site, to: &Site) -> Self {
        Self {
            sender: from.command(&format!("send numbers@{} --lines", to.name)).piped().spawn(),
            receiver: to.command("recv numbers --follow").spawn(),
        }
    }

    fn received(&self) -> usize {
        self.receiver.stdout().lines().count()
    }

    /// Feeds the sender until `is_done` is set, and returns how many messages that made.
    fn feed(&self, mut input: impl Write, is_done: &AtomicBool) -> usize {
        let mut sent = 0;
        while !is_done.load(Ordering::Relaxed) {
            input.write_all(numbered(sent..sent + BATCH).as_bytes()).unwrap();
            sent += BATCH;
            self.sender.wait_for_lines(sent);
            self.receiver.wait_for_lines(sent.saturating_sub(BACKLOG));
        }
        sent
    }
}

/// Sets a flag when it is dropped, so that a test which fails does not wait for its threads.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Upgrades hq (0), the relay (1) and the shop (2) in this order. The second of them is killed instead of stopped.
fn upgrade_in_order(order: [usize; 3]) {
    let mut sites = old_chain();
    sites.iter_mut().for_each(Site::start);
    let mut flows = [Flow::start(&sites[0], &sites[2]), Flow::start(&sites[2], &sites[0])];
    let (inputs, is_done) = (flows.each_mut().map(|flow| flow.sender.input()), AtomicBool::new(false));
    let wait_for_progress = || {
        for flow in &flows {
            let goal = flow.sender.stdout().lines().count() + BATCH;
            wait_until("messages that were sent from now on have arrived", || flow.received() >= goal);
        }
    };

    let sent = scope(|threads| {
        let feeders =
            flows.iter().zip(inputs).map(|(flow, input)| threads.spawn(|| flow.feed(input, &is_done)));
        let (feeders, stop_feeding) = (Vec::from_iter(feeders), SetOnDrop(&is_done));
        wait_for_progress();
        for (index, end) in order.into_iter().zip([Site::stop, Site::kill, Site::stop]) {
            end(&mut sites[index]);
            install(&mut sites[index]);
            sites[index].start();
            wait_for_progress();
        }
        drop(stop_feeding);
        Vec::from_iter(feeders.into_iter().map(|feeder| feeder.join().unwrap()))
    });

    for (flow, sent) in flows.iter().zip(sent) {
        flow.receiver.wait_for_lines(sent);
        assert_numbered(&flow.receiver.stdout(), 0..sent);
    }
    sites.iter().for_each(Site::wait_for_empty_store);
}

#[test]
fn head_office_is_upgraded_first() {
    [[0, 1, 2], [0, 2, 1]].into_iter().for_each(upgrade_in_order);
}

#[test]
fn relay_is_upgraded_first() {
    [[1, 0, 2], [1, 2, 0]].into_iter().for_each(upgrade_in_order);
}

#[test]
fn shop_is_upgraded_first() {
    [[2, 0, 1], [2, 1, 0]].into_iter().for_each(upgrade_in_order);
}
