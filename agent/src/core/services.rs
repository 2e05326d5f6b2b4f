//! Choosing the site for a message to `QUEUE@any`.
//!
//! It is bound to one site at a time, and is moved to another only while no other site can have a copy. So it is
//! never served twice. While there is nowhere to send it, it waits unbound, which a restart does not change.

use tracing::debug;
use waypost_mcl::limits::BATCH;
use waypost_routing::SiteName;

use super::context::Context;
use super::outbox::{Heading, Recalled};
use super::parcel::Mailbox;
use super::post::{Leg, Post};
use super::store::Result;

/// The nearest live site that offers the queue to this one. With none live it is the one that should be reached first, once
/// the first link of the way there is up: sender and server need never be up together.
fn choose(cx: &mut Context, heading: &Heading) -> Option<SiteName> {
    let Mailbox::Queue(queue) = &heading.mailbox else { return None };
    let is_open = |site: &&SiteName| **site != cx.site || cx.settings.queue_takes(queue, site);
    let mut providers: Vec<_> = cx.directory.providers(queue).filter(is_open).cloned().collect();
    // If every provider would refuse this site, the nearest is sent the message, so that it fails and is audited.
    let takes_it = |site: &SiteName| cx.directory.service_takes(site, queue, &cx.site);
    if providers.iter().any(takes_it) {
        providers.retain(takes_it);
    }
    if providers.contains(&cx.site) {
        return Some(cx.site.clone());
    }
    if !cx.router.is_fresh(cx.now) {
        providers.iter().for_each(|site| cx.router.refresh(Some(site)));
        return None;
    }
    let paths = providers
        .iter()
        .filter_map(|site| cx.router.path_at(cx.now, heading.priority.level(), site, &heading.constraints));
    let mut sites = paths.min_by_key(|path| (!path.up, path.wait, path.cost))?.sites;
    cx.router.neighbours().any(|(site, up)| up && *site == sites[0]).then(|| sites.pop())?
}

/// Binds a new message, unless earlier ones still wait to be.
pub(crate) fn bind_new(cx: &mut Context, post: &Post, heading: &mut Heading) {
    if heading.is_unbound() && !post.outbox.holds_any(heading) {
        heading.site = choose(cx, heading).unwrap_or(SiteName::ANY);
    }
}

/// Binds what waits for a site, and binds anew what has not left for a site that is down.
pub(crate) fn rebind(cx: &mut Context, post: &mut Post) -> Result<()> {
    let mut moved = 0;
    for (lane, old) in post.outbox.movable(cx, &post.relay) {
        if !old.is_unbound()
            && cx
                .router
                .path_at(cx.now, old.priority.level(), &old.site, &old.constraints)
                .is_some_and(|path| path.up)
        {
            continue;
        }
        let heading = Heading { site: choose(cx, &old).unwrap_or(SiteName::ANY), ..old.clone() };
        // They have their room at this site already. Only a queue's own limits can keep them out.
        let fits = |cx: &Context, post: &Post| {
            heading.site != cx.site || post.room_for(cx, &heading, None, &[0]).is_ok()
        };
        while heading.site != old.site
            && !cx.should_pause()
            && moved < BATCH
            && fits(cx, post)
            && let Some(Recalled { terms, letters, .. }) = post.outbox.unbind(cx, &mut post.relay, lane)?
        {
            let leg = Leg::assured(Heading { priority: terms.priority, ..heading.clone() }, terms);
            debug!(site = %heading.site, "binding messages for a service anew");
            moved += letters.len();
            for (message, letter) in letters {
                post.send_again(cx, &old.address(), leg.clone(), &message.id, letter)?;
            }
        }
    }
    // Each message is sent anew, which is slow. Other work has its turn, and the end of the commit brings this back.
    if moved >= BATCH {
        cx.hurry();
    }
    Ok(())
}
