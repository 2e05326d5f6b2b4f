//! Decides when a link sends keep-alives, and stretches their interval at a site that has many links.
//!
//! A keep-alive is an empty frame. Over TCP both ends send them. Over QUIC only the dialler does, and the
//! acknowledgement tells it that the listener is alive. A listener with many QUIC links asks their diallers for a longer
//! interval, in a *stretch frame*. TCP links are never stretched, because only keep-alives reveal a fault on them.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::sleep;
use waypost_mcl::quic::KEEP_ALIVE;

/// A keep-alive, with its length prefix.
pub(super) const EMPTY_FRAME: Bytes = Bytes::from_static(&[0; 4]);

/// The first byte of a stretch frame, with which no frame of the core starts. The second is the interval in seconds.
const STRETCH_FRAME: u8 = 0xfe;

/// The most keep-alives a second that a [`Crowd`] sends, until its interval has reached [`MAX_STRETCH`].
const KEEP_ALIVES_A_SECOND: usize = 256;

/// The longest interval that a listener asks for. Some NATs forget a quiet UDP flow after 20 or 30 s.
const MAX_STRETCH: Duration = Duration::from_secs(16);

/// A group of links that this site has accepted, whose number sets their keepalive interval.
#[derive(Clone)]
pub(super) struct Crowd {
    links: Arc<AtomicUsize>,
    interval: watch::Sender<Duration>,
}

impl Default for Crowd {
    fn default() -> Self {
        Self { links: Arc::default(), interval: watch::Sender::new(KEEP_ALIVE) }
    }
}

impl Crowd {
    /// Counts one more link, until the result is dropped.
    pub(super) fn join(&self) -> Place {
        self.fit_interval(self.links.fetch_add(1, Relaxed) + 1);
        Place(self.clone())
    }

    /// Every link is told of a change, so the interval moves in powers of two, and shrinks only once the crowd is half
    /// as large as the shorter interval allows.
    fn fit_interval(&self, links: usize) {
        let needed_by = |links: usize| {
            (KEEP_ALIVE * links.div_ceil(KEEP_ALIVES_A_SECOND).next_power_of_two() as u32).min(MAX_STRETCH)
        };
        self.interval.send_if_modified(|interval| {
            let fitted = (*interval).clamp(needed_by(links), needed_by(2 * links));
            std::mem::replace(interval, fitted) != fitted
        });
    }
}

/// One link's place in a [`Crowd`].
pub(super) struct Place(Crowd);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fit_interval(self.0.links.fetch_sub(1, Relaxed) - 1);
    }
}

/// The part that one end of a connection plays in keeping it alive.
pub(super) enum Role {
    /// Either end of a TCP connection.
    Tcp,
    /// The dialler of a QUIC connection, with the interval that the listener has asked for, or zero.
    Dialler(watch::Sender<Duration>),
    /// The listener of a QUIC connection. It has no place in a crowd if its dialler is of release 0.1.0, which sends
    /// QUIC pings and cannot be stretched.
    Listener(Option<Place>),
}

/// The keep-alives of one connection.
pub(super) struct Keepalive {
    /// The `keepalive` in the dialler's config.
    pub(super) configured: Duration,
    pub(super) role: Role,
}

impl Keepalive {
    /// The interval that the listener asks for, if the connection can be stretched.
    pub(super) fn stretched(&self) -> Option<&watch::Sender<Duration>> {
        match &self.role {
            Role::Dialler(interval) | Role::Listener(Some(Place(Crowd { interval, .. }))) => Some(interval),
            Role::Tcp | Role::Listener(None) => None,
        }
    }

    /// The interval that is in force.
    pub(super) fn interval(&self) -> Duration {
        self.stretched().map_or(self.configured, |stretched| self.configured.max(*stretched.borrow()))
    }

    /// Acts on `frame` if it is a stretch frame that this end may be sent. Returns whether it is.
    pub(super) fn obey(&self, frame: &[u8]) -> bool {
        let (Role::Dialler(interval), &[STRETCH_FRAME, seconds]) = (&self.role, frame) else { return false };
        interval.send_replace(Duration::from_secs(seconds.into()));
        true
    }

    /// Waits until this end must send a frame, if it writes nothing meanwhile, and returns that frame with its length
    /// prefix. `announced` is the interval that a listener has last told its dialler.
    pub(super) async fn next_frame(&self, announced: &mut Duration) -> Bytes {
        loop {
            let (stretched, interval) = (self.stretched().map(watch::Sender::subscribe), self.interval());
            let is_listener = matches!(self.role, Role::Listener(_));
            if is_listener && std::mem::replace(announced, interval) != interval {
                // Zero returns the dialler to its configured interval.
                let seconds = if interval == self.configured { 0 } else { interval.as_secs() as u8 };
                return vec![0, 0, 0, 2, STRETCH_FRAME, seconds].into();
            }
            let changed = async {
                match stretched {
                    Some(mut stretched) => stretched.changed().await.expect("the role holds a sender"),
                    None => pending().await,
                }
            };
            tokio::select! {
                () = sleep(interval), if !is_listener => return EMPTY_FRAME,
                () = changed => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn interval_grows_with_the_crowd_and_shrinks_later() {
        let (crowd, mut places) = (Crowd::default(), Vec::new());
        let intervals = [256, 257, 129, 128, 2048, 10_000, 1025, 1024, 0].map(|links| {
            places.resize_with(links, || crowd.join());
            crowd.interval.borrow().as_secs()
        });
        assert_eq!(intervals, [1, 2, 2, 1, 8, 16, 16, 8, 1]);
    }

    #[tokio::test]
    async fn dialler_follows_the_listener_but_never_goes_below_its_own_keepalive() {
        let (crowd, configured, mut others) = (Crowd::default(), 3 * KEEP_ALIVE, Vec::new());
        let listener = Keepalive { configured, role: Role::Listener(Some(crowd.join())) };
        let dialler = Keepalive { configured, role: Role::Dialler(watch::Sender::default()) };
        let mut announced = configured;
        for (links, is_announced, seconds) in [(300, false, 3), (5000, true, 16), (0, true, 3)] {
            others.resize_with(links, || crowd.join());
            let frame = listener.next_frame(&mut announced).now_or_never();
            assert_eq!(frame.is_some_and(|frame| dialler.obey(&frame[4..])), is_announced);
            assert_eq!([&dialler, &listener].map(|end| end.interval().as_secs()), [seconds; 2]);
        }
        assert!(!listener.obey(&[STRETCH_FRAME, 16]));
    }
}
