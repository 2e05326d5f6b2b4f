//! Which sites' messages a site takes, and to which it gives its publications. A site is judged by its signature,
//! whichever way its message came.

use waypost_mcl::{Pattern, QueueName, Topic};
use waypost_routing::SiteName;
use wildmatch::WildMatch;

use super::context::Context;
use super::io::{Audit, AuditKind, Output};
use super::parcel::{Letter, Mailbox};
use super::settings::Settings;

/// Some sites, by patterns in which `*` is any text and `?` one character. By default, all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sites(pub Option<Vec<String>>);

impl Sites {
    fn include(&self, site: &SiteName) -> bool {
        self.0.as_ref().is_none_or(|patterns| Self::any_matches(patterns, site))
    }

    pub(crate) fn any_matches(patterns: &[String], site: &SiteName) -> bool {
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

    pub(crate) fn queue_takes(&self, queue: &QueueName, from: &SiteName) -> bool {
        let stream = queue.without_group();
        self.queue(self.resolve(&stream)).is_none_or(|settings| settings.allow_from.include(from))
    }

    pub(crate) fn topic_takes(&self, topic: &Topic, from: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_from.include(from))
    }

    pub(crate) fn topic_goes(&self, topic: &Topic, to: &SiteName) -> bool {
        self.topic(topic).all(|settings| settings.allow_to.include(to))
    }

    /// How many of the first letters from `origin` are all allowed into a mailbox, or else how many all are not.
    pub(crate) fn allowed(
        &self,
        mailbox: &Mailbox,
        origin: &SiteName,
        letters: &[Letter],
    ) -> Result<usize, usize> {
        let Mailbox::Queue(queue) = mailbox else { return Ok(letters.len()) };
        if !self.queue_takes(queue, origin) {
            return Err(letters.len());
        }
        // A caller chooses where its reply goes, and must not reach through that what it may not send to.
        let is_allowed = |letter: &Letter| {
            letter.outcome.as_ref().is_none_or(|outcome| self.queue_takes(queue, outcome.request.origin()))
                && letter.topic.as_ref().is_none_or(|topic| self.topic_takes(topic, origin))
        };
        let first = letters.first().is_none_or(is_allowed);
        let alike = letters.iter().take_while(|letter| is_allowed(letter) == first).count();
        if first { Ok(alike) } else { Err(alike) }
    }
}

impl Context {
    /// It is written ahead of the commit, so that nothing is done which the log lacks.
    pub(crate) fn audit(&mut self, kind: AuditKind, who: impl ToString, what: String) {
        self.emit(Output::Audit(Audit { kind, who: who.to_string(), what }));
    }

    pub(crate) fn audit_refusal(&mut self, site: &SiteName, what: String) {
        self.audit(AuditKind::Refusal, format!("site {site}"), what);
    }

    pub(crate) fn audit_turning_away(&mut self, mailbox: &Mailbox, origin: &SiteName, count: usize) {
        if let Mailbox::Queue(queue) = mailbox {
            self.audit_refusal(origin, format!("{count} messages for {queue}: allow_from leaves it out"));
        }
    }
}
