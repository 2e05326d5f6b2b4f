//! `waypost agent`: the long-running process of a site.
//!
//! This module wires the driver and the doors to the operating system: signals, resource limits, config reloads, and
//! systemd's readiness and watchdog notifications.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use waypost_agent::driver::{self, ActivePeriod, Control, ControlEvent, DiskActivity};
use waypost_doors::admin::{Administration, Reconfiguration};
use waypost_doors::{Doors, Host};
use waypost_site::fleet_state::FleetState;
use waypost_site::spool::Spool;
use waypost_site::{Site, Troubles};

use super::reload::needs_restart;
use super::served;
use crate::log;
use crate::terminal::Interrupt;

/// While the agent starts or stops, it asks the service manager to extend its timeout this often, and by this much.
const EXTEND_INTERVAL: Duration = Duration::from_secs(1);
const EXTEND_BY: Duration = Duration::from_secs(30);

/// The most notifications that are queued for the service manager.
const MAX_NOTIFICATIONS: usize = 1024;

/// How long a stopping agent waits for its queued notifications to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Run this site's agent in the foreground
///
/// The agent logs to stderr. SIGHUP reloads its config, and SIGTERM or Ctrl-C stops it cleanly. Messages that it has
/// accepted are on disk, so they survive a crash too. Under systemd, use Type=notify or Type=notify-reload.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost agent
  waypost agent --dir /var/lib/waypost --log-format json")]
pub(crate) struct Agent {
    /// The format of the log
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
        serve(dir, &ServiceManager::new().context("cannot start a thread")?).await
    }
}

/// The service manager (systemd), if there is one. Notifications are sent from a separate thread, so a manager that
/// does not read them cannot block the agent.
struct ServiceManager(Spool<Vec<NotifyState<'static>>>);

impl ServiceManager {
    fn new() -> std::io::Result<Self> {
        let send = |notices: Vec<Vec<_>>, _| {
            for error in notices.iter().filter_map(|states| sd_notify::notify(states).err()) {
                tracing::warn!("cannot notify the service manager: {error}; check NOTIFY_SOCKET");
            }
        };
        Spool::new("notify", MAX_NOTIFICATIONS, send).map(Self)
    }

    fn notify(&self, states: impl IntoIterator<Item = NotifyState<'static>>) {
        self.0.push(states.into_iter().collect(), 1);
    }
}

impl Drop for ServiceManager {
    fn drop(&mut self) {
        self.0.flush(FLUSH_TIMEOUT);
    }
}

async fn serve(dir: &Path, manager: &ServiceManager) -> anyhow::Result<()> {
    let mut interrupt = Interrupt::catch()?;
    let hangup = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    // With a handler for SIGXFSZ, a write beyond `ulimit -f` fails as on a full disk, instead of killing the process.
    let _too_large = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()));
    // Each client uses a file descriptor, and the usual soft limit is lower than the agent's limit on clients.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let ((site, fault), has_failed) = (Site::open_anyway(dir)?, Cell::new(false));
    log::copy_to(site.log_file()).context("cannot start a thread")?;
    if let Some(fault) = fault {
        tracing::error!("the agent starts with the last good config: {fault}");
    }
    let (reconfigure, reconfigurations) = mpsc::channel(1);
    let host = Host {
        troubles: Troubles::default(),
        open_files: files.current,
        trim_memory: || mimalloc::collect(true),
        administration: Administration { run_command: served::run, reconfigure },
    };
    let (agent, mut control) = tokio::select! {
        opened = driver::Agent::open(&site, &host.troubles, &has_failed) => opened?,
        () = interrupt.next() => return Ok(()),
        never = extend_timeout(manager, &has_failed) => match never {},
    };
    let disk = agent.disk();
    keep_as_last_good(&site).await;
    // Doors are clients of the agent, so they close before it does. They bind their ports before the agent first
    // answers, because a script that has waited for the agent may use those ports at once.
    let mut doors = SiteDoors { site: site.clone(), host: host.clone(), open: None };
    if let Some(period) = control.first_period() {
        doors.open(period).await;
    }
    let serve = async {
        manager.notify([NotifyState::Ready]);
        tokio::select! {
            () = interrupt.next() => {}
            never = follow_agent(manager, control, &mut doors, hangup, reconfigurations) => match never {},
            never = host.clone().trim_memory_periodically() => match never {},
            never = feed_watchdog(manager, &disk) => match never {},
        }
        manager.notify([NotifyState::Stopping]);
        // A request that must not be repeated may run to its time limit, unless a second signal arrives.
        has_failed.set(false);
        tokio::select! {
            () = doors.close() => {}
            () = interrupt.next() => {}
            never = extend_timeout(manager, &has_failed) => match never {},
        }
    };
    Ok(agent.run(serve).await?)
}

/// The site's doors, which are open while this machine is the active one.
struct SiteDoors {
    /// The site, with the config that is in force.
    site: Site,
    host: Host,
    open: Option<(Doors, ActivePeriod)>,
}

