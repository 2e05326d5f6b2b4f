//! Tests of which issuers may give a name to a key, or revoke it.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use waypost_mcl::access::Revocation;
use waypost_mcl::trust::{Member, Purpose};
use waypost_mcl::wire;

use super::*;
use crate::memory::MemoryDisk;

/// Parses a chain of names with their generations. `north/oslo:2` is oslo's third key, issued by north's first.
fn lineage(text: &str) -> Lineage {
    let holder = |end: usize| {
        let last = text[..end].rsplit('/').next().unwrap();
        let (name, generation) = last.split_once(':').unwrap_or((last, "0"));
        let key: [u8; 32] = blake3::hash(&text.as_bytes()[..end]).into();
        Holder {
            name: name.parse().unwrap(),
            key,
            generation: generation.parse().unwrap(),
            id: *key.first_chunk().unwrap(),
        }
    };
    Lineage {
        issuers: text.match_indices('/').map(|(end, _)| holder(end)).collect(),
        holder: holder(text.len()),
    }
}

/// A revocation, signed by the issuers in `text`, of the generations before the one that `text` names.
fn revocation(text: &str, spared: &[&str]) -> Bytes {
    let Lineage { issuers, holder } = lineage(text);
    let mut spared: Vec<_> = spared.iter().map(|text| lineage(text).holder.id).collect();
    spared.sort();
    wire::encode(&(
        Revocation { name: holder.name, below: holder.generation, replaced: false, spared },
        issuers,
    ))
}

/// Accepts every revocation without a signature.
struct Unchecked;

impl Trust for Unchecked {
    fn read(&self, statement: &[u8]) -> Option<Statement> {
        wire::decode(statement).ok().map(|(revocation, signers)| Statement::Revocation(revocation, signers))
    }
    fn member(&self) -> &Member {
        unreachable!("the membership only reads statements")
    }
    fn sign(&self, _: Purpose, _: &[u8]) -> Bytes {
        unreachable!("the membership only reads statements")
    }
    fn verify(&mut self, _: Purpose, _: &[u8], _: &[u8]) -> Option<Member> {
        unreachable!("the membership only reads statements")
    }
    fn cipher(&self) -> std::rc::Rc<dyn waypost_mcl::trust::Cipher> {
        unreachable!("the membership only reads statements")
    }
}

/// Pins the `known` keys, applies the revocations and restarts. Returns those of `keys` that are then admitted in turn.
fn admitted(known: &str, revocations: &[Bytes], keys: &str) -> String {
    let (mut membership, mut store) = (Membership::default(), Store::in_memory(&MemoryDisk::new()));
    known.split_whitespace().for_each(|text| membership.admit(&mut store, &lineage(text)).unwrap());
    revocations.iter().for_each(|statement| assert!(membership.apply(&mut store, &Unchecked, statement)));
    let mut recovered = Membership::recover(&store).unwrap();
    assert_eq!(recovered.enrolments(), membership.enrolments());
    Vec::from_iter(keys.split(' ').filter(|text| recovered.admit(&mut store, &lineage(text)).is_ok()))
        .join(" ")
}

#[test]
fn an_inviter_can_neither_take_nor_revoke_a_name_that_it_did_not_give() {
    let (known, revocations) =
        ("hq north south south/rome", [revocation("north/hq:9", &[]), revocation("north/rome:9", &[])]);
    assert_eq!(
        admitted(known, &revocations, "north/hq:9 north/rome:9 north/south/rome:9 hq south/rome"),
        "hq south/rome"
    );
}

#[test]
fn a_name_passes_to_a_later_key_or_a_higher_issuer_and_never_back() {
    let keys = "north/oslo:1 north/oslo north:1/oslo:2 north/oslo:1 oslo north:1/oslo:3";
    assert_eq!(admitted("north/oslo", &[], keys), "north/oslo:1 north:1/oslo:2 oslo");
    assert_eq!(admitted("shop", &[revocation("shop:1", &[])], "shop north/shop:5 shop:1"), "shop:1");
}

#[test]
fn a_revoked_inviter_keeps_only_spared_members_in_any_order_of_revocations() {
    let mut revocations = [
        revocation("north:1", &["north/oslo", "north/west"]),
        revocation("north/oslo:99", &[]),
        revocation("north/west/bergen:1", &[]),
        revocation("north/squatter/oslo:99", &[]),
    ];
    for seed in 0..12 {
        revocations.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let keys = "north north/new north/squatter north/oslo:1 north/west/bergen north/oslo north/west/voss south/squatter";
        assert_eq!(
            admitted("north north/oslo north/squatter", &revocations, keys),
            "north/oslo north/west/voss south/squatter"
        );
    }
}

#[test]
fn one_inviter_leaves_names_for_the_others() {
    let (mut membership, mut store) = (Membership::default(), Store::in_memory(&MemoryDisk::new()));
    let mut key = lineage("north/first");
    let added = (0..MAX_NAMES).take_while(|number| {
        key.holder.name = format!("n{number}").parse().unwrap();
        membership.admit(&mut store, &key).is_ok()
    });
    assert_eq!(added.count(), MAX_NAMES / 2);
    assert_eq!(membership.admit(&mut store, &lineage("south/rome")), Ok(()));
}
