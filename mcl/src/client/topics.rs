//! The client's methods for publishing and subscribing, for lists of sites, and for what other sites advertise.

use std::time::Duration;

use futures_util::{Stream, TryStreamExt, stream};

use super::{Client, Consuming, Error, Many, Named, One, Query, Result, Sending};
use crate::headers::REMOVED;
use crate::limits::SITES;
use crate::protocol::{Admin, Answer, Request};
use crate::{
    AddressError, Content, Invalid, KnownSite, ListName, Message, Options, Pattern, QueueName, Recipients,
    SiteName, Subscription, Topic,
};

impl Client {
    /// Sends a copy of a message to every queue with a matching subscription that this site knows of.
    ///
    /// Each copy has the guarantees of a [`send`](Self::send). A publication with no subscribers succeeds with a
    /// [notice](crate::Notice::NoSubscribers), unless it is [strict](Sending::strict).
    pub fn publish(&self, topic: impl Named<Topic>, content: impl Into<Content>) -> Sending<One> {
        Sending::new(self, topic.named().map(Recipients::Subscribers), None, One(content.into()))
    }

    /// Clears this site's retained value of a topic, here and at every site that has a copy. Subscribers get no message
    /// about it.
    pub fn clear_retained(&self, topic: impl Named<Topic>) -> Sending<One> {
        self.publish(topic, Content::default()).options(Options {
            retain: true,
            clear: true,
            ..Options::default()
        })
    }

    /// As [`send_all`](Self::send_all), but each message is published.
    pub fn publish_all<S>(&self, topic: impl Named<Topic>, messages: S) -> Sending<Many<S>>
    where
        S: Stream<Item: Into<Content>>,
    {
        Sending::new(self, topic.named().map(Recipients::Subscribers), None, Many(messages))
    }

    /// Receives the publications and retained values that match `pattern`, through a temporary queue.
    ///
    /// The subscription ends with the consumer. For one that lasts, use [`add_subscription`](Self::add_subscription). A
    /// [filter](Consuming::filter) is applied at the publishers' sites.
    pub fn subscribe(&self, pattern: impl Named<Pattern>) -> Consuming {
        self.consume_temporary().subscribed(pattern.named())
    }

    /// Subscribes a queue at this site to the topics that match `pattern`. The subscription is stored, so publications
    /// enter the queue even while no program is running.
    ///
    /// Returns `false` if the subscription already existed.
    pub fn add_subscription(
        &self,
        pattern: impl Named<Pattern>,
        queue: impl Named<QueueName>,
        filter: Option<&str>,
    ) -> Query<bool> {
        self.admin_once(subscription(pattern, queue, filter).map(Admin::Subscribe), |answer| {
            Ok(count(answer)? > 0)
        })
    }

    /// Removes a subscription, and returns how many were removed. With no filter, it removes every subscription of this
    /// queue to this pattern.
    ///
    /// The queue stays, and publications that are already on their way still enter it.
    pub fn remove_subscription(
        &self,
        pattern: impl Named<Pattern>,
        queue: impl Named<QueueName>,
        filter: Option<&str>,
    ) -> Query<u64> {
        self.admin_once(subscription(pattern, queue, filter).map(Admin::Unsubscribe), count)
    }

    /// Lists the matching retained values that this site has, sorted by topic and origin. A site has the values that it
    /// published or subscribes to.
    ///
    /// A value is left out if an MQTT client has removed the topic's values since it was published.
    pub fn retained(&self, pattern: impl Named<Pattern>, filter: Option<&str>) -> Query<Vec<Message>> {
        let (client, pattern, filter) = (self.clone(), pattern.named(), filter.map(String::from));
        Query::of(async move |timeout| {
            let mut values = client.retained_by_topic(pattern?, filter, timeout).try_concat().await?;
            for value in &mut values {
                client.load(value).await?;
            }
            Ok(values)
        })
    }

