//! The requests that an application or operator makes other than sending and consuming, such as cancel, trace and
//! subscribe.
//!
//! Tests and chaos runs issue them with [`World::command`]. Each answer goes to the ledger, and an unexpected answer
//! counts as a violation.

use waypost_mcl::access::Revocation;
use waypost_mcl::health::{Fleet, FleetTargets};
use waypost_mcl::protocol::{Admin, Answer, Request, Rest, Selection};
use waypost_mcl::wire;
use waypost_mcl::{Ack, QueueName, Refusal, SiteName, Subscription};

use super::app::Purpose;
use super::{Node, World};
use crate::ledger::Serial;

/// A request for a machine's application to make of its agent.
#[derive(Clone, Debug)]
pub enum Command {
    /// Cancel a message that the application has sent.
    Cancel(Serial),
    /// Wait until a message has entered its queue.
    Confirm(Serial),
    /// Trace a message.
    Trace(Serial),
    /// Send a message again under its dedup id, as a program would when run a second time.
    Repeat(Serial),
    /// Redirect the messages that wait for the first site to the second.
    Redirect(SiteName, SiteName),
    /// List the dead letters for the ledger.
    ListDead,
    /// List the dead letters, and retry them.
    RetryDead,
    /// Add a subscription. Its queue needs a consumer.
    Subscribe(Subscription),
    /// Remove a subscription.
    Unsubscribe(Subscription),
    /// List for the ledger the sites and subscriptions that the agent knows.
    ListSites,
    /// List for the ledger the values that the agent retains.
    ListRetained,
    /// Empty a queue or a stream.
    Purge(QueueName),
    /// Delete the dead letters.
    PurgeDead,
    /// Delete the stored replies, and stop polling for more.
    ForgetReplies,
    /// Ask for the health of sites. [`World::fleet`] returns the answer.
    AskHealth(FleetTargets),
    /// Submit a revocation that the mesh key has signed.
    Revoke(Revocation),
    /// Start draining the site (`true`), or stop (`false`).
    Drain(bool),
    /// Pause the links to a site (`true`), or resume them (`false`).
    PauseLink(SiteName, bool),
}

impl World {
    /// Has a machine's application issue a command. A command about a message that has no id yet is skipped.
    pub fn command(&mut self, node: Node, command: Command) {
        self.note(node, |_| format!("asks: {command:?}"));
        let id = |serial: &Serial| self.ledger.id_for(node, *serial);
        let request = match &command {
            Command::Cancel(serial) => id(serial).map(Request::Cancel),
            Command::Confirm(serial) => {
                id(serial).map(|first| Request::Confirm { first, count: 1, ack: Ack::Delivered })
            }
            Command::Trace(serial) => {
                let entry = self.ledger.entry(*serial);
                id(serial).map(|id| Request::Trace(id, (entry.mark != *serial).then(|| entry.to.clone())))
            }
            Command::Repeat(serial) => {
                if id(serial).is_some() && self.ledger.entry(*serial).dedup {
                    self.submit(node, &[*serial]);
                }
                None
            }
            Command::Redirect(from, to) => {
                self.ledger.redirected(node, from, to);
                Some(Request::Admin(Admin::Redirect { from: from.clone(), to: to.clone() }))
            }
            Command::RetryDead if self.is_retrying(node) => None,
            Command::ListDead | Command::RetryDead => {
                Some(Request::Admin(Admin::ListDead(Selection::default())))
            }
            Command::Subscribe(subscription) => {
                self.ledger.subscribing(&self.sites[node.0].spec.name, subscription);
                Some(Request::Admin(Admin::Subscribe(subscription.clone())))
            }
            Command::Unsubscribe(subscription) => {
                self.ledger.unsubscribing(&self.sites[node.0].spec.name, subscription);
                Some(Request::Admin(Admin::Unsubscribe(subscription.clone())))
            }
            Command::ListSites => Some(Request::Admin(Admin::Sites)),
            Command::ListRetained => {
                let pattern = "#".parse().expect("the pattern is valid");
                Some(Request::Admin(Admin::Retained { pattern, filter: None, after: None }))
            }
            Command::Purge(queue) => {
                Some(Request::Admin(Admin::PurgeQueue { queue: queue.clone(), delete: false }))
            }
            Command::AskHealth(whom) => Some(Request::Admin(Admin::Fleet(whom.clone()))),
            Command::PurgeDead => {
                self.ledger.purging_dead();
                Some(Request::Admin(Admin::PurgeDead(Selection::default())))
            }
            Command::Revoke(revocation) => {
                if !revocation.replaced {
                    self.ledger.revoking(&revocation.name);
                }
                Some(Request::Admin(Admin::Enrol(vec![wire::encode(revocation)])))
            }
            Command::Drain(is_draining) => {
                self.ledger.draining(&self.sites[node.0].spec.name);
                Some(Request::Admin(Admin::Drain(*is_draining)))
            }
            Command::PauseLink(name, paused) => {
                Some(Request::Admin(Admin::PauseLink { name: name.clone(), paused: *paused }))
            }
            Command::ForgetReplies => {
                self.sites[node.0].app.stop_polling();
                Some(Request::Admin(Admin::ForgetReplies(Selection::default())))
            }
        };
        if let Some(request) = request {
            if let Command::Cancel(serial) = command {
                self.ledger.cancelling(serial);
            }
            self.sites[node.0].app.ask(request, Purpose::Command(command));
        }
        self.flush_requests(node);
    }

