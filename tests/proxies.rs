//! Tests links and doors through real HTTP and SOCKS proxies.
//!
//! Run them with `cargo test --test proxies`. They need tinyproxy and microsocks.

#[path = "mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

use std::fs;
use std::net::TcpStream;

use harness::{Invocation, Mesh, Port, Process, Site, WebServer, wait_until};

const PASSWORD: &str = "hush-hush";

/// A running proxy that requires a password.
struct Proxy {
    scheme: &'static str,
    port: Port,
    process: Process,
}

impl Proxy {
    /// Starts an HTTP proxy and a SOCKS proxy. `site` only provides a scratch path for a config file.
    fn both(site: &Site) -> [Self; 2] {
        let ([http, socks], config) = ([(); 2].map(|()| Port::reserve()), site.scratch("tinyproxy.conf"));
        let (http_port, socks_port) = (http.address().port(), socks.address().port());
        fs::write(
            &config,
            format!("Port {http_port}\nListen 127.0.0.1\nTimeout 600\nBasicAuth me {PASSWORD}\n"),
        )
        .unwrap();
        let tinyproxy = Invocation::of("tinyproxy").args(["-d", "-c"]).arg(config);
        let microsocks = format!("-i 127.0.0.1 -p {socks_port} -u me -P {PASSWORD}");
        [
            ("http", http, tinyproxy),
            ("socks5", socks, Invocation::of("microsocks").args(microsocks.split(' '))),
        ]
        .map(|(scheme, port, command)| {
            let process = command.spawn();
            wait_until("the proxy listens", || TcpStream::connect(port.address()).is_ok());
            Self { scheme, port, process }
        })
    }

    fn url(&self, password: &str) -> String {
        format!("{}://me:{password}@{}", self.scheme, self.port.address())
    }

    #[track_caller]
    fn wait_to_have_reached(&self, address: std::net::SocketAddr) {
        let log = || self.process.stdout() + &self.process.stderr();
        wait_until(&format!("the {} proxy has reached {address}", self.scheme), || {
            log().contains(&address.to_string())
        });
    }
}

#[test]
fn link_uses_only_its_configured_proxy() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    hq.start();
    for proxy in Proxy::both(&hq) {
        let mut shop = mesh.join_with(proxy.scheme, hq.address(), "proxy_file = 'proxy'");
        fs::write(shop.dir.join("proxy"), proxy.url("wrong")).unwrap();
        shop.start();
        shop.ok("send orders@hq crates");
        shop.agent().wait_for_stderr("did not connect it");
        assert_eq!(hq.ready("orders"), 0);

        shop.stop();
        fs::write(shop.dir.join("proxy"), proxy.url(PASSWORD) + "\r\n").unwrap();
        shop.start();
        assert_eq!(hq.ok("recv orders"), "crates");
        proxy.wait_to_have_reached(hq.address());
        assert_eq!(shop.problems("no-udp"), [""; 0]);
        drop(proxy);
        wait_until("the link is down", || shop.live_path("hq").is_none());
        assert!(!shop.log().contains(PASSWORD));
    }
}

#[test]
fn environment_proxy_is_used_unless_excluded_or_failing() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    hq.start();
    for proxy in Proxy::both(&hq) {
        let mut shop = mesh.join(proxy.scheme, &[]);
        let has_reached =
            || (proxy.process.stdout() + &proxy.process.stderr()).contains(&hq.address().to_string());
        for (password, no_proxy) in [(PASSWORD, "127.0.0.0/8"), ("wrong", ""), (PASSWORD, "")] {
            shop.start_as(
                shop.command("agent").env("HTTPS_PROXY", proxy.url(password)).env("NO_PROXY", no_proxy),
            );
            shop.wait_for_path(&["hq"]);
            assert!(no_proxy.is_empty() || !has_reached());
            shop.stop();
        }
        proxy.wait_to_have_reached(hq.address());
    }
}

#[test]
fn webhooks_and_deferred_http_use_their_proxy() {
    for kind in 0..2 {
        let (mut site, servers) = (Mesh::new().found("hq"), [(); 2].map(|()| WebServer::reserve()));
        let proxy = &Proxy::both(&site)[kind];
        let ([hook, service], url) = (servers.each_ref().map(WebServer::address), proxy.url(PASSWORD));
        site.configure(&format!("[[webhook]]\nqueue = 'a'\nurl = 'http://{hook}'\nproxy = '{url}'"));
        site.configure(&format!(
            "[[deferred_http]]\nqueue = 'b'\nserver = 'http://{service}'\nproxy = '{url}'"
        ));
        servers.iter().for_each(|server| server.start(|request| Some(("200 OK", request.body.clone()))));
        site.start();
        assert_eq!(site.ok("call a one"), "one");
        assert_eq!(site.ok("call b two --header http.method=POST --header http.target=/"), "two");
        [hook, service].into_iter().for_each(|address| proxy.wait_to_have_reached(address));
        assert!(![site.ok("check"), site.log()].concat().contains(PASSWORD));
    }
}
