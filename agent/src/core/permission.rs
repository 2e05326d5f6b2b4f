//! Which sites' messages a site takes, and to which it gives its publications. A site is judged by its signature,
//! whichever way its message came.

use waypost_routing::SiteName;

use super::context::Context;
use super::io::{Audit, AuditKind, Output};
use super::parcel::{Letter, Mailbox};

impl Context {
    /// How many of the first letters from `origin` are all allowed into a mailbox, or else how many all are not.
    pub(crate) fn allowed(
        &self,
        mailbox: &Mailbox,
        origin: &SiteName,
        letters: &[Letter],
    ) -> Result<usize, usize> {
        let Mailbox::Queue(queue) = mailbox else { return Ok(letters.len()) };
        if !self.settings.queue_takes(queue, origin) {
            return Err(letters.len());
        }
        // A caller chooses where its reply goes, and must not reach through that what it may not send to.
        let is_allowed = |letter: &Letter| {
            letter
                .outcome
                .as_ref()
                .is_none_or(|outcome| self.settings.queue_takes(queue, outcome.request.origin()))
                && letter.topic.as_ref().is_none_or(|topic| self.settings.topic_takes(topic, origin))
        };
        let first = letters.first().is_none_or(is_allowed);
        let alike = letters.iter().take_while(|letter| is_allowed(letter) == first).count();
        if first { Ok(alike) } else { Err(alike) }
    }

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
