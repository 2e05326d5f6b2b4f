//! The `invitation` and `papers` fuzz targets: invitations and other armoured files, and data that is signed or
//! encrypted with real keys.

use std::fs;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use tempfile::TempDir;
use waypost_config::text;
use waypost_core::{Purpose, Trust};
use waypost_mcl::access::{Limit, Revocation};
use waypost_mcl::quic::{Introduction, read_hello, write_hello};
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::trust::{Claims, Credentials, Keyring, Role, SecretKey, StickFormat};
use waypost_mcl::wire;
use waypost_site::{
    Authority, Identity, Invitation, InviteOptions, Signer, Site, SiteAddresses, SiteError, Tokens,
};

use crate::block_on;

/// Decodes the input as a file's payload, or else as the armoured file. The armour's checksum would stop nearly every
/// mutation from reaching the payload.
fn read<T: Armoured>(data: &[u8]) -> Option<T> {
    wire::decode(data).ok().or_else(|| armour::read(&text::decode(data)).ok())
}

pub(crate) fn invitation(data: &[u8]) -> bool {
    let join = |invitation: Invitation| {
        let joined = Site::join(TempDir::new().unwrap().path(), &invitation, &SiteAddresses::default(), &[]);
        assert!(!matches!(joined, Err(SiteError::Config { .. })), "joining wrote an invalid config");
        joined.is_ok()
    };
    read(data).is_some_and(join)
        | read::<Credentials>(data).is_some_and(|it| it.keys.certified().is_some())
        | read::<Identity>(data).is_some()
        | read::<Tokens>(data).is_some()
}

pub(crate) fn invitations() -> Vec<Vec<u8>> {
    fn both<T: Armoured>(text: Vec<u8>) -> [Vec<u8>; 2] {
        [wire::encode(&read::<T>(&text).unwrap()).into(), text]
    }
    let dir = TempDir::new().unwrap();
    let site = Site::init(dir.path(), "hq".parse().unwrap(), &SiteAddresses::default()).unwrap();
    site.create_token(&"till".parse().unwrap(), Some(limit())).unwrap();
    let mut authority = Authority::open(&site, None, None).unwrap();
    for (name, role) in [("shop", Role::Leaf), ("till", Role::Client(Some(limit())))] {
        let peers = ["hq.example.com:7400", "[2001:db8::1]:7400"].map(|it| it.parse().unwrap()).into();
        let terms = InviteOptions {
            role,
            is_admin: false,
            peers,
            are_default_peers: false,
            key: None,
            replace: false,
        };
        authority.invite(&name.parse().unwrap(), &terms, &dir.path().join(name)).unwrap();
    }
    authority.close().unwrap();
    let file = |name| fs::read(dir.path().join(name)).unwrap();
    let (site, client) = (both::<Invitation>(file("shop")), both::<Credentials>(file("till")));
    [site, client, both::<Identity>(file("site.key")), both::<Tokens>(file("tokens"))].concat()
}

fn limit() -> Limit {
    Limit { send: vec!["sales@hq".into()], recv: vec!["prices.*".into()] }
}

fn key(number: u8) -> SecretKey {
    [number; 32].into()
}

fn claims(name: &str, role: Role) -> Claims {
    Claims::Certificate { name: name.parse().unwrap(), key: key(1).public(), generation: 0, role }
}

static INVITER: LazyLock<Arc<Identity>> = LazyLock::new(|| {
    let certificate = claims("north", Role::Inviter).sign(&key(0), &[]);
    Arc::new((Keyring { mesh: key(0).public(), certificate, key: key(1) }, key(2)).try_into().unwrap())
});

/// Reads the input as a signed statement, a signature, an encrypted page and an introduction. Input that decodes as
/// claims is signed first, because a member that may invite can sign any claims.
pub(crate) fn paper(data: &[u8]) -> bool {
    let (mut signer, Keyring { key, certificate, .. }) = (Signer::new(INVITER.clone()), INVITER.keys());
    let signed = wire::decode::<Claims>(data).map(|claims| claims.sign(key, certificate));
    signer.read(signed.as_deref().unwrap_or(data)).is_some()
        | signer.verify(Purpose::ParcelHeader, b"label", data).is_some()
        | signer.cipher().decrypt_page(data).is_some()
        | block_on(read_hello::<Introduction>(&mut &data[..])).is_ok()
}

pub(crate) fn papers() -> Vec<Vec<u8>> {
    let (signer, keys, mut hello) = (Signer::new(INVITER.clone()), INVITER.keys(), Vec::new());
    block_on(write_hello(&mut hello, &Introduction::of(keys))).unwrap();
    let revocation =
        Revocation { name: "shop".parse().unwrap(), below: 1, replaced: true, spared: vec![[7; 16]] };
    let claims = [claims("till", Role::Client(Some(limit()))), Claims::Revocation(revocation)];
    let papers =
        claims.iter().flat_map(|claims| [wire::encode(claims), claims.sign(&keys.key, &keys.certificate)]);
    let (cipher, readers) = (signer.cipher(), [None, Some(&INVITER.member().lineage.holder)]);
    let pages = |format| readers.map(|reader| cipher.encrypt_page(format, reader, b"page"));
    let sealed = [StickFormat::V1, StickFormat::V2].into_iter().flat_map(pages);
    papers
        .chain(sealed)
        .chain([signer.sign(Purpose::ParcelHeader, b"label"), hello.into()])
        .map(Bytes::into)
        .collect()
}
