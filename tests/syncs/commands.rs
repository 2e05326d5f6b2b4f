//! Tests that a command which writes files neither prints nor exits while a power cut could still undo its writes.

use std::path::Path;

use crate::harness::{Mesh, Site, random_bytes};
use crate::trace::{Call, Effect, Trace, strace};

/// Runs a command under strace, and checks that it creates `file` and syncs everything before it prints or exits. In
/// `arguments`, `~` stands for the mesh's temporary folder.
#[track_caller]
fn assert_syncs_first(site: &Site, arguments: &str, file: &str) -> Trace {
    let (root, output) = (site.dir.parent().unwrap(), site.scratch("trace"));
    let arguments = arguments.split_whitespace().map(|word| word.replace('~', root.to_str().unwrap()));
    strace(&output).arg(env!("CARGO_BIN_EXE_waypost")).args(arguments).env("WAYPOST_DIR", &site.dir).ok();

    let (trace, file) = (Trace::read(&output), root.join(file));
    let makes = |call: &Call| matches!(&call.effect, Effect::Create(it) | Effect::Name(_, it) if *it == file);
    assert!(trace.calls.iter().any(makes), "the trace does not show the creation of {file:?}");
    assert_eq!(trace.calls.last().unwrap().effect, Effect::Exit);
    // The harness keeps stdout and stderr in files, outside the mesh's folder.
    let tells = |call: &&Call| match &call.effect {
        Effect::Write(path) => path.is_absolute() && !path.starts_with(root),
        effect => *effect == Effect::Exit,
    };
    for call in trace.calls.iter().filter(tells) {
        assert_eq!(trace.at_risk(call.began), [] as [&Effect; 0], "at {}", call.text);
    }
    assert_eq!(trace.renamed_before_sync(), [] as [&Path; 0]);
    trace
}

#[test]
fn init_invite_join_and_key_sync_every_folder_they_create() {
    let hq = Mesh::new().blank("hq");
    assert_syncs_first(&hq, "init --site hq --dir ~/a/b/hq --http 127.0.0.1:1", "a/b/hq/http.token");
    assert_syncs_first(
        &hq,
        "invite shop --dir ~/a/b/hq --peer 127.0.0.1:1 --out ~/shop.invite",
        "shop.invite",
    );
    assert_syncs_first(&hq, "join ~/shop.invite --dir ~/c/d/shop", "c/d/shop/site.key");
    assert_syncs_first(&hq, "key --dir ~/e/f/ship --out ~/ship.pub", "e/f/ship/new.key");
}

#[test]
fn invitations_revocations_and_tokens_are_synced() {
    let hq = Mesh::new().found("hq");
    assert_syncs_first(&hq, "invite east west --out ~/new/invitations", "new/invitations/west.invite");
    assert_syncs_first(&hq, "invite till --client --out ~/till.client", "till.client");
    assert_syncs_first(&hq, "revoke east", "hq/papers");
    assert_syncs_first(&hq, "token create till", "hq/tokens");
    assert_syncs_first(&hq, "token revoke till", "hq/tokens");
}

#[test]
fn export_backup_and_restore_are_synced() {
    let mut site = Mesh::single();
    site.send_file("reports@ship", "survey", &random_bytes(1, 600_000));
    assert_syncs_first(&site, "export --for ship ~/stick", "stick");
    assert_syncs_first(&site, "backup ~/running.backup", "running.backup");
    site.stop();
    assert_syncs_first(&site, "backup ~/stopped.backup", "stopped.backup");
    assert_syncs_first(&site, "restore ~/running.backup --dir ~/a/b/spare", "a/b/spare/store.redb");
}

#[test]
fn saved_file_is_synced_before_its_message_is_acknowledged() {
    let site = Mesh::single();
    for (name, size) in [("small", 100), ("large", 600_000)] {
        site.send_file("reports", name, &random_bytes(1, size));
        let trace = assert_syncs_first(
            &site,
            &format!("recv reports --save ~/{name}/in"),
            &format!("{name}/in/{name}"),
        );
        // The acknowledgement is the first write to the socket after the last write to the file. Earlier writes to the
        // socket request the parts of the body.
        let writes_to = |call: &Call, start: &str| matches!(&call.effect, Effect::Write(it) if it.to_str().unwrap().starts_with(start));
        let saved = trace
            .calls
            .iter()
            .rposition(|call| writes_to(call, site.dir.parent().unwrap().to_str().unwrap()));
        let verdict = trace.calls[saved.unwrap()..].iter().find(|call| writes_to(call, "socket:"));
        assert_eq!(trace.at_risk(verdict.unwrap().began), [] as [&Effect; 0]);
        assert_eq!(site.ready("reports") + site.leased("reports"), 0);
    }
}
