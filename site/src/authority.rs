//! Issues certificates and revocations, with the mesh key or as a site that may invite. `waypost invite` and `waypost
//! revoke` call this module.
//!
//! Everything that is signed is added to the folder's `papers` file, which the agent reads when it starts. So the agent
//! need not be running, although a running one knows of more members.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use waypost_config::spelling::nearest;
use waypost_mcl::access::AuditKind;
use waypost_mcl::access::{Enrolment, Holder, ISSUERS, Revocation, SPARED, ceiling};
use waypost_mcl::administration::{MemberRole, MemberState, MemberStatus};
use waypost_mcl::trust::{
    Certified, Claims, Credentials, Keyring, Paper, PublicKey, Role, SecretKey, random,
};
use waypost_mcl::wire;
use waypost_routing::SiteName;

use crate::audit::role_flags;
use crate::invitation::{self, Invitation};
use crate::papers::Papers;
use crate::{MeshKey, PeerAddress, Site, SiteError, files, read_key};

/// The most bytes of revocations in a client's credentials. This is enough for 10,000.
const REVOCATION_BYTES: usize = 512 << 10;

/// A generation that is higher than those which were given out earlier, if the clock is right. Using the date avoids reusing
/// a generation that a restored or rebuilt folder has forgotten.
#[expect(clippy::disallowed_methods, reason = "this is a command, and not the core")]
pub(crate) fn generation_by_date() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// The generation that a rebuilt site gives to a name of which it knows nothing. It is above any revocation made until now.
fn guessed_generation() -> u64 {
    generation_by_date() + 1
}

/// What a running agent knows about the members of its mesh.
pub type Roll = (Vec<Enrolment>, Vec<MemberStatus>);

/// Why a site or client cannot be invited or revoked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum AuthorityError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error(
        "the mesh key is not in {0:?}, and this site was not invited with --can-invite; run this at a site that has \
         the key or that right, or name the key with --mesh-key"
    )]
    NoAuthority(PathBuf),
    #[error("{0:?} is the key of another mesh than this site's; put back the right one")]
    OtherMesh(PathBuf),
    #[error("\"{0}\" is this site's own name; invite the new site under another")]
    OwnName(SiteName),
    #[error(
        "\"{0}\" was not invited by this site or by a site that it invited, so this site has no authority over it; \
         use the mesh key"
    )]
    NotInvitedHere(SiteName),
    #[error(
        "\"{0}\" has been invited already, with another key, role or --admin; use that invitation, or add --replace, \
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
    #[error("this site cannot issue any more keys for \"{0}\"; use the mesh key")]
    NoGeneration(SiteName),
    #[error(
        "the right to invite can be passed on only {ISSUERS} levels deep; invite this site from one nearer to the \
         mesh key"
    )]
    TooDeep,
    #[error("a client needs from 1 to {} agents; give the address of each with --peer", Credentials::AGENTS)]
    AgentCount,
    #[error(
        "only the mesh key can make \"{0}\" an admin; run this where the key is, or name it with --mesh-key"
    )]
    NeedsMeshKey(SiteName),
    #[error("\"{0}\" is revoked, may only relay, or is a client with limits, so it cannot be an admin")]
    CannotAdminister(SiteName),
    #[error("this site does not know the limits of the client \"{0}\"; give them again, with --client")]
    UnknownLimits(SiteName),
}

/// The terms on which a member was invited.
pub struct Terms {
    /// What the member may do.
    pub role: Role,
    /// Whether the member may administer other sites.
    pub is_admin: bool,
    /// The addresses that were given for it.
    pub peers: Vec<PeerAddress>,
}

/// The options of an invitation.
pub struct InviteOptions {
    /// What the new site or client may do.
    pub role: Role,
    /// Whether it may administer other sites.
    pub is_admin: bool,
    /// The sites that a new site dials, or the agents that a client tries.
    pub peers: Vec<PeerAddress>,
    /// Whether `peers` is just this site's own address, which is not remembered for a replacement since it may change.
    pub are_default_peers: bool,
    /// The public key to certify, if the new site has generated its own.
    pub key: Option<PublicKey>,
    /// Whether to revoke the key that currently has the name.
    pub replace: bool,
}

/// Why a name's keys are revoked, which decides what happens to those that it has invited.
#[derive(Clone, Copy, PartialEq)]
enum RevokeMode {
    Alone,
    WithInvited,
    Replaced,
}

