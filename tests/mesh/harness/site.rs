//! Sites that are set up, started and broken through the real commands.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::process::show_end;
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

    /// The mesh that a site founded.
    pub(crate) fn of(founder: &Site) -> Self {
        Self { root: founder.root.clone(), founder: Some(founder.dir.clone()) }
    }

    /// A mesh of one site, which is running.
    pub(crate) fn single() -> Site {
        let [site] = Self::line(["solo"]);
        site
    }

    /// Running sites, each of which dials the one before it, once the first can reach the last.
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

    /// A site whose folder does not exist yet, and whose port is reserved.
    pub(crate) fn blank(&self, name: &str) -> Site {
        Site {
            name: name.to_owned(),
            dir: self.root.path().join(name),
            port: Port::reserve(),
            peers: Vec::new(),
            agent: None,
            earlier_logs: String::new(),
            root: self.root.clone(),
        }
    }

    /// The mesh's first site, not yet started. It invites the others.
    pub(crate) fn found(&mut self, name: &str) -> Site {
        let site = self.blank(name);
        site.command(&format!("init --site {name} --listen {}", site.address())).ok();
        self.founder = Some(site.dir.clone());
        site
    }

    /// A further site, not yet started. It dials `peers`, or with none the founder.
    pub(crate) fn join(&self, name: &str, peers: &[&Site]) -> Site {
        self.join_dialling(name, peers.iter().map(|peer| peer.address()).collect())
    }

    /// A further site, not yet started, that dials these addresses.
    pub(crate) fn join_dialling(&self, name: &str, peers: Vec<SocketAddr>) -> Site {
        let mut site = self.blank(name);
        site.peers = peers;
        let founder = self.founder.as_ref().expect("the mesh has been founded");
        waypost(&format!("invite {name} --out")).arg(site.invitation()).arg("--dir").arg(founder).ok();
        site.join();
        site
    }

    /// A further site, not yet started, that `inviter` has invited with these flags, and that dials it.
    pub(crate) fn invited_by(&self, inviter: &Site, name: &str, flags: &str) -> Site {
        let site = self.blank(name);
        inviter.command(&format!("invite {name} {flags} --out")).arg(site.invitation()).ok();
        site.join();
        site
    }

    /// A further site, not yet started, that dials `address` with these further keys in its `[[peer]]`.
    pub(crate) fn join_with(&self, name: &str, address: SocketAddr, keys: &str) -> Site {
        let site = self.join_dialling(name, vec![address]);
        site.configure(&format!("[[peer]]\naddress = '{address}'\n{keys}"));
        site
    }
}

/// A site's folder, and its agent if that is running. A failed test shows the end of its log.
pub(crate) struct Site {
    pub(crate) name: String,
    pub(crate) dir: PathBuf,
    port: Port,
    peers: Vec<SocketAddr>,
    agent: Option<Process>,
    earlier_logs: String,
    root: Arc<TempDir>,
}

impl Site {
    /// Where it listens, at every start.
    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// A path for a file of the test's own, outside every site's folder.
    pub(crate) fn scratch(&self, name: &str) -> PathBuf {
        self.root.path().join(format!("{}.{name}", self.name))
    }

    pub(crate) fn invitation(&self) -> PathBuf {
        self.scratch("invitation")
    }

