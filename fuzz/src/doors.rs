//! The fuzz targets for what the doors parse: AMQP, MQTT and GIOP streams, CORBA object references, and the heads of deferred HTTP
//! messages.

use waypost_doors::fuzzing;
use waypost_doors::giop::{self, Reference};
use waypost_mcl::Content;

pub(crate) fn amqp(data: &[u8]) -> bool {
    waypost_doors::amqp::fuzzing::client_bytes(data) > 0
}

pub(crate) fn amqp_streams() -> Vec<Vec<u8>> {
    vec![waypost_doors::amqp::fuzzing::example()]
}

pub(crate) fn mqtt(data: &[u8]) -> bool {
    waypost_doors::mqtt::fuzzing::client_bytes(data) > 0
}

/// A CONNECT, a SUBSCRIBE and a PUBLISH, in each version of MQTT.
pub(crate) fn mqtt_streams() -> Vec<Vec<u8>> {
    let version_3 =
        b"\x10\x0d\0\x04MQTT\x04\x02\0\x3c\0\x01c\x82\x08\0\x01\0\x03a/+\x01\x32\x09\0\x03A/b\0\x02hi";
    let version_5 = b"\x10\x0e\0\x04MQTT\x05\x02\0\x3c\0\0\x01c\x82\x09\0\x01\0\0\x03a/#\x01\
                      \x34\x14\0\x03A/b\0\x02\x0a\x23\0\x01\x26\0\x01k\0\x01vhi";
    vec![version_3.to_vec(), version_5.to_vec()]
}

/// Reads a GIOP stream. The first byte of the input sets how many bytes arrive at a time.
pub(crate) fn giop(data: &[u8]) -> bool {
    data.split_first().is_some_and(|(&step, stream)| giop::fuzzing::stream(stream, 1 + usize::from(step)) > 0)
}

pub(crate) fn giop_streams() -> Vec<Vec<u8>> {
    giop::fuzzing::samples().into_iter().map(|stream| [vec![40], stream].concat()).collect()
}

/// Parses the input as the text of an object reference, and also as the bytes of an IOR.
pub(crate) fn reference(data: &[u8]) -> bool {
    let has_valid_proxy = |text: &str| {
        let Ok(reference) = text.parse::<Reference>() else { return false };
        let proxy = reference.ior("door", 2809, true);
        assert!(proxy.contains(&hex::encode(b"door\0")) && proxy.parse::<Reference>().is_ok());
        true
    };
    has_valid_proxy(&String::from_utf8_lossy(data)) | has_valid_proxy(&format!("IOR:{}", hex::encode(data)))
}

pub(crate) fn references() -> Vec<Vec<u8>> {
    let forms = |text: &str| {
        let ior = text.parse::<Reference>().unwrap().ior("server", 1, true);
        [text.into(), hex::decode(&ior[4..]).unwrap(), ior.into()]
    };
    ["NameService", "corbaloc::hq/a%20b", "corbaloc:rir:,iiop:1.1@hq:2809/Bank"].map(forms).concat()
}

/// Parses an HTTP head from a message. The input is the values of the message's headers, separated by NUL bytes.
pub(crate) fn head(data: &[u8]) -> bool {
    let (text, names) =
        (String::from_utf8_lossy(data), ["http.method", "http.target", "http.status", "http.headers"]);
    let headers = names.into_iter().zip(text.split('\0'));
    fuzzing::head(&headers.fold(Content::default(), |it, (name, value)| it.with_header(name, value)))
}

pub(crate) fn heads() -> Vec<Vec<u8>> {
    let headers = "connection:close, x-hop\nx-hop:1\nname:é\ntraceparent:00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\n";
    vec![["POST", "/orders?id=1", "201", headers].join("\0").into()]
}