impl SiteDoors {
    async fn open(&mut self, period: ActivePeriod) {
        self.close().await;
        self.open = Some((Doors::start(&self.site, self.host.clone()).await, period));
    }

    async fn close(&mut self) {
        if let Some((doors, _period)) = self.open.take() {
            doors.close().await;
        }
    }

    /// Puts the config of `site` in force, and returns the settings that need a restart. `commit` runs once the doors are
    /// prepared, and before anything changes.
    async fn change(
        &mut self,
        control: &Control,
        site: Site,
        must_open: bool,
        commit: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<Vec<String>> {
        let change = match &mut self.open {
            Some((open, _)) => Some((open.prepare(&site, must_open).await?, open)),
            None => None,
        };
        commit.await?;
        let restart_for = control.apply(&site)?;
        if let Some((plan, open)) = change {
            open.change(plan).await;
        }
        self.site = site;
        Ok(restart_for)
    }

    async fn period_ended(&mut self) {
        match &mut self.open {
            Some((_, period)) => period.ended().await,
            None => pending().await,
        }
    }
}

/// Opens and closes the doors as the machine's role changes, and reloads the config on request.
async fn follow_agent(
    manager: &ServiceManager,
    mut control: Control,
    doors: &mut SiteDoors,
    mut hangup: Signal,
    mut reconfigurations: mpsc::Receiver<Reconfiguration>,
) -> Infallible {
    loop {
        let request = tokio::select! {
            event = control.next() => match event {
                ControlEvent::Reload(request) => Some(request),
                ControlEvent::Activated(period) => {
                    doors.open(period).await;
                    continue;
                }
            },
            () = doors.period_ended() => {
                doors.close().await;
                continue;
            }
            Some(Reconfiguration { state, must_open, answer }) = reconfigurations.recv() => {
                // The door has gone if this machine has become a standby since it asked.
                if !answer.is_closed() {
                    let outcome = reconfigure(&control, doors, state, must_open).await;
                    let _ = answer.send(outcome.map_err(|error| error.to_string()));
                }
                continue;
            }
            _ = hangup.recv() => None,
        };
        manager.notify([NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()));
        let outcome = reload(&control, doors).await.map_err(|error| error.to_string());
        match &outcome {
            Ok(restart_for) => {
                restart_for.iter().for_each(|name| tracing::warn!("{}", needs_restart(name)));
                tracing::info!("the config is reloaded");
            }
            Err(why) => tracing::error!("the old config stays in force: {why}"),
        }
        // systemd has no state for a failed reload, so the failure goes in the status text.
        let status =
            if outcome.is_ok() { "" } else { "The last reload failed, and the old config is in force" };
        manager.notify([NotifyState::Ready, NotifyState::Status(status)]);
        if let Some(request) = request {
            request.answer(outcome);
        }
    }
}

/// Loads and applies the config, and returns the settings that need a restart. Every step that can fail runs before
/// anything changes.
async fn reload(control: &Control, doors: &mut SiteDoors) -> anyhow::Result<Vec<String>> {
    let site = Site::open(doors.site.dir())?;
    let restart_for = doors.change(control, site, true, async { Ok(()) }).await?;
    keep_as_last_good(&doors.site).await;
    Ok(restart_for)
}

/// Applies another part of the fleet config. An edit of the site's own config that has not been reloaded stays out of force.
async fn reconfigure(
    control: &Control,
    doors: &mut SiteDoors,
    state: Arc<FleetState>,
    must_open: bool,
) -> anyhow::Result<()> {
    let (site, dir) = (doors.site.with_fleet_part(&state.part)?, doors.site.dir().to_owned());
    let save = async { Ok(spawn_blocking(move || state.save(&dir)).await??) };
    doors.change(control, site, must_open, save).await.map(drop)
}

async fn keep_as_last_good(site: &Site) {
    let site = site.clone();
    if let Ok(Err(error)) = spawn_blocking(move || site.save_as_last_good()).await {
        tracing::warn!("the config cannot be kept as the last good one: {error}");
    }
}

/// Keeps extending the service manager's timeout. Checking or salvaging a large store can outlast any fixed timeout,
/// and would begin again after each restart. A start that is failing gets no extension, or `systemctl start` would wait
/// for ever.
async fn extend_timeout(manager: &ServiceManager, has_failed: &Cell<bool>) -> Infallible {
    loop {
        sleep(EXTEND_INTERVAL).await;
        if !has_failed.get() {
            manager.notify([NotifyState::ExtendTimeoutUsec(EXTEND_BY.as_micros() as u32)]);
        }
    }
}

/// Pings systemd's watchdog. This runs on the core's thread, so the pings stop if the core hangs. They also stop while
/// the disk is stalled: a restart is always safe, it frees an agent that is stuck on a lost file server, and systemd
/// then shows the service as failed.
async fn feed_watchdog(manager: &ServiceManager, disk: &DiskActivity) -> Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        if disk.stalled_for().is_none() {
            manager.notify([NotifyState::Watchdog]);
        }
        sleep(limit / 4).await;
    }
}
