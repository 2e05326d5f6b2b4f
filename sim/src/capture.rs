//! Writes a scenario of a live mesh, for `waypost sim capture`, from its map and from what its sites have measured.
//!
//! The scenario is for people to read and change. A comment beside each value says where it comes from, and every value that
//! nobody has measured is marked as a guess.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_mcl::health::{Fleet, FleetLink, FleetSite, LinkState};
use waypost_mcl::survey::{LinkHistory, LinkSurvey, Survey, TrafficCount};
use waypost_mcl::{Priority, SiteName};

use crate::input::limits::{BODY_BYTES, MESSAGES, OUTAGE, TRAFFIC_BYTES};
use crate::units;

/// How long the scenario runs, unless its traffic would then exceed a limit.
const LENGTH: Duration = Duration::from_hours(48);

/// The guesses for a link that has not been measured: 10 Mbit/s, and 10 ms.
const GUESSED_RATE: f64 = 1.25e6;
const GUESSED_DELAY: &str = "10ms";

/// The guess for the space of a site that has not answered.
const GUESSED_SPACE: &str = "64GiB";

/// With fewer outages than this, their mean length and interval count as guesses.
const ENOUGH_OUTAGES: u64 = 5;

/// The width to which a line is padded before its comment.
const COMMENT_COLUMN: usize = 36;

const HEADER: &str = "\
# To ask what would happen, add an event such as this one, and run `waypost sim run FILE --report FILE.html`:
#
#   [[event]]
#   at = \"1h\"
#   crash = \"SITE\"
#   for = \"1d\"
#
# Values that are marked as a guess were not measured; replace those that you know. Time 0 is a Monday at 00:00 UTC, and
# every site starts empty.";

/// A scenario, and the number of guesses in it.
#[derive(Default)]
pub struct Captured {
    /// The text of the scenario.
    pub text: String,
    /// How many of its values are guesses.
    pub guesses: usize,
}

/// The views of one link from its ends: the site that has measured it, and what it has measured.
type Views<'a> = Vec<(&'a SiteName, &'a LinkSurvey)>;

fn quoted(text: impl ToString) -> String {
    toml::Value::from(text.to_string()).to_string()
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    format!("[{}]", Vec::from_iter(items.into_iter().map(quoted)).join(", "))
}

/// A time as a scenario writes it, rounded to seconds unless it is short.
fn time(time: Duration) -> String {
    let millis = if time.as_secs() < 10 { time.as_millis() as u64 } else { time.as_secs() * 1000 };
    quoted(humantime::format_duration(Duration::from_millis(millis)))
}

impl Captured {
    /// Writes the scenario of the mesh on `map`. `surveys` has those of the sites that have answered.
    pub fn new(map: &Fleet, surveys: &[Survey]) -> Self {
        let sites = BTreeMap::from_iter(map.sites.iter().map(|site| (&site.site, site)));
        let surveys = BTreeMap::from_iter(surveys.iter().map(|survey| (&survey.site, survey)));
        let is_known = |link: &&FleetLink| link.ends.iter().all(|end| sites.contains_key(end));
        let links = Vec::from_iter(map.links.iter().filter(is_known));
        let traffic =
            surveys.values().flat_map(|survey| survey.traffic.iter().map(move |count| (*survey, count)));
        let is_counted = |(survey, count): &(&Survey, &TrafficCount)| {
            let ends = BTreeSet::from([&survey.site, &count.to]);
            count.messages > 0 && ends.iter().filter(|end| sites.contains_key(**end)).count() == 2
        };
        let traffic = Vec::from_iter(traffic.filter(is_counted));

        let mut captured = Self::default();
        let (asker, answers) = (&map.site, surveys.len());
        captured.line(format!(
            "# The mesh as {asker} saw it. Of {} sites, {answers} gave their measurements.",
            sites.len()
        ));
        captured.line(format!("#\n{HEADER}\n\nname = {}", quoted(format!("The mesh of {asker}"))));
        captured.until(&traffic);
        captured.line("\n[topology]\nsites = [");
        sites.keys().for_each(|site| captured.line(format!("  {},", quoted(site))));
        captured.line("]\nlinks = [");
        links.iter().for_each(|link| captured.line(format!("  {},", list(&link.ends))));
        captured.line("]\n\n[sites]");
        captured.guess("sync", quoted("1ms"), "the time for a disk commit is not measured");
        sites.values().for_each(|site| captured.site(site, surveys.get(&site.site).copied()));

        let mut views = BTreeMap::<_, Views<'_>>::new();
        for (site, link) in surveys.values().flat_map(|it| it.links.iter().map(move |link| (&it.site, link)))
        {
            views.entry([site.min(&link.site), site.max(&link.site)]).or_default().push((site, link));
        }
        for link in links {
            captured.link(link, views.remove(&link.ends.each_ref()).unwrap_or_default());
        }
        captured.line("\n# Replies count as messages. Traffic is spread at random, although the real one may come in bursts.");
        traffic.into_iter().for_each(|(survey, count)| captured.traffic(survey, count));
        captured
    }

