//! The delivery options shared by `send`, `publish` and `call`: priority, quality of service, timing and routing.

use std::time::{Duration, SystemTime};

use waypost_config::units::duration;
use waypost_doors::parse::{date, dedup_id, time_since_1970};
use waypost_mcl::{Ack, Due, Options, Priority, Qos, SiteName};

#[derive(clap::Args)]
pub(super) struct DeliveryOptions {
    /// very-low, low, normal, high or very-high [default: set by a matching rule or contract, else normal]
    #[arg(long)]
    priority: Option<Priority>,
    /// best-effort, assured, or the name of a contract in the site's config [default: set by a matching rule, else
    /// assured]
    #[arg(long)]
    qos: Option<Qos>,
    /// Wait until the message is stored (on this site's disk), copied (on a second site's disk too) or delivered (in
    /// its queue)
    #[arg(long, value_name = "LEVEL", default_value = "stored")]
    pub(super) ack: Ack,
    /// Time to live: if no consumer has started on the message by this age, it becomes a dead letter
    #[arg(long, value_name = "D", value_parser = duration)]
    ttl: Option<Duration>,
    /// Hide the message from consumers until it is this old
    #[arg(long, value_name = "D", value_parser = duration)]
    delay: Option<Duration>,
    /// Hide the message from consumers until this time: 2030-01-31T06:00:00Z, or '2030-01-31 06:00' in local time
    #[arg(long, value_name = "TIME", value_parser = time_since_1970, conflicts_with = "delay")]
    at: Option<Duration>,
    /// When the event that the message describes happened, in the same format as --at
    #[arg(long, value_name = "TIME", value_parser = date)]
    pub(super) event_time: Option<SystemTime>,
    /// Messages with the same key are delivered in order, one at a time, whatever their priorities
    #[arg(long, value_name = "K")]
    order_key: Option<String>,
    /// Store the message only once, even if it is sent again with this id within a week. With --lines, each line's id
    /// is ID:LINE, so a rerun skips the lines already stored
    #[arg(long, value_name = "ID", value_parser = dedup_id)]
    pub(super) dedup_id: Option<String>,
    /// Route the message through these sites, in this order
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    via: Vec<SiteName>,
    /// Never route the message through these sites
    #[arg(long, value_name = "SITE,...", value_delimiter = ',')]
    avoid: Vec<SiteName>,
    /// Use only paths of at most this many links, and wait until there is one
    #[arg(long, value_name = "N")]
    max_hops: Option<u8>,
    /// Refuse the message if its destination is not on this site's map, or if no queue would get it
    #[arg(long)]
    strict: bool,
}

impl DeliveryOptions {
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
