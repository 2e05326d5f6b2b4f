//! Which sites may send to a queue, and use a topic.

use waypost_mcl::{Pattern, QueueName, Topic};
use waypost_routing::SiteName;
use wildmatch::WildMatch;

use crate::settings::Settings;

/// Some sites, by patterns in which `*` is any text and `?` one character. By default, all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sites(pub Option<Vec<String>>);

impl Sites {
    fn include(&self, site: &SiteName) -> bool {
        self.0.as_ref().is_none_or(|patterns| Self::any_matches(patterns, site))
    }

    /// Whether one of the patterns matches a site.
    pub fn any_matches(patterns: &[String], site: &SiteName) -> bool {
        patterns.iter().any(|pattern| WildMatch::new(pattern).matches(site.as_str()))
    }
}

/// Who may use some topics, as far as this site is concerned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    /// The topics. Where several patterns match, each must allow.
    pub pattern: Pattern,
    /// The sites whose publications it takes.
    pub allow_from: Sites,
    /// The sites whose subscriptions get its own.
    pub allow_to: Sites,
}

impl Settings {
    fn topic<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a TopicSettings> {
        self.topics.iter().filter(move |settings| settings.pattern.matches(topic))
    }

    /// Whether a queue takes the messages of a site.
    pub fn queue_takes(&self, queue: &QueueName, from: &SiteName) -> bool {
        let stream = queue.without_group();
        self.queue(self.resolve(&stream)).is_none_or(|settings| settings.allow_from.include(from))
    }

    /// Whether this site takes the publications that a site makes on a topic.
    pub fn topic_takes(&self, topic: &Topic, from: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_from.include(from))
    }

    /// Whether this site gives a site its publications on a topic.
    pub fn topic_goes(&self, topic: &Topic, to: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_to.include(to))
    }
}
