//! Tests of what a site does after its next hop has had no space for a parcel.

use waypost_mcl::State;
use waypost_sim::world::{Command, Line, LinkSpec};

use crate::mesh::{Mesh, secs};

/// Builds a mesh in which the site `full` has no space left, until its queue `filler` gets a consumer.
fn with_full_site(links: &str) -> Mesh {
    let mut mesh = Mesh::with(links, |site| {
        if site.name.as_str() == "full" {
            site.settings.max_bytes = 20_000;
        }
    });
    mesh.consume("full", "filler", 0);
    for _ in 0..30 {
        mesh.send("full", "filler@full", 1);
        mesh.world.run_for(secs(1));
    }
    mesh
}

fn delayed(seconds: u64) -> Line {
    Line { delay: secs(seconds), ..Line::default() }
}

#[test]
fn refused_message_can_be_cancelled_while_its_destination_is_full() {
    let mut mesh = with_full_site("shop-full");
    let message = mesh.send("shop", "filler@full", 1)[0];
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.status("shop").outbox, 1);

    mesh.world.command(mesh.node("shop"), Command::Cancel(message));
    mesh.world.run_for(secs(10));
    assert_eq!((mesh.trace("shop", message).state, mesh.status("shop").outbox), (State::Cancelled, 0));
}

#[test]
fn refusals_by_one_next_hop_do_not_slow_the_next() {
    let mut mesh = with_full_site("shop-full full-hq shop-relay relay-hq");
    mesh.open("shop-relay", delayed(1));
    mesh.open("full-hq", delayed(1));
    for _ in 0..60 {
        mesh.send("shop", "orders@hq", 1);
        mesh.world.run_for(secs(1) / 20);
    }
    let backlog = |mesh: &mut Mesh| mesh.world.core(mesh.node("shop")).unwrap().backlog();
    assert!(backlog(&mut mesh) > 0);

    // The relay takes every parcel in a single round trip.
    mesh.cut("shop-full");
    mesh.world.run_for(secs(3));
    assert_eq!(backlog(&mut mesh), 0);
}

#[test]
fn parcels_that_were_refused_on_two_links_leave_when_there_is_space() {
    for quarters in 0..40 {
        let mut mesh = with_full_site("a-b shop-full");
        mesh.open("shop-full", delayed(1));
        let cheaper = mesh.world.add_link(LinkSpec::new([mesh.node("shop"), mesh.node("full")], 1));
        mesh.world.open(cheaper, [delayed(2); 2]);
        // In some of the runs, the cheaper link comes up between the two messages.
        mesh.world.run_for(secs(quarters) / 4 + secs(4));
        let mut sent = mesh.send("shop", "filler@full", 1);
        mesh.world.run_for(secs(1));
        sent.extend(mesh.send("shop", "filler@full", 1));
        mesh.world.run_for(secs(10));

        mesh.consume("full", "filler", 100);
        mesh.world.run_for(secs(20));
        assert_eq!(mesh.delivered(&sent), 2, "after {quarters} quarters of a second");
    }
}
