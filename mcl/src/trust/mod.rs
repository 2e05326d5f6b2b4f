//! Keys, certificates and the files that hold them. Agents and remote clients share this code.
//!
//! Every certificate leads back to one mesh key. This module verifies those chains; the agent's core keeps track of
//! revocations.

pub mod armour;
mod certificate;
mod cipher;
mod credentials;
mod keys;
mod member;

pub use certificate::{Certified, Claims, Keyring, Paper, Role};
pub use cipher::{Cipher, ContentKey, StickFormat, WrappedKey};
pub use credentials::Credentials;
pub use keys::{Digest, PublicKey, SecretKey, random};
pub use member::{MAX_SIGNATURE, Member, Purpose, Statement, Trust};
