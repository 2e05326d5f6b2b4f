//! Inviting and revoking, with the mesh key or as a site that may invite.
//!
//! All that is signed goes in the folder's `papers`, which the agent reads when it starts. So none of this needs the
//! agent, though a running one knows of more names.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::spelling::nearest;
use waypost_mcl::access::AuditKind;
use waypost_mcl::access::{Enrolment, Holder, ISSUERS, Revocation, SPARED, ceiling};
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::trust::{
    Certified, Claims, Credentials, Keyring, Paper, PublicKey, Role, SecretKey, random,
};
use waypost_routing::SiteName;

use crate::invitation::{self, Invitation};
use crate::{MeshKey, PeerAddress, Site, SiteError, files, read_armoured, read_key};

/// The largest file of papers, in bytes: room for 100,000 invitations.
const PAPERS_BYTES: u64 = 64 << 20;

/// The certificates and revocations that a site has signed, or came with.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Papers(pub(crate) Vec<Bytes>);

impl Armoured for Papers {
    const LABEL: &'static str = "PAPERS";
}

impl Papers {
    pub(crate) fn load(dir: &Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(files::PAPERS), PAPERS_BYTES)?.unwrap_or_default())
    }

    pub(crate) fn text(&self) -> String {
        armour::write(
            "The certificates and revocations that this site has signed or came with. They are no secret.",
            self,
        )
    }
}

/// Why a name cannot be given or taken away.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum OfficeError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error(
        "the mesh key is not in {0:?}, and this site was not invited with --can-invite; run this where one of those \
         holds, or name the key with --mesh-key"
    )]
    NoAuthority(PathBuf),
    #[error("{0:?} is the key of another mesh than this site's; put back the right one")]
    OtherMesh(PathBuf),
    #[error("\"{0}\" is this site's own name; invite the new site under another")]
    OwnName(SiteName),
    #[error(
        "\"{0}\" was not invited from here or from below here, so this site has no say over it; use the mesh key"
    )]
    NotOurs(SiteName),
    #[error(
        "\"{0}\" has been invited already, with another key or on other terms; use that invitation, or add --replace, \
         which revokes it"
    )]
    Invited(SiteName),
    #[error("no site or client is known as \"{0}\"; {1}")]
    Unknown(SiteName, String),
    #[error(
        "\"{0}\" may have invited others, and only a running agent knows which of them to spare; start it first"
    )]
    NeedsAgent(SiteName),
    #[error(
        "\"{0}\" has invited more than {SPARED} others, which one revocation cannot spare; revoke it with \
         --and-invited"
    )]
    TooManyToSpare(SiteName),
    #[error("\"{0}\" has had the last key that this site can give it; use the mesh key")]
    NoGeneration(SiteName),
    #[error("sites can pass on the right to invite only {ISSUERS} deep; invite this one from further up")]
    TooDeep,
    #[error("a client needs from 1 to {} agents; give the address of each with --peer", Credentials::AGENTS)]
    AgentCount,
}

/// What a site or client is to be given.
pub struct Terms {
    /// What it may do.
    pub role: Role,
    /// The sites that it dials, or the agents that it tries.
    pub peers: Vec<PeerAddress>,
    /// Its key, if it has made one itself.
    pub key: Option<PublicKey>,
    /// Whether to revoke the key that has its name now.
    pub replace: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Alone,
    WithInvited,
    Replaced,
}

struct Known {
    enrolment: Enrolment,
    may_invite: bool,
}

/// A sitting at which papers are signed. Nothing is written until it is closed.
pub struct Office<'a> {
    site: &'a Site,
    /// With `None`, the site signs.
    mesh: Option<MeshKey>,
    papers: Papers,
    /// How many of them were there before.
    old: usize,
    known: BTreeMap<SiteName, Known>,
    has_roll: bool,
    files: Vec<(PathBuf, String)>,
    actions: Vec<String>,
    _lock: File,
}

impl<'a> Office<'a> {
    /// `roll` is what the site's agent knows, if that runs.
    pub fn open(
        site: &'a Site,
        mesh_key: Option<&Path>,
        roll: Option<Vec<Enrolment>>,
    ) -> Result<Self, OfficeError> {
        let (path, keys) =
            (mesh_key.map_or(site.dir.join(files::MESH_KEY), Path::to_owned), site.identity.keys());
        let mesh = read_key::<MeshKey>(&path)?;
        match &mesh {
            Some(mesh) if mesh.0.public() != keys.mesh => return Err(OfficeError::OtherMesh(path)),
            None if mesh_key.is_some() => {
                return Err(SiteError::io("read", &path)(std::io::ErrorKind::NotFound.into()).into());
            }
            None if keys.certified().is_none_or(|own| own.role != Role::Inviter) => {
                return Err(OfficeError::NoAuthority(site.dir.clone()));
            }
            _ => {}
        }
        let (lock, papers) = (files::lock_folder(&site.dir)?, Papers::load(&site.dir)?);
        let (old, has_roll, (known, files, actions)) = (papers.0.len(), roll.is_some(), Default::default());
        let mut office =
            Self { site, mesh, papers: Papers::default(), old, known, has_roll, files, actions, _lock: lock };
        office.note(&keys.certificate);
        papers.0.into_iter().for_each(|paper| office.file(paper));
        roll.into_iter().flatten().for_each(|enrolment| office.learn(enrolment, false));
        Ok(office)
    }

