//! Generates the fixtures by running real agents. `tests/fixtures/README.md` says when and how to run it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use waypost_mcl::access::Grant;
use waypost_mcl::protocol::{Admin, Answer, Batch, DoorTransaction, Request, RequestId, Verdict, View};
use waypost_mcl::{Address, Content, LargeBody, MessageId, Options, wire};

use super::recording::{Connection, Recording, record_clients, record_link, write_frames};
use super::{SURVEY, Version, credentials_for, invited, office, remove_incidental_files};
use crate::harness::{Mesh, Port, Site, wait_until, waypost};

/// A duration that never elapses in a test, because an agent counts at most two years of downtime.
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

/// The rest of the shop's config. The link's rate is low enough for parcels to be sent in pieces.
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
#[ignore = "it writes the fixtures"]
fn generate_fixtures() {
    let folder = Version::NEWEST.made();
    generate(&folder).unwrap_or_else(|error| panic!("cannot make {folder:?}: {error}"));
}

#[test]
fn existing_fixtures_are_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(generate(folder.path()).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

fn generate(fixtures: &Path) -> io::Result<()> {
    fs::create_dir(fixtures)?;
    let config = waypost("check --json").arg(Version::NEWEST.config()).ok();
    fs::write(fixtures.join("config.json"), config)?;
    office::generate(&fixtures.join("office"));

    let (mut mesh, between) = (Mesh::new(), Port::reserve());
    let mut hq = mesh.found("hq");
    hq.configure(HQ);
    for name in ["shop", "depot"] {
        hq.command(&format!("invite {name} --peer hq.example.com:7400 --out"))
            .arg(fixtures.join(format!("{name}.invite")))
            .ok();
    }
    let client = "invite till --client --send sales --recv prices --peer hq.example.com:7400 --out";
    hq.command(client).arg(fixtures.join("till.client")).ok();
    hq.ok("token create kiosk --send sales");
    let mut shop = invited(fixtures, &mesh, "shop", between.address());
    fs::write(shop.dir.join("waypost.toml"), format!("listen = '{}'\ndefault_route = 'hq'", shop.address()))?;
    shop.start();
    leave_message_from_revoked_site(&mesh, &hq, &shop);

    hq.start();
    let [requests, answers] = record_clients(&hq);
    record_other_requests(&hq);
    record_requests_of_version_2(&hq);
    // An agent says this only to a consumer that has been silent for seconds.
    answers.lock().unwrap().push(wire::encode(&(RequestId(1), Answer::Reset)).into());
    let [dialler, listener] = record_link(&shop, between.address(), &hq);
    shop.configure(&format!("[[peer]]\naddress = '{}'\n{SHOP}", between.address()));
    shop.ok("reload");
    exercise_link(&hq, &shop);
    hq.ok("link pause line");
    wait_until("the link is down", || hq.live_path("shop").is_none());
    leave_local_state(&hq);
    waypost("send sales receipt-1 --agent").arg(credentials_for(fixtures, &hq)).ok();
    shop.ok("send mail@hq by-stick");
    shop.command("export --for hq").arg(fixtures.join("shop.stick")).ok();
    leave_outbox_messages(&hq);
    let mut uploader = Connection::open_with_hello(&hq);
    uploader.request(Request::Upload { upload: 0, size: None, index: 0, data: "x".into() });
    // This request waits for a commit, which includes the open upload.
    uploader.request(Request::Admin(Admin::Drain(false)));
    hq.kill();

    write_frames(&fixtures.join("dialler.frames"), &dialler.lock().unwrap());
    write_frames(&fixtures.join("listener.frames"), &listener.lock().unwrap());
    write_frames(&fixtures.join("requests.frames"), &sample_each_kind(&requests, Some(23)));
    write_frames(&fixtures.join("answers.frames"), &sample_each_kind(&answers, None));
    fs::write(hq.dir.join("waypost.toml"), HQ)?;
    hq.command("backup").arg(fixtures.join("hq.backup")).ok();
    // A restored store has no free pages, so it makes the smallest fixture.
    waypost("restore").arg(fixtures.join("hq.backup")).arg("--dir").arg(fixtures.join("hq")).ok();
    waypost("token resume --all --dir").arg(fixtures.join("hq")).ok();
    remove_incidental_files(&fixtures.join("hq"));
    Ok(())
}

fn run(site: &Site, commands: &[&str]) {
    commands.iter().for_each(|command| drop(site.ok(command)));
}

/// Leaves a message in transit at the shop, and then revokes the key of its origin.
fn leave_message_from_revoked_site(mesh: &Mesh, hq: &Site, shop: &Site) {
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

/// Makes the requests that are needed only for the recording, and that leave nothing in the store.
fn record_other_requests(hq: &Site) {
    let mut raw = Connection::open_with_hello(hq);
    raw.request(Request::Admin(Admin::Drain(true)));
    hq.command("send scrap x").fails(5, "drained");
    raw.request(Request::Admin(Admin::Drain(false)));
    let mut two_bodies = Content::from("x");
    two_bodies.large = Some(LargeBody { size: 1, hash: [0; 32], parts: 1, handle: 0 }.into());
    raw.send(Request::Send(scrap(two_bodies)));
    raw.read();
    raw.request(Request::Admin(Admin::OpenQueue { queue: "scrap".parse().unwrap(), offset: None }));
    raw.request(Request::Admin(Admin::Enrol(Vec::new())));
    raw.request(Request::Admin(Admin::Membership));
    raw.request(Request::Admin(Admin::Backup(0)));

    hq.ok("send scrap x");
    let (queue, holding, view) = ("scrap".parse().unwrap(), Vec::new(), View::default());
    raw.send(Request::Consume { queue, lease: None, holding, view });
    raw.send_with_last_id(Request::Credit { messages: 1, bytes: 100 });
    let Answer::Delivered(delivered) = raw.read() else { panic!("nothing was delivered") };
    raw.send_with_last_id(Request::Pause);
    raw.read();
    raw.request(Request::Admin(Admin::ShowLeased(delivered[0].0.clone())));
    let sends = vec![scrap("y".into())];
    raw.request(Request::Transaction { verdicts: vec![(delivered[0].0.clone(), Verdict::Ack)], sends });
    raw.send(Request::Discard(1));
    raw.request(Request::Upload { upload: 2, size: Some(1), index: 0, data: "x".into() });
    raw.send(Request::Discard(2));
    raw.send(Request::Hurry);
    raw.send(Request::ActFor(Grant { who: "token kiosk".into(), limit: None }));
    raw.request(Request::Status);

    for command in ["send scrap@any x", "send scrap@nowhere x"] {
        let id = hq.ok(command);
        hq.ok(&format!("cancel {id}"));
    }
    hq.send_file("scrap-files", "scrap", &vec![0; SURVEY]);
    hq.recv_file("scrap-files", &vec![0; SURVEY]);
    run(hq, &["subscription add scrap --queue scrap", "subscription remove scrap --queue scrap"]);
    run(hq, &["queue delete scrap", "queue delete scrap-files", "dead retry --all", "dead purge --all"]);
    run(hq, &["replies forget --all", "outbox redirect nowhere hq", "reload"]);
}

/// Makes the requests that version 2 has added, and that nothing else here makes.
fn record_requests_of_version_2(hq: &Site) {
    let copy = (hq.ok("send scrap x").parse::<MessageId>().unwrap(), "scrap@hq".parse::<Address>().unwrap());
    let mut consumer = Connection::open_with_hello(hq);
    let (queue, holding, view) = ("scrap".parse().unwrap(), Vec::new(), View::default());
    hq.ok("send scrap y");
    consumer.send(Request::Consume { queue, lease: None, holding, view });
    consumer.send_with_last_id(Request::Prefetch { messages: 2, bytes: 1000 });
    while !matches!(consumer.read(), Answer::Offered(_)) {}
    consumer.send_with_last_id(Request::Claim(1));
    while !matches!(consumer.read(), Answer::Claimed(_)) {}
    hq.ok("queue delete scrap");

    let mut raw = Connection::open_with_hello(hq);
    let door_rows = Admin::DoorRows { prefix: "scrap".into(), after: None };
    let copies = [Admin::RetryDeadCopies(vec![copy.clone()]), Admin::PurgeDeadCopies(vec![copy.clone()])];
    let lists = [Admin::KnownSites, Admin::Members, Admin::Appointment, Admin::Survey, door_rows];
    for request in lists
        .into_iter()
        .chain(copies)
        .chain([Admin::ForgetLosses, Admin::ShowDeadCopy(copy.0.clone(), copy.1)])
    {
        raw.send(Request::Admin(request));
        raw.read();
    }
    let (verdicts, sends) = Default::default();
    let transaction = DoorTransaction { sender: None, verdicts, sends, rows: vec![("scrap".into(), None)] };
    raw.request(Request::DoorTransaction(transaction.into()));
    for unanswered in
        [Request::Resume, Request::Waiting, Request::GotOutcome(copy.0), Request::Administer("owner".into())]
    {
        raw.send(unanswered);
    }
    raw.request(Request::Status);
}

/// Sends every kind of frame over the link between the sites.
fn exercise_link(hq: &Site, shop: &Site) {
    shop.wait_for_path(&["hq"]);
    hq.ok("subscription add prices.# --queue prices");
    [hq, shop].into_iter().for_each(|site| site.wait_for_advertised(2, "subscriptions"));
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
    shop.wait_for_empty_outbox();

    // The third message is refused until the first has been received.
    shop.ok("send narrow@hq first --ack delivered");
    shop.ok("send narrow@hq second --ack copied");
    let third = shop.ok(&format!("send narrow@hq third --ttl {LONG}"));
    wait_until("the third message is refused", || shop.ok(&format!("trace {third}")).contains("space"));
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

/// Stores hq's local state: a stream, delayed and leased messages, a dedup record, a dead letter and retained values.
fn leave_local_state(hq: &Site) {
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
    // The queue has space for only one of the two retained values, so the other stays pending.
    run(hq, &["publish weather.bergen rain --retain", "publish weather.oslo snow --retain"]);
    run(hq, &["subscription add weather.* --queue weather", "retained #"]);
}

/// Leaves messages for other sites in hq's outbox.
fn leave_outbox_messages(hq: &Site) {
    let id = hq.ok("send notices@shop,depot for-both");
    hq.ok(&format!("trace {id}"));
    hq.ok(&format!("publish news.today calm --retain --supersede --ttl {LONG}"));
    hq.ok("call prices@shop how-much --async --order-key c17");
    hq.send_file("surveys@shop", "survey.bin", &vec![0; SURVEY]);
}

/// Picks a sample of each kind of frame: the longest frames that together fit in 4 KiB, one of each length, or the
/// shortest frame if none fits. Each inner variant of the variant `nested` counts as a kind of its own.
fn sample_each_kind(recording: &Recording, nested: Option<u8>) -> Vec<Vec<u8>> {
    let mut kinds = BTreeMap::<_, BTreeMap<_, _>>::new();
    for frame in recording.lock().unwrap().iter() {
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
