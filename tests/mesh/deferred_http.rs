//! `[[deferred_http]]`: an ordinary client, an ordinary web service, and the mesh between them.

use crate::harness::{Mesh, Site, Web, WebServer, noise, raw_exchange};

/// Neither site has been started.
fn pair(service_keys: &str) -> (Site, Web, Site, WebServer) {
    let mut mesh = Mesh::new();
    let (hq, shop, port, service) =
        (mesh.found("hq"), mesh.join("shop", &[]), Web::reserve(), WebServer::reserve());
    shop.configure(&format!("[[deferred_http]]\nlisten = '{}'\nto = 'erp@hq'\nwait = '1m'", port.address()));
    hq.configure(&format!(
        "[[deferred_http]]\nqueue = 'erp'\nserver = 'http://{}'\n{service_keys}",
        service.address()
    ));
    (shop, port, hq, service)
}

fn running(service_keys: &str) -> (Site, Web, Site, WebServer) {
    let (mut shop, port, mut hq, service) = pair(service_keys);
    hq.start();
    shop.start();
    (shop, port, hq, service)
}

#[test]
fn a_caller_gets_the_real_response() {
    let (shop, port, _hq, service) = running("");
    service.start(|request| match &*request.line {
        "GET /moved" => Some(("302 Found\r\nLocation: /new", Vec::new())),
        "HEAD /" => Some(("200 OK", vec![0; 77])),
        _ => Some(("418 Teapot\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2", request.body.clone())),
    });
    let caller = port.with("authorization", "Basic abc").with("waypost-from", "forged");
    let response = caller.ask("PATCH", "/orders/a%2Fb?x=1&y=%20", "two crates").is(418);
    assert_eq!(
        (response.text(), response.headers.get_all("set-cookie").iter().count()),
        ("two crates".into(), 2)
    );
    let request = &service.heard()[0];
    assert_eq!(request.line, "PATCH /orders/a%2Fb?x=1&y=%20");
    let headers = ["authorization", "waypost-from", "idempotency-key"].map(|name| request.header(name));
    assert_eq!(headers, ["Basic abc", "shop", response.header("waypost-id")]);

    assert_eq!(port.get("/moved").is(302).header("location"), "/new");
    assert_eq!(port.ask("HEAD", "/", "").is(200).header("content-length"), "77");
    assert_eq!((service.heard().len(), shop.ok("replies list --json")), (3, "[]".into()));
    assert!(port.post("/files", noise(1, 3 << 20)).is(418).body == noise(1, 3 << 20));
}

#[test]
fn a_small_request_does_not_overtake_a_large_one() {
    let (mut shop, port, mut hq, service) = pair("");
    shop.start();
    let caller = port.with("prefer", "respond-async");
    caller.ask("PUT", "/doc", noise(0, 2 << 20)).is(202);
    let place = caller.ask("DELETE", "/doc", "").is(202).header("location").to_owned();
    service.start(|_| Some(("200 OK", Vec::new())));
    hq.start();

    port.with("prefer", "wait=60").get(&place).is(200);
    assert_eq!(Vec::from_iter(service.heard().iter().map(|it| it.line.clone())), ["PUT /doc", "DELETE /doc"]);
}

#[test]
fn requests_wait_in_order_for_the_site_and_then_the_service_and_are_polled_after_a_crash() {
    let (mut shop, port, mut hq, service) = pair("");
    shop.start();
    let places = ["respond-async", "Respond-Async", "handling=lenient, wait=1"].map(|prefer| {
        port.with("prefer", prefer).post("/orders", prefer).is(202).header("location").to_owned()
    });
    assert_eq!(port.get(&places[0]).is(202).header("waypost-state"), "waiting");
    shop.crash();
    hq.start();
    hq.agent().wait_to_say("Its messages wait");
    service.start(|request| Some(("201 Created", request.body.clone())));

    let last = port.with("prefer", "wait=60").get(&places[2]).is(201);
    assert_eq!(
        (last.header("waypost-state"), port.get(&places[0]).is(201).text()),
        ("replied", "respond-async".into())
    );
    let bodies: Vec<_> = service.heard().iter().map(|request| request.text()).collect();
    assert_eq!(bodies, ["respond-async", "Respond-Async", "handling=lenient, wait=1"]);

    // The proof of one request opens no other.
    let (one, other) = (places[0].rsplit_once('/').unwrap(), places[1].rsplit_once('/').unwrap());
    port.get(&format!("{}/{}", one.0, other.1)).problem(404, "no request has this place");
}

#[test]
fn no_request_reaches_any_host_but_the_configured_one() {
    let ((shop, port, _hq, service), decoy) = (running(""), WebServer::reserve());
    service.start(|_| Some(("200 OK", Vec::new())));
    decoy.start(|_| Some(("200 OK", Vec::new())));
    let other = decoy.address();
    let ask = |line: String| {
        raw_exchange(port.address(), format!("{line} HTTP/1.1\r\nHost: {other}\r\nConnection: close\r\n\r\n"))
    };
    for line in [format!("GET http://{other}/a"), format!("GET //{other}/a"), format!("GET /@{other}/a")] {
        assert!(ask(line).starts_with("HTTP/1.1 200"));
    }
    assert!(ask(format!("CONNECT {other}")).starts_with("HTTP/1.1 400"));
    assert!(ask("GET / /".into()).starts_with("HTTP/1.1 400"));
    shop.command(&format!("call erp@hq x --header http.method=GET --header http.target=http://{other}/"))
        .fails(5, "no HTTP request");
    shop.ok(&format!(
        "call erp@hq x --header http.method=GET --header http.target=/ --header http.headers=host:{other}"
    ));

    let hosts: Vec<_> = service.heard().iter().map(|request| request.header("host").to_owned()).collect();
    assert_eq!((hosts, decoy.heard().len()), (vec![service.address().to_string(); 4], 0));
}

#[test]
fn a_post_that_may_have_been_carried_out_is_not_repeated_and_a_put_is() {
    let (_shop, port, mut hq, service) = running("");
    static PUTS: std::sync::Once = std::sync::Once::new();
    service.start(|request| match &*request.line {
        "PUT /a" if PUTS.is_completed() => Some(("200 OK", Vec::new())),
        "POST /slow" => loop {
            std::thread::park();
        },
        line => {
            PUTS.call_once_force(|_| assert_eq!(line, "PUT /a"));
            None
        }
    });
    port.ask("PUT", "/a", "x").is(200);
    port.post("/a", "x").problem(502, "may have been carried out");

    let place = port.with("prefer", "respond-async").post("/slow", "x").is(202).header("location").to_owned();
    service.wait_for(4);
    hq.crash();
    port.with("prefer", "wait=60").get(&place).problem(502, "may have been carried out");
    assert_eq!((service.heard().len(), hq.count("dead")), (4, 2));
}

#[test]
fn a_service_that_removes_duplicates_can_have_posts_repeated() {
    let (_shop, port, _hq, service) = running("at_least_once = true\nmax_body = 10");
    static HAS_FAILED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    service.start(|it| {
        HAS_FAILED.swap(true, std::sync::atomic::Ordering::Relaxed).then(|| ("200 OK", it.body.clone()))
    });
    port.post("/a", "x").is(200);
    let requests = service.heard();
    assert_eq!(requests[0].header("idempotency-key"), requests[1].header("idempotency-key"));

    port.post("/a", "eleven long").problem(502, "answered 200 OK, and its response is lost");
    port.with("cookie", &"x".repeat(20_000)).get("/").problem(431, "headers are over the limit");
}