    /// As [`retained`](Self::retained), but yields the values of one topic at a time, and holds only a page in memory.
    #[doc(hidden)]
    pub fn retained_by_topic(
        &self,
        pattern: Pattern,
        filter: Option<String>,
        timeout: Option<Duration>,
    ) -> impl Stream<Item = Result<Vec<Message>>> + Send + use<> {
        let client = self.clone();
        // The state is where the next page starts, and the values of the last topic, which may go on in that page.
        let pages = stream::try_unfold(Some((None, Vec::new())), move |state| {
            let (client, pattern, filter) = (client.clone(), pattern.clone(), filter.clone());
            async move {
                let Some((after, mut values)) = state else { return Ok(None) };
                let next = match client
                    .ask(&Request::Admin(Admin::Retained { pattern, filter, after }), timeout)
                    .await?
                {
                    Answer::Retained(page, next) => {
                        values.extend(page);
                        next
                    }
                    other => return Err(Error::from_answer(other)),
                };
                let mut topics = Vec::from_iter(
                    values.chunk_by(|one: &Message, next| one.topic == next.topic).map(<[_]>::to_vec),
                );
                let state = next.map(|after| (Some(after), topics.pop().unwrap_or_default()));
                Ok(Some((stream::iter(topics.into_iter().map(without_removed).map(Ok)), state)))
            }
        });
        pages.try_flatten()
    }

    /// Lists every site that this site has heard of, with its services and subscriptions. A leaf first asks its relay
    /// about all the other leaves, if its link is up.
    pub fn sites(&self) -> Query<Vec<KnownSite>> {
        self.list_sites(Admin::Sites)
    }

    /// As [`sites`](Self::sites), but a leaf does not ask about other leaves.
    #[doc(hidden)]
    pub fn known_sites(&self) -> Query<Vec<KnownSite>> {
        self.list_sites(Admin::KnownSites)
    }

    fn list_sites(&self, request: Admin) -> Query<Vec<KnownSite>> {
        self.admin_once(Ok(request), |answer| match answer {
            Answer::Sites(sites) => Ok(sites),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Sets the sites that the address `QUEUE@list:NAME` means at this site. There must be at least one.
    ///
    /// Returns whether this replaced an existing list.
    pub fn set_list(
        &self,
        name: impl Named<ListName>,
        sites: impl IntoIterator<Item: Named<SiteName>>,
    ) -> Query<bool> {
        let request = name.named().and_then(|name| {
            let sites = sites.into_iter().map(Named::named).collect::<Result<Vec<_>>>()?;
            if sites.len() > SITES {
                Err(AddressError::TooManySites.into())
            } else if sites.is_empty() {
                Err(Invalid::EmptyList.into())
            } else {
                Ok(Admin::SetList(name, sites))
            }
        });
        self.admin_once(request, |answer| Ok(count(answer)? > 0))
    }

    /// Deletes a list of sites, and returns whether it existed.
    pub fn delete_list(&self, name: impl Named<ListName>) -> Query<bool> {
        self.admin_once(name.named().map(|name| Admin::SetList(name, Vec::new())), |answer| {
            Ok(count(answer)? > 0)
        })
    }

    /// The lists of sites that are defined at this site.
    pub fn lists(&self) -> Query<Vec<(ListName, Vec<SiteName>)>> {
        self.admin_once(Ok(Admin::Lists), |answer| match answer {
            Answer::Lists(lists) => Ok(lists),
            other => Err(Error::from_answer(other)),
        })
    }

    /// A query for an administration request that the agent finishes in one step.
    pub(super) fn admin_once<T: Send + 'static>(
        &self,
        request: Result<Admin>,
        read: fn(Answer) -> Result<T>,
    ) -> Query<T> {
        let client = self.clone();
        Query::of(async move |timeout| read(client.ask(&Request::Admin(request?), timeout).await?))
    }
}

/// Leaves out those of a topic's values that mark a removal, and the older ones.
fn without_removed(mut values: Vec<Message>) -> Vec<Message> {
    let marks = values.iter().filter(|value| value.content.header(REMOVED).is_some());
    let removed_at = marks.map(|mark| mark.sent).max();
    values.retain(|value| Some(value.sent) > removed_at);
    values
}

fn subscription(
    pattern: impl Named<Pattern>,
    queue: impl Named<QueueName>,
    filter: Option<&str>,
) -> Result<Subscription> {
    Ok(Subscription::new(queue.named()?, pattern.named()?, filter.map(String::from)))
}

pub(super) fn count(answer: Answer) -> Result<u64> {
    if let Answer::Processed(count, _) = answer { Ok(count) } else { Err(Error::from_answer(answer)) }
}
