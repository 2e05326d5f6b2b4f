//! `waypost status` and `routes`.

use bytesize::ByteSize;
use waypost_mcl::{Client, ContractStatus, Destination, Incoming, MachineRole, QueueStatus, Route, SiteName};

use super::Target;
use super::report::{Report, age, columns, table};

/// Show this site's links, queues, backlog and storage
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost status\n  waypost status --json | jq .outbox")]
pub(crate) struct Status {
    #[command(flatten)]
    report: Report,
}

impl Status {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.report.print(target, Client::status, describe_site).await
    }
}

/// Show the route to every site that this site knows of
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost routes\n  waypost routes --json | jq '.[] | select(.up | not)'")]
pub(crate) struct Routes {
    #[command(flatten)]
    report: Report,
}

impl Routes {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.report.print(target, Client::routes, |routes| describe_routes(routes)).await
    }
}

fn describe_site(status: &waypost_mcl::Status) -> String {
    if status.role == MachineRole::Standby {
        let site = &status.site;
        return format!(
            "This machine is a standby of \"{site}\". `waypost doctor` says whether it is ready to take over."
        );
    }
    let row =
        |name: &str, value: &dyn ToString, meaning: &str| [name.into(), value.to_string(), meaning.into()];
    let summary = [
        row("site", &status.site, ""),
        row("outbox", &status.outbox, "sent from here, and not yet confirmed by their destination"),
        row("in transit", &status.in_transit, "being relayed for other sites"),
        row("arriving", &status.arriving, "arrived here, and waiting to enter a queue"),
        row("dead", &status.dead, "failed permanently; see `waypost dead list`"),
        row("stored", &ByteSize(status.stored_bytes), &format!("of {}", ByteSize(status.max_bytes))),
    ];
    let peers = status.peers.iter().map(|peer| [peer.site.to_string(), up_or_down(peer.up)]);
    let mut parts = vec![
        columns(summary),
        table(["PEER", "LINK"], peers, "No other site has connected yet."),
        describe_queues(&status.queues),
    ];
    parts.extend((!status.destinations.is_empty()).then(|| describe_destinations(&status.destinations)));
    parts.extend((!status.incoming.is_empty()).then(|| describe_incoming(&status.incoming)));
    parts.extend((!status.contracts.is_empty()).then(|| describe_contracts(&status.contracts)));
    let cloned = |site| {
        format!("\"{site}\" has a clone: it is running on two machines, and either may hold its messages.")
    };
    parts.extend(status.clones.iter().map(cloned));
    let dropped = status.expired_dropped;
    parts.extend((dropped > 0).then(|| format!("{dropped} expired messages were dropped to free space.")));
    parts.extend(
        (!status.losses.is_empty()).then(|| "Messages have been lost; see `waypost losses list`.".into()),
    );
    parts.extend(status.draining.then(|| "This site is being drained.".into()));
    parts.join("\n\n")
}

pub(super) fn describe_queues(queues: &[QueueStatus]) -> String {
    let row = |it: &QueueStatus| {
        [it.name.to_string(), it.ready.to_string(), it.leased.to_string(), it.delayed.to_string()]
    };
    let mut parts = vec![table(
        ["QUEUE", "READY", "LEASED", "DELAYED"],
        queues.iter().map(row),
        "No queue has been used yet.",
    )];
    let (mut streams, mut groups) = (Vec::new(), Vec::new());
    for (name, stream) in queues.iter().filter_map(|it| Some((&it.name, it.stream.as_ref()?))) {
        streams.push([
            name.to_string(),
            stream.first.to_string(),
            stream.next.to_string(),
            ByteSize(stream.bytes).to_string(),
        ]);
        groups.extend(stream.groups.iter().map(|it| {
            [
                name.to_string(),
                it.name.clone(),
                it.lag.to_string(),
                it.leased.to_string(),
                it.missed.to_string(),
            ]
        }));
    }
    parts.push(table(["STREAM", "FIRST", "NEXT", "KEPT"], streams.into_iter(), ""));
    parts.push(table(["STREAM", "GROUP", "LAG", "LEASED", "MISSED"], groups.into_iter(), ""));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

pub(super) fn describe_destinations(destinations: &[Destination]) -> String {
    let row = |it: &Destination| {
        let progress = format!("{} ago", age(it.last_progress_s));
        [it.site.to_string(), it.outbox.to_string(), it.in_transit.to_string(), age(it.oldest_s), progress]
    };
    let header = ["DESTINATION", "OUTBOX", "IN TRANSIT", "OLDEST", "LAST PROGRESS"];
    table(header, destinations.iter().map(row), "No messages are waiting for another site.")
}

fn describe_incoming(incoming: &[Incoming]) -> String {
    let row = |it: &Incoming| {
        let queue = it.queue.as_ref().map_or_else(|| "(replies)".into(), ToString::to_string);
        [it.from.to_string(), queue, ByteSize(it.arrived).to_string(), ByteSize(it.size).to_string()]
    };
    table(["INCOMING FROM", "QUEUE", "ARRIVED", "OF"], incoming.iter().map(row), "")
}

fn describe_contracts(contracts: &[ContractStatus]) -> String {
    let row = |it: &ContractStatus| {
        let [on_time, late, overdue, degraded, refused] =
            [it.on_time, it.late, it.overdue, it.degraded, it.refused].map(|n| n.to_string());
        [it.name.to_string(), on_time, late, overdue, degraded, refused, format!("{:.1}", it.benefit)]
    };
    table(
        ["CONTRACT", "ON TIME", "LATE", "OVERDUE", "DEGRADED", "REFUSED", "BENEFIT"],
        contracts.iter().map(row),
        "",
    )
}

fn describe_routes(routes: &[Route]) -> String {
    let row = |route: &Route| {
        let path: Vec<_> = route.path.iter().map(SiteName::as_str).collect();
        [route.site.to_string(), up_or_down(route.up), path.join(" > ")]
    };
    table(["SITE", "STATE", "PATH"], routes.iter().map(row), "No other site is on the map yet.")
}

fn up_or_down(up: bool) -> String {
    if up { "up" } else { "down" }.to_owned()
}
