//! A queue whose name has become an alias hands its messages to the queue that the name now stands for.
//! Nobody could ask for them otherwise.

use waypost_mcl::{Priority, QueueName};

use super::Queues;
use super::log::Queue;
use super::run::{Spot, State};
use crate::core::context::Context;
use crate::core::mailboxes::Entry;
use crate::core::store::Result;

impl Queues {
    /// Whether messages are still being handed to this queue. New ones must not overtake them.
    pub(crate) fn is_inheriting(&self, cx: &Context, name: &QueueName) -> bool {
        self.renamed.iter().any(|old| cx.settings.resolve(old) == name)
    }

    /// Moves runs in the order in which they entered, as far as the next commit has room.
    pub(super) fn hand_over(&mut self, cx: &mut Context) -> Result<()> {
        let mut from = [0; Priority::ALL.len()];
        while !cx.should_pause()
            && let Some(old) = self.renamed.first().cloned()
        {
            let spots = self.with(cx, &old, |queue, cx| queue.oldest_run(cx, &mut from))?;
            for span in spots.chunk_by(|one, next| one.offset + 1 == next.offset) {
                self.move_span(cx, &old, span)?;
            }
            if spots.is_empty() {
                self.forget(cx, &old);
                from.fill(0);
                cx.room.freed = true;
            }
        }
        Ok(())
    }

    /// Moves the best-effort messages, of which there are some only if the agent was running when the name changed.
    pub(super) fn move_fleeting(&mut self, cx: &mut Context, old: &QueueName) -> Result<()> {
        let new = cx.settings.resolve(old).clone();
        for priority in Priority::ALL {
            while let Some((message, life)) =
                self.with(cx, old, |queue, cx| Ok(queue.pop_fleeting(cx, priority)))?
            {
                self.enter_fleeting(cx, &new, message, life)?;
            }
        }
        Ok(())
    }

    fn move_span(&mut self, cx: &mut Context, old: &QueueName, span: &[Spot]) -> Result<()> {
        let queue = self.queues.get_mut(old).expect("it is renamed only while it exists");
        let run = queue.runs.require(&cx.store, span[0])?;
        let (source, life, body) = (run.source.clone(), run.life, run.body);
        let start = run.start + (span[0].offset - run.first.offset) as u32;
        cx.bodies.share(&mut cx.store, body)?;
        self.with(cx, old, |queue, cx| span.iter().try_for_each(|&spot| queue.remove(cx, spot)))?;
        let letters = cx.bodies.letters(&cx.store, body)?;
        let letters = &letters[start as usize..][..span.len()];
        let new = cx.settings.resolve(old).clone();
        self.enter(cx, &new, Entry { source, priority: span[0].priority, life, body, start, letters })
            .map(drop)
    }
}

impl Queue {
    /// What is left of the run that entered first. No run of a priority lies below its offset in `from`.
    fn oldest_run(&mut self, cx: &Context, from: &mut [u64]) -> Result<Vec<Spot>> {
        let mut firsts = Vec::new();
        for (priority, from) in Priority::ALL.into_iter().zip(from) {
            let run = self.runs.at_or_above(&cx.store, Spot { priority, offset: *from })?;
            *from = run.as_ref().map_or(self.totals.next_offset, |run| run.first.offset);
            firsts.extend(run.map(|run| run.first));
        }
        let Some(first) = firsts.into_iter().min_by_key(|spot| spot.offset) else { return Ok(Vec::new()) };
        Ok(self.runs.require(&cx.store, first)?.spots(|state| state != State::Done))
    }
}
