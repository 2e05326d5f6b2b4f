//! An implementation of [`Trust`] whose signatures are valid for any data.
//!
//! The fuzzer can then change a signed frame freely, as a dishonest member could change its own.

use std::rc::Rc;

use bytes::Bytes;
use waypost_core::{Cipher, Member, Purpose, Statement, TransparentCipher, Trust};
use waypost_mcl::access::{Holder, Lineage};
use waypost_mcl::administration::MemberRole;
use waypost_mcl::{SiteName, wire};

pub(crate) struct AcceptAll(Member);

pub(super) fn lineage(name: SiteName, generation: u8) -> Lineage {
    let id = [name.as_str().as_bytes()[0] ^ generation; 16];
    Lineage {
        issuers: Default::default(),
        holder: Holder { name, key: [0; 32], generation: generation.into(), id },
    }
}

fn certified(name: SiteName, generation: u8) -> Member {
    let role = if name.as_str() == "c" { MemberRole::Leaf } else { MemberRole::Site };
    Member { role, lineage: lineage(name.clone(), generation), name }
}

/// The member with this number: `a`, `b` or the leaf `c`.
pub(super) fn member(number: u8) -> Member {
    certified(["a", "b", "c"][usize::from(number) % 3].parse().unwrap(), 0)
}

impl AcceptAll {
    pub(crate) fn boxed(site: u8) -> Box<dyn Trust> {
        Box::new(Self(member(site)))
    }
}

impl Trust for AcceptAll {
    fn member(&self) -> &Member {
        &self.0
    }

    fn sign(&self, _: Purpose, _: &[u8]) -> Bytes {
        wire::encode(&(&self.0.name, 0_u8))
    }

    fn verify(&mut self, _: Purpose, _: &[u8], signature: &[u8]) -> Option<Member> {
        wire::decode(signature).ok().map(|(name, generation)| certified(name, generation))
    }

    fn read(&self, paper: &[u8]) -> Option<Statement> {
        wire::decode(paper).ok().map(|revocation| Statement::Revocation(revocation, Vec::new()))
    }

    fn cipher(&self) -> Rc<dyn Cipher> {
        TransparentCipher::of(self.0.lineage.holder.id)
    }
}
