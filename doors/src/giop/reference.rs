//! Parses CORBA object references, and rewrites a server's reference to point at a door. `waypost ior` calls this.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::ticket::Ticket;
use super::wire::{Malformed, Order, Profile, Reader, Tagged, Version, Writer};

/// The tag of the profile that has only components (`TAG_MULTIPLE_COMPONENTS`).
const COMPONENTS: u32 = 1;

/// The tags of the components that are kept: code sets and policies. Other components name further addresses, TLS or a
/// vendor's shortcuts, which would bypass the door.
const KEPT: [u32; 2] = [1, 2];

/// Why a text is not a valid object reference.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0}; give an IOR as the server prints it, a URL such as corbaloc::1.2@HOST:PORT/KEY, or an object key"
)]
pub struct ReferenceError(String);

impl From<Malformed> for ReferenceError {
    fn from(malformed: Malformed) -> Self {
        Self(format!("the IOR is damaged ({malformed})"))
    }
}

/// An object reference without its address.
pub struct Reference {
    /// The object's repository id, which is empty unless the reference was an IOR.
    pub type_id: String,
    version: Version,
    key: Vec<u8>,
    components: Vec<(u32, Vec<u8>)>,
}

impl Reference {
    /// The IOR of this object behind the door at `host` and `port`, with a new ticket if one is wanted.
    pub fn ior(&self, host: &str, port: u16, with_ticket: bool) -> String {
        let (_, key) = Ticket::split(&self.key);
        let key = if with_ticket { Ticket::mint().before(key) } else { key.to_vec() };
        let components: Vec<Tagged<'_>> =
            self.components.iter().map(|(tag, data)| (*tag, &data[..])).collect();
        let apart = Writer::encapsulation(Order::Big).list(&components).into_bytes();
        let needs_second = self.version == Version::V1_0 && !components.is_empty();
        let iiop =
            Profile { version: self.version, host: host.as_bytes(), port, key: &key, components }.write();
        let mut profiles = vec![(Profile::TAG, &iiop[..])];
        profiles.extend(needs_second.then_some((COMPONENTS, &apart[..])));
        let ior = Writer::encapsulation(Order::Big).string(self.type_id.as_bytes()).list(&profiles);
        format!("IOR:{}", hex::encode(ior.into_bytes()))
    }

    fn from_ior(digits: &str) -> Result<Self, ReferenceError> {
        // Mail programs and terminals may have wrapped the long line.
        let digits: String = digits.split_whitespace().collect();
        let bytes = hex::decode(digits).map_err(|_| Malformed("it is not pairs of hexadecimal digits"))?;
        let mut reader = Reader::encapsulated(&bytes)?;
        let (type_id, profiles) = (String::from_utf8_lossy(reader.string()?).into_owned(), reader.list()?);
        let iiop = profiles.iter().find_map(|profile| Profile::read(*profile).transpose());
        let Profile { version, key, mut components, .. } =
            iiop.ok_or_else(|| ReferenceError("the IOR is nil, or has no IIOP profile".into()))??;
        for (_, data) in profiles.iter().filter(|(tag, _)| *tag == COMPONENTS) {
            components.extend(Reader::encapsulated(data)?.list()?);
        }
        let first_of = |wanted| components.iter().find(|(tag, _)| *tag == wanted);
        let components =
            KEPT.into_iter().filter_map(first_of).map(|(tag, data)| (*tag, data.to_vec())).collect();
        Ok(Self { type_id, version, key: key.to_vec(), components })
    }

    fn from_corbaloc(rest: &str) -> Result<Self, ReferenceError> {
        let wrong = |why: &str| ReferenceError(format!("the URL {why}"));
        let (addresses, key) = rest.split_once('/').ok_or_else(|| wrong("has no object key"))?;
        let addresses = addresses.to_ascii_lowercase();
        let address = addresses.split(',').find_map(|it| it.strip_prefix("iiop:").or(it.strip_prefix(':')));
        let version = match address.ok_or_else(|| wrong("has no IIOP address"))?.split_once('@') {
            None | Some(("1.0", _)) => Version::V1_0,
            Some(("1.1", _)) => Version::V1_1,
            Some(("1.2", _)) => Version::V1_2,
            Some(_) => return Err(wrong("has a version other than 1.0, 1.1 or 1.2")),
        };
        Self::from_key(version, key)
    }

    fn from_key(version: Version, key: &str) -> Result<Self, ReferenceError> {
        if key.is_empty() {
            return Err(ReferenceError("the object key is empty".into()));
        }
        Ok(Self {
            type_id: String::new(),
            version,
            key: percent_decode_str(key).collect(),
            components: Vec::new(),
        })
    }
}

impl FromStr for Reference {
    type Err = ReferenceError;

    fn from_str(text: &str) -> Result<Self, ReferenceError> {
        match text.trim().split_once(':') {
            Some((scheme, digits)) if scheme.eq_ignore_ascii_case("ior") => Self::from_ior(digits),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("corbaloc") => Self::from_corbaloc(rest),
            Some((scheme, _)) => {
                Err(ReferenceError(format!("{scheme:?} is not a supported kind of reference")))
            }
            None => Self::from_key(Version::V1_2, text.trim()),
        }
    }
}
