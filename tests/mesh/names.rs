//! Tests sites and queues whose names are not in ASCII.

use crate::harness::{Mesh, WebServer};

#[test]
fn names_in_any_script_work_in_every_spelling() {
    let [mut branch, city] = Mesh::line(["北京分行", "z\u{fc}rich"]);
    let id = branch.ok("send BESTELLUNGEN-\u{dc}@Zu\u{308}rich Kisten --ack delivered");
    assert!(id.starts_with("北京分行-"), "{id}");
    assert_eq!(city.json("recv bestellungen-u\u{308} --json")["from"], "北京分行");

    branch.configure("[queue.'订单*']\nallow_from = ['ZÜ*']");
    branch.crash();
    branch.command("send 订单1 x").fails(5, "订单1");
    city.ok("send 订单１@北京分行 y --ack delivered");
    assert_eq!(
        (&*branch.ok("recv 订单1"), &branch.json(&format!("trace {id} --json"))["at"]),
        ("y", &"zürich".into())
    );
}

#[test]
fn http_headers_escape_such_names() {
    let (mut site, hook) = (Mesh::new().found("北京"), WebServer::reserve());
    hook.start(|_| Some(("200 OK", Vec::new())));
    let api = site.serve_http("");
    site.configure(&format!("[[webhook]]\nqueue = '订单'\nurl = 'http://{}/'", hook.address()));
    site.start();
    let accepted = api.post("/v1/call/%E8%AE%A2%E5%8D%95", "x");
    assert_eq!(hook.wait_for(1)[0].header("waypost-from"), "%E5%8C%97%E4%BA%AC");
    api.get(&format!("{}?timeout=1m", accepted.header("location"))).is(200);
}
