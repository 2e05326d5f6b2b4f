//! Parses `--set KEY=VALUE,...` flags, and expands them into a sweep: one run for each combination of values.

use std::str::FromStr;

use super::error::InputError;
use super::limits::{DEPTH, VARIANTS};

/// A key of a scenario, and the values to try for it: `links.loss=0,0.02`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    key: String,
    values: Vec<String>,
}

/// The error for a text that is not a valid [`Setting`].
#[derive(Debug, thiserror::Error)]
#[error("write KEY=VALUE, such as links.loss=0.02, or links.loss=0,0.02 to compare")]
pub struct SettingError;

impl FromStr for Setting {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let (key, values) = text.split_once('=').ok_or(SettingError)?;
        let (key, values) = (key.trim().to_ascii_lowercase(), split(values));
        let is_word =
            |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let valid = key.split('.').all(is_word) && key.split('.').count() <= DEPTH;
        (valid && !values.contains(&String::new())).then_some(Self { key, values }).ok_or(SettingError)
    }
}

/// Splits at the commas that are outside brackets, braces and quotes.
fn split(values: &str) -> Vec<String> {
    let (mut depth, mut quote) = (0_i64, None);
    let parts = values.split(|c| {
        match (quote, c) {
            (Some(open), _) => quote = Some(open).filter(|&open| open != c),
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth -= 1,
            (None, _) => return c == ',' && depth == 0,
        }
        false
    });
    parts.map(|value| value.trim().to_owned()).collect()
}

/// One value for one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The key, in lower case.
    pub key: String,
    /// The value, as it was typed.
    pub value: String,
    /// Whether the key has different values in other runs.
    pub swept: bool,
}

/// Every combination of values, with the last key changing fastest. If a key is given twice, its values are joined.
pub(super) fn combinations(settings: &[Setting], files: usize) -> Result<Vec<Vec<Choice>>, InputError> {
    let mut axes: Vec<Setting> = Vec::new();
    for setting in settings {
        match axes.iter_mut().find(|axis| axis.key == setting.key) {
            Some(axis) => axis.values.extend_from_slice(&setting.values),
            None => axes.push(setting.clone()),
        }
    }
    if axes.iter().fold(files, |count, axis| count.saturating_mul(axis.values.len())) > VARIANTS {
        let cause = format!(
            "there are more than {VARIANTS} combinations of files and values, which is the limit; use fewer"
        );
        return Err(InputError::new("the sweep", cause));
    }
    Ok(axes.iter().fold(vec![Vec::new()], |earlier, Setting { key, values }| {
        let choice =
            |value: &String| Choice { key: key.clone(), value: value.clone(), swept: values.len() > 1 };
        let extended = earlier
            .iter()
            .flat_map(|choices| values.iter().map(|value| [&choices[..], &[choice(value)]].concat()));
        extended.collect()
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_in_lists_and_quotes_do_not_sweep() {
        assert_eq!(split("1, [2,3],{a=1,b=2},'Mon,Tue'"), ["1", "[2,3]", "{a=1,b=2}", "'Mon,Tue'"]);
        for text in ["a", "=1", "a=", "a=1,", "a..b=1"] {
            assert!(text.parse::<Setting>().is_err(), "{text}");
        }
    }

    #[test]
    fn lists_and_repeated_keys_multiply() {
        let settings = ["a=1,2", "b=x", "c=y", "B=z"].map(|text| text.parse().unwrap());
        let values =
            |choices: &Vec<Choice>| choices.iter().map(|choice| choice.value.as_str()).collect::<String>();
        let found: Vec<_> = combinations(&settings, 1).unwrap().iter().map(values).collect();
        assert_eq!(found, ["1xy", "1zy", "2xy", "2zy"]);
        assert!(combinations(&settings, 251).is_err());
    }
}
