//! Checks the manual against the binary: the generated lists of flags, routes and metrics, the config keys, and the
//! links between pages.
//!
//! To rewrite the generated text, run `WAYPOST_UPDATE_DOCS=1 cargo test --test mesh reference::`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;

use crate::harness::{Mesh, wait_until, waypost};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// A flag that more than this many commands share is described once, at the top of the page.
const COMMON_FLAG_USES: usize = 10;

/// A command that shares more than this many flags with an earlier one refers to that one for them.
const MAX_REPEATED_FLAGS: usize = 2;

fn reference_page(name: &str) -> PathBuf {
    Path::new(REPOSITORY).join("docs/reference").join(name)
}

/// Checks that a page has `generated` between its markers, or writes it there if `WAYPOST_UPDATE_DOCS` is set.
#[track_caller]
fn assert_generated(name: &str, generated: &str) {
    let path = reference_page(name);
    let page = fs::read_to_string(&path).unwrap();
    let marker = page.find("<!-- Generated from").expect("the page has an opening marker");
    let start = marker + page[marker..].find('\n').unwrap();
    let end = page.find("<!-- End of generated text. -->").expect("the page has a closing marker");
    let current = format!("{}\n\n{}\n\n{}", &page[..start], generated.trim(), &page[end..]);
    if env::var_os("WAYPOST_UPDATE_DOCS").is_some() {
        fs::write(path, current).unwrap();
    } else {
        assert!(page == current, "{name} is out of date; run this test with WAYPOST_UPDATE_DOCS=1");
    }
}

/// Escapes the characters that Markdown would take for markup, except inside code spans.
fn escape(text: &str) -> String {
    let escape_outside_code = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('\\', r"\\").replace('*', r"\*").replace('<', r"\<"),
        _ => part.to_owned(),
    };
    Vec::from_iter(text.split('`').enumerate().map(escape_outside_code)).join("`")
}

fn table<const N: usize>(headings: [&str; N], rows: &[[String; N]]) -> String {
    let mut text = format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(N));
    for row in rows {
        let cells = row.each_ref().map(|cell| escape(cell).replace('|', r"\|").replace('\n', " "));
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text
}

fn code_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names.into_iter().map(|name| format!("`{name}`"))).join(", ")
}

/// One line of a list in a help text: an argument, a flag or a subcommand.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    syntax: String,
    description: String,
}

impl Entry {
    fn name(&self) -> &str {
        self.syntax.split(' ').next().unwrap()
    }

    fn row(&self) -> [String; 2] {
        [format!("`{}`", self.syntax), self.description.clone()]
    }
}

/// What `-h` prints for one command.
struct Help {
    command: String,
    summary: String,
    usage: String,
    subcommands: Vec<String>,
    arguments: Vec<Entry>,
    flags: Vec<Entry>,
}

impl Help {
    /// Reads the help of a command such as `dead list`, or of `waypost` itself if `command` is empty.
    fn of(command: &str) -> Self {
        let text = waypost(format!("{command} -h").trim()).ok();
        let list = |heading: &str| {
            let lines = text.lines().skip_while(|line| *line != heading).skip(1);
            let entries = lines.take_while(|line| !line.is_empty()).map(|line| {
                let (syntax, description) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
                Entry { syntax: syntax.to_owned(), description: description.trim().to_owned() }
            });
            Vec::from_iter(entries.filter(|entry| !["help", "-h,", "-V,"].contains(&entry.name())))
        };
        // The help of `waypost` itself abridges its list of commands, and its manual page has them all.
        let subcommands = if command.is_empty() {
            let page = waypost("man").ok().replace('\\', "");
            let names = page.lines().filter_map(|line| line.strip_prefix("waypost-")?.strip_suffix("(1)"));
            Vec::from_iter(names.map(String::from))
        } else {
            Vec::from_iter(list("Commands:").iter().map(|entry| entry.name().to_owned()))
        };
        Self {
            command: command.to_owned(),
            summary: text.lines().next().unwrap().to_owned(),
            usage: text.lines().find_map(|line| line.strip_prefix("Usage: ")).unwrap().to_owned(),
            subcommands,
            arguments: list("Arguments:"),
            flags: list("Options:"),
        }
    }

    /// The help of each runnable command at or below this one.
    fn into_runnable(self) -> Vec<Self> {
        if self.subcommands.is_empty() {
            return vec![self];
        }
        let subcommands = self.subcommands.iter().map(|name| format!("{} {name}", self.command));
        subcommands.flat_map(|command| Self::of(command.trim()).into_runnable()).collect()
    }
}

