//! Checks the two promises to the users of release 0.1.0, against a binary of that release: their programs keep working, and what
//! they stored opens whole.
//!
//! `.ci/run upgrade` builds that release from this repository's history, and runs these tests. They need its binary in
//! `WAYPOST_PREVIOUS`, with the client's examples beside it.

#[path = "../mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;
mod manual;
mod mixed;
mod rolling;
mod stored;

use harness::{Mesh, Site};

/// Has a site use release 0.1.0 for its commands, and for its agent from the next start.
fn downgrade(site: &mut Site) {
    site.program =
        std::env::var_os("WAYPOST_PREVIOUS").expect("WAYPOST_PREVIOUS must name a binary of 0.1.0").into();
}

/// Has a site use this release for its commands, and for its agent from the next start.
fn install(site: &mut Site) {
    site.program = env!("CARGO_BIN_EXE_waypost").into();
}

fn upgrade(site: &mut Site) {
    site.stop();
    install(site);
    site.start();
}

/// Makes a chain of hq, a relay and a shop, of which the `old` ones run release 0.1.0. No site is started.
fn chain(old: &[&str]) -> [Site; 3] {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let relay = mesh.join("relay", &[&hq]);
    let shop = mesh.join("shop", &[&relay]);
    let mut sites = [hq, relay, shop];
    sites.iter_mut().filter(|site| old.contains(&&*site.name)).for_each(downgrade);
    sites
}

/// As [`chain`], but release 0.1.0 also writes every key, invitation and config.
fn old_chain() -> [Site; 3] {
    let mesh = Mesh::new();
    let mut sites = ["hq", "relay", "shop"].map(|name| mesh.blank(name));
    sites.iter_mut().for_each(downgrade);
    let hq = &sites[0];
    hq.ok(&format!("init --site hq --listen {}", hq.address()));
    for [peer, site] in sites.array_windows() {
        hq.command(&format!("invite {} --peer {} --out", site.name, peer.address()))
            .arg(site.invitation())
            .ok();
        site.join();
    }
    sites
}
