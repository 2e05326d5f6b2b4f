//! How the simulated application uploads and downloads large bodies, part by part.
//!
//! The ledger generates the bytes of each part, and checks each part that is downloaded.

use bytes::Bytes;
use waypost_mcl::protocol::{Answer, Request, Verdict};
use waypost_mcl::{Content, Full, Message, Refusal};

use super::app::Purpose;
use super::consumers::Decided;
use super::{Node, World};
use crate::ledger::Parts;

/// The most bytes of one body that are downloaded. Its parts are all asked for at once, and so are in memory together. Of a
/// larger body, only evenly spaced parts are checked.
const DOWNLOADED_BYTES: u64 = 16 << 20;

/// An upload in progress, with the index of the part that is being sent.
pub(super) struct Upload {
    parts: Parts,
    /// The request that this body replies to, if the body is a reply.
    request: Option<Box<Decided>>,
    name: u64,
    index: u32,
}

impl World {
    /// Uploads a body, and then sends its message or replies to `request` with it.
    pub(super) fn upload(&mut self, node: Node, parts: Parts, request: Option<Box<Decided>>) {
        let name = self.sites[node.0].app.next_id().0;
        self.upload_part(node, Upload { parts, request, name, index: 0 });
    }

    fn upload_part(&mut self, node: Node, upload: Upload) {
        let Upload { parts, name, index, .. } = upload;
        // Half of the uploads do not state their size in advance, as when the body comes from a pipe.
        let size = (name % 2 == 0).then_some(parts.size as u64);
        let request = Request::Upload { upload: name, size, index, data: parts.part(index) };
        self.sites[node.0].app.ask(request, Purpose::Upload(upload));
    }

    pub(super) fn upload_answered(&mut self, node: Node, upload: Upload, answer: Answer) {
        let site = &mut self.sites[node.0];
        match answer {
            Answer::Uploaded(_) if upload.index + 1 < upload.parts.count() => {
                return self.upload_part(node, Upload { index: upload.index + 1, ..upload });
            }
            Answer::Uploaded(handle) => return self.uploaded(node, upload, handle),
            Answer::Refused(Refusal::Full(Full::Large { .. } | Full::Disk { .. })) => {
                self.ledger.upload_refused(&site.spec.name, upload.parts);
                self.observe_full(node);
            }
            Answer::Refused(Refusal::NoSuchBody) => self.ledger.lost_upload(&site.spec.name, upload.parts),
            answer => return self.unexpected(node, &answer),
        }
        self.sites[node.0].app.discard(upload.name);
        // If the failed upload was a reply, the consumer sends a small reply instead.
        upload.request.into_iter().for_each(|decided| self.settle_leases(node, vec![*decided]));
    }

    fn uploaded(&mut self, node: Node, Upload { parts, request, name, .. }: Upload, handle: u64) {
        let enlarge =
            |content: &mut Content| (content.body, content.large) = (Bytes::new(), Some(parts.body(handle)));
        let (request, purpose) = match request {
            Some(decided) => {
                let mut reply = Content::default();
                enlarge(&mut reply);
                (
                    Request::Settle(vec![(decided.0.clone(), Verdict::Reply(reply))]),
                    Purpose::Settle(vec![*decided]),
                )
            }
            None => {
                let mut batch = self.batch(&[parts.serial]);
                enlarge(&mut batch.messages[0]);
                (Request::Send(batch), Purpose::Send(vec![parts.serial]))
            }
        };
        let app = &mut self.sites[node.0].app;
        let id = app.ask(request, purpose);
        app.uploads.insert(id, name);
    }

    /// Requests the parts of a large message, and gives the message the small body by which the ledger identifies it.
    pub(super) fn download(&mut self, node: Node, message: &mut Message) {
        let Some((large, parts)) = self.ledger.recognise(message) else { return };
        for index in (0..large.parts).step_by(large.size.div_ceil(DOWNLOADED_BYTES).max(1) as usize) {
            self.sites[node.0]
                .app
                .ask(Request::Download(large.clone(), index), Purpose::Download(parts, index));
        }
    }
}