    /// The last answer that a machine's application got to [`Command::AskHealth`].
    pub fn fleet(&self, node: Node) -> Option<&Fleet> {
        self.sites[node.0].fleet.as_ref()
    }

    pub(super) fn command_answered(&mut self, node: Node, command: Command, answer: Answer) {
        self.note(node, |_| format!("answers {command:?}: {answer:?}"));
        let site = &mut self.sites[node.0];
        match (&command, answer) {
            (&Command::Cancel(serial), Answer::Cancelled(cancelled)) => {
                self.ledger.cancelled(serial, cancelled)
            }
            (&Command::Confirm(serial), Answer::Confirmed) => self.ledger.confirmed(serial),
            (&Command::Confirm(serial), Answer::Refused(Refusal::Failed(_, cause))) => {
                self.ledger.failed(self.now, serial, &cause)
            }
            (&Command::Trace(serial), Answer::Trace(trace)) => self.ledger.traced(serial, trace),
            (
                &(Command::Cancel(serial) | Command::Confirm(serial) | Command::Trace(serial)),
                Answer::Refused(Refusal::UnknownMessage(_)),
            ) => self.ledger.unknown(serial),
            (&Command::Trace(serial), Answer::Copies(queues)) => {
                for copy in self.ledger.listed_copies(serial, &queues) {
                    self.command(node, Command::Trace(copy));
                }
            }
            (Command::ListSites, Answer::Sites(sites)) => {
                self.ledger.sites_listed(self.now, &site.spec.name, sites)
            }
            (Command::ListRetained, Answer::Retained(mut values, None)) => {
                values.iter_mut().for_each(|value| _ = self.ledger.recognise(value));
                self.ledger.retained_listed(&site.spec.name, &values)
            }
            (Command::AskHealth(_), Answer::Fleet(fleet)) => site.fleet = Some(fleet),
            (Command::PauseLink(..), Answer::Refused(Refusal::UnknownLink(_))) => {}
            // The temporary queue's consumer left after the subscription was first requested.
            (Command::Subscribe(_), Answer::Refused(Refusal::NoSuchQueue(queue))) if queue.is_temporary() => {
            }
            (Command::Revoke(revocation), Answer::Processed(..)) => {
                self.ledger.revoked(&revocation.name, &site.spec.name)
            }
            (_, Answer::Processed(_, Rest::Done)) => {}
            (_, Answer::Processed(..)) => self.command(node, command),
            (Command::ListDead | Command::RetryDead, Answer::DeadLetters(letters, rest)) => {
                self.dead_listed(node, letters, matches!(command, Command::RetryDead));
                if let Rest::More(after) = rest {
                    let request =
                        Request::Admin(Admin::ListDead(Selection { after, ..Selection::default() }));
                    self.sites[node.0].app.ask(request, Purpose::Command(command));
                }
            }
            (_, answer) => self
                .ledger
                .broken(format!("{} gave an unexpected answer to {command:?}: {answer:?}", site.spec.name)),
        }
    }
}
