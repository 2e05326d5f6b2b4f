//! Chaos runs: two ranges of seeds, and each seed that has found a bug, in a test that is named for the fix.

mod regressions;

use waypost_sim::chaos;

#[track_caller]
fn assert_passes(seed: u64) {
    assert_eq!(chaos::run(seed, false).violations, [""; 0], "replay with `waypost sim chaos --seed {seed}`");
}

fn assert_all_pass(seeds: std::ops::Range<u64>) {
    std::thread::scope(|scope| {
        for first in 0..2 {
            let half = seeds.clone().skip(first).step_by(2);
            scope.spawn(move || half.for_each(assert_passes));
        }
    });
}

#[test]
fn quick_seed_range_passes() {
    assert_all_pass(0..80);
}

#[test]
#[ignore = "slow; .ci/run runs it"]
fn long_seed_range_passes() {
    assert_all_pass(80..500);
}

#[test]
fn full_site_keeps_a_reply_whose_answer_was_lost() {
    [1216, 1264].into_iter().for_each(assert_passes);
}

#[test]
fn site_that_is_wiped_while_it_is_young_announces_a_rollback() {
    [4060, 4097].into_iter().for_each(assert_passes);
}

#[test]
fn publication_never_makes_its_origin_drop_a_direct_message() {
    assert_passes(7722);
}

#[test]
fn later_lane_does_not_overtake_the_copy_of_a_dropped_message() {
    assert_passes(3826);
}

#[test]
fn dropped_message_still_keeps_its_order_key_behind_an_earlier_lane() {
    [5847, 8033, 10635, 13188].into_iter().for_each(assert_passes);
}

#[test]
fn message_for_a_service_stays_behind_one_that_is_still_bound() {
    assert_passes(10626);
}

#[test]
fn recalled_parcel_for_a_full_site_is_not_resent_without_a_pause() {
    assert_passes(8130);
}

#[test]
fn salvage_does_not_give_up_an_outcome_whose_answer_was_lost() {
    assert_passes(12793);
}

#[test]
fn replay_that_is_restarted_with_no_values_leaves_no_row() {
    assert_passes(17174);
}

#[test]
fn salvage_puts_a_waiting_parcel_whose_row_is_lost_back_in_the_outbox() {
    assert_passes(77948);
}

#[test]
fn search_for_lost_requests_skips_none_when_their_row_is_split_between_its_steps() {
    assert_passes(40530);
}

#[test]
fn lane_that_a_salvage_infers_from_a_large_message_keeps_its_order() {
    assert_passes(543);
}

#[test]
fn urgent_message_that_waited_for_a_key_leaves_first_at_a_congested_site() {
    assert_passes(29187);
}

#[test]
fn leaf_is_quiet_once_it_has_forgotten_sites_at_different_times() {
    assert_passes(88006);
}

#[test]
fn leaf_does_not_ask_about_a_revoked_site() {
    assert_passes(16999);
}

#[test]
fn wiped_leaf_is_shown_its_old_record_from_a_stick() {
    assert_passes(3597);
}

#[test]
fn leaf_soon_drops_the_records_that_a_stick_brought() {
    assert_passes(4515);
}

#[test]
fn fully_dropped_lane_keeps_other_lanes_in_order() {
    assert_passes(367);
}

#[test]
fn full_site_does_not_loop_on_a_withdrawal() {
    assert_passes(658);
}

#[test]
fn resent_failed_request_gets_no_second_outcome() {
    assert_passes(650);
}

#[test]
fn probes_and_receipts_for_revoked_site_are_dropped() {
    assert_passes(808);
    assert_passes(500);
    assert_passes(577);
}

#[test]
fn lane_of_placeholders_still_keeps_an_order_key_behind_an_earlier_lane() {
    [2250, 2645, 4113].into_iter().for_each(assert_passes);
}

#[test]
fn counting_a_short_time_off_does_not_move_the_date() {
    assert_passes(3969);
}

#[test]
fn same_seed_gives_same_history() {
    let (first, second) = (chaos::run(7, true), chaos::run(7, true));
    assert!(first.trace.len() > 100);
    assert_eq!(first.trace, second.trace);
    assert_eq!(first.delivered, chaos::run(7, false).delivered);
}

#[test]
fn clock_skew_does_not_bounce_a_parcel_for_ever() {
    assert_passes(36);
}

#[test]
fn loop_through_origin_is_detected() {
    assert_passes(1576);
    assert_passes(1857);
}

#[test]
fn parcel_with_avoid_is_not_routed_by_guess() {
    assert_passes(2307);
}

#[test]
fn space_is_offered_after_a_tombstone_leaves() {
    assert_passes(1540);
}

#[test]
fn unknown_site_does_not_loop_between_default_routes() {
    assert_passes(143);
    assert_passes(7665);
}

#[test]
fn full_queue_keeps_delayed_messages_as_they_fall_due() {
    assert_passes(8196);
    assert_passes(12443);
}

#[test]
fn site_full_of_replies_accepts_awaited_reply() {
    assert_passes(17);
    assert_passes(123);
}

#[test]
fn advertisements_may_arrive_before_link_records() {
    assert_passes(14);
    assert_passes(18);
}

#[test]
fn retained_value_enters_once_for_many_subscriptions() {
    assert_passes(106);
    assert_passes(150);
    assert_passes(1326);
}

#[test]
fn retained_value_is_not_reported_cancelled() {
    assert_passes(638);
}

#[test]
fn wiped_site_learns_old_advertisements_from_a_leaf() {
    assert_passes(1206);
    assert_passes(2682);
}

#[test]
fn leaf_finds_links_to_a_site_known_by_stick() {
    assert_passes(35);
}

#[test]
fn salvage_drops_only_what_it_may() {
    [643, 1138, 2318].into_iter().for_each(assert_passes);
}

#[test]
fn survivor_of_a_clone_gets_all_its_links() {
    assert_passes(7215);
}

#[test]
fn large_value_supersedes_small_one_in_same_commit() {
    assert_passes(4118);
    assert_passes(4338);
}

#[test]
fn loop_on_a_busy_link_is_detected() {
    assert_passes(34038);
}

#[test]
fn site_learns_old_advertisements_carried_by_stick() {
    assert_passes(55662);
}

#[test]
fn leaf_requests_routes_for_its_backlog_on_connect() {
    assert_passes(70658);
}

#[test]
fn large_message_arrives_after_gap_is_skipped_into_it() {
    assert_passes(79545);
    assert_passes(97090);
}

#[test]
fn released_message_can_be_cancelled() {
    assert_passes(93369);
}

#[test]
fn recall_replaces_the_parcel_that_a_lane_waits_for() {
    [26846, 47056, 48463].into_iter().for_each(assert_passes);
}

#[test]
fn refused_parcels_keep_their_link_when_a_probe_overtakes_them() {
    [43334, 44170, 44874].into_iter().for_each(assert_passes);
}

#[test]
fn parcels_for_an_unknown_site_are_dropped_in_order() {
    [36784, 36967, 38577].into_iter().for_each(assert_passes);
}

#[test]
fn messages_for_a_service_stay_in_order_while_they_are_moved() {
    assert_passes(39526);
    assert_passes(48174);
}

#[test]
fn value_in_transit_is_withdrawn_from_a_former_subscriber() {
    [40178, 41810, 48690].into_iter().for_each(assert_passes);
}
