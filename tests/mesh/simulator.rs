//! Tests `waypost sim` and the shipped scenarios, and checks that simulated agents behave as real ones do.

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

/// A temporary folder in which to run `waypost sim`.
struct Workspace(TempDir);

impl Workspace {
    fn with(files: &[(&str, &str)]) -> Self {
        let workspace = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| workspace.write(name, text));
        workspace
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// The `wanted` columns of each row of a CSV file, joined by spaces. No cell may contain a comma.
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
fn topology_is_read_whatever_its_extension_and_encoding() {
    let workspace = Workspace::with(&[]);
    let saved = format!("\u{feff}{}", LINE.replace('\n', "\r\n"));
    workspace.write("map.toml", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let figures = json!({ "sites": 3, "links": 2, "reachable_pairs": 6, "sum_hops": 8, "diameter_hops": 2 });
    assert_eq!(workspace.json("routes map.toml"), [figures]);
    assert!(workspace.sim("routes map.toml").ok().contains("reachable pairs  6 of 6"));
}

#[test]
fn contact_plan_reports_one_way_contacts_and_undelivered_messages() {
    let workspace = Workspace::with(&[("plan", PLAN)]);
    let run = workspace.sim("run plan --traffic all-pairs --json").run();
    assert!(run.stderr.contains("plan: 1 of 3 contacts are one-way"), "{}", run.stderr);
    let line = &lines(&run.ok())[0];
    let fields = ["contacts", "one_way_contacts", "sent", "delivered", "undelivered", "lost"];
    assert_eq!(fields.map(|field| line[field].as_u64().unwrap()), [3, 1, 6, 2, 4, 0]);
    assert!((60.0..65.0).contains(&line["mean_delay_s"].as_f64().unwrap()), "{line}");

    let early = &workspace.json("run plan --traffic all-pairs --until 59s")[0];
    assert_eq!(
        (&early["ended_s"], &early["delivered"], &early["p99_delay_s"]),
        (&json!(59.0), &json!(0), &Value::Null)
    );
}

#[test]
fn sweep_is_ordered_and_deterministic() {
    let scenario =
        "topology.sites = ['replaced']\n[traffic]\nto = 'rome'\nrate = '1/s'\ncount = 5\npriority = 'high'";
    let workspace = Workspace::with(&[("line", LINE), ("load", scenario)]);
    let sweep = "run line --scenario load --set links.delay=1ms,1s --seeds 2";
    let text = workspace.sim(sweep).arg("--json").ok();
    assert_eq!(text, workspace.sim(sweep).arg("--json").ok());

    let runs = lines(&text);
    let names: Vec<_> = runs.iter().map(|run| json!([run["settings"]["links.delay"], run["seed"]])).collect();
    assert_eq!(json!(names), json!([["1ms", 1], ["1ms", 2], ["1s", 1], ["1s", 2]]));
    for (run, slow) in runs.iter().zip([false, false, true, true]) {
        assert_eq!(run["by_priority"]["high"]["delivered"], 10);
        assert_eq!(run["p50_delay_s"].as_f64().unwrap() > 1.0, slow);
    }
    assert_eq!(workspace.json("run line --scenario load --set links.delay=1s --seed 2"), runs[3..]);

    let rows = |options: &str| {
        let table = workspace.sim(&format!("{sweep} {options}")).ok();
        Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace().take(4)).join(" ")))
    };
    assert_eq!(rows(""), ["links.delay SEEDS ARRIVED SENT", "1ms 2 100% 10", "1s 2 100% 10"]);
    let sorted = rows("--set links.delay=20ms --sort mean_delay_s");
    assert_eq!(sorted[1..], ["1ms 2 100% 10", "20ms 2 100% 10", "1s 2 100% 10"]);
}

