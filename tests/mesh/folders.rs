//! Tests `[[folder]]`, which sends the files that appear in a folder at one site and saves them at another.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Mesh, Site, random_bytes, wait_until};

/// Creates a folder, and configures `site` to send its files to the address `to`. Returns the folder.
fn watch_folder(site: &Site, to: &str) -> PathBuf {
    fs::create_dir(site.scratch("out")).unwrap();
    site.configure(&format!("[[folder]]\nwatch = {:?}\nto = '{to}'\nsettle = '100ms'", site.scratch("out")));
    site.scratch("out")
}

/// Creates a folder, and configures `site` to save the queue `files` in it. Returns the folder.
fn save_to_folder(site: &Site) -> PathBuf {
    fs::create_dir(site.scratch("in")).unwrap();
    site.configure(&format!("[[folder]]\nqueue = 'files'\nsave = {:?}", site.scratch("in")));
    site.scratch("in")
}

/// Starts one site that both watches a folder and saves to another. Returns the site and the two folders.
fn start_with_both_folders() -> (Site, PathBuf, PathBuf) {
    let mut site = Mesh::new().found("hq");
    let (out, inbox) = (watch_folder(&site, "files"), save_to_folder(&site));
    site.start();
    (site, out, inbox)
}

fn put(path: PathBuf, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// The sorted relative paths of everything under `root` except folders. Hidden files are included.
fn names(root: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        match entry.file_type().unwrap().is_dir() {
            true => {
                found.extend(names(&entry.path()).iter().map(|name| Path::new(&entry.file_name()).join(name)))
            }
            false => found.push(entry.file_name().into()),
        }
    }
    found.sort();
    found
}

#[track_caller]
fn wait_for_names(root: &Path, expected: &[impl AsRef<Path>]) {
    let mut expected = Vec::from_iter(expected.iter().map(|name| name.as_ref().to_owned()));
    expected.sort();
    wait_until(&format!("{root:?} contains exactly {:.300}", format!("{expected:?}")), || {
        names(root) == expected
    });
}

#[test]
fn files_keep_their_names_and_hidden_temporary_and_linked_files_stay() {
    let (site, out, inbox) = start_with_both_folders();
    let kept = [".hidden", ".git/config", "a.TMP", "b.part", "c~", "~$d.xlsx"];
    kept.iter().for_each(|name| put(out.join(name), "kept"));
    put(site.scratch("outside/secret"), "secret");
    symlink(site.scratch("outside"), out.join("folder-link")).unwrap();
    symlink(site.scratch("outside/secret"), out.join("file-link")).unwrap();
    let sent: [(&[u8], _); 5] = [
        (b"a/b/c.txt", b"deep".to_vec()),
        (b"\xb1\xa8\xb8\xe6/\xff.bin", b"gbk".to_vec()),
        (b"-a\\b\n c", b"odd".to_vec()),
        (b"empty", Vec::new()),
        (b"large", random_bytes(1, 3 << 20)),
    ];
    let sent = sent.map(|(name, bytes)| (Path::new(OsStr::from_bytes(name)), bytes));
    sent.iter().for_each(|(name, bytes)| put(out.join(name), bytes));

    wait_for_names(&inbox, &sent.each_ref().map(|(name, _)| Path::new("hq").join(name)));
    assert!(sent.iter().all(|(name, bytes)| fs::read(inbox.join("hq").join(name)).unwrap() == *bytes));
    wait_for_names(&out, &[&kept[..], &["folder-link", "file-link"]].concat());
}

#[test]
fn open_file_waits_for_its_writer_and_others_go_in_order() {
    let mut site = Mesh::new().found("hq");
    let out = watch_folder(&site, "files");
    let mut early = File::create(out.join("early")).unwrap();
    early.write_all(b"begun before the agent").unwrap();
    site.start();
    put(out.join("first"), "first");
    assert_eq!(site.ok("recv files"), "first");
    let mut late = File::create(out.join("late")).unwrap();
    late.write_all(b"half").unwrap();
    let order = Vec::from_iter((0..200).rev().map(|number| number.to_string()));
    // A shell writes the files. If this process did, a child that another test is spawning could inherit them and close
    // them late, which would change their order.
    let write = "for name; do printf $name > $name; done";
    crate::harness::Invocation::of("sh").args(["-c", write, "sh"]).args(&order).current_dir(&out).ok();
    assert_eq!(Vec::from_iter(site.ok("recv files --count 200").lines()), order);

    for (mut file, whole) in [(late, "half, and the rest"), (early, "begun before the agent, and the rest")] {
        file.write_all(b", and the rest").unwrap();
        drop(file);
        assert_eq!(site.ok("recv files"), whole);
    }
}

