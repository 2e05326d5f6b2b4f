//! Keys, certificates and the files that hold them, as agents and remote clients share them.

pub mod armour;
mod certificate;
mod credentials;
mod keys;
mod member;

pub use certificate::{Certified, Claims, Keyring, Paper, Role};
pub use credentials::Credentials;
pub use keys::{Digest, PublicKey, SecretKey, random};
pub use member::{MAX_SIGNATURE, Member, Purpose, Statement, Trust};
