//! What a new user is told to run: the demo, and the commands and examples in the reference pages.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use rustix::process::Signal;

use crate::harness::{Invocation, Mesh, Site, wait_until, waypost};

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

/// Follows a page at a site that has the page's first `toml` block in its config.
fn follow_configured(page: &str) {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let mut site = Mesh::new().found("hq");
    site.configure(text.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    site.start();
    follow(&script(page), &site);
}

#[test]
fn the_page_on_streams_holds() {
    follow_configured("docs/streams.md");
}

#[test]
fn the_page_on_files_holds() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/files.md"), &site);
}

#[test]
fn the_page_on_staying_up_holds() {
    follow(&script("docs/recovery.md"), &Mesh::single());
}

#[test]
fn the_page_on_members_holds() {
    follow_configured("docs/members.md");
}

#[test]
fn the_page_on_events_holds() {
    follow(&script("docs/events.md"), &Mesh::single());
}

#[test]
fn each_claim_on_security_names_a_test() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("tests/mesh")).unwrap();
    let tests: String = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect();
    let page = fs::read_to_string(root.join("docs/security.md")).unwrap();
    let claims: Vec<_> = page.lines().filter(|line| line.starts_with("| Can")).collect();
    assert!(!claims.is_empty());
    for claim in claims {
        assert!(tests.contains(&format!("fn {}()", claim.rsplit('`').nth(1).unwrap())), "{claim}");
    }
}

#[test]
fn the_page_on_monitoring_holds() {
    let [site] = Mesh::line(["hq"]);
    follow(&script("docs/monitoring.md"), &site);
}

#[test]
fn the_page_on_topics_holds() {
    follow_configured("docs/topics.md");
}

#[test]
fn planets_come_and_go_round_a_retained_sun_while_a_display_follows() {
    let [mut centre, inner, outer] = Mesh::line(["centre", "inner", "outer"]);
    let solar = |site: &Site, part: &str| {
        Invocation::of(built().join("examples/solar")).args(part.split(' ')).env("WAYPOST_DIR", &site.dir)
    };
    let display = solar(&outer, "display").spawn();
    let shows = |words| wait_until(&format!("it shows {words:?}"), || display.stdout().contains(words));

    solar(&centre, "sun 1").ok();
    let earth = solar(&inner, "planet earth 1").spawn();
    shows("earth joins from inner");
    shows("earth, with a year of 1.00, is at");
    solar(&centre, "sun 4").ok();
    shows("earth, with a year of 0.50, is at");

    // With the sun's site away, a new planet finds the copy at its own.
    centre.stop();
    let _jupiter = solar(&inner, "planet jupiter 4").spawn();
    shows("jupiter, with a year of 4.00, is at");
    drop(earth);
    shows("earth leaves");
    solar(&inner, "planet pluto far").fails(1, "not a number");
}

#[test]
fn the_readme_sets_up_two_sites() {
    let mesh = Mesh::new();
    let spare = mesh.blank("spare");
    let script = script("README.md").replace("127.0.0.1:7400", &spare.address().to_string());
    follow(&script, &spare);
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn the_page_on_scenarios_holds() {
    follow(&script("docs/scenarios.md"), &Mesh::new().blank("unused"));
}
