//! Tests that exceeding each limit gives a clear error. The processes run under `ulimit`, so a missing limit fails the
//! test instead of exhausting the machine.

use std::fs;
use std::io::{BufReader, BufWriter, Read, Write};

use waypost_mcl::protocol::{Admin, Answer, Batch, Request, RequestId, View};
use waypost_mcl::{Content, Options, Subscription, wire};

use crate::harness::{Invocation, Mesh, Site, random_bytes};
use crate::resources::{connect, frame, hello, start_limited};

/// Arguments for the shell's `ulimit`: 512 MiB of memory, and one minute of CPU time.
const ULIMITS: &str = "-d 524288 && ulimit -t 60";

#[track_caller]
fn assert_refused(site: &Site, arguments: &str, fragment: &str) {
    let script = format!("ulimit {ULIMITS} && exec \"$0\" \"$@\"");
    let shell = Invocation::of("sh").args(["-c", &script, env!("CARGO_BIN_EXE_waypost"), "--dir"]);
    let ended = shell.arg(&site.dir).args(arguments.split(' ')).run();
    assert!(
        matches!(ended.status, Some(1..=9)) && ended.stderr.contains(fragment),
        "{fragment}: {}",
        ended.stderr
    );
}

fn many(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

#[test]
fn command_over_a_limit_is_refused_and_stores_nothing() {
    let (site, long) = (Mesh::single(), |length| "x".repeat(length));
    let sites = |count| many(count, |it| format!("s{it},")).trim_end_matches(',').to_owned();
    for (arguments, fragment) in [
        (format!("send {} m", long(129)), "128 or fewer"),
        (format!("send q@{} m", long(64)), "63 or fewer"),
        (format!("recv q --group {}", long(64)), "63 or fewer"),
        (format!("send q m --dedup-id {}", long(257)), "256 bytes"),
        (format!("send q@far m --via {}", sites(17)), "16 sites"),
        (format!("send q@far m --avoid {}", sites(17)), "16 sites"),
        (format!("send q@{} m", sites(4097)), "4096 sites"),
        (format!("publish {} m", long(1025)), "1024 bytes"),
        (format!("token create till{}", many(33, |it| format!(" --send q{it}"))), "32 patterns"),
        ("check /dev/zero".into(), "16777216 bytes"),
    ] {
        assert_refused(&site, &arguments, fragment);
    }
    assert_eq!((site.count("outbox"), site.ready("q")), (0, 0));
}

#[test]
fn config_over_a_limit_is_refused() {
    let site = Mesh::new().blank("unused");
    let trigger = |queue| format!("[[trigger]]\nqueue = 'q{queue}'\ncommand = ['tr']\n");
    let contract = |it| format!("[contract.c{it}]\nexpected = '1s'\nmaximum = '5s'\n");
    let peer = "[[peer]]\naddress = '127.0.0.1:1'\n";
    for (text, fragment) in [
        (many(1001, |it| format!("[queue.'q{it}*']\nmax_messages = 1\n")), "1000 queue patterns"),
        (many(1001, |it| format!("[topic.t{it}]\nallow_to = ['a']\n")), "1000 [topic.PATTERN] tables"),
        (many(257, trigger), "256 [[trigger]] tables"),
        (trigger(0) + "workers = 257", "256 workers"),
        (
            many(18, |it| contract(it) + &format!("fallback = 'c{}'\n", it + 1)) + &contract(18),
            "16 fallbacks",
        ),
        (format!("{peer}keepalive = '61m'"), "1h"),
        (format!("{peer}windows = [{}]", "'01:00-02:00',".repeat(65)), "64 windows"),
    ] {
        fs::write(site.scratch("toml"), text).unwrap();
        assert_refused(&site, &format!("check {}", site.scratch("toml").display()), fragment);
    }
}

/// Sends `count` requests on one connection. Returns the id of the first that is refused, and the reason.
fn first_refusal(site: &Site, count: u64, request: &(dyn Fn(u64) -> Request + Sync)) -> (u64, String) {
    let stream = connect(site);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut frames = [hello()].into_iter().chain((1..=count).map(|id| frame(id, request(id))));
            let mut writer = BufWriter::new(&stream);
            let last = frame(u64::MAX, Request::Admin(Admin::Lists));
            frames
                .try_for_each(|frame| writer.write_all(&frame))
                .and_then(|()| writer.write_all(&last))
                .unwrap();
        });
        let (mut reader, mut first) = (BufReader::new(&stream), None);
        loop {
            let mut length = [0; 4];
            reader.read_exact(&mut length).unwrap();
            let mut answer = vec![0; u32::from_be_bytes(length) as usize];
            reader.read_exact(&mut answer).unwrap();
            match wire::decode(&answer).unwrap() {
                (RequestId(u64::MAX), _) => return first.expect("no request was refused"),
                (RequestId(id), Answer::Refused(why)) => first = first.or(Some((id, why.to_string()))),
                _ => {}
            }
        }
    })
}

#[test]
fn client_over_a_limit_is_refused_and_the_agent_keeps_serving() {
    let site = Mesh::new().found("solo");
    site.set("max_bytes = '1MiB'");
    site.configure("[queue.log]\nretention = '1h'");
    let _agent = start_limited(&site, ULIMITS);
    let body = Content::new(random_bytes(1, 1 << 20));
    let consume = |queue| Request::Consume { queue, lease: None, holding: Vec::new(), view: View::default() };
    let group = |id| "log".parse::<waypost_mcl::QueueName>().unwrap().with_group(&format!("g{id}")).unwrap();
    let list = |id| Admin::SetList(format!("l{id}").parse().unwrap(), vec!["far".parse().unwrap()]);
    let filter = |id| Some(format!("origin = '{id:04000}'"));
    let subscription = |id| Subscription::new("q".parse().unwrap(), "t".parse().unwrap(), filter(id));
    let send = |id| {
        let (to, options) = (format!("q{id}@far").parse().unwrap(), Options::default());
        Request::Send(Batch {
            to,
            options,
            pipeline: None,
            messages: vec![body.clone()],
            dedup_ids: Vec::new(),
        })
    };
    let floods: [(_, &(dyn Fn(u64) -> Request + Sync), _, _); 6] = [
        (101, &|id| Request::Admin(list(id)), 101, "100 lists"),
        (1001, &|id| consume(group(id)), 1001, "1000 groups"),
        (16_385, &|_| consume("q".parse().unwrap()), 16_385, "too many requests"),
        (4200, &|id| Request::Admin(Admin::Subscribe(subscription(id))), 4166, "16 MiB"),
        (4097, &|upload| Request::Upload { upload, size: None, index: 0, data: "x".into() }, 4097, "uploads"),
        // The sends add up to more than the agent's memory. The first is stored, 31 wait, and the 33rd is refused.
        (600, &send, 33, "is full"),
    ];
    for (count, request, refused, fragment) in floods {
        let (id, why) = first_refusal(&site, count, request);
        assert!(id == refused && why.contains(fragment), "{fragment}: request {id} was refused: {why}");
    }
    site.ok("send orders crates");
    assert_eq!(site.ok("recv orders"), "crates");
}
