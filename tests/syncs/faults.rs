//! Tests syncs that fail, and disk calls that hang. strace attaches to a running agent and injects each fault.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use waypost_mcl::{Address, Client};

use crate::harness::{Invocation, Mesh, Process, Site, random_bytes, wait_until, waypost};
use crate::trace::{Call, Effect, Trace, strace};

/// Injects `fault` into the agent's calls on its store, until the returned process is dropped. The trace goes to the
/// scratch file `faults`.
fn inject(site: &Site, agent: &Process, fault: &str) -> Process {
    let strace = Invocation::of("strace").args(["--follow-forks", "--decode-fds", "--string-limit=2000000"]);
    let strace = strace.args(["--trace=pread64,pwrite64,fsync,fdatasync", &format!("--inject={fault}")]);
    let strace = strace.arg("--trace-path").arg(site.dir.join("store.redb"));
    let strace = strace.arg("--trace-path").arg(site.dir.join("store.data"));
    let strace =
        strace.arg("--output").arg(site.scratch("faults")).arg(format!("--attach={}", agent.id())).spawn();
    strace.wait_for_stderr("attached");
    strace
}

/// Whether the first sync after the last write of `marker` to the store succeeded.
fn is_rewritten(trace: &Trace, marker: &str) -> bool {
    let writes = |call: &&Call| matches!(call.effect, Effect::Write(_)) && call.text.contains(marker);
    trace.calls.iter().rfind(writes).is_some_and(|write| trace.is_durable(write, trace.end))
}

/// Makes the sync of a message's commit fail. Returns strace, the sender, the message's queue, and a marker: some of its
/// encrypted body, as strace prints it.
///
/// The injected fault may hit a different sync, such as that of an earlier commit or of the file's growth. The function
/// then tries again with a new message.
fn fail_a_commit(site: &Site) -> (Process, Process, String, String) {
    for attempt in 0..10 {
        wait_until("the agent answers", || site.command("status").run().status == Some(0));
        let strace = inject(site, site.agent(), "fsync,fdatasync:error=EIO");
        let queue = format!("queue-{attempt}");
        // A body this large has its own blocks, so no later commit rewrites it by chance.
        let sender = site.command("send").arg(&queue).stdin(random_bytes(attempt, 32_768)).spawn();
        let mut before_failure = None;
        wait_until("a sync has failed", || {
            let trace = fs::read_to_string(site.scratch("faults")).unwrap();
            before_failure =
                trace.split_once("(INJECTED)").map(|(before, _)| Trace::parse(before, &site.dir));
            before_failure.is_some()
        });
        let is_body = |call: &&Call| {
            call.effect == Effect::Write(site.dir.join("store.data")) && call.bytes() == 32_768
        };
        if let Some(write) = before_failure.unwrap().calls.iter().find(is_body) {
            return (strace, sender, queue, write.text[1000..1200].into());
        }
    }
    panic!("no injected fault hit the message's commit");
}

#[test]
fn commit_whose_sync_failed_is_rewritten_before_it_is_acknowledged() {
    let site = Mesh::single();
    let (failing, sender, _, marker) = fail_a_commit(&site);
    // The fault is removed while the agent waits to reopen its store, and a second trace records what follows.
    let failures = || site.log().matches("the store failed").count();
    let before = failures();
    wait_until("the store has failed again", || failures() > before);
    site.agent().signal(Signal::STOP);
    assert_eq!(sender.stdout(), "");
    drop(failing);
    let _recovered = inject(&site, site.agent(), "fsync:delay_enter=1us");
    site.agent().signal(Signal::CONT);
    sender.wait().ok();
    assert!(is_rewritten(&Trace::read(&site.scratch("faults")), &marker));
}

#[test]
fn commit_whose_sync_failed_is_rewritten_after_a_crash() {
    let mut site = Mesh::single();
    let (failing, sender, queue, marker) = fail_a_commit(&site);
    site.kill();
    assert_eq!(sender.stdout(), "");
    drop((failing, sender));

    let output = site.scratch("trace");
    let command = strace(&output).args(["--daemonize", env!("CARGO_BIN_EXE_waypost"), "agent"]);
    let agent = command.env("WAYPOST_DIR", &site.dir).spawn();
    agent.wait_for_stderr("is ready");
    assert_eq!(site.ready(&queue), 1, "the commit should still be in the page cache");
    assert!(is_rewritten(&Trace::read(&output), &marker));
}