#[test]
fn outage_has_the_same_figures_in_every_form_and_any_wait_is_explained() {
    let scenario = "until = '2h'\ntopology.links = [['shop', 'relay'], ['relay', 'hq']]\nsites.max_bytes = '1MB'
        event = { at = '10m', crash = 'relay', for = '1h' }\ntraffic = { from = 'shop', to = 'hq', every = '10s', size = 2000 }";
    let workspace = Workspace::with(&[("outage", scenario)]);
    let run = &workspace.json("run outage --csv .")[0];
    let shop = &run["by_site"]["shop"];
    assert_eq!((&run["full_sites"], &run["delivered_share"]), (&json!(1), &json!(1.0)));
    assert_eq!((&run["peak_backlog"], &run["peak_bytes"]), (&shop["peak_backlog"], &shop["peak_bytes"]));
    let peaks = format!("{} {}", shop["peak_backlog"], shop["peak_bytes"]);
    assert_eq!(workspace.columns("runs.csv", &["peak_backlog", "peak_bytes"]), [&*peaks]);
    assert!(
        workspace
            .columns("sites.csv", &["site", "peak_backlog", "peak_bytes"])
            .contains(&format!("shop {peaks}"))
    );

    let text = workspace.sim("run outage").ok();
    let fullest = text.lines().skip_while(|line| !line.starts_with("FULLEST")).nth(1).unwrap();
    assert!(
        fullest.starts_with("shop ") && fullest.contains(&format!(" {} ", shop["peak_backlog"])),
        "{text}"
    );
    assert!(text.contains("Everything had caught up at 01:10:0"), "{text}");

    for (number, why) in
        [(100, "The site relay was off until 01:10:00."), (400, "There was no room for it at shop.")]
    {
        let explanation = workspace.sim(&format!("run outage --explain {number}")).ok();
        assert!(explanation.contains(why), "{explanation}");
        assert!(workspace.read("messages.csv").lines().nth(number).unwrap().contains(why));
    }
    workspace.sim("run outage --explain 721").fails(1, "this run has 720");
}

#[test]
fn captured_scenario_has_the_live_sites_links_and_traffic_and_runs() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (mut relay, mut away) = (mesh.join("relay", &[]), mesh.join("away", &[]));
    let mut shop = mesh.leaf("shop", &hq, &relay);
    shop.set("max_bytes = '50MB'");
    let windows = "windows = ['Mon-Sun 00:00-24:00']";
    shop.configure(&format!(
        "[[peer]]\naddress = '{}'\ncost = 70\nrate = '2Mbit/s'\n{windows}",
        hq.address()
    ));
    // A message counts even if its destination is not on the map yet, unless it never appears there.
    shop.start();
    let sale = format!("send sales@hq {} --priority high", "x".repeat(100));
    shop.ok(&sale);
    shop.ok("send sales@typo x");
    [&mut hq, &mut relay, &mut away].into_iter().for_each(Site::start);
    shop.wait_for_path(&["relay", "hq"]);
    shop.ok("ping hq");
    for _ in 0..2 {
        shop.ok(&format!("{sale} --ack delivered"));
    }
    hq.wait_for_path(&["away"]);
    away.stop_and_wait_until_noticed_by(&hq);

    let workspace = Workspace::with(&[]);
    let capture = |site: &Site, name: &str| {
        site.command("sim capture --timeout 3s --out").arg(workspace.0.path().join(name))
    };
    capture(&hq, "live").fails(0, "Of its 4 sites, 3 gave their measurements");
    let text = workspace.read("live");
    let scenario: Value = waypost_config::text::from_toml(&text).unwrap();
    let table = |list: &str, key: &str, value: Value| {
        scenario[list]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it[key] == value)
            .unwrap_or_else(|| panic!("{text}"))
    };
    assert_eq!(
        table("site", "name", json!("shop")),
        &json!({ "name": "shop", "leaf": true, "max_bytes": "50 MB" })
    );
    let direct = table("link", "between", json!(["hq", "shop"]));
    assert_eq!(
        (&direct["cost"], &direct["rate"], direct["windows"].is_array()),
        (&json!(70), &json!("2 Mbit/s"), true)
    );
    assert!(table("link", "between", json!(["away", "hq"]))["outages"]["down"].is_string(), "{text}");
    let sales = table("traffic", "from", json!("shop"));
    assert_eq!(
        (&sales["to"], &sales["priority"], &sales["size"]),
        (&json!("hq"), &json!("high"), &json!(100))
    );
    assert!(text.contains("# 3 counted in") && scenario["traffic"].as_array().unwrap().len() == 1, "{text}");
    assert!(
        text.contains("# a guess: the link has not been seen full") && text.contains("shortest round trip"),
        "{text}"
    );
    assert!(text.contains("# a guess: the site gave no measurements"), "{text}");

    workspace.write("live", text + "[[event]]\nat = '10s'\ncrash = 'relay'\nfor = '20s'");
    let run = &workspace.json("run live --until 1m")[0];
    assert!(run["sites"] == 4 && run["links"] == 4 && figure(run, "/delivered_share") > 0.9, "{run}");

    capture(&hq, "live").fails(1, "exists already");
    capture(&relay, "partial").fails(0, "not an admin site");
    assert!(workspace.read("partial").contains("Of 4 sites, 1 gave"));
    crate::harness::wait_until("the unanswered request is withdrawn", || {
        hq.json("replies list --json").as_array().unwrap().iter().all(|it| it["state"] != "waiting")
    });
}

