//! Tests sessions, wills and the flows of QoS 1 and 2, through lost connections and crashes.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::device::*;
use crate::harness::{Mesh, Site, random_bytes, wait_until};

fn with_will(connect: Connect, delay: u32) -> Connect {
    let last_will = Some(LastWill {
        qos: QoS::AtLeastOnce,
        retain: false,
        topic: "wills".into(),
        message: connect.client_id.clone().into_bytes(),
        will_delay_interval_sec: Some(delay),
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    });
    Connect { last_will, ..connect }
}

fn session_queues(site: &Site) -> usize {
    site.ok("status --json").matches("waypost.session.").count()
}

/// Sends numbers with QoS 2, ten at a time. After a lost connection it repeats what is unfinished, as a device must.
fn publish_exactly_once(broker: &Broker, count: usize) {
    let (mut unreceived, mut unreleased) = (BTreeSet::from_iter(0..count), BTreeSet::new());
    while !(unreceived.is_empty() && unreleased.is_empty()) {
        let Some(mut device) = broker.try_resume("sensor") else { continue };
        unreleased.iter().for_each(|&it| device.send(Packet::PublishRelease(second_ack(id(it)))));
        let (mut next, mut open) = (0, unreleased.len());
        while !(unreceived.is_empty() && unreleased.is_empty()) {
            while let Some(&number) = unreceived.range(next..).next().filter(|_| open < 10) {
                let publish = message("meter/reading", number.to_string());
                device.send(Publish { qos: QoS::ExactlyOnce, packet_id: Some(id(number)), ..publish });
                (next, open) = (number + 1, open + 1);
            }
            match device.next() {
                Some(Packet::PublishReceived(PublishAck { packet_id, .. })) => {
                    unreleased.extend(unreceived.take(&(usize::from(packet_id.get()) - 1)));
                    device.send(Packet::PublishRelease(second_ack(packet_id)));
                }
                Some(Packet::PublishComplete(ack)) => {
                    unreleased.remove(&(usize::from(ack.packet_id.get()) - 1));
                    open -= 1;
                }
                _ => break,
            }
        }
    }
}

/// Receives publications of QoS 2 until one says `end`, and detects repeats by their packet ids alone.
fn receive_exactly_once(broker: &Broker, progress: &AtomicUsize) -> Vec<String> {
    let (mut received, mut unreleased) = (Vec::new(), BTreeSet::new());
    loop {
        let Some(mut device) = broker.try_resume("billing") else { continue };
        loop {
            match device.next() {
                Some(Packet::Publish(publish)) if publish.payload == "end" => return received,
                Some(Packet::Publish(publish)) => {
                    if unreleased.insert(publish.packet_id.unwrap()) {
                        received.push(String::from_utf8_lossy(&publish.payload).into_owned());
                        progress.store(received.len(), Relaxed);
                    }
                    device.send(Packet::PublishReceived(ack(publish.packet_id.unwrap())));
                }
                Some(Packet::PublishRelease(release)) => {
                    unreleased.remove(&release.packet_id);
                    device.send(Packet::PublishComplete(second_ack(release.packet_id)));
                }
                _ => break,
            }
        }
    }
}

#[test]
fn qos_2_is_exactly_once_between_sites_that_are_killed() {
    const COUNT: usize = 1500;
    let [mut hq, mut plant] = Mesh::line(["hq", "plant"]);
    let ([at_hq, at_plant], progress) = ([&hq, &plant].map(Broker::at), AtomicUsize::new(0));
    assert_eq!(
        at_hq.resume("billing").try_subscribe("meter/#", QoS::ExactlyOnce),
        SubscribeAckReason::GrantedQos2
    );
    plant.wait_for_advertised(1, "subscriptions");
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| receive_exactly_once(&at_hq, &progress));
        let sender = scope.spawn(|| publish_exactly_once(&at_plant, COUNT));
        for round in 1..=8 {
            wait_until("more has arrived", || progress.load(Relaxed) >= round * 100);
            [&mut hq, &mut plant][round % 2].crash();
        }
        sender.join().unwrap();
        plant.ok("publish meter.reading end");
        assert_eq!(receiver.join().unwrap(), Vec::from_iter((0..COUNT).map(|it| it.to_string())));
    });
    assert_eq!([hq.count("dead"), plant.count("dead")], [0, 0]);
}

#[test]
fn every_qos_is_stored_while_the_way_is_down_and_survives_a_kill() {
    let [mut hq, mut plant] = Mesh::line(["hq", "plant"]);
    let [at_hq, at_plant] = [&hq, &plant].map(Broker::at);
    at_hq.resume("archive").subscribed("t").leave();
    plant.wait_for_advertised(1, "subscriptions");
    hq.kill();
    let mut sensor = at_plant.client("sensor");
    sensor.send(Publish { qos: QoS::AtMostOnce, packet_id: None, ..message("t", "0") });
    sensor.publish(message("t", "1"));
    plant.crash();
    hq.start();
    plant.wait_for_empty_outbox();
    hq.crash();
    let (mut archive, ack) = at_hq.greet(lasting("archive"));
    assert_eq!(
        (ack.session_present, [archive.text(), archive.text()]),
        (true, ["t=0", "t=1"].map(String::from))
    );
}

