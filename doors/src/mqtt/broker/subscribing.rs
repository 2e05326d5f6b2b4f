//! Answers SUBSCRIBE and UNSUBSCRIBE. The answer follows the commits of the mesh's subscription and of the session's record.

use rmqtt_codec::v5::{
    DisconnectReasonCode, Packet, RetainHandling, Subscribe, SubscribeAck, SubscribeAckReason as Reason,
    SubscriptionOptions, Unsubscribe, UnsubscribeAck, UnsubscribeAckReason,
};
use waypost_mcl::{Error, TopicError};

use super::record::{SessionId, Wishes};
use super::session::Session;
use super::subscribers::{OF_SESSION, OF_SITE};
use crate::mqtt::codec::Fault;
use crate::mqtt::filter::{BadFilter, Filter};

pub(super) fn agent_fault(error: Error) -> Fault {
    Fault::new(DisconnectReasonCode::UnspecifiedError, error)
}

/// Parses a filter. One that MQTT forbids closes the connection, and one beyond waypost's limits is only refused.
fn parse(text: &str) -> Result<Result<Filter, String>, Fault> {
    match Filter::parse(text) {
        Err(BadFilter::Topic(error @ (TopicError::TooLong | TopicError::Character(_))))
            if !text.contains('\0') =>
        {
            Ok(Err(error.to_string()))
        }
        Err(error) => Err(Fault::new(DisconnectReasonCode::TopicFilterInvalid, error)),
        Ok(filter) => Ok(Ok(filter)),
    }
}

impl Session {
    pub(super) async fn subscribe(&mut self, id: SessionId, request: Subscribe) -> Result<Packet, Fault> {
        if request.topic_filters.len() > OF_SESSION {
            return Err(Fault::new(
                DisconnectReasonCode::QuotaExceeded,
                format!("a session may have {OF_SESSION} filters"),
            ));
        }
        let (mut status, mut reason_string, mut lookups) = (Vec::new(), None, Vec::new());
        for (text, options) in request.topic_filters {
            let SubscriptionOptions { qos, no_local, retain_as_published, retain_handling } = options;
            let filter = parse(&text)?.map_err(|text| (Reason::TopicFilterInvalid, text));
            let is_shared = filter.as_ref().is_ok_and(Filter::is_shared);
            if no_local && is_shared {
                return Err(Fault::protocol("a shared subscription cannot have No Local set"));
            }
            let wants_retained = retain_handling != RetainHandling::NoAtSubscribe && !is_shared;
            let wishes = Wishes {
                qos: qos.value(),
                no_local,
                retain_as_published,
                wants_retained,
                awaits_retained: false,
                id: request.id,
            };
            let added = match filter {
                Ok(filter) => self.add(id, &filter, wishes).await.map(|added| (filter, added)),
                Err(refusal) => Err(refusal),
            };
            status.push(match added {
                Ok((filter, (is_new, settled))) => {
                    let is_due = wants_retained && (is_new || retain_handling == RetainHandling::AtSubscribe);
                    lookups.extend(is_due.then_some((filter, settled)));
                    qos.value().try_into().expect("the first three reasons grant a QoS")
                }
                Err((reason, text)) => {
                    self.broker.audit_refusal(
                        &self.key.who,
                        &format!("a subscription by {:?}: {text}", self.key.client_id),
                    );
                    reason_string = Some(text.into());
                    reason
                }
            });
        }
        for (filter, at) in lookups {
            self.broker.shared().subscribers.ask_for_retained(id, filter, at);
            self.broker.fan_out.notify_one();
        }
        self.save_subscriptions().await?;
        Ok(SubscribeAck { packet_id: request.packet_id, properties: Vec::new(), reason_string, status }
            .into())
    }

    /// Makes one subscription. Returns whether it is new, and when to look up its retained values.
    async fn add(
        &self,
        id: SessionId,
        filter: &Filter,
        wishes: Wishes,
    ) -> Result<(bool, tokio::time::Instant), (Reason, String)> {
        let sender = &self.exchange.sender;
        if sender.limit.as_ref().is_some_and(|limit| !limit.may_subscribe(&filter.pattern.folded())) {
            let text = format!(
                "{} may not receive from {}; its recv patterns do not cover that",
                sender.who, filter.pattern
            );
            return Err((Reason::NotAuthorized, text));
        }
        if !self.broker.shared().subscribers.has_space(id, filter) {
            let text = format!("a session may have {OF_SESSION} subscriptions, and all together {OF_SITE}");
            return Err((Reason::QuotaExceeded, text));
        }
        let mut advertised = self.broker.advertised.lock().await;
        let covered = advertised.cover(&self.broker.client, &filter.pattern).await;
        let settled = covered.map_err(|error| (Reason::UnspecifiedError, error.to_string()))?;
        let shared = &mut *self.broker.shared();
        Ok((shared.subscribers.subscribe(id, filter, wishes, shared.last_id.clone()), settled))
    }

    pub(super) async fn unsubscribe(&mut self, id: SessionId, request: Unsubscribe) -> Result<Packet, Fault> {
        let end = |text: &bytestring::ByteString| {
            let existed =
                parse(text)?.is_ok_and(|filter| self.broker.shared().subscribers.unsubscribe(id, &filter));
            Ok(if existed {
                UnsubscribeAckReason::Success
            } else {
                UnsubscribeAckReason::NoSubscriptionExisted
            })
        };
        let status = request.topic_filters.iter().map(end).collect::<Result<_, Fault>>()?;
        self.save_subscriptions().await?;
        Ok(UnsubscribeAck {
            packet_id: request.packet_id,
            properties: Vec::new(),
            reason_string: None,
            status,
        }
        .into())
    }

    async fn save_subscriptions(&mut self) -> Result<(), Fault> {
        self.has_changed |= self.expiry_seconds > 0;
        self.save_changes().await.map_err(agent_fault)
    }
}
