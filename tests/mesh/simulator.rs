//! `waypost sim`, and whether what it simulates is what real agents do.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Invocation, Mesh, Site, waypost};

const LINE: &str = r#"graph [
  node [ id 1 label "=HYPERLINK(1)" ] node [ id 2 label "Oslo" ] node [ id 3 label "Rome" ]
  edge [ source 1 target 2 ] edge [ source 2 target 3 ]
]"#;

const PLAN: &str = "a contact +60 +90 1 2 9000\na contact +60 +90 2 1 9000\na contact +0 +90 2 3 9000\n";

/// A temporary folder to run `waypost sim` in.
struct Desk(TempDir);

impl Desk {
    fn with(files: &[(&str, &str)]) -> Self {
        let desk = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| desk.write(name, text));
        desk
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Some columns of a CSV file with no commas in its cells, joined by blanks.
    fn columns(&self, name: &str, wanted: &[&str]) -> Vec<String> {
        let text = self.read(name);
        let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').collect()).collect();
        let cell =
            |row: &[&str], name: &&str| row[rows[0].iter().position(|it| it == name).unwrap()].to_owned();
        rows[1..]
            .iter()
            .map(|row| wanted.iter().map(|name| cell(row, name)).collect::<Vec<_>>().join(" "))
            .collect()
    }

