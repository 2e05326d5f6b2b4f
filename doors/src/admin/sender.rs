//! The task with which an admin site keeps every site's part of the fleet config up to date.
//!
//! It compares what each member should have with what that member has been sent. So a site that is invited later, replaced or
//! restored gets its part in the same way as all others do when a new file is applied.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};
use waypost_mcl::administration::{MemberState, MemberStatus};
use waypost_mcl::{Client, Error, ErrorKind, Failure, MessageId, SiteName, Which, wire};
use waypost_site::fleet_state::Ending;

use super::part::Part;
use super::read_reply;
use super::rollout::{PART_ROWS, Progress, Rollout, SITE_ROWS, Sent, digest, write};

/// How often the agent is asked whether there is a new file, and the shortest pause between two passes over the members.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// After a pass that has found nothing to do, the pause is this many times as long as the pass took, up to a limit. So a large
/// fleet takes no greater share of a processor than a small one.
const PAUSE_PER_PASS: u32 = 50;
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

/// How many sites share a commit. Their parts must fit in one request.
const SITES_AT_ONCE: usize = 48;

/// How long an order waits for space, before it is left for the next pass.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn keep_sites_up_to_date(client: &Client) -> Infallible {
    let mut sender = Sender { client, rollout: Rollout::default(), next_pass: Instant::now() };
    let mut last_error = None;
    loop {
        let error = sender.step().await.err().map(|error| error.to_string());
        if let Some(error) = &error {
            // The record in memory may be ahead of the store, so it is read again.
            sender.rollout = Rollout::default();
            if last_error.as_ref() != Some(error) {
                tracing::warn!("the fleet config cannot be sent at present: {error}");
            }
        }
        sleep(if error.is_some() { 10 * POLL_INTERVAL } else { POLL_INTERVAL }).await;
        last_error = error;
    }
}

struct Sender<'a> {
    client: &'a Client,
    rollout: Rollout,
    next_pass: Instant,
}

