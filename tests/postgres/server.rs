//! A PostgreSQL server for one test, on loopback, with the database `waypost` and its owner `app`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::harness::{Invocation, Mesh, Port, Process, Site, wait_until};

pub(crate) struct Server {
    process: Option<Process>,
    pub(crate) port: Port,
    root: TempDir,
}

/// One of the server's programs. The server refuses to run as root.
fn program(name: &str) -> Invocation {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is not installed").flatten();
    let path =
        versions.map(|version| version.path().join("bin").join(name)).filter(|it| it.exists()).max().unwrap();
    unprivileged().arg(path)
}

fn unprivileged() -> Invocation {
    let user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"];
    Invocation::of("env").args(user.iter().filter(|_| geteuid().is_root())).current_dir("/")
}

impl Server {
    pub(crate) fn start() -> Self {
        Self::with("")
    }

    /// Starts a server with these further lines in its `postgresql.conf`.
    pub(crate) fn with(settings: &str) -> Self {
        let mut server = Self::blank();
        program("initdb")
            .args(["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C"])
            .arg(server.data())
            .ok();
        server.append("postgresql.conf", settings);
        server.run();
        server
            .psql("postgres", "postgres")
            .stdin("CREATE ROLE app LOGIN; CREATE DATABASE waypost OWNER app")
            .ok();
        server
    }

    fn blank() -> Self {
        let root = TempDir::with_prefix("waypost-postgres-").unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o777)).unwrap();
        Self { process: None, port: Port::reserve(), root }
    }

    /// Starts a replica of this server.
    pub(crate) fn replica(&self) -> Self {
        let mut replica = Self::blank();
        let backup = program("pg_basebackup").args([
            "--no-sync",
            "--checkpoint=fast",
            "--write-recovery-conf",
            "--dbname",
        ]);
        backup.arg(self.url_of("postgres", "postgres")).arg("--pgdata").arg(replica.data()).ok();
        replica.run();
        replica
    }

    pub(crate) fn data(&self) -> PathBuf {
        self.root.path().join("data")
    }

    /// Adds text to a private file in the server's folder.
    pub(crate) fn append(&self, file: &str, text: &str) {
        unprivileged()
            .args(["sh", "-c", "umask 077; cat >> \"$0\""])
            .arg(self.data().join(file))
            .stdin(format!("{text}\n"))
            .ok();
    }

    pub(crate) fn run(&mut self) {
        let port = format!("--port={}", self.port.address().port());
        let options =
            ["--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--shared_buffers=16MB", &port];
        self.process = Some(program("postgres").arg("-D").arg(self.data()).args(options).spawn());
        wait_until("PostgreSQL answers", || self.psql("postgres", "postgres").run().status == Some(0));
    }

    /// Stops the server at once, with no checkpoint. Its next start is a recovery from a crash.
    pub(crate) fn crash(&mut self) {
        if let Some(process) = self.process.take() {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }

    /// Sends a signal to the server and to all of its processes.
    pub(crate) fn signal(&self, signal: Signal) {
        let Some(parent) = self.process.as_ref().map(Process::id) else { return };
        let children =
            fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).unwrap_or_default();
        for pid in
            children.split_whitespace().flat_map(str::parse).chain([parent as i32]).filter_map(Pid::from_raw)
        {
            // A process may have ended meanwhile.
            let _ = kill_process(pid, signal);
        }
    }

    fn url_of(&self, user: &str, database: &str) -> String {
        format!("postgresql://{user}@{}/{database}", self.port.address())
    }

    pub(crate) fn url(&self) -> String {
        self.url_of("app", "waypost")
    }

    /// Runs the statements on its stdin, and prints each row's values with `|` between them.
    pub(crate) fn psql(&self, user: &str, database: &str) -> Invocation {
        program("psql").args(["-XAtq", "--set=ON_ERROR_STOP=1"]).arg(self.url_of(user, database))
    }

    /// Runs statements as the database's owner, and returns what they print without the last newline.
    #[track_caller]
    pub(crate) fn sql(&self, statements: &str) -> String {
        self.psql("app", "waypost").stdin(statements).ok().trim_end_matches('\n').into()
    }

    #[track_caller]
    pub(crate) fn as_superuser(&self, statements: &str) -> String {
        self.psql("postgres", "waypost").stdin(statements).ok().trim_end_matches('\n').into()
    }

    /// Waits until a query prints `expected`. It may fail meanwhile, as it does while its table is missing.
    #[track_caller]
    pub(crate) fn wait_for(&self, query: &str, expected: &str) {
        let is_so = || self.psql("postgres", "waypost").stdin(query).run().text().trim_end() == expected;
        wait_until(&format!("{query:?} gives {expected:?}"), is_so);
    }

    /// The statements that would make the database as it is now.
    pub(crate) fn dump(&self) -> String {
        self.dump_with("--clean")
    }

    pub(crate) fn dump_with(&self, option: &str) -> String {
        program("pg_dump").args([option, &self.url()]).ok()
    }

    /// Founds a mesh whose first site, `hq`, has its store here. The site is not started.
    pub(crate) fn head_office(&self) -> (Mesh, Site) {
        let mut mesh = Mesh::new();
        let hq = mesh.found("hq");
        hq.configure(&format!("[store]\npostgres = '{}'", self.url()));
        (mesh, hq)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal(Signal::CONT);
        self.crash();
    }
}

impl Site {
    /// Another machine for this site, with a copy of its key and its config, and a port of its own. It is not started.
    pub(crate) fn standby(&self, name: &str) -> Self {
        let standby = Mesh::of(self).blank(name);
        let config = fs::read_to_string(self.dir.join("waypost.toml")).unwrap();
        fs::create_dir(&standby.dir).unwrap();
        fs::copy(self.dir.join("site.key"), standby.dir.join("site.key")).unwrap();
        fs::write(
            standby.dir.join("waypost.toml"),
            config.replace(&self.address().to_string(), &standby.address().to_string()),
        )
        .unwrap();
        standby
    }

    /// Replaces some text in the site's config.
    pub(crate) fn reconfigure(&self, old: &str, new: &str) {
        let path = self.dir.join("waypost.toml");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
    }

    #[track_caller]
    pub(crate) fn role(&self) -> String {
        self.json("status --json")["role"].as_str().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn wait_for_role(&self, role: &str) {
        wait_until(&format!("{} is {role}", self.name), || self.role() == role);
    }
}
