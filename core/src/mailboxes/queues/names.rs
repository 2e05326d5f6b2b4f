//! The names of a stream's consumer groups, and of the queues that hold their messages.
//!
//! A group is named `STREAM~GROUP`, and so is its queue. The exception is the default group, whose queue has the
//! stream's own name.

use std::collections::BTreeMap;

use waypost_mcl::QueueName;

pub(super) const DEFAULT: &str = "default";

/// The name by which a message reaches only the group that has this queue, and not its whole stream.
pub(super) fn full_name(queue: &QueueName) -> QueueName {
    queue.with_group(DEFAULT).unwrap_or_else(|_| queue.clone())
}

/// The name of the queue that holds a group's messages. Any other name is returned as it is.
pub(super) fn queue_of(name: &QueueName) -> QueueName {
    if name.group() == Some(DEFAULT) { name.without_group() } else { name.clone() }
}

/// The entries of a map that belong to a stream's groups, with the default group first.
pub(super) fn of_stream<'a, T>(
    by_name: &'a BTreeMap<QueueName, T>,
    stream: &'a QueueName,
) -> impl Iterator<Item = (&'a QueueName, &'a T)> {
    let lowest = stream.with_group("0").ok();
    let from_lowest = lowest.into_iter().flat_map(|lowest| by_name.range(lowest..));
    let named = from_lowest.take_while(|(name, _)| name.without_group() == *stream);
    by_name.get_key_value(stream).into_iter().chain(named)
}
