//! Checks that the documented API matches the list of promised items in `api.txt`.
//!
//! Run it with `cargo test -p waypost-mcl --test api`. It reads rustdoc's JSON output, in the format of Rust 1.95.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

fn items() -> BTreeSet<String> {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("api");
    let mut rustdoc = Command::new(env!("CARGO"));
    rustdoc.args(["rustdoc", "--locked", "--lib", "--package", "waypost-mcl", "--target-dir"]).arg(&target);
    rustdoc.args(["--", "-Dwarnings", "-Zunstable-options", "--output-format=json"]);
    assert!(rustdoc.env("RUSTC_BOOTSTRAP", "waypost_mcl").status().unwrap().success());
    let api =
        public_api::Builder::from_rustdoc_json(target.join("doc/waypost_mcl.json")).omit_blanket_impls(true);
    // Of the auto traits, only `Send` and `Sync` are promised. `Refusal` is a hidden type.
    let incidental = [
        "::Freeze for",
        "::Unpin for",
        "::UnsafeUnpin for",
        "UnwindSafe for",
        "impl !",
        "> !core",
        "Refusal",
    ];
    let items = api.build().unwrap().into_items().map(|item| item.to_string());
    items.filter(|item| !incidental.iter().any(|it| item.contains(it))).collect()
}

#[test]
fn public_api_matches_the_promised_list() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/api.txt");
    let promised = BTreeSet::from_iter(fs::read_to_string(&path).unwrap().lines().map(String::from));
    let items = items();
    let list = |items: Vec<&String>| items.into_iter().fold(String::new(), |list, item| list + item + "\n");
    let gone = list(promised.difference(&items).collect());
    assert!(
        gone.is_empty(),
        "these promised items are missing or changed; restore them, because programs may use them:\n{gone}"
    );
    let new = list(items.difference(&promised).collect());
    assert!(
        new.is_empty(),
        "these public items are new; hide them, or promise them by adding them to {path:?}:\n{new}"
    );
}
