//! The workers of one door. Each runs the loop in [`delivery`](crate::delivery), and all of them pause together during
//! an outage of the backend.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use waypost_mcl::QueueName;

use crate::delivery::{BatchHandler, Closing, Halt, Outage, Report, Worker, WorkerOptions};
use crate::door::{Context, Service};

pub(crate) struct Workers {
    pub(crate) queue: QueueName,
    pub(crate) count: usize,
    pub(crate) options: WorkerOptions,
}

impl Workers {
    pub(crate) fn service(self, handler: impl BatchHandler + Send + 'static) -> Service {
        Service::new(async move |context| self.run(&handler, &context).await)
    }

    /// Runs the workers until the door has closed. Every error is treated as an outage, and retried.
    pub(crate) async fn run(self, handler: &impl BatchHandler, context: &Context) {
        let outages = Outages::new(context);
        let report = |report| match report {
            Report::Problem(text) => tracing::warn!("{}: {text}", context.health.door()),
            Report::Outage(outage) => outages.note(&outage),
            Report::Reached => outages.end(),
            Report::Idle => outages.note_idle(self.count),
        };
        let work = async || {
            while !context.closing.begun.is_cancelled() {
                let closing = &Closing { begun: outages.next(), ..context.closing.clone() };
                let worker = Worker {
                    client: &context.client,
                    handler,
                    options: self.options,
                    closing,
                    report: &report,
                };
                match self.work(&worker).await {
                    Ok(()) | Err(Halt::Outage(_)) => {}
                    Err(Halt::Retry) => continue,
                    Err(Halt::Client(error)) => outages.note(&Outage::down(error)),
                }
                context.closing.begun.run_until_cancelled(outages.wait_out(handler)).await;
            }
        };
        join_all((0..self.count).map(|_| work())).await;
    }

    async fn work(&self, worker: &Worker<'_, impl BatchHandler>) -> Result<(), Halt> {
        let consuming = worker.client.consume(&self.queue).in_batches(self.options.batch).into_future();
        match worker.closing.begun.run_until_cancelled(consuming).await {
            Some(messages) => worker.work(&mut messages?).await,
            None => Ok(()),
        }
    }
}

/// The outage state that the workers of a door share.
struct Outages<'a> {
    context: &'a Context,
    state: Mutex<State>,
    /// How many workers have found the queue empty since the last try.
    idle: AtomicUsize,
}

struct State {
    /// How many times the backend has been tried since it last took a message. `until` is when it may be tried again.
    tries: u32,
    until: Instant,
    /// Cancelled at the next outage, or when the door closes.
    next: CancellationToken,
}

impl<'a> Outages<'a> {
    fn new(context: &'a Context) -> Self {
        let state = State { tries: 0, until: Instant::now(), next: context.closing.begun.child_token() };
        Self { context, state: state.into(), idle: AtomicUsize::new(0) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds this lock")
    }

    fn next(&self) -> CancellationToken {
        self.state().next.clone()
    }

    /// Records an outage, and stops every worker, so that none receives the message that another has just released.
    fn note(&self, outage: &Outage) {
        self.context.health.outage(&outage.cause);
        self.idle.store(0, Relaxed);
        let mut state = self.state();
        state.until = state.until.max(Instant::now() + outage.pause(state.tries));
        state.tries = state.tries.saturating_add(1);
        std::mem::replace(&mut state.next, self.context.closing.begun.child_token()).cancel();
    }

    /// Ends the outage once every worker is idle. The blocked messages may have expired or been purged.
    fn note_idle(&self, workers: usize) {
        if self.idle.fetch_add(1, Relaxed) + 1 >= workers {
            self.end();
        }
    }

    fn end(&self) {
        self.state().tries = 0;
        self.context.health.clear();
    }

    /// Waits out the back-off, and then until a probe of the backend succeeds.
    async fn wait_out(&self, handler: &impl BatchHandler) {
        loop {
            let until = self.state().until;
            sleep_until(until).await;
            match handler.probe().await {
                Ok(()) if self.state().until == until => return,
                Ok(()) => {}
                Err(outage) => self.note(&outage),
            }
        }
    }
}