/// Waits until `doctor` reports a stalled disk. Checks that it reports that only once, and does not blame the agent.
#[track_caller]
fn wait_for_stall(doctor: impl Fn() -> Invocation) {
    let mut found = String::new();
    wait_until("doctor reports the stalled disk", || {
        found = doctor().run().text();
        found.starts_with("critical [disk-stalled]")
    });
    assert!(!found.contains("no-agent") && found.matches("disk-stalled").count() == 1, "{found}");
}

/// Sends some small messages, which the agent takes until its next commit is full, and returns whether the core has
/// stopped reading requests. A checkup needs no commit, so it times out only if it is stuck behind
/// the earlier request.
fn is_congested(site: &Site) -> bool {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::connect(&site.dir).await.unwrap();
        let (queue, short) = ("small".parse::<Address>().unwrap(), Duration::from_millis(10));
        let send = |seed| client.send(&queue, random_bytes(seed, 20_000)).timeout(short).into_future();
        assert!(join_all((0..400).map(send)).await.iter().all(Result::is_err));
        client.routes().timeout(Duration::from_millis(10)).await.unwrap_err();
        client.checkup().timeout(Duration::from_secs(1)).await.is_err()
    })
}

#[test]
fn hung_sync_is_reported_by_doctor_under_load_and_nothing_is_confirmed() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let credentials = hq.scratch("client");
    hq.command("invite admin --client --out").arg(&credentials).ok();
    let remote_doctor = || waypost("doctor --agent").arg(&credentials);
    wait_until("the remote client is known", || remote_doctor().run().status == Some(0));
    let hanging = inject(&hq, hq.agent(), "fdatasync:delay_enter=600s");
    let id = shop.ok("send orders@hq crates");
    wait_until("the site's disk is known to hang", || {
        assert_ne!(shop.json(&format!("trace {id} --json"))["state"], "delivered");
        hq.log().contains("the disk has not answered")
    });
    wait_for_stall(|| hq.command("doctor"));

    // The sends add up to more than one commit can hold, so the core stops reading requests.
    let mut senders = Vec::new();
    wait_until("the core is congested", || {
        senders.push(hq.command("send bulk").stdin(random_bytes(senders.len() as u64, 1 << 20)).spawn());
        is_congested(&hq)
    });
    wait_for_stall(|| hq.command("doctor"));
    wait_for_stall(remote_doctor);
    assert!(senders.iter().all(|sender| sender.stdout().is_empty()));

    drop(hanging);
    shop.wait_for_trace(&id, "delivered", "hq");
    senders.into_iter().for_each(|sender| drop(sender.wait().ok()));
    hq.agent().wait_for_stderr("the disk answers again");
}

#[test]
fn hung_read_is_reported_by_doctor() {
    let mut site = Mesh::single();
    (0..20).for_each(|batch| site.send_numbered("orders", 100 * batch..100 * (batch + 1)));
    site.restart();
    let hanging = inject(&site, site.agent(), "pread64:delay_enter=600s");
    let consumer = site.command("recv orders --count 2000").spawn();
    site.agent().wait_for_stderr("the disk has not answered");
    wait_for_stall(|| site.command("doctor --timeout 500ms"));
    drop(hanging);
    assert_eq!(consumer.wait().ok().lines().count(), 2000);
}

#[test]
fn hung_disk_starves_the_watchdog_and_the_agent_can_still_stop() {
    let site = Mesh::new().found("solo");
    let manager = UnixDatagram::bind(site.scratch("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    let shell =
        Invocation::of("sh").args(["-c", "WATCHDOG_PID=$$ exec \"$0\" agent", env!("CARGO_BIN_EXE_waypost")]);
    let shell = shell.env("WAYPOST_DIR", &site.dir).env("NOTIFY_SOCKET", site.scratch("notify"));
    let agent = shell.env("WATCHDOG_USEC", "800000").spawn();
    agent.wait_for_stderr("is ready");
    let is_fed = || manager.recv(&mut [0; 100]).is_ok();

    let hanging = inject(&site, &agent, "fdatasync:delay_enter=600s");
    let sender = site.command("send orders crates").spawn();
    wait_until("the watchdog starves", || !is_fed() && agent.stderr().contains("the disk has not answered"));
    drop(hanging);
    wait_until("the watchdog is fed again", is_fed);
    sender.wait().ok();

    let hanging = inject(&site, &agent, "fdatasync:delay_enter=600s");
    let sender = site.command("send orders more").spawn();
    wait_until("the sync has begun", || {
        fs::read_to_string(site.scratch("faults")).unwrap().contains("fdatasync(")
    });
    agent.signal(Signal::TERM);
    agent.wait_for_stderr("has stopped");
    drop(hanging);
    agent.wait().ok();
    assert_eq!(sender.stdout(), "");
}