struct Known {
    enrolment: Enrolment,
    /// The role, if the member's certificate is among the papers.
    role: Option<Role>,
}

/// A transaction that signs invitations and revocations. It locks the folder, and writes nothing until
/// [`close`](Self::close).
pub struct Authority<'a> {
    site: &'a Site,
    /// The mesh key. With `None`, the site signs with its own key, as an inviter.
    mesh: Option<MeshKey>,
    papers: Papers,
    /// How many of `papers` existed before this transaction.
    existing: usize,
    known: BTreeMap<SiteName, Known>,
    /// What the agent reports about each name, which includes those that it knows only from revocations.
    reported: BTreeMap<SiteName, MemberStatus>,
    /// The revocations and appointments among `papers`, each with its signer's chain.
    revocations: Vec<(Revocation, Vec<Holder>)>,
    has_membership: bool,
    files: Vec<(PathBuf, String)>,
    actions: Vec<String>,
    _lock: File,
}

impl<'a> Authority<'a> {
    /// Starts a transaction at `site`. `mesh_key` names the mesh key's file if that is not in the folder. `membership`
    /// is what the site's agent knows, if it is running.
    pub fn open(
        site: &'a Site,
        mesh_key: Option<&Path>,
        membership: Option<Roll>,
    ) -> Result<Self, AuthorityError> {
        let (path, keys) =
            (mesh_key.map_or(site.dir.join(files::MESH_KEY), Path::to_owned), site.identity.keys());
        let mesh = read_key::<MeshKey>(&path)?;
        match &mesh {
            Some(mesh) if mesh.0.public() != keys.mesh => return Err(AuthorityError::OtherMesh(path)),
            None if mesh_key.is_some() => {
                return Err(SiteError::io("read", &path)(std::io::ErrorKind::NotFound.into()).into());
            }
            None if keys.certified().is_none_or(|own| own.role != Role::Inviter) => {
                return Err(AuthorityError::NoAuthority(site.dir.clone()));
            }
            _ => {}
        }
        let (lock, mut papers) = (files::lock_folder(&site.dir)?, Papers::load(&site.dir)?);
        let (statements, has_membership) = (std::mem::take(&mut papers.statements), membership.is_some());
        let (enrolments, reported) = membership.unwrap_or_default();
        let mut authority = Self {
            site,
            mesh,
            papers,
            existing: statements.len(),
            reported: reported.into_iter().map(|member| (member.site.clone(), member)).collect(),
            known: BTreeMap::new(),
            revocations: Vec::new(),
            has_membership,
            files: Vec::new(),
            actions: Vec::new(),
            _lock: lock,
        };
        authority.learn_from(&keys.certificate);
        statements.into_iter().for_each(|paper| authority.add_paper(paper));
        enrolments.into_iter().for_each(|enrolment| authority.learn(enrolment, None));
        Ok(authority)
    }

    fn learn(&mut self, enrolment: Enrolment, role: Option<Role>) {
        let known = self.known.entry(enrolment.lineage.holder.name.clone());
        let known = known.or_insert_with(|| Known { enrolment: enrolment.clone(), role: role.clone() });
        let (existing, last) = (&mut known.enrolment, enrolment.last_generation);
        if existing.lineage.holder.id == enrolment.lineage.holder.id {
            existing.is_revoked |= enrolment.is_revoked;
            existing.last_generation = existing.last_generation.max(last);
        } else if last >= existing.last_generation {
            *known = Known { enrolment, role };
        }
    }

    fn learn_from(&mut self, paper: &[u8]) {
        match Paper::check(self.site.identity.mesh(), paper) {
            Some(Paper::Certificate(Certified { lineage, role })) => {
                let last_generation = lineage.holder.generation;
                self.learn(Enrolment { lineage, is_revoked: false, last_generation }, Some(role));
            }
            Some(Paper::Revocation(revocation @ Revocation { below, .. }, signers)) => {
                if let Some(Known { enrolment, .. }) = self.known.get_mut(&revocation.name) {
                    enrolment.is_revoked |= enrolment.lineage.holder.generation < below;
                    enrolment.last_generation = enrolment.last_generation.max(below);
                }
                self.revocations.push((revocation, signers));
            }
            None => {}
        }
    }

