//! Decides what the leaves of a chaos run allow each other.
//!
//! In a few runs they keep the defaults, so they refuse each other's messages and take only replies. In the others their
//! configs open every queue and topic: by a wildcard, or in a mesh that is mostly leaves by naming each site.

use waypost_core::{QueueSettings, Settings, Sites, TopicSettings};

use super::draw::{self, Mesh};

/// Whether a seed's mesh is mostly leaves, which must ask about each other.
pub(super) fn are_many(seed: u64) -> bool {
    matches!(seed % 16, 3 | 6)
}

/// Whether a seed's leaves are kept apart. Runs with topics and services have no such leaves.
fn are_apart(seed: u64) -> bool {
    seed % 8 == 3
}

/// Opens every permanent queue of a site to all sites.
pub(super) fn take_all(settings: &mut Settings) {
    let open = QueueSettings { allow_from: Sites(Some(vec!["*".into()])), ..QueueSettings::default() };
    settings.queue_patterns.push(("*".into(), open));
}

/// Opens the leaves to each other, wherever their settings have no list yet, unless the seed keeps them apart.
pub(super) fn open(seed: u64, mesh: &mut Mesh) {
    if are_apart(seed) {
        return;
    }
    let names = mesh.sites.iter().map(|site| site.name.to_string()).chain([draw::mistyped().to_string()]);
    let all = Sites(Some(if are_many(seed) { names.collect() } else { vec!["*".into()] }));
    for settings in mesh.sites.iter_mut().filter(|site| site.leaf).map(|site| &mut site.settings) {
        let temporary = QueueSettings { allow_from: all.clone(), ..QueueSettings::default() };
        settings.queue_patterns.push(("_*".into(), temporary));
        for queue in settings.queues.values_mut() {
            queue.allow_from.0 = queue.allow_from.0.take().or(all.0.clone());
            queue.allow_to = all.clone();
        }
        for pattern in ["#", "waypost.#"].map(|pattern| pattern.parse().expect("the pattern is valid")) {
            settings.topics.push(TopicSettings { pattern, allow_from: Sites(None), allow_to: all.clone() });
        }
    }
}
