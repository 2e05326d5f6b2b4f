//! Tests files, and other message bodies that are too large for one parcel.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use waypost_mcl::Error;

use crate::harness::{Mesh, Site, Tap, next, random_bytes, wait_until, with_client};

const MIB: usize = 1 << 20;

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn files_of_every_size_cross_a_relay_and_free_their_space() {
    let sites @ [shop, _, hq] = &Mesh::line(["shop", "relay", "hq"]);
    let part = waypost_mcl::limits::PART;
    for size in [0, 1, 60 << 10, MIB, MIB + 1, 5 * part, 5 * part + 1, 20 * MIB] {
        let name = format!("{size}.bin");
        shop.send_file("files@hq", &name, &random_bytes(0, size));
        assert_eq!(hq.recv_file("files", &random_bytes(0, size)), hq.saved().join(name));
    }
    sites.iter().for_each(Site::wait_for_empty_store);
}

#[test]
fn saved_file_stays_in_the_folder_and_overwrites_nothing() {
    let site = Mesh::single();
    for (number, name) in ["../../a.tar.gz", "/a.tar.gz", "a.tar.gz", ".profile"].into_iter().enumerate() {
        site.ok(&format!("send files {number} --header filename={name}"));
        site.recv_file("files", number.to_string().as_bytes());
    }
    assert_eq!(names_in(&site.saved()), ["_profile", "a.1.tar.gz", "a.2.tar.gz", "a.tar.gz"]);
    assert_eq!(fs::read(site.saved().join("a.tar.gz")).unwrap(), b"0");

    let id = site.ok("send files nameless");
    site.command("recv files --save").arg(site.saved().join("a.tar.gz")).fails(1, "cannot make the folder");
    assert_eq!(site.recv_file("files", b"nameless"), site.saved().join(id));
    site.command("send files --file").arg(site.scratch("absent")).fails(1, "No such file");
    site.command("send files --file").arg(site.saved()).fails(1, "it is a folder");
}

#[test]
fn file_name_survives_byte_for_byte() {
    let site = Mesh::single();
    let longest = [b'x'; 255];
    // The first two names are in GBK, where the byte of a backslash may be the second half of a character.
    let names: [(&[u8], &str); 4] = [
        (b"\xb1\xa8\xb8\xe6.txt", "%B1%A8%B8%E6.txt"),
        (b"\xd5\x5c.txt", "%D5\\.txt"),
        (b"50%B1 a\\b", "50%B1 a\\b"),
        (&longest, str::from_utf8(&longest).unwrap()),
    ];
    for (name, readable) in names {
        let name = OsStr::from_bytes(name);
        let path = site.scratch("sent").with_file_name(name);
        fs::write(&path, "report").unwrap();
        site.command("send files --file").arg(path).ok();
        assert_eq!(site.json("recv files --peek --json")["headers"]["filename"], readable);
        let printed = site.command("recv files --save").arg(site.saved()).run().stdout;
        assert_eq!(OsStr::from_bytes(printed.trim_ascii_end()), site.saved().join(name));
        assert_eq!(fs::read(site.saved().join(name)).unwrap(), b"report");
    }
}

/// Passes the next client of `listener` on to the site's agent, and runs `meanwhile` in the middle of its first large request.
fn relay_with_pause(listener: &UnixListener, site: &Site, meanwhile: impl FnOnce()) {
    let (client, agent) =
        (listener.accept().unwrap().0, UnixStream::connect(site.dir.join("agent.sock")).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &agent, &mut &client));
        io::copy(&mut (&client).take(64 << 10), &mut &agent).unwrap();
        meanwhile();
        // The copy fails instead of ending if the client exits with an answer unread.
        let _ = io::copy(&mut &client, &mut &agent);
        agent.shutdown(Shutdown::Both).unwrap();
    });
}

