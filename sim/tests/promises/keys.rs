//! Tests of which key a message is encrypted for, when keys arrive late or change.

use waypost_mcl::State;
use waypost_mcl::access::Revocation;
use waypost_sim::world::{Command, Line, LinkSpec};

use crate::mesh::{Mesh, secs};

/// For each parcel of messages that `to` has received from `from`, the generation of the key that can read it.
fn generations(mesh: &Mesh, from: &str, to: &str) -> Vec<u8> {
    let arrivals =
        mesh.world.trace().iter().filter(|line| line.contains(&format!(" {to:<6}   from {from}:")));
    arrivals.filter_map(|line| line.split_once("encrypted for ")?.1[..2].parse().ok()).collect()
}

#[test]
fn key_is_asked_for_although_the_two_ends_are_never_up_together() {
    let mut mesh =
        Mesh::with("shop-relay", |spec| spec.settings.default_route = Some("relay".parse().unwrap()));
    let order = mesh.send("shop", "orders@hq", 1)[0];
    mesh.world.run_for(secs(60));
    let trace = mesh.trace("shop", order);
    assert!(trace.state == State::Waiting && trace.why.contains("key of hq") && trace.encrypted, "{trace:?}");
    assert_eq!(mesh.status("relay").in_transit, 0);

    mesh.world.crash(mesh.node("shop"));
    mesh.add_site("hq", |_| {});
    let link = mesh.world.add_link(LinkSpec::new([mesh.node("hq"), mesh.node("relay")], 1));
    mesh.world.open(link, [Line::default(); 2]);
    for sites in [["relay", "hq"], ["shop", "relay"], ["relay", "hq"]] {
        mesh.run_only(&sites);
    }
    assert_eq!(mesh.status("hq").queues.iter().map(|queue| queue.ready).sum::<u64>(), 1);
}

#[test]
fn waiting_messages_leave_only_for_the_key_that_replaces_another() {
    let mut mesh = Mesh::of("hq-relay shop-relay");
    mesh.world.keep_trace();
    mesh.cut("hq-relay");
    let mut sent = mesh.send("hq", "orders@shop", 3);
    sent.push(mesh.send_file("hq", "orders@shop", 5, |_| {}));
    // The origin hears of the replacement only from the relay, on the very link on which its backlog is to leave.
    let revocation =
        Revocation { name: "shop".parse().unwrap(), below: 1, replaced: true, spared: Vec::new() };
    mesh.world.command(mesh.node("relay"), Command::Revoke(revocation));
    mesh.world.run_for(secs(10));
    mesh.open("hq-relay", Line::default());
    mesh.world.run_for(secs(60));
    assert_eq!(generations(&mesh, "hq", "relay"), [0; 0]);

    mesh.world.replace_key(mesh.node("shop"));
    mesh.settles_within(120);
    assert_eq!((mesh.delivered(&sent), generations(&mesh, "hq", "relay")), (4, vec![1; 7]));
}
