//! Tests of what a site does after its next hop has had no space for a parcel.

use waypost_mcl::{LinkPolicy, State};
use waypost_sim::world::{Command, Line, LinkSpec};

use crate::mesh::{Mesh, secs};

/// Builds a mesh in which the site `full` has no space left, until its queue `filler` gets a consumer.
fn with_full_site(links: &str) -> Mesh {
    let mut mesh = Mesh::with(links, |site| {
        if site.name.as_str() == "full" {
            (site.settings.max_bytes, site.settings.limits.reserve_bytes) = (20_000, 100_000);
        }
    });
    mesh.consume("full", "filler", 0);
    for _ in 0..30 {
        mesh.send("full", "filler@full", 1);
        mesh.world.run_for(secs(1));
    }
    mesh
}

/// Sends `full` one message for each of many queues, until it refuses the last. Returns the names of the queues.
fn use_up_space(mesh: &mut Mesh) -> Vec<String> {
    let mut queues = Vec::new();
    while mesh.status("shop").outbox == 0 {
        let queue = format!("stalled-{}", queues.len());
        mesh.consume("full", &queue, 0);
        mesh.send("shop", &format!("{queue}@full"), 1);
        mesh.world.run_for(secs(10));
        queues.push(queue);
    }
    queues
}

fn delayed(seconds: u64) -> Line {
    Line { delay: secs(seconds), ..Line::default() }
}

#[test]
fn refused_message_can_be_cancelled_while_its_destination_is_full() {
    let mut mesh = with_full_site("shop-relay relay-full");
    use_up_space(&mut mesh);
    let message = mesh.send("shop", "orders@full", 1)[0];
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.status("shop").outbox, 2);

    mesh.world.command(mesh.node("shop"), Command::Cancel(message));
    mesh.world.run_for(secs(10));
    assert_eq!((mesh.trace("shop", message).state, mesh.status("shop").outbox), (State::Cancelled, 1));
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
        let stalled = use_up_space(&mut mesh);
        mesh.open("shop-full", delayed(1));
        let policy = LinkPolicy { name: "cheaper".parse().ok(), ..LinkPolicy::default() };
        let ends = [mesh.node("shop"), mesh.node("full")];
        let cheaper = mesh.world.add_link(LinkSpec { policy, ..LinkSpec::new(ends, 1) });
        mesh.world.open(cheaper, [delayed(2); 2]);
        // In some of the runs, the cheaper link comes up between the two messages.
        mesh.world.run_for(secs(quarters) / 4);
        let mut sent = mesh.send("shop", "orders@full", 1);
        mesh.world.run_for(secs(1));
        sent.extend(mesh.send("shop", "orders@full", 1));
        mesh.world.run_for(secs(10));

        // This leaves space only for a parcel that can enter its queue at once, which the second cannot.
        stalled.iter().rev().take(3).for_each(|queue| mesh.consume("full", queue, 1));
        mesh.world.run_for(secs(20));
        assert_eq!(mesh.delivered(&sent), 2, "after {quarters} quarters of a second");
    }
}
