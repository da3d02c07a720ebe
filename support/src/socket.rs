use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use anyhow::Context as _;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpSocket, TcpStream},
};

/// rustls asks for 4 KiB at a time, which would be a system call for every quarter of a record.
const READ_AHEAD_BYTES: usize = 128 << 10;

const GATHER_BYTES_MAX: usize = 4 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub type BoxIo = Box<dyn Io>;

/// `purpose` names the setting, for the error.
pub fn bind(address: SocketAddr, purpose: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this option would let another process take over the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        // Accepted sockets inherit these, which saves each new connection its own system calls.
        tune(&SockRef::from(&socket))?;
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address} ({purpose})"))
}

/// The next connection. Running out of descriptors is waited out, since connections that end free them.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

pub(crate) fn tune(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    #[cfg(target_os = "linux")]
    {
        // What waits in the kernel cannot be reordered, so a small call would queue behind all of it.
        socket.set_tcp_notsent_lowat(256 << 10)?;
        socket.set_tcp_user_timeout(Some(Duration::from_secs(600)))?;
    }
    Ok(())
}

/// A TCP connection that spares system calls. It holds no buffer when idle.
pub struct Socket {
    stream: TcpStream,
    ahead: Vec<u8>,
    taken: usize,
    streaming: bool,
    under_tls: bool,
}

impl Socket {
    pub fn plain(stream: TcpStream) -> Socket {
        Socket { stream, ahead: Vec::new(), taken: 0, streaming: false, under_tls: false }
    }

    /// Reads ahead while data is streaming in.
    pub fn under_tls(stream: TcpStream) -> Socket {
        Socket { under_tls: true, ..Socket::plain(stream) }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Socket { stream, ahead, taken, streaming, under_tls } = self.get_mut();
        if *taken == ahead.len() {
            if !*streaming {
                *ahead = Vec::new();
                *taken = 0;
                ready!(Pin::new(stream).poll_read(context, buffer))?;
                *streaming = *under_tls && buffer.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            ahead.clear();
            ahead.reserve(READ_AHEAD_BYTES);
            *taken = 0;
            let read = std::pin::pin!(stream.read_buf(ahead)).poll(context);
            *streaming = ahead.len() == ahead.capacity();
            if read.is_pending() {
                *ahead = Vec::new();
            }
            ready!(read)?;
        }
        let len = buffer.remaining().min(ahead.len() - *taken);
        buffer.put_slice(&ahead[*taken..*taken + len]);
        *taken += len;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    /// `send` skips the file layer that `writev` goes through, which is worth more than copying a small message.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len: usize = data.iter().map(|piece| piece.len()).sum();
        match data {
            [only] => self.poll_write(context, only),
            _ if len <= GATHER_BYTES_MAX => {
                let mut whole = Vec::with_capacity(len);
                data.iter().for_each(|piece| whole.extend_from_slice(piece));
                self.poll_write(context, &whole)
            }
            _ => Pin::new(&mut self.get_mut().stream).poll_write_vectored(context, data),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