    fn learn(&mut self, enrolment: Enrolment, may_invite: bool) {
        let known = self.known.entry(enrolment.lineage.holder.name.clone());
        let known = known.or_insert_with(|| Known { enrolment: enrolment.clone(), may_invite });
        let (old, last) = (&mut known.enrolment, enrolment.last_generation);
        if old.lineage.holder.id == enrolment.lineage.holder.id {
            (old.is_revoked, old.last_generation) =
                (old.is_revoked || enrolment.is_revoked, old.last_generation.max(last));
        } else if last >= old.last_generation {
            *known = Known { enrolment, may_invite };
        }
    }

    fn note(&mut self, paper: &[u8]) {
        match Paper::check(self.site.identity.mesh(), paper) {
            Some(Paper::Certificate(Certified { lineage, role })) => {
                let last_generation = lineage.holder.generation;
                self.learn(Enrolment { lineage, is_revoked: false, last_generation }, role == Role::Inviter);
            }
            Some(Paper::Revocation(Revocation { name, below, .. }, _)) => {
                if let Some(Known { enrolment, .. }) = self.known.get_mut(&name) {
                    enrolment.is_revoked |= enrolment.lineage.holder.generation < below;
                    enrolment.last_generation = enrolment.last_generation.max(below);
                }
            }
            None => {}
        }
    }

    fn file(&mut self, paper: Bytes) {
        self.note(&paper);
        self.papers.0.push(paper);
    }

    fn signers(&self) -> Vec<Holder> {
        self.site.identity.member().lineage.chain().filter(|_| self.mesh.is_none()).cloned().collect()
    }

    fn sign(&self, claims: &Claims) -> Bytes {
        let own = self.site.identity.keys();
        self.mesh
            .as_ref()
            .map_or_else(|| claims.sign(&own.key, &own.certificate), |mesh| claims.sign(&mesh.0, &[]))
    }

    /// What is known of a name over which this office has the say.
    fn find(&self, name: &SiteName) -> Result<&Known, OfficeError> {
        let Some(known) = self.known.get(name) else {
            let remedy = match nearest(name.as_str(), self.known.keys().map(SiteName::as_str)) {
                Some(right) => format!("did you mean \"{right}\"?"),
                None if self.has_roll => "check the spelling against `waypost sites`".into(),
                None => {
                    "check the spelling, or start the agent, which knows of those that others have invited"
                        .into()
                }
            };
            return Err(OfficeError::Unknown(name.clone(), remedy));
        };
        known
            .enrolment
            .lineage
            .below(&self.signers())
            .map(|_| known)
            .ok_or_else(|| OfficeError::NotOurs(name.clone()))
    }

    /// The date stands in for what a folder that was restored has forgotten. Nothing depends on its being right.
    #[expect(clippy::disallowed_methods, reason = "this is a command, and not the core")]
    fn next_generation(known: &Known) -> u64 {
        let date = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        known.enrolment.last_generation.saturating_add(1).max(date.as_secs())
    }

    /// Ends a name's keys. Returns the revocation, and those that it spares.
    fn end(&mut self, name: &SiteName, ending: Ending) -> Result<(Bytes, Vec<Holder>), OfficeError> {
        let known = self.find(name)?;
        if known.may_invite && !self.has_roll && ending != Ending::WithInvited {
            return Err(OfficeError::NeedsAgent(name.clone()));
        }
        let chain: Vec<_> = known.enrolment.lineage.chain().cloned().collect();
        let issued = self
            .known
            .values()
            .map(|it| &it.enrolment)
            .filter(|it| !it.is_revoked && it.lineage.below(&chain).is_some());
        let holders = Vec::from_iter(
            issued.filter(|_| ending != Ending::WithInvited).map(|it| it.lineage.holder.clone()),
        );
        let mut spared = Vec::from_iter(holders.iter().map(|holder| holder.id));
        if spared.len() > SPARED {
            return Err(OfficeError::TooManyToSpare(name.clone()));
        }
        spared.sort();
        let below = Self::next_generation(known).min(ceiling(self.signers().len()));
        let replaced = ending == Ending::Replaced;
        let paper =
            self.sign(&Claims::Revocation(Revocation { name: name.clone(), below, replaced, spared }));
        self.file(paper.clone());
        Ok((paper, holders))
    }

