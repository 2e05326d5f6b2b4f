//! Tests the agent under a service manager (readiness, reloads, the watchdog, stopping), and its log output.

use std::fs;
use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use waypost_mcl::protocol::Request;

use crate::harness::{
    Invocation, Mesh, Process, Site, WAIT_LIMIT, assert_numbered, numbered, wait_until, wait_within,
};
use crate::resources::{connect, frame};

/// A stand-in for systemd's notification socket.
struct Manager(UnixDatagram);

impl Manager {
    /// Starts the agent from a shell that sets `variables` and then calls exec, so `$$` is the agent's process id.
    fn start(site: &Site, variables: &str) -> (Self, Process) {
        let socket = UnixDatagram::bind(site.scratch("notify")).unwrap();
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        let script = format!("{variables} exec \"$0\" agent --dir \"$1\"");
        let shell = Invocation::of("sh").args(["-c", &script, env!("CARGO_BIN_EXE_waypost")]).arg(&site.dir);
        (Self(socket), shell.env("NOTIFY_SOCKET", site.scratch("notify")).spawn())
    }

    fn next(&self) -> String {
        let mut notice = [0; 1024];
        let length = self.0.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..length]).into()
    }

    /// The next notification, skipping any `EXTEND_TIMEOUT`.
    fn next_state(&self) -> String {
        std::iter::repeat_with(|| self.next()).find(|notice| !notice.starts_with("EXTEND_TIMEOUT")).unwrap()
    }
}

#[test]
fn manager_is_notified_of_readiness_reloads_and_stop() {
    let site = Mesh::new().found("solo");
    let (manager, agent) = Manager::start(&site, "");
    assert_eq!(manager.next_state(), "READY=1\n");
    site.ok("send orders crates");

    let mut last = 0;
    for (config, status) in [("", "STATUS=\n"), ("nonsense", "STATUS=The last reload failed")] {
        site.configure(config);
        agent.signal(Signal::HUP);
        let time = manager
            .next()
            .strip_prefix("RELOADING=1\nMONOTONIC_USEC=")
            .unwrap()
            .trim()
            .parse::<u64>()
            .unwrap();
        assert!(time > std::mem::replace(&mut last, time));
        assert!(manager.next().starts_with(&format!("READY=1\n{status}")));
    }
    agent.signal(Signal::TERM);
    assert_eq!(manager.next(), "STOPPING=1\n");
    agent.wait().ok();
}

#[test]
fn agent_feeds_the_watchdog() {
    let site = Mesh::new().found("solo");
    let (manager, _agent) = Manager::start(&site, "WATCHDOG_PID=$$ WATCHDOG_USEC=40000");
    assert_eq!([(); 3].map(|()| manager.next_state()), ["READY=1\n", "WATCHDOG=1\n", "WATCHDOG=1\n"]);
}

#[test]
fn unresponsive_manager_does_not_block_the_agent() {
    let site = Mesh::new().found("solo");
    let (manager, _agent) = Manager::start(&site, "WATCHDOG_PID=$$ WATCHDOG_USEC=40000");
    assert_eq!(manager.next_state(), "READY=1\n");
    // The socket's queue is full once it refuses a datagram from a new sender.
    let is_full = || {
        let other = UnixDatagram::unbound().unwrap();
        other.set_nonblocking(true).unwrap();
        other.send_to(b"", site.scratch("notify")).is_err()
    };
    wait_until("the manager's queue is full", || (0..100).any(|_| is_full()));
    site.ok("reload");
    site.ok("send orders crates");
}

/// Starts an agent whose log goes to a pipe.
fn start_piped(site: &Site, format: &str) -> (PipeReader, Process) {
    let (log, pipe) = std::io::pipe().unwrap();
    let shell = Invocation::of("sh").args(["-c", "exec \"$0\" agent 2>&1", env!("CARGO_BIN_EXE_waypost")]);
    let agent = shell.env("WAYPOST_DIR", &site.dir).env("WAYPOST_LOG_FORMAT", format).stdout(pipe).spawn();
    wait_until("the agent answers", || site.command("status").run().status == Some(0));
    (log, agent)
}

