//! Tests the HTTP routes for health, metrics and the console's files. `tests/prometheus.rs` checks the metrics with
//! Prometheus's own tool, and `tests/browser` tests the console in a browser.

use crate::harness::{Mesh, Site, Web, wait_until};

fn pair() -> (Site, Site, Web) {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[&hq]);
    let web = hq.serve_http("");
    hq.start();
    shop.start();
    hq.wait_for_path(&["shop"]);
    (hq, shop, web)
}

#[test]
fn metrics_count_messages_findings_and_links() {
    let (hq, mut shop, web) = pair();
    shop.send_numbered("orders@hq", 0..30);
    hq.wait_for_ready("orders", 30);
    hq.recv_numbered("orders", 0..10);
    shop.stop_and_wait_until_noticed_by(&hq);
    hq.send_numbered("prices@shop", 0..4);
    hq.ok("send notes stale --ttl 1ms");
    hq.wait_for_count("dead", 1);

    let page = web.get("/metrics").is(200).text();
    for line in [
        "waypost_healthy 0",
        r#"waypost_findings{kind="dead-letters",severity="warning"} 1"#,
        "waypost_messages_sent_total 5",
        "waypost_messages_delivered_total 31",
        "waypost_messages_acknowledged_total 10",
        "waypost_messages_dead_total 1",
        r#"waypost_queue_messages{queue="orders",state="ready"} 20"#,
        r#"waypost_destination_messages{destination="shop"} 4"#,
        r#"waypost_link_up{peer="shop",link=""} 0"#,
    ] {
        assert!(page.lines().any(|it| it == line), "{line} is not in:\n{page}");
    }
    assert!(!page.contains("waypost_fleet"));
    let page = web.get("/metrics?fleet=true").is(200).text();
    assert!(page.contains(r#"waypost_fleet_condition{site="shop",condition="unreachable"} 1"#), "{page}");
}

#[test]
fn other_sites_are_queried_only_on_request() {
    let (_hq, _shop, web) = pair();
    let shop = |target| {
        let fleet = web.get(target).json(200);
        let row = fleet["sites"].as_array().unwrap().iter().find(|it| it["site"] == "shop").unwrap();
        (row["condition"].as_str().unwrap().to_owned(), fleet["asking"].as_u64().unwrap())
    };
    assert_eq!(web.get("/v1/doctor").json(200)["findings"], serde_json::json!([]));
    web.get("/metrics").is(200);
    assert_eq!(shop("/v1/fleet?ask=false"), ("unknown".into(), 0));
    assert_eq!(shop("/v1/fleet?site=SHOP"), ("unknown".into(), 1));
    wait_until("the shop has answered", || shop("/v1/fleet?ask=false") == ("ok".into(), 0));

    web.get("/v1/fleet?site=shoq").problem(404, "shoq");
    web.get("/v1/fleet?site=shop&ask=false").problem(400, "leave one out");
}

#[test]
fn console_files_need_no_token_but_its_data_does() {
    let (_hq, _shop, web) = pair();
    let stranger = web.without("authorization");
    let page = stranger.get("/").is(200);
    assert!(
        page.header("content-security-policy").starts_with("default-src 'none'; script-src 'self' 'sha256-")
    );
    assert!(!page.text().contains("hq"));
    assert_eq!(
        stranger.get("/static/map/map.js").is(200).header("content-type"),
        "text/javascript; charset=utf-8"
    );
    stranger.get("/static/console/mod.rs").problem(404, "no such file");
    for target in ["/metrics", "/v1/fleet", "/v1/doctor"] {
        stranger.get(target).problem(401, "Bearer");
    }
}
