//! The epoch, which distinguishes each start of an agent from every other. Record versions and message ids contain one.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A random number that an agent draws at each start.
///
/// An agent's sequence numbers all count within an epoch, so a site that was wiped, restored or cloned never reuses an
/// id. Comparing two epochs does not tell which came first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch([u8; 8]);

impl Epoch {
    /// The epoch with these bits.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits.to_be_bytes())
    }

    /// The bits of this epoch.
    pub const fn to_bits(self) -> u64 {
        u64::from_be_bytes(self.0)
    }

    /// Reads the sixteen hexadecimal digits that [`Display`](fmt::Display) writes.
    pub fn from_hex(text: &str) -> Option<Self> {
        let exact = text.len() == 16 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        u64::from_str_radix(text, 16).ok().filter(|_| exact).map(Self::from_bits)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.to_bits())
    }
}

impl fmt::Debug for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}", self.to_bits() >> 48)
    }
}
