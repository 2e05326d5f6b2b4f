//! Chaos runs: a quick set, and each seed that has found a bug.

use waypost_sim::chaos;

#[track_caller]
fn holds(seed: u64) {
    assert_eq!(chaos::run(seed, false).violations, [""; 0], "replay with `waypost sim chaos --seed {seed}`");
}

#[test]
fn no_promise_breaks_in_a_quick_set_of_seeds() {
    (0..300).for_each(holds);
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let (first, second) = (chaos::run(7, true), chaos::run(7, true));
    assert!(first.trace.len() > 100);
    assert_eq!(first.trace, second.trace);
    assert_eq!(first.delivered, chaos::run(7, false).delivered);
}
