//! Optional features for one chaos seed in seven: rules, lists of sites, a subscriber to events, and compression.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use waypost_core::{QueueSettings, Rule};
use waypost_mcl::{Options, Priority, QueueName, Subscription};

use super::ChaosRun;
use super::draw::{self, Mesh, pick};
use crate::world::Behaviour;

pub(super) fn is_enabled(seed: u64) -> bool {
    seed % 7 == 5
}

fn events() -> QueueName {
    "events".parse().expect("the name is valid")
}

/// Turns on compression at most sites, adds rules that give each queue aliases with a priority, and subscribes one site
/// to all events.
pub(super) fn draw(rng: &mut ChaCha8Rng, mesh: &mut Mesh) {
    for settings in mesh.sites.iter_mut().map(|site| &mut site.settings) {
        settings.limits.compresses = rng.random_bool(0.8);
        settings.queues.insert(events(), QueueSettings::default());
        for queue in draw::queues() {
            for priority in [(); 2].map(|()| pick(rng, &Priority::ALL)) {
                let mut options = Options::default();
                options.priority = Some(priority);
                let pattern = format!("{priority}-{queue}@*");
                settings.rules.push(Rule { pattern, options, queue: Some(queue.clone()), site: None });
            }
        }
    }
    let watcher = rng.random_range(0..mesh.sites.len());
    let settings = &mut mesh.sites[watcher].settings;
    settings.subscriptions.push(Subscription::new(
        events(),
        "waypost.#".parse().expect("the pattern is valid"),
        None,
    ));
}

impl ChaosRun<'_> {
    pub(super) fn prepare_extras(&mut self) {
        self.world.send_indirectly();
        self.nodes.iter().for_each(|&node| self.world.consume(node, &events(), Behaviour::default()));
    }
}
