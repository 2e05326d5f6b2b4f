//! Tests a site, and the files that its commands write, on exFAT.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::harness::{Mesh, random_bytes};
use crate::volume::Volume;

#[test]
fn site_on_exfat_runs_salvages_and_saves_files_and_backups() {
    let (volume, mut mesh) = (Volume::exfat(), Mesh::new());
    let mut hq = mesh.found("hq");
    let mut shop = volume.site(&mesh, &hq);
    let store = shop.dir.join("store.redb");
    hq.start();
    shop.start();
    assert!(fs::hard_link(&store, volume.path.join("link")).is_err(), "the volume has hard links");
    shop.ok("send orders@hq crates --ack delivered");
    shop.send_numbered("local", 0..100);

    let socket = fs::read_to_string(shop.dir.join("agent.sock")).unwrap();
    shop.kill();
    shop.command("status").fails(3, "no agent");
    fs::File::options().write(true).open(&store).unwrap().write_all_at(b"damage", 0).unwrap();
    shop.start();
    assert!(!fs::exists(socket).unwrap(), "the killed agent's socket is left behind");
    assert!(shop.dir.join("store.damaged.1.redb").exists());
    assert!(shop.command("doctor").fails(1, "found").text().contains("[store-damaged]"));

    let file = random_bytes(1, 100_000);
    for name in ["survey.bin", "survey.1.bin"] {
        hq.send_file("files@shop", "survey.bin", &file);
        shop.command("recv files --save").arg(volume.path.join("saved")).ok();
        assert!(fs::read(volume.path.join("saved").join(name)).unwrap() == file);
    }
    shop.command("export --for hq").arg(volume.path.join("stick")).ok();
    shop.command("backup").arg(volume.path.join("backup")).ok();
    shop.stop();
    shop.wipe();
    shop.command("restore").arg(volume.path.join("backup")).ok();
    shop.start();
    shop.recv_numbered("local", 0..100);
    shop.stop();
}
