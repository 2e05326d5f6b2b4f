//! The health checks on a site's folder. `waypost doctor` runs them directly when no agent is running, and a running
//! agent includes them in its checkup.
//!
//! To add a check, add a function to `RULES`, and describe its finding in the manual.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use waypost_mcl::health::{Disk, Finding};
use waypost_mcl::socket::SOCKET_FILE;

use crate::restored::{LOST, RESUME, describe_suspended, suspended_tokens};
use crate::{Site, SiteError, files};

const RULES: &[fn(&Path) -> Vec<Finding>] =
    &[disk_space, damage, removal, restore, rollback, permissions, mesh_key];

/// The most tokens that a finding lists by name.
const NAMED_TOKENS: usize = 20;

/// The disk is nearly full when its free space is below both a tenth of its size and 10 GiB.
const LOW: (u64, u64) = (10, 10 << 30);
/// The finding is critical when the free space is below both a fiftieth of the size and 1 GiB.
const VERY_LOW: (u64, u64) = (50, 1 << 30);

/// The most entries of the folder that are examined, since the folder may hold any number of unrelated files.
const ENTRIES: usize = 1000;

/// Runs every check on the site in `dir`.
pub fn examine(dir: &Path) -> Vec<Finding> {
    check_startup(dir, true).into_iter().chain(apply_rules(dir)).collect()
}

/// Runs the checks that are cheap enough to repeat every second.
pub fn apply_rules(dir: &Path) -> Vec<Finding> {
    RULES.iter().flat_map(|rule| rule(dir)).collect()
}

/// The size and the free space of the disk that holds `dir`.
pub fn disk(dir: &Path) -> Option<Disk> {
    let stats = rustix::fs::statvfs(dir).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    // The blocks that are reserved for root are of no use to the agent.
    let size = stats.f_blocks.saturating_sub(stats.f_bfree).saturating_add(stats.f_bavail);
    Some(Disk { free_bytes: bytes(stats.f_bavail), size_bytes: bytes(size) })
}

fn disk_space(dir: &Path) -> Vec<Finding> {
    let Some(Disk { free_bytes, size_bytes }) = disk(dir) else { return Vec::new() };
    let is_below = |(parts, enough): (u64, u64)| free_bytes < enough.min(size_bytes / parts);
    let problem =
        format!("the disk is nearly full: {} of {} are free", ByteSize(free_bytes), ByteSize(size_bytes));
    let remedy = format!(
        "free some space on the disk that holds {dir:?}; the agent accepts no messages while it cannot write"
    );
    Vec::from_iter(
        is_below(LOW).then(|| Finding::warning("disk-full", problem, remedy).critical_if(is_below(VERY_LOW))),
    )
}

/// The finding for a disk that has not answered for `time`.
pub fn stalled_disk(time: Duration) -> Finding {
    let time = humantime::format_duration(time);
    let problem =
        format!("the disk has not answered for {time}, so this site can accept and deliver nothing");
    let remedy = "check the disk, its cable or its file server, and the kernel's log; the agent carries on by itself \
                  when the disk answers";
    Finding::warning("disk-stalled", problem, remedy).critical_if(true)
}

/// The reports in the folder whose names begin with `start`.
fn reports(dir: &Path, start: &str) -> impl Iterator<Item = PathBuf> {
    entries(dir).into_iter().filter(move |path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(start) && name.ends_with(".txt")
    })
}

fn damage(dir: &Path) -> Vec<Finding> {
    let finding = |report: PathBuf| {
        Finding::warning(
            "store-damaged",
            "the store was damaged or had lost commits, and has been rebuilt from what could be saved",
            format!("read {} for what was lost, check the disk, and then delete that file", quoted(&report)),
        )
    };
    reports(dir, files::DAMAGED).map(finding).collect()
}

fn removal(dir: &Path) -> Vec<Finding> {
    let finding = |report: PathBuf| {
        Finding::warning(
            "store-removed",
            "the store was deleted, renamed or replaced while the agent ran, and the agent saved it",
            format!("read {}, find out what removed the store, and then delete that file", quoted(&report)),
        )
    };
    reports(dir, files::REMOVED).map(finding).collect()
}

fn restore(dir: &Path) -> Vec<Finding> {
    let report = dir.join(files::RESTORED);
    if !report.exists() {
        return Vec::new();
    }
    let lost = format!("the site was restored from a backup, so {LOST}");
    let read = format!("read {}, and then delete that file", quoted(&report));
    vec![match describe_suspended(&suspended_tokens(dir).unwrap_or_default(), NAMED_TOKENS) {
        Some(suspended) => {
            Finding::warning("restored", format!("{lost}; {suspended}"), format!("{RESUME}; {read}"))
        }
        None => Finding::warning("restored", lost, read),
    }]
}