/// Makes the agent log `count` warnings, each about a client that does not start with a hello.
fn provoke_warnings(site: &Site, count: usize) {
    for _ in 0..count {
        let mut client = connect(site);
        client.write_all(&frame(1, Request::Status)).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn unread_log_does_not_block_the_agent_and_dropped_lines_are_counted() {
    const WARNINGS: usize = 4000;
    let site = Mesh::new().found("solo");
    let (log, agent) = start_piped(&site, "json");
    provoke_warnings(&site, WARNINGS);
    site.ok("send orders crates");
    assert_eq!(site.ok("recv orders"), "crates");
    fs::rename(&site.dir, site.scratch("moved")).unwrap();
    assert_eq!(agent.wait().status, Some(1));

    let message =
        |line: String| serde_json::from_str::<Value>(&line).unwrap()["message"].as_str().map(String::from);
    let log = Vec::from_iter(BufReader::new(log).lines().map(|line| message(line.unwrap()).unwrap()));
    let dropped = |line: &String| line.split_once(" lines of the log were dropped")?.0.parse::<usize>().ok();
    let (dropped, kept) = (
        log.iter().filter_map(dropped).sum::<usize>(),
        log.iter().filter(|line| line.contains("hello")).count(),
    );
    assert!(dropped > 0 && dropped + kept == WARNINGS, "{dropped} were dropped and {kept} kept");
    assert!(log.last().unwrap().contains("has been removed or moved"), "{:?}", log.last());
}

#[test]
fn closed_log_does_not_block_the_agent_and_next_start_logs_the_last_error() {
    let mut site = Mesh::new().found("solo");
    let (log, agent) = start_piped(&site, "text");
    drop(log);
    provoke_warnings(&site, 10);
    site.ok("send orders crates");

    let (log, pipe) = std::io::pipe().unwrap();
    drop(log);
    let second = Invocation::of("sh").args(["-c", "exec \"$0\" agent 2>&1", env!("CARGO_BIN_EXE_waypost")]);
    assert_eq!(second.env("WAYPOST_DIR", &site.dir).stdout(pipe).run().status, Some(1));
    drop(agent);
    site.start();
    site.agent().wait_for_stderr("ended with an error that it could not log: another agent is already");
}

#[test]
fn blocked_audit_log_does_not_block_the_agent() {
    let mut site = Mesh::new().found("solo");
    Invocation::of("mkfifo").arg(site.dir.join("audit.log")).ok();
    site.start();
    site.ok("send orders crates");
    site.ok("queue purge orders");
    assert_eq!(site.ready("orders"), 0);
    assert!(fs::read_to_string(site.dir.join("audit.log")).unwrap().contains("queue purge orders"));
}

#[test]
fn every_line_of_a_json_log_is_an_object() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let shop = mesh.join("shop", &[&hq]);
    hq.start();
    let agent = shop.command("agent --log-format json").spawn();
    agent.wait_for_stderr("link up");
    let second = shop.command("agent").env("WAYPOST_LOG_FORMAT", "JSON").fails(1, "already running");
    agent.signal(Signal::TERM);

    let log = agent.wait().stderr + &second.stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    assert!(lines.iter().any(|line| line["message"] == "link up" && line["peer"] == "hq"));
    assert_eq!(lines.last().unwrap()["level"], "ERROR");
    shop.command("agent --log-format xml").fails(2, "text, json");
}

#[test]
fn stop_under_load_is_clean_and_prompt() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    // A consumer that has stopped reading must not delay the stop.
    let stuck = hq.command("recv ballast --follow").spawn();
    hq.send_numbered("ballast", 0..1);
    stuck.wait_for_lines(1);
    stuck.signal(Signal::STOP);
    hq.send_numbered("ballast", 0..5000);

    let consumer = hq.command("recv orders --count 20000").spawn();
    let sender = shop.command("send orders@hq --lines").stdin(numbered(0..20_000)).spawn();
    for round in 1..=4 {
        wait_until("more messages have arrived", || consumer.stdout().len() > round * 3000 * 257);
        let site = if round % 2 == 0 { &mut hq } else { &mut shop };
        site.agent().signal(Signal::TERM);
        // Four seconds is far more than a stop takes, and less than any time-out of a link or a client.
        let stop_message = format!("site \"{}\" has stopped", site.name);
        wait_within(Duration::from_secs(4), "the agent has stopped", || {
            site.agent().stderr().contains(&stop_message)
        });
        site.restart();
    }
    assert_eq!(sender.wait().ok().lines().count(), 20_000);
    assert_numbered(&consumer.wait().ok(), 0..20_000);
}
