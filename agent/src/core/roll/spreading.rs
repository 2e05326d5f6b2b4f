//! How revocations reach every site, and what a site does about them.
//!
//! They are not records of the map, which their signer could take back or lose. Every site keeps all of them, passes
//! each new one to its neighbours, and compares when a link comes up.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;
use waypost_routing::at_most;

use super::revocations::PaperId;
use super::{Fate, Roll};
use crate::core::clients::Clients;
use crate::core::context::Context;
use crate::core::events::Event;
use crate::core::frame::{Frame, Violation};
use crate::core::io::LinkId;
use crate::core::links::{Links, Lost};
use crate::core::losses::Case;
use crate::core::post::Post;
use crate::core::store::Result;

/// The most revocations that a list names.
const LISTED: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Word {
    /// A hash of the revocations that the sender holds. If the receiver's differs, it says which it has.
    Sum([u8; 16]),
    /// The receiver is to send those that these leave out.
    Held(#[serde(deserialize_with = "at_most::<_, _, LISTED>")] Vec<PaperId>),
    Revocation(Bytes),
}

impl Roll {
    fn held(&self) -> Vec<PaperId> {
        self.revocations.papers().map(|(id, _)| *id).take(LISTED).collect()
    }

    fn sum(&self) -> [u8; 16] {
        *blake3::hash(self.held().as_flattened()).as_bytes().first_chunk().expect("a hash has 32 bytes")
    }
}

/// What to say first on a new link. A mesh that has revoked nothing says nothing.
pub(crate) fn greet(roll: &Roll) -> Option<Frame> {
    roll.revocation(0).map(|_| Frame::Roll(Word::Sum(roll.sum())))
}

pub(crate) fn hear(
    cx: &mut Context,
    links: &mut Links,
    link: LinkId,
    word: Word,
) -> std::result::Result<(), Violation> {
    let answers = match word {
        Word::Sum(sum) => Vec::from_iter((sum != cx.roll.sum()).then(|| Word::Held(cx.roll.held()))),
        Word::Held(held) => {
            let held = BTreeSet::from_iter(held);
            let missing = cx.roll.revocations.papers().filter(|(id, _)| !held.contains(*id));
            missing.map(|(_, paper)| Word::Revocation(paper.clone())).collect()
        }
        Word::Revocation(paper) => return cx.enrol(&paper).then_some(()).ok_or(Violation::Forged),
    };
    answers.into_iter().for_each(|word| cx.emit(links.frame(link, &Frame::Roll(word))));
    Ok(())
}

/// Acts on what has changed on the roll. Returns the connections that it has closed.
pub(crate) fn advance(
    cx: &mut Context,
    links: &mut Links,
    post: &mut Post,
    clients: &mut Clients,
) -> Result<Vec<Lost>> {
    let (changed, news) = (std::mem::take(&mut cx.roll.changed), std::mem::take(&mut cx.roll.news));
    if changed.is_empty() && news.is_empty() {
        return Ok(Vec::new());
    }
    cx.hurry();
    let lost = links.close_unwelcome(cx);
    clients.close_unwelcome(cx, post)?;
    for paper in news {
        links.tell_all(cx, &Frame::Roll(Word::Revocation(paper)));
    }
    for (name, fate) in changed {
        let has_a_key = cx.roll.holder(&name).is_some();
        if has_a_key {
            // Its records were turned down until now.
            let neighbours: Vec<_> = cx.router.neighbours().map(|(site, _)| site.clone()).collect();
            neighbours.iter().for_each(|site| cx.router.compare_with(site));
        }
        if fate == Fate::Good {
            continue;
        }
        // A new site hears of every revocation that there has ever been, and those are no news to its operator.
        if cx.roll.pins.contains_key(&name) {
            let how = if fate == Fate::Replaced { "replaced" } else { "revoked" };
            warn!(site = %name, "a key has been {how}");
            cx.announce(Event::Revoked, json!({ "name": name, "replaced": fate == Fate::Replaced }));
        }
        post.inbox.give_up_on(cx, &name)?;
        if fate != Fate::Replaced && !has_a_key && name != cx.site {
            links.forget(cx, &name);
            post.outbox.fail_requests_to(&name);
            Case::Revoked(name).open(cx);
        }
    }
    Ok(lost)
}
