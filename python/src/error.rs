//! Errors, and their conversion to the classes of `waypost.errors`. Each class is named after an [`ErrorKind`].

use std::io;

use pyo3::prelude::*;
use waypost_mcl::{ErrorKind, Failure};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The most bytes that `Message.body` loads into memory.
pub(crate) const LONGEST_BODY: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Client(#[from] waypost_mcl::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("this client was connected before the process forked; connect again in the child")]
    Forked,
    #[error("this message is already settled, or was not received from a queue")]
    NotLeased,
    #[error(
        "the body has {0} bytes, and `body` holds at most {LONGEST_BODY}; read it with save() or chunks()"
    )]
    BodyTooLarge(u64),
    #[error(
        "the client failed with an internal error, which is a bug in waypost; it has printed the details"
    )]
    Panicked,
}

impl Error {
    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }

    fn kind(&self) -> ErrorKind {
        match self {
            Self::Client(error) => error.kind(),
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Forked => ErrorKind::Closed,
            Self::NotLeased => ErrorKind::Lapsed,
            Self::BodyTooLarge(_) => ErrorKind::TooLarge,
            Self::Io(_) | Self::Panicked => ErrorKind::Other,
        }
    }

    fn exception<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let class = match self.kind() {
            ErrorKind::Other => "Error".to_owned(),
            kind => format!("{kind:?}"),
        };
        let exception = py.import("waypost.errors")?.getattr(class)?.call1((self.to_string(),))?;
        if let Self::Client(error) = self {
            if let Some(failure) = error.failure() {
                exception.setattr("kind", failure.kind())?;
                exception.setattr("reason", reason(failure))?;
            }
            if let Some(id) = error.unconfirmed() {
                exception.setattr("id", id.to_string())?;
            }
        }
        Ok(exception)
    }
}

/// The consumer's own words if it rejected the message, and otherwise a description of the failure.
pub(crate) fn reason(failure: &Failure) -> String {
    match failure {
        Failure::Rejected(reason) => reason.clone(),
        other => other.to_string(),
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error.into(),
            error => Python::attach(|py| error.exception(py).map_or_else(|other| other, PyErr::from_value)),
        }
    }
}
