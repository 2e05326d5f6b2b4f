//! Tests `backup` and `restore`, with the agent running or stopped, and what the mesh delivers after a restore.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use serde_json::json;
use waypost_mcl::{Error, Refusal};

use crate::harness::{Mesh, assert_numbered, file_mode, numbered, random_bytes, wait_until, with_client};
use crate::http::site_with_api;

fn names(dir: &Path) -> BTreeSet<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn backup_contains_the_whole_site_whether_or_not_the_agent_runs() {
    let mut site = Mesh::single();
    let (large, script) = (random_bytes(1, 700_000), site.dir.join("price.sh"));
    site.send_numbered("orders", 0..2000);
    site.send_file("files", "survey.bin", &large);
    fs::write(&script, &large).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(site.scratch("secret"), "linked").unwrap();
    symlink(site.scratch("secret"), site.dir.join("hook.secret")).unwrap();
    site.command("backup").arg(site.dir.join("inside")).fails(0, "holds mesh.key");

    let running = site.back_up("running");
    site.kill();
    let stopped = site.scratch("stopped");
    let contents: serde_json::Value =
        serde_json::from_str(&site.command("backup --json").arg(&stopped).ok()).unwrap();
    assert_eq!(
        contents["files"],
        json!([
            "audit.log",
            "hook.secret",
            "last-good.toml",
            "mesh.key",
            "papers",
            "price.sh",
            "site.key",
            "waypost.toml"
        ])
    );
    site.command("backup").arg(&stopped).fails(1, "overwrites nothing");
    site.start();
    for file in [running, stopped] {
        assert_eq!(file_mode(&file), 0o600);
        site.wipe_and_restore(&file);
        assert_eq!(
            [&site.dir, &script, &site.dir.join("site.key")].map(|it| file_mode(it)),
            [0o700, 0o700, 0o600]
        );
        assert!(fs::read(&script).unwrap() == large);
        assert_eq!(fs::read_to_string(site.dir.join("hook.secret")).unwrap(), "linked");
        site.recv_numbered("orders", 0..2000);
        site.recv_file("files", &large);
    }
    site.command("invite shop --out").arg(site.scratch("shop")).ok();
}

#[test]
fn restore_refuses_bad_file_or_used_folder_and_leaves_nothing() {
    let (site, mesh) = (Mesh::single(), Mesh::new());
    site.send_numbered("orders", 0..3000);
    let (file, blank) = (site.back_up("backup"), mesh.blank("new/nested"));
    site.command("restore").arg(&file).fails(1, "is in use");
    blank.command("backup").arg(site.scratch("none")).fails(1, "there is no site");

    let intact = fs::read(&file).unwrap();
    let flipped = |at: usize, bits: u8| [&intact[..at], &[intact[at] ^ bits], &intact[at + 1..]].concat();
    let (middle, last) = (intact.len() / 2, intact.len() - 1);
    for (bytes, fragment) in [
        (Vec::new(), "not a waypost backup"),
        (flipped(15, 2), "upgrade waypost"),
        (flipped(16, 0x80), "is damaged"),
        (flipped(60, 1), "is damaged"),
        (flipped(middle, 1), "is damaged"),
        (flipped(last, 1), "is damaged"),
        ([&intact[..], b"\n"].concat(), "is damaged"),
        (intact[..middle].to_vec(), "cut short"),
        // Only the final frame, which marks the end of the backup, is missing.
        (intact[..intact.len() - 37].to_vec(), "cut short"),
    ] {
        fs::write(site.scratch("bad"), bytes).unwrap();
        blank.command("restore").arg(site.scratch("bad")).fails(1, fragment);
        assert!(!blank.dir.parent().unwrap().exists());
    }

    fs::write(site.dir.join("notes"), "the site's").unwrap();
    fs::create_dir_all(&blank.dir).unwrap();
    fs::write(blank.dir.join("notes"), "somebody else's").unwrap();
    blank.command("restore").arg(site.back_up("with-notes")).fails(1, "in the way");
    assert_eq!(names(&blank.dir), ["notes".into()].into());
}

