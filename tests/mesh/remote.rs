//! Tests remote clients, which reach an agent over QUIC with their own credentials, and fail over between agents.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use futures_util::TryStreamExt;
use rustix::process::Signal;
use waypost_mcl::trust::{Credentials, armour};
use waypost_mcl::{Client, Error, Event, wire};

use crate::harness::{Invocation, Mesh, Site, WAIT_LIMIT, file_mode, numbered, waypost};

/// The credentials file of a remote client called `till`.
struct RemoteClient(PathBuf);

impl RemoteClient {
    fn invited(founder: &Site, agents: &[&Site]) -> Self {
        let file = founder.scratch("client");
        let peers = agents.iter().map(|agent| format!("--peer={}", agent.address()));
        founder.command("invite till --client --out").arg(&file).args(peers).ok();
        Self(file)
    }

    fn command(&self, arguments: &str) -> Invocation {
        waypost("--agent").arg(&self.0).args(arguments.split_whitespace())
    }
}

#[test]
fn client_refuses_an_agent_that_was_revoked_before_its_credentials_were_written() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let till = RemoteClient::invited(&hq, &[&shop]);
    till.command("status").ok();
    hq.ok("revoke shop");
    fs::remove_file(&till.0).unwrap();
    RemoteClient::invited(&hq, &[&shop]).command("status").fails(1, "its key has been revoked");
}

#[test]
fn remote_client_sends_receives_and_calls() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let till = RemoteClient::invited(&hq, &[&shop]);
    assert_eq!(file_mode(&till.0), 0o600);

    let large = "x".repeat(1 << 20);
    assert!(till.command("send notes").stdin(&large).ok().starts_with("shop-"));
    assert!(waypost("recv notes").env("WAYPOST_AGENT", &till.0).ok() == large);
    shop.assert_empty("notes");
    shop.agent().wait_for_stderr("client \"till\" has connected from 127.0.0.1");

    till.command("call shout@hq early --timeout 1ms").fails(4, "--agent");
    let _server = hq.command("serve shout -- tr a-z A-Z").spawn();
    assert_eq!(till.command("call shout@hq hello").ok(), "HELLO");

    assert!(hq.command("send notes x").env("WAYPOST_AGENT", &till.0).ok().starts_with("hq-"));
    till.command("status --dir .").fails(2, "give one of them");
    till.command("check").fails(2, "leave --agent out");
}

#[test]
fn remote_pipeline_survives_an_agent_crash_without_duplicates() {
    let mut solo = Mesh::single();
    let mut sender = RemoteClient::invited(&solo, &[]).command("send q --lines").piped().spawn();
    let mut input = sender.input();
    let writer = std::thread::spawn(move || input.write_all(numbered(0..60_000).as_bytes()).map(|()| input));
    sender.wait_for_lines(1000);
    solo.kill();
    solo.start();
    sender.wait_for_stderr("the agent is back");
    drop(writer.join().unwrap().unwrap());

    assert_eq!(sender.wait().ok().lines().count(), 60_000);
    solo.recv_numbered("q", 0..60_000);
    solo.assert_empty("q");
}

#[test]
fn client_uses_the_first_agent_that_answers() {
    let [mut hq, mut spare] = Mesh::line(["hq", "spare"]);
    let till = RemoteClient::invited(&hq, &[&hq, &spare]);
    assert!(till.command("send q one").ok().starts_with("hq-"));

    hq.kill();
    let sent = till.command("send q two").run();
    assert!(sent.ok().starts_with("spare-") && sent.stderr.contains("failed over to the agent of \"spare\""));

    spare.kill();
    let failed = till.command("status").fails(3, &format!("{} (no reply to the handshake)", hq.address()));
    failed.fails(3, &format!("{} (no reply to the handshake)", spare.address()));
}