    fn add_paper(&mut self, paper: Bytes) {
        self.learn_from(&paper);
        self.papers.statements.push(paper);
    }

    /// The chain of inviters that this authority signs under. It is empty when the mesh key signs.
    fn signers(&self) -> Vec<Holder> {
        match self.mesh {
            Some(_) => Vec::new(),
            None => self.site.identity.member().lineage.chain().cloned().collect(),
        }
    }

    fn sign(&self, claims: &Claims) -> Bytes {
        let own = self.site.identity.keys();
        match &self.mesh {
            Some(mesh) => claims.sign(&mesh.0, &[]),
            None => claims.sign(&own.key, &own.certificate),
        }
    }

    /// Looks up a name, and checks that this authority may revoke or replace it.
    fn find(&self, name: &SiteName) -> Result<&Known, AuthorityError> {
        let Some(known) = self.known.get(name) else {
            let remedy = match nearest(name.as_str(), self.known.keys().map(SiteName::as_str)) {
                Some(right) => format!("did you mean \"{right}\"?"),
                None if self.has_membership => "check the spelling against `waypost members`".into(),
                None => {
                    "check the spelling, or start the agent, which knows of those that others have invited"
                        .into()
                }
            };
            return Err(AuthorityError::Unknown(name.clone(), remedy));
        };
        known
            .enrolment
            .lineage
            .below(&self.signers())
            .map(|_| known)
            .ok_or_else(|| AuthorityError::NotInvitedHere(name.clone()))
    }

    /// Chooses the generation of a name's next key.
    fn next_generation(known: &Known) -> u64 {
        known.enrolment.last_generation.saturating_add(1).max(generation_by_date())
    }

    /// The generation below which the mesh key has revoked a name that no known certificate has.
    fn revoked_below(&self, name: &SiteName) -> Option<u64> {
        let own = self.revocations.iter().filter(|(it, signers)| it.name == *name && signers.is_empty());
        let reported = self.reported.get(name).map(|member| member.last_generation);
        own.map(|(revocation, _)| revocation.below).chain(reported).max()
    }

    /// Whether a name is unknown here, and yet may have been invited before the site was rebuilt.
    pub fn may_have_forgotten(&self, name: &SiteName) -> bool {
        self.mesh.is_some() && self.papers.is_rebuilt && !self.known.contains_key(name)
    }

    fn is_admin(&self, holder: &Holder) -> bool {
        let is_reported = |it: &MemberStatus| it.admin && it.incarnation.0 == Some(holder.id);
        self.reported.get(&holder.name).is_some_and(is_reported)
            || self.revocations.contains(&(Revocation::appointment(holder), Vec::new()))
    }

    /// The terms on which the present or last key of a name was invited, if the name is known.
    pub fn terms_of(&self, name: &SiteName) -> Result<Option<Terms>, AuthorityError> {
        let Some(Known { enrolment, role }) = self.known.get(name) else { return Ok(None) };
        let role = match (role, self.reported.get(name).and_then(|member| member.role)) {
            (Some(role), _) => role.clone(),
            (None, Some(MemberRole::Client)) => return Err(AuthorityError::UnknownLimits(name.clone())),
            (None, Some(MemberRole::Leaf)) => Role::Leaf,
            (None, Some(MemberRole::RelayOnly)) => Role::RelayOnly,
            (None, Some(MemberRole::Inviter)) => Role::Inviter,
            (None, Some(MemberRole::Site) | None) => Role::Site,
        };
        Ok(Some(Terms {
            role,
            is_admin: !enrolment.is_revoked && self.is_admin(&enrolment.lineage.holder),
            peers: self.peers_of(name),
        }))
    }

    /// The addresses that were last given for a name.
    pub fn peers_of(&self, name: &SiteName) -> Vec<PeerAddress> {
        self.papers.peers.get(name).cloned().unwrap_or_default()
    }

    /// Whether a fleet file from this site may have given members other peers than those of their invitations.
    pub fn may_have_moved_members(&self) -> bool {
        self.papers.has_fleet_peers
    }

