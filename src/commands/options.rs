//! The flags by which `send`, `publish` and `call` say what a message needs.

use std::time::{Duration, SystemTime};

use waypost_config::units::duration;
use waypost_doors::words::{ack_level, date, dedup_id, time_since_1970};
use waypost_mcl::{Ack, Due, Options, Priority, Qos, SiteName};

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
    /// Refuse the message if its site is not on the map, or if no queue would get it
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
