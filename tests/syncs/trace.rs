//! Parses strace's output, and works out which changes a power cut could still undo at any line of it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::Invocation;

/// The system calls to trace. A `?` marks a call that some architectures lack.
const CALLS: &str = "openat,?open,mkdirat,?mkdir,?renameat,renameat2,?rename,linkat,?link,unlinkat,?unlink,?rmdir,\
                     write,writev,pwrite64,pwritev,sendto,sendmsg,fsync,fdatasync,exit_group";

/// Files that need not be synced, because no guarantee depends on them.
const EXEMPT: [&str; 5] = ["agent.lock", "log.encrypted", "store.reserve", "store.synced", "audit.log"];

/// An strace command, to which the caller adds options and a program. Every path given to the program must be absolute.
pub(crate) fn strace(output: &Path) -> Invocation {
    let options = ["--follow-forks", "--seccomp-bpf", "--decode-fds", "-qq", "--string-limit=2000000"];
    Invocation::of("strace").args(options).arg(format!("--trace={CALLS}")).arg("--output").arg(output)
}

/// What a system call did.
#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    /// A write to a file, a pipe or a socket.
    Write(PathBuf),
    Sync(PathBuf),
    /// A sync that failed. The writes before it may be lost, even if a later sync succeeds.
    FailedSync(PathBuf),
    Create(PathBuf),
    Remove(PathBuf),
    /// A rename or a hard link, from the first path to the second.
    Name(PathBuf, PathBuf),
    Exit,
}

/// A system call that had an [`Effect`].
pub(crate) struct Call {
    pub(crate) effect: Effect,
    pub(crate) text: String,
    /// The lines of the trace at which the call began and returned. Calls of other threads may lie between them.
    pub(crate) began: usize,
    ended: usize,
}

impl Call {
    /// How many bytes a write has written.
    pub(crate) fn bytes(&self) -> usize {
        self.text.rsplit_once(" = ").and_then(|(_, result)| result.parse().ok()).unwrap_or(0)
    }
}

pub(crate) struct Trace {
    pub(crate) calls: Vec<Call>,
    /// The number of lines in the trace.
    pub(crate) end: usize,
    /// Changes outside this folder are ignored.
    root: PathBuf,
}

impl Trace {
    /// Reads a trace that may still be growing. strace writes each line before the call returns to the program, so the
    /// trace includes every call whose result the test has observed.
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

    /// Whether the first sync of `path` that starts after the call `after`, and ends before line `by`, succeeded.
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

    /// Whether the call's effect would survive a power cut at line `by`, or does not need to.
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

    /// The effects that a power cut at line `by` could undo.
    pub(crate) fn at_risk(&self, by: usize) -> Vec<&Effect> {
        let at_risk = self.calls.iter().filter(|call| call.began < by && !self.is_durable(call, by));
        at_risk.map(|call| &call.effect).collect()
    }

    /// The files that were renamed or linked into place before their contents were synced.
    pub(crate) fn renamed_before_sync(&self) -> Vec<&Path> {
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
fn sync_counts_only_if_it_follows_the_change_and_succeeds() {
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
    assert_eq!(trace.renamed_before_sync(), [Path::new("/site/key")]);
}
