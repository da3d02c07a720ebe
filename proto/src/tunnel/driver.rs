//! Moves frames between a tunnel's state and its WebSocket, and watches that the link is alive.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, timeout},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        protocol::{self, CloseFrame, WebSocketConfig, frame::coding::CloseCode},
    },
};

use super::{
    control::Control,
    frame::MESSAGE_MAX,
    mux::{Arrival, Closed, Role},
    stream::{Receiver, Sender, Tunnel},
};

/// Silence is measured in these steps, and a ping goes out on every other one.
const CHECKS_PER_TIMEOUT: u32 = 5;
const GOODBYE_WAIT: Duration = Duration::from_secs(1);
/// Messages read before the driver lets the tasks they woke run.
const READS_PER_TURN: usize = 4;

pub enum Event {
    Stream(Incoming),
    Control(Control),
    Pong,
}

/// A stream that the other end opened.
pub struct Incoming {
    pub opening: Bytes,
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Tunnel {
    /// Runs the tunnel over a connection that has completed its WebSocket handshake, until it ends.
    pub async fn drive<S>(&self, io: S, role: Role, link_timeout: Duration, on_event: impl FnMut(Event)) -> Closed
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let config = WebSocketConfig::default()
            .read_buffer_size(16 << 10)
            .write_buffer_size(0)
            .max_message_size(Some(MESSAGE_MAX))
            .max_frame_size(Some(MESSAGE_MAX));
        let role = if role == Role::Agent { protocol::Role::Client } else { protocol::Role::Server };
        let socket = WebSocketStream::from_raw_socket(Heard { io, heard: false }, role, Some(config)).await;
        let mut driver = Driver { tunnel: self, socket, unsent: VecDeque::new(), unflushed: false, on_event };
        let _closer = CloseOnDrop(self);

        self.ping();
        let step = link_timeout / CHECKS_PER_TIMEOUT;
        let mut check = pin!(sleep(step));
        let (mut checks, mut silent_checks) = (0_u32, 0);
        let why = poll_fn(|context| {
            if let Poll::Ready(why) = driver.poll(context) {
                return Poll::Ready(why);
            }
            loop {
                ready!(check.as_mut().poll(context));
                check.as_mut().reset(Instant::now() + step);
                silent_checks = if std::mem::take(&mut driver.socket.get_mut().heard) { 1 } else { silent_checks + 1 };
                if silent_checks >= CHECKS_PER_TIMEOUT {
                    return Poll::Ready(Closed::Silent(link_timeout));
                }
                checks = checks.wrapping_add(1);
                if checks.is_multiple_of(2) {
                    self.ping();
                }
            }
        })
        .await;

        self.mux.lock().close(why.clone());
        if matches!(why, Closed::Here(_) | Closed::Protocol(_)) {
            // Best effort: the other end may be gone already.
            let _ = timeout(GOODBYE_WAIT, driver.say_goodbye(&why)).await;
        }
        why
    }
}

/// Fails the streams if the driving task is cancelled.
struct CloseOnDrop<'a>(&'a Tunnel);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close("shut down");
    }
}

struct Driver<'a, S, F> {
    tunnel: &'a Tunnel,
    socket: WebSocketStream<Heard<S>>,
    unsent: VecDeque<Bytes>,
    unflushed: bool,
    on_event: F,
}

impl<S: AsyncRead + AsyncWrite + Unpin, F: FnMut(Event)> Driver<'_, S, F> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Closed> {
        if let Err(why) = self.read(context) {
            return Poll::Ready(why);
        }
        if let Poll::Ready(Err(error)) = self.poll_write(context) {
            return Poll::Ready(Closed::Broken(error.to_string()));
        }
        self.tunnel.mux.lock().closed().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    fn read(&mut self, context: &mut Context<'_>) -> Result<(), Closed> {
        let mut arrivals = Vec::new();
        for _ in 0..READS_PER_TURN {
            let message = match self.socket.poll_next_unpin(context) {
                Poll::Pending => return Ok(()),
                Poll::Ready(Some(Ok(Message::Binary(message)))) => message,
                Poll::Ready(Some(Ok(Message::Text(_)))) => return Err(Closed::Protocol("it sent a text message")),
                Poll::Ready(Some(Ok(Message::Close(frame)))) => {
                    let reason = frame.map_or("no reason given".into(), |frame| crate::one_line(&frame.reason, 200));
                    return Err(Closed::ByPeer(reason));
                }
                Poll::Ready(Some(Ok(_))) => continue,
                Poll::Ready(Some(Err(Error::Capacity(_)))) => {
                    return Err(Closed::Protocol("it sent a message over 1 MiB"));
                }
                Poll::Ready(Some(Err(error))) => return Err(Closed::Broken(error.to_string())),
                Poll::Ready(None) => return Err(Closed::Broken("the connection closed".into())),
            };
            self.tunnel.mux.lock().receive(message, &mut arrivals).map_err(Closed::Protocol)?;
            for arrival in arrivals.drain(..) {
                (self.on_event)(match arrival {
                    Arrival::Stream { id, opening } => {
                        let (sender, receiver) = self.tunnel.halves(id);
                        Event::Stream(Incoming { opening, sender, receiver })
                    }
                    Arrival::Control(json) => Event::Control(
                        serde_json::from_slice(&json)
                            .map_err(|_| Closed::Protocol("a control message is malformed"))?,
                    ),
                    Arrival::Pong => Event::Pong,
                });
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    /// Frames pile up in the mux while a write is under way, and the next write takes them all.
    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.tunnel.mux.lock().register_driver(context);
        loop {
            while !self.unsent.is_empty() {
                ready!(self.socket.poll_ready_unpin(context))?;
                self.socket.start_send_unpin(Message::Binary(self.unsent.pop_front().unwrap_or_default()))?;
                self.unflushed = true;
            }
            if self.unflushed {
                ready!(self.socket.poll_flush_unpin(context))?;
                self.unflushed = false;
            }
            self.tunnel.mux.lock().take_messages(&mut self.unsent);
            if self.unsent.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    async fn say_goodbye(&mut self, why: &Closed) -> Result<(), Error> {
        poll_fn(|context| self.poll_write(context)).await?;
        let mut reason = why.to_string();
        // A close frame holds at most 123 bytes of text.
        reason.truncate(reason.floor_char_boundary(120));
        self.socket.close(Some(CloseFrame { code: CloseCode::Away, reason: reason.into() })).await?;
        // Closing a socket with unread input resets it, which can discard what was just sent.
        while self.socket.next().await.transpose()?.is_some() {}
        Ok(())
    }
}

/// Notes any byte that arrives, so that a large message crawling over a slow link counts as a sign of life.
struct Heard<S> {
    io: S,
    heard: bool,
}

impl<S: AsyncRead + Unpin> AsyncRead for Heard<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.io).poll_read(context, buffer);
        self.heard |= polled.is_ready();
        polled
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Heard<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
