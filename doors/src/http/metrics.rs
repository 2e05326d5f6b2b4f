//! The route `/metrics`, in Prometheus's text format. Each scrape queries the agent, so this module keeps no state.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fmt::{Display, Write};

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::health::{Checkup, Fleet, FleetSite, FleetTargets, LinkFigures, QueueFigures};
use waypost_mcl::{ContractStatus, Destination, QueueName, QueueStatus, SiteName, Status};

use super::query::{Parsed, Query, is_set};
use super::{ApiResult, Caller, Routes};

/// The most queues, and the most destinations, that get their own series. The fullest are chosen. Senders choose these
/// names, so without a limit they could overload the monitoring system.
const NAMED: usize = 1000;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(metrics))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Scope {
    /// Include the last known health of every site, and query the sites that are due for a refresh.
    #[param(value_type = Option<bool>)]
    fleet: Option<Parsed<bool>>,
}

/// Export this site's metrics for Prometheus
#[utoipa::path(
    get, path = "/metrics",
    params(Scope),
    responses((status = 200, description = "The metrics, as text", body = String, content_type = "text/plain")),
)]
async fn metrics(Caller(client): Caller, Query(scope): Query<Scope>) -> ApiResult<impl IntoResponse> {
    let (status, checkup) = (client.status().await?, client.checkup().await?);
    let mut page = Page::default();
    page.site(&status, &checkup);
    page.links(&checkup.links);
    page.queues(&status.queues, &checkup.queues);
    page.destinations(&status.destinations);
    page.contracts(&status.contracts);
    if is_set(&scope.fleet) {
        page.fleet(&client.fleet(FleetTargets::Due).await?);
    }
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0))
}

/// The labels of a series, already formatted.
#[derive(Default)]
struct Labels(String);

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = pairs.map(|(name, text)| format!("{name}=\"{}\"", escaped(text)));
    Labels(format!("{{{}}}", pairs.join(",")))
}

