//! HTTP bodies and raw connections over a stream.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http_body::{Body, Frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    head,
    stream::{Receiver, Sender},
};
use crate::{Code, Problem, Result, headers};

/// The incoming direction of a stream, as an HTTP body.
pub struct StreamBody {
    /// Let go at the end, so that a finished stream does not wait for its body to be dropped.
    receiver: Option<Receiver>,
}

impl StreamBody {
    pub fn new(receiver: Receiver) -> StreamBody {
        StreamBody { receiver: (!receiver.is_spent()).then_some(receiver) }
    }
}

impl Body for StreamBody {
    type Data = Bytes;
    type Error = Problem;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Some(receiver) = &mut self.receiver else { return Poll::Ready(None) };
        let (frame, last) = match ready!(receiver.poll_data(context))? {
            Some((chunk, last)) => (Some(Frame::data(chunk)), last),
            None => (receiver.take_trailers().map(head::decode_headers).transpose()?.map(Frame::trailers), true),
        };
        if last {
            self.receiver = None;
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.receiver.is_none()
    }
}

/// Sends a body and its trailers, as a future that may be polled for a while, put aside, and finished elsewhere.
///
/// It ends without an error as soon as the other end stops reading, even while the body is idle. If the body itself
/// fails, the stream is reset and that error returned.
pub struct Upload<B> {
    pub sender: Sender,
    pub body: B,
    unsent: Bytes,
    done: bool,
}

impl<B: Body<Data = Bytes, Error = Problem> + Unpin> Upload<B> {
    /// If the body is empty, the stream must have been ended already.
    pub fn new(sender: Sender, body: B) -> Upload<B> {
        Upload { done: body.is_end_stream(), sender, body, unsent: Bytes::new() }
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    fn take(&mut self, frame: Option<Result<Frame<Bytes>>>) -> Result<()> {
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(chunk))) => {
                self.unsent = chunk;
                return Ok(());
            }
            Some(Ok(Err(frame))) => {
                let trailers = frame.into_trailers().unwrap_or_default();
                let honest =
                    trailers.iter().filter(|(name, _)| !headers::is_reserved(name) && !headers::is_forwarding(name));
                let mut encoded = Vec::new();
                head::put_headers(&mut encoded, honest);
                self.sender.finish_with_trailers(&encoded);
            }
            Some(Err(problem)) => {
                self.sender.reset(&Code::OutcomeUnknown.because(&problem.detail));
                self.done = true;
                return Err(problem);
            }
            None => self.sender.finish(),
        }
        self.done = true;
        Ok(())
    }
}

impl<B: Body<Data = Bytes, Error = Problem> + Unpin> Future for Upload<B> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let this = &mut *self;
        while !this.done {
            if !this.unsent.is_empty() {
                let last = this.body.is_end_stream();
                let sent = ready!(this.sender.poll_send(context, &this.unsent, last));
                this.unsent.advance(*sent.as_ref().unwrap_or(&0));
                this.done = sent.is_err() || (last && this.unsent.is_empty());
            } else if let Poll::Ready(frame) = Pin::new(&mut this.body).poll_frame(context) {
                this.take(frame)?;
            } else {
                ready!(this.sender.poll_stopped(context));
                this.done = true;
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// Joins a connection to a stream until both directions have ended. Either may end first (half-close).
pub async fn splice(io: impl AsyncRead + AsyncWrite, mut sender: Sender, mut receiver: Receiver) -> Result<()> {
    const IDLE_READ_BYTES: usize = 4 << 10;
    const BULK_READ_BYTES: usize = 128 << 10;
    let broken = |error: std::io::Error| Code::OutcomeUnknown.because(format!("the connection failed: {error}"));
    let (mut reader, mut writer) = tokio::io::split(io);
    let outward = async {
        let mut buffer = BytesMut::with_capacity(IDLE_READ_BYTES);
        loop {
            tokio::select! {
                biased;
                read = reader.read_buf(&mut buffer) => read.map_err(broken)?,
                // What is still on its way here must be delivered, so this alone does not end the connection.
                () = sender.stopped() => return Ok(()),
            };
            if buffer.is_empty() {
                sender.finish();
                return Ok(());
            }
            if sender.send(&buffer, false).await.is_err() {
                return Ok(());
            }
            if buffer.len() == buffer.capacity() && buffer.len() < BULK_READ_BYTES {
                buffer = BytesMut::with_capacity(buffer.len() * 4);
            }
            buffer.clear();
        }
    };
    let inward = async {
        while let Some(chunk) = receiver.data().await? {
            writer.write_all(&chunk).await.map_err(broken)?;
            writer.flush().await.map_err(broken)?;
        }
        writer.shutdown().await.map_err(broken)
    };
    tokio::try_join!(outward, inward).map(|_| ())
}
