//! Tests the binary for 64-bit Arm under qemu, as its Debian package installs it.
//!
//! `.ci/run arm` cross-compiles it and runs these tests. They need that binary in `WAYPOST_ARM`, qemu-user, Debian's libraries for
//! arm64, and Linux 6.7 or later.

#[path = "mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use harness::{Invocation, Mesh, Site, random_bytes};

/// The package, and the folder into which it is unpacked.
static PACKAGE: LazyLock<(String, PathBuf)> = LazyLock::new(|| {
    let binary = std::env::var_os("WAYPOST_ARM").expect("WAYPOST_ARM must name a binary for aarch64");
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("arm");
    let build = Invocation::of(Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/build-deb"));
    let package = build.arg(binary).arg(&root).env("DPKG_DEB_COMPRESSOR_TYPE", "none").ok().trim().to_owned();
    Invocation::of("dpkg-deb").args(["--extract", &package]).arg(&root).ok();

    let script = format!("#!/bin/sh\nexec qemu-aarch64 {:?} \"$@\"\n", root.join("usr/bin/waypost"));
    fs::write(root.join("waypost"), script).unwrap();
    fs::set_permissions(root.join("waypost"), fs::Permissions::from_mode(0o755)).unwrap();
    (package, root)
});

fn run_on_arm(site: &mut Site) {
    site.program = PACKAGE.1.join("waypost");
}

#[test]
fn package_is_for_arm_and_has_its_manual_pages() {
    let (package, root) = &*PACKAGE;
    let field = |name| Invocation::of("dpkg-deb").args(["--field", package, name]).ok();
    assert_eq!(field("Architecture"), "arm64\n");
    assert!(field("Depends").contains("libc6 (>= "), "{}", field("Depends"));
    assert!(root.join("usr/share/man/man1/waypost-send.1.gz").exists());
}

#[test]
fn demo_gets_its_reply() {
    // The demo starts further processes of its binary. The kernel hands those to qemu, by a rule that holds only in this namespace.
    let script = r#"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
        printf %s ':arm:M:18:\xb7\x00::/usr/bin/qemu-aarch64:' >/proc/sys/fs/binfmt_misc/register
        exec "$0" demo"#;
    let namespace = Invocation::of("unshare").args(["--map-root-user", "--mount", "sh", "-ec", script]);
    let story = namespace.arg(PACKAGE.1.join("usr/bin/waypost")).ok();
    assert!(story.ends_with("Reply: 12 crates cost 84.00\n"), "{story}");
}

#[test]
fn sites_on_both_processors_carry_for_each_other_and_open_each_others_stores() {
    let (mut mesh, file) = (Mesh::new(), random_bytes(1, 2 << 20));
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[&hq]);
    let mut shop = mesh.join("shop", &[&relay]);
    let native = hq.program.clone();
    run_on_arm(&mut shop);
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    shop.send_numbered("sales@hq", 0..200);
    hq.send_numbered("prices@shop --ack delivered", 0..200);
    hq.send_file("files@shop --ack delivered", "prices.bin", &file);
    hq.recv_numbered("sales", 0..200);
    shop.recv_numbered("prices", 0..100);

    // The shop and the relay exchange their machines.
    [&mut shop, &mut relay].into_iter().for_each(Site::kill);
    shop.program = native;
    run_on_arm(&mut relay);
    [&mut shop, &mut relay].into_iter().for_each(Site::start);
    shop.recv_numbered("prices", 100..200);
    shop.recv_file("files", &file);
    let _server = hq.command("serve shout -- tr a-z A-Z").spawn();
    assert_eq!(shop.ok("call shout@hq tea"), "TEA");
}
