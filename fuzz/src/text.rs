//! The fuzz targets for text that people write: scenarios, topologies, configs, filters, addresses, units and lines of
//! input.
//!
//! Each target function has a companion that returns its seeds.

use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;
use std::str::FromStr;

use bytes::BytesMut;
use tokio_util::codec::Decoder;
use waypost_config::Config;
use waypost_config::filter::{Filter, Index, Subject};
use waypost_config::fleet::{self, FleetFile};
use waypost_config::{text, units};
use waypost_doors::lines::Lines;
use waypost_doors::parse;
use waypost_mcl::{Address, Content, Lease, MessageId, Pattern, Priority, Recipients, Topic};
use waypost_routing::Window;
use waypost_sim::input::{EXAMPLE, Setting, Study};
use waypost_site::HostPort;

use crate::saved;

fn seeds(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|&text| text.into()).collect()
}

/// The TOML files in and below a folder of the repository.
fn examples(folder: &Path) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder)).unwrap();
    let read = |path: &Path| match path.extension() {
        _ if path.is_dir() => examples(path),
        Some(ending) if ending == "toml" => vec![fs::read(path).unwrap()],
        _ => Vec::new(),
    };
    entries.flat_map(|entry| read(&entry.unwrap().path())).collect()
}

/// Builds an experiment from a file. Input that contains the word `file` is skipped, so that no other file on the
/// machine is read.
pub(crate) fn study(file: &[u8]) -> bool {
    if text::decode(file).to_lowercase().contains("file") {
        return false;
    }
    let (_dir, path) = saved(file);
    let variants = Study { files: vec![path], ..Study::default() }.variants();
    variants.is_ok_and(|variants| variants[0].build(1).is_ok())
}

