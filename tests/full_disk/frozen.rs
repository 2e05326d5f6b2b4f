//! Tests a site on a frozen file system, where every write blocks as it does when a disk hangs.

use std::path::Path;

use crate::harness::{Invocation, Mesh, wait_until};
use crate::volume::Volume;

/// A frozen file system, which is thawed on drop. Until then, a process that writes to it cannot even be killed.
struct Frozen<'a>(&'a Path);

impl<'a> Frozen<'a> {
    fn new(path: &'a Path) -> Self {
        Invocation::of("/usr/sbin/fsfreeze").arg("--freeze").arg(path).ok();
        Self(path)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        Invocation::of("/usr/sbin/fsfreeze").arg("--unfreeze").arg(self.0).run();
    }
}

#[test]
fn site_on_a_frozen_disk_keeps_its_links_and_reports_the_stall() {
    let (volume, mut mesh) = (Volume::ext4(), Mesh::new());
    let mut hq = mesh.found("hq");
    let mut shop = volume.site(&mesh, &hq);
    hq.start();
    shop.start();
    hq.ok("send orders@shop first --ack delivered");

    let frozen = Frozen::new(&volume.path);
    let id = hq.ok("send orders@shop second");
    // The purge makes the agent write to its audit log, which is on the frozen disk too.
    let purge = shop.command("queue purge orders").spawn();
    wait_until("doctor reports the stalled disk", || {
        assert_ne!(hq.json(&format!("trace {id} --json"))["state"], "delivered");
        shop.command("doctor").run().text().starts_with("critical [disk-stalled]")
    });
    wait_until("another site hears of the stalled disk", || {
        hq.command("sites --health").run().text().contains("the disk has not")
    });
    assert!(!hq.log().contains("link down"), "{}", hq.log());

    drop(frozen);
    purge.wait().ok();
    hq.wait_for_trace(&id, "delivered", "shop");
}
