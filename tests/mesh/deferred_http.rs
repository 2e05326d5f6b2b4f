//! Tests `[[deferred_http]]`, which carries requests from an ordinary HTTP client across the mesh to an ordinary web
//! service.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::harness::{Mesh, Site, Web, WebServer, random_bytes, raw_exchange, wait_until};

/// Sets up a shop with a deferred HTTP port, and hq with a door to a web service. Neither site is started.
fn set_up_pair(service_keys: &str) -> (Site, Web, Site, WebServer) {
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

fn start_pair(service_keys: &str) -> (Site, Web, Site, WebServer) {
    let (mut shop, port, mut hq, service) = set_up_pair(service_keys);
    hq.start();
    shop.start();
    (shop, port, hq, service)
}

#[test]
fn caller_gets_the_services_response() {
    let (shop, port, _hq, service) = start_pair("");
    service.start(|request| match &*request.line {
        "GET /moved" => Some(("302 Found\r\nLocation: /new", Vec::new())),
        "HEAD /" => Some(("200 OK", vec![0; 77])),
        _ => Some(("418 Teapot\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2", request.body.clone())),
    });
    let caller = port.with("authorization", "Basic abc").with("waypost-from", "forged");
    let response = caller.request("PATCH", "/orders/a%2Fb?x=1&y=%20", "two crates").is(418);
    assert_eq!(
        (response.text(), response.headers.get_all("set-cookie").iter().count()),
        ("two crates".into(), 2)
    );
    let request = &service.requests()[0];
    assert_eq!(request.line, "PATCH /orders/a%2Fb?x=1&y=%20");
    let headers = ["authorization", "waypost-from", "idempotency-key"].map(|name| request.header(name));
    assert_eq!(headers, ["Basic abc", "shop", response.header("waypost-id")]);

    assert_eq!(port.get("/moved").is(302).header("location"), "/new");
    assert_eq!(port.request("HEAD", "/", "").is(200).header("content-length"), "77");
    assert_eq!((service.requests().len(), shop.ok("replies list --json")), (3, "[]".into()));
    assert!(port.post("/files", random_bytes(1, 3 << 20)).is(418).body == random_bytes(1, 3 << 20));
}

#[test]
fn small_request_does_not_overtake_a_large_one() {
    let (mut shop, port, mut hq, service) = set_up_pair("");
    shop.start();
    let caller = port.with("prefer", "respond-async");
    caller.request("PUT", "/doc", random_bytes(0, 2 << 20)).is(202);
    let place = caller.request("DELETE", "/doc", "").is(202).header("location").to_owned();
    service.start(|_| Some(("200 OK", Vec::new())));
    hq.start();

    port.with("prefer", "wait=60").get(&place).is(200);
    assert_eq!(
        Vec::from_iter(service.requests().iter().map(|it| it.line.clone())),
        ["PUT /doc", "DELETE /doc"]
    );
}

#[test]
fn async_requests_wait_in_order_and_can_be_polled_after_a_crash() {
    let (mut shop, port, mut hq, service) = set_up_pair("");
    shop.start();
    let places = ["respond-async", "Respond-Async", "handling=lenient, wait=1"].map(|prefer| {
        port.with("prefer", prefer).post("/orders", prefer).is(202).header("location").to_owned()
    });
    assert_eq!(port.get(&places[0]).is(202).header("waypost-state"), "waiting");
    shop.crash();
    hq.start();
    hq.agent().wait_for_stderr("Its messages wait");
    service.start(|request| Some(("201 Created", request.body.clone())));

    let last = port.with("prefer", "wait=60").get(&places[2]).is(201);
    assert_eq!(
        (last.header("waypost-state"), port.get(&places[0]).is(201).text()),
        ("replied", "respond-async".into())
    );
    let bodies: Vec<_> = service.requests().iter().map(|request| request.text()).collect();
    assert_eq!(bodies, ["respond-async", "Respond-Async", "handling=lenient, wait=1"]);

    // The last segment of a polling URL is a proof that is valid only for its own request.
    let (one, other) = (places[0].rsplit_once('/').unwrap(), places[1].rsplit_once('/').unwrap());
    port.get(&format!("{}/{}", one.0, other.1)).problem(404, "no request has this URL");
}

#[test]
fn requests_reach_only_the_configured_host() {
    let ((shop, port, _hq, service), decoy) = (start_pair(""), WebServer::reserve());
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

    let hosts: Vec<_> = service.requests().iter().map(|request| request.header("host").to_owned()).collect();
    assert_eq!((hosts, decoy.requests().len()), (vec![service.address().to_string(); 4], 0));
}

#[test]
fn interrupted_put_is_repeated_but_post_is_not() {
    let (_shop, port, mut hq, service) = start_pair("");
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
    port.request("PUT", "/a", "x").is(200);
    port.post("/a", "x").problem(502, "may have been carried out");

    let place = port.with("prefer", "respond-async").post("/slow", "x").is(202).header("location").to_owned();
    service.wait_for(4);
    hq.crash();
    port.with("prefer", "wait=60").get(&place).problem(502, "may have been carried out");
    assert_eq!((service.requests().len(), hq.count("dead")), (4, 2));
}

/// Posts the numbers from 0 to `count - 1` asynchronously, and returns the polling URL of the last.
fn post_numbers(port: &Web, count: usize) -> String {
    let post =
        |number: usize| port.with("prefer", "respond-async").post("/orders", number.to_string()).is(202);
    (0..count).map(post).collect::<Vec<_>>()[count - 1].header("location").into()
}

fn posted(service: &WebServer) -> Vec<usize> {
    let posts = service.requests().into_iter().filter(|request| request.line.starts_with("POST"));
    posts.map(|post| post.text().parse().unwrap()).collect()
}

#[test]
fn posts_wait_in_order_while_the_service_answers_503() {
    let ((_shop, port, hq, service), is_up) = (start_pair(""), Arc::new(AtomicBool::new(false)));
    let works = is_up.clone();
    service.start(move |_| {
        Some((if works.load(Relaxed) { "200 OK" } else { "503 Busy\r\nRetry-After: 1" }, Vec::new()))
    });
    let last = post_numbers(&port, 20);
    hq.wait_for_problem("door-outage", "answered 503");
    is_up.store(true, Relaxed);
    port.with("prefer", "wait=60").get(&last).is(200);
    let mut posts = posted(&service);
    posts.dedup();
    assert_eq!((posts, hq.count("dead")), (Vec::from_iter(0..20), 0));
}

#[test]
fn posts_wait_behind_a_proxy_that_accepts_and_closes() {
    let (_shop, port, hq, service) = start_pair("");
    let (proxy, is_over) = (TcpListener::bind(service.address()).unwrap(), AtomicBool::new(false));
    let last = std::thread::scope(|scope| {
        scope.spawn(|| proxy.incoming().take_while(|_| !is_over.load(Relaxed)).for_each(drop));
        let last = post_numbers(&port, 5);
        hq.wait_for_problem("door-outage", "no response");
        is_over.store(true, Relaxed);
        last
    });
    drop(proxy);
    service.start(|_| Some(("200 OK", Vec::new())));
    port.with("prefer", "wait=60").get(&last).is(200);
    // On a busy machine the proxy may close so late that a post has already been sent. That post is then in doubt, and
    // becomes a dead letter.
    let doubtful = hq.count("dead") as usize;
    assert!(doubtful <= 2 && posted(&service) == Vec::from_iter(doubtful..5), "{doubtful}");
}

#[test]
fn bad_gateway_puts_only_the_first_post_in_doubt() {
    let ((_shop, port, hq, service), is_up) = (start_pair(""), Arc::new(AtomicBool::new(false)));
    let works = is_up.clone();
    service
        .start(move |_| Some((if works.load(Relaxed) { "200 OK" } else { "502 Bad Gateway" }, Vec::new())));
    let last = post_numbers(&port, 5);
    hq.wait_for_problem("door-outage", "answered 502");
    is_up.store(true, Relaxed);
    port.with("prefer", "wait=60").get(&last).is(200);
    assert_eq!((posted(&service), hq.count("dead")), (Vec::from_iter(0..5), 1));
}

#[test]
fn timed_out_request_is_not_retried() {
    let (_shop, port, _hq, service) = start_pair("timeout = '3s'");
    service.start(|request| match &*request.line {
        "GET /slow" => loop {
            std::thread::park();
        },
        _ => Some(("200 OK", Vec::new())),
    });
    port.get("/slow").problem(502, "took more than 3s");
    port.get("/quick").is(200);
    assert_eq!(service.requests().iter().filter(|request| request.line == "GET /slow").count(), 1);
}

#[test]
fn stopping_agent_waits_for_a_post_in_progress() {
    let (_shop, port, mut hq, service) = start_pair("");
    // The agent kills this endless trigger when its grace period ends, and logs that. The post must outlast that
    // moment.
    hq.configure("[[trigger]]\nqueue = 'slow'\ncommand = ['sleep', '1000']");
    hq.ok("reload");
    hq.ok("send slow x");
    let gate = hq.scratch("gate");
    service.start(move |_| {
        wait_until("the agent has been stopping for a while", || gate.exists());
        Some(("201 Created", Vec::new()))
    });
    let place = post_numbers(&port, 1);
    service.wait_for(1);
    wait_until("the trigger runs", || hq.leased("slow") == 1);
    hq.agent().signal(rustix::process::Signal::TERM);
    hq.agent().wait_for_stderr("was cut short by a stop");
    std::fs::write(hq.scratch("gate"), "").unwrap();
    hq.wait_for_exit().ok();
    hq.start();
    port.with("prefer", "wait=60").get(&place).is(201);
}

#[test]
fn cross_origin_requests_are_refused_unless_allowed() {
    let (shop, port, _hq, service) = start_pair("");
    service.start(|_| Some(("200 OK", Vec::new())));
    let callers = [("host", "rebound.example:80"), ("origin", "https://page.example"), ("origin", "null")];
    for (name, value) in callers.into_iter().chain([("sec-fetch-site", "cross-site")]) {
        port.with(name, value).post("/orders", "x").problem(403, "add ");
    }
    assert_eq!(service.requests().len(), 0);
    port.with("host", "LOCALHOST:81").with("origin", "http://localhost:81").get("/").is(200);

    shop.configure("allow_hosts = ['rebound.example']\nallow_origins = ['https://page.example/']");
    shop.ok("reload");
    callers[..2].iter().for_each(|(name, value)| drop(port.with(name, value).get("/").is(200)));
}

#[test]
fn caller_cannot_forge_forwarding_headers() {
    let (_shop, port, _hq, service) = start_pair("");
    let redirect: &str =
        String::leak(format!("303 See Other\r\nLocation: http://{}/orders/7", service.address()));
    service.start(move |_| Some((redirect, Vec::new())));
    let forged = ["Waypost_From", "Forwarded", "X-Forwarded-For", "traceparent"];
    let caller = forged.iter().fold(port.clone(), |caller, name| caller.with(name, "forged"));
    assert_eq!(caller.post("/orders", "x").is(303).header("location"), "/orders/7");
    let request = &service.requests()[0];
    assert!(request.headers.values().all(|value| value != "forged"), "{request:?}");
    assert_eq!(request.header("forwarded"), format!("for=_shop;host=\"{}\";proto=http", port.address()));
}

#[test]
fn retry_with_the_same_idempotency_key_gets_the_first_response() {
    let (mut shop, port, _hq, service) = start_pair("");
    service.start(|_| Some(("201 Created", rand::random::<[u8; 8]>().into())));
    let first = port.with("idempotency-key", "k-1").with("x-request-id", "1").post("/orders", "x").is(201);
    shop.crash();
    wait_until("the port is open", || std::net::TcpStream::connect(port.address()).is_ok());
    let retry = port.with("idempotency-key", "\"k-1\"").with("x-request-id", "2");
    assert_eq!((retry.post("/orders", "x").is(201).body, service.requests().len()), (first.body.clone(), 1));
    retry.post("/orders", "y").problem(422, "another request");
    assert_ne!(retry.with("authorization", "Basic other").post("/orders", "x").is(201).body, first.body);
}

#[test]
fn at_least_once_repeats_a_post_with_the_same_key() {
    let (_shop, port, _hq, service) = start_pair("at_least_once = true\nmax_body = 10");
    static HAS_FAILED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    service.start(|it| {
        HAS_FAILED.swap(true, std::sync::atomic::Ordering::Relaxed).then(|| ("200 OK", it.body.clone()))
    });
    port.post("/a", "x").is(200);
    let requests = service.requests();
    assert_eq!(requests[0].header("idempotency-key"), requests[1].header("idempotency-key"));

    port.post("/a", "eleven long").problem(502, "answered 200 OK, but its response could not be stored");
    port.with("cookie", &"x".repeat(20_000)).get("/").problem(431, "headers are over the limit");
}
