//! Tests `export` and `import`, which carry messages on a stick between sites that have no link.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Mesh, Site, random_bytes, wait_until};

/// Starts hq, and a ship that has never had a link.
fn unlinked_sites() -> (Mesh, Site, Site) {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join("ship", &[]);
    fs::write(ship.dir.join("waypost.toml"), "").unwrap();
    [&mut hq, &mut ship].into_iter().for_each(Site::start);
    (mesh, hq, ship)
}

impl Site {
    #[track_caller]
    fn export(&self, to: &Self) -> PathBuf {
        let stick = self.scratch("stick");
        let _ = fs::remove_file(&stick);
        self.command(&format!("export --for {}", to.name)).arg(&stick).ok();
        stick
    }

    #[track_caller]
    fn carry_to(&self, to: &Self) {
        to.command("import").arg(self.export(to)).ok();
    }

    /// Carries sticks in both directions until `done`. One round may not be enough, because a receipt can be created a
    /// moment after its parcel is imported.
    #[track_caller]
    fn shuttle_until(&self, other: &Self, what: &str, done: impl Fn() -> bool) {
        wait_until(what, || {
            self.carry_to(other);
            other.carry_to(self);
            done()
        });
    }
}

#[test]
fn messages_files_replies_and_receipts_arrive_once_by_stick() {
    let (_mesh, mut hq, mut ship) = unlinked_sites();
    let survey = random_bytes(0, 20 << 20);
    ship.send_numbered("orders@hq", 0..5000);
    ship.send_file("files@hq", "survey", &survey);
    let request = ship.ok("call prices@hq crates --async");

    let stick = ship.export(&hq);
    ship.crash();
    assert_eq!(ship.count("outbox"), 5002, "the export removed messages from the outbox");
    hq.command("import").arg(&stick).ok();
    hq.crash();
    hq.recv_numbered("orders", 0..5000);
    hq.recv_file("files", &survey);
    hq.ok("serve prices --timeout 0s -- tr a-z A-Z");
    hq.command("import").arg(&stick).ok();

    hq.shuttle_until(&ship, "both outboxes are empty", || hq.count("outbox") + ship.count("outbox") == 0);
    assert_eq!(ship.ok(&format!("poll {request}")), "CRATES");
    ["orders", "files", "prices"].into_iter().for_each(|queue| hq.assert_empty(queue));
}

#[test]
fn stick_adds_its_sites_to_the_map_of_the_whole_mesh() {
    let (mesh, hq, ship) = unlinked_sites();
    let mut shop = mesh.join("shop", &[&hq]);
    shop.start();
    shop.ok("subscription add news --queue inbox");
    shop.wait_for_path(&["hq"]);
    shop.send_numbered("mail@ship", 0..100);
    ship.send_numbered("mail@shop", 0..100);

    let settled = || [&ship, &hq, &shop].iter().all(|it| it.count("outbox") + it.count("in_transit") == 0);
    ship.shuttle_until(&hq, "no site stores a message", settled);
    [&ship, &shop].into_iter().for_each(|site| site.recv_numbered("mail", 0..100));
    ship.ok("publish news landfall");
    ship.carry_to(&hq);
    assert_eq!(shop.ok("recv inbox"), "landfall");
}

#[test]
fn stick_is_encrypted_and_damage_loses_nothing() {
    let (_mesh, hq, ship) = unlinked_sites();
    let secret = random_bytes(0, 900 << 10);
    (0..3).for_each(|_| drop(ship.command("send payments@hq").stdin(&secret).ok()));
    let stick = ship.export(&hq);
    let whole = fs::read(&stick).unwrap();
    for known in [&secret[..16], b"payments"] {
        assert_eq!(memchr::memmem::find(&whole, known), None);
    }
    Mesh::single().command("import").arg(&stick).fails(1, "another mesh");
    ship.command("import").arg(&stick).fails(1, "is for site \"hq\"");
    ship.command("export --for hq").arg(&stick).fails(1, "exists");
    ship.command("export --for ship").arg(ship.scratch("own")).fails(1, "another site");
    hq.command("import").arg(hq.dir.join("waypost.toml")).fails(1, "not a file from `waypost export`");

    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (damaged, ready) in [(&whole[..whole.len() / 2], 1), (&flipped, 1)] {
        fs::write(&stick, damaged).unwrap();
        hq.command("import").arg(&stick).fails(1, "is damaged");
        assert_eq!(hq.ready("payments"), ready);
    }
    ship.carry_to(&hq);
    hq.wait_for_ready("payments", 3);
}