#[test]
fn csv_and_report_are_written_with_formulas_escaped() {
    let workspace = Workspace::with(&[("@line", LINE)]);
    workspace
        .sim("run @line --traffic all-pairs --set links.loss=0,0.1 --csv out/new --report out/new/r.html")
        .ok();
    let runs = workspace.columns("out/new/runs.csv", &["run", "file", "links.loss", "delivered"]);
    assert_eq!(runs, ["1 '@line 0 6", "2 '@line 0.1 6"]);
    let messages = workspace.columns("out/new/messages.csv", &["run", "fate", "path"]);
    assert!(
        messages.len() == 12 && messages.contains(&"2 delivered rome oslo hyperlink-1".into()),
        "{messages:?}"
    );
    assert_eq!(
        workspace.columns("out/new/links.csv", &["a_label", "b"])[..2],
        ["'=HYPERLINK(1) oslo", "Oslo rome"]
    );
    assert!(workspace.read("out/new/r.html").contains("@line, links.loss=0.1"));
}

#[test]
fn invalid_input_is_refused_before_any_run() {
    let workspace =
        Workspace::with(&[("line", LINE), ("cut", &LINE[..60]), ("prose", "Dear reader"), ("empty", "")]);
    for (arguments, status, words) in [
        ("line missing", 1, "missing: cannot read it"),
        ("line cut", 1, "cut: line 2: "),
        ("prose", 1, "not a scenario (TOML), a topology"),
        ("empty", 1, "`waypost sim example`"),
        ("line --scenario line", 1, "not a scenario"),
        ("line --set links.loss=0,2", 1, "--set links.loss=2: 2 is not a share"),
        ("line --set loss", 2, "write KEY=VALUE"),
        ("line --set until=1s --until 2s", 2, "keep one"),
        ("line --sort lost", 2, "cannot be used with"),
        ("line --seed 1 --seeds 2", 2, "cannot be used with"),
        ("line --seeds 100001", 2, "use fewer seeds"),
        ("line --seeds 101 --report r.html", 2, "at most 100 runs"),
        ("line --report ./line", 2, "is an input"),
        ("line --report no/r.html", 1, "cannot write no/r.html"),
        ("line --csv line/out", 1, "cannot write line/out"),
    ] {
        let refused =
            workspace.sim(&format!("run {arguments} --traffic all-pairs --json")).fails(status, words);
        assert_eq!(refused.text(), "", "{arguments}");
    }
    assert_eq!(workspace.read("line"), LINE);
}

#[test]
fn run_without_traffic_says_how_to_add_some() {
    let workspace = Workspace::with(&[("line", LINE)]);
    workspace.sim("run line").fails(0, "add --traffic all-pairs");
}

#[test]
fn chaos_counts_its_runs_and_faults() {
    let workspace = Workspace::with(&[]);
    let tally = &workspace.json("chaos --seeds 10")[0];
    assert_eq!((&tally["runs"], &tally["violations"]), (&json!(10), &json!(0)));
    assert!(tally["faults"]["power loss"].as_u64().unwrap() > 0);
    assert_eq!(workspace.json("chaos --seed 1"), workspace.json("chaos --seeds 1"));
}

/// Runs the commands in the opening comment of a shipped scenario. Returns their folder, and the figures of each run.
fn run_scenario(scenario: &str) -> (Workspace, Vec<Value>) {
    run_scenario_with(scenario, "")
}

