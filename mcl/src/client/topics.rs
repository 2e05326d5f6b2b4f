//! Publishing and subscribing, lists of sites, and what the mesh's sites offer.

use futures_util::Stream;

use super::{Client, Consuming, Error, Many, Named, One, Query, Result, Sending};
use crate::limits::SITES;
use crate::protocol::{Answer, Request, Tend};
use crate::{
    AddressError, Content, Invalid, KnownSite, ListName, Message, Options, Pattern, QueueName, Recipients,
    SiteName, Subscription, Topic,
};

impl Client {
    /// Sends a message to every queue that has a matching subscription, as far as this site knows of them.
    pub fn publish(&self, topic: impl Named<Topic>, content: impl Into<Content>) -> Sending<One> {
        Sending::new(self, topic.named().map(Recipients::Subscribers), None, One(content.into()))
    }

    /// Withdraws this site's retained value of a topic, here and at every site that keeps a copy. No queue gets a
    /// message for that.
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

    /// Takes the publications on some topics, and their retained values, for as long as the consumer lasts.
    /// Its [filter](Consuming::filter) is checked at their publishers' sites.
    pub fn subscribe(&self, pattern: impl Named<Pattern>) -> Consuming {
        self.consume_temporary().subscribed(pattern.named())
    }

    /// Has the publications on some topics enter a queue of this site, whether or not any program runs. Returns
    /// whether the subscription is new.
    pub fn add_subscription(
        &self,
        pattern: impl Named<Pattern>,
        queue: impl Named<QueueName>,
        filter: Option<&str>,
    ) -> Query<bool> {
        self.tend_once(subscription(pattern, queue, filter).map(Tend::Subscribe), |answer| {
            Ok(count(answer)? > 0)
        })
    }

    /// Removes a subscription, or with no filter all those of its pattern and queue, and counts them. The queue
    /// stays, and what is already on its way still enters it.
    pub fn remove_subscription(
        &self,
        pattern: impl Named<Pattern>,
        queue: impl Named<QueueName>,
        filter: Option<&str>,
    ) -> Query<u64> {
        self.tend_once(subscription(pattern, queue, filter).map(Tend::Unsubscribe), count)
    }

    /// The retained values that this site has published or is subscribed to, by topic and origin.
    pub fn retained(&self, pattern: impl Named<Pattern>, filter: Option<&str>) -> Query<Vec<Message>> {
        let (client, pattern, filter) = (self.clone(), pattern.named(), filter.map(String::from));
        Query::of(async move |timeout| {
            let (pattern, mut values, mut after) = (pattern?, Vec::new(), None);
            loop {
                let request = Tend::Retained { pattern: pattern.clone(), filter: filter.clone(), after };
                match client.ask(&Request::Tend(request), timeout).await? {
                    Answer::Retained(some, next) => {
                        values.extend(some);
                        after = next;
                    }
                    other => return Err(Error::instead(other)),
                }
                if after.is_none() {
                    return Ok(values);
                }
            }
        })
    }

    /// Every site that this one has heard of, with its services and subscriptions.
    pub fn sites(&self) -> Query<Vec<KnownSite>> {
        self.tend_once(Ok(Tend::Sites), |answer| match answer {
            Answer::Sites(sites) => Ok(sites),
            other => Err(Error::instead(other)),
        })
    }

    /// Sets the sites that `QUEUE@list:NAME` means at this site. Returns whether there was such a list before.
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
                Ok(Tend::SetList(name, sites))
            }
        });
        self.tend_once(request, |answer| Ok(count(answer)? > 0))
    }

    /// Deletes a list. Returns whether there was one.
    pub fn delete_list(&self, name: impl Named<ListName>) -> Query<bool> {
        self.tend_once(name.named().map(|name| Tend::SetList(name, Vec::new())), |answer| {
            Ok(count(answer)? > 0)
        })
    }

    /// This site's lists.
    pub fn lists(&self) -> Query<Vec<(ListName, Vec<SiteName>)>> {
        self.tend_once(Ok(Tend::Lists), |answer| match answer {
            Answer::Lists(lists) => Ok(lists),
            other => Err(Error::instead(other)),
        })
    }

    pub(super) fn tend_once<T: Send + 'static>(
        &self,
        request: Result<Tend>,
        read: fn(Answer) -> Result<T>,
    ) -> Query<T> {
        let client = self.clone();
        Query::of(async move |timeout| read(client.ask(&Request::Tend(request?), timeout).await?))
    }
}

fn subscription(
    pattern: impl Named<Pattern>,
    queue: impl Named<QueueName>,
    filter: Option<&str>,
) -> Result<Subscription> {
    Ok(Subscription::new(queue.named()?, pattern.named()?, filter.map(String::from)))
}

pub(super) fn count(answer: Answer) -> Result<u64> {
    if let Answer::Tended(count, _) = answer { Ok(count) } else { Err(Error::instead(answer)) }
}
