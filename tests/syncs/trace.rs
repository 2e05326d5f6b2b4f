//! A trace of system calls, and what it says a power cut could still undo.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::Invocation;

/// Those with a `?` are missing on some processors.
const CALLS: &str = "openat,?open,mkdirat,?mkdir,?renameat,renameat2,?rename,linkat,?link,unlinkat,?unlink,?rmdir,\
                     write,writev,pwrite64,pwritev,sendto,sendmsg,fsync,fdatasync,exit_group";

/// No promise rests on these.
const EXEMPT: [&str; 4] = ["agent.lock", "store.reserve", "store.synced", "audit.log"];

/// strace, ready for its further options and a command. Every path that the command is given must be absolute.
pub(crate) fn strace(output: &Path) -> Invocation {
    let options = ["--follow-forks", "--seccomp-bpf", "--decode-fds", "-qq", "--string-limit=2000000"];
    Invocation::of("strace").args(options).arg(format!("--trace={CALLS}")).arg("--output").arg(output)
}

#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    /// On a file, a folder, a pipe or a socket.
    Write(PathBuf),
    Sync(PathBuf),
    /// The writes before it may be lost, and no later sync makes up for that.
    FailedSync(PathBuf),
    Create(PathBuf),
    Remove(PathBuf),
    /// The file with the first name gets the second.
    Name(PathBuf, PathBuf),
    Exit,
}

/// A call that has had an effect.
pub(crate) struct Call {
    pub(crate) effect: Effect,
    pub(crate) text: String,
    /// The lines at which it began and returned. Other threads' calls may lie between.
    pub(crate) began: usize,
    ended: usize,
}

pub(crate) struct Trace {
    pub(crate) calls: Vec<Call>,
    /// The number of its lines.
    pub(crate) end: usize,
    /// Only what lies under this folder counts.
    root: PathBuf,
}

impl Trace {
    /// strace writes each line before the call returns to its thread, so this holds the cause of all that has been seen.
    pub(crate) fn read(path: &Path) -> Self {
        Self::parse(&fs::read_to_string(path).unwrap(), path.parent().unwrap())
    }

    pub(crate) fn parse(text: &str, root: &Path) -> Self {
        let (mut calls, mut unfinished) = (Vec::new(), BTreeMap::new());
        for (ended, line) in text.lines().enumerate() {
            let Some((thread, line)) = line.split_once(' ') else { continue };
            let line = line.trim_start();
            if let Some(start) = line.strip_suffix(" <unfinished ...>") {
                unfinished.insert(thread, (ended, start));
                continue;
            }
            let resumed = line.starts_with("<...").then(|| unfinished.remove(thread)).flatten();
            let (began, text) = match (resumed, line.split_once("resumed>")) {
                (Some((began, start)), Some((_, rest))) => (began, format!("{start}{rest}")),
                _ => (ended, line.to_owned()),
            };
            calls.extend(effect(&text).map(|effect| Call { effect, text, began, ended }));
        }
        Self { calls, end: text.lines().count(), root: root.into() }
    }

    /// Whether the first sync of the file or folder that lies wholly after a call, and before the line `by`, succeeded.
    fn is_synced(&self, path: &Path, after: &Call, by: usize) -> bool {
        let is_sync =
            |effect: &&Effect| matches!(effect, Effect::Sync(it) | Effect::FailedSync(it) if it == path);
        matches!(self.between(after, by).find(is_sync), Some(Effect::Sync(_)))
    }

    fn between(&self, after: &Call, by: usize) -> impl Iterator<Item = &Effect> {
        self.calls
            .iter()
            .filter(move |call| call.began > after.ended && call.ended < by)
            .map(|call| &call.effect)
    }

    /// Whether a power cut at the line `by` would leave what the call did, or has no need to.
    pub(crate) fn is_durable(&self, call: &Call, by: usize) -> bool {
        let (path, holder) = match &call.effect {
            Effect::Write(path) => (path, &**path),
            Effect::Create(path) | Effect::Name(_, path) => (path, path.parent().unwrap()),
            Effect::Sync(_) | Effect::FailedSync(_) | Effect::Remove(_) | Effect::Exit => return true,
        };
        let is_gone = |effect: &Effect| match effect {
            Effect::Remove(gone) => gone == path,
            Effect::Name(draft, _) => draft == path && holder != path,
            _ => false,
        };
        !path.starts_with(&self.root)
            || EXEMPT.iter().any(|name| path.ends_with(name))
            || self.is_synced(holder, call, by)
            || self.between(call, by).any(is_gone)
    }

    /// What a power cut at the line `by` could undo.
    pub(crate) fn at_risk(&self, by: usize) -> Vec<&Effect> {
        let at_risk = self.calls.iter().filter(|call| call.began < by && !self.is_durable(call, by));
        at_risk.map(|call| &call.effect).collect()
    }

    /// The files that got their names before their bytes were safe.
    pub(crate) fn named_early(&self) -> Vec<&Path> {
        let early = self.calls.iter().filter_map(|call| match &call.effect {
            Effect::Name(draft, name) => {
                self.at_risk(call.began).contains(&&Effect::Write(draft.clone())).then_some(&**name)
            }
            _ => None,
        });
        early.collect()
    }
}

fn effect(call: &str) -> Option<Effect> {
    let (name, rest) = call.split_once('(')?;
    let (arguments, result) = rest.rsplit_once(" = ")?;
    let descriptor = || Some(PathBuf::from(arguments.split_once('<')?.1.split_once('>')?.0));
    let path = |index: usize| arguments.split('"').nth(2 * index + 1).map(PathBuf::from);
    Some(match name {
        "exit_group" => Effect::Exit,
        "fsync" | "fdatasync" if result.starts_with("-1") => Effect::FailedSync(descriptor()?),
        _ if !result.starts_with(|first: char| first.is_ascii_digit()) => return None,
        "write" | "writev" | "pwrite64" | "pwritev" | "sendto" | "sendmsg" => Effect::Write(descriptor()?),
        "fsync" | "fdatasync" => Effect::Sync(descriptor()?),
        "open" | "openat" if arguments.contains("O_CREAT") => Effect::Create(path(0)?),
        "mkdir" | "mkdirat" => Effect::Create(path(0)?),
        "unlink" | "unlinkat" | "rmdir" => Effect::Remove(path(0)?),
        "rename" | "renameat" | "renameat2" | "link" | "linkat" => Effect::Name(path(0)?, path(1)?),
        _ => return None,
    })
}

#[test]
fn a_sync_counts_only_if_it_comes_after_the_change_and_succeeds() {
    let trace = r#"1 openat(AT_FDCWD</>, "/site/draft", O_WRONLY|O_CREAT, 0600) = 3</site/draft>
                   2 fsync(3</site/draft> <unfinished ...>
                   1 write(3</site/draft>, "key", 3) = 3
                   2 <... fsync resumed>) = 0
                   1 fsync(3</site/draft>) = -1 EIO (Input/output error)
                   1 rename("/site/draft", "/site/key") = 0
                   1 fsync(4</site>) = 0"#;
    let trace = Trace::parse(&Vec::from_iter(trace.lines().map(str::trim)).join("\n"), Path::new("/site"));
    let (write, name) =
        (Effect::Write("/site/draft".into()), Effect::Name("/site/draft".into(), "/site/key".into()));
    assert_eq!(trace.at_risk(6), [&write, &name]);
    assert_eq!(trace.at_risk(7), [&write]);
    assert_eq!(trace.named_early(), [Path::new("/site/key")]);
}
