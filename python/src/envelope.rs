//! The recipients and options of a send.

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use waypost_mcl::{Ack, Defaults, Due, Event, Options, Recipients, ReplyTo, Sending};

use crate::error::Error;
use crate::event::{EventFields, fields};
use crate::runtime::lock;
use crate::values::{apply_options, duration, name, names, parse, time};

#[pyclass(module = "waypost._native", frozen)]
pub(crate) struct Envelope {
    pub(crate) to: Recipients,
    options: Options,
    headers: Vec<(String, String)>,
    event_time: Option<SystemTime>,
    dedup_id: Option<String>,
    ack: Ack,
    timeout: Option<Duration>,
    /// The agent's notices about the send, if the application has asked for them.
    notices: Option<Arc<Mutex<Vec<EventFields>>>>,
}

#[pymethods]
impl Envelope {
    /// `verb` is `send`, `call`, `publish` or `clear`.
    #[new]
    fn new(verb: &str, to: &str, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let is_topic = matches!(verb, "publish" | "clear");
        let mut envelope = Self::to(if is_topic { Recipients::Subscribers(parse(to)?) } else { parse(to)? });
        envelope.options.reply_to = (verb == "call").then_some(ReplyTo::Caller);
        envelope.options.clear = verb == "clear";
        apply_options(envelope, options, |mut envelope, option, value| {
            Ok(envelope.set(option, value)?.then_some(envelope))
        })
    }

    /// Returns the notices that have come since the last call.
    fn take_notices(&self) -> Vec<EventFields> {
        self.notices.as_ref().map(|notices| mem::take(&mut *lock(notices))).unwrap_or_default()
    }
}

impl Envelope {
    fn to(to: Recipients) -> Self {
        let (options, headers, event_time, dedup_id, ack, timeout, notices) = Default::default();
        Self { to, options, headers, event_time, dedup_id, ack, timeout, notices }
    }

    /// Sets an option, and returns whether there is one of this name.
    fn set(&mut self, option: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let options = &mut self.options;
        match option {
            "delay" | "at" if options.due.is_some() => {
                return Err(Error::invalid("give either delay or at, and not both").into());
            }
            "delay" => options.due = Some(Due::After(duration(value)?)),
            "at" => {
                options.due =
                    Some(Due::At(time(value)?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
            }
            "order_key" => options.order_key = Some(value.extract()?),
            "reply_to" => options.reply_to = Some(ReplyTo::Queue(name(value)?)),
            "retain" => options.retain = value.extract()?,
            "supersede" => options.supersede = value.extract()?,
            "headers" => self.headers = value.cast::<PyMapping>()?.items()?.extract()?,
            "event_time" => self.event_time = Some(time(value)?),
            "dedup_id" => self.dedup_id = Some(value.extract()?),
            "ack" => self.ack = parse(value.extract()?)?,
            "timeout" => self.timeout = Some(duration(value)?),
            "on_notice" => self.notices = Some(Arc::default()),
            _ => return set_with_default(options, option, value),
        }
        Ok(true)
    }

    pub(crate) fn apply<What>(&self, sending: Sending<What>) -> Sending<What> {
        let sending = sending
            .options(self.options.clone())
            .event_time(self.event_time)
            .ack(self.ack)
            .timeout(self.timeout);
        let sending = self.headers.iter().fold(sending, |sending, (name, value)| sending.header(name, value));
        let sending = self.dedup_id.iter().fold(sending, Sending::dedup_id);
        self.notices.iter().cloned().fold(sending, |sending, notices| {
            sending.on_notice(move |notice| lock(&notices).push(fields(&Event::Notice(notice.clone()))))
        })
    }
}

/// Sets one of the options for which a client can have defaults, and returns whether `option` is one of them.
fn set_with_default(options: &mut Options, option: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    match option {
        "priority" => options.priority = Some(name(value)?),
        "qos" => options.qos = Some(name(value)?),
        "ttl" => options.ttl = Some(duration(value)?),
        "strict" => options.strict = value.extract()?,
        "via" => options.route.via = names(value)?,
        "avoid" => options.route.avoid = names(value)?,
        "max_hops" => options.route.max_hops = Some(value.extract()?),
        _ => return Ok(false),
    }
    Ok(true)
}

pub(crate) fn defaults(pattern: &str, given: &Bound<'_, PyDict>) -> PyResult<Defaults> {
    let options = apply_options(Options::default(), given, |mut options, option, value| {
        Ok(set_with_default(&mut options, option, value)?.then_some(options))
    })?;
    Ok(Defaults::to(pattern).options(options))
}
