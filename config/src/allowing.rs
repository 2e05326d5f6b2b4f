//! What all the lists in the [`Settings`] together say about a site.
//!
//! The core decides by itself what holds for a site of which no list speaks, because that depends on the roles of the two
//! sites.

use waypost_mcl::{QueueName, Topic};
use waypost_routing::SiteName;

use crate::permission::{Permission, Sites, TopicSettings};
use crate::settings::{QueueSettings, Settings};

impl Settings {
    /// The `allow_from` that holds for a queue.
    pub fn allow_from_of(&self, queue: &QueueName) -> &Sites {
        self.inherited(self.resolve(&queue.without_group()), |table| &table.allow_from)
    }

    /// Whether each message for a queue goes in the audit log.
    pub fn is_audited(&self, queue: &QueueName) -> bool {
        self.tables_for(queue).find_map(|table| table.audit).unwrap_or(false)
    }

    /// Whether this site may send to the queue of this name at the site `to`.
    pub fn queue_allows_to(&self, queue: &QueueName, to: &SiteName) -> Permission {
        self.inherited(queue, |table| &table.allow_to).judge(to)
    }

    /// Whether this site accepts publications on `topic` from the site `from`.
    pub fn topic_allows_from(&self, topic: &Topic, from: &SiteName) -> Permission {
        self.judge_topic(topic, |table| table.allow_from.judge(from))
    }

    /// Whether this site sends its publications on `topic` to the site `to`.
    pub fn topic_allows_to(&self, topic: &Topic, to: &SiteName) -> Permission {
        self.judge_topic(topic, |table| table.allow_to.judge(to))
    }

    /// The list of the most specific table that covers a queue and sets that list. So a table that is added for some
    /// other setting does not lift a pattern's restriction.
    fn inherited(&self, queue: &QueueName, list: impl Fn(&QueueSettings) -> &Sites) -> &Sites {
        const UNSET: &Sites = &Sites(None);
        self.tables_for(queue).map(list).find(|sites| sites.0.is_some()).unwrap_or(UNSET)
    }

    fn judge_topic(&self, topic: &Topic, judge: impl Fn(&TopicSettings) -> Permission) -> Permission {
        let of_table = |table: &TopicSettings| match table.pattern.matches_words(topic).then(|| judge(table))
        {
            // A wildcard restricts events too, but only a pattern that names them can open them.
            Some(Permission::Allowed) if !table.pattern.matches(topic) => Permission::Unset,
            permission => permission.unwrap_or(Permission::Unset),
        };
        self.topics.iter().map(of_table).max().unwrap_or(Permission::Unset)
    }
}

#[cfg(test)]
mod tests {
    use super::Permission::{Allowed, Denied, Unset};
    use crate::Config;
    use crate::settings::Settings;

    fn settings(text: &str) -> Settings {
        Config::parse(text).unwrap().settings(&"hq".parse().unwrap(), 1 << 30)
    }

    #[test]
    fn queue_inherits_permissions_and_audit_from_the_patterns_that_cover_it() {
        let settings = settings(
            "[queue.'*']\nallow_from = ['hq']\nallow_to = ['hq']\naudit = true\n\
             [queue.'pay*']\nmax_messages = 9\n\
             [queue.payments]\nmax_attempts = 5\n\
             [queue.notes]\nallow_from = ['*']\naudit = false",
        );
        let shop = "shop".parse().unwrap();
        let of = |queue: &str| {
            let queue = queue.parse().unwrap();
            let from = settings.allow_from_of(&queue).judge(&shop);
            (from, settings.queue_allows_to(&queue, &shop), settings.is_audited(&queue))
        };
        assert_eq!(["payments", "payroll", "other"].map(of), [(Denied, Denied, true); 3]);
        assert_eq!([of("notes"), of("_reply")], [(Allowed, Denied, false), (Unset, Unset, false)]);
    }

    #[test]
    fn wildcard_restricts_events_but_does_not_open_them() {
        let to = |text: &str, topic: &str| {
            let (settings, topic) = (settings(text), topic.parse().unwrap());
            ["shop", "depot"].map(|site| settings.topic_allows_to(&topic, &site.parse().unwrap()))
        };
        assert_eq!(to("[topic.'#']\nallow_to = ['shop']", "news"), [Allowed, Denied]);
        assert_eq!(to("[topic.'#']\nallow_to = ['shop']", "waypost.gap"), [Unset, Denied]);
        assert_eq!(to("[topic.'waypost.#']\nallow_to = ['shop']", "waypost.gap"), [Allowed, Denied]);
        assert_eq!(to("[topic.'waypost.#']\nallow_to = ['shop']", "news"), [Unset, Unset]);
    }
}
