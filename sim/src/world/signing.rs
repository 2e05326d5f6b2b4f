//! The simulator's implementation of [`Trust`], in which checksums stand in for signatures.
//!
//! Checksums cost almost nothing, so one process can run a thousand sites. They are padded to the length of real
//! signatures, so links carry realistic numbers of bytes.

use std::rc::Rc;

use bytes::Bytes;
use waypost_core::{Cipher, Member, Purpose, Statement, TransparentCipher, Trust};
use waypost_mcl::access::{Holder, Lineage};
use waypost_mcl::administration::MemberRole;
use waypost_mcl::{SiteName, wire};

/// The length of a real signature with its certificate, not counting the site's name.
const REAL_LENGTH: usize = 169;

/// Signs with a checksum, which detects a mistake but not a forgery.
pub(super) struct Checksum(pub(super) Member);

/// A member whose certificate was signed directly by the mesh key.
pub(super) fn member(name: SiteName, leaf: bool, generation: u8) -> Member {
    let mut id = [generation; 16];
    name.as_str()
        .bytes()
        .enumerate()
        .for_each(|(at, byte)| id[1 + at % 15] = id[1 + at % 15].rotate_left(3) ^ byte);
    let holder = Holder { name: name.clone(), key: [0; 32], generation: generation.into(), id };
    let role = if leaf { MemberRole::Leaf } else { MemberRole::Site };
    Member { name, lineage: Lineage { issuers: Default::default(), holder }, role }
}

fn checksum(purpose: Purpose, name: &[u8], data: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(purpose as u32);
    hasher.update(name);
    hasher.update(data);
    hasher.finalize().to_le_bytes()
}

impl Trust for Checksum {
    fn member(&self) -> &Member {
        &self.0
    }

    fn sign(&self, purpose: Purpose, data: &[u8]) -> Bytes {
        let name = self.0.name.as_str().as_bytes();
        let mut signature = checksum(purpose, name, data).to_vec();
        signature.push(self.0.lineage.holder.generation as u8);
        signature.resize(REAL_LENGTH, u8::from(self.0.is_leaf()));
        signature.extend_from_slice(name);
        signature.into()
    }

    fn verify(&mut self, purpose: Purpose, data: &[u8], signature: &[u8]) -> Option<Member> {
        let (head, name) = signature.split_at_checked(REAL_LENGTH)?;
        let member = member(str::from_utf8(name).ok()?.parse().ok()?, head[REAL_LENGTH - 1] == 1, head[4]);
        head.starts_with(&checksum(purpose, name, data)).then_some(member)
    }

    fn read(&self, paper: &[u8]) -> Option<Statement> {
        wire::decode(paper).ok().map(|revocation| Statement::Revocation(revocation, Vec::new()))
    }

    fn cipher(&self) -> Rc<dyn Cipher> {
        TransparentCipher::of(self.0.lineage.holder.id)
    }
}