    /// `waypost` for this site, with these arguments, which are split at blanks.
    pub(crate) fn command(&self, arguments: &str) -> Invocation {
        waypost("--dir").arg(&self.dir).args(arguments.split_whitespace())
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

    /// Appends to `waypost.toml`. It takes effect at the next start or reload.
    pub(crate) fn configure(&self, toml: &str) {
        let mut file = fs::File::options().append(true).open(self.dir.join("waypost.toml")).unwrap();
        writeln!(file, "\n{toml}").unwrap();
    }

    /// Adds a setting to the top of `waypost.toml`, outside every table.
    pub(crate) fn set(&self, setting: &str) {
        let path = self.dir.join("waypost.toml");
        fs::write(&path, format!("{setting}\n{}", fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Starts the agent, and waits until it answers.
    #[track_caller]
    pub(crate) fn start(&mut self) {
        self.start_as(self.command("agent"));
    }

    /// The same, by a command of the test's own.
    #[track_caller]
    pub(crate) fn start_as(&mut self, agent: Invocation) {
        assert!(self.agent.is_none(), "{} is running already", self.name);
        let mut agent = agent.spawn();
        wait_until(&format!("{} answers", self.name), || {
            assert!(agent.is_running(), "the agent of {} has ended", self.name);

            self.command("status").run().status == Some(0)
        });
        self.agent = Some(agent);
    }

    /// Stops the agent with SIGTERM, and checks that it ends cleanly.
    #[track_caller]
    pub(crate) fn stop(&mut self) {
        self.end(Signal::TERM).ok();
    }

    /// `kill -9`.
    #[track_caller]
    pub(crate) fn kill(&mut self) {
        let ended = self.end(Signal::KILL);
        assert_eq!(ended.status, None, "the agent of {} had ended by itself", self.name);
    }

    #[track_caller]
    fn end(&mut self, signal: Signal) -> super::Finished {
        self.agent().signal(signal);
        self.wait_to_end()
    }

    /// Waits for an agent that has been told to end.
    #[track_caller]
    pub(crate) fn wait_to_end(&mut self) -> super::Finished {
        let ended = self.agent.take().unwrap().wait();
        self.earlier_logs += &ended.stderr;
        ended
    }

    /// `kill -9`, and a new start.
    #[track_caller]
    pub(crate) fn crash(&mut self) {
        self.kill();
        self.start();
    }

    #[track_caller]
    pub(crate) fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// The running agent.
    #[track_caller]
    pub(crate) fn agent(&self) -> &Process {
        self.agent.as_ref().expect("the agent is running")
    }

    /// What its agents have logged, over all their starts.
    pub(crate) fn log(&self) -> String {
        self.earlier_logs.clone() + &self.agent.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// Deletes the folder of a site that is not running.
    pub(crate) fn wipe(&self) {
        assert!(self.agent.is_none(), "{} is running", self.name);
        fs::remove_dir_all(&self.dir).unwrap();
    }

    /// Sets the folder up from the site's invitation.
    pub(crate) fn join(&self) {
        let peers = self.peers.iter().map(|peer| format!("--peer={peer}"));
        self.command(&format!("join --listen {}", self.address())).arg(self.invitation()).args(peers).ok();
    }

    /// Copies the folder of a site that is not running, and returns the copy's path.
    pub(crate) fn copy_folder(&self, label: &str) -> PathBuf {
        assert!(self.agent.is_none(), "{} is running", self.name);
        let copy = self.scratch(label);
        copy_tree(&self.dir, &copy);
        copy
    }

    /// Replaces the folder with a copy.
    pub(crate) fn put_back(&self, copy: &Path) {
        self.wipe();
        copy_tree(copy, &self.dir);
    }

    /// A number at the top of `status --json`, such as `outbox`.
    #[track_caller]
    pub(crate) fn count(&self, field: &str) -> u64 {
        self.json("status --json")[field].as_u64().unwrap()
    }

    /// The messages that are ready in a queue.
    #[track_caller]
    pub(crate) fn ready(&self, queue: &str) -> u64 {
        self.queue_count(queue, "ready")
    }

    /// The messages of a queue that consumers hold.
    #[track_caller]
    pub(crate) fn leased(&self, queue: &str) -> u64 {
        self.queue_count(queue, "leased")
    }

    /// The messages of a queue that are not yet due.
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

    /// Waits until `trace` gives this state and site for a message, and returns its reason.
    #[track_caller]
    pub(crate) fn wait_for_trace(&self, id: &str, state: &str, at: &str) -> String {
        let mut trace = Value::Null;
        wait_until(&format!("{id} is {state} at {at}"), || {
            trace = self.json(&format!("trace {id} --json"));
            trace["state"] == state && trace["at"] == at
        });
        trace["why"].as_str().unwrap().to_owned()
    }

    /// Waits for an entry in the audit log, of this kind and about `who`, that has these words.
    #[track_caller]
    pub(crate) fn wait_for_audit(&self, kind: &str, who: &str, words: &str) {
        wait_until(&format!("the audit log of {} has a {kind} of {who} with {words:?}", self.name), || {
            let log = fs::read_to_string(self.dir.join("audit.log")).unwrap_or_default();
            let mut entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            entries.any(|it| {
                it["kind"] == kind && it["who"] == who && it["what"].as_str().unwrap().contains(words)
            })
        });
    }

    /// The problems of this kind that `doctor` finds.
    #[track_caller]
    pub(crate) fn problems(&self, kind: &str) -> Vec<String> {
        let found: Value = serde_json::from_slice(&self.command("doctor --json").run().stdout).unwrap();
        let of_kind = found["findings"].as_array().unwrap().iter().filter(|finding| finding["kind"] == kind);
        of_kind.map(|finding| finding["problem"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits until `doctor` finds a problem of this kind, with these words.
    #[track_caller]
    pub(crate) fn wait_for_problem(&self, kind: &str, words: &str) {
        let is_found = || self.problems(kind).iter().any(|problem| problem.contains(words));
        wait_until(&format!("doctor finds {kind} with {words:?} at {}", self.name), is_found);
    }

    #[track_caller]
    pub(crate) fn wait_for_no_problem(&self, kind: &str) {
        wait_until(&format!("doctor finds no {kind} at {}", self.name), || self.problems(kind).is_empty());
    }

    /// Stops the agent, and waits until `witness` knows that it has no way there.
    #[track_caller]
    pub(crate) fn stop_in_sight_of(&mut self, witness: &Self) {
        self.stop();
        wait_until(&format!("{} misses {}", witness.name, self.name), || {
            witness.live_path(&self.name).is_none()
        });
    }

    /// The path to `site`, if every link on it is up.
    #[track_caller]
    pub(crate) fn live_path(&self, site: &str) -> Option<Vec<String>> {
        let routes = self.json("routes --json");
        let route = routes.as_array().unwrap().iter().find(|it| it["site"] == site && it["up"] == true)?;
        Some(serde_json::from_value(route["path"].clone()).unwrap())
    }

    /// Waits until this is the live path to its last site.
    #[track_caller]
    pub(crate) fn wait_for_path(&self, path: &[&str]) {
        let found = || self.live_path(path.last().unwrap()).is_some_and(|live| live == path);
        wait_until(&format!("{} has the path {path:?}", self.name), found);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            show_end(&format!("earlier agents of {}", self.name), &self.earlier_logs);
        }
    }
}

fn copy_tree(from: &Path, to: &Path) {
    Invocation::of("cp").arg("-a").arg(from).arg(to).ok();
}
