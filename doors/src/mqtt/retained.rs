//! Chooses among the retained values that several sites have published on one topic. MQTT has only one for each topic.

use waypost_mcl::{Client, Error, Message};

/// The newest of one topic's values, unless it is empty.
pub(super) fn newest(values: Vec<Message>) -> Option<Message> {
    let newest = values.into_iter().max_by_key(|value| value.sent);
    newest.filter(|value| !value.body().is_empty() || value.content.large.is_some())
}

/// Whether a message is a replayed value that another site has replaced or removed.
pub(super) async fn is_outdated(client: &Client, message: &Message) -> Result<bool, Error> {
    let Some(topic) = message.topic.as_ref().filter(|_| message.extra.is_replayed) else { return Ok(false) };
    let mut values = client.retained(topic.as_str(), None).await?;
    // As a pattern, the topic also matches its spellings with capitals.
    values.retain(|value| value.topic == message.topic);
    Ok(newest(values).is_none_or(|value| value.id != message.id))
}
