//! Opens and closes the connections of clients.
//!
//! A session is chosen by the client and outlasts its connections. It has at most one connection at a time, so a hello
//! closes any older connection of the same session.

use waypost_mcl::Refusal;
use waypost_mcl::access::AuditKind;
use waypost_mcl::protocol::{Answer, VERSION};

use super::Clients;
use super::access::Identity;
use super::handle::RequestHandle;
use crate::mesh::Mesh;
use crate::model::{ClientId, Output, Result};
use crate::send::Broker;
use crate::txn::Txn;

impl Clients {
    /// Records who is on a connection. A remote client that is rejected is told so in the answer to its hello.
    pub(crate) fn identify(&mut self, client: ClientId, identity: Identity) {
        self.identities.insert(client, identity);
    }

    /// The refusal for a client whose credentials are not valid. The refusal is also written to the audit log.
    fn rejection(&self, tx: &mut Txn, mesh: &mut Mesh, client: ClientId) -> Option<Refusal> {
        let Identity { grant, lineage, rejection, .. } = self.identities.get(&client)?;
        let why = rejection.clone().or_else(|| mesh.admit(&mut tx.store, lineage.as_ref()?).err())?;
        tx.audit(AuditKind::Refusal, &grant.who, format!("a connection: {why}"));
        Some(Refusal::Rejected(why.to_string()))
    }

    /// Disconnects the remote clients whose credentials a change to the membership has made invalid.
    pub(crate) fn drop_rejected(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
        let mut rejected = Vec::from_iter(self.identities.keys().copied());
        rejected.retain(|&client| self.rejection(tx, mesh, client).is_some());
        rejected.into_iter().try_for_each(|client| self.close(tx, broker, client))
    }

    /// Answers a hello, and binds the connection to its session unless the client is refused.
    pub(super) fn greet(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        handle: RequestHandle,
        version: u32,
    ) -> Result<()> {
        let unsupported = (!(1..=VERSION).contains(&version)).then_some(Refusal::Version(VERSION));
        if let Some(refusal) = unsupported.or_else(|| self.rejection(tx, mesh, handle.client)) {
            handle.answer(tx, Answer::Refused(refusal));
            return self.close(tx, broker, handle.client);
        }
        if let Some(&old) = self.connections.get(&handle.session) {
            self.close(tx, broker, old)?;
        }
        self.sessions.insert(handle.client, Some(handle.session));
        self.connections.insert(handle.session, handle.client);
        broker.uploads.client_returned(handle.session);
        handle.answer_at_once(tx, Answer::Welcome { site: tx.site.clone() });
        Ok(())
    }

    /// Has the driver close a connection, after the answers that are due on it. Further requests on it are ignored.
    pub(super) fn close(&mut self, tx: &mut Txn, broker: &mut Broker, client: ClientId) -> Result<()> {
        self.gone(tx, broker, client)?;
        self.sessions.insert(client, None);
        tx.after_commit(Output::CloseClient(client));
        Ok(())
    }

    /// Forgets a connection and its open requests, and releases what it held.
    pub(crate) fn gone(&mut self, tx: &mut Txn, broker: &mut Broker, client: ClientId) -> Result<()> {
        if let Some(session) = self.sessions.remove(&client).flatten() {
            self.connections.remove(&session);
            broker.uploads.client_gone(tx, session);
        }
        self.identities.remove(&client);
        self.sends.client_gone(&mut tx.quota, client);
        self.polls.client_gone(client);
        self.confirms.client_gone(client);
        self.consumers.client_gone(tx, &mut broker.mailboxes.queues, client)
    }
}
