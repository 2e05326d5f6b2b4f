//! Tests that every kind of input file is read the same however an editor saved it: in any encoding, with any line
//! ends, white space or letter case.

use std::fs;
use std::path::Path;

use crate::harness::{Finished, Mesh, Site, waypost};

const CONFIG: &str = r#"# Head office, in Tromsø
site = "hq"
aging = "2h"
auto_create = false
max_bytes = "1GiB"
[[peer]]
address = "north.example.com:7400"
transport = "tcp"
min_priority = "high"
rate = "50kbit/s"
budget = "50MB/30d"
windows = ["Mon-Fri 22:00-06:00 Europe/Oslo"]
[queue.orders]
max_messages = 100
when_full = "drop-oldest"
service = true
allow_from = ["shop-*"]
[queue.log]
retention = ["2h", "64KiB"]
[[rule]]
match = "pay-*@hq"
qos = "gold"
[contract.gold]
expected = "500ms"
maximum = "2h"
level = "guaranteed"
[[subscription]]
pattern = "prices.#"
queue = "orders"
"#;

const SCENARIO: &str = r#"# Two shops, near Tromsø
until = "2h"
timetable = false
[topology]
generator = "star"
size = 3
hub = "hq"
prefix = "shop"
[links]
delay = "500ms"
rate = "50kbit/s"
[[event]]
at = "2h"
cut = "busiest"
[[traffic]]
from = "shop-*"
to = "hq"
rate = "9/s"
count = 2
size = "2KiB"
priority = "high"
"#;

const GML: &str = r#"# Drawn in Tromsø
graph [
  node [ id 1 label "Oslo" Latitude 59.9 Longitude 10.7 ]
  node [ id 2 label "Rome" Latitude 41.9 Longitude 12.5 ]
  edge [ source 1 target 2 ]
]
"#;

const GRAPHML: &str = r#"<?xml version="1.0" encoding="utf-8"?>
<!-- Drawn in Tromsø -->
<graphml>
  <key id="n" for="node" attr.name="label"/>
  <graph edgedefault="undirected">
    <node id="a"><data key="n">Oslo</data></node>
    <node id="b"><data key="n">Rome</data></node>
    <edge source="a" target="b"/>
  </graph>
</graphml>
"#;

const PLAN: &str =
    "# Passes over Tromsø\na contact +6 +90 1 2 9000\na contact +6 +90 2 1 9000\na range +0 +90 1 2 1\n";

