//! Meshes and sites for tests. Each site is set up, started, queried and stopped through the real commands.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::process::print_log_tail;
use super::{Invocation, Port, Process, wait_until, waypost};

/// A temporary folder for the sites of one mesh.
pub(crate) struct Mesh {
    root: Arc<TempDir>,
    founder: Option<PathBuf>,
}

impl Mesh {
    pub(crate) fn new() -> Self {
        Self { root: Arc::new(TempDir::with_prefix("waypost-").unwrap()), founder: None }
    }

    /// The existing mesh that `founder` founded.
    pub(crate) fn of(founder: &Site) -> Self {
        Self { root: founder.root.clone(), founder: Some(founder.dir.clone()) }
    }

    /// Starts a mesh of one site, called `solo`.
    pub(crate) fn single() -> Site {
        let [site] = Self::line(["solo"]);
        site
    }

    /// Starts a chain of sites, each of which dials the one before it. Returns once the first can reach the last.
    pub(crate) fn line<const N: usize>(names: [&str; N]) -> [Site; N] {
        let mut mesh = Self::new();
        let mut sites = vec![mesh.found(names[0])];
        for name in &names[1..] {
            sites.push(mesh.join(name, &[sites.last().unwrap()]));
        }
        sites.iter_mut().for_each(Site::start);
        if N > 1 {
            sites[0].wait_for_path(&names[1..]);
        }
        sites.try_into().ok().unwrap()
    }

    /// A site with a reserved port, whose folder does not exist yet.
    pub(crate) fn blank(&self, name: &str) -> Site {
        Site {
            name: name.to_owned(),
            dir: self.root.path().join(name),
            program: env!("CARGO_BIN_EXE_waypost").into(),
            port: Port::reserve(),
            peers: Vec::new(),
            agent: None,
            earlier_logs: String::new(),
            root: self.root.clone(),
        }
    }

    /// Founds the mesh with `waypost init`. The site is not started. It invites the sites that join later.
    pub(crate) fn found(&mut self, name: &str) -> Site {
        let site = self.blank(name);
        site.command(&format!("init --site {name} --listen {}", site.address())).ok();
        site.choose_store();
        self.founder = Some(site.dir.clone());
        site
    }

    /// Adds a site that dials `peers`, or the founder if `peers` is empty. The site is not started.
    pub(crate) fn join(&self, name: &str, peers: &[&Site]) -> Site {
        self.join_dialling(name, peers.iter().map(|peer| peer.address()).collect())
    }

    /// Adds a site that dials the addresses in `peers`. The site is not started.
    pub(crate) fn join_dialling(&self, name: &str, peers: Vec<SocketAddr>) -> Site {
        let mut site = self.blank(name);
        site.peers = peers;
        let founder = self.founder.as_ref().expect("the mesh has been founded");
        waypost(&format!("invite {name} --out")).arg(site.invitation()).arg("--dir").arg(founder).ok();
        site.join();
        site
    }

    /// Adds a site that `inviter` invites with `flags`, and that dials `inviter`. The site is not started.
    pub(crate) fn invited_by(&self, inviter: &Site, name: &str, flags: &str) -> Site {
        let site = self.blank(name);
        inviter.command(&format!("invite {name} {flags} --out")).arg(site.invitation()).ok();
        site.join();
        site
    }

    /// Adds a leaf that `founder` invites, and that dials `peer`. The leaf is not started.
    pub(crate) fn leaf(&self, name: &str, founder: &Site, peer: &Site) -> Site {
        self.invited_by(founder, name, &format!("--leaf --peer {}", peer.address()))
    }

    /// Adds a site that dials `address`, with the TOML `keys` in its `[[peer]]` table. The site is not started.
    pub(crate) fn join_with(&self, name: &str, address: SocketAddr, keys: &str) -> Site {
        let site = self.join_dialling(name, vec![address]);
        site.configure(&format!("[[peer]]\naddress = '{address}'\n{keys}"));
        site
    }
}

