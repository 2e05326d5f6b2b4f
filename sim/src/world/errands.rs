//! What an application or operator asks beside sending and consuming.

use waypost_mcl::access::Revocation;
use waypost_mcl::health::{Fleet, Whom};
use waypost_mcl::protocol::{Answer, Request, Rest, Selection, Tend};
use waypost_mcl::wire;
use waypost_mcl::{Ack, QueueName, Refusal, SiteName, Subscription};

use super::app::Purpose;
use super::{Node, World};
use crate::ledger::Serial;

/// Something to ask of an agent.
#[derive(Clone, Debug)]
pub enum Errand {
    /// Cancel a message that the application has sent.
    Cancel(Serial),
    /// Wait until it has entered its queue.
    Confirm(Serial),
    /// Trace it.
    Trace(Serial),
    /// Send it again under its dedup id, as a program that is run a second time would.
    Repeat(Serial),
    /// Send what waits for one site to another.
    Redirect(SiteName, SiteName),
    /// Tell the ledger of every dead letter.
    ListDead,
    /// Do that, and send them again.
    RetryDead,
    /// Add a subscription. Its queue needs a consumer.
    Subscribe(Subscription),
    /// Remove one.
    Unsubscribe(Subscription),
    /// Tell the ledger of the sites and subscriptions that the agent knows.
    ListSites,
    /// Tell the ledger of the values that it retains.
    ListRetained,
    /// Empty a queue or a stream.
    Purge(QueueName),
    /// Delete the dead letters.
    PurgeDead,
    /// Delete the replies, and wait for no more.
    ForgetReplies,
    /// Ask after the health of sites. The answer is kept as the machine's [`fleet`](World::fleet).
    AskHealth(Whom),
    /// Hand in a revocation by the mesh key.
    Revoke(Revocation),
    /// Drain the site, or end that.
    Drain(bool),
    /// Pause the links to a site, or resume them.
    PauseLink(SiteName, bool),
}

impl World {
    /// Has a machine's application run an errand. One about a message that has no id yet is dropped.
    pub fn errand(&mut self, node: Node, errand: Errand) {
        self.note(node, |_| format!("asks: {errand:?}"));
        let id = |serial: &Serial| self.ledger.id_for(node, *serial);
        let request = match &errand {
            Errand::Cancel(serial) => id(serial).map(Request::Cancel),
            Errand::Confirm(serial) => {
                id(serial).map(|first| Request::Confirm { first, count: 1, ack: Ack::Delivered })
            }
            Errand::Trace(serial) => {
                let entry = self.ledger.entry(*serial);
                id(serial).map(|id| Request::Trace(id, (entry.mark != *serial).then(|| entry.to.clone())))
            }
            Errand::Repeat(serial) => {
                if id(serial).is_some() && self.ledger.entry(*serial).dedup {
                    self.hand_in(node, &[*serial]);
                }
                None
            }
            Errand::Redirect(from, to) => {
                self.ledger.redirected(node, from, to);
                Some(Request::Tend(Tend::Redirect { from: from.clone(), to: to.clone() }))
            }
            Errand::RetryDead if self.is_retrying(node) => None,
            Errand::ListDead | Errand::RetryDead => Some(Request::Tend(Tend::ListDead(Selection::default()))),
            Errand::Subscribe(subscription) => {
                self.ledger.subscribing(&self.sites[node.0].spec.name, subscription);
                Some(Request::Tend(Tend::Subscribe(subscription.clone())))
            }
            Errand::Unsubscribe(subscription) => {
                self.ledger.unsubscribing(&self.sites[node.0].spec.name, subscription);
                Some(Request::Tend(Tend::Unsubscribe(subscription.clone())))
            }
            Errand::ListSites => Some(Request::Tend(Tend::Sites)),
            Errand::ListRetained => {
                let pattern = "#".parse().expect("it is a pattern");
                Some(Request::Tend(Tend::Retained { pattern, filter: None, after: None }))
            }
            Errand::Purge(queue) => {
                Some(Request::Tend(Tend::PurgeQueue { queue: queue.clone(), delete: false }))
            }
            Errand::AskHealth(whom) => Some(Request::Tend(Tend::Fleet(whom.clone()))),
            Errand::PurgeDead => {
                self.ledger.purging_dead();
                Some(Request::Tend(Tend::PurgeDead(Selection::default())))
            }
            Errand::Revoke(revocation) => {
                if !revocation.replaced {
                    self.ledger.revoking(&revocation.name);
                }
                Some(Request::Tend(Tend::Enrol(vec![wire::encode(revocation)])))
            }
            Errand::Drain(is_draining) => {
                self.ledger.draining(&self.sites[node.0].spec.name);
                Some(Request::Tend(Tend::Drain(*is_draining)))
            }
            Errand::PauseLink(name, paused) => {
                Some(Request::Tend(Tend::PauseLink { name: name.clone(), paused: *paused }))
            }
            Errand::ForgetReplies => {
                self.sites[node.0].app.stop_polling();
                Some(Request::Tend(Tend::ForgetReplies(Selection::default())))
            }
        };
        if let Some(request) = request {
            if let Errand::Cancel(serial) = errand {
                self.ledger.cancelling(serial);
            }
            self.sites[node.0].app.ask(request, Purpose::Errand(errand));
        }
        self.speak(node);
    }

