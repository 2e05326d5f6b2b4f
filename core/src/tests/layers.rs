//! Checks that the modules of this crate form layers with no cycle. `ARCHITECTURE.md` draws them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The top-level modules, lowest first. A module may use only those that are listed in earlier rows.
const LAYERS: &[&[&str]] = &[
    &["model"],
    &["time", "quota", "memory", "transparent"],
    &["store"],
    &["txn"],
    &["mesh"],
    &["state"],
    &["links", "mailboxes"],
    &["forward"],
    &["outbox", "inbox"],
    &["send"],
    &["subscriptions", "peers"],
    &["admin"],
    &["clients", "maintenance"],
    &["state_machine", "salvage", "fuzzing"],
];

/// The path of a module, as in `["outbox", "lane"]`.
type Module = Vec<String>;

/// The code of every module under `folder`, without its comments and its tests.
fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module =
            if name == "mod" { parent.to_vec() } else { [parent, std::slice::from_ref(&name)].concat() };
        if name == "tests" || name == "lib" {
            continue;
        } else if path.is_dir() {
            read_modules(&path, &module, modules);
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.split("mod tests {").next().unwrap().lines();
            modules.insert(module, lines.map(|line| line.split("//").next().unwrap()).collect());
        }
    }
}

/// The words of some code, with each `a::{b, c}` written out as `a::b` and `a::c`.
fn paths(code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for statement in code.split(';') {
        let mut prefix = "";
        for word in statement.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':') {
            if word.ends_with("::") {
                prefix = word;
            } else if !word.is_empty() {
                paths.push(format!("{prefix}{word}"));
            }
        }
    }
    paths
}

/// Every pair of a module and a path that its code names, from `crate::` or `super::` on.
fn references() -> Vec<(Module, Module)> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    let mut references = Vec::new();
    for (module, code) in modules {
        for word in paths(&code.replace("pub(in crate::", "")) {
            let mut path: Vec<_> = word.split("::").map(String::from).collect();
            match path[0].as_str() {
                "crate" if path.len() > 1 => drop(path.remove(0)),
                "super" if path.len() > 1 => drop(path.splice(..1, module[..module.len() - 1].to_vec())),
                _ => continue,
            }
            references.push((module.clone(), path));
        }
    }
    assert!(references.len() > 300, "the sources were not read");
    references
}

#[test]
fn a_module_uses_only_lower_layers() {
    let layer = |name: &String| {
        let layer = LAYERS.iter().position(|layer| layer.contains(&name.as_str()));
        layer.unwrap_or_else(|| {
            panic!("\"{name}\" is in no layer; name a module after `crate::`, and list it here")
        })
    };
    for (from, to) in references() {
        assert!(
            from[0] == to[0] || layer(&to[0]) < layer(&from[0]),
            "{} uses {}",
            from.join("::"),
            to.join("::")
        );
    }
}

#[test]
fn the_files_of_one_module_have_no_cycle() {
    // A file may use what its parent module defines, since it usually adds methods to that.
    let mut uses = BTreeSet::new();
    for (from, to) in references() {
        let shared = from.iter().zip(&to).take_while(|(one, other)| one == other).count();
        if shared < from.len() && shared < to.len() {
            uses.insert((from[..=shared].join("::"), to[..=shared].join("::")));
        }
    }
    // A file that uses nothing, or that nothing uses, is in no cycle.
    loop {
        let before = uses.clone();
        uses.retain(|(from, to)| {
            before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from)
        });
        if uses == before {
            break;
        }
    }
    assert!(uses.is_empty(), "these uses form a cycle: {uses:#?}");
}
