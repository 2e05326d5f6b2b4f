//! Reads the names, durations and times that Python passes.

use std::fmt::Display;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDateTime, PyDelta, PyDict, PyString};
use waypost_mcl::units;

use crate::error::{Error, Result};

pub(crate) fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T> {
    text.parse().map_err(Error::invalid)
}

pub(crate) fn name<T: FromStr<Err: Display>>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    Ok(parse(value.extract()?)?)
}

/// Reads one name, or any number of them.
pub(crate) fn names<T: FromStr<Err: Display>>(value: &Bound<'_, PyAny>) -> PyResult<Vec<T>> {
    if value.is_instance_of::<PyString>() {
        return Ok(vec![name(value)?]);
    }
    value.try_iter()?.map(|item| name(&item?)).collect()
}

/// Reads a `timedelta`, a number of seconds, or a text such as `2d`.
pub(crate) fn duration(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(units::duration(text.to_str()?).map_err(Error::invalid)?);
    }
    let seconds =
        if value.is_instance_of::<PyDelta>() { value.call_method0("total_seconds")? } else { value.clone() };
    let duration = Duration::try_from_secs_f64(seconds.extract()?).ok().filter(|&it| it <= units::LONGEST);
    Ok(duration.ok_or_else(|| Error::invalid("a duration must be between zero and 100 years"))?)
}

pub(crate) fn timeout(value: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    (!value.is_none()).then(|| duration(value)).transpose()
}

/// Reads a `datetime`. As everywhere in Python, one with no time zone is in local time.
pub(crate) fn time(value: &Bound<'_, PyAny>) -> PyResult<SystemTime> {
    value.cast::<PyDateTime>()?.call_method0("astimezone")?.extract()
}

/// Applies each option whose value is not `None` to `target`. For an option that it does not know, `apply` returns `None`.
pub(crate) fn apply_options<T>(
    target: T,
    options: &Bound<'_, PyDict>,
    apply: impl Fn(T, &str, &Bound<'_, PyAny>) -> PyResult<Option<T>>,
) -> PyResult<T> {
    options.iter().filter(|(_, value)| !value.is_none()).try_fold(target, |target, (option, value)| {
        let option = option.extract()?;
        match apply(target, option, &value) {
            Ok(known) => {
                known.ok_or_else(|| PyTypeError::new_err(format!("there is no option {option:?} here")))
            }
            Err(error) => {
                error.add_note(value.py(), format!("in the option {option:?}"))?;
                Err(error)
            }
        }
    })
}