    /// What a machine's application was last told of the fleet.
    pub fn fleet(&self, node: Node) -> Option<&Fleet> {
        self.sites[node.0].fleet.as_ref()
    }

    pub(super) fn errand_answered(&mut self, node: Node, errand: Errand, answer: Answer) {
        self.note(node, |_| format!("answers {errand:?}: {answer:?}"));
        let site = &mut self.sites[node.0];
        match (&errand, answer) {
            (&Errand::Cancel(serial), Answer::Cancelled(cancelled)) => {
                self.ledger.cancelled(serial, cancelled)
            }
            (&Errand::Confirm(serial), Answer::Confirmed) => self.ledger.confirmed(serial),
            (&Errand::Confirm(serial), Answer::Refused(Refusal::Failed(_, cause))) => {
                self.ledger.failed(self.now, serial, &cause)
            }
            (&Errand::Trace(serial), Answer::Trace(trace)) => self.ledger.traced(serial, trace),
            (
                &(Errand::Cancel(serial) | Errand::Confirm(serial) | Errand::Trace(serial)),
                Answer::Refused(Refusal::UnknownMessage(_)),
            ) => self.ledger.unknown(serial),
            (&Errand::Trace(serial), Answer::Copies(queues)) => {
                for copy in self.ledger.listed_copies(serial, &queues) {
                    self.errand(node, Errand::Trace(copy));
                }
            }
            (Errand::ListSites, Answer::Sites(sites)) => self.ledger.shown(self.now, &site.spec.name, sites),
            (Errand::ListRetained, Answer::Retained(mut values, None)) => {
                values.iter_mut().for_each(|value| _ = self.ledger.recognise(value));
                self.ledger.retains(&site.spec.name, &values)
            }
            (Errand::AskHealth(_), Answer::Fleet(fleet)) => site.fleet = Some(fleet),
            (Errand::PauseLink(..), Answer::Refused(Refusal::UnknownLink(_))) => {}
            // The consumer of the temporary queue has left since the subscription was first asked for.
            (Errand::Subscribe(_), Answer::Refused(Refusal::NoSuchQueue(queue))) if queue.is_temporary() => {}
            (Errand::Revoke(revocation), Answer::Tended(..)) => {
                self.ledger.revoked(&revocation.name, &site.spec.name)
            }
            (_, Answer::Tended(_, Rest::Done)) => {}
            (_, Answer::Tended(..)) => self.errand(node, errand),
            (Errand::ListDead | Errand::RetryDead, Answer::DeadLetters(letters, rest)) => {
                self.dead_listed(node, letters, matches!(errand, Errand::RetryDead));
                if let Rest::More(after) = rest {
                    let request = Request::Tend(Tend::ListDead(Selection { after, ..Selection::default() }));
                    self.sites[node.0].app.ask(request, Purpose::Errand(errand));
                }
            }
            (_, answer) => {
                self.ledger.broken(format!("{} answered {errand:?} with {answer:?}", site.spec.name))
            }
        }
    }
}
