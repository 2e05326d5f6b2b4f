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
            if !spots.is_empty() {
                self.move_run(cx, &old, &spots)?;
            } else {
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

    /// Moves what is left of one run. Its messages keep their attempts, unless they enter a stream.
    fn move_run(&mut self, cx: &mut Context, old: &QueueName, spots: &[Spot]) -> Result<()> {
        let queue = self.queues.get_mut(old).expect("it is renamed only while it exists");
        let run = queue.runs.require(&cx.store, spots[0])?;
        let (source, life, body, Spot { priority, offset: first }) =
            (run.source.clone(), run.life, run.body, run.first);
        let spans: Vec<(u32, Vec<_>)> = (spots.chunk_by(|one, next| one.offset + 1 == next.offset))
            .map(|span| {
                let attempts = span.iter().map(|spot| (run.progress(spot.offset), run.tally(spot.offset)));
                (run.start + (span[0].offset - first) as u32, attempts.collect())
            })
            .collect();
        spans.iter().try_for_each(|_| cx.bodies.share(&mut cx.store, body))?;
        self.with(cx, old, |queue, cx| spots.iter().try_for_each(|&spot| queue.remove(cx, spot)))?;
        let (letters, new) = (cx.bodies.letters(&cx.store, body)?, cx.settings.resolve(old).clone());
        for (start, attempts) in spans {
            let letters = &letters[start as usize..][..attempts.len()];
            let place =
                self.enter(cx, &new, Entry { source: source.clone(), priority, life, body, start, letters })?;
            if self.streams.contains_key(&new) || attempts.iter().all(|(progress, _)| progress.attempts == 0)
            {
                continue;
            }
            self.with(cx, &new, |queue, cx| {
                // A queue that drops its oldest may have dropped the run already.
                if let Some(run) = queue.runs.find(&cx.store, super::spot(&place))? {
                    (place.offset..).zip(attempts).for_each(|(offset, old)| run.carry_over(offset, old));
                }
                Ok(())
            })?;
        }
        Ok(())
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
