//! Measures the cost of matching a publication against 100 subscriptions and against 10,000. In both cases exactly one
//! subscription matches.
//!
//! Run it with `cargo run --release --example matching`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use waypost_config::filter::{Filter, Index, Subject};
use waypost_mcl::{Content, Priority, SiteName, Topic};

const SIZES: [usize; 2] = [100, 10_000];
const PUBLICATIONS: usize = 100;
const ROUNDS: usize = 200;

/// Makes the pattern and the filter of subscription `n`. Each publication matches one subscription.
type Subscription = fn(usize) -> (String, Option<String>);

const CASES: [(&str, Subscription); 9] = [
    ("prices.shop-N.*", |n| (format!("prices.shop-{n}.*"), None)),
    ("header.shop = 'shop-N'", |n| on_prices(format!("header.shop = 'shop-{n}'"))),
    ("body.id IN (N, -N) AND body.price > 1", |n| {
        on_prices(format!("body.id IN ({n}, -{n}) AND body.price > 1"))
    }),
    ("body.kind = 'milk' AND body.id = N", |n| on_prices(format!("body.kind = 'milk' AND body.id = {n}"))),
    ("body.row = R AND body.column = C", |n| {
        on_prices(format!("body.row = {} AND body.column = {}", n / 100, n % 100))
    }),
    ("body.id BETWEEN N AND N", |n| on_prices(format!("body.id BETWEEN {n} AND {n}"))),
    ("body.id > N - 1 AND body.id <= N", |n| on_prices(format!("body.id > {n} - 1 AND body.id <= {n}"))),
    ("header.time BETWEEN 'T' AND 'TZ'", |n| {
        on_prices(format!("header.time BETWEEN '{0}' AND '{0}Z'", time(n)))
    }),
    // Every price is 2.5, so only the first of these subscriptions matches.
    ("body.price > N + 2", |n| on_prices(format!("body.price > {n} + 2"))),
];

fn on_prices(filter: String) -> (String, Option<String>) {
    ("prices.#".into(), Some(filter))
}

fn time(n: usize) -> String {
    format!("2026-01-01T00:00:00.{n:06}")
}

fn publication(n: usize) -> (Topic, Content) {
    let body = format!(r#"{{"kind":"milk","id":{n},"row":{},"column":{},"price":2.5}}"#, n / 100, n % 100);
    let topic = format!("prices.shop-{n}.milk").parse().unwrap();
    (topic, Content::new(body).with_header("shop", format!("shop-{n}")).with_header("time", time(n)))
}

struct Fleet {
    index: Index<usize>,
    /// Publications spread evenly over the subscriptions. The step is odd so that their `column` values differ.
    publications: Vec<(Topic, Content)>,
}

impl Fleet {
    fn new(size: usize, subscription: Subscription) -> Self {
        let mut index = Index::default();
        for n in 0..size {
            let (pattern, filter) = subscription(n);
            let filter = filter.map(|filter| filter.parse::<Filter>().unwrap());
            index.insert(&pattern.parse().unwrap(), filter.as_ref(), n);
        }
        Self { index, publications: (0..size).step_by((size / PUBLICATIONS) | 1).map(publication).collect() }
    }

    /// The mean time of one match, including the time to parse the body.
    #[expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]
    fn time(&self, origin: &SiteName) -> Duration {
        let start = Instant::now();
        for (topic, content) in &self.publications {
            let subject = Subject::new(black_box(content), Priority::Normal, origin, Some(topic));
            assert_eq!(self.index.matches(topic, &subject).len(), 1);
        }
        start.elapsed() / self.publications.len() as u32
    }
}

fn main() {
    let origin = "hq".parse().unwrap();
    println!("{:<40}{:>10}{:>10}{:>8}", "subscriptions", SIZES[0], SIZES[1], "ratio");
    for (name, subscription) in CASES {
        let fleets = SIZES.map(|size| Fleet::new(size, subscription));
        // Alternate between the sizes, so that a busy moment on the machine affects both equally.
        let mut rounds = [const { Vec::new() }; 2];
        while rounds[1].len() < ROUNDS && rounds[1].iter().sum::<Duration>() < Duration::from_millis(10) {
            for (times, fleet) in rounds.iter_mut().zip(&fleets) {
                times.push(fleet.time(&origin));
            }
        }
        let [few, many] = rounds.map(|mut times| {
            times.sort();
            times[times.len() / 2]
        });
        println!("{name:<40}{few:>10.1?}{many:>10.1?}{:>8.2}", many.div_duration_f64(few));
    }
}