/// A site's folder, and its agent while that runs. If the test fails, the end of the agent's log is printed.
pub(crate) struct Site {
    pub(crate) name: String,
    pub(crate) dir: PathBuf,
    /// The binary that runs the site's agent and commands.
    pub(crate) program: PathBuf,
    port: Port,
    peers: Vec<SocketAddr>,
    agent: Option<Process>,
    earlier_logs: String,
    root: Arc<TempDir>,
}

impl Site {
    /// The address on which the agent listens. It stays the same across restarts.
    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// A path for one of the test's own files, outside every site's folder.
    pub(crate) fn scratch(&self, name: &str) -> PathBuf {
        self.root.path().join(format!("{}.{name}", self.name))
    }

    /// Creates `NAME.pem` and `NAME.key` in the site's folder with openssl, and returns the path of the first.
    #[allow(dead_code, reason = "only the tests with other programs have openssl")]
    pub(crate) fn create_certificate(&self, name: &str) -> String {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key \
             -out {name}.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        );
        Invocation::of("openssl").args(arguments.split_whitespace()).current_dir(&self.dir).ok();
        self.dir.join(format!("{name}.pem")).display().to_string()
    }

    /// The path of the site's invitation file.
    pub(crate) fn invitation(&self) -> PathBuf {
        self.scratch("invitation")
    }

    /// A `waypost` command for this site. `arguments` is split at white space.
    pub(crate) fn command(&self, arguments: &str) -> Invocation {
        Invocation::of(&self.program).arg("--dir").arg(&self.dir).args(arguments.split_whitespace())
    }

    /// Runs a command, which must succeed, and returns its stdout without the last newline.
    #[track_caller]
    pub(crate) fn ok(&self, arguments: &str) -> String {
        let stdout = self.command(arguments).ok();
        stdout.strip_suffix('\n').unwrap_or(&stdout).to_owned()
    }

    /// Runs a command, which must succeed and print one JSON value.
    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(arguments)).unwrap()
    }

    /// Runs a command, which must succeed, and returns the JSON value of each line.
    #[track_caller]
    pub(crate) fn json_lines(&self, arguments: &str) -> Vec<Value> {
        self.ok(arguments).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Appends `toml` to `waypost.toml`. The change takes effect at the next start or reload.
    pub(crate) fn configure(&self, toml: &str) {
        let mut file = fs::File::options().append(true).open(self.dir.join("waypost.toml")).unwrap();
        writeln!(file, "\n{toml}").unwrap();
    }

    /// Adds a top-level setting to `waypost.toml`, above every table.
    pub(crate) fn set(&self, setting: &str) {
        let path = self.dir.join("waypost.toml");
        fs::write(&path, format!("{setting}\n{}", fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Starts the agent, and waits until it answers.
    #[track_caller]
    pub(crate) fn start(&mut self) {
        self.start_as(self.command("agent"));
    }

    /// Starts the agent with the command `agent`, and waits until it answers.
    #[track_caller]
    pub(crate) fn start_as(&mut self, agent: Invocation) {
        assert!(self.agent.is_none(), "{} is running already", self.name);
        let mut agent = agent.spawn();
        wait_until(&format!("{} answers", self.name), || {
            assert!(agent.is_running(), "the agent of {} has exited", self.name);

            self.command("status").run().status == Some(0)
        });
        self.agent = Some(agent);
    }

    /// Stops the agent with SIGTERM, and checks that it exits cleanly.
    #[track_caller]
    pub(crate) fn stop(&mut self) {
        self.end(Signal::TERM).ok();
    }

    /// Kills the agent with SIGKILL, and checks that it had not already exited.
    #[track_caller]
    pub(crate) fn kill(&mut self) {
        let ended = self.end(Signal::KILL);
        assert_eq!(ended.status, None, "the agent of {} exited before it was killed", self.name);
    }

    #[track_caller]
    fn end(&mut self, signal: Signal) -> super::Finished {
        self.agent().signal(signal);
        self.wait_for_exit()
    }

    /// Waits for the agent to exit, after the test has signalled it.
    #[track_caller]
    pub(crate) fn wait_for_exit(&mut self) -> super::Finished {
        let ended = self.agent.take().unwrap().wait();
        self.earlier_logs += &ended.stderr;
        ended
    }

    /// Kills the agent with SIGKILL, and starts it again.
    #[track_caller]
    pub(crate) fn crash(&mut self) {
        self.kill();
        self.start();
    }

    /// Stops the agent cleanly, and starts it again.
    #[track_caller]
    pub(crate) fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// The running agent.
    #[track_caller]
    pub(crate) fn agent(&self) -> &Process {
        self.agent.as_ref().expect("the agent is not running")
    }

    /// The agent's log, including that of earlier runs.
    pub(crate) fn log(&self) -> String {
        self.earlier_logs.clone() + &self.agent.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// Deletes the folder of a site that is not running.
    pub(crate) fn wipe(&self) {
        assert!(self.agent.is_none(), "{} is running", self.name);
        fs::remove_dir_all(&self.dir).unwrap();
    }

    /// Creates the site's folder with `waypost join`, from the site's invitation.
    pub(crate) fn join(&self) {
        let peers = self.peers.iter().map(|peer| format!("--peer={peer}"));
        self.command(&format!("join --listen {}", self.address())).arg(self.invitation()).args(peers).ok();
        self.choose_store();
    }

    /// Puts the site's store in the database that `WAYPOST_TEST_POSTGRES` names, if that is set. The same tests then run
    /// against both kinds of store.
    fn choose_store(&self) {
        if let Ok(url) = std::env::var("WAYPOST_TEST_POSTGRES") {
            self.configure(&format!("[store]\npostgres = '{url}'"));
        }
    }

    /// Copies the folder of a site that is not running, and returns the copy's path.
    pub(crate) fn copy_folder(&self, label: &str) -> PathBuf {
        assert!(self.agent.is_none(), "{} is running", self.name);
        let copy = self.scratch(label);
        copy_tree(&self.dir, &copy);
        copy
    }

    /// Replaces the site's folder with a copy from [`copy_folder`](Self::copy_folder).
    pub(crate) fn replace_folder(&self, copy: &Path) {
        self.wipe();
        copy_tree(copy, &self.dir);
    }

    /// Runs `waypost backup` to the scratch file `name`, and returns the file's path.
    #[track_caller]
    pub(crate) fn back_up(&self, name: &str) -> PathBuf {
        let backup = self.scratch(name);
        self.command("backup").arg(&backup).ok();
        backup
    }

    /// Simulates a lost disk: kills the agent, deletes the folder, restores it from `backup` and starts the agent.
    #[track_caller]
    pub(crate) fn wipe_and_restore(&mut self, backup: &Path) {
        self.kill();
        self.wipe();
        self.command("restore").arg(backup).ok();
        self.start();
    }

    /// A top-level number in `status --json`, such as `outbox`.
    #[track_caller]
    pub(crate) fn count(&self, field: &str) -> u64 {
        self.json("status --json")[field].as_u64().unwrap()
    }

    /// The number of messages that are ready in `queue`.
    #[track_caller]
    pub(crate) fn ready(&self, queue: &str) -> u64 {
        self.queue_count(queue, "ready")
    }

    /// The number of messages in `queue` that are leased to consumers.
    #[track_caller]
    pub(crate) fn leased(&self, queue: &str) -> u64 {
        self.queue_count(queue, "leased")
    }

    /// The number of messages in `queue` that are not yet due.
    #[track_caller]
    pub(crate) fn delayed(&self, queue: &str) -> u64 {
        self.queue_count(queue, "delayed")
    }

    #[track_caller]
    fn queue_count(&self, queue: &str, field: &str) -> u64 {
        let status = self.json("status --json");
        let found = status["queues"].as_array().unwrap().iter().find(|entry| entry["name"] == queue);
        found.map_or(0, |entry| entry[field].as_u64().unwrap())
    }

    #[track_caller]
    pub(crate) fn wait_for_count(&self, field: &str, count: u64) {
        wait_until(&format!("{field} is {count} at {}", self.name), || self.count(field) == count);
    }

    #[track_caller]
    pub(crate) fn wait_for_ready(&self, queue: &str, count: u64) {
        wait_until(&format!("{queue}@{} has {count} ready", self.name), || self.ready(queue) == count);
    }

    /// Waits until every message that this site has sent is confirmed, or has failed.
    #[track_caller]
    pub(crate) fn wait_for_empty_outbox(&self) {
        self.wait_for_count("outbox", 0);
    }

    /// Waits until this site knows of `count` advertisements of a `kind`, which is `subscriptions` or `services`.
    #[track_caller]
    pub(crate) fn wait_for_advertised(&self, count: usize, kind: &str) {
        wait_until(&format!("{} knows of {count} {kind}", self.name), || {
            let sites = self.json("sites --json");
            let per_site = sites.as_array().unwrap().iter().map(|site| site[kind].as_array().unwrap().len());
            per_site.sum::<usize>() == count
        });
    }

    /// Waits until `trace` reports the message `id` in `state` at the site `at`, and returns the reason that it gives.
    #[track_caller]
    pub(crate) fn wait_for_trace(&self, id: &str, state: &str, at: &str) -> String {
        let mut trace = Value::Null;
        wait_until(&format!("{id} is {state} at {at}"), || {
            trace = self.json(&format!("trace {id} --json"));
            trace["state"] == state && trace["at"] == at
        });
        trace["why"].as_str().unwrap().to_owned()
    }

    /// Waits for an audit log entry of this `kind`, about `who`, whose text contains `fragment`.
    #[track_caller]
    pub(crate) fn wait_for_audit(&self, kind: &str, who: &str, fragment: &str) {
        wait_until(
            &format!("the audit log of {} has a {kind} of {who} with {fragment:?}", self.name),
            || {
                let log = fs::read_to_string(self.dir.join("audit.log")).unwrap_or_default();
                let mut entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
                entries.any(|it| {
                    it["kind"] == kind && it["who"] == who && it["what"].as_str().unwrap().contains(fragment)
                })
            },
        );
    }

    /// The findings of this `kind` that `doctor` reports.
    #[track_caller]
    pub(crate) fn findings(&self, kind: &str) -> Vec<Value> {
        let report: Value = serde_json::from_slice(&self.command("doctor --json").run().stdout).unwrap();
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["kind"] == kind)
            .cloned()
            .collect()
    }

    /// The problem text of each `doctor` finding of this `kind`.
    #[track_caller]
    pub(crate) fn problems(&self, kind: &str) -> Vec<String> {
        self.findings(kind).iter().map(|finding| finding["problem"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits for a `doctor` finding of this `kind` whose problem text contains `fragment`.
    #[track_caller]
    pub(crate) fn wait_for_problem(&self, kind: &str, fragment: &str) {
        let is_found = || self.problems(kind).iter().any(|problem| problem.contains(fragment));
        wait_until(&format!("doctor finds {kind} with {fragment:?} at {}", self.name), is_found);
    }

    #[track_caller]
    pub(crate) fn wait_for_no_problem(&self, kind: &str) {
        wait_until(&format!("doctor finds no {kind} at {}", self.name), || self.problems(kind).is_empty());
    }

    /// Stops the agent, and waits until `observer` has no live path to this site.
    #[track_caller]
    pub(crate) fn stop_and_wait_until_noticed_by(&mut self, observer: &Self) {
        self.stop();
        wait_until(&format!("{} has no live path to {}", observer.name, self.name), || {
            observer.live_path(&self.name).is_none()
        });
    }

    /// The path to `site`, if every link on it is up.
    #[track_caller]
    pub(crate) fn live_path(&self, site: &str) -> Option<Vec<String>> {
        let routes = self.json("routes --json");
        let route = routes.as_array().unwrap().iter().find(|it| it["site"] == site && it["up"] == true)?;
        Some(serde_json::from_value(route["path"].clone()).unwrap())
    }

    /// Waits until the live path to the last site in `path` is exactly `path`.
    #[track_caller]
    pub(crate) fn wait_for_path(&self, path: &[&str]) {
        let found = || self.live_path(path.last().unwrap()).is_some_and(|live| live == path);
        wait_until(&format!("{} has the path {path:?}", self.name), found);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            print_log_tail(&format!("earlier agents of {}", self.name), &self.earlier_logs);
        }
    }
}

fn copy_tree(from: &Path, to: &Path) {
    Invocation::of("cp").arg("-a").arg(from).arg(to).ok();
}
