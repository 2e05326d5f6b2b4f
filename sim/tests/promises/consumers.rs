//! Consumers that crash, hang or search a large queue.

use waypost_agent::core::MAX_ATTEMPTS;
use waypost_sim::world::Habit;

use crate::mesh::{Mesh, secs};

#[test]
fn only_the_message_in_hand_pays_for_the_deaths_of_its_consumer_and_its_agent() {
    let mut mesh = Mesh::of("shop-hq");
    let hq = mesh.node("hq");
    mesh.world.consume(hq, &"work".parse().unwrap(), Habit { work: secs(7200), ..Habit::default() });
    mesh.send("shop", "work@hq", 200);
    for round in 0..MAX_ATTEMPTS + 10 {
        mesh.world.run_for(secs(70));
        assert_eq!(mesh.status("hq").queues[0].ready, 0, "all of them are prefetched");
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
    mesh.keeps_its_promises();
}
