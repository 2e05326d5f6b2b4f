//! Sending in a pipeline: the application sends batch after batch without waiting for answers.
//!
//! Once the agent refuses one batch, it must refuse all later ones. Tests and chaos runs provoke such refusals, and the
//! ledger checks that the accepted messages leave no gap.

use waypost_mcl::protocol::{Request, RequestId};
use waypost_mcl::{Invalid, Refusal};

use super::app::{App, Purpose};
use super::{Node, SendSpec, World};
use crate::ledger::Serial;

fn pipeline_of(request: &Request) -> Option<u64> {
    if let Request::Send(batch) = request { batch.pipeline } else { None }
}

impl App {
    /// Whether the application caused this refusal on purpose, by making the send invalid or withdrawing it.
    pub(super) fn was_provoked(&mut self, id: RequestId, refusal: &Refusal) -> bool {
        self.provoked.remove(&id) && matches!(refusal, Refusal::Full(_) | Refusal::Invalid(Invalid::Key))
    }

    /// Marks the sends that follow the refused send `id` in its pipeline, so that they are not repeated.
    pub(super) fn abandon_pipeline(&mut self, id: RequestId, refused: &Request) {
        let Some(pipeline) = pipeline_of(refused) else { return };
        let later =
            self.unanswered.range(id..).filter(|(_, (request, _))| pipeline_of(request) == Some(pipeline));
        self.abandoned.extend(later.map(|(&id, _)| id));
    }
}

impl World {
    /// Has a machine's application send small messages in one pipeline, two in each batch. The batch with the index
    /// `invalid` is given empty dedup ids, which the agent must refuse.
    pub fn send_in_pipeline(
        &mut self,
        node: Node,
        send_spec: &SendSpec,
        invalid: Option<usize>,
    ) -> Vec<Serial> {
        let serials = self.register(node, send_spec);
        self.ledger.pipelined(&serials);
        let pipeline = self.sites[node.0].app.next_id().0;
        for (index, serials) in serials.chunks(2).enumerate() {
            let (mut batch, is_invalid) = (self.batch(serials), invalid == Some(index));
            batch.pipeline = Some(pipeline);
            if is_invalid {
                batch.dedup_ids = vec![String::new(); serials.len()];
            }
            let app = &mut self.sites[node.0].app;
            let id = app.ask(Request::Send(batch), Purpose::Send(serials.to_vec()));
            app.provoked.extend(is_invalid.then_some(id));
        }
        self.flush_requests(node);
        serials
    }

    /// Has a machine's application withdraw one of its pipelined batches that still wait for space. `index` counts from
    /// the oldest. Returns whether there was such a batch.
    pub fn give_up_waiting(&mut self, node: Node, index: usize) -> bool {
        let app = &mut self.sites[node.0].app;
        let mut waiting = app.unanswered.iter().filter(|(_, (request, _))| pipeline_of(request).is_some());
        let Some((&id, _)) = waiting.nth(index) else { return false };
        app.provoked.insert(id);
        app.enqueue(id, Request::Withdraw);
        self.flush_requests(node);
        true
    }
}
