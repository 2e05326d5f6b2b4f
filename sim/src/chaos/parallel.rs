//! Parallel links for one chaos seed in eleven. Each has a name, and may have a rate limit, a budget and a minimum
//! priority.

use std::num::NonZeroU64;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_mcl::{Budget, LinkPolicy, Priority};

use super::draw::pick;
use crate::world::{LinkSpec, Node};

const MONTH: Duration = Duration::from_secs(30 * 86_400);

/// Draws the parallel links. Each runs beside a link with no policy, so every message still has a route.
pub(super) fn draw(seed: u64, nodes: &[Node], links: &[[usize; 2]]) -> Vec<LinkSpec> {
    if seed % 11 != 5 {
        return Vec::new();
    }
    let mut rng = ChaCha8Rng::seed_from_u64(seed.rotate_left(17));
    let beside = links.iter().flat_map(|ends| ["cell", "satellite"].map(|name| (ends, name)));
    let link = |(&[a, b], name): (&[usize; 2], &str)| {
        let policy = LinkPolicy {
            name: name.parse().ok(),
            min_priority: pick(&mut rng, &Priority::ALL),
            rate: NonZeroU64::new(pick(&mut rng, &[0, 0, 20_000])),
            budget: NonZeroU64::new(pick(&mut rng, &[0, 0, 30_000]))
                .map(|bytes| Budget { bytes, period: MONTH }),
        };
        let ends = pick(&mut rng, &[[a, b], [b, a]]).map(|end| nodes[end]);
        let cost = rng.random_range(1..=4);
        rng.random_bool(0.6).then(|| LinkSpec { policy, ..LinkSpec::new(ends, cost) })
    };
    beside.filter_map(link).collect()
}
