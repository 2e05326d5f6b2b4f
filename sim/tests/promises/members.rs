//! Tests of membership changes: revoked and replaced keys, cloned sites, and drained relays.

use waypost_mcl::access::Revocation;
use waypost_sim::world::{Command, Line, LinkSpec, SiteSpec};

use crate::mesh::{Mesh, secs};

fn revoke(mesh: &mut Mesh, at: &str, name: &str, replaced: bool) {
    let revocation = Revocation { name: name.parse().unwrap(), below: 1, replaced, spared: Vec::new() };
    mesh.world.command(mesh.node(at), Command::Revoke(revocation));
    mesh.world.run_for(secs(10));
}

fn peers(mesh: &mut Mesh, site: &str) -> Vec<String> {
    mesh.status(site).peers.iter().filter(|peer| peer.up).map(|peer| peer.site.to_string()).collect()
}

#[test]
fn revocation_is_stored_and_forwarded() {
    let mut mesh = Mesh::of("hq-a a-b stolen-b");
    mesh.run_only(&["hq"]);
    revoke(&mut mesh, "hq", "stolen", false);
    mesh.run_only(&["b", "stolen"]);
    assert_eq!(peers(&mut mesh, "b"), ["stolen"]);
    for sites in [["hq", "a"], ["a", "b"], ["b", "stolen"]] {
        mesh.run_only(&sites);
    }
    assert_eq!(peers(&mut mesh, "b"), [""; 0]);
}

#[test]
fn replacement_site_gets_waiting_messages() {
    let mut mesh = Mesh::of("hq-relay shop-relay");
    mesh.world.crash(mesh.node("shop"));
    let orders = mesh.send("hq", "orders@shop", 50);
    revoke(&mut mesh, "hq", "shop", true);

    let new = mesh.world.add_site(SiteSpec { generation: 1, ..SiteSpec::new("shop".parse().unwrap()) });
    let link = mesh.world.add_link(LinkSpec::new([new, mesh.node("relay")], 1));
    mesh.world.open(link, [Line::default(); 2]);
    mesh.world.consume(new, &"orders".parse().unwrap(), Default::default());
    mesh.world.start(mesh.node("shop"));
    mesh.world.run_for(secs(120));
    assert_eq!((mesh.delivered(&orders), mesh.status("hq").outbox), (50, 0));
    assert_eq!(peers(&mut mesh, "shop"), [""; 0]);
}

#[test]
fn clone_is_reported_and_mesh_goes_quiet() {
    for neighbour in ["a", "b"] {
        let mut mesh = Mesh::of("shop-a a-b");
        let clone = mesh.world.clone_site(mesh.node("shop"));
        let link = mesh.world.add_link(LinkSpec::new([clone, mesh.node(neighbour)], 1));
        mesh.world.open(link, [Line::default(); 2]);
        mesh.world.run_for(secs(300));
        for site in ["shop", "a", "b"] {
            assert_eq!(mesh.status(site).clones, ["shop".parse().unwrap()], "at {site}");
        }
        let before = mesh.bytes("a-b");
        mesh.world.run_for(secs(600));
        assert_eq!(mesh.bytes("a-b"), before);
    }
}

#[test]
fn drained_relay_forwards_its_backlog_and_is_avoided() {
    let mut mesh = Mesh::of("shop-old old-hq shop-new new-hq");
    mesh.world.keep_hops();
    mesh.consume("hq", "orders", 8);
    mesh.run_only(&["shop", "old"]);
    let held = mesh.send("shop", "orders@hq", 20);
    mesh.world.run_for(secs(10));
    mesh.world.command(mesh.node("old"), Command::Drain(true));
    mesh.world.run_for(secs(1));
    mesh.run_only(&["old", "hq"]);
    assert_eq!(mesh.delivered(&held), 20);

    mesh.run_only(&["shop", "old", "new", "hq"]);
    let later = mesh.send("shop", "orders@hq", 1)[0];
    mesh.settles_within(60);
    assert_eq!(mesh.crossings(later), ["new>hq", "shop>new"]);
}