#[test]
fn flaky_device_gets_the_same_packets_again_and_makes_no_dead_letter() {
    let site = Mesh::single();
    site.configure("[queue.'*']\nmax_attempts = 2");
    let broker = Broker::at(&site);
    let mut device = broker.resume("flaky").subscribed("t");
    ["a", "b"].into_iter().for_each(|body| drop(site.ok(&format!("publish t {body}"))));
    let first = [device.peek(), device.peek()];
    for _ in 0..30 {
        device = broker.resume("flaky");
        assert_eq!([device.peek(), device.peek()], first.clone().map(|it| Publish { dup: true, ..it }));
    }
    first.iter().for_each(|it| device.send(Packet::PublishAck(ack(it.packet_id.unwrap()))));
    wait_until("the messages are gone", || site.count("stored_bytes") == 0);
    assert_eq!(site.count("dead"), 0);
}

#[test]
fn slow_subscriber_loses_nothing_and_does_not_hold_up_another() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    let one_at_a_time = Connect::default().client_id("slow").receive_max(1);
    let [mut slow, mut fast] =
        [broker.connect(one_at_a_time), broker.client("fast")].map(|it| it.subscribed("t"));
    site.command("publish t --lines").stdin(crate::harness::numbered(0..6000)).ok();
    let [quickly, slowly] =
        [&mut fast, &mut slow].map(|it| Vec::from_iter((0..6000).map(|_| it.receive().payload)));
    assert!(quickly == slowly && quickly.iter().eq(crate::harness::numbered(0..6000).lines()));
    slow.leave();
    wait_until("the session's queue is deleted", || session_queues(&site) <= 1);
}

#[test]
fn publisher_waits_at_a_full_queue_and_is_then_acknowledged() {
    let site = Mesh::single();
    site.configure("[queue.small]\nmax_messages = 2\n[[subscription]]\npattern = 't'\nqueue = 'small'");
    let mut device = Broker::at(&site).client("sensor");
    (0..5).for_each(|it| device.send(Publish { packet_id: Some(id(it)), ..message("t", it.to_string()) }));
    (0..2).for_each(|it| assert_eq!(device.next(), Some(Packet::PublishAck(ack(id(it))))));
    device.send(Packet::PingRequest);
    assert_eq!(device.next(), Some(Packet::PingResponse));
    assert_eq!(site.ok("recv small --count 5 --delimiter ,"), "0,1,2,3,4,");
    (2..5).for_each(|it| assert_eq!(device.next(), Some(Packet::PublishAck(ack(id(it))))));
}

#[test]
fn one_message_reaches_more_sessions_than_fit_in_a_commit_and_may_be_large() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    (0..1100).for_each(|it| broker.resume(&format!("d{it}")).subscribed(&format!("+/{}", it / 1098)).leave());
    let (mut sender, large) = (broker.client("sender"), random_bytes(1, 3 << 20));
    [message("a/0", "x"), message("a/1", &large), message("b/0", "y")]
        .into_iter()
        .for_each(|it| sender.publish(it));
    for number in (0..1098).step_by(50) {
        let mut device = broker.resume(&format!("d{number}"));
        assert_eq!([device.text(), device.text()], ["a/0=x", "b/0=y"]);
    }
    assert!(broker.resume("d1099").receive().payload == large);
}

#[test]
fn will_is_published_unless_its_client_says_goodbye_or_returns_in_time() {
    let mut site = Mesh::single();
    let broker = Broker::at(&site);
    let mut watcher = broker.resume("watcher").subscribed("wills");
    broker.connect(with_will(lasting("polite"), 0)).leave();
    drop(broker.connect(with_will(lasting("returns"), 3600)));
    broker.resume("returns").leave();
    let mut replaced = broker.connect(with_will(lasting("replaced"), 0));
    let _replacement = broker.resume("replaced");
    assert_eq!(
        (replaced.dismissal(), &*watcher.text()),
        (DisconnectReasonCode::SessionTakenOver, "wills=replaced")
    );

    let _silent = broker.connect(with_will(Connect { keep_alive: 1, ..lasting("silent") }, 1));
    assert_eq!(watcher.text(), "wills=silent");
    let _cut_off = broker.connect(with_will(Connect::default().client_id("cut-off"), 3600));
    wait_until("the watcher has acknowledged", || site.count("stored_bytes") == 0);
    site.crash();
    assert_eq!(broker.resume("watcher").text(), "wills=cut-off");
}

