//! Making a set of samples, with real agents.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use waypost_mcl::access::Grant;
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Tend, Verdict, View};
use waypost_mcl::{Content, LargeBody, Options, wire};

use super::recording::{Connection, Heard, record_clients, record_link, write_frames};
use super::{SURVEY, credentials_for, in_repository, invited_shop, set, tables};
use crate::harness::{Mesh, Port, Site, wait_until, waypost};

/// An agent counts at most two years for which it was off, so this much never passes in a test.
const LONG: &str = "3650d";

const HQ: &str = "[queue.narrow]
max_messages = 1
[queue.weather]
max_messages = 1
[queue.log]
retention = '1MiB'
[contract.gold]
expected = '1h'
maximum = '2h'
";

/// The link is slow enough for pieces.
const SHOP: &str = "name = 'line'
rate = '100kbit/s'
budget = '50MB/30d'
windows = ['00:00-24:00']
[queue.stock]
service = true
[[subscription]]
pattern = 'news.#'
queue = 'news'
";

#[test]
#[ignore = "it writes the samples"]
fn make_a_set() {
    make(&set()).unwrap_or_else(|error| panic!("cannot make {:?}: {error}", set()));
}

#[test]
fn a_set_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(make(folder.path()).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

fn make(set: &Path) -> io::Result<()> {
    fs::create_dir(set)?;
    let config = waypost("check --json").arg(in_repository("tests/fixtures/v1/waypost.toml")).ok();
    fs::write(set.join("config.json"), config)?;

    let (mut mesh, between) = (Mesh::new(), Port::reserve());
    let mut hq = mesh.found("hq");
    hq.configure(HQ);
    hq.command("invite shop --peer hq.example.com:7400 --out").arg(set.join("shop.invite")).ok();
    let client = "invite till --client --send sales --recv prices --peer hq.example.com:7400 --out";
    hq.command(client).arg(set.join("till.client")).ok();
    hq.ok("token create kiosk --send sales");
    let mut shop = invited_shop(set, &mesh, between.address());
    fs::write(shop.dir.join("waypost.toml"), format!("listen = '{}'\ndefault_route = 'hq'", shop.address()))?;
    shop.start();
    leave_a_stolen_message(&mesh, &hq, &shop);

    hq.start();
    let [requests, answers] = record_clients(&hq);
    leave_nothing(&hq);
    let [dialler, listener] = record_link(&shop, between.address(), &hq);
    shop.configure(&format!("[[peer]]\naddress = '{}'\n{SHOP}", between.address()));
    shop.ok("reload");
    cross_the_link(&hq, &shop);
    hq.ok("link pause line");
    wait_until("the link is down", || hq.live_path("shop").is_none());
    leave_at_home(&hq);
    waypost("send sales receipt-1 --agent").arg(credentials_for(set, &hq)).ok();
    shop.ok("send mail@hq by-stick");
    shop.command("export --for hq").arg(set.join("shop.stick")).ok();
    leave_for_others(&hq);
    hq.stop();
    leave_uploads(&mut hq);

    write_frames(&set.join("dialler.frames"), &dialler.lock().unwrap());
    write_frames(&set.join("listener.frames"), &listener.lock().unwrap());
    write_frames(&set.join("requests.frames"), &some_of_each(&requests, Some(23)));
    write_frames(&set.join("answers.frames"), &some_of_each(&answers, None));
    fs::write(hq.dir.join("waypost.toml"), HQ)?;
    hq.command("backup").arg(set.join("hq.backup")).ok();
    // A store that is restored has no free pages, and so is the smallest.
    waypost("restore").arg(set.join("hq.backup")).arg("--dir").arg(set.join("hq")).ok();
    Ok(())
}

fn run(site: &Site, commands: &[&str]) {
    commands.iter().for_each(|command| drop(site.ok(command)));
}

/// The shop comes to hold a message whose key is then revoked.
fn leave_a_stolen_message(mesh: &Mesh, hq: &Site, shop: &Site) {
    let mut thief = mesh.join("thief", &[shop]);
    thief.start();
    thief.ok("send payments@hq stolen");
    shop.wait_for_count("in_transit", 1);
    thief.stop();
    hq.ok("revoke thief");
}

fn scrap(content: Content) -> Batch {
    let (to, options) = ("scrap".parse().unwrap(), Options::default());
    Batch { to, options, pipeline: None, messages: vec![content], dedup_ids: Vec::new() }
}

/// The requests that are only to be recorded.
fn leave_nothing(hq: &Site) {
    let mut raw = Connection::greeted(hq);
    raw.ask(Request::Tend(Tend::Drain(true)));
    hq.command("send scrap x").fails(5, "drained");
    raw.ask(Request::Tend(Tend::Drain(false)));
    let mut two_bodies = Content::from("x");
    two_bodies.large = Some(LargeBody { size: 1, hash: [0; 32], parts: 1, handle: 0 }.into());
    raw.tell(Request::Send(scrap(two_bodies)));
    raw.read();
    raw.ask(Request::Tend(Tend::OpenQueue { queue: "scrap".parse().unwrap(), offset: None }));
    raw.ask(Request::Tend(Tend::Enrol(Vec::new())));
    raw.ask(Request::Tend(Tend::Roll));
    raw.ask(Request::Tend(Tend::Backup(0)));

    hq.ok("send scrap x");
    let (queue, holding, view) = ("scrap".parse().unwrap(), Vec::new(), View::default());
    raw.tell(Request::Consume { queue, lease: None, holding, view });
    raw.add(Request::Credit { messages: 1, bytes: 100 });
    let Answer::Delivered(delivered) = raw.read() else { panic!("nothing was delivered") };
    raw.add(Request::Pause);
    raw.read();
    raw.ask(Request::Tend(Tend::ShowLeased(delivered[0].0.clone())));
    let sends = vec![scrap("y".into())];
    raw.ask(Request::Transaction { verdicts: vec![(delivered[0].0.clone(), Verdict::Ack)], sends });
    raw.tell(Request::Discard(1));
    raw.ask(Request::Upload { upload: 2, size: Some(1), index: 0, data: "x".into() });
    raw.tell(Request::Discard(2));
    raw.tell(Request::Hurry);
    raw.tell(Request::ActFor(Grant { who: "token kiosk".into(), limit: None }));
    raw.ask(Request::Status);

    for command in ["send scrap@any x", "send scrap@nowhere x"] {
        let id = hq.ok(command);
        hq.ok(&format!("cancel {id}"));
    }
    hq.send_file("scrap-files", "scrap", &[0; 70_000]);
    hq.recv_file("scrap-files", &[0; 70_000]);
    run(hq, &["subscription add scrap --queue scrap", "subscription remove scrap --queue scrap"]);
    run(hq, &["queue delete scrap", "queue delete scrap-files", "dead retry --all", "dead purge --all"]);
    run(hq, &["replies forget --all", "outbox redirect nowhere hq", "reload"]);
}

fn cross_the_link(hq: &Site, shop: &Site) {
    shop.wait_for_path(&["hq"]);
    hq.ok("subscription add prices.# --queue prices");
    [hq, shop].into_iter().for_each(|site| site.wait_to_know(2, "subscriptions"));
    let order = "--header customer=17 --order-key c17 --priority high --event-time 2026-01-31T06:00:00Z";
    shop.ok(&format!("send orders@hq two-crates {order} --ttl {LONG} --ack delivered"));
    shop.ok(&format!("send orders@hq three-crates {order} --ack delivered"));
    shop.command("send photos@hq").stdin(super::photo()).ok();
    shop.send_file("reports@hq", "report.txt", &[b'r'; 70_000]);
    run(shop, &["send ticks@hq tick --qos best-effort", "publish prices.milk 21 --retain"]);
    let call = hq.ok("call stock@any crates --async --qos gold --ack delivered");
    shop.ok("serve stock --timeout 0s -- tr a-z A-Z");
    hq.wait_for_trace(&call, "replied", "hq");
    hq.command("poll").arg(hq.ok("call stock@shop unanswered --async --ack delivered")).run();
    shop.settle();

    // The third is refused until the first has gone.
    shop.ok("send narrow@hq first --ack delivered");
    shop.ok("send narrow@hq second --ack copied");
    let third = shop.ok(&format!("send narrow@hq third --ttl {LONG}"));
    wait_until("it is refused", || shop.ok(&format!("trace {third}")).contains("room"));
    hq.ok("recv narrow");
    hq.wait_for_ready("narrow", 1);
    hq.wait_for_count("arriving", 1);

    shop.ok(&format!("send parcels@depot in-transit --ttl {LONG}"));
    hq.wait_for_count("in_transit", 1);
    hq.command("sites --health").run();
    hq.command("doctor").run();
    run(hq, &["ping shop", "routes", "links"]);
    shop.command("export --for hq").arg(shop.scratch("stick")).ok();
    hq.command("import").arg(shop.scratch("stick")).run();
    hq.command("export --for shop").arg(hq.scratch("stick")).ok();
}

fn leave_at_home(hq: &Site) {
    run(hq, &["send log one", "send log two", "recv log --group audit", "recv log --peek --offset start"]);
    hq.ok(&format!("send reminders later --delay {LONG}"));
    let next_year = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(365 * 24);
    hq.ok(&format!("send reminders next-year --at {next_year}"));
    run(hq, &["send jobs leased", "recv jobs --lease 7d"]);
    hq.ok("send labels print-a-label-for-each-of-the-shelves --dedup-id shelves --header copies=2 --priority low");
    let id = hq.ok("send broken nonsense");
    hq.command("serve broken --timeout 0s -- sh -c").arg("exit 65").ok();
    run(
        hq,
        &["dead list", &format!("dead show {id}"), "list set north oslo bergen", "list show", "replies list"],
    );
    // The queue has room for one of the two values, and is owed the other.
    run(hq, &["publish weather.bergen rain --retain", "publish weather.oslo snow --retain"]);
    run(hq, &["subscription add weather.* --queue weather", "retained #"]);
}

fn leave_for_others(hq: &Site) {
    let id = hq.ok("send notices@shop,depot for-both");
    hq.ok(&format!("trace {id}"));
    hq.ok(&format!("publish news.today calm --retain --supersede --ttl {LONG}"));
    hq.ok("call prices@shop how-much --async --order-key c17");
    hq.send_file("surveys@shop", "survey.bin", &vec![0; SURVEY]);
}

/// Leaves one upload open, and kills the agent while it deletes another, which takes it two commits.
fn leave_uploads(hq: &mut Site) {
    const GARBAGE: u8 = 32;
    wait_until("the agent is caught between the two", || {
        hq.start();
        let mut raw = Connection::greeted(hq);
        let parts = || [(0, 0)].into_iter().chain((0..1030).map(|index| (1, index)));
        for chunk in Vec::from_iter(parts()).chunks(100) {
            for &(upload, index) in chunk {
                raw.tell(Request::Upload { upload, size: None, index, data: "x".into() });
            }
            chunk.iter().for_each(|_| drop(raw.read()));
        }
        raw.tell(Request::Discard(1));
        raw.ask(Request::Tend(Tend::Drain(false)));
        hq.kill();
        tables(hq).contains(&GARBAGE)
    });
}

/// For each kind of frame the longest that fit in a few kilobytes, one of each length; or else the shortest. The
/// variant `nested` has kinds of its own.
fn some_of_each(heard: &Heard, nested: Option<u8>) -> Vec<Vec<u8>> {
    let mut kinds = BTreeMap::<_, BTreeMap<_, _>>::new();
    for frame in heard.lock().unwrap().iter() {
        let (_, rest) = wire::decode_first::<RequestId>(frame).unwrap();
        let kind = rest[..1 + usize::from(Some(rest[0]) == nested)].to_vec();
        kinds.entry(kind).or_default().entry(Reverse(frame.len())).or_insert(frame.clone());
    }
    let choose = |frames: BTreeMap<_, Vec<u8>>| {
        let (shortest, mut left) = (frames.values().last().cloned(), 4096_usize);
        let fits = |frame: &Vec<u8>| left.checked_sub(frame.len()).map(|rest| left = rest).is_some();
        let chosen = Vec::from_iter(frames.into_values().filter(fits));
        if chosen.is_empty() { Vec::from_iter(shortest) } else { chosen }
    };
    kinds.into_values().flat_map(choose).collect()
}
