//! The forwarder's part in end-to-end encryption: sealing this site's drafts as they leave, holding back those whose
//! destination has no known key, and answering other sites that ask for a key.
//!
//! A request for a key is a lane's probe with a flag. It overtakes the drafts that wait, and is stored and forwarded like
//! any probe. The destination's receipt then brings the key, unless a site on the way has the certificate and answers
//! first. That is usually the inviter, since the default route leads there.

use tracing::debug;
use waypost_mcl::wire;
use waypost_routing::SiteName;

use super::Forwarder;
use super::queue::Custody;
use crate::mesh::{Mesh, WireBody};
use crate::model::{ForwardQueueId, Kind, ParcelHeader, ReceiptExtension, Result};
use crate::store::{Store, Table, damaged};
use crate::txn::Txn;

impl Custody {
    /// The parcel's header, if it is a draft. Release 0.1.0 signed its own parcels at once. They are recognised by the
    /// outbox being charged for them, and are sealed again.
    pub(super) fn draft(&self) -> Result<Option<ParcelHeader>> {
        let is_draft =
            self.header.signature.is_empty() || self.carried.is_some_and(|carried| carried.cost == 0);
        let undecodable = |_| damaged(&Table::Custody.key(), "has no valid parcel header");
        is_draft.then(|| wire::decode(&self.header.data).map_err(undecodable)).transpose()
    }

    /// Reads the parcel's body as it is sent. Returns `None` if the parcel is a draft that must wait for a key.
    pub(super) fn wire_body(&self, store: &Store, mesh: &Mesh) -> Result<Option<WireBody>> {
        let Some(carried) = self.carried else { return Ok(Some(WireBody::default())) };
        match self.draft()? {
            Some(draft) => mesh.wire_body(store, &draft, carried.body),
            None => store.body(carried.body).map(|bytes| Some(WireBody::relayed(bytes))),
        }
    }

    /// The record with a header that can be sent with this body, if there is such a header.
    pub(super) fn sealed(self, store: &mut Store, mesh: &Mesh, body: &WireBody) -> Result<Option<Self>> {
        let Some(draft) = self.draft()? else { return Ok(Some(self)) };
        Ok(mesh.seal(store, draft, body).map(|header| Self { header, ..self }))
    }
}

impl Forwarder {
    /// Holds back a queue's drafts until their destination's key changes. The queue's probe may overtake them.
    pub(super) fn wait_for_key(&mut self, id: ForwardQueueId) {
        debug!("parcels wait for their destination's key");
        self.queue_mut(id).awaits_key = true;
        self.schedule_queue(id);
    }

    /// Tries again to send the drafts for a site, because more is known about its key.
    pub(crate) fn key_changed(&mut self, site: &SiteName) {
        for id in Vec::from_iter(self.by_destination.get(site).copied()) {
            if std::mem::take(&mut self.queue_mut(id).awaits_key) {
                self.schedule_queue(id);
            }
        }
    }

    /// Answers a probe that passes through this site, if it asks for a key whose certificate is here.
    pub(crate) fn answer_key_request(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        probe: &ParcelHeader,
    ) -> Result<()> {
        let wants_key = matches!(&probe.kind, Kind::Probe(probe) if probe.wants_key) && probe.from != tx.site;
        let Some(certificate) = mesh.membership.certificate(&probe.to).filter(|_| wants_key) else {
            return Ok(());
        };
        let extension =
            ReceiptExtension { certificate: Some(certificate.clone()), ..ReceiptExtension::default() };
        self.notify_origin(tx, mesh, (&probe.from, probe.lane, &probe.mailbox), extension)
    }
}
