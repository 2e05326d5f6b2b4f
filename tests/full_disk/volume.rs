//! Real file systems of 48 MiB. Each is mounted in a namespace of its own, which a child process keeps alive.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::{Invocation, Mesh, Process, Site, wait_until};

pub(crate) struct Volume {
    pub(crate) path: PathBuf,
    holder: Process,
    _scratch: TempDir,
}

impl Volume {
    /// Mounts a tmpfs volume, and then an ext4 volume.
    pub(crate) fn each() -> impl Iterator<Item = Self> {
        [Self::tmpfs, Self::ext4].into_iter().map(|mount| mount())
    }

    fn tmpfs() -> Self {
        Self::mount("mount -t tmpfs -o size=48m none mount")
    }

    pub(crate) fn ext4() -> Self {
        Self::mount("truncate -s 48m image; mkfs.ext4 -q -m 0 -b 4096 image; mount -o loop image mount")
    }

    /// Mounts an exFAT volume. It has no hard links, sockets, sparse files or modes, and through FUSE it has no rename
    /// that refuses to overwrite.
    pub(crate) fn exfat() -> Self {
        // Detaching a loop device that is in use makes the kernel remove it when its last user closes it.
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
        wait_until("the volume is mounted", || !holder.stdout().is_empty() || !holder.is_running());
        assert!(holder.is_running(), "cannot mount a volume, which needs root and loop devices: {script}");
        // This path lets processes outside the namespace reach the mount.
        Self { path: format!("/proc/{}/cwd/mount", holder.id()).into(), holder, _scratch: scratch }
    }

    /// Adds a site whose folder is on this volume, and that dials `hq`. The site is not started.
    pub(crate) fn site(&self, mesh: &Mesh, hq: &Site) -> Site {
        let mut site = mesh.join("shop", &[hq]);
        site.dir = self.path.join("shop");
        site.join();
        site
    }
}

impl Drop for Volume {
    /// The holder process unmounts the volume when its stdin closes. Otherwise a FUSE daemon would run for ever.
    fn drop(&mut self) {
        drop(self.holder.input());
        wait_until("the volume is unmounted", || !self.holder.is_running());
    }
}
