//! The `[[webhook]]` door: posts each message of a queue to a URL, signed, and uses the response as the reply if the
//! message is a request.

mod signature;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use waypost_config::{Headers, WebhookConfig};
use waypost_mcl::{Client, Delivery, Error};
use waypost_site::{Site, SiteError, files, read_value};

use self::signature::Keys;
use crate::body::{self, MAX_REPLY, PreparedBody};
use crate::delivery::{Attempt, Handler, Outage, WorkerOptions};
use crate::door::{Door, DoorError, Service};
use crate::web::body::BodyLimits;
use crate::web::client::{NoResponse, Server, ServerOptions};
use crate::web::{self, headers};
use crate::workers::Workers;

/// The statuses that reject the message itself. Any other failure may be temporary, as a 404 is until the receiver is
/// deployed.
const REJECTIONS: [StatusCode; 4] = [
    StatusCode::BAD_REQUEST,
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::UNSUPPORTED_MEDIA_TYPE,
    StatusCode::UNPROCESSABLE_ENTITY,
];

/// A webhook's table in the config, and the file that holds its signing keys.
#[derive(PartialEq)]
pub(crate) struct Table {
    config: WebhookConfig,
    secret_file: PathBuf,
}

/// Gives each table without a `secret_file` its own default file: `webhook.QUEUE.secret`, then `webhook-2.QUEUE.secret`
/// for a second webhook on the same queue, and so on.
pub(crate) fn tables(configs: Vec<WebhookConfig>) -> impl Iterator<Item = Table> {
    let mut counts = BTreeMap::new();
    configs.into_iter().map(move |config| {
        let number = *counts.entry(config.queue.clone()).and_modify(|count| *count += 1).or_insert(1);
        let start = if number == 1 { "webhook".into() } else { format!("webhook-{number}") };
        let secret_file =
            config.secret_file.clone().unwrap_or(format!("{start}.{}.secret", config.queue).into());
        Table { config, secret_file }
    })
}

impl Door for Table {
    fn name(&self) -> String {
        format!("the webhook of \"{}\"", self.config.queue)
    }

    fn source(&self) -> Option<String> {
        Some(self.config.queue.to_string())
    }

    fn files(&self) -> Vec<PathBuf> {
        let WebhookConfig { url_file, headers_file, ca_file, proxy_file, .. } = &self.config;
        [url_file, headers_file, ca_file, proxy_file]
            .into_iter()
            .flatten()
            .chain([&self.secret_file])
            .cloned()
            .collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let (table, secret_file) = (&self.config, site.dir().join(&self.secret_file));
        if table.secret_file.is_none() && !secret_file.exists() {
            files::replace(&secret_file, Keys::generate().as_bytes())
                .map_err(SiteError::io("write", &secret_file))?;
        }
        let url = match &table.url_file {
            Some(file) => read_value(&site.dir().join(file))?,
            None => table.url.clone().expect("the config has been checked"),
        };
        let Headers(mut headers) = table.headers.clone().unwrap_or_default();
        if let Some(file) = &table.headers_file {
            headers.extend(read_value::<Headers>(&site.dir().join(file))?.0);
        }
        let time_limit = table.timeout.get();
        let server_options = ServerOptions {
            url: &url,
            ca_file: table.ca_file.as_ref(),
            proxy: table.proxy.as_ref(),
            proxy_file: table.proxy_file.as_ref(),
            time_limit,
        };
        let (server, keys) = (Server::new(site, &server_options)?, read_value(&secret_file)?);
        let options = WorkerOptions { time_limit: Some(server.longest_wait()), ..WorkerOptions::default() };
        let webhook =
            Webhook { server, keys, headers, response: BodyLimits { bytes: MAX_REPLY, timeout: time_limit } };
        Ok(Workers { queue: table.queue.clone(), count: table.workers.get(), options }.service(webhook))
    }
}

struct Webhook {
    server: Server,
    keys: Keys,
    headers: HeaderMap,
    response: BodyLimits,
}

impl Webhook {
    async fn post(&self, client: &Client, delivery: &Delivery) -> Result<Attempt, Error> {
        let message = delivery.message();
        let (body, length) = web::body::of(client, &message.content);
        let (mut request, mut head) = (Request::new(body), headers::of(message));
        let any_bytes = HeaderValue::from_static("application/octet-stream");
        head.insert(CONTENT_TYPE, headers::copied(message, "content-type").unwrap_or(any_bytes));
        head.insert(CONTENT_LENGTH, length.into());
        head.insert(USER_AGENT, HeaderValue::from_static("waypost"));
        head.insert("idempotency-key", headers::value(&message.id));
        head.insert("waypost-attempt", delivery.attempt().into());
        head.extend(self.headers.clone());
        self.keys.sign(&mut head, delivery).await?;
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, head);

        let (head, body) = match self.server.ask(request, None, true).await {
            Ok(response) => response.into_parts(),
            Err(NoResponse::Outage(outage) | NoResponse::Gateway(outage)) => {
                return Ok(Attempt::Outage(outage));
            }
            Err(NoResponse::Lost(why) | NoResponse::TimedOut(why)) => return Ok(Attempt::Failed(why)),
        };
        let answered = || format!("the webhook answered {}", head.status);
        Ok(if REJECTIONS.contains(&head.status) {
            Attempt::Rejected(answered())
        } else if !head.status.is_success() {
            Attempt::Failed(answered())
        } else if message.reply_to.is_none() {
            // Only the status matters. The body is read so that the connection can be reused.
            if let Ok(rest) =
                (BodyLimits { bytes: 64 << 10, timeout: Duration::from_millis(100) }).reader(body)
            {
                let _ = body::discard(rest).await;
            }
            Attempt::Done(PreparedBody::default())
        } else {
            let mut reply = self.response.take(client, body).await?;
            reply.content.headers.extend(headers::content_type(&head.headers));
            Attempt::Done(reply)
        })
    }
}

impl Handler for Webhook {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        self.post(client, delivery).await.unwrap_or_else(|error| match body::is_too_large(&error) {
            true => Attempt::Rejected(format!(
                "the webhook's response is more than a reply may hold ({MAX_REPLY} bytes)"
            )),
            false => Attempt::Failed(error.to_string()),
        })
    }

    async fn probe(&self) -> Result<(), Outage> {
        self.server.probe().await
    }
}