#[test]
fn file_changed_while_being_sent_is_refused() {
    let site = Mesh::single();
    let (path, size, relay) = (site.scratch("image"), 4 * MIB, site.scratch("relay"));
    fs::create_dir(&relay).unwrap();
    let listener = UnixListener::bind(relay.join("agent.sock")).unwrap();
    site.ok("call work question --async");
    let lease = site.recv_lease("work --lease 1h");
    let held = site.count("stored_bytes");
    let reply = format!("reply {lease} --file");
    for arguments in
        ["send files --file", "call files --async --file", "publish news --file", &reply, "send files <"]
    {
        fs::write(&path, vec![b'a'; size]).unwrap();
        let script = format!(r#"exec "$0" --dir "$1" {arguments} "$2""#);
        let shell = crate::harness::Invocation::of("sh").args(["-c", &script, env!("CARGO_BIN_EXE_waypost")]);
        let sender = shell.arg(&relay).arg(&path).spawn();
        relay_with_pause(&listener, &site, || {
            // The modification time is restored, so only the contents reveal the change.
            let file = fs::File::options().write(true).open(&path).unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&vec![b'b'; size], 0).unwrap();
            file.set_modified(modified).unwrap();
        });

        sender.wait().fails(1, "it changed while it was read, so nothing was sent");
        site.wait_for_count("stored_bytes", held);
    }
    assert_eq!((site.ready("files"), site.leased("work")), (0, 1));
    site.ok("send files --file /proc/uptime");
}

#[test]
fn small_and_large_messages_keep_their_order() {
    let [shop, mut hq] = Mesh::line(["shop", "hq"]);
    hq.stop();
    let bodies = [
        random_bytes(0, 70_000),
        random_bytes(1, 3_000_000),
        b"done".to_vec(),
        random_bytes(2, 2 * MIB),
        b"end".to_vec(),
    ];
    bodies.iter().for_each(|body| drop(shop.send_file("files@hq", "next", body)));
    hq.start();
    bodies.iter().for_each(|body| drop(hq.recv_file("files", body)));
}

/// A JSON object of `size` bytes with the field `temp`.
fn reading(temp: u32, size: usize) -> Vec<u8> {
    format!("{{\"temp\":{temp},\"pad\":\"{}\"}}", "x".repeat(size - 20)).into()
}

#[test]
fn stdin_file_and_upload_bodies_behave_alike() {
    with_client(Mesh::single(), async |site, client| {
        site.command("subscription add news --queue hot --where").arg("body.temp > 30").ok();
        let path = site.scratch("reading.json");
        for size in [62_000, MIB] {
            for (temp, qos) in [(20, "assured"), (31, "assured"), (31, "best-effort")] {
                let body = reading(temp, size);
                assert_eq!(body.len(), size);
                fs::write(&path, &body).unwrap();
                site.command(&format!("publish news --qos {qos}")).stdin(&body).ok();
                site.command(&format!("publish news --qos {qos} --file")).arg(&path).ok();
                let content = client.upload(std::io::Cursor::new(body.clone()), None).await.unwrap();
                assert!(content == body.into());
            }
            let text = String::from_utf8(reading(31, size)).unwrap();
            assert_eq!(site.ready("hot"), 4);
            assert!((0..4).all(|_| site.json("recv hot --json")["body"] == text));

            let id = site.command("send late --ttl 1ms --file").arg(&path).ok();
            wait_until("the message has expired", || site.ok("dead list").contains(id.trim()));
            assert!(site.json(&format!("dead show {} --json", id.trim()))["body"] == text);
        }
    });
}

#[test]
fn body_that_a_filter_cannot_evaluate_is_not_dropped() {
    let mut site = Mesh::new().found("hq");
    site.configure("[queue.log]\nretention = '1d'");
    site.start();
    let (body, filter) = (reading(31, MIB + 1), "body.temp = 31");
    let matching =
        |arguments: &str| site.command(&format!("recv {arguments} --timeout 0s --where")).arg(filter);
    site.command("subscription add news --queue hot --where").arg(filter).ok();
    let published = site.command("publish news").stdin(&body).run();
    assert!(
        published.status == Some(0) && published.stderr.contains("gets it unfiltered"),
        "{}",
        published.stderr
    );
    site.command("send log").stdin(&body).ok();
    for arguments in ["hot --peek", "log --peek", "log --group audit", "log"] {
        assert!(matching(arguments).run().stdout == body, "{arguments}");
    }

    // In a plain queue the message may be meant for another consumer, so a filtering consumer leaves it there.
    let _filtering = site.command("recv hot --follow --where").arg(filter).spawn();
    wait_until("doctor reports the message", || {
        site.command("doctor").run().text().contains("too large or complex for a consumer's filter")
    });
    site.recv_file("hot", &body);

    let deep = format!("{{\"temp\":31,\"more\":{}{}}}", "[".repeat(200), "]".repeat(200));
    site.command("publish state --retain").stdin(&deep).ok();
    site.command("subscription add state --queue later --where").arg(filter).ok();
    assert_eq!(site.ok("recv later"), deep);
}

