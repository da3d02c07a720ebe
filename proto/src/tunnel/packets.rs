//! Typed messages over a stream: a 32-bit length, then that many bytes of postcard.

use std::future::poll_fn;

use bytes::{Buf, BytesMut};
use serde::{Serialize, de::DeserializeOwned};

use super::stream::{Receiver, Sender};
use crate::{Code, Result};

pub struct PacketReader {
    receiver: Receiver,
    buffer: BytesMut,
    packet_bytes_max: usize,
}

impl PacketReader {
    pub fn new(receiver: Receiver, packet_bytes_max: usize) -> PacketReader {
        PacketReader { receiver, buffer: BytesMut::new(), packet_bytes_max }
    }

    /// The next packet, or `None` at the end of the stream. Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(packet) = self.buffered()? {
                return Ok(Some(packet));
            }
            let Some(chunk) = self.receiver.data().await? else { return Ok(None) };
            self.buffer.extend_from_slice(&chunk);
        }
    }

    /// `first`, and then the packets that have already arrived whole.
    pub fn with_buffered<T: DeserializeOwned>(&mut self, first: T) -> impl Iterator<Item = Result<T>> {
        std::iter::once(Ok(first)).chain(std::iter::from_fn(|| self.buffered().transpose()))
    }

    fn buffered<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(len) = self.buffer.first_chunk().map(|len| u32::from_be_bytes(*len) as usize) else { return Ok(None) };
        if len > self.packet_bytes_max {
            return Err(Code::TooLarge.because(format!("a packet of {len} bytes is over the limit")));
        }
        let Some(encoded) = self.buffer.get(4..4 + len) else { return Ok(None) };
        let packet = postcard::from_bytes(encoded)
            .map_err(|error| Code::InvalidRequest.because(format!("a packet is malformed: {error}")))?;
        self.buffer.advance(4 + len);
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
        Ok(Some(packet))
    }
}

/// Queues packets, so that its owner can go on reading while the other end is slow. The owner bounds what it queues.
pub struct PacketWriter {
    sender: Sender,
    buffer: Vec<u8>,
    sent: usize,
}

impl PacketWriter {
    pub fn new(sender: Sender) -> PacketWriter {
        PacketWriter { sender, buffer: Vec::new(), sent: 0 }
    }

    pub fn push(&mut self, packet: &impl Serialize) {
        if self.sent > self.buffer.len() / 2 {
            self.buffer.drain(..std::mem::take(&mut self.sent));
        }
        let start = self.buffer.len();
        self.buffer.extend([0; 4]);
        crate::api::put_binary(&mut self.buffer, packet);
        let len = (self.buffer.len() - start - 4) as u32;
        self.buffer[start..start + 4].copy_from_slice(&len.to_be_bytes());
    }

    pub fn queued_bytes(&self) -> usize {
        self.buffer.len() - self.sent
    }

    /// Safe to cancel.
    pub async fn flush(&mut self) -> Result<()> {
        while self.queued_bytes() > 0 {
            self.sent += poll_fn(|context| self.sender.poll_send(context, &self.buffer[self.sent..], false)).await?;
        }
        (self.buffer, self.sent) = (Vec::new(), 0);
        Ok(())
    }

    pub fn into_sender(self) -> Sender {
        self.sender
    }
}
