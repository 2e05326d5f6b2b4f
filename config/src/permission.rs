//! The checks behind `allow_from` and `allow_to`: which sites may send to a queue, and which may publish or subscribe
//! to a topic. The core calls them through [`Settings`].

use waypost_mcl::{Pattern, QueueName, Topic};
use waypost_routing::SiteName;
use wildmatch::WildMatch;

use crate::settings::Settings;

/// A set of sites, given by patterns in which `*` is any text and `?` one character. `None`, the default, is all sites.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sites(pub Option<Vec<String>>);

impl Sites {
    fn include(&self, site: &SiteName) -> bool {
        self.0.as_ref().is_none_or(|patterns| Self::any_matches(patterns, site))
    }

    /// Whether any of the patterns matches `site`.
    pub fn any_matches(patterns: &[String], site: &SiteName) -> bool {
        patterns.iter().any(|pattern| WildMatch::new(pattern).matches(site.as_str()))
    }
}

/// This site's permissions for the topics that match a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    /// The topics that these permissions cover. If several patterns match a topic, all of them must allow a site.
    pub pattern: Pattern,
    /// The sites whose publications this site accepts.
    pub allow_from: Sites,
    /// The sites that may receive this site's publications.
    pub allow_to: Sites,
}

impl Settings {
    fn topic<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a TopicSettings> {
        self.topics.iter().filter(move |settings| settings.pattern.matches(topic))
    }

    /// Whether `queue` accepts messages from the site `from`.
    pub fn queue_accepts(&self, queue: &QueueName, from: &SiteName) -> bool {
        let stream = queue.without_group();
        self.queue(self.resolve(&stream)).is_none_or(|settings| settings.allow_from.include(from))
    }

    /// Whether this site accepts publications on `topic` from the site `from`.
    pub fn topic_accepts(&self, topic: &Topic, from: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_from.include(from))
    }

    /// Whether this site sends its publications on `topic` to the site `to`.
    pub fn topic_sends_to(&self, topic: &Topic, to: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_to.include(to))
    }
}