    fn line(&mut self, text: impl AsRef<str>) {
        self.text.extend([text.as_ref(), "\n"]);
    }

    fn value(&mut self, key: &str, value: String, comment: impl AsRef<str>) {
        self.line(format!("{:COMMENT_COLUMN$} # {}", format!("{key} = {value}"), comment.as_ref()));
    }

    fn guess(&mut self, key: &str, value: String, why: impl AsRef<str>) {
        self.guesses += 1;
        self.value(key, value, format!("a guess: {}", why.as_ref()));
    }

    fn until(&mut self, traffic: &[(&Survey, &TrafficCount)]) {
        let longest = |limit: u64, amount: fn(&TrafficCount) -> u64| {
            let rate: f64 =
                traffic.iter().map(|(survey, count)| amount(count) as f64 / seconds(survey)).sum();
            Duration::try_from_secs_f64(0.9 * limit as f64 / rate).unwrap_or(Duration::MAX)
        };
        match longest(MESSAGES, |count| count.messages).min(longest(TRAFFIC_BYTES, |count| count.bytes)) {
            most if most < LENGTH => {
                self.value("until", time(most), "about the longest run with so much traffic")
            }
            _ => self.line(format!("until = {}", time(LENGTH))),
        }
    }

    fn site(&mut self, site: &FleetSite, survey: Option<&Survey>) {
        self.line(format!("\n[[site]]\nname = {}", quoted(&site.site)));
        if site.leaf {
            self.line("leaf = true");
        }
        match survey {
            Some(survey) => {
                let space = quoted(units::bytes(survey.space.max(1) as f64));
                self.value("max_bytes", space, "its max_bytes, or what its disk has room for");
            }
            None => self.guess(
                "max_bytes",
                quoted(GUESSED_SPACE),
                "the site gave no measurements, so its traffic is missing too",
            ),
        }
    }