    /// Revokes a site or a client. Returns those that it had invited and that stay members.
    pub fn revoke(&mut self, name: &SiteName, and_invited: bool) -> Result<Vec<Holder>, OfficeError> {
        self.actions.push(format!("revoke {name}{}", if and_invited { " --and-invited" } else { "" }));
        self.end(name, if and_invited { Ending::WithInvited } else { Ending::Alone })
            .map(|(_, spared)| spared)
    }

    /// Invites a site or a client, by a file at `out`. Returns those that the key which it replaces had invited.
    pub fn invite(&mut self, name: &SiteName, terms: &Terms, out: &Path) -> Result<Vec<Holder>, OfficeError> {
        let Terms { role, peers, replace, .. } = terms;
        if name == self.site.name() && !replace {
            return Err(OfficeError::OwnName(name.clone()));
        } else if *role == Role::Inviter && self.signers().len() >= ISSUERS {
            return Err(OfficeError::TooDeep);
        }
        let (mut papers, mut spared) = (vec![self.site.identity.keys().certificate.clone()], Vec::new());
        if *replace && !self.find(name)?.enrolment.is_revoked {
            let revocation;
            (revocation, spared) = self.end(name, Ending::Replaced)?;
            papers.push(revocation);
        }
        let (key, certificate) = self.certify(name, terms)?;
        let (mesh, peers) = (*self.site.identity.mesh(), peers.clone());
        let text = match (role, key) {
            (Role::Client(_), Some(key)) if (1..=Credentials::AGENTS).contains(&peers.len()) => {
                invitation::credentials_text(
                    name,
                    &Credentials { keys: Keyring { mesh, certificate, key }, agents: peers },
                )
            }
            (Role::Client(_), _) => return Err(OfficeError::AgentCount),
            (_, key) => {
                let (key, shared) = (key.as_ref().map(Into::into), (&self.site.identity.shared).into());
                Invitation {
                    mesh,
                    certificate,
                    key,
                    shared,
                    inviter: self.site.name().clone(),
                    peers,
                    papers,
                }
                .text(name)
            }
        };
        invitation::is_saved(out, &text)?;
        self.files.push((out.into(), text));
        self.actions.push(format!("invite {name} as {role:?}{}", if *replace { " --replace" } else { "" }));
        Ok(spared)
    }

    /// Returns the private key too, unless the site has its own.
    fn certify(&mut self, name: &SiteName, terms: &Terms) -> Result<(Option<SecretKey>, Bytes), OfficeError> {
        let known = self.known.contains_key(name).then(|| self.find(name)).transpose()?;
        let holder = known
            .filter(|known| !known.enrolment.is_revoked)
            .map(|known| known.enrolment.lineage.holder.clone());
        let generation = holder
            .as_ref()
            .map_or_else(|| known.map_or(0, Self::next_generation), |holder| holder.generation);
        // An inviter's keys are drawn at random, so that its thief cannot work them out.
        let draw =
            || self.mesh.as_ref().map_or_else(|| random().into(), |mesh| mesh.key_for(name, generation));
        let secret = terms.key.is_none().then(draw);
        let key = secret.as_ref().map(SecretKey::public).or(terms.key).expect("it has one or the other");
        let certificate =
            self.sign(&Claims::Certificate { name: name.clone(), key, generation, role: terms.role.clone() });
        let certified = Certified::check(self.site.identity.mesh(), &certificate)
            .ok_or_else(|| OfficeError::NoGeneration(name.clone()))?;
        match holder {
            None => self.file(certificate.clone()),
            Some(holder) if certified.lineage.holder == holder => {}
            Some(_) => return Err(OfficeError::Invited(name.clone())),
        }
        Ok((secret, certificate))
    }

    /// Writes it all. Returns the new papers, for the agent.
    pub fn close(mut self) -> Result<Vec<Bytes>, OfficeError> {
        // These first: a key that is revoked with no invitation to follow it would strand a site.
        self.files.iter().try_for_each(|(path, text)| invitation::save(path, text))?;
        let path = self.site.dir.join(files::PAPERS);
        files::replace(&path, self.papers.text().as_bytes()).map_err(SiteError::io("write", &path))?;
        self.actions.iter().for_each(|action| self.site.audit.write(AuditKind::Action, "local", action));
        Ok(self.papers.0.split_off(self.old))
    }
}