    fn sim(&self, arguments: &str) -> Invocation {
        waypost(&format!("sim {arguments}")).current_dir(&self.0)
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Vec<Value> {
        lines(&self.sim(arguments).arg("--json").ok())
    }
}

fn lines(json: &str) -> Vec<Value> {
    json.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_topology_is_read_whatever_it_is_called_and_however_it_was_saved() {
    let desk = Desk::with(&[]);
    let saved = format!("\u{feff}{}", LINE.replace('\n', "\r\n"));
    desk.write("map.toml", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let figures = json!({ "sites": 3, "links": 2, "reachable_pairs": 6, "sum_hops": 8, "diameter_hops": 2 });
    assert_eq!(desk.json("routes map.toml"), [figures]);
    assert!(desk.sim("routes map.toml").ok().contains("reachable pairs  6 of 6"));
}

#[test]
fn a_plan_says_what_was_left_out_and_what_could_not_arrive() {
    let desk = Desk::with(&[("plan", PLAN)]);
    let run = desk.sim("run plan --traffic all-pairs --json").run();
    assert!(run.stderr.contains("plan: 1 of 3 contacts are one-way"), "{}", run.stderr);
    let line = &lines(&run.ok())[0];
    let fields = ["contacts", "one_way_contacts", "sent", "delivered", "undelivered", "lost"];
    assert_eq!(fields.map(|field| line[field].as_u64().unwrap()), [3, 1, 6, 2, 4, 0]);
    assert!((60.0..65.0).contains(&line["mean_delay_s"].as_f64().unwrap()), "{line}");

    let early = &desk.json("run plan --traffic all-pairs --until 59s")[0];
    assert_eq!(
        (&early["ended_s"], &early["delivered"], &early["p99_delay_s"]),
        (&json!(59.0), &json!(0), &Value::Null)
    );
}

#[test]
fn a_sweep_is_in_order_and_the_same_every_time() {
    let scenario =
        "topology.sites = ['replaced']\n[traffic]\nto = 'rome'\nrate = '1/s'\ncount = 5\npriority = 'high'";
    let desk = Desk::with(&[("line", LINE), ("load", scenario)]);
    let sweep = "run line --scenario load --set links.delay=1ms,1s --seeds 2";
    let text = desk.sim(sweep).arg("--json").ok();
    assert_eq!(text, desk.sim(sweep).arg("--json").ok());

    let runs = lines(&text);
    let names: Vec<_> = runs.iter().map(|run| json!([run["settings"]["links.delay"], run["seed"]])).collect();
    assert_eq!(json!(names), json!([["1ms", 1], ["1ms", 2], ["1s", 1], ["1s", 2]]));
    for (run, slow) in runs.iter().zip([false, false, true, true]) {
        assert_eq!(run["by_priority"]["high"]["delivered"], 10);
        assert_eq!(run["p50_delay_s"].as_f64().unwrap() > 1.0, slow);
    }
    assert_eq!(desk.json("run line --scenario load --set links.delay=1s --seed 2"), runs[3..]);

    let table = desk.sim(sweep).ok();
    let rows: Vec<_> =
        table.lines().map(|row| row.split_whitespace().take(4).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows[..4], ["links.delay SEED SENT DELIVERED", "1ms 1 10 10", "1ms 2 10 10", "1ms all 20 20"]);
}

#[test]
fn tables_and_a_report_are_written_and_text_stays_text() {
    let desk = Desk::with(&[("@line", LINE)]);
    desk.sim("run @line --traffic all-pairs --set links.loss=0,0.1 --csv out/new --report out/new/r.html")
        .ok();
    let runs = desk.columns("out/new/runs.csv", &["run", "file", "links.loss", "delivered"]);
    assert_eq!(runs, ["1 '@line 0 6", "2 '@line 0.1 6"]);
    let messages = desk.columns("out/new/messages.csv", &["run", "fate", "path"]);
    assert!(
        messages.len() == 12 && messages.contains(&"2 delivered rome oslo hyperlink-1".into()),
        "{messages:?}"
    );
    assert_eq!(
        desk.columns("out/new/links.csv", &["a_label", "b"])[..2],
        ["'=HYPERLINK(1) oslo", "Oslo rome"]
    );
    assert!(desk.read("out/new/r.html").contains("@line, links.loss=0.1, seed 1"));
}

#[test]
fn what_cannot_work_is_refused_before_anything_runs() {
    let desk = Desk::with(&[("line", LINE), ("cut", &LINE[..60]), ("prose", "Dear reader"), ("empty", "")]);
    for (arguments, status, words) in [
        ("line missing", 1, "missing: cannot read it"),
        ("line cut", 1, "cut: line 2: "),
        ("prose", 1, "not a scenario (TOML), a topology"),
        ("empty", 1, "`waypost sim example`"),
        ("line --scenario line", 1, "not a scenario"),
        ("line --set links.loss=0,2", 1, "--set links.loss=2: 2 is not a share"),
        ("line --set loss", 2, "write KEY=VALUE"),
        ("line --set until=1s --until 2s", 2, "keep one"),
        ("line --seed 1 --seeds 2", 2, "cannot be used with"),
        ("line --seeds 100001", 2, "use fewer seeds"),
        ("line --seeds 101 --report r.html", 2, "at most 100 runs"),
        ("line --report ./line", 2, "is an input"),
        ("line --report no/r.html", 1, "cannot write no/r.html"),
        ("line --csv line/out", 1, "cannot write line/out"),
    ] {
        let refused = desk.sim(&format!("run {arguments} --traffic all-pairs --json")).fails(status, words);
        assert_eq!(refused.text(), "", "{arguments}");
    }
    assert_eq!(desk.read("line"), LINE);
}

#[test]
fn a_run_with_no_traffic_says_how_to_give_some() {
    let desk = Desk::with(&[("line", LINE)]);
    desk.sim("run line").fails(0, "add --traffic all-pairs");
}

#[test]
fn chaos_counts_its_runs_and_faults() {
    let desk = Desk::with(&[]);
    let tally = &desk.json("chaos --seeds 10")[0];
    assert_eq!((&tally["runs"], &tally["violations"]), (&json!(10), &json!(0)));
    assert!(tally["faults"]["power loss"].as_u64().unwrap() > 0);
    assert_eq!(desk.json("chaos --seed 1"), desk.json("chaos --seeds 1"));
}

/// Runs the commands in the opening comment of a shipped scenario. Returns the figures of every run.
fn ask(scenario: &str) -> (Desk, Vec<Value>) {
    ask_with(scenario, "")
}

fn ask_with(scenario: &str, options: &str) -> (Desk, Vec<Value>) {
    let path = format!("scenarios/{scenario}.toml");
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(&path)).unwrap();
    let desk = Desk::with(&[(&format!("{scenario}.toml"), &text)]);
    let commands = text.lines().filter_map(|line| line.strip_prefix("#   waypost sim "));
    let runs: Vec<_> = commands
        .flat_map(|command| desk.json(&format!("{command} {options}").replace("scenarios/", "")))
        .collect();
    assert!(!runs.is_empty() && runs.iter().all(|run| run["delivered"] != 0 && run["lost"] == 0), "{runs:?}");
    (desk, runs)
}

fn figure(run: &Value, pointer: &str) -> f64 {
    run.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {run}"))
}

#[test]
fn every_shipped_scenario_has_a_test_here() {
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios")).unwrap() {
        let call = format!("({:?}", file.unwrap().path().file_stem().unwrap());
        assert!(include_str!("simulator.rs").contains(&call), "{call}");
    }
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn payments_overtake_the_catalogue() {
    let (_, runs) = ask("retail");
    let [catalogue, payment] =
        ["/by_priority/low/mean_delay_s", "/mean_round_trip_s"].map(|it| figure(&runs[0], it));
    assert!(catalogue > 120.0 && payment < 10.0, "{runs:?}");
}

#[test]
fn a_timetable_gets_messages_to_and_from_ships_sooner() {
    let (_, runs) = ask("ships");
    assert_eq!(runs[0]["delivered"], runs[0]["sent"]);
    assert!(figure(&runs[0], "/mean_delay_s") * 1.02 < figure(&runs[1], "/mean_delay_s"), "{runs:?}");
}

#[test]
fn a_slow_radio_on_the_ferry_holds_up_only_the_scans() {
    let (_, runs) = ask("ferry");
    let slowdown = |priority: &str| {
        let delay = format!("/by_priority/{priority}/mean_delay_s");
        figure(&runs[1], &delay) / figure(&runs[2], &delay)
    };
    assert!(slowdown("high") < 1.2 && slowdown("low") > 2.0, "{runs:?}");
}

#[test]
fn the_backbone_routes_round_its_cut_long_before_it_is_mended() {
    let (_, runs) = ask("backbone");
    assert_eq!(runs[0]["delivered"], runs[0]["sent"]);
    assert!((1.0..30.0).contains(&figure(&runs[0], "/p99_delay_s")), "{runs:?}");
}

#[test]
fn a_mesh_that_is_mostly_down_delivers_everything() {
    let (_, runs) = ask_with("random-mesh", "--set topology.size=10");
    assert!(runs.iter().all(|run| run["delivered"] == run["sent"]), "{runs:?}");
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn an_idle_leaf_does_not_pay_for_a_thousand_that_flap() {
    let (desk, _) = ask("flapping-leaves");
    let links = desk.columns("flapping/links.csv", &["a", "bytes_b_to_a"]);
    let bytes: Vec<u64> = links.iter().filter_map(|link| link.strip_prefix("idle ")?.parse().ok()).collect();
    assert!(matches!(bytes[..], [few, many] if many <= few + 1000), "{bytes:?}");
}

/// A diamond whose eastern side is the cheaper, until `east` loses power.
const DIAMOND: &str = "
topology = { sites = ['shop', 'east', 'west', 'hq'], links = [[['shop', 'hq'], ['east', 'west']]] }
link = [{ between = ['shop', 'west'], cost = 25 }, { between = ['west', 'hq'], cost = 12 }]
event = { at = '1m', crash = 'east' }
traffic = [{}, { start = '2m', from = ['shop', 'west', 'hq'] }]";

#[test]
fn simulated_and_real_agents_agree_on_routes_and_deliveries() {
    let desk = Desk::with(&[("diamond", DIAMOND)]);
    desk.sim("run diamond --csv .").ok();
    let simulated = desk.columns("messages.csv", &["from", "to", "fate", "path"]);
    assert_eq!(simulated.len(), 12 + 9);

    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let [east, west] = ["east", "west"].map(|name| mesh.join(name, &[&hq]));
    let shop = mesh.join("shop", &[&east, &west]);
    shop.configure(&format!("[[peer]]\naddress = '{}'\ncost = 25", west.address()));
    west.configure(&format!("[[peer]]\naddress = '{}'\ncost = 12", hq.address()));
    let mut sites = [east, west, shop, hq];
    sites.iter_mut().for_each(Site::start);

    replay(&simulated[..12], &sites);
    sites[0].kill();
    replay(&simulated[12..], &sites);
    for site in &sites[1..] {
        site.wait_for_count("outbox", 1);
        site.assert_empty("traffic");
    }
}

/// Sends each simulated message for real. One that was delivered must be routed the same way, and arrive.
fn replay(messages: &[String], sites: &[Site]) {
    let site = |name: &str| sites.iter().find(|site| site.name == name).unwrap();
    for message in messages {
        let words: Vec<_> = message.split(' ').collect();
        let [from, to, fate, _, ref path @ ..] = words[..] else { panic!("{message}") };
        site(from).ok(&format!("send traffic@{to} {from}"));
        if fate == "delivered" {
            site(from).wait_for_path(path);
            assert_eq!(site(to).ok("recv traffic"), from);
        }
    }
}
