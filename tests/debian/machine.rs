//! The harness of the Debian tests: it builds the package, and boots throwaway copies of this system.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tempfile::TempDir;

use crate::harness::{Invocation, Process, wait_until};

pub(crate) const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Builds a package of the binary under test, with the revision 1 or 2, and returns its path.
pub(crate) fn package(revision: usize) -> PathBuf {
    static BUILT: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    let build = || {
        let script = Invocation::of(Path::new(REPOSITORY).join("packaging/build-deb"));
        let script =
            script.args([env!("CARGO_BIN_EXE_waypost"), env!("CARGO_TARGET_TMPDIR"), &revision.to_string()]);
        script.env("DPKG_DEB_COMPRESSOR_TYPE", "none").ok().trim().into()
    };
    BUILT[revision - 1].get_or_init(build).clone()
}

fn as_root() -> Invocation {
    let sudo = Invocation::of(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    sudo.args(["env", "-i", "PATH=/usr/sbin:/usr/bin", "HOME=/root", "USER=root", "LANG=C.UTF-8"])
}

/// A throwaway copy of this system, which runs its own systemd until it is dropped.
pub(crate) struct Machine {
    holder: Process,
    /// The id of a process in the machine's namespaces.
    pid: String,
    has_booted: bool,
    _folder: TempDir,
}

impl Machine {
    pub(crate) fn boot() -> Self {
        let (script, folder) = (Path::new(REPOSITORY).join("tests/debian/machine"), TempDir::new().unwrap());
        let holder = as_root().arg(script).arg(folder.path()).piped().spawn();
        holder.wait_for_lines(1);
        let mut machine =
            Self { pid: holder.stdout().trim().into(), holder, has_booted: false, _folder: folder };
        // Until systemd has started, the namespaces still show the host's file system, so nothing may be run in them.
        let sign = format!("/proc/{}/root/run/systemd/container", machine.pid);
        wait_until("systemd has started", || {
            assert!(
                machine.holder.is_running() && Path::new("/proc").join(&machine.pid).exists(),
                "the machine failed to boot"
            );
            as_root().args(["grep", "-qx", "test", &sign]).run().status == Some(0)
        });
        machine.has_booted = true;
        wait_until("the machine is up", || {
            machine.shell("systemctl is-active multi-user.target").run().status == Some(0)
        });
        machine.sh("ip link set lo up");
        machine
    }

    /// A command that runs `script` in the machine, as root and in root's home folder.
    pub(crate) fn shell(&self, script: &str) -> Invocation {
        let enter = format!(
            "nsenter --target {0} --mount --net --ipc --uts --pid=/proc/{0}/ns/pid_for_children",
            self.pid
        );
        as_root().args(enter.split(' ')).args(["sh", "-ec", &format!("cd\n{script}")])
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        self.shell(script).ok()
    }

    /// Copies a file to root's home folder in the machine, and returns the file's name.
    pub(crate) fn upload(&self, file: &Path) -> String {
        let name = file.file_name().unwrap().to_str().unwrap();
        self.shell(&format!("cat >{name}")).stdin(fs::read(file).unwrap()).ok();
        name.to_owned()
    }

    /// Connects this machine to `other`, with the addresses 10.0.`network`.1 here and 10.0.`network`.2 there.
    pub(crate) fn wire(&self, other: &Self, network: u8) {
        let (name, here, there) = (format!("net{network}"), &self.pid, &other.pid);
        let add = format!("ip link add name {name} netns {here} type veth peer name {name} netns {there}");
        as_root().args(["unshare", "--net"]).args(add.split(' ')).ok();
        for (machine, host) in [(self, 1), (other, 2)] {
            machine.sh(&format!("ip address add 10.0.{network}.{host}/24 dev {name}; ip link set {name} up"));
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() && self.has_booted {
            eprintln!("{}", self.shell("journalctl --lines 40").run().text());
        }
        drop(self.holder.input());
        wait_until("the machine has shut down", || !self.holder.is_running());
    }
}