/// The name of a way to save a text, and a function that produces the saved bytes.
type Form = (&'static str, fn(&str) -> Vec<u8>);

/// Forms that change the encoding or the line ends, but not the text of any line.
const ENCODINGS: [Form; 6] = [
    ("a byte order mark", |text| format!("\u{feff}{text}").into()),
    ("CRLF", |text| text.replace('\n', "\r\n").into()),
    ("UTF-16 as Windows saves it", |text| utf16_le(&format!("\u{feff}{}", text.replace('\n', "\r\n")))),
    ("big-endian UTF-16", |text| utf16_be(&format!("\u{feff}{text}"))),
    ("blank lines", |text| format!("\n\r\n{}", text.replace('\n', "\n\n")).into()),
    ("no last line end", |text| text.trim_end().into()),
];

/// Forms that `send --lines` does not undo, because that could change a message. Other files must still accept them.
const EDITS: [Form; 8] = [
    ("CR alone", |text| text.replace('\n', "\r").into()),
    ("Latin-1", |text| text.chars().map(|c| u8::try_from(c).unwrap()).collect()),
    ("a mark where files were joined", |text| text.replacen('\n', "\n\u{feff}", 3).into()),
    ("trailing blanks", |text| text.replace('\n', " \t \n").into()),
    ("indented", |text| format!("  {}", text.replace('\n', "\n\t")).into()),
    ("upper case", |text| recase(text, str::to_uppercase)),
    ("lower case", |text| recase(text, str::to_lowercase)),
    ("units in words", |text| {
        let spellings =
            [("2h", "2 hours"), ("500ms", "500 milliseconds"), ("50kbit/s", "50 kbps"), ("9/s", "9/second")];
        let spell =
            |text: String, (short, long)| text.replace(&format!("\"{short}\""), &format!("\"{long}\""));
        spellings.into_iter().fold(text.to_owned(), spell).into()
    }),
];

fn utf16_le(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn utf16_be(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// Changes the letter case of `text`, except in base64 and the XML declaration, where case is significant.
fn recase(text: &str, change: fn(&str) -> String) -> Vec<u8> {
    let is_data = |line: &str| line.starts_with("<?") || (text.contains("-----") && !line.contains(' '));
    let lines = text.split_inclusive('\n').map(|line| if is_data(line) { line.into() } else { change(line) });
    lines.collect::<String>().into()
}

/// Saves `clean` at `path` in each form, and checks that `read` prints the same for each as for the clean text.
#[track_caller]
fn assert_reads_alike(forms: &[Form], path: &Path, clean: &str, read: impl Fn() -> Finished) {
    fs::write(path, clean).unwrap();
    let expected = read().ok();
    assert!(!expected.is_empty(), "there is nothing to compare");
    let differences = forms.iter().filter_map(|(form, save)| {
        fs::write(path, save(clean)).unwrap();
        let read = read();
        (read.status != Some(0) || read.text() != expected)
            .then(|| format!("{form}: {}{}", read.text(), read.stderr))
    });
    let differences = Vec::from_iter(differences).join("\n");
    assert!(differences.is_empty(), "{path:?} should read as {expected}, but with\n{differences}");
    fs::write(path, clean).unwrap();
}

/// Replaces a command's stdout with what the command wrote to `out`, and deletes `out`. For a file that is its
/// contents. For a folder it is the names in it, and any site key.
fn written(mut run: Finished, out: &Path) -> Finished {
    if let Ok(entries) = fs::read_dir(out) {
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        names.sort();
        let key = fs::read_to_string(out.join("site.key")).unwrap_or_default();
        run.stdout = format!("{names:?}{key}").into();
        fs::remove_dir_all(out).unwrap();
    } else if let Ok(bytes) = fs::read(out) {
        run.stdout = bytes;
        fs::remove_file(out).unwrap();
    }
    run
}

fn text_of(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn every_kind_of_file_reads_the_same_in_every_encoding() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let (shop, depot) = (mesh.join("shop", &[]), mesh.blank("depot"));
    let [file, out, public, client] = ["file", "out", "pub", "client"].map(|name| hq.scratch(name));
    let [site_key, mesh_key, tokens] = ["site.key", "mesh.key", "tokens"].map(|name| hq.dir.join(name));
    depot.command("key --out").arg(&public).ok();
    hq.command("invite till --client --out").arg(&client).ok();
    hq.ok("token create till --send sales");
    let ior = hq.ok("ior NameService --door 127.0.0.1:2809") + "\n";
    hq.start();

    let sim = |options: &str| waypost("sim run --json").arg(&file).args(options.split_whitespace()).run();
    let to_rome = || sim("--set traffic.to=rome");
    let invite = |whom: &str, path| {
        written(hq.command(&format!("invite {whom}")).arg(path).arg("--out").arg(&out).run(), &out)
    };
    let kinds: [(&Path, &str, &dyn Fn() -> Finished); 13] = [
        (&file, CONFIG, &|| waypost("check").arg(&file).run()),
        (&file, SCENARIO, &|| sim("")),
        (&file, GML, &to_rome),
        (&file, GRAPHML, &to_rome),
        (&file, PLAN, &|| sim("--traffic all-pairs")),
        (&file, "# Shops near Tromsø\nNorth\nsouth-2\n", &|| invite("--names", &file)),
        (&file, &ior, &|| hq.command("ior - --door 127.0.0.1:1").stdin(fs::read(&file).unwrap()).run()),
        (&file, &text_of(&shop.invitation()), &|| {
            written(waypost("join").arg(&file).arg("--dir").arg(&out).run(), &out)
        }),
        (&public, &text_of(&public), &|| invite("depot --key", &public)),
        (&mesh_key, &text_of(&mesh_key), &|| invite("shop --mesh-key", &mesh_key)),
        (&site_key, &text_of(&site_key), &|| hq.command("check").run()),
        (&tokens, &text_of(&tokens), &|| hq.command("token list").run()),
        (&client, &text_of(&client), &|| waypost("routes --json --agent").arg(&client).run()),
    ];
    for (path, clean, read) in kinds {
        assert_reads_alike(&[&ENCODINGS[..], &EDITS].concat(), path, clean, read);
    }
    assert_reads_alike(&ENCODINGS, &file, "One\n two \nTromsø\n", || {
        round_trip_lines(&hq, &fs::read(&file).unwrap())
    });
}

/// Sends `bytes` with `--lines`. Returns the `recv` of those messages, or the `send` if that failed.
fn round_trip_lines(site: &Site, bytes: &[u8]) -> Finished {
    let sent = site.command("send lines --lines").stdin(bytes).run();
    let count = sent.text().lines().count();
    if sent.status == Some(0) { site.command(&format!("recv lines --count {count}")).run() } else { sent }
}

#[test]
fn ambiguous_units_and_encodings_are_refused() {
    let hq = Mesh::single();
    let file = hq.scratch("file");
    let unmarked = utf16_le("aging = '2h'\n");
    let appended = [b"aging = '2h'\n".to_vec(), utf16_le("\u{feff}[queue.a]\r\n")].concat();
    for (command, text, fragment) in [
        ("check", &b"aging = '5M'"[..], "minutes or months"),
        ("check", b"[queue.a]\nretention = '5M'", "minutes or months"),
        ("check", b"max_bytes = '1,500MB'", "decimals or thousands"),
        ("check", b"[[peer]]\naddress = 'a:1'\nrate = '1Mb/s'", "bits or bytes"),
        ("check", b"[[peer]]\naddress = 'a:1'\nbudget = '1GB/1M'", "minutes or months"),
        ("check", &appended, "line 2: there is a NUL here, as when UTF-16 is appended"),
        ("check", &unmarked, "or has no byte order mark"),
        ("sim run", b"until = '5M'", "minutes or months"),
        ("sim run", b"links.rate = '1Mb/s'", "bits or bytes"),
        ("sim run", b"traffic.rate = '5/M'", "minutes or months"),
        ("sim run", b"traffic.size = '1,5KiB'", "decimals or thousands"),
    ] {
        fs::write(&file, text).unwrap();
        waypost(command).arg(&file).fails(1, fragment);
    }
    for flag in ["--ttl", "--delay", "--timeout"] {
        hq.command(&format!("send q x {flag} 5M")).fails(2, "minutes or months");
    }
    for save in [utf16_le, utf16_be] {
        round_trip_lines(&hq, &save("one\r\ntwo\r\n")).fails(1, "UTF-16 with no byte order mark");
    }
    assert_eq!(hq.ready("q") + hq.ready("lines"), 0);
}
