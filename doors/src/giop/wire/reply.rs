//! GIOP replies: parsing their heads, and building the system exceptions that the door raises itself.

use std::fmt;

use super::{Dialect, Frame, Kind, Malformed, Reader, Version, Writer};

/// The base of the OMG's standard minor codes.
const STANDARD_MINOR: u32 = 0x4f4d_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    UserException,
    SystemException,
    Forward,
    PermanentForward,
    NeedsAddressing,
}

impl Status {
    /// Whether the call has ended, as opposed to having to be resent to another address or in another form.
    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Done | Self::UserException | Self::SystemException)
    }
}

pub(crate) struct Reply<'a> {
    pub(crate) id: u32,
    pub(crate) status: Status,
    pub(crate) body: Reader<'a>,
    id_at: usize,
}

impl<'a> Reply<'a> {
    pub(crate) fn read(frame: &'a Frame) -> Result<Self, Malformed> {
        use Status::{Done, Forward, NeedsAddressing, PermanentForward, SystemException, UserException};
        if frame.kind != Kind::Reply {
            return Err(Malformed("it is not a reply"));
        }
        let (mut body, is_newest) = (frame.reader(), frame.dialect.version == Version::V1_2);
        if !is_newest {
            body.list()?;
        }
        let id = body.u32()?;
        let id_at = body.position() - 4;
        let all = [Done, UserException, SystemException, Forward, PermanentForward, NeedsAddressing];
        let status = *all.get(body.u32()? as usize).ok_or(Malformed("its status is unknown"))?;
        if is_newest {
            body.list()?;
            body.align(8);
        }
        Ok(Self { id, status, body, id_at })
    }

    /// Sets the request id of a reply to `id`. Fails for a reply that is not final, such as a location forward.
    pub(crate) fn readdress(mut frame: Frame, id: u32) -> Result<Frame, Malformed> {
        let Reply { id_at, status, .. } = Reply::read(&frame)?;
        frame.set_u32(id_at, id);
        status.is_final().then_some(frame).ok_or(Malformed("it would lead the client out of the mesh"))
    }

    /// Starts a reply with no contexts, whose body is then aligned to 8 in every version.
    pub(crate) fn begin(dialect: Dialect, id: u32, status: Status) -> Writer {
        let head = dialect.begin(Kind::Reply);
        if dialect.version == Version::V1_2 {
            head.u32(id).u32(status as u32).list(&[])
        } else {
            head.list(&[]).u32(id).u32(status as u32)
        }
    }

    /// Whether the server raised TRANSIENT with COMPLETED_NO: it has not run the call, and a later try may succeed.
    pub(crate) fn is_transient(&self) -> bool {
        let mut body = self.body.clone();
        let completed = body.string().and_then(|_| body.u32()).and_then(|_| body.u32());
        self.system_exception().is_some_and(|name| name == "TRANSIENT")
            && completed == Ok(Completed::No as u32)
    }

    /// The name of the reply's system exception, such as `MARSHAL`, escaped for logging.
    pub(crate) fn system_exception(&self) -> Option<String> {
        let id = (self.status == Status::SystemException)
            .then(|| self.body.clone().string().unwrap_or_default())?;
        let name =
            id.strip_prefix(b"IDL:omg.org/CORBA/").and_then(|rest| rest.strip_suffix(b":1.0")).unwrap_or(id);
        Some(name[..name.len().min(100)].escape_ascii().to_string())
    }
}

/// The completion status of a failed call. `No` is used only if the call has not run and never will.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completed {
    No = 1,
    Maybe = 2,
}

/// A CORBA system exception, with its cause for the log.
#[derive(Clone, Debug)]
pub(crate) struct Exception {
    name: &'static str,
    minor: u32,
    completed: Completed,
    why: String,
}

impl Exception {
    pub(crate) fn new(name: &'static str, completed: Completed, why: impl ToString) -> Self {
        Self { name, minor: 0, completed, why: why.to_string() }
    }

    /// The exception for a wait that has ended while the request is still active.
    pub(crate) fn no_reply_yet(why: impl ToString) -> Self {
        Self { minor: STANDARD_MINOR + 1, ..Self::new("TIMEOUT", Completed::Maybe, why) }
    }

    pub(crate) fn request_expired(completed: Completed) -> Self {
        Self { minor: STANDARD_MINOR + 2, ..Self::new("TIMEOUT", completed, "its time to live has ended") }
    }

    pub(crate) fn reply_expired() -> Self {
        Self {
            minor: STANDARD_MINOR + 3,
            ..Self::new("TIMEOUT", Completed::Maybe, "its reply is no longer kept")
        }
    }

    pub(crate) fn reply(&self, dialect: Dialect, id: u32) -> Frame {
        let name = format!("IDL:omg.org/CORBA/{}:1.0", self.name);
        let head = Reply::begin(dialect, id, Status::SystemException);
        Frame::of(head.string(name.as_bytes()).u32(self.minor).u32(self.completed as u32))
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.why)
    }
}
