"""The exceptions of the client. The class says what a program can do, and the text gives the cause."""

from collections.abc import Sequence


class Error(Exception):
    """The base of every exception of the client."""

    stored: Sequence[str] = ()
    """If `send_all`, `call_all` or `publish_all` failed, the ids of the messages that were stored first."""


class Invalid(Error, ValueError):
    """A name, an option or a filter is invalid. Retrying will not help."""


class TooLarge(Error):
    """A transaction exceeds its size limit, or a body is too large to load into memory."""


class NotFound(Error, LookupError):
    """The site has no such request, message, dead letter, link, list or contract."""


class NoDestination(Error):
    """The queue, site or service is unknown, and the message may not wait for it. It is not stored."""


class Forbidden(Error):
    """The client's permissions, or an `allow_from` setting, forbid the operation."""


class Full(Error):
    """The site or queue had no space in time. The message is not stored, so it can be sent again."""


class Busy(Error):
    """Too many requests are open. Retry when some have finished."""


class Draining(Error):
    """The site is being drained, and accepts no new messages."""


class DedupConflict(Error):
    """The dedup id was already used for a message with different content."""


class Lapsed(Error):
    """The lease had ended, so the verdict or transaction had no effect."""


class Failed(Error):
    """The request has failed, or the message failed before it reached its `ack` level."""

    kind: str
    """The kind of failure, such as `rejected` or `expired`."""

    reason: str
    """The consumer's own words if it rejected the message, and otherwise a description."""


class Refused(Error):
    """The site's current state does not allow the operation."""


class TimedOut(Error, TimeoutError):
    """Nothing arrived before the time-out. It is safe to wait again."""


class Unconfirmed(Error):
    """The message is stored, but did not reach its `ack` level in time. Do not send it again."""

    id: str
    """The id of the message, for `Client.confirm`."""


class NoAgent(Error, ConnectionError):
    """No agent answered, and nothing was done. It is safe to retry."""


class OutcomeUnknown(Error):
    """The agent did not answer, so the operation may or may not have taken effect."""


class Damaged(Error):
    """A body differs from what its sender uploaded, and must not be used."""


class Closed(Error):
    """The client has been closed."""