fn run_scenario_with(scenario: &str, options: &str) -> (Workspace, Vec<Value>) {
    let path = format!("scenarios/{scenario}.toml");
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(&path)).unwrap();
    let workspace = Workspace::with(&[(&format!("{scenario}.toml"), &text)]);
    let commands = text.lines().filter_map(|line| line.strip_prefix("#   waypost sim "));
    let runs: Vec<_> = commands
        .flat_map(|command| workspace.json(&format!("{command} {options}").replace("scenarios/", "")))
        .collect();
    assert!(!runs.is_empty() && runs.iter().all(|run| run["delivered"] != 0 && run["lost"] == 0), "{runs:?}");
    (workspace, runs)
}

fn figure(run: &Value, pointer: &str) -> f64 {
    run.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {run}"))
}

#[test]
fn every_shipped_scenario_has_a_test() {
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios")).unwrap() {
        let call = format!("({:?}", file.unwrap().path().file_stem().unwrap());
        assert!(include_str!("simulator.rs").contains(&call), "{call}");
    }
}

#[test]
fn small_national_chain_delivers_everything_across_a_restart_of_its_hub() {
    let (_, runs) = run_scenario_with("national-chain", "--set topology.size=21");
    assert_eq!(runs[0]["delivered"], runs[0]["sent"], "{runs:?}");
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn retail_payments_overtake_the_catalogue() {
    let (_, runs) = run_scenario("retail");
    let [catalogue, payment] =
        ["/by_priority/low/mean_delay_s", "/mean_round_trip_s"].map(|it| figure(&runs[0], it));
    assert!(catalogue > 120.0 && payment < 10.0, "{runs:?}");
}

#[test]
fn ships_timetable_reduces_delay() {
    let (_, runs) = run_scenario("ships");
    assert_eq!(runs[0]["delivered"], runs[0]["sent"]);
    assert!(figure(&runs[0], "/mean_delay_s") * 1.02 < figure(&runs[1], "/mean_delay_s"), "{runs:?}");
}

#[test]
fn ferry_slow_radio_delays_only_low_priority() {
    let (_, runs) = run_scenario("ferry");
    let slowdown = |priority: &str| {
        let delay = format!("/by_priority/{priority}/mean_delay_s");
        figure(&runs[1], &delay) / figure(&runs[2], &delay)
    };
    assert!(slowdown("high") < 1.2 && slowdown("low") > 2.0, "{runs:?}");
}

#[test]
fn backbone_reroutes_long_before_its_cut_is_repaired() {
    let (_, runs) = run_scenario("backbone");
    assert_eq!(runs[0]["delivered"], runs[0]["sent"]);
    assert!((1.0..30.0).contains(&figure(&runs[0], "/p99_delay_s")), "{runs:?}");
}

#[test]
fn mostly_down_random_mesh_delivers_everything() {
    let (_, runs) = run_scenario_with("random-mesh", "--set topology.size=10");
    assert!(runs.iter().all(|run| run["delivered"] == run["sent"]), "{runs:?}");
}

#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn flapping_leaves_cost_an_idle_leaf_no_traffic() {
    let (workspace, _) = run_scenario("flapping-leaves");
    let links = workspace.columns("flapping/links.csv", &["a", "bytes_b_to_a"]);
    let bytes: Vec<u64> = links.iter().filter_map(|link| link.strip_prefix("idle ")?.parse().ok()).collect();
    assert!(matches!(bytes[..], [few, many] if many <= few + 1000), "{bytes:?}");
}

/// A diamond whose eastern path is the cheaper. The site `east` loses power after one minute.
const DIAMOND: &str = "
topology = { sites = ['shop', 'east', 'west', 'hq'], links = [[['shop', 'hq'], ['east', 'west']]] }
link = [{ between = ['shop', 'west'], cost = 25 }, { between = ['west', 'hq'], cost = 12 }]
event = { at = '1m', crash = 'east' }
traffic = [{}, { start = '2m', from = ['shop', 'west', 'hq'] }]";

#[test]
fn simulated_and_real_agents_agree_on_routes_and_deliveries() {
    let workspace = Workspace::with(&[("diamond", DIAMOND)]);
    workspace.sim("run diamond --csv .").ok();
    let simulated = workspace.columns("messages.csv", &["from", "to", "fate", "path"]);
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

/// Sends each simulated message between real sites. If the simulator delivered it, the real message must have the same
/// path and must arrive.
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
