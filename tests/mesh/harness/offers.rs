//! What tests of topics, services and several sites share.

use serde_json::Value;

use super::{Mesh, Site, wait_until};

impl Mesh {
    /// A leaf, not yet started, that `founder` invites and that dials `peer`.
    pub(crate) fn leaf(&self, name: &str, founder: &Site, peer: &Site) -> Site {
        let leaf = self.blank(name);
        let invite = format!("invite {name} --leaf --peer {} --out", peer.address());
        founder.command(&invite).arg(leaf.invitation()).ok();
        leaf.join();
        leaf
    }
}

impl Site {
    /// Waits until `sites` shows so many `subscriptions` or `services` in the whole mesh.
    #[track_caller]
    pub(crate) fn wait_to_know(&self, count: usize, offers: &str) {
        wait_until(&format!("{} knows of {count} {offers}", self.name), || {
            let sites = self.json("sites --json");
            let each = sites.as_array().unwrap().iter().map(|site| site[offers].as_array().unwrap().len());
            each.sum::<usize>() == count
        });
    }

    /// Runs a command, which must succeed, and returns the JSON value of each line.
    #[track_caller]
    pub(crate) fn json_lines(&self, arguments: &str) -> Vec<Value> {
        self.ok(arguments).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Takes all that is ready in a queue, and returns the bodies with blanks between them.
    #[track_caller]
    pub(crate) fn drain(&self, queue: &str) -> String {
        self.ok(&format!("recv {queue} --follow --timeout 0s")).replace('\n', " ")
    }

    /// Waits until all that this site has sent is in its queues.
    #[track_caller]
    pub(crate) fn settle(&self) {
        self.wait_for_count("outbox", 0);
    }
}

/// A body of this size that does not compress, and that differs with its seed.
pub(crate) fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}
