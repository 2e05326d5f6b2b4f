//! Tests with omniORB's name server and its client. Binding a name twice fails, so a repeated call would be noticed.

use std::fs;
use std::path::Path;

use crate::harness::{Invocation, Port, wait_until};
use crate::orb::{Line, VERSIONS, program};

const TYPES: &str = "type_ids = ['IDL:omg.org/CosNaming/NamingContext:1.0']";

fn nameclt(reference: &str, arguments: &[&str]) -> Invocation {
    Invocation::of("nameclt").args(["-ORBInitRef", &format!("NameService={reference}")]).args(arguments)
}

fn some_object() -> String {
    Invocation::of("genior").args(["IDL:Thing:1.0", "127.0.0.1", "1", "thing"]).ok().trim().to_owned()
}

#[test]
fn name_is_bound_once_across_a_server_outage() {
    let (mut line, object) = (Line::new(TYPES, ""), some_object());
    line.shop.start();
    let calls = VERSIONS.map(|version| {
        // The name is long enough to be sent in fragments.
        let (url, name) =
            (format!("corbaloc::{version}@{}/NameService", line.door()), version[2..].repeat(9000));
        (nameclt(&url, &["bind", &name, &object]).spawn(), url, name)
    });
    line.shop.wait_for_count("outbox", 3);

    line.relay.start();
    line.hq.start();
    let _server = line.name_server();
    for (binding, url, name) in calls {
        binding.wait().ok();
        assert_eq!(nameclt(&url, &["resolve", &name]).ok().trim(), object);
        nameclt(&url, &["bind", &name, &object]).fails(1, "AlreadyBound");
    }
}

#[test]
fn unknown_type_id_is_checked_with_the_server() {
    let line = Line::new("", "").started();
    let _server = line.name_server();
    let url = |key| format!("corbaloc::1.2@{}/{key}", line.door());
    nameclt(&url("NameService"), &["resolve", "nobody"]).fails(1, "NotFound");
    nameclt(&url("NoService"), &["resolve", "nobody"]).fails(1, "OBJECT_NOT_EXIST");
}

#[test]
fn timed_out_client_collects_its_reply_after_the_server_stops() {
    let (mut line, object) = (Line::new(&format!("{TYPES}\nwait = '500ms'"), ""), some_object());
    line.shop.start();
    let tickets = VERSIONS.map(|version| {
        let ticket = line.proxy(&format!("corbaloc::{version}@hq/NameService --ticket"));
        nameclt(&ticket, &["bind", version, &object]).fails(1, "TIMEOUT");
        (version, ticket)
    });

    line.relay.start();
    line.hq.start();
    let server = line.name_server();
    wait_until("the replies are back", || {
        line.shop.ok("replies list --json").matches("\"replied\"").count() == 3
    });
    drop(server);
    line.hq.stop();
    for (version, ticket) in tickets {
        nameclt(&ticket, &["bind", version, &object]).ok();
    }
}

#[test]
fn corba_page_examples_run() {
    let page =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/reference/corba.md")).unwrap();
    let (door, server) = (Port::reserve(), Port::reserve());
    let page = page
        .replace("2809", &door.address().port().to_string())
        .replace("2810", &server.address().port().to_string());
    let blocks = |language| crate::harness::blocks(&page, language);
    let mut hq = crate::harness::Mesh::new().found("hq");
    hq.configure(&blocks("toml")[..2].concat());
    hq.start();

    let folders = [Path::new(env!("CARGO_BIN_EXE_waypost")), &program("omniNames")]
        .map(|it| it.parent().unwrap().display().to_string());
    let script = format!("trap 'kill $names || :' EXIT\n{}", blocks("sh").concat());
    let shell = Invocation::of("sh")
        .args(["-ec", &script])
        .env("WAYPOST_DIR", &hq.dir)
        .current_dir(hq.dir.parent().unwrap());
    let output = shell.env("PATH", format!("{}:{}", folders.join(":"), std::env::var("PATH").unwrap())).ok();
    let promised: Vec<_> = script.lines().filter_map(|line| Some(line.split_once("# prints ")?.1)).collect();
    assert_eq!(Vec::from_iter(output.lines().map(str::trim)), promised);
}
