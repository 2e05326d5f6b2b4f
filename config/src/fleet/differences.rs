//! The lines in which `waypost fleet plan` shows how a site's part changes. They show no secret.

use std::collections::BTreeMap;

use toml::{Table, Value};

use crate::{Config, HIDDEN, text};

/// The settings that only the `old` part has, each after `- `, and then those that only the `new` one has, after `+ `.
pub fn differences(old: &str, new: &str) -> Vec<String> {
    let [old, new] = [old, new].map(settings);
    let only_in = |one: &Settings, other: &Settings, sign| {
        Vec::from_iter(
            one.iter().filter(|(it, _)| !other.contains_key(*it)).map(|(_, shown)| format!("{sign} {shown}")),
        )
    };
    [only_in(&old, &new, '-'), only_in(&new, &old, '+')].concat()
}

/// Each setting of a part as it is written, and as it may be shown.
type Settings = BTreeMap<String, String>;

fn settings(part: &str) -> Settings {
    let mut settings = Settings::new();
    for (key, value) in text::from_toml::<Table>(part).unwrap_or_default() {
        // A config prints itself with its secrets hidden.
        let alone = Table::from_iter([(key.clone(), value.clone())]).to_string();
        let printed = text::from_toml::<Config>(&alone).ok().and_then(|config| Table::try_from(config).ok());
        let shown = without_secrets(&value, printed.as_ref().and_then(|printed| printed.get(&key)));
        list(&key, &value, &shown, &mut settings);
    }
    settings
}

/// Hides each text in `value` that the `printed` config hides, or does not have.
fn without_secrets(value: &Value, printed: Option<&Value>) -> Value {
    match (value, printed) {
        (Value::Table(table), _) => Value::Table(
            table
                .iter()
                .map(|(key, it)| (key.clone(), without_secrets(it, printed.and_then(|it| it.get(key)))))
                .collect(),
        ),
        (Value::Array(items), Some(Value::Array(printed))) if items.len() == printed.len() => Value::Array(
            items.iter().zip(printed).map(|(it, printed)| without_secrets(it, Some(printed))).collect(),
        ),
        (Value::Array(_), Some(single @ Value::String(_))) => single.clone(),
        (Value::Array(items), _) => Value::Array(items.iter().map(|it| without_secrets(it, None)).collect()),
        (Value::String(_), Some(hidden @ Value::String(text))) if text.contains(HIDDEN) => hidden.clone(),
        (Value::String(_), None) => HIDDEN.into(),
        _ => value.clone(),
    }
}

fn list(path: &str, value: &Value, shown: &Value, settings: &mut Settings) {
    match value {
        Value::Table(table) if !table.is_empty() => {
            for (key, it) in table {
                let is_bare = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
                let path =
                    if is_bare { format!("{path}.{key}") } else { format!("{path}.{}", Value::from(&**key)) };
                list(&path, it, &shown[key], settings);
            }
        }
        Value::Array(items) if items.first().is_some_and(Value::is_table) => {
            for (at, it) in items.iter().enumerate() {
                // The order of rules matters, and that of other tables does not.
                let place = if path == "rule" { at } else { 0 };
                settings.insert(format!("{path} {place:04} {it}"), format!("[[{path}]] {}", shown[at]));
            }
        }
        _ => drop(settings.insert(format!("{path} {value}"), format!("{path} = {shown}"))),
    }
}
