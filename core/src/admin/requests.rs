//! Answers the administrative requests of clients. A request does at most a page of work, and its answer says whether
//! the client must ask again for the rest.

use waypost_config::filter::Filter;
use waypost_mcl::Refusal;
use waypost_mcl::access::AuditKind;
use waypost_mcl::protocol::{Admin, Answer, Rest};

use super::diagnostics::Diagnostics;
use super::fleet::FleetMonitor;
use super::{members, resending, selection, status};
use crate::links::Links;
use crate::mailboxes::{DeadRow, Mailboxes, Replies};
use crate::mesh::Mesh;
use crate::model::{Refusable, Result};
use crate::send::Broker;
use crate::state::{door_rows, retained};
use crate::store::Table;
use crate::subscriptions::Subscriptions;
use crate::txn::Txn;

/// The state that exists only for operators.
pub(crate) struct Administration {
    pub(crate) diagnostics: Diagnostics,
    pub(crate) fleet: FleetMonitor,
}

impl Administration {
    pub(crate) fn recover(tx: &Txn) -> Result<Self> {
        Ok(Self { diagnostics: Diagnostics::recover(tx)?, fleet: FleetMonitor::default() })
    }

    /// Answers an administrative request. The caller must pass reloads and backups to the driver instead.
    pub(crate) fn serve(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        links: &mut Links,
        broker: &mut Broker,
        subscriptions: &mut Subscriptions,
        request: Admin,
    ) -> Refusable<Answer> {
        let Self { diagnostics, fleet } = self;
        let Mailboxes { queues, replies, dead } = &mut broker.mailboxes;
        Ok(match request {
            Admin::ShowDead(id) => {
                let found = tx.store.lowest::<DeadRow>(&Table::DeadLetters.key().message(&id))?;
                let row = found.ok_or(Refusal::UnknownDeadLetter(id))?;
                Answer::DeadLetter(row.report(tx).into(), row.message(&tx.store)?.into())
            }
            Admin::ShowDeadCopy(id, to) => {
                let row = DeadRow::load(&tx.store, &id, &to)?.ok_or(Refusal::UnknownDeadLetter(id))?;
                Answer::DeadLetter(row.report(tx).into(), row.message(&tx.store)?.into())
            }
            Admin::RetryDeadCopies(copies) => {
                let rows = selection::dead_copies(&tx.store, copies)?;
                resending::retry(tx, mesh, broker, &rows, Rest::Done)?
            }
            Admin::PurgeDeadCopies(copies) => {
                let rows = selection::dead_copies(&tx.store, copies)?;
                rows.iter().try_for_each(|row| dead.remove(tx, row))?;
                done(rows.len() as u64)
            }
            Admin::ListDead(selection) => {
                let (rows, rest) = selection::dead_letters(&tx.store, &selection)?;
                Answer::DeadLetters(rows.iter().map(|row| row.report(tx)).collect(), rest)
            }
            Admin::RetryDead(selection) => {
                let (rows, rest) = selection::dead_letters(&tx.store, &selection)?;
                resending::retry(tx, mesh, broker, &rows, rest)?
            }
            Admin::PurgeDead(selection) => {
                let (rows, rest) = selection::dead_letters(&tx.store, &selection)?;
                rows.iter().try_for_each(|row| dead.remove(tx, row))?;
                if selection.ids.is_empty() && selection.queue.is_none() {
                    dead.forget_dropped(tx);
                }
                Answer::Processed(rows.len() as u64, rest)
            }
            Admin::ListReplies(selection) => {
                let (rows, rest) = selection::replies(&tx.store, &selection)?;
                Answer::Replies(rows.iter().filter_map(Replies::report).collect(), rest)
            }
            Admin::ForgetReplies(selection) => {
                let (rows, rest) = selection::replies(&tx.store, &selection)?;
                rows.iter().try_for_each(|row| replies.forget(tx, row))?;
                Answer::Processed(rows.len() as u64, rest)
            }
            Admin::PurgeQueue { queue, delete } => match queues.find(&tx.settings, &queue) {
                queue if queues.knows(&queue) => progress(queues.purge(tx, &queue, delete)?),
                queue => return Err(Refusal::NoSuchQueue(queue).into()),
            },
            Admin::OpenQueue { queue, offset } => Answer::Processed(0, queues.open_at(tx, &queue, offset)?),
            Admin::ShowLeased(lease) => {
                Answer::Leased(queues.leased(tx, &lease)?.ok_or(Refusal::Lapsed)?.into())
            }
            Admin::Subscribe(subscription) => {
                let queue = tx.settings.resolve(&subscription.queue).clone();
                queues.check_exists(&tx.settings, &queue)?;
                let is_new = subscriptions.add(tx, mesh, subscription)?;
                queues.create(tx, &queue);
                done(is_new)
            }
            Admin::Unsubscribe(subscription) => done(subscriptions.remove(tx, mesh, subscription)?),
            Admin::Retained { pattern, filter, after } => {
                let filter = filter.map(|text| text.parse::<Filter>()).transpose().map_err(Refusal::from)?;
                let (found, next) = retained::search(tx, &pattern, filter.as_ref(), after.as_ref())?;
                Answer::Retained(found.into_iter().map(|(.., message)| message).collect(), next)
            }
            Admin::DoorRows { prefix, after } => {
                Answer::DoorRows(door_rows::page(&tx.store, &prefix, after.as_deref())?)
            }
            Admin::Lists => Answer::Lists(broker.lists.all()),
            Admin::SetList(name, sites) => done(broker.lists.set(&mut tx.store, name, sites)?),
            Admin::Redirect { from, to } if from == to => done(0_u64),
            Admin::Redirect { to, .. } if !mesh.router.knows(&to) && !mesh.is_leaf() => {
                return Err(Refusal::UnknownSite(to).into());
            }
            Admin::Redirect { to, .. } if mesh.is_relay_only(&to) => {
                return Err(Refusal::RelayOnly(to).into());
            }
            Admin::Redirect { from, to } => resending::redirect(tx, mesh, broker, &from, &to)?,
            Admin::Membership => Answer::Membership(mesh.membership.enrolments()),
            Admin::Members => Answer::Members(members::report(tx, mesh)),
            Admin::Appointment => match mesh.membership.appointment(&tx.site) {
                Some(appointment) => Answer::Part(appointment.clone()),
                None => return Err(Refusal::NotAdminSite(tx.site.clone()).into()),
            },
            Admin::Enrol(enrolments) => {
                done(enrolments.iter().filter(|it| mesh.enrol(&mut tx.store, it)).count() as u64)
            }
            Admin::Drain(is_draining) => {
                if mesh.set_draining(tx, is_draining) {
                    let action = if is_draining { "drain" } else { "drain --cancel" };
                    tx.audit(AuditKind::Action, "local", action.into());
                }
                let status = status::status(tx, mesh, broker, diagnostics);
                done(status::left_to_drain(tx, &mesh.router, broker, &status)?)
            }
            Admin::ForgetLosses => progress(diagnostics.losses.forget(tx)),
            Admin::Links => Answer::Links(links.statuses(tx)),
            Admin::Survey => Answer::Survey(status::survey(tx, links, broker, diagnostics).into()),
            Admin::PauseLink { name, paused } => done(links.accounts.pause(tx, name, paused)?),
            Admin::Sites | Admin::KnownSites => Answer::Sites(status::sites(tx, mesh)),
            Admin::Checkup => Answer::Checkup(diagnostics.checkup(tx, mesh, links, broker).into()),
            Admin::Fleet(targets) => fleet.report(tx, mesh, links, broker, diagnostics, &targets)?,
            Admin::Reload | Admin::Backup(_) => unreachable!("reloads and backups are passed to the driver"),
        })
    }
}

/// The answer to a request that has processed `count` items, and has no more to do.
fn done(count: impl Into<u64>) -> Answer {
    Answer::Processed(count.into(), Rest::Done)
}

/// The answer to a request that has processed `count` items, and must be repeated unless it `is_done`.
fn progress((count, is_done): (u64, bool)) -> Answer {
    Answer::Processed(count, if is_done { Rest::Done } else { Rest::More(None) })
}
