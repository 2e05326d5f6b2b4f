//! Tests of slow, short-lived and costly links: interleaving, resuming, `min_priority`, rate limits and budgets.

use std::num::NonZeroU64;
use std::time::Duration;

use waypost_mcl::{Budget, LinkPolicy, Options, Priority};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Line, LinkNo, LinkSpec, SendSpec};

use crate::mesh::{Mesh, secs};

fn kbits(rate: u32) -> Line {
    Line { rate: f64::from(rate) * 125.0, ..Line::default() }
}

/// Sends messages from the site `a`.
fn send(mesh: &mut Mesh, to: &str, priority: Priority, count: usize, size: usize) -> Vec<Serial> {
    let mut options = Options::default();
    options.priority = Some(priority);
    let send_spec = SendSpec {
        to: to.parse().unwrap(),
        options,
        count,
        size,
        part_size: None,
        reply_size: 8,
        dedup: false,
    };
    mesh.world.send(mesh.node("a"), &send_spec)
}

#[test]
fn small_messages_overtake_a_parcel_in_flight() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(50));
    ["bulk", "small"].into_iter().for_each(|queue| mesh.consume("b", queue, 10));
    let bulk = send(&mut mesh, "bulk@b", Priority::Normal, 1, 500_000);
    mesh.world.run_for(secs(5));
    for priority in [Priority::VeryHigh, Priority::Normal] {
        let small = send(&mut mesh, "small@b", priority, 1, 100);
        mesh.world.run_for(secs(1));
        assert_eq!((mesh.delivered(&small), mesh.delivered(&bulk)), (1, 0));
    }
    // The body alone takes 80 s on this line.
    mesh.settles_within(85);
}

#[test]
fn receipt_overtakes_bulk() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(50));
    send(&mut mesh, "bulk@b", Priority::Normal, 1, 500_000);
    mesh.world.run_for(secs(5));
    mesh.send("b", "q@a", 1);
    mesh.world.run_for(secs(2));
    assert_eq!(mesh.status("b").outbox, 0);
}

#[test]
fn many_large_parcels_do_not_block_a_small_one() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(256));
    for queue in 0..30 {
        mesh.consume("b", &format!("q{queue}"), 10);
        send(&mut mesh, &format!("q{queue}@b"), Priority::Normal, 2, 60_000);
    }
    mesh.consume("b", "small", 10);
    mesh.world.run_for(secs(3));
    let small = send(&mut mesh, "small@b", Priority::Normal, 1, 100);
    mesh.world.run_for(secs(1));
    assert_eq!(mesh.delivered(&small), 1);
    mesh.settles_within(130);
}

#[test]
fn parcel_resumes_across_short_connections() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    mesh.consume("b", "q", 10);
    let message = send(&mut mesh, "q@b", Priority::Normal, 1, 300_000);
    for _ in 0..8 {
        mesh.open("a-b", kbits(256));
        mesh.world.run_for(Duration::from_millis(2500));
        mesh.cut("a-b");
        mesh.world.run_for(secs(30));
    }
    assert_eq!(mesh.delivered(&message), 1);
    let carried = used(&mesh, mesh.link("a-b"));
    assert!(carried < 400_000, "{carried} bytes");
}

/// Adds a named link, and brings it up.
fn add(mesh: &mut Mesh, [a, b]: [&str; 2], name: &str, cost: u32, policy: LinkPolicy) -> LinkNo {
    let policy = LinkPolicy { name: name.parse().ok(), ..policy };
    let link = mesh.world.add_link(LinkSpec { policy, ..LinkSpec::new([mesh.node(a), mesh.node(b)], cost) });
    mesh.world.open(link, [Line::default(); 2]);
    mesh.world.run_for(secs(5));
    link
}

fn urgent_only() -> LinkPolicy {
    LinkPolicy { min_priority: Priority::High, ..LinkPolicy::default() }
}

fn used(mesh: &Mesh, link: LinkNo) -> u64 {
    mesh.world.carried(link).iter().sum()
}

#[test]
fn cheapest_live_link_carries_all_traffic() {
    let mut mesh = Mesh::of("a-b");
    let satellite = add(&mut mesh, ["a", "b"], "satellite", 100, LinkPolicy::default());
    mesh.consume("b", "q", 100);
    for (wifi_is_up, by_satellite) in [(true, 0..1000), (false, 100_000..120_000), (true, 0..1000)] {
        if wifi_is_up {
            mesh.open("a-b", Line::default())
        } else {
            mesh.cut("a-b")
        }
        mesh.world.run_for(secs(5));
        let before = used(&mesh, satellite);
        mesh.send("a", "q@b", 100);
        mesh.settles_within(5);
        assert!(by_satellite.contains(&(used(&mesh, satellite) - before)), "with Wi-Fi: {wifi_is_up}");
    }
    assert_eq!(mesh.world.connected_spans(satellite).len(), 1);
}

