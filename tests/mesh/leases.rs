//! Tests leases: what happens to a message between its delivery and its acknowledgement.

use std::io::{Read, Write};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Mesh, Site, assert_numbered, wait_until};

/// Receives the next message of `work` with a lease of `time`. Returns the lease and the message.
fn take(site: &Site, time: &str) -> (String, Value) {
    let message = site.json(&format!("recv work --lease {time}"));
    (message["lease"].as_str().unwrap().to_owned(), message)
}

#[test]
fn messages_of_a_killed_consumer_are_redelivered() {
    let site = Mesh::single();
    site.send_numbered("work", 0..2000);
    let (mut printed, pipe) = std::io::pipe().unwrap();
    site.command("send work --priority high").stdin(vec![b'x'; 1 << 20]).ok();
    let stuck = site.command("recv work --follow").stdout(pipe).spawn();
    std::io::Read::read_exact(&mut printed, &mut [0]).unwrap();

    drop(stuck);
    site.wait_for_ready("work", 2001);
    assert_eq!(site.json("recv work --json")["attempt"], 2);
    site.recv_numbered("work", 0..2000);
}

#[test]
fn several_consumers_share_a_queue() {
    let site = Mesh::single();
    let consumers = [(); 3].map(|()| site.command("recv work --count 1000").spawn());
    site.send_numbered("work", 0..3000);

    let printed: String = consumers.map(|consumer| consumer.wait().ok()).concat();
    let mut lines: Vec<_> = printed.lines().collect();
    lines.sort_by_key(|line| line[..10].trim().parse::<usize>().unwrap());
    assert_numbered(&lines.join("\n"), 0..3000);
    site.assert_empty("work");
}

#[test]
fn recv_takes_no_more_than_it_prints() {
    let site = Mesh::single();
    site.send_numbered("work", 0..100);
    site.recv_numbered("work", 0..7);
    assert_eq!((site.ready("work"), site.leased("work")), (93, 0));
    assert_eq!(site.json("recv work --json")["attempt"], 1);
}

#[test]
fn closed_stdout_loses_no_message() {
    let site = Mesh::single();
    site.send_numbered("work", 0..50);
    for arguments in ["recv work", "recv work --follow", "recv work --count 20 --lease 1h"] {
        let (reader, writer) = std::io::pipe().unwrap();
        // A child that another test has just forked keeps the pipe's read end open until it calls exec.
        drop(reader);
        wait_until("the pipe is closed", || (&writer).write(b"x").is_err());
        site.command(arguments).stdout(writer).fails(1, "cannot write to stdout");
    }
    assert_eq!(site.json("recv work --json")["attempt"], 1);
    site.recv_numbered("work", 1..50);
}

#[test]
fn partly_printed_message_stays_in_the_queue() {
    let site = Mesh::single();
    site.command("send work").stdin(vec![b'x'; 1 << 20]).ok();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let receiver = site.command("recv work").stdout(writer).spawn();
    reader.read_exact(&mut [0; 100]).unwrap();
    drop(reader);

    receiver.wait().fails(1, "stay in the queue");
    assert_eq!(site.ok("recv work").len(), 1 << 20);
}

#[test]
fn messages_that_a_pipes_reader_has_not_taken_stay_in_the_queue() {
    let site = Mesh::single();
    site.command("send work --lines").stdin("a\nb\nc\n").ok();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let receiver = site.command("recv work --follow").stdout(writer).spawn();
    reader.read_exact(&mut [0; 2]).unwrap();
    wait_until("only the message that was read is acknowledged", || site.leased("work") == 2);
    drop(reader);

    receiver.wait().fails(1, "the unread messages stay in the queue");
    assert_eq!(site.ok("recv work --count 2"), "b\nc");
}

#[test]
fn recv_ends_though_its_parent_reads_only_afterwards() {
    let site = Mesh::single();
    site.command("send work --lines").stdin("a\nb\n").ok();
    let (reader, writer) = std::io::pipe().unwrap();
    site.command("recv work --count 2").stdout(writer).ok();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "a\nb\n");
    assert_eq!((site.ready("work"), site.leased("work")), (0, 0));
}

#[test]
fn recv_waits_for_a_non_blocking_stdout() {
    let site = Mesh::single();
    site.send_numbered("work", 0..5000);
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let receiver = site.command("recv work --count 5000").stdout(writer).spawn();
    wait_until("the pipe fills", || {
        rustix::io::ioctl_fionread(&reader).unwrap() > 0 && site.leased("work") > 0
    });

    assert_numbered(&std::io::read_to_string(reader).unwrap(), 0..5000);
    receiver.wait().ok();
}

#[test]
fn interrupted_recv_acknowledges_exactly_what_it_printed() {
    let site = Mesh::single();
    site.send_numbered("work", 0..30_000);
    let follower = site.command("recv work --follow").spawn();
    follower.wait_for_lines(1);
    follower.signal(Signal::TERM);

    let printed = follower.wait().ok();
    assert_numbered(&(printed + &site.command("recv work --follow --timeout 0s").ok()), 0..30_000);
}

#[test]
fn timed_lease_survives_its_process_and_an_agent_crash() {
    let mut site = Mesh::single();
    site.ok("send work one");
    let (lease, _) = take(&site, "1h");
    site.kill();
    site.start();

    site.command("recv work --timeout 0s").fails(4, "no message came");
    site.ok(&format!("ack {lease}"));
    site.assert_empty("work");
    site.command(&format!("ack {lease}")).fails(5, "settled already");
}

#[test]
fn lapsed_lease_is_refused_and_its_message_is_redelivered() {
    let site = Mesh::single();
    site.ok("send work one");
    let (lapsed, first) = take(&site, "50ms");
    let (lease, second) = take(&site, "1h");
    assert_eq!((&second["id"], &second["attempt"]), (&first["id"], &2.into()));

    for verdict in ["ack {}", "nack {}", "extend {}", "reply {} late"] {
        site.command(&verdict.replace("{}", &lapsed)).fails(5, "the lease has lapsed");
    }
    site.ok(&format!("ack {lease}"));
}

#[test]
fn nacked_message_keeps_its_position() {
    let site = Mesh::single();
    site.command("send work --lines").stdin("one\ntwo\n").ok();
    site.ok(&format!("nack {}", take(&site, "1h").0));

    let (_, again) = take(&site, "1h");
    assert_eq!((&again["body"], &again["attempt"]), (&"one".into(), &2.into()));
}

#[test]
fn extend_sets_when_a_lease_lapses() {
    let site = Mesh::single();
    site.command("send work --lines").stdin("kept\nwitness\nshortened\n").ok();
    let (kept, _) = take(&site, "3s");
    site.ok(&format!("extend {kept} --lease 1h"));
    take(&site, "3s");
    site.ok(&format!("extend {} --lease 1ms", take(&site, "1h").0));

    let mut lapsed: Vec<_> = site.ok("recv work --count 2").lines().map(String::from).collect();
    lapsed.sort();
    assert_eq!(lapsed, ["shortened", "witness"]);
    site.ok(&format!("ack {kept}"));
}
