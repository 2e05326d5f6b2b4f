//! The `[[trigger]]` and `[[deferred_http]]` tables, and the value types that the tables of several doors share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use serde::{Deserialize, Serialize};
use waypost_mcl::quic::HostPort;
use waypost_mcl::{QueueName, Recipients};

use super::proxy::{self, Proxy};
use super::queue::check_permanent;
use super::units::{Period, Size};
use crate::settings::Settings;
use crate::text::Fault;

/// The most tables of one kind of door. Each has a connection to the agent.
pub(super) const DOORS: usize = 256;

/// What is printed in place of a secret.
pub(crate) const HIDDEN: &str = "***";

/// How many messages a door works on at once: from 1 to 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Workers(u16);

impl Workers {
    /// The number of workers.
    pub fn get(self) -> usize {
        self.0.into()
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self(1)
    }
}

impl TryFrom<i64> for Workers {
    type Error = &'static str;

    fn try_from(count: i64) -> Result<Self, Self::Error> {
        (1..=256).contains(&count).then_some(Self(count as u16)).ok_or("give from 1 to 256 workers")
    }
}

/// An `http` or `https` URL, with no user name or password. It is printed without its query, which may hold a secret.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Url(Uri);

impl Url {
    /// The parsed URL, which always has a scheme and an authority.
    pub fn get(&self) -> &Uri {
        &self.0
    }
}

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl FromStr for Url {
    /// The error does not quote the text, which may hold a secret.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host() > Some("");
        let uri = text.trim().parse().ok().filter(is_web);
        let uri = uri.ok_or(
            "this is not a URL; write the scheme and the host, as in \"http://127.0.0.1:8080/answers\"",
        )?;
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        if authority.contains('@') {
            Err(
                "a URL here may have no user name or password; a webhook can send an Authorization header instead",
            )
        } else if uri.port().is_none() && Some(authority) != uri.host() {
            Err("the URL's port must be a number up to 65535")
        } else {
            Ok(Self(uri))
        }
    }
}

impl From<Url> for String {
    fn from(url: Url) -> Self {
        let text = url.0.to_string();
        text.split_once('?').map(|(start, _)| format!("{start}?{HIDDEN}")).unwrap_or(text)
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from(self.clone()))
    }
}

pub(super) fn check_ca(url: &Url, ca_file: Option<&PathBuf>) -> Result<(), Fault> {
    if ca_file.is_some() && url.0.scheme_str() != Some("https") {
        return Err(Fault::new("ca_file applies only to https; use an https URL, or remove ca_file")
            .within("ca_file"));
    }
    Ok(())
}

/// A `[[trigger]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [[trigger]], with two brackets")]
pub struct TriggerConfig {
    /// The queue whose messages start the command.
    pub queue: QueueName,
    /// The program and its arguments.
    #[serde(deserialize_with = "words")]
    pub command: Vec<String>,
    /// How many commands may run at once.
    #[serde(default)]
    pub workers: Workers,
    /// How long a command may run before it is killed.
    #[serde(default = "Period::seconds::<600>")]
    pub timeout: Period,
}

fn words<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let is_valid = |words: &Vec<String>| {
        words.first().is_some_and(|program| !program.is_empty()) && !words.concat().contains('\0')
    };
    Vec::deserialize(deserializer).ok().filter(is_valid).ok_or_else(|| {
        serde::de::Error::custom(
            "a command is not run by a shell; list its words, as in [\"./ship\", \"--quickly\"]",
        )
    })
}

impl TriggerConfig {
    pub(super) fn check(&self, settings: &Settings) -> Result<(), Fault> {
        check_permanent(&self.queue.without_group(), settings)
    }
}

/// A `[[deferred_http]]` table. At the caller's site it has `listen` and `to`. At the service's site it has `queue` and
/// `server`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table headed [[deferred_http]], with two brackets")]
pub struct DeferredConfig {
    /// Where callers connect.
    pub listen: Option<HostPort>,
    /// Where the callers' requests are sent.
    #[serde(serialize_with = "recipients::serialize", deserialize_with = "recipients::one")]
    pub to: Option<Recipients>,
    /// How long a caller is kept waiting for the real response.
    pub wait: Option<Period>,
    /// The host names by which callers may address the port, in addition to `localhost` and IP addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_hosts: Vec<String>,
    /// The origins of the web pages that may use the port, each as `https://HOST`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_origins: Vec<String>,
    /// The queue that holds the requests.
    pub queue: Option<QueueName>,
    /// The service to which the requests are replayed.
    pub server: Option<Url>,
    /// How many requests are replayed at once. With more than one, they may reach the service out of order.
    pub workers: Option<Workers>,
    /// The longest that one replay may take.
    pub timeout: Option<Period>,
    /// Whether a POST or PATCH that may have been carried out is replayed again.
    pub at_least_once: Option<bool>,
    /// A PEM file with the certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The proxy to go through, in place of the environment's.
    pub proxy: Option<Proxy>,
    /// A file that holds the proxy's URL, as an alternative to `proxy`.
    pub proxy_file: Option<PathBuf>,
    /// The largest request body at the caller's site, or the largest response body at the service's site.
    pub max_body: Option<Size>,
}

impl DeferredConfig {
    pub(super) fn check(&self, settings: &Settings) -> Result<(), Fault> {
        let Self { listen, to, wait, allow_hosts, allow_origins, queue, server, max_body, .. } = self.clone();
        let callers_end = Self { listen, to, wait, allow_hosts, allow_origins, max_body, ..Self::default() };
        if callers_end.listen.is_some() && callers_end.to.is_some() && *self == callers_end {
            return Ok(());
        }
        let Some((queue, server)) =
            queue.zip(server).filter(|_| callers_end == Self { max_body, ..Self::default() })
        else {
            return Err(Fault::new(
                "a table configures one end; at the caller's site give listen and to (and optionally wait, \
                 allow_hosts, allow_origins), and at the service's site give queue and server (and optionally \
                 workers, timeout, at_least_once, ca_file, proxy)",
            ));
        };
        proxy::check(self.proxy.as_ref(), self.proxy_file.as_ref())?;
        if server.0.path_and_query().is_some_and(|rest| rest != "/") {
            return Err(Fault::new("each request brings its own path; give the scheme and host alone")
                .within("server"));
        }
        check_permanent(&queue.without_group(), settings)?;
        check_ca(&server, self.ca_file.as_ref())
    }
}

/// Serde functions for a `to` key, whose address is written as text.
pub(super) mod recipients {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use waypost_mcl::Recipients;

    pub(crate) fn serialize<S: Serializer>(
        to: &Option<Recipients>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        to.as_ref().map(ToString::to_string).serialize(serializer)
    }

    pub(crate) fn any<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Recipients>, D::Error> {
        String::deserialize(deserializer)?.parse().map(Some).map_err(Error::custom)
    }

    /// Accepts only an address with one recipient: `QUEUE@SITE` or `QUEUE@any`.
    pub(crate) fn one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Recipients>, D::Error> {
        match any(deserializer)? {
            Some(to) if to.are_several() => Err(Error::custom("a call has one reply; name one site, or any")),
            to => Ok(to),
        }
    }
}