#[tokio::test]
async fn failover_repeats_no_request_with_an_unknown_outcome() {
    let [mut hq, spare] = Mesh::line(["hq", "spare"]);
    let (tell, mut events) = tokio::sync::mpsc::channel(8);
    let connect = Client::connect_remote(RemoteClient::invited(&hq, &[&hq, &spare]).0);
    let client = connect.on_event(move |event| tell.try_send(event).unwrap()).await.unwrap();
    client.send("jobs", "at hq").await.unwrap();
    let poller = client.call("unserved", "?").await.unwrap();
    let mut jobs = client.consume("jobs").timeout(WAIT_LIMIT).await.unwrap();
    let held = jobs.try_next().await.unwrap().unwrap();

    // The agent is paused instead of killed, so that the client sees only silence until it fails over.
    hq.agent().signal(Signal::STOP);
    let while_lost = async {
        assert_eq!(events.recv().await, Some(Event::Lost));
        client.send("q", "never sent to hq").await
    };
    let (unanswered, reply, verdict, later) =
        tokio::join!(client.send("q", "unanswered"), poller.wait(), held.ack(), while_lost);
    assert!(matches!(unanswered, Err(Error::OutcomeUnknown)), "{unanswered:?}");
    assert!(matches!(verdict, Err(Error::OutcomeUnknown)), "{verdict:?}");
    assert!(matches!(reply, Err(Error::FellOver)), "{reply:?}");
    assert_eq!(later.unwrap().origin().as_str(), "spare");
    assert_eq!(events.recv().await, Some(Event::FellOver(client.site())));

    client.send("jobs", "at spare").await.unwrap();
    assert_eq!(jobs.try_next().await.unwrap().unwrap().body(), "at spare");
    client.close().await.unwrap();
    assert_eq!(spare.ok("recv q"), "never sent to hq");
    spare.assert_empty("q");
    hq.kill();
    hq.start();
    assert_eq!(hq.ok("recv jobs"), "at hq");
}

#[test]
fn remote_serve_fails_over_to_the_next_agent() {
    let [mut hq, spare] = Mesh::line(["hq", "spare"]);
    let _server = RemoteClient::invited(&hq, &[&hq, &spare]).command("serve shout -- tr a-z A-Z").spawn();
    assert_eq!(hq.ok("call shout one"), "ONE");
    hq.stop();
    assert_eq!(spare.ok("call shout two"), "TWO");
}

#[test]
fn credentials_of_another_mesh_are_rejected_at_both_ends() {
    let (ours, theirs) = (Mesh::single(), Mesh::new().found("other"));
    RemoteClient::invited(&theirs, &[&ours]).command("send q x").fails(1, "different meshes");
    ours.agent().wait_for_stderr("different meshes");
    ours.assert_empty("q");
}

#[test]
fn client_and_site_keys_are_not_interchangeable() {
    let solo = Mesh::single();
    let till = RemoteClient::invited(&solo, &[]);
    waypost("join").arg(&till.0).arg("--dir").arg(solo.scratch("new")).fails(1, "a client's credentials");
    RemoteClient(solo.dir.join("site.key")).command("status").fails(1, "waypost invite --client");
    solo.command("invite x --client --leaf --out x").fails(2, "--leaf");
    for limited_site in ["--look", "--leaf --send q@hq", "--can-invite --recv q"] {
        solo.command(&format!("invite x {limited_site} --out x")).fails(2, "add --client");
    }

    // The credentials file is rewritten to contain the site's own key.
    let site = waypost_site::Site::open(&solo.dir).unwrap();
    let keys = wire::decode(&wire::encode(site.identity().keys())).unwrap();
    let relabelled = Credentials { keys, ..Credentials::load(&till.0).unwrap() };
    fs::write(&till.0, armour::write("", &relabelled)).unwrap();
    till.command("status").fails(1, "is a site, and a site's key cannot be used by a client");
    solo.agent().wait_for_stderr("is a site, and a site's key cannot be used by a client");
}
