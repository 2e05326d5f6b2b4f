//! Taking up new settings while the agent runs.
//!
//! Most are read from the context each time that they are needed, and so need nothing here. The rest are those from
//! which a part derives something as it recovers, and it does so again by the same code.

use waypost_config::settings::Settings;

use super::clients::Clients;
use super::context::Context;
use super::links::Links;
use super::post::Post;
use super::store::Result;

pub(super) fn apply(
    cx: &mut Context,
    links: &mut Links,
    clients: &mut Clients,
    post: &mut Post,
    settings: Settings,
) -> Result<()> {
    let old = std::mem::replace(&mut cx.settings, settings);
    cx.enrol_own();
    cx.rules = cx.settings.rule_patterns();
    cx.router.set_default_route(cx.settings.default_route.clone());
    cx.room.resize(cx.settings.max_bytes);
    links.accounts.follow_dials(cx, &old.dials);
    if old.dials != cx.settings.dials {
        cx.vitals.dialling_since = cx.running_time();
    }
    post.mailboxes.queues.follow_settings(cx)?;
    post.subscriptions.follow_settings(cx, &mut post.replays)?;
    clients.reseat(cx, post)?;
    post.conclude(cx)
}
