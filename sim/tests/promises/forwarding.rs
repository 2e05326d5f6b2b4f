//! Tests of cut-through forwarding: a relay writes a parcel to disk only if the next hop does not take custody
//! promptly.

use std::time::Duration;

use waypost_sim::world::{Cut, Line};

use crate::mesh::{Mesh, secs};

/// Sends one message. Returns how many commits each site has requested by the time it is delivered.
fn commits_until_delivery(mesh: &mut Mesh, sites: &[String]) -> Vec<u64> {
    let commits = |mesh: &Mesh| Vec::from_iter(sites.iter().map(|site| mesh.world.commits(mesh.node(site))));
    let before = commits(mesh);
    let message = mesh.send(&sites[0], &format!("orders@{}", sites[sites.len() - 1]), 1);
    while mesh.delivered(&message) == 0 {
        mesh.world.run_until(mesh.world.next_event().unwrap());
    }
    commits(mesh).into_iter().zip(before).map(|(after, before)| after - before).collect()
}

#[test]
fn live_path_of_any_length_costs_two_commits() {
    for length in [3, 5, 8] {
        let sites: Vec<_> = (0..length).map(|site| format!("s{site}")).collect();
        let mut mesh = Mesh::of(&Vec::from_iter(sites.windows(2).map(|pair| pair.join("-"))).join(" "));
        let relays = |mesh: &Mesh| {
            Vec::from_iter(sites[1..length - 1].iter().map(|site| mesh.world.commits(mesh.node(site))))
        };
        mesh.send("s0", &format!("orders@s{}", length - 1), 1);
        mesh.world.run_for(secs(2));
        let before = relays(&mesh);
        for _ in 0..10 {
            let commits = commits_until_delivery(&mut mesh, &sites);
            assert_eq!((commits[0], commits.iter().sum()), (1, 2), "{commits:?}");
            // Writes that nobody waits for are committed within a second.
            mesh.world.run_for(secs(2));
        }
        assert_eq!(relays(&mesh), before, "a path of {length}");
    }
}

#[test]
fn relay_commits_when_next_hop_is_slow_or_down() {
    let faults: [fn(&mut Mesh); 3] = [
        |mesh| mesh.open("b-c", Line { delay: secs(2), ..Line::default() }),
        |mesh| mesh.world.cut(mesh.link("b-c"), Cut::Silent),
        |mesh| mesh.cut("b-c"),
    ];
    for fault in faults {
        let mut mesh = Mesh::of("a-b b-c");
        fault(&mut mesh);
        let message = mesh.send("a", "orders@c", 1);
        mesh.world.run_for(Duration::from_millis(300));
        assert_eq!(mesh.world.core(mesh.node("a")).unwrap().backlog(), 0, "b has taken custody");
        assert_eq!(mesh.delivered(&message), 0);
        // The origin is now off, so the message can only come from the relay's disk.
        mesh.run_only(&["b"]);
        mesh.open("b-c", Line::default());
        mesh.run_only(&["b", "c"]);
        assert_eq!(mesh.delivered(&message), 1);
    }
}