pub(crate) fn gml() -> Vec<Vec<u8>> {
    seeds(&[r#"Creator "a" # b
graph [ directed 1
  node [ id 0 label "R&amp;D &#50;&#x41;" Longitude -1.5E1 Latitude 2 graphics [ x 7 ] ]
  node [ id "b" LabelGraphics [ text "Bergen" ] lon 5 lat 60 ]
  edge [ source 0 target "b" ]
]"#])
}

pub(crate) fn graphml() -> Vec<Vec<u8>> {
    seeds(&[r#"<?xml version="1.0"?><!DOCTYPE graphml><graphml xmlns:y="y">
<key id="d" for="node" attr.name="label"/><graph>
<node id="a"><data key="d">AT&amp;T</data><data key="lat">60</data><data key="lon">5</data></node>
<node id="b"><data><y:NodeLabel>Oslo</y:NodeLabel></data><graph><node id='c'/></graph></node>
<edge source="a" target="b"/></graph></graphml>"#])
}

pub(crate) fn plans() -> Vec<Vec<u8>> {
    seeds(&[
        "a contact +0 +90 1 2 9000\na contact +6 +99 2 1 5 0.5\na range +0 +90 1 2 1\n@ +9\nc contact +0 1 2 7\n",
        "@ 2024/02/29-00:00:00\na contact 2024/02/28-23:59:00 +10 1.1 2 5\na contact +0 +30 2 1.1 5\n\
         a contact -1 -1 4 4 0\nd contact * 3 1\nd range +0 1 2\n",
    ])
}

pub(crate) fn hdtn() -> Vec<Vec<u8>> {
    seeds(&[r#"{"contacts": [
{"contact": 0, "source": 1, "dest": 2, "startTime": 0, "endTime": 90, "rateBitsPerSec": "8000", "owlt": 1},
{"source": 2, "dest": 1, "startTime": 6, "endTime": 1700000000, "rate": 0}]}"#])
}

pub(crate) fn scenarios() -> Vec<Vec<u8>> {
    let bare =
        EXAMPLE.lines().filter_map(|line| Some(line.split('#').next()?.trim()).filter(|it| !it.is_empty()));
    seeds(&[
        &Vec::from_iter(bare).join("\n"),
        "until = '1d'\ntopology = { generator = 'scale-free', size = [5, 9], degree = 3.0 }\n\
         links.repeat = { period = '2h', open = '10m', stagger = '1m' }\ndead = { share = '20%', at = 60 }",
        "topology = { generator = 'grid', size = 6, columns = 2 }\nlinks.contacts = [['1h', '90m']]\n\
         event = [{ at = 1, clock = '*-1', step = '-2h' }, { at = 2, partition = 'site-2' }]",
        "topology = { generator = 'random', size = 5 }\nlinks.outages = { up = '1m', availability = [0.1, 0.5] }",
    ])
}

pub(crate) fn config(file: &[u8]) -> bool {
    let text = text::decode(file);
    let Ok(config) = text::from_toml::<Config>(&text) else { return false };
    if config.check().map_err(|fault| fault.locate(&text)).is_err() {
        return false;
    }
    config.settings(&"hq".parse().unwrap(), 1 << 30);
    // Printing hides secrets, so only the printed forms can be compared.
    assert_eq!(text::from_toml::<Config>(&config.to_toml()).unwrap().to_toml(), config.to_toml());
    true
}

pub(crate) fn configs() -> Vec<Vec<u8>> {
    let rest = seeds(&[
        "aging = '2 hours'\nauto_create = True\n[[peer]]\naddress = 'a:1'\nrate = '9.6kbit/s'\nbudget = '50MB/30d'\n\
         bind = 'wlan0'\nwindows = ['Mon-Fri 22:00-06:00 Europe/Oslo']\n[queue.'log*']\nretention = ['7d', '1GiB']",
        "[[rule]]\nmatch = 'a*@b'\nqos = 'gold'\nvia = ['c']\nto = '*@d'\n[contract.gold]\nexpected = '1s'\n\
         maximum = '1m'\n[topic.'a.#']\nallow_to = ['b*']\n[[subscription]]\npattern = 'a.*'\nqueue = 'q'\nwhere = 'body.a'",
        "[[webhook]]\nqueue = 'a'\nurl = 'https://example.com:8/a?b'\n[[trigger]]\nqueue = 'a'\ncommand = ['tr']\n\
         [[deferred_http]]\nlisten = 'a:1'\nto = 'a@any'\n[[giop]]\nqueue = 'a'\nserver = 'a:1'\nforward_hosts = ['b']",
    ]);
    [examples(Path::new("node-configs")), rest].concat()
}

/// Checks that a site's part of any fleet file can be shown, checked and combined with a config.
pub(crate) fn fleet_file(file: &[u8]) -> bool {
    let Ok(file) = FleetFile::parse(&text::decode(file)) else { return false };
    let part = file.part_for(&"shop-1".parse().unwrap()).unwrap_or_default();
    assert_eq!(fleet::differences(&part, &part), [""; 0]);
    fleet::differences("", &part);
    let own = "[[peer]]\naddress = 'a:1'\n[queue.orders]\nmax_attempts = 3";
    fleet::check_part(&Config::parse(own).unwrap(), &part).is_ok() && fleet::combine(own, &part).is_ok()
}

pub(crate) fn fleet_files() -> Vec<Vec<u8>> {
    seeds(&[
        "confirm_within = '5m'\n[sites.'shop-*'.queue.orders]\nmax_attempts = 5\n[[sites.shop-1.peer]]\naddress = 'b:1'",
        "[[sites.'*'.subscription]]\npattern = 'a.#'\nqueue = 'q'\n[[sites.'s?op-1'.webhook]]\nqueue = 'a'\nurl = 'http://b/'",
    ])
}

/// Checks that the subscription index matches exactly what the filter does. The input is a filter, a NUL byte and a
/// body.
pub(crate) fn filter(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let (filter, body) = text.split_once('\0').unwrap_or((&text, ""));
    let Ok(filter) = filter.parse::<Filter>() else { return false };
    let content = Content::new(body.to_owned()).with_header("unit", "C").with_header("n", "7");
    let (origin, topic, mut index) = ("hq".parse().unwrap(), "a.b".parse().unwrap(), Index::default());
    let subject = Subject::new(&content, Priority::High, &origin, Some(&topic));
    index.insert(&"a.*".parse().unwrap(), Some(&filter), 0);
    assert_eq!(index.matches(&topic, &subject).contains(&0), filter.matches(&subject));
    true
}

pub(crate) fn filters() -> Vec<Vec<u8>> {
    let (json, xml) =
        (r#"{"t":31.5,"a":[{"_b":"x%"},null,true]}"#, "<a n='2' xmlns:p='u'><b>1</b><p:b>x y</p:b></a>");
    let filters = [
        ("body.t > 30 AND header.unit IN ('C', 'K')", json),
        (r#"NOT (body.a[0]."_b" LIKE 'x!%' ESCAPE '!' OR body.a[1] IS NULL)"#, json),
        (
            "-header.n * 2 + 1 / 3 BETWEEN -1e3 AND 9 AND priority >= 'high' AND origin = 'HQ' AND topic <> 'a'",
            json,
        ),
        ("xpath('sum(/a/b[position() < last()]) + count(//*) mod 2') = 2", xml),
        (
            r#"xpath('//b[contains(substring(., 1, 2), "1")]/ancestor::*/@n | /a[translate(name(), "a", "b")]')"#,
            xml,
        ),
    ];
    filters.map(|(filter, body)| format!("{filter}\0{body}").into()).into()
}

fn reads_back<T: FromStr + Display + PartialEq + Debug>(text: &str) -> bool {
    let read = text.parse::<T>().ok();
    read.inspect(|value| assert_eq!(value.to_string().parse::<T>().ok().as_ref(), Some(value))).is_some()
}

pub(crate) fn word(data: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(data);
    reads_back::<Address>(text)
        | reads_back::<Recipients>(text)
        | reads_back::<MessageId>(text)
        | reads_back::<Lease>(text)
        | reads_back::<Topic>(text)
        | reads_back::<Pattern>(text)
        | reads_back::<HostPort>(text)
        | reads_back::<Window>(text)
        | text.parse::<Setting>().is_ok()
        | units::duration(text).is_ok()
        | units::size(text).is_ok()
        | units::rate(text).is_ok()
        | parse::offset(text).is_ok()
}

pub(crate) fn words() -> Vec<Vec<u8>> {
    seeds(&[
        "log~group@hq",
        "orders@a,b",
        "orders@list:north",
        "shop-00000000000000ff-42",
        "orders.00000000000000ff.2.9.1",
        "a.*.#",
        "[2001:db8::1]:7400",
        "hq.example.com:7400",
        "Mon-Fri,Sun 22:00-06:00 Europe/Oslo",
        "links.loss=0,[1,2],'a'",
        "1h 30.5 minutes",
        "1.5 GiB",
        "9.6kbit/s",
        "2030-01-31T14:00:00+09:00[Asia/Tokyo]",
    ])
}

/// Checks that text splits into the same lines whether it arrives all at once or a byte at a time.
pub(crate) fn lines(text: &[u8]) -> bool {
    let read = |step| {
        let (mut codec, mut buffer, mut lines) = (Lines::new(true), BytesMut::new(), Vec::new());
        for piece in text.chunks(step) {
            buffer.extend_from_slice(piece);
            while let Some(line) = codec.decode(&mut buffer).ok()? {
                lines.push(line.to_vec());
            }
        }
        while let Some(line) = codec.decode_eof(&mut buffer).ok()? {
            lines.push(line.to_vec());
        }
        Some(lines)
    };
    let whole = read(usize::MAX);
    assert_eq!(read(1), whole);
    whole.is_some()
}

pub(crate) fn texts() -> Vec<Vec<u8>> {
    let text = "\u{feff}one\r\n\n\u{1f4e6}";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    vec![text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
}
