//! Real file systems of 48 MiB, each mounted in a namespace that lasts as long as the process which holds it.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::{Invocation, Mesh, Process, Site, wait_until};

pub(crate) struct Volume {
    pub(crate) path: PathBuf,
    holder: Process,
    _scratch: TempDir,
}

impl Volume {
    /// A tmpfs, and then an ext4.
    pub(crate) fn each() -> impl Iterator<Item = Self> {
        [Self::tmpfs, Self::ext4].into_iter().map(|mount| mount())
    }

    fn tmpfs() -> Self {
        Self::mount("mount -t tmpfs -o size=48m none mount")
    }

    pub(crate) fn ext4() -> Self {
        Self::mount("truncate -s 48m image; mkfs.ext4 -q -m 0 -b 4096 image; mount -o loop image mount")
    }

    /// It has no hard links, sockets, holes or modes, and through FUSE it cannot refuse to rename over a file.
    pub(crate) fn exfat() -> Self {
        // A loop device that is detached while it is in use goes when its last user does.
        Self::mount(
            "truncate -s 48m image; mkfs.exfat image >&2; device=$(losetup --find --show image)
             mount.exfat-fuse -o umask=077 $device mount >&2 || failed=1; losetup --detach $device; test -z \"$failed\"",
        )
    }

    fn mount(script: &str) -> Self {
        let scratch = TempDir::new().unwrap();
        let script = format!("PATH=$PATH:/usr/sbin; mkdir mount; {script}; echo; cat; umount --lazy mount");
        let unshare = Invocation::of("unshare").args(["--mount", "sh", "-ec", &script]);
        let mut holder = unshare.current_dir(&scratch).piped().spawn();
        wait_until("it is mounted", || !holder.stdout().is_empty() || !holder.is_running());
        assert!(holder.is_running(), "cannot mount a volume, which needs root and loop devices: {script}");
        // By this path, processes outside the namespace reach what is mounted in it.
        Self { path: format!("/proc/{}/cwd/mount", holder.id()).into(), holder, _scratch: scratch }
    }

    /// A site on it, not yet started, that dials `hq`.
    pub(crate) fn site(&self, mesh: &Mesh, hq: &Site) -> Site {
        let mut site = mesh.join("shop", &[hq]);
        site.dir = self.path.join("shop");
        site.join();
        site
    }
}

impl Drop for Volume {
    /// The holder unmounts the volume when its input ends. A FUSE daemon would otherwise run for ever.
    fn drop(&mut self) {
        drop(self.holder.input());
        wait_until("it is unmounted", || !self.holder.is_running());
    }
}
