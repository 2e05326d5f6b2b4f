//! AMQP's addresses. One names a queue, unless it starts with `/topics/` or the client says that it is a topic.

use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::primitives::{Array, Symbol};
use waypost_mcl::Recipients;

use super::encoding::{Error, Result, error};
use super::requests::RequestKey;

pub(super) const TOPICS: &str = "/topics/";

/// Starts the address to which a consumer sends its reply to a waypost request.
pub(super) const REPLIES: &str = "/replies/";

/// Where a message goes.
#[derive(Clone)]
pub(super) enum Destination {
    Recipients(Recipients),
    Reply(RequestKey),
}

pub(super) fn has(capabilities: Option<&Array<Symbol>>, name: &str) -> bool {
    capabilities.is_some_and(|all| all.iter().any(|it| it.as_str() == name))
}

/// Whether the capabilities of a source or target say that it is a topic.
pub(super) fn is_topic(capabilities: Option<&Array<Symbol>>) -> bool {
    has(capabilities, "topic") || has(capabilities, "temporary-topic")
}

/// The topic or pattern that an address names, if it names one.
pub(super) fn topic_in(address: &str, is_topic: bool) -> Option<&str> {
    address.strip_prefix(TOPICS).or(is_topic.then_some(address))
}

/// The error for an address that cannot exist. JMS reports it as an invalid destination.
pub(super) fn invalid(why: impl ToString) -> Error {
    error(AmqpError::NotFound, why)
}

impl Destination {
    pub(super) fn parse(address: &str, is_topic: bool) -> Result<Self> {
        if let Some(key) = address.strip_prefix(REPLIES) {
            return key
                .parse()
                .map(Self::Reply)
                .map_err(|_| invalid("that is not the address for a request's reply"));
        }
        Ok(Self::Recipients(match topic_in(address, is_topic) {
            Some(topic) => Recipients::Subscribers(topic.parse().map_err(invalid)?),
            None => address.parse().map_err(invalid)?,
        }))
    }
}