#[test]
fn large_body_works_with_stdin_stdout_json_and_serve() {
    let (site, body) = (Mesh::single(), random_bytes(0, 3 * MIB + 1));
    (0..2).for_each(|_| drop(site.command("send work").stdin(&body).ok()));
    assert!(site.command("recv work").run().stdout == body);
    let message = site.json("recv work --json");
    assert_eq!(message["size"], body.len());
    assert!(BASE64_STANDARD.decode(message["body"].as_str().unwrap()).unwrap() == body);

    let request = site.command("call work --async").stdin(&body).ok();
    site.ok("serve work --timeout 0s -- wc -c");
    assert_eq!(site.ok(&format!("poll {request}")), body.len().to_string());

    let request = site.ok("call work report --async");
    let lease = site.recv_lease("work --lease 1m");
    site.command(&format!("reply {lease}")).stdin(&body).ok();
    assert!(site.command(&format!("poll {request}")).run().stdout == body);
}

#[test]
fn file_resumes_at_every_hop_and_urgent_messages_overtake_it() {
    let mut mesh = Mesh::new();
    let relay = mesh.found("relay");
    let taps = [(); 2].map(|()| Tap::in_front_of(&relay));
    let [shop, hq] =
        [("shop", 0), ("hq", 1)].map(|(name, at)| mesh.join_dialling(name, vec![taps[at].address()]));
    let (mut sites, body) = ([shop, relay, hq], random_bytes(0, 48 * MIB));
    sites.iter_mut().for_each(Site::start);
    sites[0].wait_for_path(&["relay", "hq"]);

    sites[0].stop();
    taps[0].cut_after(0);
    sites[0].start();
    let id = sites[0].send_file("files@hq", "image", &body);
    sites[0].ok("send files@hq note --priority high");
    for victim in 0..3 {
        let before = sites[2].incoming_bytes();
        sites[0].stop();
        taps[0].cut_after(12 * MIB as u64);
        sites[0].start();
        wait_until("the relay passes parts on before it has the rest", || sites[2].incoming_bytes() > before);
        sites[victim].crash();
    }
    assert_eq!(sites[0].json(&format!("trace {id} --json --timeout 1s"))["progress"]["size"], body.len());
    assert_eq!(sites[2].ok("recv files"), "note");
    sites[0].stop();
    taps[0].cut_after(1 << 40);
    sites[0].start();
    sites[2].recv_file("files", &body);
    sites.iter().for_each(Site::wait_for_empty_store);
    assert!(
        taps.iter().all(|tap| tap.carried() < 3 * body.len() as u64 / 2),
        "the transfer restarted from the beginning"
    );
}

#[test]
fn file_for_several_sites_crosses_a_link_once() {
    let mut mesh = Mesh::new();
    let hub = mesh.found("hub");
    let tap = Tap::in_front_of(&hub);
    let hq = mesh.join_dialling("hq", vec![tap.address()]);
    let [a, b, c] = ["a", "b", "c"].map(|name| mesh.join(name, &[&hub]));
    let (mut sites, body) = ([hq, hub, a, b, c], random_bytes(0, 24 * MIB));
    sites.iter_mut().for_each(Site::start);
    ["a", "b", "c"].into_iter().for_each(|shop| sites[0].wait_for_path(&["hub", shop]));
    sites[4].stop();

    sites[0].send_file("files@a,b,c", "catalogue", &body);
    sites[2..4].iter().for_each(|shop| drop(shop.recv_file("files", &body)));
    sites[4].start();
    sites[4].recv_file("files", &body);
    sites.iter().for_each(Site::wait_for_empty_store);
    assert!(tap.carried() < 5 * body.len() as u64 / 4, "{} bytes crossed", tap.carried());
}

#[test]
fn file_too_large_for_a_site_is_refused_at_the_start() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[&hq]);
    hq.set("max_bytes = \"4MiB\"");
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    let body = random_bytes(0, 8 * MIB);

    let id = shop.send_file("files@hq", "big", &body);
    hq.command("send files --file").arg(shop.scratch("sent").join("big")).fails(5, "8388608 bytes");
    hq.command("send files").stdin(&body).fails(5, "max_bytes");
    shop.wait_for_count("dead", 1);
    assert!(shop.ok("dead list").contains("space"), "{}", shop.ok("dead list"));
    hq.wait_for_empty_store();

    hq.stop();
    let config = hq.dir.join("waypost.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("4MiB", "64MiB")).unwrap();
    hq.start();
    shop.ok(&format!("dead retry {id}"));
    hq.recv_file("files", &body);
}