    /// Makes a member an admin, unless it is one.
    pub fn appoint(&mut self, name: &SiteName) -> Result<(), AuthorityError> {
        let (Known { enrolment, .. }, terms) = (self.find(name)?, self.terms_of(name)?);
        let role = terms.map(|terms| terms.role);
        if enrolment.is_revoked || matches!(role, Some(Role::RelayOnly | Role::Client(Some(_)))) {
            return Err(AuthorityError::CannotAdminister(name.clone()));
        }
        self.appointment(&enrolment.lineage.holder.clone())?;
        self.actions.push(format!("appoint {name}"));
        Ok(())
    }

    /// Signs the appointment of a key, and adds it to the papers if it is new.
    fn appointment(&mut self, holder: &Holder) -> Result<Bytes, AuthorityError> {
        let paper = self
            .mesh
            .as_ref()
            .ok_or_else(|| AuthorityError::NeedsMeshKey(holder.name.clone()))?
            .appoint(holder);
        if !self.is_admin(holder) {
            self.add_paper(paper.clone());
        }
        Ok(paper)
    }

    /// Revokes a name's keys. Returns the revocation, and the members that the name had invited and that stay valid.
    fn revoke_keys(
        &mut self,
        name: &SiteName,
        mode: RevokeMode,
    ) -> Result<(Bytes, Vec<Holder>), AuthorityError> {
        let replaced = mode == RevokeMode::Replaced;
        if self.may_have_forgotten(name) {
            let below = self.revoked_below(name).unwrap_or(0).max(guessed_generation()) + 1;
            let paper = self.sign(&Claims::Revocation(Revocation {
                name: name.clone(),
                below,
                replaced,
                spared: Vec::new(),
            }));
            self.add_paper(paper.clone());
            return Ok((paper, Vec::new()));
        }
        let known = self.find(name)?;
        if known.role == Some(Role::Inviter) && !self.has_membership && mode != RevokeMode::WithInvited {
            return Err(AuthorityError::NeedsAgent(name.clone()));
        }
        let chain: Vec<_> = known.enrolment.lineage.chain().cloned().collect();
        let issued = self
            .known
            .values()
            .map(|it| &it.enrolment)
            .filter(|it| !it.is_revoked && it.lineage.below(&chain).is_some());
        let holders = Vec::from_iter(
            issued.filter(|_| mode != RevokeMode::WithInvited).map(|it| it.lineage.holder.clone()),
        );
        let mut spared = Vec::from_iter(holders.iter().map(|holder| holder.id));
        if spared.len() > SPARED {
            return Err(AuthorityError::TooManyToSpare(name.clone()));
        }
        spared.sort();
        let below = Self::next_generation(known).min(ceiling(self.signers().len()));
        let paper =
            self.sign(&Claims::Revocation(Revocation { name: name.clone(), below, replaced, spared }));
        self.add_paper(paper.clone());
        Ok((paper, holders))
    }

    /// Revokes a site or a client. Returns the members that it had invited and that stay valid.
    pub fn revoke(&mut self, name: &SiteName, and_invited: bool) -> Result<Vec<Holder>, AuthorityError> {
        self.actions.push(format!("revoke {name}{}", if and_invited { " --and-invited" } else { "" }));
        self.revoke_keys(name, if and_invited { RevokeMode::WithInvited } else { RevokeMode::Alone })
            .map(|(_, spared)| spared)
    }

