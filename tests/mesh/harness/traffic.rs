//! Message bodies for tests. Numbered messages let a test detect any loss, duplicate or reordering.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Site;

/// `size` bytes that do not compress. The same `seed` always gives the same bytes.
pub(crate) fn random_bytes(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// One line of 256 bytes for each number. The lines hardly compress, so they fill links and quotas predictably.
pub(crate) fn numbered(numbers: Range<usize>) -> String {
    let filling = |number| BASE64_STANDARD.encode(random_bytes(number as u64, 185));
    numbers.map(|number| format!("{number:<10}{:.246}\n", filling(number))).collect()
}

/// Lines of 1,000 random bytes each, which do not compress.
pub(crate) fn random_lines(lines: usize) -> Vec<u8> {
    let mut bytes = random_bytes(rand::random(), 1001 * lines);
    for place in Vec::from_iter(memchr::memchr3_iter(b'\r', b'\n', 0xef, &bytes)) {
        bytes[place] = b'x';
    }
    bytes.chunks_mut(1001).for_each(|line| line[1000] = b'\n');
    bytes
}

/// Checks that `text` is exactly the [`numbered`] lines. A failure names the first line that differs.
#[track_caller]
pub(crate) fn assert_numbered(text: &str, numbers: Range<usize>) {
    for (line, number) in text.lines().zip(numbers.clone()) {
        assert_eq!(line, numbered(number..number + 1).trim_end(), "in the place of message {number}");
    }
    assert_eq!(text.lines().count(), numbers.len(), "the number of messages");
}

impl Site {
    /// Sends the [`numbered`] lines with `send --lines` and `arguments`.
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

    /// Receives every ready message of `queue`, and returns the bodies separated by spaces.
    #[track_caller]
    pub(crate) fn recv_all(&self, queue: &str) -> String {
        self.ok(&format!("recv {queue} --follow --timeout 0s")).replace('\n', " ")
    }

    /// Receives one message with `recv ARGUMENTS`, which must include `--lease`, and returns its lease.
    #[track_caller]
    pub(crate) fn recv_lease(&self, arguments: &str) -> String {
        self.json(&format!("recv {arguments}"))["lease"].as_str().unwrap().to_owned()
    }

    /// Checks that `queue` has no ready or leased messages.
    #[track_caller]
    pub(crate) fn assert_empty(&self, queue: &str) {
        assert_eq!((self.ready(queue), self.leased(queue)), (0, 0), "ready and leased in {queue}");
    }
}
