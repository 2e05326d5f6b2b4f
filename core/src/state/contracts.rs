//! Contracts, which are named limits on delay: choosing one for a message, and counting how well each is kept.
//!
//! The counts travel as [`Effect::Contract`], so the code that sends or delivers a message needs no [`Tallies`].

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_config::settings::Level;
use waypost_mcl::{ContractName, ContractStatus, Notice, Priority, Refusal, Unmet};

use crate::model::{Effect, Result, SendOptions, Tally};
use crate::store::{Store, Table};
use crate::txn::Txn;

/// The stored totals of each contract.
pub(crate) struct Tallies(BTreeMap<ContractName, Tally>);

impl Tallies {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        Ok(Self(store.all(Table::Tallies)?.into_iter().collect()))
    }

    pub(crate) fn add(&mut self, store: &mut Store, name: &ContractName, more: &Tally) {
        let tally = self.0.entry(name.clone()).or_default();
        tally.on_time += more.on_time;
        tally.late += more.late;
        tally.degraded += more.degraded;
        tally.refused += more.refused;
        tally.benefit += more.benefit;
        store.put(Table::Tallies.key().name(name.ascii()), &(name, &*tally));
    }

    pub(crate) fn status(&self, name: &ContractName, overdue: u64) -> ContractStatus {
        let tally = self.0.get(name).cloned().unwrap_or_default();
        let Tally { on_time, late, degraded, refused, benefit } = tally;
        ContractStatus { name: name.clone(), on_time, late, degraded, refused, benefit, overdue }
    }
}

/// The contract and priority with which a message is sent.
pub(crate) struct Agreement {
    /// `None` means assured delivery with no limit on delay.
    pub(crate) contract: Option<ContractName>,
    pub(crate) priority: Priority,
    /// A notice to the sender for each fallback to a weaker contract.
    pub(crate) notices: Vec<Notice>,
}

/// Follows the fallbacks from the `asked` contract to the first whose maximum covers the predicted delay. The messages
/// are refused if a contract that is not negotiated cannot be met. A `priority` overrides that of each contract.
pub(crate) fn negotiate(
    tx: &mut Txn,
    asked: &ContractName,
    priority: Option<Priority>,
    messages: u64,
    mut predict: impl FnMut(&Txn, Priority) -> Option<Duration>,
) -> Result<Agreement, Refusal> {
    let (mut name, mut notices) = (asked.clone(), Vec::new());
    // The bound ends a cycle of fallbacks.
    for _ in 0..tx.settings.contracts.len().max(1) {
        let contract = tx.settings.contracts.get(&name).cloned();
        let contract = contract.ok_or(Refusal::UnknownContract(name.clone()))?;
        let priority = priority.unwrap_or(contract.priority);
        let predicted = predict(tx, priority);
        if predicted.is_some_and(|predicted| predicted <= contract.maximum) {
            return Ok(Agreement { contract: Some(name), priority, notices });
        }
        let unmet = Unmet { contract: name.clone(), maximum: contract.maximum, predicted };
        let Level::Negotiated(fallback) = contract.level else {
            tx.raise(Effect::Contract(name, Tally { refused: messages, ..Tally::default() }));
            return Err(Refusal::Unmet(unmet));
        };
        tx.raise(Effect::Contract(name, Tally { degraded: messages, ..Tally::default() }));
        let assured = || "assured".parse().expect("this is a valid contract name");
        notices.push(Notice::Degraded(unmet, fallback.clone().unwrap_or_else(assured)));
        let Some(fallback) = fallback else { break };
        name = fallback;
    }
    Ok(Agreement { contract: None, priority: priority.unwrap_or_default(), notices })
}

/// Counts messages toward their contract, if they have one. They entered their queue after `delay`, or with `None`
/// never will. Their benefit is full up to the expected delay, and falls in a straight line to nothing at the maximum.
pub(crate) fn arrived(tx: &mut Txn, options: &SendOptions, messages: u64, delay: Option<Duration>) {
    let Some(name) = options.contract.clone() else { return };
    let Some(contract) = tx.settings.contracts.get(&name) else { return };
    let delay = delay.unwrap_or(Duration::MAX);
    let on_time = delay <= contract.expected;
    let factor = match contract.maximum.checked_sub(delay) {
        _ if on_time => 1.0,
        Some(left) => left.div_duration_f64(contract.maximum - contract.expected),
        None => 0.0,
    };
    let benefit = messages as f64 * (options.priority.level() + 1) as f64 * factor;
    let (on_time, late) = if on_time { (messages, 0) } else { (0, messages) };
    tx.raise(Effect::Contract(name, Tally { on_time, late, benefit, ..Tally::default() }));
}
