//! Chaos runs: a quick set, and each seed that has found a bug.

mod found;

use waypost_sim::chaos;

#[track_caller]
fn holds(seed: u64) {
    assert_eq!(chaos::run(seed, false).violations, [""; 0], "replay with `waypost sim chaos --seed {seed}`");
}

fn all_hold(seeds: std::ops::Range<u64>) {
    std::thread::scope(|scope| {
        for first in 0..2 {
            let half = seeds.clone().skip(first).step_by(2);
            scope.spawn(move || half.for_each(holds));
        }
    });
}

#[test]
fn no_promise_breaks_in_a_quick_set_of_seeds() {
    all_hold(0..80);
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn no_promise_breaks_in_a_longer_set_of_seeds() {
    all_hold(80..500);
}

#[test]
fn a_lane_whose_messages_were_all_dropped_keeps_the_lanes_around_it_in_order() {
    holds(367);
}

#[test]
fn a_full_site_does_not_drop_and_resend_a_withdrawal_for_ever() {
    holds(658);
}

#[test]
fn a_request_that_was_given_up_gets_no_second_outcome_when_it_is_sent_anew() {
    holds(650);
}

#[test]
fn probes_and_receipts_for_a_revoked_site_are_dropped() {
    holds(808);
    holds(500);
    holds(577);
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let (first, second) = (chaos::run(7, true), chaos::run(7, true));
    assert!(first.trace.len() > 100);
    assert_eq!(first.trace, second.trace);
    assert_eq!(first.delivered, chaos::run(7, false).delivered);
}

#[test]
fn sites_whose_clocks_differ_do_not_hand_a_parcel_back_and_forth_for_ever() {
    holds(36);
}

#[test]
fn a_loop_through_the_site_that_made_a_parcel_is_noticed() {
    holds(1576);
    holds(1857);
}

#[test]
fn a_parcel_that_must_avoid_a_site_is_not_sent_on_a_guess() {
    holds(2307);
}

#[test]
fn a_neighbour_is_offered_room_when_a_tombstone_has_left() {
    holds(1540);
}

#[test]
fn what_is_for_an_unknown_site_does_not_circle_between_default_routes() {
    holds(143);
    holds(7665);
}

#[test]
fn a_queue_full_of_delayed_messages_does_not_drop_each_as_it_falls_due() {
    holds(8196);
    holds(12443);
}

#[test]
fn a_site_that_is_full_of_replies_still_takes_the_one_that_is_awaited() {
    holds(17);
    holds(123);
}

#[test]
fn a_board_may_come_before_the_links_of_its_site() {
    holds(14);
    holds(18);
}

#[test]
fn a_retained_value_enters_once_however_many_subscriptions_it_is_replayed_to() {
    holds(106);
    holds(150);
    holds(1326);
}

#[test]
fn a_retained_value_is_not_said_to_be_cancelled() {
    holds(638);
}

#[test]
fn a_site_that_lost_its_store_hears_of_the_board_that_only_a_leaf_holds() {
    holds(1206);
    holds(2682);
}

#[test]
fn a_leaf_that_has_had_a_stick_from_a_site_still_finds_the_links_to_it() {
    holds(35);
}

#[test]
fn what_a_salvage_drops_is_only_what_it_may() {
    [643, 1138, 2318].into_iter().for_each(holds);
}

#[test]
fn the_machine_that_is_left_of_two_gets_all_its_links() {
    holds(7215);
}

#[test]
fn a_large_value_supersedes_a_small_one_of_the_same_commit() {
    holds(4118);
    holds(4338);
}

#[test]
fn a_loop_over_a_link_that_it_keeps_busy_is_noticed() {
    holds(34038);
}

#[test]
fn a_site_hears_of_its_old_board_that_a_stick_has_brought_to_a_neighbour() {
    holds(55662);
}

#[test]
fn a_leaf_asks_after_the_sites_that_it_holds_tickets_for_when_it_gets_a_link() {
    holds(70658);
}

#[test]
fn a_large_message_is_taken_though_a_gap_was_passed_as_far_as_its_middle() {
    holds(79545);
    holds(97090);
}

#[test]
fn a_message_that_was_given_back_untouched_can_be_cancelled() {
    holds(93369);
}
