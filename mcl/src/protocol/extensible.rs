//! Encodings for the parts of an answer that a later agent may extend, such that an earlier client can still read them.
//!
//! Each module is for `#[serde(with)]`.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Notice, Refusal, wire};

/// Encodes a report as MessagePack with named fields, so that a client can skip the fields that it does not know.
pub(super) mod report {
    use serde::de::DeserializeOwned;
    use serde::{de, ser};

    use super::*;

    pub(in crate::protocol) fn serialize<S: Serializer>(
        report: &impl Serialize,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&rmp_serde::to_vec_named(report).map_err(ser::Error::custom)?)
    }

    pub(in crate::protocol) fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(
        from: D,
    ) -> Result<T, D::Error> {
        rmp_serde::from_slice(&Bytes::deserialize(from)?).map_err(de::Error::custom)
    }
}

/// Encodes a refusal as its kind, its text and the value itself. A client that cannot decode the value uses the kind
/// and the text.
pub(super) mod refusal {
    use super::*;

    pub(in crate::protocol) fn serialize<S: Serializer>(refusal: &Refusal, to: S) -> Result<S::Ok, S::Error> {
        (refusal.kind() as u8, refusal.to_string(), wire::encode(refusal)).serialize(to)
    }

    pub(in crate::protocol) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Refusal, D::Error> {
        let (kind, text, encoded) = <(u8, String, Bytes)>::deserialize(from)?;
        Ok(wire::decode(&encoded).unwrap_or(Refusal::Later { kind, text }))
    }
}

/// Encodes a notice as its text and the value itself. A client that cannot decode the value uses the text.
pub(super) mod notice {
    use super::*;

    pub(in crate::protocol) fn serialize<S: Serializer>(notice: &Notice, to: S) -> Result<S::Ok, S::Error> {
        (notice.to_string(), wire::encode(notice)).serialize(to)
    }

    pub(in crate::protocol) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Notice, D::Error> {
        let (text, encoded) = <(String, Bytes)>::deserialize(from)?;
        Ok(wire::decode(&encoded).unwrap_or(Notice::Later(text)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::protocol::Answer;
    use crate::{Error, ErrorKind, Route};

    /// Decodes an answer that has the variant of `like`, and `content` as its fields.
    fn answer(like: &Answer, content: &impl Serialize) -> Answer {
        wire::decode(&wire::encode(&(wire::encode(like)[0], content))).unwrap()
    }

    #[test]
    fn unknown_refusal_keeps_its_kind_and_text() {
        let later = (ErrorKind::Full as u8, "the moon is full", wire::encode(&(999_u32, "moon")));
        let Answer::Refused(refusal) = answer(&Answer::Refused(Refusal::Draining), &later) else { panic!() };
        let error = Error::from(refusal);
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Full, "the moon is full".into()));
    }

    #[test]
    fn unknown_report_fields_are_ignored() {
        let later =
            rmp_serde::to_vec_named(&json!([{ "site": "hq", "colour": [1], "path": [], "up": true }]));
        let route = Route { site: "hq".parse().unwrap(), path: Vec::new(), up: true };
        assert_eq!(answer(&Answer::Routes(Vec::new()), &later.unwrap()), Answer::Routes(vec![route]));
    }
}
