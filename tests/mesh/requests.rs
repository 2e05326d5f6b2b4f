//! Tests requests and replies through `call`, `poll`, `reply` and `serve`.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Invocation, Mesh, Process, Site, wait_until};

fn serve(site: &Site, script: &str) -> Process {
    site.command("serve work -- sh -c").arg(script).spawn()
}

#[test]
fn serve_passes_the_message_to_a_command_and_replies_with_its_output() {
    let [shop, hq] = Mesh::line(["shop", "hq"]);
    let server = serve(&hq, r#"printf '%s %s %s ' "$WAYPOST_ID" "$WAYPOST_FROM" "$WAYPOST_ATTEMPT"; cat"#);
    let id = shop.ok("call work@hq hello --async");
    for _ in 0..2 {
        assert_eq!(shop.ok(&format!("poll {id} --timeout 1m")), format!("{id} shop 1 hello"));
    }
    server.signal(Signal::TERM);
    server.wait().ok();
}

#[test]
fn largest_inline_body_passes_through_serve_unchanged() {
    let site = Mesh::single();
    let _server = site.command("serve work -- cat").spawn();
    let body: Vec<u8> = (0..1 << 20).map(|at| (at % 251) as u8).collect();
    assert!(site.command("call work").stdin(&body).run().stdout == body);
}

#[test]
fn failing_command_is_retried_unless_it_rejects_the_message() {
    let site = Mesh::single();
    let _server = serve(
        &site,
        r#"case $(cat) in
             flaky) [ "$WAYPOST_ATTEMPT" = 3 ] && echo "third time";;
             wrong) exit 65;;
             wordy) yes;;
           esac"#,
    );
    assert_eq!(site.ok("call work flaky"), "third time");
    site.command("call work wrong").fails(5, "the command exited with status 65");
    let id = site.ok("call work wordy --async");
    site.command(&format!("poll {id} --timeout 1m")).fails(5, "printed more than a reply may hold");
    assert_eq!(site.count("dead"), 2);
}

#[test]
fn command_that_cannot_start_costs_no_attempt() {
    let site = Mesh::single();
    site.ok("send work one");
    site.command("serve work --").arg(site.scratch("missing")).fails(1, "cannot start");
    assert_eq!(site.json("recv work --json")["attempt"], 1);
}

#[test]
fn running_command_survives_an_agent_crash_and_sigterm() {
    let mut site = Mesh::single();
    let go = site.scratch("go");
    let script =
        r#"echo begun >&2; until [ -e "$GO" ]; do kill -0 $PPID || exit; sleep 0.02; done; echo done"#;
    let server = site.command("serve work -- sh -c").arg(script).env("GO", &go).spawn();
    let caller = site.command("call work one").spawn();
    server.wait_for_stderr("begun");

    site.kill();
    site.start();
    server.wait_for_stderr("the agent is back");
    wait_until("the server has leased its message again", || site.leased("work") == 1);
    server.signal(Signal::TERM);
    std::fs::write(go, "").unwrap();

    assert_eq!(caller.wait().ok(), "done\n");
    let ended = server.wait();
    assert_eq!((ended.status, ended.stderr.matches("begun").count()), (Some(0), 1));
}

#[test]
fn timed_out_or_interrupted_call_says_how_to_poll() {
    let site = Mesh::single();
    let timed_out = site.command("call work one --timeout 50ms").fails(4, "the request is still pending");
    let caller = site.command("call work two").spawn();
    site.wait_for_ready("work", 2);
    // The agent answers in order, so the caller has its id by the time that this later send is answered.
    site.ok("send other x");
    caller.signal(Signal::INT);
    let interrupted = caller.wait().fails(4, "the request is still pending");

    for (call, reply) in [(timed_out, "first"), (interrupted, "second")] {
        let hint = call.stderr.split_once("waypost ").unwrap().1;
        let poll =
            || Invocation::of("sh").arg("-c").arg(format!("$0 {hint}")).arg(env!("CARGO_BIN_EXE_waypost"));
        poll().fails(4, "no reply yet");
        let request = site.json("recv work --lease 1m");
        assert_eq!(request["expects_reply"], true);
        site.ok(&format!("reply {} {reply}", request["lease"].as_str().unwrap()));
        assert_eq!(poll().ok(), reply);
    }
}

#[test]
fn reply_to_sends_outcomes_to_a_third_site() {
    let [shop, hq, depot] = Mesh::line(["shop", "hq", "depot"]);
    let _server = serve(&hq, "grep good || exit 65");
    let ids = shop.command("call work@hq --lines --reply-to answers@depot").stdin("good\nbad\n").ok();
    let ids: Vec<_> = ids.lines().collect();

    let reply = depot.json("recv answers --json");
    assert_eq!([&reply["request"], &reply["from"], &reply["body"]], [ids[0], "hq", "good\n"]);
    assert_eq!(reply["failure"], json!(null));
    let failure = depot.json("recv answers --json");
    assert_eq!(failure["request"], ids[1]);
    assert_eq!(failure["failure"], "rejected");
    assert!(failure["cause"].as_str().unwrap().contains("status 65"));
    shop.command(&format!("poll {}", ids[0])).fails(1, "has no request");
}