/// The largest [`NAMED`] items of `all`, by `size`.
fn largest<'a, T>(all: impl IntoIterator<Item = &'a T>, size: impl Fn(&T) -> u64) -> Vec<&'a T> {
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|it| Reverse(size(it)));
    all.truncate(NAMED);
    all
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Writes a metric. By Prometheus's convention, a name that ends in `_total` is a counter, and any other is a
    /// gauge.
    fn metric<V: Display>(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, V)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "# HELP waypost_{name} {help}\n# TYPE waypost_{name} {kind}");
        for (Labels(labels), value) in series {
            let _ = writeln!(self.0, "waypost_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.metric(name, help, [(Labels::default(), value)]);
    }

    fn site(&mut self, status: &Status, Checkup { health, tally, disk, .. }: &Checkup) {
        let about = labels([("site", status.site.as_str()), ("version", &health.version)]);
        self.metric("info", "The site's name, and the version of its agent.", [(about, 1)]);
        self.single("uptime_seconds", "How long the agent has been running.", health.uptime_ms as f64 / 1e3);
        self.single("healthy", "1 if `waypost doctor` finds no problem, else 0.", u8::from(tally.is_empty()));
        let found = tally.iter().map(|(kind, severity, count)| {
            (labels([("kind", kind), ("severity", severity.as_str())]), count)
        });
        self.metric("findings", "Problems that `waypost doctor` finds, by kind and severity.", found);
        let counters = health.counters;
        for (name, help, value) in [
            ("messages_sent_total", "Messages accepted for sending, including replies.", counters.sent),
            (
                "messages_delivered_total",
                "Messages that have entered this site's queues.",
                counters.delivered,
            ),
            (
                "messages_acknowledged_total",
                "Messages that consumers have acknowledged.",
                counters.acknowledged,
            ),
            ("messages_dead_total", "Messages that have become dead letters here.", counters.dead),
            ("commits_total", "Commits to disk.", counters.commits),
            ("outbox_messages", "Messages sent from this site that have no receipt yet.", health.outbox),
            ("in_transit_messages", "Messages being relayed for other sites.", health.in_transit),
            ("arriving_messages", "Messages that have arrived and wait to enter a queue.", health.arriving),
            ("ready_messages", "Messages that are ready, in all queues.", health.ready),
            ("dead_letters", "Dead letters stored at this site.", health.dead),
            (
                "expired_dropped_total",
                "Expired messages that were dropped to free space.",
                status.expired_dropped,
            ),
            (
                "lost_messages",
                "An upper bound on the lost messages that `waypost losses list` reports.",
                status.losses.iter().fold(0, |sum, loss| loss.messages.saturating_add(sum)),
            ),
            ("queues", "Queues at this site.", status.queues.len() as u64),
            ("stored_bytes", "Bytes that count against max_bytes.", health.stored_bytes),
            ("max_bytes", "The most bytes that the site may store.", health.max_bytes),
        ] {
            self.single(name, help, value);
        }
        self.metric(
            "disk_free_bytes",
            "Free space on the site's disk.",
            disk.map(|it| (Labels::default(), it.free_bytes)),
        );
        self.metric(
            "disk_size_bytes",
            "The size of the site's disk.",
            disk.map(|it| (Labels::default(), it.size_bytes)),
        );
    }

    fn links(&mut self, links: &[LinkFigures]) {
        let of = |link: &LinkFigures| {
            labels([("peer", link.site.as_str()), ("link", link.name.as_ref().map_or("", SiteName::as_str))])
        };
        let mut each = |name, help, value: fn(&LinkFigures) -> Option<i128>| {
            self.metric(name, help, links.iter().filter_map(|link| Some((of(link), value(link)?))));
        };
        each("link_up", "Whether the link is up.", |it| Some(it.up.into()));
        each("link_connections_total", "How many times the link has come up.", |it| {
            Some(it.connections.into())
        });
        each("link_bytes_total", "Bytes on the wire, in both directions.", |it| Some(it.bytes.into()));
        each("link_message_bytes_total", "Bytes on the wire that carried messages.", |it| {
            Some(it.message_bytes.into())
        });
        each("link_budget_left_bytes", "Bytes left in the link's budget.", |it| {
            it.budget_left_bytes.map(Into::into)
        });
        each("link_clock_ahead_seconds", "How far the peer's clock is ahead.", |it| {
            it.clock_ahead_s.map(Into::into)
        });
    }

    fn queues(&mut self, statuses: &[QueueStatus], figures: &[QueueFigures]) {
        let lasting = statuses.iter().filter(|queue| !queue.name.is_temporary());
        let queues = largest(lasting, |queue| queue.ready + queue.leased + queue.delayed);
        let of = |queue: &QueueName| labels([("queue", queue.as_str())]);
        let by_state = queues.iter().flat_map(|queue| {
            [("ready", queue.ready), ("leased", queue.leased), ("delayed", queue.delayed)]
                .map(|(state, count)| (labels([("queue", queue.name.as_str()), ("state", state)]), count))
        });
        self.metric("queue_messages", "Messages in the queue.", by_state);

        let shown: HashSet<_> = queues.iter().map(|queue| &queue.name).collect();
        let figures =
            largest(figures.iter().filter(|it| shown.contains(&it.name.without_group())), |it| it.ready);
        let mut each = |name, help, value: fn(&QueueFigures) -> u64| {
            self.metric(name, help, figures.iter().map(|it| (of(&it.name), value(it))));
        };
        each("queue_consumers", "Consumers that are connected.", |it| it.consumers);
        each("queue_unread_seconds", "How long messages have been ready with none consumed.", |it| {
            it.unread_s
        });
        each("queue_full", "1 if the queue is at its limit, else 0.", |it| it.full.into());

        let streams =
            Vec::from_iter(queues.iter().filter_map(|queue| Some((&queue.name, queue.stream.as_ref()?))));
        self.metric(
            "stream_bytes",
            "Bytes that the stream keeps.",
            streams.iter().map(|(name, it)| (of(name), it.bytes)),
        );
        let groups =
            streams.iter().flat_map(|(queue, stream)| stream.groups.iter().map(move |group| (queue, group)));
        let groups = groups
            .take(NAMED)
            .map(|(queue, it)| (labels([("queue", queue.as_str()), ("group", &it.name)]), it));
        let lags = groups.clone().map(|(labels, it)| (labels, it.lag));
        self.metric("group_lag_messages", "Messages that the group has yet to finish.", lags);
        let missed = groups.map(|(labels, it)| (labels, it.missed));
        self.metric(
            "group_missed_total",
            "Messages that retention dropped before the group read them.",
            missed,
        );
    }

    fn destinations(&mut self, destinations: &[Destination]) {
        let destinations = largest(destinations, |it| it.outbox + it.in_transit);
        let mut each = |name, help, value: fn(&Destination) -> u64| {
            let series =
                destinations.iter().map(|it| (labels([("destination", it.site.as_str())]), value(it)));
            self.metric(name, help, series);
        };
        each("destination_messages", "Messages waiting for the destination.", |it| it.outbox + it.in_transit);
        each("destination_oldest_seconds", "The age of the oldest message for the destination.", |it| {
            it.oldest_s
        });
        each("destination_stalled_seconds", "Time since a message for the destination last moved.", |it| {
            it.last_progress_s
        });
    }

    fn contracts(&mut self, contracts: &[ContractStatus]) {
        let by_result = contracts.iter().flat_map(|it| {
            [("on-time", it.on_time), ("late", it.late), ("degraded", it.degraded), ("refused", it.refused)]
                .map(|(result, count)| (labels([("contract", it.name.as_str()), ("result", result)]), count))
        });
        self.metric("contract_messages_total", "Messages sent under the contract, by result.", by_result);
        let benefits = contracts.iter().map(|it| (labels([("contract", it.name.as_str())]), it.benefit));
        self.metric(
            "contract_benefit_total",
            "The value of the contract's messages, by priority and delay.",
            benefits,
        );
    }

    fn fleet(&mut self, Fleet { sites, .. }: &Fleet) {
        let conditions = sites
            .iter()
            .map(|it| (labels([("site", it.site.as_str()), ("condition", it.condition.as_str())]), 1));
        self.metric("fleet_condition", "The site's condition, as a label.", conditions);
        let mut each = |name, help, value: fn(&FleetSite) -> Option<u64>| {
            self.metric(
                name,
                help,
                sites.iter().filter_map(|it| Some((labels([("site", it.site.as_str())]), value(it)?))),
            );
        };
        each("fleet_age_seconds", "Time since the site last reported its health.", |it| it.age_s);
        each("fleet_outbox_messages", "Messages in the site's outbox, at its last report.", |it| {
            Some(it.health.as_ref()?.outbox)
        });
        each("fleet_in_transit_messages", "Messages that the site was relaying, at its last report.", |it| {
            Some(it.health.as_ref()?.in_transit)
        });
        each("fleet_ready_messages", "Messages ready in the site's queues, at its last report.", |it| {
            Some(it.health.as_ref()?.ready)
        });
        each("fleet_dead_letters", "The site's dead letters, at its last report.", |it| {
            Some(it.health.as_ref()?.dead)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_values_are_escaped() {
        assert_eq!(labels([("a", "x\"} 1\ny\\"), ("b", "")]).0, r#"{a="x\"} 1\ny\\",b=""}"#);
    }
}
