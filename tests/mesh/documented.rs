//! Runs what the manual tells a user to run: the demo, the README, and the examples on the reference pages.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rustix::process::Signal;

use crate::harness::{
    Invocation, Mesh, Site, blocks, build_folder, follow, read_page, script, wait_until, waypost,
};

#[test]
fn demo_gets_its_reply_and_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let story = waypost("demo").env("TMPDIR", temporary.path()).ok();
    assert!(story.ends_with("Reply: 12 crates cost 84.00\n"), "{story}");
    let result = waypost("demo --json").env("TMPDIR", temporary.path()).ok();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&result).unwrap()["reply"], "12 crates cost 84.00");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn interrupted_demo_cleans_up() {
    let temporary = tempfile::tempdir().unwrap();
    let (output, pipe) = std::io::pipe().unwrap();
    let demo = waypost("demo").env("TMPDIR", temporary.path()).stdout(pipe).spawn();
    // The demo prints its second line while an agent is running, so the signal has something to clean up.
    let mut story = BufReader::new(output).lines();
    story.nth(1).unwrap().unwrap();
    demo.signal(Signal::INT);

    demo.wait().fails(1, "interrupted");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn commands_page_examples_run() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/reference/commands.md"), &site);
}

#[test]
fn rust_client_page_examples_run() {
    let server = build_folder().join("examples/serve");
    assert!(server.exists(), "run `cargo test` with no choice of targets, which builds the examples");
    let [site] = Mesh::line(["hq"]);
    let _server = Invocation::of(server).arg("shout").env("WAYPOST_DIR", &site.dir).spawn();
    follow(&script("docs/reference/rust-client.md"), &site);
}

/// Runs a page's script at a site whose config includes the page's first `toml` block.
fn follow_configured(page: &str) {
    let mut site = Mesh::new().found("hq");
    site.configure(blocks(&read_page(page), "toml")[0]);
    site.start();
    follow(&script(page), &site);
}

#[test]
fn streams_page_examples_run() {
    follow_configured("docs/reference/streams.md");
}

#[test]
fn files_page_examples_run() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/reference/files.md"), &site);
}

#[test]
fn recovery_page_examples_run() {
    follow(&script("docs/reference/recovery.md"), &Mesh::single());
}

#[test]
fn members_page_examples_run() {
    follow_configured("docs/reference/members.md");
}

#[test]
fn events_page_examples_run() {
    follow(&script("docs/reference/events.md"), &Mesh::single());
}

#[test]
fn each_security_claim_names_a_test() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = [
        "tests",
        "tests/mesh",
        "tests/mesh/mqtt",
        "tests/debian",
        "tests/previous_release",
        "core/src/tests/floods",
        "sim/tests/promises",
        "site/src/cipher",
    ];
    let files = folders.iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let tests: String = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect();
    let page = fs::read_to_string(root.join("docs/reference/security.md")).unwrap();
    let claims: Vec<_> = page.lines().filter(|line| line.starts_with("| Can")).collect();
    assert!(!claims.is_empty());
    for claim in claims {
        assert!(tests.contains(&format!("fn {}()", claim.rsplit('`').nth(1).unwrap())), "{claim}");
    }
}

#[test]
fn monitoring_page_examples_run() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/reference/monitoring.md"), &site);
}

#[test]
fn topics_page_examples_run() {
    follow_configured("docs/reference/topics.md");
}

#[test]
fn solar_example_shows_planets_joining_and_leaving() {
    let [mut centre, inner, outer] = Mesh::line(["centre", "inner", "outer"]);
    let solar = |site: &Site, part: &str| {
        Invocation::of(build_folder().join("examples/solar"))
            .args(part.split(' '))
            .env("WAYPOST_DIR", &site.dir)
    };
    let display = solar(&outer, "display").spawn();
    let shows = |words| wait_until(&format!("it shows {words:?}"), || display.stdout().contains(words));

    solar(&centre, "sun 1").ok();
    let earth = solar(&inner, "planet earth 1").spawn();
    shows("earth joins from inner");
    shows("earth, with a year of 1.00, is at");
    solar(&centre, "sun 4").ok();
    shows("earth, with a year of 0.50, is at");

    // While the sun's site is down, a new planet uses its own site's copy of the retained value.
    centre.stop();
    let _jupiter = solar(&inner, "planet jupiter 4").spawn();
    shows("jupiter, with a year of 4.00, is at");
    drop(earth);
    shows("earth leaves");
    solar(&inner, "planet pluto far").fails(1, "not a number");
}

#[test]
fn readme_examples_run() {
    let mesh = Mesh::new();
    let spare = mesh.blank("spare");
    let script = script("README.md").replace("127.0.0.1:7400", &spare.address().to_string());
    follow(&script, &spare);
}

#[test]
#[ignore = "slow, so only .ci/run runs it"]
fn scenarios_page_examples_run() {
    follow(&script("docs/reference/scenarios.md"), &Mesh::new().blank("unused"));
}
