//! The routes that run a command at this site or at another, as `waypost --on` does. The console is built on them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use waypost_mcl::{Client, MessageId, SiteName};

use super::caller::Holder;
use super::query::{Parsed, Query, Segment, Wait, value};
use super::{Api, ApiResult, Routes, Shared};
use crate::admin::command::{Actor, Command, Output};
use crate::json::Encoding;
use crate::web::problem::Problem;

/// How many commands may run at this site at once, since each takes a thread. Further ones wait.
pub(super) const AT_ONCE: usize = 4;

/// The defaults of the parameters `timeout` and `ttl`, which are those of `waypost --on`.
const TIMEOUT: Duration = Duration::from_secs(30);
const TTL: Duration = Duration::from_hours(24);

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(run_command)).routes(routes!(poll_command))
}

/// What has become of a command.
#[derive(Default, Serialize, ToSchema)]
struct CommandResult {
    /// The id to poll, if the command was sent to another site.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// The exit status, or null if the site has not answered yet.
    exit: Option<u8>,
    /// What the command printed to stdout.
    output: String,
    /// How `output` is encoded.
    encoding: Encoding,
    /// What the command printed to stderr.
    error: String,
}

type Answer = ApiResult<(StatusCode, Json<CommandResult>)>;

fn answer(id: Option<&MessageId>, output: Option<Output>) -> Answer {
    let id = id.map(ToString::to_string);
    let Some(Output { exit, stdout, stderr }) = output else {
        return Ok((StatusCode::ACCEPTED, Json(CommandResult { id, ..CommandResult::default() })));
    };
    let (output, encoding) = match str::from_utf8(&stdout) {
        Ok(text) => (text.into(), Encoding::Utf8),
        Err(_) => (BASE64_STANDARD.encode(&stdout), Encoding::Base64),
    };
    Ok((StatusCode::OK, Json(CommandResult { id, exit: Some(exit), output, encoding, error: stderr })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Lifetime {
    /// The age at which another site no longer runs the command. The default is `1d`.
    #[param(value_type = Option<String>)]
    ttl: Option<Parsed<Duration>>,
}

/// Run a command at a site
///
/// The body is the command's words, such as `["dead", "list", "--json"]`. Only `http.token` may name another site, and the
/// request then waits for up to `timeout`, which is 30 s by default.
#[utoipa::path(
    post,
    path = "/v1/on/{site}",
    params(("site" = String, Path, description = "A site"), Wait, Lifetime),
    request_body = Vec<String>,
    responses(
        (status = 200, description = "The command has been run", body = CommandResult),
        (status = 202, description = "The site has not answered yet", body = CommandResult),
        (status = 410, description = "The command was not run, or its output is lost"),
    ),
)]
async fn run_command(
    Holder(actor): Holder,
    State(api): Shared,
    Segment(site): Segment<SiteName>,
    Query(wait): Query<Wait>,
    Query(lifetime): Query<Lifetime>,
    body: Body,
) -> Answer {
    let args = api.json(body).await?;
    if site == api.client.site() {
        // The task keeps its permit until the command has ended, even if the caller hangs up.
        let run = tokio::spawn(async move {
            let _permit = api.commands.acquire().await;
            api.administration.run(&api.dir, actor, args).await
        });
        return answer(
            None,
            Some(run.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))),
        );
    }
    let (client, command) =
        (api.administrator(&actor).await?, Command { args, ttl: value(lifetime.ttl).unwrap_or(TTL) });
    let appointment = client.appointment().await?;
    crate::admin::command::check_site(&client.members().await?, &site).map_err(Problem::not_found)?;
    let poller = command.send(client, &appointment, &site).await?;
    answer(
        Some(poller.id()),
        Output::wait(client, poller.id(), value(wait.timeout).unwrap_or(TIMEOUT)).await?,
    )
}

/// Poll for the result of a command that was sent to another site
///
/// The request waits only if `timeout` is given. Only `http.token` may make it.
#[utoipa::path(
    get,
    path = "/v1/commands/{id}",
    params(("id" = String, Path, description = "The id of a command"), Wait),
    responses(
        (status = 200, description = "The command has been run", body = CommandResult),
        (status = 202, description = "The site has not answered yet", body = CommandResult),
        (status = 410, description = "The command was not run, or its output is lost"),
    ),
)]
async fn poll_command(
    Holder(actor): Holder,
    State(api): Shared,
    Segment(id): Segment<MessageId>,
    Query(wait): Query<Wait>,
) -> Answer {
    let client = api.administrator(&actor).await?;
    if !id.is_of_order() {
        return Err(Problem::not_found(format!("{id} is not the id of a command")));
    }
    answer(Some(&id), Output::wait(client, &id, value(wait.timeout).unwrap_or_default()).await?)
}

impl Api {
    /// The connection over which orders are sent. A named token must not gain the run of the whole mesh, so it gets none.
    async fn administrator(&self, actor: &Actor) -> ApiResult<&Client> {
        let Actor::Owner = actor else {
            let detail = "only the site's own http.token may run commands at other sites";
            return Err(Problem::new(StatusCode::FORBIDDEN, "forbidden", detail));
        };
        let connect = || Client::connect(&self.dir).streaming().administering(actor.name()).into_future();
        Ok(self.administrator.get_or_try_init(connect).await?)
    }
}