    fn link(&mut self, link: &FleetLink, mut views: Views<'_>) {
        self.line(format!("\n[[link]]\nbetween = {}", list(&link.ends)));
        let names = BTreeSet::from_iter(views.iter().map(|(_, view)| &view.policy.name));
        if let Some(&(_, cheapest)) = views.iter().min_by_key(|(_, view)| view.cost) {
            if names.len() > 1 {
                self.line(format!(
                    "# These sites have {} links, and only the cheapest is simulated.",
                    names.len()
                ));
            }
            if cheapest.policy.budget.is_some() || cheapest.policy.min_priority > Priority::VeryLow {
                self.line("# The link's budget and min_priority are not simulated.");
            }
            views.retain(|(_, view)| view.policy.name == cheapest.policy.name);
            self.line(format!("cost = {}", cheapest.cost.max(1)));
        }
        match views.iter().filter_map(|(_, view)| view.path.round_trip).min() {
            Some(round_trip) => {
                let delay = format!("{:.2}ms", round_trip.as_secs_f64() * 1e3 / 2.0);
                self.value("delay", quoted(delay), "half of the shortest round trip");
            }
            None => self.guess("delay", quoted(GUESSED_DELAY), "no round trip has been measured"),
        }
        self.rate(&views);

        if let Some((_, view)) = views.iter().find(|(_, view)| !view.windows.is_empty()) {
            self.line(format!("windows = {}", list(&view.windows)));
        }
        // An end takes a pause or a closed window at the other end for an outage. So of two that have watched for about as long,
        // the one that has seen less downtime is right.
        let histories = || views.iter().map(|(_, view)| view.history).filter(|history| !history.up.is_zero());
        let longest = histories().map(|history| history.up).max().unwrap_or_default();
        match histories()
            .filter(|history| history.up >= longest - longest / 10)
            .min_by_key(|history| history.down)
        {
            Some(history) => self.outages(history),
            None if link.state == LinkState::Down => {
                self.line("\n[[event]]\nat = 0");
                self.guess("cut", list(&link.ends), "the link is down, and has not been seen up");
            }
            None => self.guess("outages.availability", "1".into(), "the link's history is not known"),
        }
    }

    /// A simulated link has one rate for both directions, so it gets the lowest that is known.
    fn rate(&mut self, views: &Views<'_>) {
        let measured = views.iter().filter_map(|(site, view)| {
            Some((view.path.capacity?, format!("measured from {site}, while the link was full")))
        });
        let limits = views
            .iter()
            .filter_map(|(_, view)| Some((view.policy.rate?.get(), "the link's rate limit".into())));
        match measured.chain(limits).min() {
            Some((rate, source)) => self.value("rate", quoted(units::rate(rate.max(1) as f64)), source),
            None => self.guess("rate", quoted(units::rate(GUESSED_RATE)), "the link has not been seen full"),
        }
    }

    fn outages(&mut self, LinkHistory { outages, up, down }: LinkHistory) {
        let watched = units::duration((up + down).as_secs_f64());
        if outages == 0 {
            return self.line(format!("# The link has had no outage in {watched}."));
        }
        let [up, down] = [up, down].map(|total| time(total.div_f64(outages as f64).max(OUTAGE)));
        let means = format!("{{ up = {up}, down = {down} }}");
        if outages < ENOUGH_OUTAGES {
            self.guess("outages", means, format!("the mean of only {outages} in {watched}"));
        } else {
            self.value("outages", means, format!("the mean of {outages} in {watched}"));
        }
    }

    fn traffic(&mut self, survey: &Survey, count: &TrafficCount) {
        self.line(format!("\n[[traffic]]\nfrom = {}\nto = {}", quoted(&survey.site), quoted(&count.to)));
        let each_second = count.messages as f64 / seconds(survey);
        let mut periods = [(1.0, "s"), (60.0, "min"), (3600.0, "h")].into_iter();
        let (length, unit) =
            periods.find(|(length, _)| each_second * length >= 1.0).unwrap_or((86_400.0, "d"));
        let counted = format!(
            "{} counted in {}",
            units::count(count.messages as f64),
            units::duration(seconds(survey))
        );
        self.value("rate", quoted(format!("{}/{unit}", units::rough(each_second * length))), counted);
        let size = (count.bytes / count.messages).clamp(*BODY_BYTES.start(), *BODY_BYTES.end());
        self.value(
            "size",
            size.to_string(),
            if count.is_large { "the mean" } else { "the mean, after compression" },
        );
        if count.priority != Priority::default() {
            self.line(format!("priority = {}", quoted(count.priority)));
        }
    }
}

/// The period that a survey's counts cover.
fn seconds(survey: &Survey) -> f64 {
    survey.period.as_secs_f64().max(1.0)
}