fn rollback(dir: &Path) -> Vec<Finding> {
    let report = dir.join(files::ROLLED_BACK);
    let problem =
        "the store's database has gone back in time, so it lacks messages that this site had confirmed";
    let remedy = format!("read {}, and then delete that file", quoted(&report));
    Vec::from_iter(report.exists().then(|| Finding::warning("restored", problem, remedy)))
}

/// Checks whether an agent could start. A running agent keeps the config that it last read, so without this check a bad
/// edit would go unnoticed until a restart.
///
/// The cause may quote the config, which other sites must not see, so it is included only if `with_cause` is set.
pub fn check_startup(dir: &Path, with_cause: bool) -> Option<Finding> {
    let (error, can_start) = match Site::open_anyway(dir) {
        Ok((_, fault)) => (fault?, true),
        Err(error) => (error, false),
    };
    let is_in_config =
        matches!(error, SiteError::Config { .. } | SiteError::OtherSite { .. } | SiteError::RelayOnly { .. });
    let (kind, what, remedy) = if can_start || is_in_config {
        ("bad-config", "waypost.toml", "correct it until `waypost check` passes")
    } else {
        (
            "bad-folder",
            "a file of the site",
            "put back the file that `waypost check` names, or give it to the agent's user",
        )
    };
    let effect = if can_start { "uses the last good config" } else { "would not start" };
    let cause = if with_cause { format!(": {error}") } else { String::new() };
    Some(
        Finding::warning(kind, format!("{what} is faulty, so the agent {effect}{cause}"), remedy)
            .critical_if(true),
    )
}

/// Returns a value that changes whenever the result of [`check_startup`] may have changed.
pub fn fingerprint(dir: &Path) -> Fingerprint {
    let fingerprint =
        |name| fs::metadata(dir.join(name)).ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
    [files::CONFIG, files::LAST_GOOD_CONFIG, files::FLEET, files::SITE_KEY].map(fingerprint)
}

/// The inode, size and change time of the config's files and of the key file.
pub type Fingerprint = [Option<(u64, u64, i64, i64)>; 4];

fn permissions(dir: &Path) -> Vec<Finding> {
    let mode = |path: &Path| fs::metadata(path).map_or(0, |it| it.permissions().mode() & 0o7777);
    let loose = |path: &Path, what: &str, change: &str| {
        let name = if path == dir {
            "the site's folder".into()
        } else {
            path.file_name().unwrap_or_default().to_string_lossy()
        };
        let problem = format!("{name} has mode {:o}, so other users can {what}", mode(path));
        Finding::warning("loose-permissions", problem, format!("chmod {change} {}", quoted(path)))
    };
    let mut findings = Vec::new();
    // Other users cannot replace files in a sticky folder, such as /tmp.
    if mode(dir) & 0o1002 == 0o002 {
        findings.push(loose(dir, "replace the site's files", "o-w"));
    }
    for path in entries(dir) {
        let is_secret =
            path.extension().is_some_and(|end| ["key", "token", "secret"].iter().any(|it| end == *it));
        let is = |name: &str| path.ends_with(name);
        if is_secret && mode(&path) & 0o066 != 0 {
            findings.push(loose(&path, "get at a secret", "600"));
        } else if (is(files::STORE) || is(files::DATA)) && mode(&path) & 0o066 != 0 {
            findings.push(loose(&path, "get at the messages", "600"));
        } else if (is(files::CONFIG) || is(files::LAST_GOOD_CONFIG)) && mode(&path) & 0o002 != 0 {
            findings.push(loose(&path, "have the agent run their commands", "o-w"));
        } else if is(SOCKET_FILE) && mode(&path) & 0o002 != 0 && mode(dir) & 0o001 != 0 {
            findings.push(loose(&path, "use the agent", "o-w"));
        }
    }
    findings
}

/// Reports a site that has moved its key away and kept the mesh key, from which that key may be derived.
fn mesh_key(dir: &Path) -> Vec<Finding> {
    let path = dir.join(files::MESH_KEY);
    let problem = "the site's key is kept elsewhere, but mesh.key is beside the store and can decrypt it";
    let finding = || Finding::warning("mesh-key-exposed", problem, format!("move {} offline", quoted(&path)));
    Vec::from_iter((path.exists() && !dir.join(files::SITE_KEY).exists()).then(finding))
}

fn entries(dir: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().take(ENTRIES).map(|it| it.path()).collect()
}

/// Quotes a path for a shell, so that a remedy can be pasted as a command.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