impl Sender<'_> {
    async fn step(&mut self) -> Result<(), Error> {
        if Rollout::stored_version(self.client).await? != self.rollout.version {
            self.rollout = Rollout::load(self.client).await?;
        } else if self.rollout.file.is_none() || Instant::now() < self.next_pass {
            return Ok(());
        }
        let began = Instant::now();
        let changes = self.collect_replies().await? + self.send_parts().await?;
        let pause = if changes == 0 { began.elapsed() * PAUSE_PER_PASS } else { Duration::ZERO };
        self.next_pass = Instant::now() + pause.min(LONGEST_PAUSE);
        if changes > 0 { self.remove_unused_parts().await } else { Ok(()) }
    }

    /// Records the replies that have come. Returns their number.
    async fn collect_replies(&mut self) -> Result<usize, Error> {
        let unanswered = self.rollout.sent.iter().filter(|(_, sent)| sent.progress == Progress::Unanswered);
        let unanswered = Vec::from_iter(unanswered.map(|(site, sent)| (site.clone(), sent.clone())));
        let mut count = 0;
        for some in unanswered.chunks(SITES_AT_ONCE) {
            let progress = try_join_all(some.iter().map(|(_, sent)| self.progress_of(sent))).await?;
            let answered = some.iter().cloned().zip(progress).filter(|(_, it)| *it != Progress::Unanswered);
            let updated = Vec::from_iter(answered.map(|((site, sent), progress)| {
                let sent = match progress {
                    Progress::Ended(Ending::Applied) => {
                        Sent { in_force: Some(sent.part.clone()), is_in_doubt: false, ..sent }
                    }
                    _ => sent,
                };
                (site, Some(Sent { progress, ..sent }))
            }));
            count += updated.len();
            self.save(updated, Vec::new()).await?;
        }
        Ok(count)
    }

    async fn progress_of(&self, sent: &Sent) -> Result<Progress, Error> {
        let Some(request) = sent.request.clone() else { return Ok(Progress::Lost) };
        let refused = |why: String| Progress::Ended(Ending::Refused(why));
        let error = match self.client.poller(request).try_get().await {
            Ok(None) => return Ok(Progress::Unanswered),
            Ok(Some(reply)) => {
                let ending = read_reply(self.client, &reply.content).await;
                return Ok(ending.map_or_else(|error| refused(error.to_string()), Progress::Ended));
            }
            Err(error) => error,
        };
        match error.failure() {
            Some(Failure::Lost) => Ok(Progress::Lost),
            Some(Failure::NotAllowed) => {
                Ok(refused("the site has remote_admin = false in its config".into()))
            }
            Some(failure) => Ok(refused(failure.to_string())),
            None if error.kind() == ErrorKind::NotFound => Ok(Progress::Lost),
            None => Err(error),
        }
    }

    /// Sends each member its part if that is due, and forgets the members that have been revoked. Returns their number.
    async fn send_parts(&mut self) -> Result<usize, Error> {
        let members = self.client.members().await?;
        let gone = members.iter().filter(|it| !it.has_queues() && self.rollout.sent.contains_key(&it.site));
        let gone = Vec::from_iter(gone.map(|member| (member.site.clone(), None)));
        for some in gone.chunks(SITES_AT_ONCE) {
            self.save(some.to_vec(), Vec::new()).await?;
        }
        let has_newest =
            |sent: &Sent| sent.version == self.rollout.version && sent.progress != Progress::Lost;
        let can_take_part =
            |it: &&MemberStatus| it.has_queues() && it.state == MemberState::Joined && !it.is_old;
        let due = members
            .iter()
            .filter(can_take_part)
            .filter(|it| !self.rollout.sent_to(it).is_some_and(has_newest));
        let due = Vec::from_iter(due);
        // A site that the file does not mention is sent an empty part, because it may have one from another admin site.
        let part_for = |rollout: &Rollout, site| rollout.file.as_ref()?.part_for(site);
        for some in due.chunks(SITES_AT_ONCE) {
            let appointment = self.client.appointment().await?;
            let parts =
                Vec::from_iter(some.iter().map(|it| part_for(&self.rollout, &it.site).unwrap_or_default()));
            let sending = some.iter().zip(&parts).map(|(member, part)| self.send(&appointment, member, part));
            let (sent, failed): (Vec<_>, Vec<_>) =
                join_all(sending).await.into_iter().partition(Result::is_ok);
            self.save(sent.into_iter().flatten().collect(), parts).await?;
            failed.into_iter().try_for_each(|failure| failure.map(drop))?;
        }
        Ok(gone.len() + due.len())
    }

    async fn send(
        &self,
        appointment: &Bytes,
        member: &MemberStatus,
        text: &str,
    ) -> Result<(SiteName, Option<Sent>), Error> {
        let (Rollout { version, file, sent, .. }, site) = (&self.rollout, &member.site);
        let confirm_within = file.as_ref().map(|file| file.confirm_within).unwrap_or_default();
        let part = Part { version: *version, text: text.into(), confirm_within };
        // If the agent stops before the order is recorded, the next pass makes the same order again and gets the same id.
        let earlier = sent.get(site).and_then(|sent| sent.request.as_ref()).map(MessageId::to_string);
        let dedup_id = digest(&format!("{version} {}", earlier.unwrap_or_default()));
        let sending =
            self.client.order(appointment, site, part, None).dedup_id(dedup_id).timeout(SEND_TIMEOUT);
        let (request, progress) = match sending.await {
            Ok(poller) => (Some(poller.id().clone()), Progress::Unanswered),
            Err(error) if error.kind() == ErrorKind::Forbidden => {
                (None, Progress::Ended(Ending::Refused(error.to_string())))
            }
            Err(error) => return Err(error),
        };
        let earlier = self.rollout.sent_to(member);
        let in_force = earlier.and_then(|sent| sent.in_force.clone());
        let is_in_doubt = earlier.is_some_and(Sent::may_have_changed);
        let (version, incarnation) = (*version, member.incarnation);
        Ok((
            site.clone(),
            Some(Sent { version, part: digest(text), incarnation, request, progress, in_force, is_in_doubt }),
        ))
    }

    /// Replaces or removes what is recorded about some sites, and stores the texts of their parts. The orders that are no longer
    /// needed are then withdrawn, so that a site which has been away gets only the newest.
    async fn save(&mut self, sites: Vec<(SiteName, Option<Sent>)>, parts: Vec<String>) -> Result<(), Error> {
        let (mut rows, mut finished) = (Vec::new(), Vec::new());
        for part in parts {
            self.rollout.parts.entry(digest(&part)).or_insert_with_key(|digest| {
                rows.push((format!("{PART_ROWS}{digest}"), Some(wire::encode(&part))));
                part
            });
        }
        for (site, sent) in sites {
            rows.push((format!("{SITE_ROWS}{site}"), sent.as_ref().map(wire::encode)));
            let earlier = match sent {
                Some(sent) => self.rollout.sent.insert(site, sent),
                None => self.rollout.sent.remove(&site),
            };
            finished
                .extend(earlier.filter(|it| it.progress == Progress::Unanswered).and_then(|it| it.request));
        }
        if !rows.is_empty() {
            write(self.client, rows).await?;
        }
        let withdraw = async |request: MessageId| {
            // Either step fails if the site has no record of the order any more, which is just as good.
            let _ = self.client.cancel(&request).await;
            let _ = self.client.forget_replies(Which::Ids(vec![request])).await;
        };
        join_all(finished.into_iter().map(withdraw)).await;
        Ok(())
    }

    async fn remove_unused_parts(&mut self) -> Result<(), Error> {
        let Rollout { sent, parts, .. } = &mut self.rollout;
        let used =
            BTreeSet::from_iter(sent.values().flat_map(|sent| sent.in_force.iter().chain([&sent.part])));
        let unused = parts.extract_if(.., |digest, _| !used.contains(digest));
        let rows = Vec::from_iter(unused.map(|(digest, _)| (format!("{PART_ROWS}{digest}"), None)));
        try_join_all(rows.chunks(waypost_mcl::limits::BATCH).map(|some| write(self.client, some.to_vec())))
            .await?;
        Ok(())
    }
}
