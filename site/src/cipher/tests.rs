use waypost_mcl::trust::Role;

use super::*;
use crate::MeshKey;

fn site(mesh: &MeshKey, name: &str) -> SiteCipher {
    SiteCipher::new(Arc::new(mesh.identity(name.parse().unwrap(), Role::Site, 0)))
}

fn holder(cipher: &SiteCipher) -> &Holder {
    &cipher.identity.member().lineage.holder
}

/// The values are those of RFC 9180, appendix A.2.1.
#[test]
fn receiver_agrees_with_the_test_vectors_of_rfc_9180() {
    let bytes = |text: &str| hex::decode(text).unwrap();
    let key = |text: &str| <[u8; 32]>::try_from(bytes(text)).unwrap();
    let own = key("8057991eef8f1f1af18f4a9491d16a1ce333f695d4db8e38da75975c4478e0fb");
    let encapsulated = key("1afa08d3dec047a643885163f1180476fa7ddb54c6a8029ea33f95796bf2ac4a");
    let mut receiver = Receiver::new(&own, &encapsulated, b"Ode on a Grecian Urn").unwrap();

    let sealed =
        bytes("1c5250d8034ec2b784ba2cfd69dbdb8af406cfe3ff938e131f0def8c8b60b4db21993c62ce81883d2dd1b51a28");
    assert_eq!(receiver.open(&sealed, b"Count-0").unwrap(), b"Beauty is truth, truth beauty");
    for (context, secret) in [
        (&b""[..], "4bbd6243b8bb54cec311fac9df81841b6fd61f56538a775e7c80a9f40160606e"),
        (b"\0", "8c1df14732580e5501b00f82b10a1647b40713191b7c1240ac80e2b68808ba69"),
        (b"TestContext", "5acb09211139c43b3090489a9da433e8a30ee7188ba8b0a9a1ccf0c229283e53"),
    ] {
        assert_eq!(receiver.export(context), key(secret));
    }

    // A sender draws its own randomness, so it is checked against the receiver that the vectors have vouched for.
    let public = key("4310ee97d88cc1f088a5576c77ab0cf5c3ac797f3d95139c6c84b5429c59662a");
    let mut sender = Sender::new(&public, b"info").unwrap();
    let mut receiver = Receiver::new(&own, &sender.encapsulated, b"info").unwrap();
    assert_eq!(sender.export(b"context"), receiver.export(b"context"));
    assert_eq!(receiver.open(&sender.seal(b"pay", b""), b"").unwrap(), b"pay");
}

#[test]
fn content_key_unwraps_only_for_its_reader_writer_and_body() {
    let mesh = MeshKey::generate();
    let [shop, hq, relay] = ["shop", "hq", "relay"].map(|name| site(&mesh, name));
    let (key, hash, [from_shop, from_relay]) =
        (random(), [1; 32], [&shop, &relay].map(|it| &holder(it).name));
    let wrapped = shop.wrap(holder(&hq), &key, &hash);

    assert_eq!(hq.unwrap(from_shop, &wrapped, &hash), Some(key));
    assert_eq!(relay.unwrap(from_shop, &wrapped, &hash), None);
    let readdressed = WrappedKey { reader: start_of(&holder(&relay).key), ..wrapped };
    assert_ne!(relay.unwrap(from_shop, &readdressed, &hash), Some(key));
    assert_ne!(hq.unwrap(from_relay, &wrapped, &hash), Some(key));
    assert_ne!(hq.unwrap(from_shop, &wrapped, &[2; 32]), Some(key));
}

#[test]
fn key_is_agreed_once_for_each_start_and_reader() {
    let mesh = MeshKey::generate();
    let [shop, restarted, hq, depot] = ["shop", "shop", "hq", "depot"].map(|name| site(&mesh, name));
    let agreed = |from: &SiteCipher, to| from.wrap(holder(to), &random(), &random()).encapsulated;
    assert_eq!(agreed(&shop, &hq), agreed(&shop, &hq));
    assert_ne!(agreed(&shop, &hq), agreed(&shop, &depot));
    assert_ne!(agreed(&shop, &hq), agreed(&restarted, &hq));
}

#[test]
fn nothing_is_wrapped_for_a_weak_key() {
    let shop = site(&MeshKey::generate(), "shop");
    let identity_point = std::array::from_fn(|index| u8::from(index == 0));
    let weak = Holder { key: identity_point, ..holder(&shop).clone() };
    assert_eq!(shop.wrap(&weak, &random(), &random()), WrappedKey::default());
}

#[test]
fn no_byte_of_a_body_or_row_can_be_changed() {
    let (shop, key) = (site(&MeshKey::generate(), "shop"), random());
    let (mut body, mut row) = (b"\x02pay 10".to_vec(), b"pay 10".to_vec());
    shop.encrypt_body(&key, &mut body);
    shop.encrypt_row(b"key", &mut row);
    let changed = |bytes: &[u8], at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    assert!((0..body.len()).all(|at| !shop.decrypt_body(&key, &mut changed(&body, at))));
    assert!((0..row.len()).all(|at| !shop.decrypt_row(b"key", &mut changed(&row, at))));
    assert!(!shop.decrypt_row(b"other key", &mut row.clone()) && !shop.decrypt_body(&key, &mut Vec::new()));
    assert!(shop.decrypt_body(&key, &mut body) && shop.decrypt_row(b"key", &mut row));
    assert_eq!([&body[1..], &row], [b"pay 10"; 2]);
}

#[test]
fn page_for_one_site_is_unreadable_to_others() {
    let mesh = MeshKey::generate();
    let [shop, hq, thief] = ["shop", "hq", "thief"].map(|name| site(&mesh, name));
    let stranger = site(&MeshKey::generate(), "hq");
    for format in [StickFormat::V1, StickFormat::V2] {
        let readers = |reader| {
            let page = shop.encrypt_page(format, reader, b"pay");
            assert_eq!(StickFormat::of(&page), format);
            [&hq, &thief, &stranger].map(|it| it.decrypt_page(&page).is_some_and(|it| it == "pay"))
        };
        assert_eq!(readers(Some(holder(&hq))), [true, false, false]);
        assert_eq!(readers(None), [true, true, false]);
    }
}
