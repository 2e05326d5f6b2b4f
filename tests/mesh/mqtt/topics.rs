//! Tests that MQTT clients and the rest of the mesh meet on the same topics.

use serde_json::json;

use super::device::*;
use crate::harness::{Mesh, wait_until};

const TOPICS: [&str; 9] = [
    "Plant1/Line 2/Temp",
    "Plant1/Line_2/temp",
    "Plant1/Line.2/TEMP",
    "a/b",
    "a.b",
    "A",
    "/a//",
    "温度/北京",
    "*/e\u{301}",
];

#[test]
fn any_topic_crosses_the_mesh_exactly_as_spelt() {
    let [hq, plant] = Mesh::line(["北京分行", "zürich"]);
    let [at_hq, at_plant] = [&hq, &plant].map(Broker::at);
    hq.ok("subscription add plant1.# --queue 温度");
    let (mut all, mut exact) =
        (at_hq.client("all").subscribed("#"), at_hq.client("exact").subscribed("Plant1/+/temp"));
    plant.wait_for_advertised(2, "subscriptions");
    let mut sensor = at_plant.client("sensor");
    TOPICS.iter().for_each(|topic| sensor.publish(retained(topic, "x")));
    assert_eq!(TOPICS.map(|_| all.receive().topic), TOPICS);
    plant.ok("publish Plant1/native/temp y");
    assert_eq!([exact.text(), exact.text()], ["Plant1/Line_2/temp=x", "Plant1/native/temp=y"]);

    let native = hq.json_lines("recv 温度 --count 3 --json");
    assert!(
        native.iter().map(|it| &it["topic"]).eq(&TOPICS[..3]) && native[0]["from"] == "zürich",
        "{native:?}"
    );
    assert_eq!(hq.json_lines("retained # --json").len(), TOPICS.len());
    assert_eq!(hq.command("retained").arg("Plant1/Line 2/#").ok(), "x\n");
    assert_eq!(hq.command("retained # --where").arg("topic LIKE 'plant1/line.%'").ok(), "x\n");
}

#[test]
fn properties_become_headers_and_come_back_whole() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    site.ok("subscription add t --queue native");
    let mut device = broker.client("other").subscribed("t");
    let user_properties =
        [("unit", "C"), ("two words", "x"), ("unit", "F")].map(|(name, it)| (name.into(), it.into()));
    let properties = Some(PublishProperties {
        correlation_data: Some(vec![0, 255].into()),
        content_type: Some("text/plain".into()),
        response_topic: Some("Answers/1".into()),
        is_utf8_payload: true,
        user_properties: user_properties.into(),
        ..Default::default()
    });
    broker.client("sensor").publish(Publish { properties: properties.clone(), ..message("t", "21") });
    assert_eq!(device.receive().properties, properties);
    let headers = &site.json("recv native --json")["headers"];
    let named = ["unit", "content-type", "mqtt.client", "mqtt.correlation-data"].map(|name| &headers[name]);
    assert_eq!(json!(named), json!(["C", "text/plain", "sensor", "AP8="]));

    site.ok("publish t 22 --header unit=K");
    assert_eq!(device.receive().properties.unwrap().user_properties, [("unit".into(), "K".into())]);
}

#[test]
fn subscriber_gets_the_newest_retained_value_and_any_site_can_remove_it() {
    let [hq, north, south] = Mesh::line(["hq", "north", "south"]);
    let [at_hq, at_north, at_south] = [&hq, &north, &south].map(Broker::at);
    for (broker, value) in [(&at_hq, "oldest"), (&at_south, "older"), (&at_north, "newest")] {
        broker.client("sensor").publish(retained("mode/a", value));
    }
    hq.ok("subscription add mode.# --queue native");
    hq.wait_for_ready("native", 3);
    let mut display = at_hq.client("display").subscribed("mode/#");
    let first = display.receive();
    assert!(first.retain && first.payload == "newest", "{:?}", first.payload);

    south.wait_for_advertised(2, "subscriptions");
    at_south.client("sensor").publish(retained("mode/a", ""));
    assert_eq!(display.text(), "mode/a=");
    assert_eq!([hq.ok("retained mode.#"), south.ok("retained mode.#")], ["", ""]);
    at_hq.client("sensor").publish(retained("mode/z", "last"));
    assert_eq!(at_hq.client("late").subscribed("mode/#").text(), "mode/z=last");
}

#[test]
fn retained_value_of_a_site_that_was_away_arrives_once_it_is_back() {
    let [hq, mut plant] = Mesh::line(["hq", "plant"]);
    plant.ok("publish mode.a eco --retain");
    hq.ok("publish mode.b own --retain");
    plant.stop_and_wait_until_noticed_by(&hq);
    let mut display = Broker::at(&hq).client("display").subscribed("mode/+");
    assert_eq!(display.text(), "mode/b=own");
    plant.start();
    let value = display.receive();
    assert!(value.retain && value.payload == "eco");
}

#[test]
fn retained_value_comes_before_newer_messages_and_even_after_a_crash() {
    let [mut hq, _plant] = Mesh::line(["hq", "plant"]);
    let broker = Broker::at(&hq);
    let mut sensor = broker.client("sensor");
    ["a", "b"].into_iter().for_each(|topic| sensor.publish(retained(topic, "old")));
    let mut display = broker.client("display").subscribed("a");
    sensor.publish(message("a", "new"));
    assert_eq!([display.text(), display.text()], ["a=old", "a=new"]);
    let _archive = broker.resume("archive").subscribed("b");
    hq.crash();
    assert_eq!(broker.resume("archive").text(), "b=old");
}

#[test]
fn shared_subscription_gives_each_message_to_one_member() {
    let site = Mesh::single();
    let broker = Broker::at(&site);
    broker.resume("away").subscribed("$share/workers/jobs").leave();
    let mut members = ["a", "b"].map(|id| broker.client(id).subscribed("$share/workers/jobs"));
    site.command("publish jobs --lines").stdin("1\n2\n3\n4\n").ok();
    let mut jobs = members.each_mut().map(|it| [it.text(), it.text()]).concat();
    jobs.sort();
    assert_eq!(jobs, ["jobs=1", "jobs=2", "jobs=3", "jobs=4"]);
}

#[test]
fn clients_that_come_and_go_are_merged_and_local_topics_are_not_advertised() {
    let [hq, plant] = Mesh::line(["hq", "plant"]);
    plant.configure("[topic.'chatter.#']\nlocal = true");
    let broker = Broker::at(&plant);
    let mut listener = broker.client("listener").subscribed("chatter/+");
    (0..50).for_each(|_| broker.client("flapping").subscribed("alarms/#").subscribed("alarms/fire").leave());
    (0..300).for_each(|it| broker.client("device").subscribed(&format!("devices/{it}/set")).leave());
    wait_until("the merged pattern has spread", || hq.ok("sites --json").contains("devices.*.set"));
    let known = hq.ok("sites --json");
    assert_eq!(["alarms", "devices", "chatter"].map(|it| known.matches(it).count()), [1, 64, 0]);

    hq.ok("subscription add # --queue all");
    wait_until("the plant knows of it", || plant.ok("sites --json").contains("\"all\""));
    let mut sensor = broker.client("sensor");
    [message("chatter/a", "local"), message("news", "far")].into_iter().for_each(|it| sensor.publish(it));
    assert_eq!([listener.text(), hq.ok("recv all")], ["chatter/a=local", "far"]);
}
