//! Sending in a pipeline: batch after batch, with no wait for answers. Once one is refused, so are all that follow.

use waypost_mcl::protocol::{Request, RequestId};
use waypost_mcl::{Invalid, Refusal};

use super::app::{App, Purpose};
use super::{Node, Order, World};
use crate::ledger::Serial;

fn pipeline_of(request: &Request) -> Option<u64> {
    if let Request::Send(batch) = request { batch.pipeline } else { None }
}

impl App {
    /// Whether the application itself gave the agent this reason to refuse a send.
    pub(super) fn was_provoked(&mut self, id: RequestId, refusal: &Refusal) -> bool {
        self.provoked.remove(&id) && matches!(refusal, Refusal::Full(_) | Refusal::Invalid(Invalid::Key))
    }

    /// The send `refused` had the id `id`, so the rest of its pipeline is not to be repeated.
    pub(super) fn abandon_pipeline(&mut self, id: RequestId, refused: &Request) {
        let Some(pipeline) = pipeline_of(refused) else { return };
        let later =
            self.unanswered.range(id..).filter(|(_, (request, _))| pipeline_of(request) == Some(pipeline));
        self.abandoned.extend(later.map(|(&id, _)| id));
    }
}

impl World {
    /// Has a machine's application send small messages in one pipeline, two to a batch. The batch with the index
    /// `spoilt` is given empty dedup ids, which its agent must refuse.
    pub fn send_in_pipeline(&mut self, node: Node, order: &Order, spoilt: Option<usize>) -> Vec<Serial> {
        let serials = self.order(node, order);
        self.ledger.pipelined(&serials);
        let pipeline = self.sites[node.0].app.next_id().0;
        for (index, serials) in serials.chunks(2).enumerate() {
            let (mut batch, is_spoilt) = (self.batch(serials), spoilt == Some(index));
            batch.pipeline = Some(pipeline);
            if is_spoilt {
                batch.dedup_ids = vec![String::new(); serials.len()];
            }
            let app = &mut self.sites[node.0].app;
            let id = app.ask(Request::Send(batch), Purpose::Send(serials.to_vec()));
            app.provoked.extend(is_spoilt.then_some(id));
        }
        self.speak(node);
        serials
    }

    /// Has a machine's application give up on one of the batches of its pipelines that still wait for room, counted from
    /// the oldest. Returns whether there were so many.
    pub fn give_up_waiting(&mut self, node: Node, index: usize) -> bool {
        let app = &mut self.sites[node.0].app;
        let mut waiting = app.unanswered.iter().filter(|(_, (request, _))| pipeline_of(request).is_some());
        let Some((&id, _)) = waiting.nth(index) else { return false };
        app.provoked.insert(id);
        app.say(id, Request::Withdraw);
        self.speak(node);
        true
    }
}