/// The sections of `flags.md`: the common flags, and then one for each top-level command.
fn flag_sections() -> String {
    let root = Help::of("");
    let global = root.flags.clone();
    let commands = root.into_runnable();
    let mut uses = BTreeMap::<&Entry, usize>::new();
    for flag in commands.iter().flat_map(|help| &help.flags).filter(|flag| !global.contains(flag)) {
        *uses.entry(flag).or_default() += 1;
    }
    let common = Vec::from_iter(uses.keys().copied().filter(|flag| uses[flag] > COMMON_FLAG_USES));
    let shared_rows = Vec::from_iter(global.iter().chain(common.iter().copied()).map(Entry::row));
    let mut text = format!("## Common flags\n\n{}", table(["Flag", "Meaning"], &shared_rows));

    let mut described_under = BTreeMap::<&Entry, &str>::new();
    let mut current_section = "";
    for help in &commands {
        let section = help.command.split(' ').next().unwrap();
        if section != current_section {
            text += &format!("\n## {section}\n");
            current_section = section;
        }
        let mut rows = Vec::from_iter(help.arguments.iter().map(Entry::row));
        let mut common_flags = String::new();
        let mut repeated = BTreeMap::<&str, Vec<&Entry>>::new();
        for flag in help.flags.iter().filter(|flag| !global.contains(flag)) {
            if common.contains(&flag) {
                common_flags += &format!(" [{}]", flag.name());
            } else if let Some(&earlier) = described_under.get(flag) {
                repeated.entry(earlier).or_default().push(flag);
            } else {
                described_under.insert(flag, section);
                rows.push(flag.row());
            }
        }
        for (earlier, flags) in repeated {
            if flags.len() > MAX_REPEATED_FLAGS {
                let names = code_list(flags.into_iter().map(Entry::name));
                rows.push([names, format!("As for [`{earlier}`](#{earlier})")]);
            } else {
                rows.extend(flags.into_iter().map(Entry::row));
            }
        }
        let usage = help.usage.replace(" [OPTIONS]", &common_flags);
        text += &format!("\n`{usage}`\n\n{}.\n", escape(help.summary.trim_end_matches('.')));
        if !rows.is_empty() {
            text += &format!("\n{}", table(["Argument", "Meaning"], &rows));
        }
    }
    text
}

#[test]
fn flags_page_matches_the_help() {
    assert_generated("flags.md", &flag_sections());
}

/// Writes the parameters of an OpenAPI path in capitals, so that `/v1/trace/{id}` becomes `/v1/trace/ID`.
fn route_syntax(path: &str) -> String {
    let segment = |segment: &str| match segment.strip_prefix('{') {
        Some(parameter) => parameter.trim_end_matches('}').to_uppercase(),
        None => segment.to_owned(),
    };
    Vec::from_iter(path.split('/').map(segment)).join("/")
}

#[test]
fn http_page_matches_the_openapi_document() {
    let mut site = Mesh::new().found("hq");
    let api = site.serve_http("");
    site.start();
    let document = api.get("/openapi.json").json(200);

    let mut operations = BTreeMap::<(&String, &String), &Value>::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            operations.insert((path, method), operation);
        }
    }
    let rows = Vec::from_iter(operations.into_iter().map(|((path, method), operation)| {
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        let in_query = parameters.filter(|parameter| parameter["in"] == "query");
        [
            format!("`{} {}`", method.to_uppercase(), route_syntax(path)),
            operation["summary"].as_str().unwrap().to_owned(),
            code_list(in_query.map(|parameter| parameter["name"].as_str().unwrap())),
        ]
    }));
    assert_generated("http.md", &table(["Route", "Purpose", "Query parameters"], &rows));
}

/// The table of the metrics in a scrape. Labels are read from each metric's first sample, so a metric with no sample
/// gives `None`.
fn metrics_table(scrape: &str) -> Option<String> {
    let mut rows = Vec::new();
    for line in scrape.lines().filter_map(|line| line.strip_prefix("# HELP ")) {
        let (name, meaning) = line.split_once(' ').unwrap();
        let mut after_name = scrape.lines().filter_map(|line| line.strip_prefix(name));
        let sample = after_name.find(|rest| rest.starts_with(['{', ' ']))?;
        let labels = sample.split(['{', ',']).filter_map(|pair| Some(pair.split_once('=')?.0));
        rows.push([format!("`{name}`"), code_list(labels), meaning.to_owned()]);
    }
    Some(table(["Metric", "Labels", "Meaning"], &rows))
}