#[test]
fn saved_file_overwrites_nothing_and_cannot_escape_its_folder() {
    let (site, _out, inbox) = start_with_both_folders();
    put(inbox.join("hq/a.txt"), "mine");
    fs::create_dir(site.scratch("outside")).unwrap();
    symlink(site.scratch("outside"), inbox.join("hq/link")).unwrap();
    for name in ["a.txt", "a.txt", "../../up", "/etc/abs", "link/x", ".ssh/keys", "..\\win\\y"] {
        site.ok(&format!("send files theirs --header filename={name}"));
    }
    let unnamed = site.ok("send files theirs");
    let saved =
        ["a.txt", "a.1.txt", "a.2.txt", "up", "etc/abs", "link", "link.1/x", "_ssh/keys", "win/y", &unnamed];
    wait_for_names(&inbox, &saved.map(|name| Path::new("hq").join(name)));
    assert_eq!(fs::read_to_string(inbox.join("hq/a.txt")).unwrap(), "mine");
    assert!(names(&site.scratch("outside")).is_empty());
}

#[test]
fn missing_folder_is_reported_as_an_outage() {
    let mut site = Mesh::new().found("hq");
    site.configure("[queue.files]\nmax_attempts = 1");
    let (out, inbox) = (watch_folder(&site, "files"), save_to_folder(&site));
    [&out, &inbox].into_iter().for_each(|folder| fs::remove_dir(folder).unwrap());
    site.start();
    site.wait_for_problem("door-outage", "it cannot be read");
    put(out.join("a"), "a");
    site.wait_for_problem("door-outage", "no file can be saved");

    fs::create_dir(&inbox).unwrap();
    wait_for_names(&inbox, &["hq/a"]);
    site.wait_for_no_problem("door-outage");
    assert_eq!(site.count("dead"), 0);
}

#[test]
fn oversized_file_stays_and_blocks_no_other() {
    let mut site = Mesh::new().found("hq");
    site.set("max_bytes = '4MiB'");
    let out = watch_folder(&site, "files");
    put(out.join("huge"), random_bytes(1, 8 << 20));
    put(out.join("small"), "small");
    site.start();
    assert_eq!(site.ok("recv files"), "small");
    site.wait_for_problem("file-unsent", "huge");
    wait_for_names(&out, &["huge"]);
}

#[test]
fn watching_the_sites_own_folder_is_refused() {
    let site = Mesh::single();
    site.configure("[[folder]]\nwatch = '..'\nto = 'files'");
    site.command("reload").fails(1, "the site's own folder");
}

#[test]
fn each_file_arrives_once_while_both_sites_crash() {
    let mut mesh = Mesh::new();
    let (hq, shop) = (mesh.found("hq"), mesh.join("shop", &[]));
    let (inbox, out) = (save_to_folder(&hq).join("shop"), watch_folder(&shop, "files@hq"));
    let (mut sites, mut rng) = ([hq, shop], StdRng::seed_from_u64(1));
    sites.iter_mut().for_each(Site::start);
    let (mut sent, mut taken) = (BTreeMap::new(), BTreeMap::new());
    let take = |taken: &mut BTreeMap<_, _>| {
        for name in names(&inbox) {
            assert!(
                taken.insert(name.clone(), fs::read(inbox.join(&name)).unwrap()).is_none(),
                "{name:?} came twice"
            );
            fs::remove_file(inbox.join(name)).unwrap();
        }
        taken.len()
    };
    for round in 0..10 {
        let before = sent.len();
        for number in before..before + 150 {
            let (name, size) =
                (PathBuf::from(number.to_string()), if number % 150 == 70 { 1_200_000 } else { 100 });
            put(out.join(&name), sent.entry(name).or_insert(random_bytes(number as u64, size)));
        }
        // The two sites take turns to be killed, each while it is part of the way through the round's files.
        let some = rng.random_range(1..100);
        let deadline = std::time::Instant::now() + crate::harness::WAIT_LIMIT;
        while if round % 2 == 0 { take(&mut taken) < before + some } else { names(&out).len() > 150 - some } {
            assert!(std::time::Instant::now() < deadline, "round {round} makes no progress");
            std::thread::yield_now();
        }
        sites[round % 2].kill();
        take(&mut taken);
        sites[round % 2].start();
    }
    wait_for_names(&out, &[""; 0]);
    sites[1].wait_for_count("outbox", 0);
    wait_until("all the files are saved", || sites[0].ready("files") + sites[0].leased("files") == 0);
    take(&mut taken);
    assert!(taken == sent);
}
