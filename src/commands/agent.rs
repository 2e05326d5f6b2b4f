//! `agent`: the process that is a site.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;
use waypost_agent::driver::{self, Control, DiskActivity};
use waypost_doors::{Doors, Host};
use waypost_site::spool::Spool;
use waypost_site::{Site, Troubles};

use super::reload::takes_a_restart;
use crate::log;
use crate::terminal::Interrupt;

/// While the agent starts or stops: how often it asks the service manager for more time, and for how much.
const MORE_TIME: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// The most notices that wait for the service manager, and how long an agent that is ending waits for it to take them.
const NOTICES: (usize, Duration) = (1024, Duration::from_secs(1));

/// Run the site's agent, in the foreground
///
/// It logs to stderr. SIGHUP reloads its config. SIGTERM or Ctrl-C stops it cleanly, and nothing that it has accepted
/// is lost however it ends. Under systemd it suits Type=notify and Type=notify-reload.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost agent
  waypost agent --dir /var/lib/waypost --log-format json")]
pub(crate) struct Agent {
    /// How to write the log
    #[arg(
        long,
        value_name = "FORMAT",
        env = "WAYPOST_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: log::Format,
}

impl Agent {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        log::start(self.log_format, dir).context("cannot start the log")?;
        serve(dir, &Manager::new().context("cannot start a thread")?).await
    }
}

/// The service manager, if there is one. The site is worth running whether or not it listens, so a thread tells it.
struct Manager(Spool<Vec<NotifyState<'static>>>);

impl Manager {
    fn new() -> std::io::Result<Self> {
        let send = |notices: Vec<Vec<_>>, _| {
            for error in notices.iter().filter_map(|states| sd_notify::notify(states).err()) {
                tracing::warn!("cannot notify the service manager: {error}; check NOTIFY_SOCKET");
            }
        };
        Spool::new("notify", NOTICES.0, send).map(Self)
    }

    fn notify(&self, states: impl IntoIterator<Item = NotifyState<'static>>) {
        self.0.push(states.into_iter().collect(), 1);
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        self.0.flush(NOTICES.1);
    }
}

async fn serve(dir: &Path, manager: &Manager) -> anyhow::Result<()> {
    let mut interrupt = Interrupt::catch()?;
    let hangup = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    // Handled, this makes a write beyond `ulimit -f` fail like one to a full disk, and not end the process.
    let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()));
    // Each client takes a descriptor, and the usual soft limit is below the agent's own.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let (site, has_failed) = (Site::open(dir)?, Cell::new(false));
    let host =
        Host { troubles: Troubles::default(), open_files: files.current, tidy: || mimalloc::collect(true) };
    let (agent, control) = tokio::select! {
        opened = driver::Agent::open(&site, &host.troubles, &has_failed) => opened?,
        () = interrupt.next() => return Ok(()),
        never = ask_for_time(manager, &has_failed) => match never {},
    };
    let disk = agent.disk();
    // Doors are clients, so they close before the agent. Their ports are taken before it first answers, since a script
    // that has waited for the agent may use them at once.
    let mut doors = Doors::start(&site, host.clone()).await;
    let serve = async {
        manager.notify([NotifyState::Ready]);
        tokio::select! {
            () = interrupt.next() => {}
            never = reload_when_told(dir, manager, control, &mut doors, hangup) => match never {},
            never = host.clone().tidy_for_ever() => match never {},
            never = feed_watchdog(manager, &disk) => match never {},
        }
        manager.notify([NotifyState::Stopping]);
        // A request that must not be repeated is given its whole time limit, unless a second signal comes.
        has_failed.set(false);
        tokio::select! {
            () = doors.close() => {}
            () = interrupt.next() => {}
            never = ask_for_time(manager, &has_failed) => match never {},
        }
    };
    Ok(agent.run(serve).await?)
}

async fn reload_when_told(
    dir: &Path,
    manager: &Manager,
    mut control: Control,
    doors: &mut Doors,
    mut hangup: Signal,
) -> Infallible {
    loop {
        let request = tokio::select! {
            request = control.requested() => Some(request),
            _ = hangup.recv() => None,
        };
        manager.notify([NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()));
        let outcome = reload(dir, &control, doors).await.map_err(|error| error.to_string());
        match &outcome {
            Ok(restart_for) => {
                restart_for.iter().for_each(|name| tracing::warn!("{}", takes_a_restart(name)));
                tracing::info!("the config is reloaded");
            }
            Err(why) => tracing::error!("the old config stays in force: {why}"),
        }
        // A failed reload has no state of its own, so it is told in words.
        let status =
            if outcome.is_ok() { "" } else { "The last reload failed, and the old config is in force" };
        manager.notify([NotifyState::Ready, NotifyState::Status(status)]);
        if let Some(request) = request {
            request.answer(outcome).await;
        }
    }
}

/// All that can fail comes before anything changes.
async fn reload(dir: &Path, control: &Control, doors: &mut Doors) -> anyhow::Result<Vec<String>> {
    let site = Site::open(dir)?;
    let plan = doors.prepare(&site).await?;
    let restart_for = control.apply(&site)?;
    doors.change(plan).await;
    Ok(restart_for)
}

/// Checking or salvaging a large store can outlast any fixed limit, and would begin again at each start.
/// A start that is failing gets no more time, or whoever waits for it would wait for ever.
async fn ask_for_time(manager: &Manager, has_failed: &Cell<bool>) -> Infallible {
    loop {
        sleep(MORE_TIME.0).await;
        if !has_failed.get() {
            manager.notify([NotifyState::ExtendTimeoutUsec(MORE_TIME.1.as_micros() as u32)]);
        }
    }
}

/// This runs on the core's thread, so it stops if that hangs. It also stops while the disk does: a restart is always
/// safe, it frees an agent that waits for a lost file server, and the manager then shows that the service has failed.
async fn feed_watchdog(manager: &Manager, disk: &DiskActivity) -> Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        if disk.stalled_for().is_none() {
            manager.notify([NotifyState::Watchdog]);
        }
        sleep(limit / 4).await;
    }
}
