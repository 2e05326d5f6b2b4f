//! The `[contract.NAME]` tables, which define delay contracts, and the checks on their chains of fallbacks.

use std::collections::BTreeMap;
use std::iter::successors;

use serde::{Deserialize, Serialize};
use waypost_mcl::{ContractName, Priority, Qos};

use super::units::Period;
use crate::settings::{Contract, Level};
use crate::spelling::nearest;
use crate::text::Fault;

/// The longest chain of fallbacks. A send may need a delay prediction for each contract in the chain.
const FALLBACKS: usize = 16;

pub(super) type Contracts = BTreeMap<ContractName, ContractConfig>;

/// A `[contract.NAME]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [contract.NAME] table")]
pub struct ContractConfig {
    /// The delay within which a message has its full value.
    pub expected: Period,
    /// The delay at which a message has no value left.
    pub maximum: Period,
    /// The priority of the contract's messages, unless their sender or a rule sets one.
    #[serde(default)]
    pub priority: Priority,
    /// What to do when the maximum cannot be met.
    #[serde(default)]
    pub level: ContractLevel,
    /// The contract that a negotiated contract falls back to.
    pub fallback: Option<ContractName>,
}

/// What to do when a contract's maximum cannot be met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ContractLevel {
    /// Refuse the message.
    Guaranteed,
    /// Use the fallback contract, or plain assured delivery if there is none.
    #[default]
    Negotiated,
}

impl ContractConfig {
    pub(super) fn check(&self, name: &ContractName, all: &Contracts) -> Result<(), Fault> {
        let Self { expected, maximum, .. } = self;
        if !matches!(name.as_str().parse(), Ok(Qos::Contract(_))) {
            return Err(Fault::new(format!("\"{name}\" is a built-in QoS; give the contract another name")));
        }
        if expected > maximum {
            let message = format!(
                "the expected delay ({expected}) is above the maximum ({maximum}); lower it, or raise `maximum`"
            );
            return Err(Fault::new(message).within("expected"));
        }
        self.check_fallback(name, all).map_err(|message| Fault::new(message).within("fallback"))
    }

    fn check_fallback(&self, name: &ContractName, all: &Contracts) -> Result<(), String> {
        let Some(fallback) = &self.fallback else { return Ok(()) };
        if self.level == ContractLevel::Guaranteed {
            return Err(
                "a guaranteed contract never steps down; remove `fallback`, or write level = \"negotiated\""
                    .into(),
            );
        }
        if !matches!(fallback.as_str().parse(), Ok(Qos::Contract(_))) {
            return Err(
                "a fallback must be a contract; leave the key out to step down to assured delivery".into()
            );
        }
        check_known(fallback, all)?;
        let chain = successors(Some(fallback), |name| all.get(*name)?.fallback.as_ref());
        let mut passed = vec![name.as_str()];
        for next in chain.map(ContractName::as_str) {
            if passed.contains(&next) {
                let chain = passed.join(" -> ");
                return Err(format!(
                    "the fallbacks form a loop ({chain} -> {next}); remove the last of them"
                ));
            }
            if passed.len() > FALLBACKS {
                return Err(format!("more than {FALLBACKS} fallbacks follow each other; shorten the chain"));
            }
            passed.push(next);
        }
        Ok(())
    }

    pub(super) fn settings(&self) -> Contract {
        let level = match self.level {
            ContractLevel::Guaranteed => Level::Guaranteed,
            ContractLevel::Negotiated => Level::Negotiated(self.fallback.clone()),
        };
        Contract {
            expected: self.expected.get(),
            maximum: self.maximum.get(),
            priority: self.priority,
            level,
        }
    }
}

pub(super) fn check_known(name: &ContractName, all: &Contracts) -> Result<(), String> {
    if all.contains_key(name) {
        return Ok(());
    }
    Err(match nearest(name.as_str(), all.keys().map(ContractName::as_str)) {
        Some(meant) => format!("there is no contract \"{name}\"; did you mean \"{meant}\"?"),
        None => format!("there is no contract \"{name}\"; add a [contract.{name}] table"),
    })
}
