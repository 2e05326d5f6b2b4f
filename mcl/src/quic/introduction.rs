//! The first frame in each direction of a connection between machines.
//!
//! TLS proves only that each end has its key. The introduction agrees on a protocol version, and shows a certificate
//! that ties the key to a member of the mesh.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Disconnect;
use super::tls::Proof;
use crate::trust::{Certified, Keyring, PublicKey};
use crate::wire;

/// The oldest and newest versions of the protocols between machines that this release speaks. Two ends use the newest
/// version that they share.
///
/// The first frame of every version starts with this pair and the other fields of version 1, and may add more at its
/// end.
const VERSIONS: (u32, u32) = (1, 1);

/// The largest first frame, in bytes. A larger one is refused.
const FRAME: u32 = 4096;

/// One end's claim about its identity.
#[derive(Serialize, Deserialize)]
pub struct Introduction {
    versions: (u32, u32),
    mesh: PublicKey,
    certificate: Bytes,
}

impl Introduction {
    pub fn of(keys: &Keyring) -> Self {
        Self { versions: VERSIONS, mesh: keys.mesh, certificate: keys.certificate.clone() }
    }

    /// Checks that the other end belongs to `mesh`, and has the key that its certificate names. Returns its identity.
    pub fn check(&self, mesh: &PublicKey, proof: &Proof) -> Result<Certified, Disconnect> {
        self.check_with(mesh, |key| proof.proves(key)).map_err(Disconnect::Refusing)
    }

    fn check_with(&self, mesh: &PublicKey, holds: impl Fn(&PublicKey) -> bool) -> Result<Certified, String> {
        if self.mesh != *mesh {
            return Err(format!(
                "the two ends belong to different meshes ({mesh} and {}); check the address, or get an \
                 invitation from the right mesh",
                self.mesh,
            ));
        }
        match Certified::check(mesh, &self.certificate) {
            Some(certified) if holds(&certified.key()) => Ok(certified),
            Some(_) => Err("one end presented a certificate without its key".into()),
            None => Err("one end presented a certificate that the mesh key has not signed".into()),
        }
    }
}

/// Writes the first frame, which starts with an [`Introduction`].
pub async fn write_hello(
    send: &mut (impl AsyncWrite + Unpin),
    first: &impl Serialize,
) -> Result<(), Disconnect> {
    let frame = wire::encode(first);
    send.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).await?;
    Ok(send.flush().await?)
}

/// Reads the first frame without reading past it, so that the stream can then be handed to a codec.
pub async fn read_hello<T: DeserializeOwned>(recv: &mut (impl AsyncRead + Unpin)) -> Result<T, Disconnect> {
    let length = recv.read_u32().await?;
    if length > FRAME {
        return Err(Disconnect::too_large());
    }
    let mut frame = vec![0; length as usize];
    recv.read_exact(&mut frame).await?;
    Disconnect::from_close_frame(&frame).map_or_else(|| parse(&frame), Err)
}

fn parse<T: DeserializeOwned>(frame: &[u8]) -> Result<T, Disconnect> {
    let malformed = |_| Disconnect::Refusing("protocol violation: the hello is malformed".into());
    let (oldest, newest): (u32, u32) = wire::decode_known(frame).map_err(malformed)?;
    if oldest.max(VERSIONS.0) > newest.min(VERSIONS.1) {
        return Err(Disconnect::Refusing(format!(
            "one end speaks versions {} to {} of the protocol, and the other {oldest} to {newest}; upgrade \
             the older end",
            VERSIONS.0, VERSIONS.1,
        )));
    }
    wire::decode_known(frame).map_err(malformed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trust::{Claims, Role, SecretKey};

    #[test]
    fn certificate_signed_by_another_mesh_is_rejected() {
        let [mesh, other_mesh, key] = [1, 2, 3].map(|seed| SecretKey::from([seed; 32]));
        let (name, role) = ("till".parse().unwrap(), Role::Client(None));
        let certificate =
            Claims::Certificate { name, key: key.public(), generation: 0, role }.sign(&other_mesh, &[]);
        let keys = Keyring { mesh: mesh.public(), certificate, key };
        let refusal = Introduction::of(&keys).check_with(&mesh.public(), |_| true).unwrap_err();
        assert!(refusal.contains("has not signed"));
    }

    #[test]
    fn a_later_release_that_still_speaks_this_version_is_understood() {
        let (mesh, certificate) = (SecretKey::from([1; 32]).public(), Bytes::new());
        let hello = (Introduction { versions: (1, 7), mesh, certificate }, "more");
        assert!(parse::<Introduction>(&wire::encode(&hello)).is_ok_and(|it| it.mesh == mesh));
    }

    #[test]
    fn version_mismatch_and_malformed_hello_give_different_errors() {
        let error = |frame: &[u8]| parse::<Introduction>(frame).err().unwrap().to_string();
        assert!(error(&wire::encode(&(2_u32, 3_u32, "anything"))).contains("the other 2 to 3"));
        assert!(error(&[1, 2, 3]).contains("malformed"));
    }
}