#[test]
fn monitoring_page_matches_the_metrics() {
    // Every metric needs a sample, so the site has a metered link, a stream, a contract, a backlog and a finding.
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join_with("ship", hq.address(), "name = 'satellite'\nbudget = '1GB/30d'");
    hq.configure("[queue.log]\nretention = '1h'\n[contract.alarm]\nexpected = '1s'\nmaximum = '1m'");
    let api = hq.serve_http("");
    hq.start();
    ship.start();
    hq.ok("send log entry");
    hq.ok("recv log --group audit");
    hq.ok("send orders@elsewhere waiting");
    hq.ok("send orders stale --ttl 1ms");

    let mut generated = None;
    wait_until("every metric has a sample", || {
        generated = metrics_table(&api.get("/metrics?fleet=true").is(200).text());
        generated.is_some()
    });
    assert_generated("monitoring.md", &generated.unwrap());
}

/// Each table of `waypost.toml`, and the page that documents its keys.
const CONFIG_TABLES: [(&str, &str); 19] = [
    ("[amqp]", "amqp.md"),
    ("", "configuration.md"),
    ("[[peer]]", "configuration.md"),
    ("[queue.name]", "configuration.md"),
    ("[topic.name]", "configuration.md"),
    ("[[subscription]]", "configuration.md"),
    ("[[rule]]", "configuration.md"),
    ("[contract.name]", "configuration.md"),
    ("[http]", "http.md"),
    ("[mqtt]", "mqtt.md"),
    ("[[mqtt_bridge]]", "mqtt.md"),
    ("[[trigger]]", "doors.md"),
    ("[[webhook]]", "doors.md"),
    ("[[deferred_http]]", "doors.md"),
    ("[[folder]]", "folders.md"),
    ("[[giop]]", "corba.md"),
    ("[store]", "postgres.md"),
    ("[[postgres]]", "connectors.md"),
    ("[[kafka]]", "connectors.md"),
];

/// The keys that a table accepts. `waypost check` lists them when it meets a key that resembles none of them.
fn config_keys(header: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("waypost.toml");
    fs::write(&config, format!("{header}\nzzzz = 1\n")).unwrap();
    let error = waypost("check").arg(&config).run().stderr;
    let (_, list) = error.split_once("the keys here are ").expect(&error);
    list.trim().split(", ").map(str::to_owned).collect()
}

#[test]
fn every_config_key_is_documented() {
    let table_names = CONFIG_TABLES.map(|(header, _)| header.trim_matches(['[', ']']).replace(".name", ""));
    for (header, name) in CONFIG_TABLES {
        let page = fs::read_to_string(reference_page(name)).unwrap();
        for key in config_keys(header) {
            let is_table = header.is_empty() && table_names.contains(&key);
            assert!(is_table || page.contains(&format!("`{key}`")), "{name} lacks the key {header} {key}");
        }
    }
}

/// Lists the Markdown files under a folder. Symbolic links are left out, since their links start from their targets.
fn markdown_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (name, kind) = (entry.file_name().to_string_lossy().into_owned(), entry.file_type().unwrap());
        let is_ignored = name.starts_with('.') || ["target", "node_modules"].contains(&name.as_str());
        if kind.is_dir() && !is_ignored {
            files.extend(markdown_files(&entry.path()));
        } else if kind.is_file() && name.ends_with(".md") {
            files.push(entry.path());
        }
    }
    files
}

/// A Markdown file's text, without its fenced code blocks.
fn prose(path: &Path) -> String {
    fs::read_to_string(path).unwrap().split("```").step_by(2).collect()
}

/// The anchors of a page's headings, spelt as GitHub spells them.
fn anchors(path: &Path) -> BTreeSet<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|character: char| !character.is_alphanumeric() && !"-_".contains(character), "")
    };
    prose(path).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_relative_link_resolves() {
    let mut broken = Vec::new();
    for page in markdown_files(Path::new(REPOSITORY)) {
        let without_code_spans: String = prose(&page).split('`').step_by(2).collect();
        let links = without_code_spans.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let resolves = target.exists() && (anchor.is_empty() || anchors(&target).contains(anchor));
            if !resolves {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken:\n{}", broken.join("\n"));
}