#[test]
fn reply_too_large_for_the_caller_fails_the_call() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut shop = mesh.join("shop", &[&hq]);
    shop.set("max_bytes = \"2MiB\"");
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    let id = shop.ok("call reports@hq all --async");
    shop.ok("call reports@hq all --reply-to answers");
    for _ in 0..2 {
        let request = hq.json("recv reports --lease 1m");
        hq.command(&format!("reply {}", request["lease"].as_str().unwrap()))
            .stdin(random_bytes(0, 3 * MIB))
            .ok();
    }
    shop.command(&format!("poll {} --timeout 1m", id.trim())).fails(5, "no space for its reply");
    assert_eq!(shop.json("recv answers --json")["failure"], "reply-too-large");
    assert_eq!(hq.json("dead list --json")[1]["size"], 3 * MIB);
}

#[test]
fn abandoned_transfer_frees_its_space_at_every_site() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::in_front_of(&hq);
    let mut shop = mesh.join_dialling("shop", vec![tap.address()]);
    [&mut hq, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["hq"]);

    let mut sender = shop.command("send files@hq").piped().spawn();
    let mut input = sender.input();
    input.write_all(&random_bytes(0, 4 * MIB)).unwrap();
    wait_until("the agent stores a part", || shop.count("stored_bytes") > 0);
    drop(sender);

    tap.cut_after(2 * MIB as u64);
    let id = shop.send_file("files@hq", "image", &random_bytes(0, 8 * MIB));
    wait_until("a part has arrived", || hq.incoming_bytes() > 0);
    shop.command(&format!("cancel {id} --timeout 0s")).run();
    shop.stop();
    tap.cut_after(1 << 40);
    shop.start();
    [&hq, &shop].into_iter().for_each(Site::wait_for_empty_store);
    hq.assert_empty("files");
}

#[test]
fn text_is_compressed_on_links() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::in_front_of(&hq);
    let mut shop = mesh.join_dialling("shop", vec![tap.address()]);
    shop.start();
    let log: String = (0..50_000).map(|n| format!("till {} sold item {n}\n", n % 7)).collect();
    shop.send_file("files@hq", "sales.log", log.as_bytes());
    shop.command("send sales@hq --lines").stdin(&log).ok();
    hq.start();
    hq.recv_file("files", log.as_bytes());
    assert!(hq.command("recv sales --count 50000").ok() == log);
    assert!(tap.carried() < log.len() as u64 / 2, "{} bytes crossed", tap.carried());
}

#[test]
fn rust_client_does_not_acknowledge_a_body_that_it_cannot_have_read() {
    const SIZE: u64 = waypost_mcl::limits::LOADED_BODY + 1;
    with_client(Mesh::single(), async |_, client| {
        let content =
            client.upload(tokio::io::AsyncReadExt::take(tokio::io::repeat(7), SIZE), None).await.unwrap();
        client.send("files", content).await.unwrap();
        let mut consumer = client.consume("files").await.unwrap();
        let refusal = next(&mut consumer).await.ack().await.unwrap_err();
        assert!(refusal.to_string().contains("read it with download()"), "{refusal}");

        let again = next(&mut consumer).await;
        let read = again.download().try_fold(0, async |sum, piece| Ok(sum + piece.len() as u64));
        assert_eq!(read.await.unwrap(), SIZE);
        again.ack().await.unwrap();
    });
}

#[test]
fn rust_client_uploads_and_downloads_a_large_body() {
    with_client(Mesh::single(), async |_, client| {
        let body = random_bytes(0, 2 * MIB);
        let source = || std::io::Cursor::new(body.clone());
        let wrong = client.upload(source(), Some(MIB as u64)).await;
        assert!(matches!(wrong, Err(Error::Source(_))), "{wrong:?}");

        let content = client.upload(source(), None).await.unwrap();
        client.send("files", content.clone()).await.unwrap();
        let mut consumer = client.consume("files").await.unwrap();
        let delivery = next(&mut consumer).await;
        assert_eq!(delivery.message().content.full_size(), body.len() as u64);
        assert!(delivery.download().try_collect::<Vec<_>>().await.unwrap().concat() == body);
        assert!(*delivery.body() == body, "a program that expects small bodies gets a large one too");
        delivery.ack().await.unwrap();

        let request = client.call("files", "the survey, please").await.unwrap();
        let reply = client.upload(source(), None).await.unwrap();
        next(&mut consumer).await.reply(reply).await.unwrap();
        assert!(*request.wait().await.unwrap().body() == body);
        assert!(
            client.send("files", content).await.is_err(),
            "an uploaded body was accepted for a second message"
        );
    });
}
