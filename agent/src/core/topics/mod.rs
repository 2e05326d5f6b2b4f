//! What topics add to lanes and queues: subscriptions, and retained values.
//!
//! A publication is a message for several queues. `plan.rs` finds them in the directory, and from there it goes
//! the way of any other.

mod replay;
pub(crate) mod retained;
mod subscriptions;
pub(crate) mod withdrawing;

use waypost_routing::News;

use super::context::Context;
use super::post::Post;
use super::store::Result;
pub(crate) use replay::Replays;
pub(crate) use subscriptions::Subscriptions;

/// Acts on what has changed in the mesh and at this site. It must share the commit that stores those changes.
pub(crate) fn advance(cx: &mut Context, post: &mut Post) -> Result<()> {
    for news in cx.router.take_news() {
        let (News::Posted(site, _) | News::Removed(site, _)) = &news;
        let (site, rollback) = (site.clone(), cx.directory.rollback(site));
        if let Some((site, offer)) = cx.directory.hear(news) {
            post.replays.start(cx, site, offer);
        }
        if cx.directory.rollback(&site) != rollback {
            post.outbox.check_settled(cx, site);
        }
    }
    for queue in std::mem::take(&mut post.mailboxes.queues.deleted) {
        post.subscriptions.end_with(cx, &queue)?;
    }
    post.subscriptions.review_values(cx)?;
    replay::advance(cx, post)
}
