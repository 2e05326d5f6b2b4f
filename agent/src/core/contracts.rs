//! Contracts: choosing the one that a message can keep, and counting how each has been kept.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_config::settings::Level;
use waypost_mcl::{ContractName, ContractStatus, Notice, Priority, Refusal, Unmet};

use super::context::Context;
use super::post::Terms;
use super::store::{Key, Table};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    on_time: u64,
    late: u64,
    degraded: u64,
    refused: u64,
    benefit: f64,
}

fn key(name: &ContractName) -> Key {
    Table::Tallies.key().name(name.as_str())
}

fn count(cx: &mut Context, name: &ContractName, add: impl FnOnce(&mut Tally)) {
    let tally = cx.tallies.entry(name.clone()).or_default();
    add(tally);
    cx.store.put(key(name), &(name, &*tally));
}

/// What a message is sent under.
pub(crate) struct Agreement {
    /// With `None`, plain assured delivery.
    pub(crate) contract: Option<ContractName>,
    pub(crate) priority: Priority,
    /// Each step down.
    pub(crate) notices: Vec<Notice>,
}

/// Steps down from a contract to the first whose maximum the predicted delay keeps.
pub(crate) fn negotiate(
    cx: &mut Context,
    asked: &ContractName,
    priority: Option<Priority>,
    messages: u64,
    mut predict: impl FnMut(&mut Context, Priority) -> Option<Duration>,
) -> std::result::Result<Agreement, Refusal> {
    let (mut name, mut notices) = (asked.clone(), Vec::new());
    for _ in 0..cx.settings.contracts.len().max(1) {
        let contract =
            cx.settings.contracts.get(&name).cloned().ok_or(Refusal::UnknownContract(name.clone()))?;
        let priority = priority.unwrap_or(contract.priority);
        let predicted = predict(cx, priority);
        if predicted.is_some_and(|predicted| predicted <= contract.maximum) {
            return Ok(Agreement { contract: Some(name), priority, notices });
        }
        let unmet = Unmet { contract: name.clone(), maximum: contract.maximum, predicted };
        let Level::Negotiated(fallback) = contract.level else {
            count(cx, &name, |tally| tally.refused += messages);
            return Err(Refusal::Unmet(unmet));
        };
        count(cx, &name, |tally| tally.degraded += messages);
        let assured = || "assured".parse().expect("it is a name");
        notices.push(Notice::Degraded(unmet, fallback.clone().unwrap_or_else(assured)));
        let Some(fallback) = fallback else { break };
        name = fallback;
    }
    Ok(Agreement { contract: None, priority: priority.unwrap_or_default(), notices })
}

/// Counts messages that entered their queue after `delay`, or that never will.
pub(crate) fn arrived(cx: &mut Context, terms: &Terms, messages: u64, delay: Option<Duration>) {
    let Some((name, contract)) =
        terms.contract.as_ref().and_then(|name| Some((name, cx.settings.contracts.get(name)?)))
    else {
        return;
    };
    let delay = delay.unwrap_or(Duration::MAX);
    let on_time = delay <= contract.expected;
    let factor = match contract.maximum.checked_sub(delay) {
        _ if on_time => 1.0,
        Some(left) => left.div_duration_f64(contract.maximum - contract.expected),
        None => 0.0,
    };
    count(cx, name, |tally| {
        *(if on_time { &mut tally.on_time } else { &mut tally.late }) += messages;
        tally.benefit += messages as f64 * (terms.priority.level() + 1) as f64 * factor;
    });
}

pub(crate) fn statuses(cx: &Context) -> Vec<ContractStatus> {
    let status = |name: &ContractName| {
        let Tally { on_time, late, degraded, refused, benefit } =
            cx.tallies.get(name).cloned().unwrap_or_default();
        ContractStatus { name: name.clone(), on_time, late, degraded, refused, benefit }
    };
    cx.settings.contracts.keys().map(status).collect()
}
