//! Sets the environment variables that describe a message to the command that processes it.

use std::collections::BTreeMap;

use tokio::process::Command;
use waypost_mcl::Delivery;

use crate::file_name;

const HEADER: &str = "WAYPOST_HEADER_";

pub(super) fn describe(command: &mut Command, delivery: &Delivery) {
    let message = delivery.message();
    let (outcome, headers) = (message.outcome.as_ref(), &message.content.headers);
    let failure = outcome.and_then(|outcome| outcome.failure.as_ref());
    let all = BTreeMap::from_iter(headers.iter().map(|(name, value)| (name, value)));
    command
        .env("WAYPOST_ID", message.id.to_string())
        .env("WAYPOST_FROM", message.id.origin().as_str())
        .env("WAYPOST_ATTEMPT", delivery.attempt().to_string())
        .env("WAYPOST_TOPIC", message.topic.as_ref().map_or("", |topic| topic.as_str()))
        .env("WAYPOST_REQUEST", outcome.map(|outcome| outcome.request.to_string()).unwrap_or_default())
        .env("WAYPOST_FAILURE", failure.map_or("", |failure| failure.kind()))
        .env("WAYPOST_FILENAME", file_name::choices(&message.content).next().map(fit).unwrap_or_default())
        .env("WAYPOST_HEADERS", serde_json::to_string(&all).expect("strings serialise as JSON"));

    // Inherited header variables are removed, because this process may itself have been started for another message.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(HEADER.as_bytes()))
    {
        command.env_remove(name);
    }
    // The order is reversed so that the first header wins if two map to one variable. A variable cannot contain a NUL.
    for (name, value) in headers.iter().rev().filter(|(_, value)| !value.contains('\0')) {
        let name = name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        command.env(format!("{HEADER}{name}"), value);
    }
}

/// Shortens a name to the length that a file system allows.
fn fit(name: std::ffi::OsString) -> std::ffi::OsString {
    file_name::numbered(&name, 0)
}