#[test]
fn min_priority_blocks_aged_bulk_both_ways() {
    let mut mesh = Mesh::of("a-b");
    let satellite = add(&mut mesh, ["a", "b"], "satellite", 100, urgent_only());
    mesh.cut("a-b");
    ["a", "b"].into_iter().for_each(|site| mesh.consume(site, "q", 100));
    let bulk = [mesh.send("a", "q@b", 100), mesh.send("b", "q@a", 100)].concat();
    mesh.world.run_for(secs(3600));
    let urgent = send(&mut mesh, "q@b", Priority::High, 1, 100);
    mesh.world.run_for(secs(2));
    assert_eq!((mesh.delivered(&urgent), mesh.delivered(&bulk), mesh.status("a").outbox), (1, 0, 100));
    assert!(used(&mesh, satellite) < 10_000);
    assert!(mesh.trace("a", bulk[0]).why.contains("min_priority"));
    mesh.open("a-b", Line::default());
    mesh.settles_within(10);
}

#[test]
fn order_key_does_not_bypass_min_priority() {
    let mut mesh = Mesh::of("a-b");
    let satellite = add(&mut mesh, ["a", "b"], "satellite", 100, urgent_only());
    mesh.cut("a-b");
    mesh.consume("b", "q", 100);
    for (priority, count) in [(Priority::Low, 100), (Priority::VeryHigh, 1)] {
        mesh.send_with("a", "q@b", count, |it| {
            (it.priority, it.order_key) = (Some(priority), Some("k".into()))
        });
    }
    mesh.world.run_for(secs(60));
    assert!(used(&mesh, satellite) < 10_000);
    mesh.open("a-b", Line::default());
    mesh.settles_within(10);
}

#[test]
fn bulk_is_not_routed_toward_a_link_it_cannot_use() {
    let mut mesh = Mesh::of("a-teleport a-port port-ship");
    add(&mut mesh, ["ship", "teleport"], "satellite", 1, urgent_only());
    mesh.cut("port-ship");
    mesh.world.run_for(secs(60));
    mesh.consume("ship", "q", 100);
    let bulk = send(&mut mesh, "q@ship", Priority::Low, 50, 1000);
    let urgent = send(&mut mesh, "q@ship", Priority::High, 1, 100);
    mesh.world.run_for(secs(60));
    assert_eq!((mesh.delivered(&urgent), mesh.delivered(&bulk)), (1, 0));
    assert_eq!((mesh.status("port").in_transit, mesh.status("teleport").in_transit), (50, 0));
    mesh.open("port-ship", Line::default());
    mesh.settles_within(10);
}

#[test]
fn probes_and_receipts_ignore_min_priority() {
    let mut mesh = Mesh::of("a-b b-c");
    add(&mut mesh, ["a", "b"], "satellite", 100, urgent_only());
    mesh.cut("b-c");
    mesh.consume("c", "q", 100);
    send(&mut mesh, "q@c", Priority::Low, 10, 1000);
    mesh.world.run_for(secs(5));
    mesh.cut("a-b");
    // The receipt is lost with the relay's disk, so only a probe can get another.
    mesh.world.crash(mesh.node("a"));
    mesh.open("b-c", Line::default());
    mesh.world.run_for(secs(5));
    mesh.world.restore(mesh.node("b"), &Default::default());
    mesh.run_only(&["a", "b", "c"]);
    mesh.settles_within(60);
}

#[test]
fn rate_limit_applies_at_both_ends() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    let link = add(
        &mut mesh,
        ["a", "b"],
        "cell",
        1,
        LinkPolicy { rate: NonZeroU64::new(6250), ..Default::default() },
    );
    mesh.send("a", "q@b", 1000);
    mesh.send("b", "q@a", 1000);
    mesh.world.run_for(secs(100));
    for sent in mesh.world.carried(link) {
        assert!((600_000..630_000).contains(&sent), "{sent} bytes");
    }
}

#[test]
fn budget_survives_crashes_and_clock_jumps_then_renews() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    let budget = NonZeroU64::new(500_000).map(|bytes| Budget { bytes, period: secs(86_400) });
    let link = add(&mut mesh, ["a", "b"], "cell", 1, LinkPolicy { budget, ..Default::default() });
    ["a", "b"].into_iter().for_each(|site| mesh.consume(site, "q", 100));
    mesh.send("a", "q@b", 350);
    mesh.send("b", "q@a", 350);
    mesh.world.run_for(secs(60));
    let spent = used(&mesh, link);
    assert!((500_000..600_000).contains(&spent), "{spent} bytes");
    assert!(!mesh.world.core(mesh.node("a")).unwrap().routes()[0].up);

    mesh.world.step_clock(mesh.node("a"), 400 * 86_400);
    mesh.run_only(&["a", "b"]);
    mesh.world.run_for(secs(80_000));
    assert_eq!(used(&mesh, link), spent);
    let status = mesh.world.core(mesh.node("a")).unwrap().links().pop().unwrap();
    assert_eq!(status.why.as_deref(), Some("its budget is used up"));
    assert!(status.days[0].by_priority[Priority::Normal.level()] > 450_000, "{status:?}");
    mesh.settles_within(10_000);
}
