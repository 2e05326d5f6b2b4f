//! Tests the doors from other languages and over TLS, and runs the examples in their manual pages.
//!
//! Run them with `cargo test --test languages`. They need curl, Python with standardwebhooks, Java and openssl.

#[path = "mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

use std::fs;
use std::path::Path;

use harness::{Invocation, Mesh, Port, Web, blocks, build_folder};

fn example(interpreter: &str, name: &str) -> Invocation {
    Invocation::of(interpreter).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("doors/examples").join(name))
}

#[test]
fn each_language_example_calls_serves_and_polls() {
    let mut site = Mesh::new().found("hq");
    let api = site.serve_http("");
    let url = format!("http://{}", api.address());
    site.start();
    for (interpreter, name) in [("sh", "orders.sh"), ("python3", "orders.py"), ("java", "Orders.java")] {
        let printed = example(interpreter, name).arg(&url).arg(site.dir.join("http.token")).ok();
        assert_eq!(printed, "twelve crates are on their way\n", "{name}");
    }
}

#[test]
fn standard_webhooks_library_accepts_only_the_matching_secret() {
    let (mut site, port) = (Mesh::new().found("hq.example"), Port::reserve());
    let url = format!("url = 'http://{}/'", port.address());
    site.configure(&format!("[[webhook]]\nqueue = 'true'\n{url}\n[[webhook]]\nqueue = 'false'\n{url}"));
    site.start();
    let secret = site.dir.join("webhook.true.secret");
    harness::wait_until("the secret is created", || secret.exists());
    let _hook = example("python3", "webhook.py").arg(port.address().port().to_string()).arg(&secret).spawn();
    assert_eq!(site.ok(r#"call true {"item":"tea"}"#), "TEA");
    site.ok(r#"send false {"item":"tea"}"#);
    site.agent().wait_for_stderr("answered 401");

    // During a rotation the file holds two secrets, and the webhook signs with both.
    let old = fs::read_to_string(&secret).unwrap();
    fs::write(&secret, format!("\u{feff}another long secret\r\n{old}")).unwrap();
    site.ok("reload");
    assert_eq!(site.ok(r#"call true {"item":"milk"}"#), "MILK");
}

#[test]
fn door_page_examples_run() {
    for page in ["docs/reference/http.md", "docs/reference/doors.md", "docs/reference/folders.md"] {
        let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
        let (mut site, ports) = (Mesh::new().found("hq"), [(); 3].map(|()| Port::reserve()));
        let text = ["7480", "8080", "8081"].iter().zip(&ports).fold(text, |text, (port, ours)| {
            text.replace(&format!("127.0.0.1:{port}"), &ours.address().to_string())
        });
        site.configure(&blocks(&text, "toml").concat());
        site.start();
        let mut service = Invocation::of("python3").args(["-m", "http.server", "-b", "127.0.0.1"]);
        service = service.arg(ports[1].address().port().to_string()).current_dir(site.dir.parent().unwrap());
        let (_service, script) = (service.spawn(), blocks(&text, "sh").concat());
        let path = format!("PATH={:?}:$PATH\n", build_folder());
        let shell = Invocation::of("sh").arg("-ec").arg(path + &script).env("WAYPOST_DIR", &site.dir);
        let output = shell.current_dir(site.dir.parent().unwrap()).ok();
        let promised: Vec<_> =
            script.lines().filter_map(|line| Some(line.split_once("# prints ")?.1)).collect();
        assert!(
            !promised.is_empty() && promised.iter().all(|text| output.contains(text)),
            "{page}: {output}"
        );
    }
}

#[test]
fn api_serves_tls_and_doors_verify_server_certificates() {
    let (mut site, trusting, untrusting) = (Mesh::new().found("hq"), Web::reserve(), Web::reserve());
    ["api", "other"].into_iter().for_each(|name| drop(site.create_certificate(name)));
    let api = site.serve_http("certificate_file = 'api.pem'\nkey_file = 'api.key'");
    let url = format!("https://{}", api.address());
    for (port, name) in [(&trusting, "api"), (&untrusting, "other")] {
        site.configure(&format!("[[deferred_http]]\nlisten = '{}'\nto = '{name}'", port.address()));
        site.configure(&format!(
            "[[deferred_http]]\nqueue = '{name}'\nserver = '{url}'\nca_file = '{name}.pem'"
        ));
    }
    site.start();
    let orders = example("sh", "orders.sh").arg(&url).arg(site.dir.join("http.token"));
    assert_eq!(
        orders.env("CURL_CA_BUNDLE", site.dir.join("api.pem")).ok(),
        "twelve crates are on their way\n"
    );

    assert_eq!(trusting.get("/healthz").is(200).text(), "ok\n");
    untrusting.with("prefer", "respond-async").get("/healthz").is(202);
    site.agent().wait_for_stderr("invalid peer certificate");
}