#[test]
fn restored_tokens_are_refused_until_they_are_resumed() {
    let (mut site, owner) = site_with_api("", "");
    let [till, scale, _] =
        ["till", "scale", "sign"].map(|name| owner.with_token(&site.ok(&format!("token create {name}"))));
    let file = site.back_up("backup");
    site.ok("token revoke till");
    site.kill();
    site.wipe();
    let restored =
        site.command("restore --json").arg(&file).fails(0, "backup: scale, sign, till, http.token\n");
    assert!(restored.stderr.contains("waypost token resume") && restored.stderr.contains("is gone, unless"));
    let printed: serde_json::Value = serde_json::from_slice(&restored.stdout).unwrap();
    assert_eq!(printed["tokens"], json!(["scale", "sign", "till", "http.token"]));

    site.start();
    let new_owner = owner.with_token(fs::read_to_string(site.dir.join("http.token")).unwrap().trim());
    let statuses = || [&till, &scale, &owner, &new_owner].map(|api| api.get("/v1/status").status);
    assert_eq!(statuses(), [401, 401, 401, 200]);
    site.ok("token resume scale");
    site.command("token resume scale").fails(1, "there is no suspended token called \"scale\"");
    assert_eq!(statuses(), [401, 200, 401, 200]);
    site.ok("token revoke till");
    let diagnosis = || site.command("doctor").run().text();
    assert!(diagnosis().contains("after the backup: sign, http.token\n"), "{}", diagnosis());
    site.command("token list").fails(0, "after the backup: sign, http.token\n");

    // A backup of a restored site keeps the tokens that are still suspended.
    let second = site.back_up("second");
    site.wipe_and_restore(&second);
    site.ok("token resume --all");
    assert_eq!(statuses(), [401, 200, 401, 200]);
    assert!(site.ok("token list").contains("sign"));
    fs::remove_file(site.dir.join("store.restored.txt")).unwrap();
    let diagnosis = || site.command("doctor").run().text();
    wait_until("doctor stops reporting the restore", || !diagnosis().contains("[restored]"));
}

#[test]
fn backup_is_a_snapshot_and_is_interrupted_by_a_crash() {
    with_client(Mesh::single(), async |site, client| {
        site.send_numbered("orders", 0..4000);
        let mut copied = client.backup_page(0).await.unwrap().len();
        site.recv_numbered("orders", 0..4000);
        site.send_numbered("other", 0..10);
        for number in 1.. {
            match client.backup_page(number).await.unwrap().len() {
                0 => break,
                bytes => copied += bytes,
            }
        }
        assert!(copied > 4000 * 256);

        client.backup_page(0).await.unwrap();
        site.crash();
        assert!(matches!(client.backup_page(1).await, Err(Error::Refused(Refusal::BackupInterrupted))));
    });
}

#[test]
fn restored_origin_or_relay_causes_no_duplicate_or_loss() {
    let [hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    let mut sender = shop.command("send orders@hq --lines").piped().spawn();
    let mut input = sender.input();
    let feeder = std::thread::spawn(move || input.write_all(numbered(0..10_000).as_bytes()).unwrap());
    sender.wait_for_lines(1);
    let files = [shop.back_up("backup"), relay.back_up("backup")];
    feeder.join().unwrap();
    sender.wait().ok();

    relay.wipe_and_restore(&files[1]);
    hq.recv_numbered("orders", 0..10_000);
    shop.wipe_and_restore(&files[0]);
    shop.send_numbered("orders@hq", 10_000..10_100);
    hq.recv_numbered("orders", 10_000..10_100);
    shop.wait_for_count("outbox", 0);
    relay.wait_for_count("in_transit", 0);
    hq.assert_empty("orders");
}

#[test]
fn restored_destination_gets_its_backup_and_all_unconfirmed_messages() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let sender = shop.command("send orders@hq --lines").stdin(numbered(0..10_000)).spawn();
    wait_until("some messages have arrived", || hq.ready("orders") > 0);
    let file = hq.back_up("backup");
    sender.wait().ok();
    shop.wait_for_count("outbox", 0);

    hq.kill();
    shop.send_numbered("orders@hq", 10_000..10_100);
    hq.start();
    hq.wait_for_ready("orders", 10_100);
    shop.wait_for_count("outbox", 0);
    hq.kill();
    hq.wipe();
    shop.send_numbered("orders@hq", 10_100..10_200);
    hq.command("restore").arg(&file).ok();
    hq.start();
    shop.wait_for_count("outbox", 0);

    // Messages that hq confirmed after the backup existed only on the lost disk.
    let had = hq.ready("orders") as usize - 100;
    assert!((1..=10_000).contains(&had));
    assert_numbered(&hq.ok(&format!("recv orders --count {had}")), 0..had);
    hq.recv_numbered("orders", 10_100..10_200);
    hq.agent().wait_for_stderr("this site lost data that it had confirmed");
}
