//! Reads and writes AMQP's frames (AMQP 1.0, section 2.3).

use bytes::{Buf, BufMut, Bytes, BytesMut};
use fe2o3_amqp_types::definitions::{AmqpError, ConnectionError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::{Result, decode, encode, error, split};
use crate::socket::Output;

/// The largest frame in either direction, in bytes.
pub(super) const LARGEST_FRAME: usize = 64 << 10;

/// The largest frame that every peer must take.
pub(super) const SMALLEST_LIMIT: usize = 512;

const HEADER_BYTES: usize = 8;

/// The layer to which a frame belongs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    Amqp = 0,
    Sasl = 1,
}

pub(super) struct Frame<T> {
    pub(super) channel: u16,
    pub(super) performative: T,
    pub(super) payload: Bytes,
}

/// Takes the next frame from `input`, if all of it has arrived. Empty frames, which are heartbeats, are skipped.
pub(super) fn take<T: DeserializeOwned>(input: &mut BytesMut, layer: Layer) -> Result<Option<Frame<T>>> {
    while let Some(mut header) = input.get(..HEADER_BYTES) {
        let (size, offset) = (header.get_u32() as usize, 4 * usize::from(header.get_u8()));
        let (kind, channel) = (header.get_u8(), header.get_u16());
        if size > LARGEST_FRAME {
            let why = format!("a frame has {size} bytes, and the limit is {LARGEST_FRAME}");
            return Err(error(ConnectionError::FramingError, why));
        } else if !(HEADER_BYTES..=size).contains(&offset) || kind != layer as u8 {
            return Err(error(ConnectionError::FramingError, "a frame's header is malformed"));
        } else if input.len() < size {
            break;
        }
        let body = input.split_to(size).freeze().slice(offset..);
        if !body.is_empty() {
            let (performative, payload) = split(&body)?;
            return Ok(Some(Frame {
                channel,
                performative: decode(performative)?,
                payload: body.slice_ref(payload),
            }));
        }
    }
    Ok(None)
}

/// Writes frames that the peer can take.
pub(super) struct Writer<'a> {
    pub(super) output: &'a mut Output,
    /// The peer's limit on a frame, in bytes.
    pub(super) largest: usize,
}

impl Writer<'_> {
    pub(super) fn send(&mut self, channel: u16, performative: &impl Serialize) -> Result<()> {
        self.send_in(Layer::Amqp, channel, performative, Bytes::new())
    }

    pub(super) fn send_in(
        &mut self,
        layer: Layer,
        channel: u16,
        performative: &impl Serialize,
        payload: Bytes,
    ) -> Result<()> {
        let (start, tail) = (self.output.tail.len(), &mut self.output.tail);
        put_header(layer, channel, tail);
        encode(performative, tail);
        let size = tail.len() - start + payload.len();
        if size > self.largest {
            tail.truncate(start);
            return Err(error(
                AmqpError::FrameSizeTooSmall,
                format!("an answer needs a frame of {size} bytes"),
            ));
        }
        tail[start..][..4].copy_from_slice(&(size as u32).to_be_bytes());
        self.output.append(payload);
        Ok(())
    }

    pub(super) fn heartbeat(&mut self) {
        put_header(Layer::Amqp, 0, &mut self.output.tail);
    }
}

/// Writes the header of an empty frame.
fn put_header(layer: Layer, channel: u16, output: &mut BytesMut) {
    output.put_u32(HEADER_BYTES as u32);
    output.put_slice(&[HEADER_BYTES as u8 / 4, layer as u8]);
    output.put_u16(channel);
}
