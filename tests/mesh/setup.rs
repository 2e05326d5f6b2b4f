//! Tests `init`, `invite`, `join` and `check`, and the errors for bad folders, configs and invitations.

use std::fs;
use std::net::UdpSocket;

use serde_json::json;

use crate::harness::{Mesh, Site, file_mode, waypost};

/// Encodes `text` as Notepad does for "Unicode".
fn utf16_with_crlf(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn dialled_by(site: &Site) -> Vec<String> {
    let config = site.json("check --json");
    config["peer"].as_array().unwrap().iter().map(|peer| peer["address"].as_str().unwrap().into()).collect()
}

#[test]
fn site_files_are_readable_only_by_their_owner() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let shop = mesh.blank("shop");
    fs::create_dir(&shop.dir).unwrap();
    hq.command("invite shop --out").arg(shop.invitation()).ok();
    shop.join();
    hq.start();

    assert_eq!(
        [file_mode(&hq.dir), file_mode(&shop.dir), file_mode(&shop.invitation())],
        [0o700, 0o700, 0o600]
    );
    let files = fs::read_dir(&hq.dir).unwrap().map(|file| file.unwrap());
    let mut modes: Vec<_> =
        files.map(|file| format!("{} {:o}", file.file_name().display(), file_mode(&file.path()))).collect();
    modes.sort();
    let names = [
        "agent.lock",
        "agent.sock",
        "audit.log",
        "disk.sock",
        "last-good.toml",
        "log.encrypted",
        "mesh.key",
        "papers",
        "site.key",
        "store.data",
        "store.redb",
        "store.reserve",
        "store.synced",
        "waypost.toml",
    ];
    assert_eq!(modes, names.map(|name| format!("{name} 600")));
    assert!(!shop.dir.join("mesh.key").exists());
}

#[test]
fn init_and_join_leave_an_existing_site_unchanged() {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let shop = mesh.join("shop", &[]);
    let key = fs::read(hq.dir.join("site.key")).unwrap();

    hq.command("init --site other").fails(1, "is in use");
    hq.command("join").arg(shop.invitation()).fails(1, "name another folder with --dir");
    assert_eq!(fs::read(hq.dir.join("site.key")).unwrap(), key);
}

#[test]
fn invalid_arguments_create_no_site() {
    let site = Mesh::new().blank("hq");
    site.command("init --site all").fails(2, "reserved");
    site.command("init --site hq --listen 7400").fails(2, "is not HOST:PORT");
    site.command("init --site hq --advertise 0.0.0.0:7400").fails(2, "cannot be dialled");
    site.command("join nowhere.invite").fails(1, "cannot read the invitation");
    for command in ["agent", "check", "invite shop --out unwritten"] {
        site.command(command).fails(1, "make one with `waypost init`");
    }
    assert!(!site.dir.exists());
}

#[test]
fn second_agent_on_a_folder_is_refused() {
    let site = Mesh::single();
    let refused = site.command("agent").fails(1, "another agent is already running");
    assert!(refused.stderr.contains(&format!("process {}", site.agent().id())));
    assert_eq!(site.json("status --json")["site"], "solo");
}

#[test]
fn port_in_use_is_reported() {
    let hq = Mesh::new().found("hq");
    let _taken = UdpSocket::bind(hq.address()).unwrap();
    let agent = hq.command("agent").spawn();
    agent.wait_for_stderr(&format!("cannot listen on {}", hq.address()));
    assert!(agent.stderr().contains("change `listen`"));
}

#[test]
fn site_with_a_long_path_and_port_zero_logs_its_address() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut relay = mesh.join("relay", &[]);
    relay.dir = relay.dir.with_file_name("deep".repeat(50));
    relay
        .command("join --listen 127.0.0.1:0 --peer")
        .arg(hq.address().to_string())
        .arg(relay.invitation())
        .ok();
    relay.start();

    relay.agent().wait_for_stderr("listening on ");
    let log = relay.log();
    let address = log.split_once("listening on ").unwrap().1.lines().next().unwrap();
    let mut shop = mesh.join("shop", &[]);
    shop.wipe();
    shop.command(&format!("join --peer {address}")).arg(shop.invitation()).ok();
    hq.start();
    shop.start();
    shop.wait_for_path(&["relay", "hq"]);
}

#[test]
fn damaged_key_is_reported_and_left_unchanged() {
    let mut site = Mesh::new().found("solo");
    let path = site.dir.join("site.key");
    let whole = fs::read(&path).unwrap();
    for damaged in [&whole[..whole.len() / 2], &vec![0; whole.len()], &[]] {
        fs::write(&path, damaged).unwrap();
        assert!(site.command("agent").fails(1, "put back a copy").stderr.contains("site.key"));
        assert_eq!(fs::read(&path).unwrap().len(), damaged.len());
    }
    fs::write(&path, whole).unwrap();
    site.start();
}

