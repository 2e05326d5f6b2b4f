//! What a new user is told to run: the demo, and the commands and examples in the reference pages.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rustix::process::Signal;

use crate::harness::{Invocation, Mesh, Site, waypost};

#[test]
fn the_demo_gets_its_reply_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let story = waypost("demo").env("TMPDIR", temporary.path()).ok();
    assert!(story.ends_with("Reply: 12 crates cost 84.00\n"), "{story}");
    let result = waypost("demo --json").env("TMPDIR", temporary.path()).ok();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&result).unwrap()["reply"], "12 crates cost 84.00");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn an_interrupted_demo_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let (output, pipe) = std::io::pipe().unwrap();
    let demo = waypost("demo").env("TMPDIR", temporary.path()).stdout(pipe).spawn();
    // The second line comes while an agent runs.
    let mut story = BufReader::new(output).lines();
    story.nth(1).unwrap().unwrap();
    demo.signal(Signal::INT);

    demo.wait().fails(1, "interrupted");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

/// The folder of the binary, and of the `examples` that `cargo test` builds.
fn built() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_waypost")).parent().unwrap()
}

/// The `sh` blocks of a page, in order.
fn script(page: &str) -> String {
    let page = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

/// Runs a script. A `# prints TEXT` must be a line of the output.
fn follow(script: &str, site: &Site) {
    let prelude = r#"PATH="$BUILT:$PATH"; cargo() { example=$5; shift 6; "$BUILT/examples/$example" "$@"; }"#;
    let shell = Invocation::of("sh").arg("-ec").arg(format!("{prelude}\n{script}\nwait"));
    let output = shell
        .env("BUILT", built())
        .env("WAYPOST_DIR", &site.dir)
        .current_dir(site.dir.parent().unwrap())
        .ok();

    let promised: Vec<_> = script.lines().filter_map(|line| Some(line.split_once("# prints ")?.1)).collect();
    assert!(!promised.is_empty());
    for text in promised {
        assert!(output.lines().any(|line| line == text), "{text:?} is not in:\n{output}");
    }
}

#[test]
fn the_page_on_commands_holds() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/commands.md"), &site);
}

#[test]
fn the_page_on_the_rust_client_holds() {
    let server = built().join("examples/serve");
    assert!(server.exists(), "run `cargo test` with no choice of targets, which builds the examples");
    let [site] = Mesh::line(["hq"]);
    let _server = Invocation::of(server).arg("shout").env("WAYPOST_DIR", &site.dir).spawn();
    follow(&script("docs/rust-client.md"), &site);
}

#[test]
fn the_page_on_streams_holds() {
    let page = include_str!("../../docs/streams.md");
    let mut site = Mesh::new().found("hq");
    site.configure(page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    site.start();
    follow(&script("docs/streams.md"), &site);
}

#[test]
fn the_readme_sets_up_two_sites() {
    let mesh = Mesh::new();
    let spare = mesh.blank("spare");
    // A reader takes a moment between two commands, in which the agent starts.
    let script = script("README.md")
        .replace("127.0.0.1:7400", &spare.address().to_string())
        .replace("& shop=$!", "& shop=$!; until waypost --dir shop status; do :; done")
        .replace("& hq=$!", "& hq=$!; until waypost --dir hq status; do :; done");
    follow(&script, &spare);
}

#[test]
fn the_page_on_scenarios_holds() {
    follow(&script("docs/scenarios.md"), &Mesh::new().blank("unused"));
}
