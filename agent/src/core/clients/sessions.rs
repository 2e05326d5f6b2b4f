//! A client's coming and going.

use tracing::warn;
use waypost_mcl::Refusal;
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::protocol::{Answer, VERSION};

use super::access::Visitor;
use super::{Asker, Clients};
use crate::core::context::Context;
use crate::core::io::{AuditKind, ClientId, Output};
use crate::core::post::Post;
use crate::core::store::Result;

impl Clients {
    pub(crate) fn visit(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        grant: Grant,
        lineage: Lineage,
    ) -> Result<()> {
        // One that is not welcome is told so in answer to its hello.
        self.visitors.insert(client, Visitor::new(cx, grant, Some(lineage))?);
        Ok(())
    }

    /// Why a client's credentials do not count.
    fn objection(&self, cx: &mut Context, client: ClientId) -> Option<Refusal> {
        let visitor = self.visitors.get(&client)?;
        let why = visitor.barred.clone().or_else(|| cx.admit(visitor.lineage.as_ref()?).err())?;
        cx.audit(AuditKind::Refusal, &visitor.grant.who, format!("a connection: {why}"));
        Some(Refusal::Unwelcome(why.to_string()))
    }

    /// The roll has changed.
    pub(crate) fn close_unwelcome(&mut self, cx: &mut Context, post: &mut Post) -> Result<()> {
        let unwelcome: Vec<_> =
            self.visitors.keys().copied().filter(|&it| self.objection(cx, it).is_some()).collect();
        unwelcome.into_iter().try_for_each(|client| self.close(cx, post, client))
    }

    pub(super) fn greet(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        asker: Asker,
        version: u32,
    ) -> Result<()> {
        let outdated = (!(1..=VERSION).contains(&version)).then_some(Refusal::Version(VERSION));
        if let Some(refusal) = outdated.or_else(|| self.objection(cx, asker.client)) {
            asker.answer(cx, Answer::Refused(refusal));
            return self.close(cx, post, asker.client);
        }
        if let Some(&old) = self.connections.get(&asker.session) {
            self.close(cx, post, old)?;
        }
        self.sessions.insert(asker.client, Some(asker.session));
        self.connections.insert(asker.session, asker.client);
        post.uploads.client_here(asker.session);
        asker.answer_at_once(cx, Answer::Welcome { site: cx.site.clone() });
        Ok(())
    }

    pub(super) fn expel(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        client: ClientId,
        why: &str,
    ) -> Result<()> {
        warn!("closing a client's connection: {why}");
        self.close(cx, post, client)
    }

    fn close(&mut self, cx: &mut Context, post: &mut Post, client: ClientId) -> Result<()> {
        self.gone(cx, post, client)?;
        self.sessions.insert(client, None);
        cx.after_commit(Output::CloseClient(client));
        Ok(())
    }

    pub(crate) fn gone(&mut self, cx: &mut Context, post: &mut Post, client: ClientId) -> Result<()> {
        if let Some(session) = self.sessions.remove(&client).flatten() {
            self.connections.remove(&session);
            post.uploads.client_gone(cx, session);
        }
        self.visitors.remove(&client);
        self.sends.client_gone(cx, client);
        self.polls.client_gone(client);
        self.confirms.client_gone(client);
        self.consumers.client_gone(cx, &mut post.mailboxes.queues, client)
    }
}
