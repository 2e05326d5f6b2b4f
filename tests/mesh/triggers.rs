//! `[[trigger]]`: commands that the agent starts.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Invocation, Mesh, Site, wait_until};

fn triggered(script: &str, keys: &str) -> Site {
    let mut site = Mesh::new().found("solo");
    site.configure(&format!("[[trigger]]\nqueue = 'work'\ncommand = ['sh', '-c', '''{script}''']\n{keys}"));
    site.start();
    site
}

#[test]
fn a_message_is_input_and_never_part_of_a_command() {
    let site = triggered(r#"printf '%s:' "$WAYPOST_FROM"; cat"#, "");
    let body = "$(touch made) `touch made`; touch made\n";
    assert_eq!(
        site.command("call work --header a=$(touch${IFS}made)").arg(body).ok(),
        format!("solo:{body}")
    );
    assert!(!site.dir.join("made").exists());
}

#[test]
fn so_many_run_at_once_and_no_more() {
    let site = triggered(r#"touch "$(cat).begun"; until [ -e go ]; do sleep 0.05; done"#, "workers = 3");
    site.command("send work --lines").stdin("a\nb\nc\nd\ne").ok();
    wait_until("three have begun", || {
        ["a", "b", "c"].iter().all(|it| site.dir.join(format!("{it}.begun")).exists())
    });
    assert_eq!((site.leased("work"), site.ready("work")), (3, 2));
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("all are done", || site.leased("work") + site.ready("work") == 0);
}

#[test]
fn a_command_that_overruns_is_killed_with_all_that_it_started() {
    let script = r#"[ "$WAYPOST_ATTEMPT" = 1 ] || exec echo again; sleep 1000 & echo $! > child; wait"#;
    let site = triggered(script, "timeout = '2s'");
    assert_eq!(site.ok("call work x"), "again");
    wait_to_end(&site, "child");
}

/// Waits until the process has ended whose number a command has written to a file.
#[track_caller]
fn wait_to_end(site: &Site, file: &str) {
    let process = fs::read_to_string(site.dir.join(file)).unwrap();
    let state = || fs::read_to_string(format!("/proc/{}/stat", process.trim()));
    wait_until("it has gone", || state().ok().is_none_or(|state| state.contains(") Z ")));
}

#[test]
fn a_command_is_done_when_it_exits_whatever_it_leaves_running() {
    let script = "(until [ -e go ] || [ ! -e waypost.toml ]; do sleep 0.05; done; touch went) & echo started";
    let site = triggered(script, "");
    assert_eq!(site.ok("call work x"), "started");
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("what it left has lived on", || site.dir.join("went").exists());
}

#[test]
fn a_dead_letter_has_what_the_command_last_said() {
    let site = triggered("echo \"no stock $WAYPOST_ATTEMPT\" >&2; exit 3", "[queue.work]\nmax_attempts = 2");
    site.command("call work x").fails(5, "no stock 2");
    assert_eq!(site.json("dead list --json")[0]["failure"], "exhausted");
    assert!(site.ok("dead list --json").contains("no stock 2") && !site.log().contains("tried again"));
}

#[test]
fn a_command_that_asks_for_time_holds_all_messages_in_order_at_no_cost() {
    let script = "[ -e go ] || exit 75; cat >> done; echo $WAYPOST_ATTEMPT >> done";
    let site = triggered(script, "[queue.work]\nmax_attempts = 1");
    site.command("send work --lines").stdin("a\nb").ok();
    site.wait_for_problem("door-outage", "status 75");
    fs::write(site.dir.join("go"), "").unwrap();
    wait_until("both are done", || {
        fs::read_to_string(site.dir.join("done")).is_ok_and(|it| it == "a1\nb1\n")
    });
    site.wait_for_no_problem("door-outage");
}

#[test]
fn a_command_gets_the_headers_and_the_usual_limits() {
    let script =
        r#"echo "$WAYPOST_FILENAME $WAYPOST_HEADER_ORDER_NO $WAYPOST_HEADERS $(umask) $(ulimit -n)""#;
    let mut site = triggered(script, "");
    site.stop();
    let agent = Invocation::of("sh").args(["-c", "umask 077; ulimit -S -n 500; exec \"$0\" agent"]);
    site.start_as(agent.arg(env!("CARGO_BIN_EXE_waypost")).env("WAYPOST_DIR", &site.dir));
    assert_eq!(
        site.ok("call work x --header filename=../a.txt --header order-no=7"),
        r#"a.txt 7 {"filename":"../a.txt","order-no":"7"} 0022 500"#
    );
}

#[test]
fn a_failure_is_explained_by_what_the_command_said_and_that_stays_on_one_line() {
    let site =
        triggered(r#"yes noise | head -c 100000 >&2; printf 'no stock\nERROR forged' >&2; exit 65"#, "");
    site.command("call work x").fails(5, "no stock");
    assert!(site.log().contains(r"no stock\nERROR forged") && site.log().len() < 5000);
}

#[test]
fn messages_wait_uncounted_for_a_program_that_is_missing() {
    let mut site = Mesh::new().found("solo");
    site.configure("[[trigger]]\nqueue = 'work'\ncommand = ['./ship']");
    site.start();
    let id = site.ok("call work x --async");
    site.agent().wait_to_say("cannot start \"./ship\"");
    let draft = site.dir.join("draft");
    fs::write(&draft, "#!/bin/sh\nprintf $WAYPOST_ATTEMPT").unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o700)).unwrap();
    fs::rename(draft, site.dir.join("ship")).unwrap();
    assert_eq!(site.ok(&format!("poll {id} --timeout 1m")), "1");
}

#[test]
fn a_stop_cuts_a_command_short_and_its_message_is_served_after_the_next_start() {
    let script = "[ -e begun ] || { touch begun; sleep 1000; }; cat";
    let mut site = triggered(script, "[queue.work]\nmax_attempts = 1");
    let id = site.ok("call work kept --async");
    wait_until("it has begun", || site.dir.join("begun").exists());
    site.restart();
    assert_eq!(site.ok(&format!("poll {id} --timeout 1m")), "kept");
}

#[test]
fn a_command_dies_with_its_agent_and_never_takes_a_part_of_a_body_for_the_whole() {
    let script = "sleep 1000 & echo $! > child; echo $$ > draft; mv draft itself; until [ -e go ]; do :; done; \
                  cat > /dev/null; touch finished";
    let mut site = triggered(script, "");
    site.command("send work").stdin(vec![b'x'; 3 << 20]).ok();
    wait_until("it has begun", || site.dir.join("itself").exists());
    site.agent().signal(rustix::process::Signal::STOP);
    fs::write(site.dir.join("go"), "").unwrap();
    site.kill();
    ["itself", "child"].into_iter().for_each(|file| wait_to_end(&site, file));
    assert!(!site.dir.join("finished").exists());
}

#[test]
fn the_command_of_serve_dies_with_it() {
    let site = Mesh::single();
    site.ok("send work x");
    let serve = site.command("serve work -- sh -c").arg("echo $$ > draft; mv draft itself; sleep 1000");
    let serve = serve.current_dir(&site.dir).spawn();
    wait_until("it has begun", || site.dir.join("itself").exists());
    drop(serve);
    wait_to_end(&site, "itself");
}

#[test]
fn a_leased_message_is_rejected_from_the_command_line() {
    let site = Mesh::single();
    let id = site.ok("call work x --async");
    let lease = site.json("recv work --lease 1m")["lease"].as_str().unwrap().to_owned();
    site.command(&format!("reject {lease}")).arg("no such customer").ok();
    site.command(&format!("poll {id}")).fails(5, "no such customer");
    site.command(&format!("reject {lease}")).fails(5, "lapsed");
}
