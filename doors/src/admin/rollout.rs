//! An admin site's record of its fleet file, and of what each site has made of it. `waypost fleet` reads it, and stores a new
//! file; `sender.rs` does the rest.
//!
//! The record is in the doors' rows, so it is encrypted, is backed up, and follows a failover.

use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::fleet::FleetFile;
use waypost_mcl::access::CertificateId;
use waypost_mcl::administration::{MemberState, MemberStatus};
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, Error, MessageId, SiteName, wire};
use waypost_routing::Epoch;
use waypost_site::fleet_state::Ending;

/// The row that holds the file's version, which is cheap to poll, and the row that holds the version and the text.
const VERSION_ROW: &str = "fleet/version";
const FILE_ROW: &str = "fleet/file";

/// The starts of the names of the rows for each site, and for each distinct part that a site has or has been sent.
pub(super) const SITE_ROWS: &str = "fleet/site/";
pub(super) const PART_ROWS: &str = "fleet/part/";

/// The hash of a part's text, in hexadecimal.
pub(super) type Digest = String;

pub(super) fn digest(part: &str) -> Digest {
    blake3::hash(part.as_bytes()).to_hex().to_string()
}

/// The last part that a site has been sent.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Sent {
    pub(super) version: u64,
    pub(super) part: Digest,
    /// See [`MemberStatus::incarnation`].
    pub(super) incarnation: (Option<CertificateId>, Option<Epoch>),
    /// The order, unless this site itself has refused it.
    pub(super) request: Option<MessageId>,
    pub(super) progress: Progress,
    /// The last part that the site has reported as applied.
    pub(super) in_force: Option<Digest>,
    /// Whether an earlier order, which was never answered, may have put another part in force since.
    pub(super) is_in_doubt: bool,
}

impl Sent {
    /// Whether the site may have another part than the one that it last reported, or than none if it has reported none.
    pub(super) fn may_have_changed(&self) -> bool {
        let is_new = self.part != self.in_force.clone().unwrap_or_else(|| digest(""));
        self.is_in_doubt || (is_new && !matches!(self.progress, Progress::Ended(_)))
    }

    fn may_have_part(&self) -> bool {
        self.may_have_changed() || self.in_force.as_ref().is_some_and(|part| *part != digest(""))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Progress {
    Unanswered,
    /// The order or its reply was lost with a store, so the part is due to be sent again.
    Lost,
    Ended(Ending),
}

/// The state of one site's part, as `waypost fleet status` shows it.
#[derive(Serialize)]
pub struct SiteState {
    /// The site.
    pub site: SiteName,
    /// `applied`, `pending`, `refused` or `rolled-back`.
    pub state: &'static str,
    /// Why the part is not applied.
    pub why: Option<String>,
}

/// The fleet file of an admin site, and what it has sent.
#[derive(Default)]
pub struct Rollout {
    pub(super) version: u64,
    /// The file, if one has been applied.
    pub file: Option<FleetFile>,
    pub(super) sent: BTreeMap<SiteName, Sent>,
    pub(super) parts: BTreeMap<Digest, String>,
}

impl Rollout {
    /// Reads the record. The client must be the owner of the site's folder.
    pub async fn load(client: &Client) -> Result<Self, Error> {
        let mut rollout = Self::default();
        for (name, row) in client.door_rows("fleet/").await? {
            if name == FILE_ROW {
                let (version, text): (u64, String) = decode(&row)?;
                let file = FleetFile::parse(&text).map_err(|error| Error::Protocol(error.message))?;
                (rollout.version, rollout.file) = (version, Some(file));
            } else if let Some(site) = name.strip_prefix(SITE_ROWS) {
                rollout.sent.insert(site.parse()?, decode(&row)?);
            } else if let Some(digest) = name.strip_prefix(PART_ROWS) {
                rollout.parts.insert(digest.into(), decode(&row)?);
            }
        }
        Ok(rollout)
    }

    /// The version of the stored file, which is 0 if there is none.
    pub(super) async fn stored_version(client: &Client) -> Result<u64, Error> {
        client.door_rows(VERSION_ROW).await?.first().map_or(Ok(0), |(_, row)| decode(row))
    }

    /// Stores the text of a new fleet file, which the agent then sends out.
    ///
    /// Its version is the date, so that files from several admin sites have an order, and so that an admin site which has been
    /// restored or rebuilt does not start again from a low number.
    pub async fn store(&self, client: &Client, text: &str) -> Result<(), Error> {
        let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let seen = self.sent.values().filter_map(|sent| match sent.progress {
            Progress::Ended(Ending::Outdated(newer)) => Some(newer),
            _ => None,
        });
        let version = seen.fold(self.version, u64::max).saturating_add(1).max(date);
        let (version_row, file_row) = (wire::encode(&version), wire::encode(&(version, text)));
        write(client, vec![(VERSION_ROW.into(), Some(version_row)), (FILE_ROW.into(), Some(file_row))]).await
    }

    /// What has been sent to the present key and store of a member.
    pub(super) fn sent_to(&self, member: &MemberStatus) -> Option<&Sent> {
        self.sent.get(&member.site).filter(|sent| sent.incarnation == member.incarnation)
    }

    /// The text of the part that a site last reported as applied, which is empty if it has reported none.
    pub fn part_in_force(&self, site: &SiteName) -> &str {
        let digest = self.sent.get(site).and_then(|sent| sent.in_force.as_ref());
        digest.and_then(|digest| self.parts.get(digest)).map_or("", String::as_str)
    }

    /// As [`part_in_force`](Self::part_in_force), but empty if the member has been replaced or restored since.
    pub fn part_at(&self, member: &MemberStatus) -> &str {
        self.sent_to(member).map_or("", |_| self.part_in_force(&member.site))
    }

    /// The state of a member's part, if the file gives it one or it may still have one from an earlier file.
    pub fn state_of(&self, member: &MemberStatus) -> Option<SiteState> {
        let sent = self.sent_to(member);
        let part = self.file.as_ref().filter(|_| member.has_queues())?.part_for(&member.site);
        let part = digest(&part.or_else(|| sent.is_some_and(Sent::may_have_part).then(String::new))?);
        let is_unchanged = |sent: &Sent| sent.in_force.as_ref() == Some(&part) && !sent.may_have_changed();
        let pending = |why: &str| ("pending", Some(why.to_owned()));
        let (state, why) = match sent.filter(|sent| sent.version == self.version).map(|sent| &sent.progress) {
            Some(Progress::Ended(Ending::Applied)) => ("applied", None),
            Some(Progress::Ended(Ending::Refused(why))) => ("refused", Some(why.clone())),
            Some(Progress::Ended(Ending::RolledBack(why))) => ("rolled-back", Some(why.clone())),
            Some(Progress::Ended(ending @ Ending::Outdated(_))) => ("refused", Some(ending.to_string())),
            _ if sent.is_some_and(is_unchanged) => ("applied", None),
            _ if member.state == MemberState::Invited => pending("the site has not joined yet"),
            _ if member.is_old => {
                pending("the site runs release 0.1.0, and gets its part once it is upgraded")
            }
            _ => pending("the site has not answered yet"),
        };
        Some(SiteState { site: member.site.clone(), state, why })
    }
}

fn decode<T: serde::de::DeserializeOwned>(row: &[u8]) -> Result<T, Error> {
    wire::decode(row).map_err(|error| Error::Protocol(error.to_string()))
}

/// Writes or deletes rows, in one commit.
pub(super) async fn write(client: &Client, rows: Vec<(String, Option<Bytes>)>) -> Result<(), Error> {
    client.commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() }).await.map(drop)
}
