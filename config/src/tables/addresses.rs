//! The value of a key that takes one address, or a list of them: `listen`, and a peer's `address`.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most addresses in a list.
const MOST_ADDRESSES: usize = 32;

/// One address or several, all different. There is always at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses<T>(Vec<T>);

impl<T> Deref for Addresses<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: fmt::Display> fmt::Display for Addresses<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(T::to_string)).join(" or "))
    }
}

impl<T: Serialize> Serialize for Addresses<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self[..] {
            [only] => only.serialize(serializer),
            several => several.serialize(serializer),
        }
    }
}

impl<'de, T: Deserialize<'de> + PartialEq> Deserialize<'de> for Addresses<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AddressesVisitor(PhantomData))
    }
}

struct AddressesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + PartialEq> Visitor<'de> for AddressesVisitor<T> {
    type Value = Addresses<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an address in quotes, such as \"hq.example.com:7400\", or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        T::deserialize(text.into_deserializer()).map(|only| Addresses(vec![only]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        let addresses = Vec::<T>::deserialize(SeqAccessDeserializer::new(list))?;
        let repeats = |(at, address)| addresses[..at].contains(address);
        if !(1..=MOST_ADDRESSES).contains(&addresses.len()) || addresses.iter().enumerate().any(repeats) {
            return Err(de::Error::custom(format!("list from 1 to {MOST_ADDRESSES} different addresses")));
        }
        Ok(Addresses(addresses))
    }
}