#[test]
fn device_that_leaves_without_reading_and_returns_at_once_loses_nothing_and_leaves_no_will() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    site.ok("subscription add # --queue seen");
    for round in 0..10 {
        let mut device = broker.connect(with_will(Connect { clean_start: true, ..lasting("meter") }, 0));
        for number in 0..100 {
            let reading = message("readings", (100 * round + number).to_string());
            device.send(Publish { packet_id: Some(id(number)), ..reading });
        }
        device.send(Disconnect::default());
        // Closing with unread answers would reset the connection, and discard what this end has not sent yet.
        device.socket.shutdown(std::net::Shutdown::Write).unwrap();
        broker.client("meter").leave();
    }
    broker.client("last").publish(message("readings", "1000"));
    assert!(site.recv_all("seen").split(' ').eq((0..=1000).map(|number| number.to_string())));
}

#[test]
fn shared_messages_go_to_another_member_when_a_session_ends() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    let [mut leaving, mut staying] =
        ["leaving", "staying"].map(|id| broker.client(id).subscribed("$share/g/jobs"));
    let mut publisher = broker.client("publisher");
    (0..10).for_each(|number| publisher.publish(message("jobs", number.to_string())));
    leaving.peek();
    leaving.leave();
    let done = BTreeSet::from_iter((0..10).map(|_| staying.text()));
    assert_eq!(done, (0..10).map(|number| format!("jobs={number}")).collect());
    staying.leave();
    wait_until("both queues are deleted", || session_queues(&site) == 0);
    assert_eq!(site.count("dead"), 0);
}

#[test]
fn session_ends_at_its_expiry_or_a_clean_start_and_leaves_nothing() {
    let mut site = Mesh::single();
    site.set("auto_create = false");
    let broker = Broker::at(&site);
    let brief = || Connect { session_expiry_interval_secs: 2, ..lasting("brief") };
    let devices = [broker.connect(brief()), broker.resume("afresh")].map(|it| it.subscribed("t"));
    site.ok("publish t x");
    wait_until("both have a queue", || session_queues(&site) == 2);
    drop(devices);
    broker.client("afresh").leave();
    wait_until("the queues are deleted", || session_queues(&site) == 0);
    site.crash();
    assert!([brief(), lasting("afresh")].into_iter().all(|it| !broker.greet(it).1.session_present));
}

#[test]
fn new_limit_on_expiry_ends_an_old_session() {
    let site = Mesh::single();
    Broker::at(&site).resume("abandoned").subscribed("t").leave();
    site.ok("publish t x");
    wait_until("it has a queue", || session_queues(&site) == 1);
    site.configure("max_session_expiry = '1s'");
    site.ok("reload");
    wait_until("the queue is deleted", || session_queues(&site) == 0);
}

#[test]
fn acknowledgements_are_read_behind_publications_that_wait_for_them() {
    let site = Mesh::single();
    site.configure("[queue.'waypost.*']\nmax_messages = 2\n[queue.'waypost.mqtt*']\nmax_messages = 2");
    site.configure("[queue.'waypost.session.*']\nmax_messages = 2");
    let mut worker = Broker::at(&site).resume("worker").subscribed("t");
    worker.publish(message("t", "first"));
    let first = worker.peek();
    (0..40).for_each(|_| {
        worker.send(Publish { qos: QoS::AtMostOnce, packet_id: None, ..message("t", [0; 100_000]) })
    });
    worker.send(Packet::PublishAck(ack(first.packet_id.unwrap())));
    worker.send(Packet::PingRequest);
    while worker.next().expect("the connection stays") != Packet::PingResponse {}
}

#[test]
fn message_expires_in_a_session_with_no_dead_letter() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    broker.resume("away").subscribed("t").leave();
    let mut sender = broker.client("sender");
    for (seconds, topic) in [(1, "t"), (1000, "t"), (2, "clock")] {
        let expiry = PublishProperties {
            message_expiry_interval: std::num::NonZero::new(seconds),
            ..Default::default()
        };
        sender.publish(Publish { properties: Some(expiry), ..retained(topic, &seconds.to_string()) });
    }
    wait_until("two seconds have passed", || site.ok("retained clock").is_empty());
    let publish = broker.resume("away").receive();
    let left = publish.properties.unwrap().message_expiry_interval.unwrap().get();
    assert!(publish.payload == "1000" && (900..1000).contains(&left) && site.count("dead") == 0, "{left}");
}

#[test]
fn reload_keeps_sessions_and_opens_a_further_port() {
    let site = Mesh::single();
    let (broker, port) = (Broker::at(&site), crate::harness::Port::reserve());
    let mut device = broker.resume("device").subscribed("t");
    site.configure(&format!("websocket_listen = '{}'", port.address()));
    site.ok("reload");
    assert_eq!(device.dismissal(), DisconnectReasonCode::ServerShuttingDown);
    site.ok("publish t x");
    assert_eq!(Broker(port).resume("device").text(), "t=x");
}
