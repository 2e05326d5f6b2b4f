//! Tests prefetched messages, which a consumer has leased but not yet handed to its application.

use std::collections::BTreeSet;
use std::io::Write;

use futures_util::TryStreamExt;
use rustix::process::Signal;
use waypost_mcl::Client;

use crate::harness::{Mesh, Site, assert_numbered, next, numbered, wait_until, with_client};

fn with_three_attempts(more: &str) -> Site {
    let mut site = Mesh::new().found("hq");
    site.configure(&format!("[queue.work]\nmax_attempts = 3\n{more}"));
    site.start();
    site
}

fn consumers(site: &Site, queue: &str) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let checkup =
        runtime.block_on(async { Client::connect(&site.dir).await.unwrap().checkup().await.unwrap() });
    checkup.queues.iter().find(|it| it.name.as_str() == queue).map_or(0, |it| it.consumers)
}

#[test]
fn repeatedly_killed_consumer_causes_no_dead_letters() {
    let site = Mesh::single();
    site.send_numbered("work", 0..3000);
    let mut printed = BTreeSet::new();
    for _ in 0..30 {
        // The pipe is nearly filled, so that the consumer blocks after a few lines.
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&[b'\n'; 60 << 10]).unwrap();
        let follower = site.command("recv work --follow").stdout(writer).spawn();
        wait_until("the consumer has printed some lines", || {
            rustix::io::ioctl_fionread(&reader).unwrap() > 62 << 10
        });
        drop(follower);
        printed.extend(std::io::read_to_string(reader).unwrap().lines().map(String::from));
    }
    wait_until("the agent has released the consumer's leases", || site.leased("work") == 0);
    let rest = site.command("recv work --follow --timeout 0s").ok();
    let acknowledged = 3000 - rest.lines().count();
    assert_numbered(&rest, acknowledged..3000);
    assert!(numbered(0..acknowledged).lines().all(|line| printed.contains(line)));
    assert_eq!(site.count("dead"), 0);
}

#[test]
fn only_the_message_that_crashes_a_prefetching_consumer_is_a_dead_letter() {
    let site = with_three_attempts("");
    site.command("send work --lines").stdin((0..1000).map(|n| format!("{n}\n")).collect::<String>()).ok();
    let (mut seen, mut deaths) = (BTreeSet::new(), 0);
    while !seen.contains(&999) {
        // Dropping the runtime acts as a crash: it closes the connection, and unsent acknowledgements are lost.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let client = Client::connect(&site.dir).await.unwrap();
            let mut consumer = client.consume("work").prefetch(1000).await.unwrap();
            while let Some(delivery) = consumer.try_next().await.unwrap() {
                let number: u32 = str::from_utf8(delivery.body()).unwrap().parse().unwrap();
                assert!(number == 0 || seen.contains(&(number - 1)), "{number} came early");
                assert!(seen.insert(number) || delivery.attempt() > 1, "{number} does not show as a repeat");
                match number {
                    500 => {
                        deaths += 1;
                        return std::mem::forget(delivery);
                    }
                    999 => return delivery.ack().await.unwrap(),
                    _ => drop(delivery.ack()),
                }
            }
        });
        drop(runtime);
        wait_until("the agent has released the consumer's leases", || site.leased("work") == 0);
    }
    assert!((3..=4).contains(&deaths), "{deaths} deaths");
    let dead = site.json("dead list --json");
    assert_eq!((site.count("dead"), &dead[0]["cause"]), (1, &"it was not done in 3 attempts".into()));
    site.assert_empty("work");
}

/// A script that logs each body to the file `$0`, and kills its parent process if the body is `poison`.
const DIES_ON_POISON: &str = r#"body=$(cat); echo $body >> "$0"; [ $body != poison ] || kill -9 $PPID"#;

#[test]
fn message_that_kills_serve_gets_max_attempts() {
    let site = with_three_attempts("");
    site.command("send work --lines").stdin("one\npoison\ntwo\nthree\n").ok();
    let log = site.scratch("log");
    while site
        .command("serve work --timeout 0s -- sh -c")
        .arg(DIES_ON_POISON)
        .arg(&log)
        .run()
        .status
        .is_none()
    {
        wait_until("the agent has released the consumer's leases", || site.leased("work") == 0);
    }
    assert_eq!(std::fs::read_to_string(log).unwrap(), "one\npoison\npoison\npoison\ntwo\nthree\n");
    assert_eq!(site.count("dead"), 1);
}

#[test]
fn agent_crashes_cost_prefetched_messages_no_attempts() {
    with_client(with_three_attempts(""), async |site, client| {
        site.send_numbered("work", 0..100);
        let mut consumer = client.consume("work").prefetch(100).await.unwrap();
        for number in 0..100 {
            let delivery = next(&mut consumer).await;
            assert_eq!(delivery.body(), numbered(number..number + 1).trim_end());
            if number % 10 == 5 {
                site.crash();
                client.status().await.unwrap();
            }
            delivery.ack().await.unwrap();
        }
        assert_eq!(site.count("dead"), 0);
    });
}

#[test]
fn suspended_consumer_loses_its_prefetch_but_slow_one_keeps_its_lease() {
    let site = Mesh::single();
    let follower = site.command("recv lines --follow").spawn();
    let server = site.command("serve jobs -- sh -c").arg("cat >&2").spawn();
    let go = site.scratch("go");
    let slow = site
        .command("serve slow -- sh -c")
        .arg(r#"until [ -e "$0" ]; do sleep 0.1; done; cat"#)
        .arg(&go)
        .spawn();
    wait_until("all three consumers are waiting", || {
        ["lines", "jobs", "slow"].iter().all(|queue| consumers(&site, queue) == 1)
    });
    let request = site.ok("call slow patience --async");
    wait_until("the slow consumer has its message", || site.leased("slow") == 1);
    [&follower, &server].into_iter().for_each(|consumer| consumer.signal(Signal::STOP));
    site.send_numbered("lines", 0..3000);
    site.ok("send jobs first");
    assert_eq!((site.leased("lines"), site.leased("jobs")), (3000, 1));

    site.recv_numbered("lines", 0..3000);
    assert_eq!(site.json("recv jobs --json")["attempt"], 1);
    let doctor = || site.command("doctor").run().text();
    wait_until("doctor reports the suspended consumer", || {
        doctor().contains("the queue took back 3000 prefetched messages")
    });
    assert_eq!(site.leased("slow"), 1);

    [&follower, &server].into_iter().for_each(|consumer| consumer.signal(Signal::CONT));
    site.ok("send lines last");
    site.ok("send jobs second");
    follower.wait_for_lines(1);
    server.wait_for_stderr("second");
    assert_eq!((follower.stdout(), server.stderr()), ("last\n".into(), "second".into()));
    assert!(!doctor().contains("[consumer-stalled]"));
    std::fs::write(go, "").unwrap();
    assert_eq!(
        (site.ok(&format!("poll {request} --timeout 1m")), slow.stderr()),
        ("patience".into(), String::new())
    );
}
