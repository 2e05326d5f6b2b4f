//! The harness of the CORBA tests: it builds and runs omniORB's programs, and sets up sites with CORBA doors.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Invocation, Mesh, Port, Process, Site, wait_until};

pub(crate) const VERSIONS: [&str; 3] = ["1.0", "1.1", "1.2"];

/// Builds the program `name` with the Makefile, and returns its path. A file lock keeps tests from building at once.
pub(crate) fn program(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("corba");
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    let makefile = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/corba/Makefile");
    let made = Command::new("make").args(["-s", "-f", makefile, name]).current_dir(&folder).status();
    assert!(
        made.is_ok_and(|it| it.success()),
        "cannot make {name}; install omniorb, omniidl, libomniorb4-dev, g++ and make"
    );
    folder.join(name)
}

/// Three sites in a line. A door at the shop takes calls, and a door at hq passes them to a server's port.
pub(crate) struct Line {
    pub(crate) shop: Site,
    pub(crate) relay: Site,
    pub(crate) hq: Site,
    door: Port,
    server: Port,
}

impl Line {
    /// Sets the sites up without starting them. The arguments are TOML keys for the `[[giop]]` table at each end.
    pub(crate) fn new(at_shop: &str, at_hq: &str) -> Self {
        let (mut mesh, door, server) = (Mesh::new(), Port::reserve(), Port::reserve());
        let hq = mesh.found("hq");
        let relay = mesh.join("relay", &[&hq]);
        let shop = mesh.join("shop", &[&relay]);
        shop.configure(&format!("[[giop]]\nlisten = '{}'\nto = 'calls@hq'\n{at_shop}", door.address()));
        hq.configure(&format!("[[giop]]\nqueue = 'calls'\nserver = '{}'\n{at_hq}", server.address()));
        Self { shop, relay, hq, door, server }
    }

    pub(crate) fn started(mut self) -> Self {
        [&mut self.hq, &mut self.relay, &mut self.shop].into_iter().for_each(Site::start);
        self
    }

    pub(crate) fn door(&self) -> SocketAddr {
        self.door.address()
    }

    fn endpoint(&self) -> [String; 2] {
        ["-ORBendPoint".into(), format!("giop:tcp:{}", self.server.address())]
    }

    pub(crate) fn ledger(&self) -> Ledger {
        let server = Invocation::of(program("ledger")).args(["serve", "-ORBnativeCharCodeSet", "UTF-8"]);
        let server = server.args(self.endpoint()).spawn();
        server.wait_for_lines(2);
        Ledger(server)
    }

    pub(crate) fn name_server(&self) -> Process {
        let (address, data) = (self.server.address(), self.hq.scratch("names"));
        fs::create_dir_all(&data).unwrap();
        let server =
            Invocation::of(program("omniNames")).args(["-start", &address.port().to_string(), "-always"]);
        let server = server.arg("-datadir").arg(data).args(self.endpoint()).spawn();
        wait_until("the name server listens", || TcpStream::connect(address).is_ok());
        server
    }

    /// Runs `waypost ior`, and returns the reference that the shop's clients use to reach an object.
    pub(crate) fn proxy(&self, arguments: &str) -> String {
        self.shop.ok(&format!("ior {arguments}"))
    }
}

/// A running server of `ledger.idl`. Dropping it kills the server with SIGKILL.
pub(crate) struct Ledger(Process);

impl Ledger {
    pub(crate) fn ior(&self) -> String {
        self.0.stdout().lines().next().unwrap().to_owned()
    }

    /// The reference of an object that forwards each call.
    pub(crate) fn old_ior(&self) -> String {
        self.0.stdout().lines().nth(1).unwrap().to_owned()
    }

    /// The calls that the server has carried out, in order.
    pub(crate) fn calls(&self) -> Vec<String> {
        self.0.stdout().lines().skip(2).map(str::to_owned).collect()
    }

    pub(crate) fn wait_for_calls(&self, count: usize) {
        self.0.wait_for_lines(2 + count);
    }
}

pub(crate) fn client(version: &str, reference: &str, steps: &str) -> Invocation {
    let options = ["-ORBmaxGIOPVersion", version, "-ORBnativeCharCodeSet", "UTF-8"];
    Invocation::of(program("ledger")).arg(reference).args(steps.split(' ')).args(options)
}
