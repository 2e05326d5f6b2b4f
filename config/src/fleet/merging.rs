//! How a site's part of the fleet file combines with its own config, and what a part may not contain.

use toml::{Table, Value};

use crate::Config;
use crate::text::{self, Fault, TomlError};

/// The keys that belong to one machine, or that say how far the site trusts its admins.
const OWN_KEYS: &[&str] =
    &["site", "key_file", "store_key_file", "store", "listen", "remote_admin", "fleet_host_access"];

/// The tables that run a program, or that reach files or databases with the rights of the agent's user.
const HOST_TABLES: &[&str] = &["trigger", "folder", "postgres"];

/// Lays one config over another.
///
/// Tables merge key by key, and the upper value wins. The upper `[[peer]]` tables replace the lower ones, so that a link can
/// be moved. Other `[[...]]` tables add up, with the upper ones first, since an earlier `[[rule]]` overrides a later one.
pub(super) fn merge(mut lower: Table, upper: Table) -> Table {
    for (key, value) in upper {
        let merged = match (lower.remove(&key), value) {
            (Some(Value::Table(lower)), Value::Table(upper)) => Value::Table(merge(lower, upper)),
            (Some(Value::Array(mut lower)), Value::Array(mut upper))
                if key != "peer" && lower.iter().chain(&upper).all(Value::is_table) =>
            {
                lower.retain(|table| !upper.contains(table));
                upper.append(&mut lower);
                Value::Array(upper)
            }
            (_, upper) => upper,
        };
        lower.insert(key, merged);
    }
    lower
}

/// Checks that a part sets none of the keys that only a site itself may set.
pub(super) fn check_keys(part: &Table) -> Result<(), Fault> {
    let Some(key) = OWN_KEYS.iter().find(|key| part.contains_key(**key)) else { return Ok(()) };
    Err(Fault::new(format!("{key:?} cannot be set by a fleet file; set it in the site's own waypost.toml"))
        .within(key))
}

fn names_file(value: &Value) -> bool {
    match value {
        Value::Table(table) => {
            table.iter().any(|(key, it)| (key.ends_with("_file") && it.is_str()) || names_file(it))
        }
        Value::Array(items) => items.iter().any(names_file),
        _ => false,
    }
}

fn needs_host_access(key: &str, value: &Value) -> bool {
    HOST_TABLES.contains(&key) || names_file(value)
}

/// Checks that a site whose config is `own` allows all that a part sets. The error says why not.
pub fn check_part(own: &Config, part: &str) -> Result<(), String> {
    let part: Table = text::from_toml(part).map_err(|error| error.message)?;
    check_keys(&part).map_err(|fault| fault.to_string())?;
    match part.iter().find(|(key, value)| !own.fleet_host_access && needs_host_access(key, value)) {
        None => Ok(()),
        Some((key, _)) => Err(format!(
            "its {key:?} would run a program or use a file at the site; to allow that, set fleet_host_access = true in \
             the site's own waypost.toml"
        )),
    }
}

/// Reads a site's own config together with its part of the fleet file.
///
/// Whatever the site's own config does not allow is left out of the part, so that the site can withdraw its trust at any
/// time. An error that only the combination has is reported at line 0.
pub fn combine(own_text: &str, part: &str) -> Result<Config, TomlError> {
    if part.is_empty() {
        return Config::parse(own_text);
    }
    let own: Table = text::from_toml(own_text)?;
    let is = |key, value| own.get(key).and_then(Value::as_bool) == Some(value);
    let mut part: Table = text::from_toml(part)?;
    part.retain(|key, value| {
        let is_allowed = is("fleet_host_access", true) || !needs_host_access(key, value);
        is_allowed && !is("remote_admin", false) && !OWN_KEYS.contains(&key)
    });
    let combined = text::from_toml::<Config>(&merge(own, part).to_string()).map_err(|error| error.message);
    let checked =
        combined.and_then(|config| config.check().map(|()| config).map_err(|fault| fault.to_string()));
    checked.map_err(|message| {
        Config::parse(own_text).err().unwrap_or(TomlError { line: 0, message, unknown_key: None })
    })
}
