//! Tests of how attempts are counted when consumers and their agents crash.

use waypost_core::MAX_ATTEMPTS;
use waypost_sim::world::Behaviour;

use crate::mesh::{Mesh, secs};

#[test]
fn crashes_cost_attempts_only_for_the_oldest_message() {
    let mut mesh = Mesh::of("shop-hq");
    let hq = mesh.node("hq");
    mesh.world.consume(hq, &"work".parse().unwrap(), Behaviour { work: secs(7200), ..Behaviour::default() });
    mesh.send("shop", "work@hq", 200);
    for round in 0..MAX_ATTEMPTS + 10 {
        mesh.world.run_for(secs(70));
        assert_eq!(mesh.status("hq").queues[0].ready, 0, "every message is prefetched");
        mesh.world.interrupt_app(hq, true);
        if round % 5 == 0 {
            mesh.world.run_for(secs(70));
            mesh.world.crash(hq);
            mesh.world.start(hq);
        }
    }
    mesh.consume("hq", "work", 1024);
    mesh.settles_within(8000);
    assert_eq!(mesh.status("hq").dead, 1);
    mesh.assert_promises_kept();
}
