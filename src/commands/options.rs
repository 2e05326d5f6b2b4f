//! The flags by which `send`, `publish` and `call` say what a message needs.

use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};
use waypost_mcl::{Ack, Due, Invalid, Options, Priority, Qos, SiteName};

use super::connection::duration;

#[derive(clap::Args)]
pub(super) struct Needs {
    /// very-low, low, normal, high or very-high [default: a rule's or contract's, else normal]
    #[arg(long)]
    priority: Option<Priority>,
    /// best-effort, assured, or the name of a contract in the site's config [default: a rule's, else assured]
    #[arg(long)]
    qos: Option<Qos>,
    /// Return once it is stored (on this site's disk), copied (on a second site's) or delivered (in its queue)
    #[arg(long, value_name = "LEVEL", value_parser = ack_level, default_value = "stored")]
    pub(super) ack: Ack,
    /// Let no consumer start on it once it is this old; it becomes a dead letter
    #[arg(long, value_name = "D", value_parser = duration)]
    ttl: Option<Duration>,
    /// Hide it in its queue until it is this old
    #[arg(long, value_name = "D", value_parser = duration)]
    delay: Option<Duration>,
    /// Hide it in its queue until then: 2030-01-31T06:00:00Z, or '2030-01-31 06:00' in this machine's time zone
    #[arg(long, value_name = "TIME", value_parser = time_since_1970, conflicts_with = "delay")]
    at: Option<Duration>,
    /// When the thing that it tells of happened; written as for --at
    #[arg(long, value_name = "TIME", value_parser = date)]
    pub(super) event_time: Option<SystemTime>,
    /// Messages with one key keep their order whatever their priority, and are worked on one at a time
    #[arg(long, value_name = "K")]
    order_key: Option<String>,
    /// Sent again within a week, it is not stored twice; with --lines each has ID:LINE, so that a rerun resumes
    #[arg(long, value_name = "ID", value_parser = dedup_id)]
    pub(super) dedup_id: Option<String>,
    /// Pass these sites, in this order, by any path between them
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    via: Vec<SiteName>,
    /// Never pass these sites
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    avoid: Vec<SiteName>,
    /// Wait for a path of at most this many links
    #[arg(long, value_name = "N")]
    max_hops: Option<u8>,
    /// Refuse a site that is not on the map, where the message would otherwise wait for it
    #[arg(long)]
    strict: bool,
}

impl Needs {
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        options.priority = self.priority;
        options.qos.clone_from(&self.qos);
        options.ttl = self.ttl;
        options.due = self.delay.map(Due::After).or(self.at.map(Due::At));
        options.order_key.clone_from(&self.order_key);
        options.route.via.clone_from(&self.via);
        options.route.avoid.clone_from(&self.avoid);
        options.route.max_hops = self.max_hops;
        options.strict = self.strict;
        options
    }
}

fn ack_level(text: &str) -> Result<Ack, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "stored" => Ok(Ack::Stored),
        "copied" => Ok(Ack::Copied),
        "delivered" => Ok(Ack::Delivered),
        _ => Err("use stored, copied or delivered"),
    }
}

fn dedup_id(text: &str) -> Result<String, Invalid> {
    waypost_mcl::check_key(text).map(|()| text.to_owned())
}

pub(super) fn date(text: &str) -> Result<SystemTime, String> {
    time_since_1970(text).map(|time| SystemTime::UNIX_EPOCH + time)
}

pub(super) fn time_since_1970(text: &str) -> Result<Duration, String> {
    let time = moment(text.trim(), TimeZone::try_system)?;
    time.as_duration().try_into().map_err(|_| "it is before 1970; check the year".to_owned())
}

/// Reads a time with an offset or a zone of its own, or else one in the `local` zone.
fn moment(text: &str, local: impl FnOnce() -> Result<TimeZone, jiff::Error>) -> Result<Timestamp, String> {
    const REMEDY: &str = "write it with its offset, as 2030-01-31T06:00:00+01:00";
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    // A date and time would parse too, and its zone be passed over.
    if text.contains('[') {
        return text
            .parse()
            .map(|time: ZonedDateTime| time.timestamp())
            .map_err(|cause| format!("{cause}; {REMEDY}"));
    }
    let time: civil::DateTime =
        text.parse().map_err(|_| format!("not a date and time; {REMEDY}, or as '2030-01-31 06:00'"))?;
    let zone = local().map_err(|_| format!("this machine's time zone is unknown; {REMEDY}"))?;
    let exact = zone.to_ambiguous_timestamp(time).unambiguous();
    exact.map_err(|_| format!("the clocks here skip that time, or show it twice; {REMEDY}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_local_unless_it_says_otherwise_and_is_never_guessed() {
        let in_oslo = |text| moment(text, || TimeZone::get("Europe/Oslo")).map(|time| time.to_string());
        for text in [
            "2030-01-31T05:00:00Z",
            "2030-01-31 00:00:00-05:00",
            "2030-01-31 06:00",
            "2030-01-31t06:00:00",
            "2030-01-31T14:00[Asia/Tokyo]",
        ] {
            assert_eq!(in_oslo(text).as_deref(), Ok("2030-01-31T05:00:00Z"), "{text}");
        }
        for text in ["2030-03-31 02:30", "2030-10-27 02:30", "2030-01-31T14:00[Mars]", "06:00", "soon", ""] {
            assert!(in_oslo(text).is_err(), "{text}");
        }
    }
}
