//! The JSON form of the agent's reports, for those whose client types do not serialise to it directly.

use jiff::ToSpan;
use serde_json::{Map, Value, json};
use waypost_mcl::administration::MemberStatus;
use waypost_mcl::{
    Address, KeptReply, KnownSite, LinkDay, LinkPolicy, LinkStatus, ListName, Priority, SiteName,
    Subscription, Trace,
};

/// The date of a day, such as `2030-01-31`.
pub fn date(day: &LinkDay) -> String {
    // A wrong clock can give any day, and dates end with the year 9999.
    jiff::civil::date(1970, 1, 1).saturating_add(i64::from(day.day.min(3_000_000)).days()).to_string()
}

/// A link, as `waypost links --json` prints it.
pub fn link(link: &LinkStatus) -> Value {
    let day = |day: &LinkDay| {
        let names = Priority::ALL.map(|priority| priority.to_string());
        let by_priority: Map<_, _> = names.into_iter().zip(day.by_priority.map(Value::from)).collect();
        json!({ "date": date(day), "bytes": day.bytes, "by_priority": by_priority })
    };
    let LinkPolicy { name, min_priority, rate, budget } = &link.policy;
    json!({
        "name": name,
        "site": link.site,
        "addresses": link.addresses,
        "up": link.why.is_none(),
        "why": link.why,
        "transport": link.transport,
        "cost": link.cost,
        "min_priority": min_priority,
        "rate_bytes_per_s": rate,
        "budget": budget.map(|budget| json!({ "bytes": budget.bytes, "period_s": budget.period.as_secs() })),
        "budget_left_bytes": link.budget_left_bytes,
        "days": link.days.iter().map(day).collect::<Vec<_>>(),
    })
}

/// A trace, as `waypost trace --json` prints it.
pub fn trace(whole: &Trace) -> Value {
    let Trace { state, at, waiting_s, why, way, progress, copies, encrypted } = whole;
    let mut json = json!({ "state": state, "at": at, "waiting_s": waiting_s, "why": why, "way": way, "encrypted": encrypted });
    progress.inspect(|progress| json["progress"] = json!(progress));
    if !copies.is_empty() {
        let copy = |(to, copy): &(Address, _)| {
            let mut json = trace(copy);
            (json["site"], json["queue"]) = (json!(to.site()), json!(to.queue()));
            json
        };
        json["copies"] = copies.iter().map(copy).collect();
    }
    json
}

/// A subscription, as `waypost subscription list --json` prints it.
pub fn subscription(subscription: &Subscription) -> Value {
    json!({ "pattern": subscription.pattern, "queue": subscription.queue, "where": subscription.filter })
}

/// A site, as `waypost sites --json` prints it.
pub fn site(KnownSite { site, up, services, subscriptions }: &KnownSite) -> Value {
    let subscriptions: Vec<_> = subscriptions.iter().map(subscription).collect();
    json!({ "site": site, "up": up, "services": services, "subscriptions": subscriptions })
}

/// A member, as `waypost members --json` prints it.
pub fn member(MemberStatus { site, role, admin, state, version, last_heard_s, .. }: &MemberStatus) -> Value {
    json!({ "site": site, "role": role, "admin": admin, "state": state, "version": version, "last_heard_s": last_heard_s })
}

/// A list of sites, as `waypost list show --json` prints it.
pub fn list((name, sites): &(ListName, Vec<SiteName>)) -> Value {
    json!({ "name": name, "sites": sites })
}

/// A request, as `waypost replies list --json` prints it.
pub fn kept_reply(reply: &KeptReply) -> Value {
    json!({ "id": reply.id.to_string(), "state": reply.state, "read": reply.read })
}
