//! Turns the source or target of a new link into what it leads to in waypost.

use std::collections::HashSet;

use fe2o3_amqp_types::definitions::{AmqpError, ReceiverSettleMode, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{
    self, DistributionMode, FilterSet, Target, TargetArchetype, TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::transaction::{Coordinator, TxnCapability};
use serde_amqp::Value;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::Array;
use waypost_config::filter::Filter;
use waypost_mcl::{Address, Client, Pattern, QueueName, Recipients};

use super::address::{Destination, has, invalid, is_topic, topic_in};
use super::broker::{Broker, Peer};
use super::consumer::{ADDED_BYTES, Consumer, FAILED, Source};
use super::encoding::{Result, error, refusal, unsupported};
use super::handshake::symbols;
use super::message::CLIENT;
use super::subscriptions::{self, Active, Definition, Name, is_temporary_name, temporary_name};

/// The descriptors of the filters for JMS, each as a name and as a code.
const SELECTOR: (&str, u64) = ("apache.org:selector-filter:string", 0x468c_0000_0004);
const NO_LOCAL: (&str, u64) = ("apache.org:no-local-filter:list", 0x468c_0000_0003);

/// What a link leads to.
#[derive(Default)]
pub(super) struct Terminus {
    /// Where a producer's messages go, unless each has its own address.
    pub(super) target: Option<Destination>,
    pub(super) is_coordinator: bool,
    pub(super) consumer: Option<Box<Consumer>>,
    /// The queue of the durable subscription that closing the link ends.
    pub(super) durable: Option<QueueName>,
    /// The name of the temporary queue or topic that lasts as long as the link.
    temporary: Option<String>,
    /// A consumer with no credit, without which the agent would delete that queue.
    _keeper: Option<waypost_mcl::Consumer>,
}

/// The answer to an `attach`, if the broker changes nothing.
pub(super) fn mirror(attach: Attach, broker: &Broker) -> Attach {
    let is_consumer = attach.role == Role::Receiver;
    Attach {
        role: if is_consumer { Role::Sender } else { Role::Receiver },
        rcv_settle_mode: if is_consumer { attach.rcv_settle_mode } else { ReceiverSettleMode::First },
        unsettled: None,
        incomplete_unsettled: false,
        initial_delivery_count: is_consumer.then_some(0),
        max_message_size: if is_consumer {
            attach.max_message_size.filter(|it| *it > 0)
        } else {
            Some(broker.table.max_message.bytes())
        },
        offered_capabilities: None,
        properties: None,
        ..attach
    }
}

/// Opens and closes the termini of one connection.
pub(super) struct Termini<'a> {
    broker: &'a Broker,
    /// The connection's own client of the agent, once it has needed one. Its leases end together when the connection is lost.
    pub(super) reader: Option<Client>,
    /// The connection's temporary queues and topics, from which only it may receive.
    temporaries: HashSet<String>,
}

impl<'a> Termini<'a> {
    pub(super) fn new(broker: &'a Broker) -> Self {
        Self { broker, reader: None, temporaries: HashSet::new() }
    }

    /// The door checks what the client may read, since its subscriptions have queues that its token does not name.
    pub(super) async fn reader(&mut self, peer: &Peer) -> Result<Client> {
        if let Some(reader) = &self.reader {
            return Ok(reader.clone());
        }
        let grant = waypost_mcl::access::Grant { who: peer.grant.who.clone(), limit: None };
        let reader =
            Client::connect(self.broker.site.dir()).streaming().acting_for(grant).await.map_err(refusal)?;
        Ok(self.reader.insert(reader).clone())
    }

    /// Opens the terminus that a link asks for, and completes the `answer` to it.
    pub(super) async fn open(&mut self, answer: &mut Attach, peer: &Peer) -> Result<Terminus> {
        let wants_global = has(answer.desired_capabilities.take().as_ref(), "global");
        match (&answer.role, answer.target.as_deref_mut(), answer.source.as_deref_mut()) {
            (Role::Receiver, Some(TargetArchetype::Target(target)), _) => {
                self.open_target(target, peer).await
            }
            (Role::Receiver, Some(TargetArchetype::Coordinator(coordinator)), _) => {
                open_coordinator(coordinator)
            }
            (Role::Receiver, None, _) => Err(invalid("the link has no target")),
            (Role::Sender, _, Some(source)) => {
                let mut terminus = self.open_source(source, &answer.name, peer).await?;
                if let Some(consumer) = &mut terminus.consumer {
                    consumer.is_presettled = answer.snd_settle_mode == SenderSettleMode::Settled;
                    (consumer.largest, consumer.default_outcome) = (
                        answer
                            .max_message_size
                            .unwrap_or(u64::MAX)
                            .min(self.broker.table.max_message.bytes() + ADDED_BYTES),
                        source.default_outcome.get_or_insert(FAILED).clone(),
                    );
                }
                Ok(terminus)
            }
            // A link without a source looks for a durable subscription, in order to end it.
            (Role::Sender, _, None) => {
                let queue = Name {
                    link: &answer.name,
                    is_shared: wants_global,
                    is_global: wants_global,
                    is_durable: true,
                }
                .queue(peer);
                let definition = subscriptions::stored(&self.broker.client, &queue).await?;
                let definition =
                    definition.ok_or_else(|| invalid("there is no durable subscription of that name"))?;
                let source = messaging::Source::builder()
                    .address(definition.pattern.as_str())
                    .capabilities(symbols(&["topic"]));
                let source = source
                    .durable(TerminusDurability::UnsettledState)
                    .expiry_policy(TerminusExpiryPolicy::Never);
                answer.source = Some(source.build().into());
                Ok(Terminus { durable: Some(queue), ..Terminus::default() })
            }
        }
    }

    /// Closes a terminus. The agent deletes a temporary queue, with its subscription, a few seconds later.
    pub(super) fn close(&mut self, terminus: Terminus) {
        if let Some(name) = &terminus.temporary {
            self.temporaries.remove(name);
        }
    }

    /// Makes a temporary queue or topic, and returns its address too. That of a queue has its site, for replies from others.
    async fn create(&mut self, is_topic: bool, peer: &Peer) -> Result<(Terminus, String)> {
        let name = temporary_name();
        let (keeper, address) = if is_topic {
            (None, name.clone())
        } else {
            let keeper = self.reader(peer).await?.consume(name.as_str()).await.map_err(refusal)?;
            (Some(keeper), format!("{name}@{}", self.broker.site.name()))
        };
        self.temporaries.insert(name.clone());
        Ok((Terminus { temporary: Some(name), _keeper: keeper, ..Terminus::default() }, address))
    }

    async fn open_target(&mut self, target: &mut Target, peer: &Peer) -> Result<Terminus> {
        let (mut terminus, is_topic) = (Terminus::default(), is_topic(target.capabilities.as_ref()));
        if target.dynamic {
            let address;
            (terminus, address) = self.create(is_topic, peer).await?;
            // The answer states no policy, which means that the node is deleted with its link.
            (target.address, target.dynamic_node_properties) = (Some(address), None);
        }
        terminus.target =
            target.address.as_ref().map(|address| Destination::parse(address, is_topic)).transpose()?;
        terminus.target.iter().filter(|_| !target.dynamic).try_for_each(|to| self.check_target(to, peer))?;
        Ok(terminus)
    }

    /// Refuses a producer that may not send to its queue or topic. The agent checks every message too, but a producer of
    /// messages that are not durable does not wait for its answers.
    fn check_target(&self, to: &Destination, peer: &Peer) -> Result<()> {
        let Some((limit, Destination::Recipients(to))) = peer.grant.limit.as_ref().map(|limit| (limit, to))
        else {
            return Ok(());
        };
        let is_allowed = match to {
            Recipients::One(to) => {
                limit.may_send(to.queue().as_str(), to.site().unwrap_or(self.broker.site.name()).as_str())
            }
            Recipients::Subscribers(topic) => limit.may_send(&topic.folded(), ""),
            _ => true,
        };
        let why = || format!("{} may not send to {to}; its send patterns do not cover that", peer.grant.who);
        if is_allowed { Ok(()) } else { Err(error(AmqpError::UnauthorizedAccess, why())) }
    }

    async fn open_source(
        &mut self,
        source: &mut messaging::Source,
        link: &str,
        peer: &Peer,
    ) -> Result<Terminus> {
        let (is_topic, filter) =
            (is_topic(source.capabilities.as_ref()), filter(source.filter.as_ref(), peer)?);
        let (reader, mut terminus) = (self.reader(peer).await?, Terminus::default());
        if source.dynamic {
            let address;
            (terminus, address) = self.create(is_topic, peer).await?;
            (source.address, source.dynamic_node_properties) = (Some(address), None);
        }
        let address = source.address.as_deref().ok_or_else(|| invalid("the source has no address"))?;
        let opened = match topic_in(address, is_topic) {
            Some(pattern) => {
                let (pattern, capabilities) =
                    (self.readable_topics(pattern, peer)?, source.capabilities.as_ref());
                // The policy `session-end` is the default, so a client that asks for durability has not chosen it.
                let is_durable = match source.expiry_policy {
                    TerminusExpiryPolicy::Never => true,
                    TerminusExpiryPolicy::SessionEnd => source.durable != TerminusDurability::None,
                    TerminusExpiryPolicy::LinkDetach | TerminusExpiryPolicy::ConnectionClose => false,
                };
                if is_durable {
                    source.expiry_policy = TerminusExpiryPolicy::Never;
                }
                let name = Name {
                    link,
                    is_shared: has(capabilities, "shared"),
                    is_global: has(capabilities, "global"),
                    is_durable,
                };
                let definition = Definition {
                    pattern,
                    filter: filter.as_ref().map(Filter::to_string),
                    is_shared: name.is_shared,
                };
                let active = if is_durable || definition.is_shared {
                    self.broker
                        .subscriptions
                        .join((&self.broker.client, &reader), (&name, peer), definition)
                        .await?
                } else {
                    Active::temporary(definition)
                };
                terminus.durable = is_durable.then(|| active.queue.clone());
                Source { queue: active.queue.clone(), filter, subscription: Some(active), is_browsed: false }
            }
            None => {
                let is_browsed = matches!(source.distribution_mode, Some(DistributionMode::Copy));
                Source { queue: self.readable_queue(address, peer)?, filter, subscription: None, is_browsed }
            }
        };
        // A temporary queue can be subscribed only once it has a consumer.
        let temporary = opened.subscription.clone().filter(|active| active.queue.is_temporary());
        terminus.consumer = Some(Consumer::open(&reader, opened).await?.into());
        if let Some(active) = temporary {
            active.subscribe(&reader).await?;
        }
        Ok(terminus)
    }

    fn readable_queue(&self, address: &str, peer: &Peer) -> Result<QueueName> {
        let address: Address = address.parse().map_err(invalid)?;
        if let Some(site) = address.site().filter(|site| *site != self.broker.site.name()) {
            return Err(invalid(format!(
                "a queue can be read only at its own site; connect to the agent of {site}"
            )));
        }
        let (queue, limit) = (address.queue(), peer.grant.limit.as_ref());
        let names = [queue.clone(), queue.without_group()];
        let is_allowed = !queue.is_temporary()
            && limit.is_none_or(|limit| names.iter().any(|it| limit.may_receive(it.as_str())));
        self.check(queue.as_str(), is_allowed, peer).map(|()| queue.clone())
    }

    fn readable_topics(&self, text: &str, peer: &Peer) -> Result<Pattern> {
        let pattern: Pattern = text.parse().map_err(invalid)?;
        let is_allowed = peer.grant.limit.as_ref().is_none_or(|limit| limit.may_subscribe(&pattern.folded()));
        self.check(pattern.as_str(), is_allowed && !is_temporary_name(pattern.as_str()), peer)
            .map(|()| pattern)
    }

    fn check(&self, name: &str, is_allowed: bool, peer: &Peer) -> Result<()> {
        if is_allowed || self.temporaries.contains(name) {
            return Ok(());
        }
        let why = if name.starts_with('_') {
            "it belongs to another connection"
        } else {
            "its recv patterns do not cover that"
        };
        Err(error(
            AmqpError::UnauthorizedAccess,
            format!("{} may not receive from {name}; {why}", peer.grant.who),
        ))
    }
}

fn open_coordinator(coordinator: &mut Coordinator) -> Result<Terminus> {
    use TxnCapability::{DistributedTransactions, LocalTransactions, MultiSsnsPerTxn, MultiTxnsPerSsn};
    if coordinator
        .capabilities
        .as_ref()
        .is_some_and(|all| all.contains(&DistributedTransactions) && !all.contains(&LocalTransactions))
    {
        return Err(unsupported("distributed transactions"));
    }
    coordinator.capabilities = Some(Array(vec![LocalTransactions, MultiTxnsPerSsn, MultiSsnsPerTxn]));
    Ok(Terminus { is_coordinator: true, ..Terminus::default() })
}

/// Combines a source's filters into one of waypost's.
fn filter(filters: Option<&FilterSet>, peer: &Peer) -> Result<Option<Filter>> {
    let mut conditions = Vec::new();
    for (name, filter) in filters.into_iter().flat_map(|all| all.iter()) {
        let is = |descriptor: &Descriptor, (name, code): (&str, u64)| match descriptor {
            Descriptor::Name(it) => it.as_str() == name,
            Descriptor::Code(it) => *it == code,
        };
        let described =
            if let Value::Described(it) = filter { Some((&it.descriptor, &it.value)) } else { None };
        match described {
            Some((kind, Value::String(selector))) if is(kind, SELECTOR) && selector.trim().is_empty() => {}
            Some((kind, Value::String(selector))) if is(kind, SELECTOR) => {
                conditions.push(format!("jms('{}')", selector.replace('\'', "''")));
            }
            Some((kind, _)) if is(kind, NO_LOCAL) => {
                conditions.push(format!("(header.\"{CLIENT}\" = '{}') IS NOT TRUE", peer.id));
            }
            _ => return Err(unsupported(&format!("the filter {:?}", name.as_str()))),
        }
    }
    conditions.sort();
    let parsed = (!conditions.is_empty()).then(|| conditions.join(" AND ").parse::<Filter>()).transpose();
    parsed.map_err(|bad| error(AmqpError::InvalidField, format!("the selector is invalid: {}", bad.why)))
}
