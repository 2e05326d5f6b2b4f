//! Numbered messages, by which a test sees any loss, repeat or change of order.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Site, noise};

/// A line of 256 bytes for each number. They hardly compress, so that they fill links and room.
pub(crate) fn numbered(numbers: Range<usize>) -> String {
    let filling = |number| BASE64_STANDARD.encode(noise(number as u64, 185));
    numbers.map(|number| format!("{number:<10}{:.246}\n", filling(number))).collect()
}

/// Lines of 1,000 random bytes, which no compression shrinks.
pub(crate) fn noisy_lines(lines: usize) -> Vec<u8> {
    let mut bytes = noise(rand::random(), 1001 * lines);
    for place in Vec::from_iter(memchr::memchr3_iter(b'\r', b'\n', 0xef, &bytes)) {
        bytes[place] = b'x';
    }
    bytes.chunks_mut(1001).for_each(|line| line[1000] = b'\n');
    bytes
}

/// Checks that `text` is exactly the [`numbered`] lines, and names the first that is not.
#[track_caller]
pub(crate) fn assert_numbered(text: &str, numbers: Range<usize>) {
    for (line, number) in text.lines().zip(numbers.clone()) {
        assert_eq!(line, numbered(number..number + 1).trim_end(), "in the place of message {number}");
    }
    assert_eq!(text.lines().count(), numbers.len(), "the number of messages");
}

impl Site {
    /// Sends the [`numbered`] lines, with `send --lines` and these arguments.
    #[track_caller]
    pub(crate) fn send_numbered(&self, arguments: &str, numbers: Range<usize>) {
        let ids = self.command(&format!("send --lines {arguments}")).stdin(numbered(numbers.clone())).ok();
        assert_eq!(ids.lines().count(), numbers.len());
    }

    /// Receives the next messages of a queue, which must be the [`numbered`] lines.
    #[track_caller]
    pub(crate) fn recv_numbered(&self, queue: &str, numbers: Range<usize>) {
        assert_numbered(&self.ok(&format!("recv {queue} --count {}", numbers.len())), numbers);
    }

    /// Checks that a queue holds nothing, leased or not.
    #[track_caller]
    pub(crate) fn assert_empty(&self, queue: &str) {
        assert_eq!((self.ready(queue), self.leased(queue)), (0, 0), "ready and leased in {queue}");
    }
}