#[test]
fn check_prints_the_normalised_config() {
    let hq = Mesh::new().found("HQ");
    hq.configure("[[peer]]\naddress = 'North.example.com:7400'\n[queue.Orders]\nMax_Bytes = '64KiB'");
    let config = hq.json("check --json");
    assert_eq!((&config["site"], &config["listen"]), (&json!("hq"), &json!(hq.address())));
    assert_eq!(
        config["peer"],
        json!([{"address": "north.example.com:7400", "cost": 10, "transport": "auto", "keepalive": "1s"}])
    );
    assert_eq!(
        config["queue"],
        json!({"orders": {"max_messages": null, "when_full": null, "max_attempts": null, "max_bytes": 65536}})
    );

    let (printed, resaved) = (hq.scratch("printed"), hq.scratch("resaved"));
    fs::write(&printed, hq.ok("check")).unwrap();
    fs::write(&resaved, utf16_with_crlf(&fs::read_to_string(hq.dir.join("waypost.toml")).unwrap())).unwrap();
    for file in [printed, resaved] {
        assert_eq!(waypost("check --json").arg(file).ok().trim(), hq.ok("check --json"));
    }
}

#[test]
fn bad_config_stops_the_agent_with_line_and_remedy() {
    let hq = Mesh::new().found("hq");
    for (text, fragment) in [
        (
            "\n[queue.a]\nmax_mesages = 5",
            "line 3: unknown key \"max_mesages\"; did you mean \"max_messages\"?",
        ),
        ("[queue.a]\n[queue.A]", "line 2: \"a\" is given twice"),
        ("site = 'shop'", "the certificate beside it is for \"hq\""),
        ("\u{1b}[2J = ", "line 1"),
    ] {
        fs::write(hq.dir.join("waypost.toml"), text).unwrap();
        for command in ["check", "agent"] {
            let said = hq.command(command).fails(1, fragment).stderr;
            assert!(said.contains("waypost.toml") && !said.contains('\u{1b}'), "{said}");
        }
    }
}

#[test]
fn invitation_survives_email_quoting_and_damaged_one_is_refused() {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let shop = mesh.join("shop", &[]);
    let (text, key) =
        (fs::read_to_string(shop.invitation()).unwrap(), fs::read(shop.dir.join("site.key")).unwrap());
    shop.wipe();

    let mut lines: Vec<_> = text.lines().collect();
    lines.remove(lines.len() - 3);
    let mesh_key = fs::read_to_string(hq.dir.join("mesh.key")).unwrap();
    for (damaged, fragment) in
        [(lines.join("\n"), "cut short or changed"), (mesh_key, "BEGIN WAYPOST INVITATION")]
    {
        fs::write(shop.invitation(), damaged).unwrap();
        shop.command("join").arg(shop.invitation()).fails(1, fragment);
        assert!(!shop.dir.exists());
    }

    let quoted = format!("Here it is:\n\n> {}\nRegards", text.replace('\n', "\n> "));
    fs::write(shop.invitation(), utf16_with_crlf(&quoted)).unwrap();
    shop.join();
    assert_eq!(fs::read(shop.dir.join("site.key")).unwrap(), key);
    assert_eq!(shop.json("check --json")["default_route"], "hq");
}

#[test]
fn invite_is_repeatable_and_overwrites_nothing() {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let shop = mesh.join("shop", &[]);
    let first = fs::read(shop.invitation()).unwrap();

    hq.command("invite SHOP --out").arg(shop.invitation()).ok();
    hq.command("invite depot --out").arg(shop.invitation()).fails(1, "already exists");
    assert_eq!(fs::read(shop.invitation()).unwrap(), first);

    let unwritten = hq.scratch("unwritten");
    hq.command("invite hq --out").arg(&unwritten).fails(1, "own name");
    shop.command("invite depot --out").arg(&unwritten).fails(1, "the mesh key is not in");
    assert!(!unwritten.exists());
}

#[test]
fn new_site_dials_the_most_specific_address_given() {
    let dialled = |init: &str, invite: &str, join: &str| {
        let mesh = Mesh::new();
        let (hq, shop) = (mesh.blank("hq"), mesh.blank("shop"));
        hq.ok(&format!("init --site hq {init}"));
        let invited = hq.command(&format!("invite shop {invite} --out")).arg(shop.invitation()).run();
        shop.command(&format!("join {join}")).arg(shop.invitation()).ok();
        (dialled_by(&shop).join(" "), invited.stderr.contains("warning"))
    };
    let init = "--listen 127.0.0.1:1 --advertise hq.test:2";
    assert_eq!(
        dialled(init, "--peer a.test:3", "--peer b.test:4 --peer c.test:5"),
        ("b.test:4 c.test:5".into(), false)
    );
    assert_eq!(dialled(init, "--peer a.test:3", ""), ("a.test:3".into(), false));
    assert_eq!(dialled(init, "", ""), ("hq.test:2".into(), false));
    assert_eq!(dialled("--listen 127.0.0.1:1", "", ""), ("127.0.0.1:1".into(), false));
    assert_eq!(dialled("--listen 127.0.0.1:0", "", ""), (String::new(), true));

    // The host name of some containers is a number, which is not a valid address.
    let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let guess = format!("{host}:7400").parse::<waypost_site::PeerAddress>();
    assert_eq!(dialled("", "", ""), (guess.map(|address| address.to_string()).unwrap_or_default(), true));
}
