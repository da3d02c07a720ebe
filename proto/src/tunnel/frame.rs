//! A frame is 8 bytes (kind, 24-bit payload length, stream id; big-endian) and its payload.

use bytes::{Buf, BufMut, Bytes};

pub const HEADER_LEN: usize = 8;
/// Leaves room for the largest head that a gateway can be set to accept.
pub const PAYLOAD_MAX: usize = 512 << 10;
/// A WebSocket message holds whole frames only.
pub const MESSAGE_MAX: usize = 1 << 20;

pub mod kind {
    pub const OPEN: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const DATA: u8 = 3;
    pub const TRAILERS: u8 = 4;
    pub const RESET: u8 = 5;
    pub const STOP: u8 = 6;
    pub const CREDIT: u8 = 7;
    pub const PING: u8 = 8;
    pub const PONG: u8 = 9;
    pub const CONTROL: u8 = 10;
    /// Added to a kind: the sender has nothing more for this stream.
    pub const END: u8 = 0x80;
}

pub struct Frame {
    pub kind: u8,
    pub end: bool,
    pub stream: u32,
    pub payload: Bytes,
}

impl Frame {
    /// Takes the next frame off the front of a WebSocket message.
    pub fn take(message: &mut Bytes) -> Result<Frame, &'static str> {
        if message.len() < HEADER_LEN {
            return Err("a frame header is cut short");
        }
        let (kind, len, stream) = (message.get_u8(), message.get_uint(3) as usize, message.get_u32());
        if len > message.len() {
            return Err("a frame is longer than its message");
        }
        Ok(Frame { kind: kind & !kind::END, end: kind & kind::END != 0, stream, payload: message.split_to(len) })
    }
}

pub fn put(out: &mut Vec<u8>, kind: u8, stream: u32, payload: &[u8]) {
    out.reserve(HEADER_LEN + payload.len());
    out.put_u32(u32::from(kind) << 24 | payload.len() as u32);
    out.put_u32(stream);
    out.put_slice(payload);
}
