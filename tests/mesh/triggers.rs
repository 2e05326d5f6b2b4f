//! Tests `[[trigger]]`, which makes the agent run a command for each message.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Invocation, Mesh, Site, wait_until};

fn site_with_trigger(script: &str, keys: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.configure(&format!("[[trigger]]\nqueue = 'work'\ncommand = ['sh', '-c', '''{script}''']\n{keys}"));
    site.start();
    site
}

#[test]
fn message_is_passed_on_stdin_and_never_executed() {
    let site = site_with_trigger(r#"printf '%s:' "$WAYPOST_FROM"; cat"#, "");
    let body = "$(touch made) `touch made`; touch made\n";
    assert_eq!(
        site.command("call work --header a=$(touch${IFS}made)").arg(body).ok(),
        format!("solo:{body}")
    );
    assert!(!site.dir.join("made").exists());
}

#[test]
fn workers_limits_concurrent_commands() {
    let site =
        site_with_trigger(r#"touch "$(cat).begun"; until [ -e go ]; do sleep 0.05; done"#, "workers = 3");
    site.command("send work --lines").stdin("a\nb\nc\nd\ne").ok();
    wait_until("three commands have started", || {
        ["a", "b", "c"].iter().all(|it| site.dir.join(format!("{it}.begun")).exists())
    });
    assert_eq!((site.leased("work"), site.ready("work")), (3, 2));
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("all the commands have finished", || site.leased("work") + site.ready("work") == 0);
}

#[test]
fn timed_out_command_is_killed_with_its_children() {
    let script = r#"[ "$WAYPOST_ATTEMPT" = 1 ] || exec echo again; sleep 1000 & echo $! > child; wait"#;
    let site = site_with_trigger(script, "timeout = '2s'");
    assert_eq!(site.ok("call work x"), "again");
    wait_for_process_exit(&site, "child");
}

/// Waits for the exit of the process whose id a command has written to `file`.
#[track_caller]
fn wait_for_process_exit(site: &Site, file: &str) {
    let process = fs::read_to_string(site.dir.join(file)).unwrap();
    let state = || fs::read_to_string(format!("/proc/{}/stat", process.trim()));
    wait_until("the process has exited", || state().ok().is_none_or(|state| state.contains(") Z ")));
}

#[test]
fn command_finishes_without_waiting_for_its_background_children() {
    let script = "(until [ -e go ] || [ ! -e waypost.toml ]; do sleep 0.05; done; touch went) & echo started";
    let site = site_with_trigger(script, "");
    assert_eq!(site.ok("call work x"), "started");
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("the background process has finished", || site.dir.join("went").exists());
}

#[test]
fn dead_letter_contains_the_commands_last_stderr() {
    let site =
        site_with_trigger("echo \"no stock $WAYPOST_ATTEMPT\" >&2; exit 3", "[queue.work]\nmax_attempts = 2");
    site.command("call work x").fails(5, "no stock 2");
    assert_eq!(site.json("dead list --json")[0]["failure"], "exhausted");
    assert!(site.ok("dead list --json").contains("no stock 2") && !site.log().contains("tried again"));
}

#[test]
fn later_message_waits_for_one_that_keeps_failing() {
    let site =
        site_with_trigger("b=$(cat); [ $b = b ] || [ $WAYPOST_ATTEMPT = 3 ] || exit 1; echo $b >> done", "");
    site.command("send work --lines").stdin("a\nb").ok();
    let done = || fs::read_to_string(site.dir.join("done")).unwrap_or_default();
    wait_until("both messages are done", || done().len() == 4);
    assert_eq!(done(), "a\nb\n");
}

#[test]
fn exit_status_75_pauses_the_queue_in_order_and_costs_no_attempt() {
    let script = "[ -e go ] || exit 75; cat >> done; echo $WAYPOST_ATTEMPT >> done";
    let site = site_with_trigger(script, "[queue.work]\nmax_attempts = 1");
    site.command("send work --lines").stdin("a\nb").ok();
    site.wait_for_problem("door-outage", "status 75");
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("both messages are done", || {
        fs::read_to_string(site.dir.join("done")).is_ok_and(|it| it == "a1\nb1\n")
    });
    site.wait_for_no_problem("door-outage");
}

#[test]
fn command_gets_headers_the_usual_umask_and_the_original_file_limit() {
    let script =
        r#"echo "$WAYPOST_FILENAME $WAYPOST_HEADER_ORDER_NO $WAYPOST_HEADERS $(umask) $(ulimit -n)""#;
    let mut site = site_with_trigger(script, "");
    site.stop();
    let agent = Invocation::of("sh").args(["-c", "umask 077; ulimit -S -n 500; exec \"$0\" agent"]);
    site.start_as(agent.arg(env!("CARGO_BIN_EXE_waypost")).env("WAYPOST_DIR", &site.dir));
    assert_eq!(
        site.ok("call work x --header filename=../a.txt --header order-no=7"),
        r#"a.txt 7 {"filename":"../a.txt","order-no":"7"} 0022 500"#
    );
}

#[test]
fn failure_is_logged_with_the_end_of_stderr_on_one_line() {
    let site = site_with_trigger(
        r#"yes noise | head -c 100000 >&2; printf 'no stock\nERROR forged' >&2; exit 65"#,
        "",
    );
    site.command("call work x").fails(5, "no stock");
    assert!(site.log().contains("no stock ERROR forged") && site.log().len() < 5000);
}

#[test]
fn missing_program_costs_no_attempt() {
    let mut site = Mesh::new().found("solo");
    site.configure("[[trigger]]\nqueue = 'work'\ncommand = ['./ship']");
    site.start();
    let id = site.ok("call work x --async");
    site.agent().wait_for_stderr("cannot start \"./ship\"");
    let draft = site.dir.join("draft");
    fs::write(&draft, "#!/bin/sh\nprintf $WAYPOST_ATTEMPT").unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o700)).unwrap();
    fs::rename(draft, site.dir.join("ship")).unwrap();
    assert_eq!(site.ok(&format!("poll {id} --timeout 1m")), "1");
}

