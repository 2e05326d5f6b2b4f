//! The macros that define this crate's name and id types, and the names of contracts and lists.

use waypost_routing::{Name, NameError, canonical_name};

use crate::limits;

/// Declares a name type. `$check` validates the text once, when it is parsed, and returns its canonical form.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $error:ty, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub struct $name(waypost_routing::Name);

        impl $name {
            /// The text, in its one canonical spelling.
            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// The form in which the text travels and is stored.
            #[doc(hidden)]
            pub fn ascii(&self) -> &str {
                self.0.ascii()
            }
        }

        impl std::str::FromStr for $name {
            type Err = $error;

            fn from_str(text: &str) -> Result<Self, $error> {
                $check(text).map(Self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                smol_str::SmolStr::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

pub(crate) use name;

/// Implements serde for a type: as its text in human-readable formats, and as a tuple of these fields in binary ones.
macro_rules! textual {
    ($name:ident { $($field:ident),* }) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serde::Serialize::serialize(&($(&self.$field),*), serializer)
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
                } else {
                    serde::Deserialize::deserialize(deserializer).map(|($($field),*)| Self { $($field),* })
                }
            }
        }
    };
}

pub(crate) use textual;

fn plain(text: &str) -> Result<Name, NameError> {
    canonical_name(text, limits::QUEUE_NAME)
}

name! {
    /// The name of a contract: up to 128 letters, digits, `-`, `_` and `.`. Letter case is ignored.
    ContractName, NameError, plain
}

name! {
    /// The name of a list of sites: up to 128 letters, digits, `-`, `_` and `.`. Letter case is ignored.
    ListName, NameError, plain
}
