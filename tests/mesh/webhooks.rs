//! Tests `[[webhook]]` against a real web server.

use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

use crate::harness::{HttpMessage, Mesh, Site, WebServer, random_bytes, wait_until};

fn site_with_webhook(config: &str, keys: &str) -> (Site, WebServer) {
    let (mut site, server) = (Mesh::new().found("solo"), WebServer::reserve());
    let url = format!("http://{}/hook?key=hush", server.address());
    site.configure(&format!("{config}\n[[webhook]]\nqueue = 'answers'\nurl = '{url}'\n{keys}"));
    site.start();
    (site, server)
}

fn assert_signed(site: &Site, post: &HttpMessage) {
    let secret = fs::read_to_string(site.dir.join("webhook.answers.secret")).unwrap();
    let key = BASE64_STANDARD.decode(secret.trim().strip_prefix("whsec_").unwrap()).unwrap();
    let start = format!("{}.{}.", post.header("webhook-id"), post.header("webhook-timestamp"));
    let signature =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), &[start.as_bytes(), &post.body].concat());
    assert_eq!(post.header("webhook-signature"), format!("v1,{}", BASE64_STANDARD.encode(signature)));
    assert!(post.header("webhook-id").contains(post.header("waypost-request")));
    assert!(!site.log().contains(secret.trim()) && !site.log().contains("hush"));
}

#[test]
fn post_is_signed_has_an_idempotency_key_and_its_response_is_the_reply() {
    let (site, server) = site_with_webhook("", "");
    server.start(|post| Some(("200 OK", post.body.iter().rev().copied().collect())));
    let call =
        site.command("call answers abc --async --header content-type=text/plain --header url=http://x/");
    let id = call.args(["--header", "note=a\r\nX-Injected: 1"]).ok();
    assert_eq!(site.ok(&format!("poll {id} --timeout 1m")), "cba");
    let post = &server.requests()[0];
    assert_eq!((&*post.line, post.header("idempotency-key")), ("POST /hook?key=hush", id.trim()));
    assert_eq!(
        [post.header("content-type"), post.header("waypost-from"), post.header("x-injected")],
        ["text/plain", "solo", ""]
    );
    assert_signed(&site, post);

    let large = random_bytes(1, 3 << 20);
    assert!(site.command("call answers").stdin(&large).run().stdout.iter().rev().eq(&large));
    assert_signed(&site, &server.requests()[1]);
}

#[test]
fn replies_and_failures_are_posted() {
    let (site, server) =
        site_with_webhook("[[trigger]]\nqueue = 'work'\ncommand = ['sh', '-c', 'grep good || exit 65']", "");
    server.start(|_| Some(("204 No Content", Vec::new())));
    let ids = ["good", "bad"].map(|body| site.ok(&format!("call work {body} --reply-to answers")));
    let posts = server.wait_for(2);
    let seen = posts
        .iter()
        .map(|post| (post.header("waypost-request"), post.header("waypost-failure"), post.text()));
    assert_eq!(
        Vec::from_iter(seen),
        [(&*ids[0], "", "good\n".into()), (&*ids[1], "rejected", String::new())]
    );
    posts.iter().for_each(|post| assert_signed(&site, post));
}

#[test]
fn retries_honour_retry_after_and_keep_order() {
    let (site, server) = site_with_webhook("", "");
    static TIMES: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
    server.start(|_| {
        let mut times = TIMES.lock().unwrap();
        times.push(Instant::now());
        let statuses = ["429 Slow\r\nRetry-After: 2", "302 Found\r\nLocation: /elsewhere", "500 Oops"];
        Some((statuses.get(times.len() - 1).unwrap_or(&"200 OK"), Vec::new()))
    });
    site.command("send answers --lines").stdin("a\nb\nc").ok();
    let posts = server.wait_for(6);
    let seen: Vec<_> = posts.iter().map(|post| post.text() + post.header("waypost-attempt")).collect();
    assert_eq!(seen, ["a1", "a1", "a2", "a3", "b1", "c1"]);
    assert!(posts.iter().all(|post| post.line.starts_with("POST /hook")));
    let times = TIMES.lock().unwrap();
    assert!(
        times[1] - times[0] >= Duration::from_secs(2) && times[3] - times[2] >= Duration::from_millis(400)
    );
}

#[test]
fn repeated_failure_or_client_error_makes_a_dead_letter() {
    let (site, server) = site_with_webhook("[queue.answers]\nmax_attempts = 2", "timeout = '2s'");
    server.start(|post| match &*post.text() {
        "broken" => Some(("500 Oops", Vec::new())),
        "wrong" => Some(("422 No", Vec::new())),
        "stuck" if post.header("waypost-attempt") == "1" => loop {
            std::thread::park();
        },
        _ => Some(("200 OK", b"done".into())),
    });
    site.command("call answers broken")
        .fails(5, "2 attempts, and the last ended with: the webhook answered 500");
    site.command("call answers wrong").fails(5, "the webhook answered 422");
    assert_eq!((site.ok("call answers stuck"), site.count("dead")), ("done".into(), 2));
    assert!(site.log().contains("it took more than 2s") && !site.log().contains("hush"));
}