    /// Invites a site or a client, with the file to be written at `out`. If this replaces a key, returns the members
    /// that the old key had invited.
    pub fn invite(
        &mut self,
        name: &SiteName,
        terms: &InviteOptions,
        out: &Path,
    ) -> Result<Vec<Holder>, AuthorityError> {
        let InviteOptions { role, peers, replace, .. } = terms;
        if name == self.site.name() && !replace {
            return Err(AuthorityError::OwnName(name.clone()));
        } else if *role == Role::Inviter && self.signers().len() >= ISSUERS {
            return Err(AuthorityError::TooDeep);
        }
        let (mut papers, mut spared) = (vec![self.site.identity.keys().certificate.clone()], Vec::new());
        if *replace && (self.may_have_forgotten(name) || !self.find(name)?.enrolment.is_revoked) {
            let revocation;
            (revocation, spared) = self.revoke_keys(name, RevokeMode::Replaced)?;
            papers.push(revocation);
        }
        let (key, certificate, holder) = self.certify(name, terms)?;
        if terms.is_admin {
            papers.push(self.appointment(&holder)?);
        }
        if !terms.are_default_peers {
            self.papers.peers.insert(name.clone(), peers.clone());
        }
        let (mesh, peers) = (*self.site.identity.mesh(), peers.clone());
        let text = match (role, key) {
            (Role::Client(_), Some(key)) if (1..=Credentials::AGENTS).contains(&peers.len()) => {
                invitation::credentials_text(
                    name,
                    &Credentials {
                        keys: Keyring { mesh, certificate, key },
                        agents: peers,
                        revocations: self.revocations(),
                    },
                )
            }
            (Role::Client(_), _) => return Err(AuthorityError::AgentCount),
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
        let (admin_flag, replace_flag) =
            (if terms.is_admin { " --admin" } else { "" }, if *replace { " --replace" } else { "" });
        self.actions.push(format!("invite {name}{}{admin_flag}{replace_flag}", role_flags(role)));
        Ok(spared)
    }

    /// The revocations among the papers, from the newest back, as many as fit in a client's credentials.
    fn revocations(&self) -> Vec<(Revocation, Vec<Holder>)> {
        let mut space = REVOCATION_BYTES;
        let fitting =
            self.revocations.iter().rev().filter(|(it, _)| !it.is_appointment()).take_while(|it| {
                space.checked_sub(wire::encode(it).len()).map(|left| space = left).is_some()
            });
        fitting.cloned().collect()
    }

    /// Issues a certificate for `name`. Also returns the private key, unless the new site has generated its own.
    fn certify(
        &mut self,
        name: &SiteName,
        terms: &InviteOptions,
    ) -> Result<(Option<SecretKey>, Bytes, Holder), AuthorityError> {
        let known = self.known.contains_key(name).then(|| self.find(name)).transpose()?;
        let holder = known
            .filter(|known| !known.enrolment.is_revoked)
            .map(|known| known.enrolment.lineage.holder.clone());
        // A rebuilt site that has not yet met its mesh cannot tell whether a name is revoked, or in use. It issues a key that
        // works either way, and keeps no record of it, so that a site which has the name keeps it until that key is used.
        let has_met_mesh = || {
            self.reported.values().any(|it| it.state == MemberState::Joined && it.site != *self.site.name())
        };
        let revoked_below = known.is_none().then(|| self.revoked_below(name)).flatten();
        let is_guess = self.may_have_forgotten(name) && revoked_below.is_none() && !has_met_mesh();
        let generation = match (&holder, known) {
            (Some(holder), _) => holder.generation,
            (None, Some(known)) => Self::next_generation(known),
            (None, None) if is_guess => guessed_generation(),
            (None, None) => revoked_below.unwrap_or(0),
        };
        // An inviter generates keys at random, so that whoever steals the inviter's key cannot derive them.
        let draw =
            || self.mesh.as_ref().map_or_else(|| random().into(), |mesh| mesh.key_for(name, generation));
        let secret = terms.key.is_none().then(draw);
        let key = secret
            .as_ref()
            .map(SecretKey::public)
            .or(terms.key)
            .expect("a key is generated unless one is given");
        let certificate =
            self.sign(&Claims::Certificate { name: name.clone(), key, generation, role: terms.role.clone() });
        let certified = Certified::check(self.site.identity.mesh(), &certificate)
            .ok_or_else(|| AuthorityError::NoGeneration(name.clone()))?;
        match holder {
            None if is_guess => {}
            None => self.add_paper(certificate.clone()),
            // The right to administer belongs to the key, so two invitations with one key cannot differ in it.
            Some(holder)
                if certified.lineage.holder == holder && self.is_admin(&holder) == terms.is_admin => {}
            Some(_) => return Err(AuthorityError::Invited(name.clone())),
        }
        Ok((secret, certificate, certified.lineage.holder))
    }

    /// Writes the invitations, the papers and the audit entries. Returns the new papers, to be passed to a running
    /// agent.
    pub fn close(mut self) -> Result<Vec<Bytes>, AuthorityError> {
        // Write the invitations first: revoking a key without saving its replacement would lock a site out.
        self.files.iter().try_for_each(|(path, text)| invitation::save(path, text))?;
        let path = self.site.dir.join(files::PAPERS);
        files::replace(&path, self.papers.text().as_bytes()).map_err(SiteError::io("write", &path))?;
        self.actions.iter().for_each(|action| self.site.audit.write(AuditKind::Action, "local", action));
        Ok(self.papers.statements.split_off(self.existing))
    }
}
