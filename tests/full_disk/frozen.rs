//! A file system on which every write waits, as it does when the disk hangs.

use std::path::Path;

use crate::harness::{Invocation, Mesh, wait_until};
use crate::volume::Volume;

/// Dropping it thaws the file system. Until then, a process that writes there cannot even be killed.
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
fn a_site_on_a_frozen_disk_keeps_its_links_and_tells_every_asker_what_is_wrong() {
    let (volume, mut mesh) = (Volume::ext4(), Mesh::new());
    let mut hq = mesh.found("hq");
    let mut shop = volume.site(&mesh, &hq);
    hq.start();
    shop.start();
    hq.ok("send orders@shop first --ack delivered");

    let frozen = Frozen::new(&volume.path);
    let id = hq.ok("send orders@shop second");
    // This has the agent add to its audit log.
    let purge = shop.command("queue purge orders").spawn();
    wait_until("doctor names the disk", || {
        assert_ne!(hq.json(&format!("trace {id} --json"))["state"], "delivered");
        shop.command("doctor").run().text().starts_with("critical [disk-stalled]")
    });
    wait_until("another site is told of the disk", || {
        hq.command("sites --health").run().text().contains("the disk has not")
    });
    assert!(!hq.log().contains("link down"), "{}", hq.log());

    drop(frozen);
    purge.wait().ok();
    hq.wait_for_trace(&id, "delivered", "shop");
}
