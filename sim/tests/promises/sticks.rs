//! Tests of sites that exchange only sticks. Every promise is kept even if sticks are lost, damaged or read twice.

use waypost_mcl::ReplyTo;
use waypost_sim::world::{Backup, SiteSpec, StickNo};

use crate::mesh::{Mesh, secs};

/// A mesh with two linked sites, and a ship that has never had a link. One stick has gone each way between `hq` and the
/// ship.
fn with_ship(adjust: impl Fn(&mut SiteSpec)) -> Mesh {
    let adjust = |site: &mut SiteSpec| {
        site.settings.limits.page_bytes = 5000;
        site.settings.limits.parcel_bytes = 2000;
        adjust(site);
    };
    let mut mesh = Mesh::with("shop-hq", adjust);
    mesh.add_site("ship", adjust);
    round_trip(&mut mesh);
    mesh
}

fn write(mesh: &mut Mesh, from: &str, to: &str) -> StickNo {
    mesh.world.run_for(secs(10));
    let stick = mesh.world.export(mesh.node(from), &to.parse().unwrap());
    mesh.world.run_for(secs(10));
    stick
}

fn read(mesh: &mut Mesh, stick: StickNo, legible: impl FnMut(usize) -> bool) {
    mesh.world.import(mesh.node(mesh.world.stick(stick).site.as_str()), stick, legible);
    mesh.world.run_for(secs(10));
}

fn round_trip(mesh: &mut Mesh) {
    for (from, to) in [("hq", "ship"), ("ship", "hq")] {
        let stick = write(mesh, from, to);
        read(mesh, stick, |_| true);
    }
}

/// Carries sticks both ways `round_trips` times, and asserts that every message has then arrived and been deleted.
#[track_caller]
fn is_done_after(mesh: &mut Mesh, round_trips: usize) {
    (0..round_trips).for_each(|_| round_trip(mesh));
    mesh.assert_promises_kept();
    let left = ["shop", "hq", "ship"].map(|site| mesh.status(site)).map(|it| (it.outbox, it.stored_bytes));
    assert_eq!(left, [(0, 0); 3]);
}

#[test]
fn sticks_may_be_damaged_repeated_and_late() {
    let mut mesh = with_ship(|_| {});
    let (messages, file) =
        (mesh.send("ship", "orders@hq", 40), mesh.send_file("ship", "files@hq", 100, |_| {}));
    let [late, damaged] = [(); 2].map(|()| write(&mut mesh, "ship", "hq"));
    read(&mut mesh, damaged, |page| page % 3 != 1);
    assert!(mesh.delivered(&messages) < 40 && mesh.delivered(&[file]) == 0);
    read(&mut mesh, damaged, |page| page % 3 != 0);
    assert_eq!((mesh.delivered(&messages), mesh.world.ledger().entry(file).parts_read), (40, 100));
    assert_eq!(mesh.status("ship").outbox, 41, "only a receipt clears the outbox");
    is_done_after(&mut mesh, 1);
    read(&mut mesh, late, |_| true);
    is_done_after(&mut mesh, 0);
}

#[test]
fn requests_are_relayed_beyond_the_stick() {
    let mut mesh = with_ship(|_| {});
    for (from, to) in [("shop", "orders@ship"), ("ship", "orders@shop")] {
        mesh.send_with(from, to, 5, |options| options.reply_to = Some(ReplyTo::Caller));
        mesh.send_file(from, to, 100, |options| options.reply_to = Some(ReplyTo::Caller));
    }
    (0..3).for_each(|_| round_trip(&mut mesh));
    mesh.assert_promises_kept();
    assert_eq!(mesh.world.ledger().entries().filter(|(_, entry)| entry.answered.is_some()).count(), 12);
    assert_eq!(["shop", "ship"].map(|site| mesh.status(site).outbox), [0, 0]);
}

#[test]
fn wiped_ship_receives_again() {
    for from in ["hq", "shop"] {
        let mut mesh = with_ship(|_| {});
        mesh.send(from, "orders@ship", 10);
        is_done_after(&mut mesh, 1);
        mesh.send(from, "orders@ship", 10);
        mesh.world.run_for(secs(10));
        mesh.world.restore(mesh.node("ship"), &Backup::default());
        mesh.world.start(mesh.node("ship"));
        mesh.send(from, "orders@ship", 10);
        is_done_after(&mut mesh, 3);
    }
}

#[test]
fn file_reaches_ship_through_smaller_relay() {
    let mut mesh =
        with_ship(|site| site.settings.max_bytes = if site.name.as_str() == "hq" { 60_000 } else { 1 << 30 });
    let file = mesh.send_file("shop", "files@ship", 100, |_| {});
    is_done_after(&mut mesh, 8);
    assert_eq!(mesh.world.ledger().entry(file).parts_read, 100);
}

#[test]
fn stick_with_outdated_map_is_harmless() {
    let mut mesh = with_ship(|_| {});
    let old = write(&mut mesh, "hq", "ship");
    mesh.cut("shop-hq");
    round_trip(&mut mesh);
    read(&mut mesh, old, |_| true);
    mesh.send("hq", "orders@ship", 1);
    is_done_after(&mut mesh, 1);
}
