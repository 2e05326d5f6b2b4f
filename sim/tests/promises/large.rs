//! Tests of large bodies: each arrives whole and once, or fails with a reason, and leaves nothing stored.

use waypost_mcl::{Options, Priority};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Backup, Command};

use crate::delivery::SLOW;
use crate::mesh::{Mesh, secs};

/// A mesh with a file of 200,000 bytes, about a quarter of which has crossed a slow link to `hq`.
fn under_way(to: &str, adjust: impl Fn(&mut Options)) -> (Mesh, Serial) {
    let mut mesh = Mesh::with("shop-relay relay-hq", |site| {
        site.settings.limits.parts_in_custody = 4;
        site.settings.limits.link_window_bytes = 4000;
    });
    mesh.subscribe("hq", "files", "surveys", None);
    mesh.open("shop-relay", SLOW);
    mesh.world.run_for(secs(5));
    let file = mesh.send_file("shop", to, 200, adjust);
    mesh.world.run_for(secs(2));
    assert_eq!((mesh.status("hq").arriving, mesh.delivered(&[file])), (1, 0));
    (mesh, file)
}

#[track_caller]
fn leaves_nothing(mut mesh: Mesh) {
    mesh.settles_within(120);
    assert_eq!(["shop", "relay", "hq"].map(|site| mesh.status(site).stored_bytes), [0; 3]);
}

#[test]
fn file_survives_power_loss_at_any_site() {
    for site in ["shop", "relay", "hq"] {
        let (mut mesh, file) = under_way("files@hq", |_| {});
        mesh.world.crash(mesh.node(site));
        mesh.world.start(mesh.node(site));
        mesh.settles_within(120);
        assert_eq!(mesh.world.ledger().entry(file).parts_read, 200);
        leaves_nothing(mesh);
    }
}

#[test]
fn parts_are_resent_to_wiped_destination() {
    let (mut mesh, file) = under_way("files@hq", |_| {});
    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.world.start(mesh.node("hq"));
    mesh.settles_within(120);
    assert_eq!(mesh.world.ledger().entry(file).parts_read, 200);
    leaves_nothing(mesh);
}

#[test]
fn partial_file_is_dropped_after_origin_wipe() {
    let (mut mesh, _) = under_way("files@hq", |_| {});
    mesh.world.restore(mesh.node("shop"), &Backup::default());
    mesh.world.start(mesh.node("shop"));
    leaves_nothing(mesh);
}

#[test]
fn only_urgent_message_with_another_key_overtakes_file() {
    let (mut mesh, file) = under_way("files@hq", |options| options.order_key = Some("k".into()));
    let urgent = |key: &'static str| {
        move |options: &mut Options| {
            (options.priority, options.order_key) = (Some(Priority::High), Some(key.into()))
        }
    };
    let plain = mesh.send("shop", "files@hq", 1);
    let [free, bound] = ["l", "k"].map(|key| mesh.send_with("shop", "files@hq", 1, urgent(key)));
    mesh.world.run_for(secs(1));
    assert_eq!([&free[..], &plain, &bound, &[file]].map(|messages| mesh.delivered(messages)), [1, 0, 0, 0]);
    leaves_nothing(mesh);
}

#[test]
fn file_can_be_cancelled_half_way() {
    let (mut mesh, file) = under_way("files@hq", |_| {});
    mesh.world.command(mesh.node("shop"), Command::Cancel(file));
    mesh.settles_within(120);
    assert_eq!(mesh.delivered(&[file]), 0);
    leaves_nothing(mesh);
}

#[test]
fn superseded_partial_value_does_not_block_the_next() {
    let supersede = |options: &mut Options| options.supersede = true;
    let (mut mesh, old) = under_way("surveys", supersede);
    let new = mesh.send_file("shop", "surveys", 3, supersede);
    mesh.settles_within(120);
    assert_eq!([old, new].map(|file| mesh.receivers(file).len()), [0, 1]);
    leaves_nothing(mesh);
}

#[test]
fn file_passes_small_relay_but_fails_at_small_destination() {
    let mut mesh = Mesh::with("shop-kiosk kiosk-hq", |site| {
        site.settings.max_bytes = if site.name.as_str() == "kiosk" { 20_000 } else { 1 << 30 }
    });
    let files = ["files@hq", "files@kiosk"].map(|to| mesh.send_file("shop", to, 200, |_| {}));
    mesh.settles_within(120);
    let entries = files.map(|file| mesh.world.ledger().entry(file));
    assert_eq!(entries.map(|entry| (entry.parts_read, entry.dead)), [(200, false), (0, true)]);
}

#[test]
fn upload_survives_an_hour_of_downtime() {
    let mut mesh = Mesh::with("shop-hq", |site| site.synchronised = true);
    let file = mesh.send_file("shop", "files@hq", 200, |_| {});
    mesh.world.run_for(secs(1) / 50);
    assert!(mesh.status("shop").stored_bytes > 0 && mesh.world.ledger().entry(file).accepted.is_none());
    mesh.world.crash(mesh.node("shop"));
    mesh.world.run_for(secs(3600));
    mesh.world.start(mesh.node("shop"));
    mesh.settles_within(120);
    assert_eq!(mesh.world.ledger().entry(file).parts_read, 200);
}

#[test]
fn uploads_are_not_confused_after_a_wipe() {
    let step = secs(1) / 2000;
    for (apart, until_wiped) in (0..6).flat_map(|apart| (0..6).map(move |until| (apart, until))) {
        let mut mesh = Mesh::of("shop-hq");
        for steps in [apart, until_wiped] {
            mesh.send_file("shop", "files@hq", 1, |_| {});
            mesh.world.run_for(step * steps);
        }
        mesh.world.restore(mesh.node("shop"), &Backup::default());
        mesh.world.start(mesh.node("shop"));
        mesh.settles_within(120);
    }
}