#[test]
fn unavailable_server_costs_no_attempt() {
    let (site, server) = site_with_webhook("[queue.answers]\nmax_attempts = 1", "");
    site.command("send answers --lines").stdin("a\nb\nc").ok();
    site.wait_for_problem("door-outage", "refused");
    let statuses = Mutex::new(vec!["502 Bad Gateway", "429 Slow", "503 Busy"]);
    server.start(move |post| {
        let status = post.line.starts_with("POST").then(|| statuses.lock().unwrap().pop()).flatten();
        Some((status.unwrap_or("200 OK"), Vec::new()))
    });
    site.wait_for_no_problem("door-outage");
    wait_until("all the messages are done", || site.ready("answers") + site.leased("answers") == 0);
    let posts = server.requests().into_iter().filter(|post| post.line.starts_with("POST"));
    let seen = Vec::from_iter(posts.map(|post| post.text() + post.header("waypost-attempt")));
    assert_eq!((seen.join(" "), site.count("dead")), ("a1 a1 a1 a1 b1 c1".into(), 0));
}

#[test]
fn all_workers_honour_retry_after() {
    let (site, server) = site_with_webhook("", "workers = 4");
    let times = std::sync::Arc::new(Mutex::new(Vec::new()));
    let noted = times.clone();
    server.start(move |_| {
        noted.lock().unwrap().push(Instant::now());
        Some(("503 Busy\r\nRetry-After: 2", Vec::new()))
    });
    site.ok("send answers a");
    wait_until("the message has been posted again", || times.lock().unwrap().len() > 1);
    let gap = times.lock().map(|times| times[1] - times[0]).unwrap();
    assert!(gap >= Duration::from_secs(2), "{gap:?}");

    wait_until("the message is purged between two posts", || {
        site.ok("queue purge answers");
        site.ready("answers") + site.leased("answers") == 0
    });
    site.wait_for_no_problem("door-outage");
}

#[test]
fn reload_lets_a_post_finish_and_the_next_has_the_new_headers() {
    let (site, server) = site_with_webhook("[queue.answers]\nmax_attempts = 1", "");
    let gate = site.scratch("gate");
    server.start(move |_| {
        wait_until("the reload is over", || gate.exists());
        Some(("200 OK", Vec::new()))
    });
    site.command("send answers --lines").stdin("a\nb").ok();
    server.wait_for(1);
    fs::write(site.dir.join("more"), "\u{feff}X-Api-Key: hush\r\n\r\n").unwrap();
    site.configure("headers = { Authorization = 'Bearer hush' }\nheaders_file = 'more'");
    site.ok("reload");
    fs::write(site.scratch("gate"), "").unwrap();

    let posts = server.wait_for(2);
    let seen = posts
        .iter()
        .map(|it| format!("{} {} {}", it.text(), it.header("authorization"), it.header("x-api-key")));
    assert_eq!(
        (Vec::from_iter(seen), site.count("dead")),
        (vec!["a  ".into(), "b Bearer hush hush".into()], 0)
    );
    assert!(![site.ok("check"), site.ok("check --json"), site.log()].concat().contains("hush"));
}

#[test]
fn each_webhook_has_its_own_secret() {
    let (site, _server) = site_with_webhook("[[webhook]]\nqueue = 'answers'\nurl = 'http://127.0.0.1:1'", "");
    let key = |name: &str| {
        wait_until("the secret is created", || site.dir.join(name).exists());
        fs::read(site.dir.join(name)).unwrap()
    };
    assert_ne!(key("webhook.answers.secret"), key("webhook-2.answers.secret"));
}

#[test]
fn crash_during_a_post_repeats_it_with_the_same_key() {
    let (mut site, server) = site_with_webhook("", "");
    static HAS_CRASHED: AtomicBool = AtomicBool::new(false);
    server.start(|_| {
        while !HAS_CRASHED.load(Relaxed) {
            std::thread::park();
        }
        Some(("200 OK", Vec::new()))
    });
    let ids = site.command("send answers --lines").stdin("a\nb").ok();
    server.wait_for(1);
    site.kill();
    HAS_CRASHED.store(true, Relaxed);
    site.start();
    let (posts, ids) = (server.wait_for(3), Vec::from_iter(ids.lines()));
    assert_eq!(
        Vec::from_iter(posts.iter().map(|post| post.header("idempotency-key"))),
        [ids[0], ids[0], ids[1]]
    );
}
