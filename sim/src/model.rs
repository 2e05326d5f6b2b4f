//! The plain types in which the world tells the ledger what applications do.

use waypost_mcl::{Options, Recipients};

/// Identifies a machine. A site has one machine, unless it has been cloned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(pub(crate) usize);

impl Node {
    /// The machine's index, counted from zero in the order in which machines were added.
    pub fn index(self) -> usize {
        self.0
    }
}

/// A description of messages for an application to send.
#[derive(Clone, Debug)]
pub struct SendSpec {
    /// The recipients. An address must name its site.
    pub to: Recipients,
    /// The send options.
    pub options: Options,
    /// The number of messages.
    pub count: usize,
    /// The size of each body in bytes. A body is never below 16 bytes, the size of the ledger's mark.
    pub size: usize,
    /// The size of each part in bytes, to have bodies uploaded as large bodies although they would fit in a message.
    pub part_size: Option<usize>,
    /// The size of each reply in bytes, if the messages are requests. If `part_size` is given, a reply of over
    /// 256 bytes is uploaded as a large body too.
    pub reply_size: usize,
    /// Whether each message has a dedup id.
    pub dedup: bool,
}

impl SendSpec {
    /// One small message with the default options.
    pub fn plain(to: Recipients) -> Self {
        Self {
            to,
            options: Options::default(),
            count: 1,
            size: 16,
            part_size: None,
            reply_size: 8,
            dedup: false,
        }
    }
}

/// How a consumer ends a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The consumer acknowledges the message, or replies if it is a request.
    Answer,
    /// The consumer rejects the message, so it is not delivered again.
    Failure,
}

/// What a consumer decides about a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    End(Reply),
    Nack,
    Release,
}