#[test]
fn stop_kills_a_command_and_its_message_is_served_after_restart() {
    let script = "[ -e begun ] || { touch begun; sleep 1000; }; cat";
    let mut site = site_with_trigger(script, "[queue.work]\nmax_attempts = 1");
    let id = site.ok("call work kept --async");
    wait_until("the command has started", || site.dir.join("begun").exists());
    site.restart();
    assert_eq!(site.ok(&format!("poll {id} --timeout 1m")), "kept");
}

#[test]
fn command_dies_with_its_agent_and_never_sees_a_truncated_body() {
    let script = "sleep 1000 & echo $! > child; echo $$ > draft; mv draft itself; until [ -e go ]; do :; done; \
                  cat > /dev/null; touch finished";
    let mut site = site_with_trigger(script, "");
    site.command("send work").stdin(vec![b'x'; 3 << 20]).ok();
    wait_until("the command has started", || site.dir.join("itself").exists());
    site.agent().signal(rustix::process::Signal::STOP);
    fs::write(site.dir.join("go"), "").unwrap();
    site.kill();
    ["itself", "child"].into_iter().for_each(|file| wait_for_process_exit(&site, file));
    assert!(!site.dir.join("finished").exists());
}

#[test]
fn command_of_serve_dies_with_serve() {
    let site = Mesh::single();
    site.ok("send work x");
    let serve = site.command("serve work -- sh -c").arg("echo $$ > draft; mv draft itself; sleep 1000");
    let serve = serve.current_dir(&site.dir).spawn();
    wait_until("the command has started", || site.dir.join("itself").exists());
    drop(serve);
    wait_for_process_exit(&site, "itself");
}

#[test]
fn reject_command_fails_a_leased_request() {
    let site = Mesh::single();
    let id = site.ok("call work x --async");
    let lease = site.recv_lease("work --lease 1m");
    site.command(&format!("reject {lease}")).arg("no such customer").ok();
    site.command(&format!("poll {id}")).fails(5, "no such customer");
    site.command(&format!("reject {lease}")).fails(5, "lapsed");
}
