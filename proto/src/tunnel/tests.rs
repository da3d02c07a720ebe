//! Two ends of a tunnel, or one end and a scripted peer, in virtual time.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, SinkExt};
use http_body_util::BodyExt;
use proptest::prelude::*;
use tokio::{io::DuplexStream, sync::mpsc, task::JoinHandle, time::Instant};
use tokio_tungstenite::{WebSocketStream, tungstenite::protocol};

use super::{frame::kind, head::Opening, mux::Mux, *};
use crate::Code;

const LINK_TIMEOUT: Duration = Duration::from_secs(25);

/// A frame's kind, stream and payload.
type Scripted<'a> = (u8, u32, &'a [u8]);

struct End {
    tunnel: Tunnel,
    incoming: mpsc::Receiver<Incoming>,
    driver: JoinHandle<Closed>,
}

fn start(io: DuplexStream, role: Role) -> End {
    let tunnel = Tunnel::new(role);
    let (arrived, incoming) = mpsc::channel(64);
    let driven = tunnel.clone();
    let driver = tokio::spawn(async move {
        let on_event = |event| {
            if let Event::Stream(stream) = event {
                assert!(arrived.try_send(stream).is_ok());
            }
        };
        driven.drive(io, role, LINK_TIMEOUT, on_event).await
    });
    End { tunnel, incoming, driver }
}

fn pair() -> (End, End) {
    let (near, far) = tokio::io::duplex(64 << 10);
    (start(near, Role::Gateway), start(far, Role::Agent))
}

async fn scripted_agent(frames: &[Scripted<'_>]) -> (End, WebSocketStream<DuplexStream>) {
    let (near, far) = tokio::io::duplex(4 << 20);
    let mut socket = WebSocketStream::from_raw_socket(far, protocol::Role::Client, None).await;
    let mut message = Vec::new();
    for (kind, stream, payload) in frames {
        frame::put(&mut message, *kind, *stream, payload);
    }
    socket.send(message.into()).await.unwrap();
    (start(near, Role::Gateway), socket)
}

#[tokio::test(start_paused = true)]
async fn a_body_far_larger_than_the_window_arrives_whole() {
    let (gateway, mut agent) = pair();
    let body: Bytes = (0..5_000_000_u32).map(|index| (index % 251) as u8).collect();
    let (mut sender, _receiver) = gateway.tunnel.open(b"hello", false).unwrap();
    let sent = body.clone();
    tokio::spawn(async move { sender.send(&sent, true).await });

    let stream = agent.incoming.recv().await.unwrap();
    assert_eq!(stream.opening, "hello");
    assert!(StreamBody::new(stream.receiver).collect().await.unwrap().to_bytes() == body);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_reader_holds_up_only_its_own_stream() {
    let (gateway, mut agent) = pair();
    let (mut stalled, _receiver) = gateway.tunnel.open(b"stalled", false).unwrap();
    let bulk = tokio::spawn(async move { stalled.send(&vec![0; 1 << 20], true).await });
    let _unread = agent.incoming.recv().await.unwrap();
    tokio::time::sleep(LINK_TIMEOUT * 4).await;

    let (_sender, mut receiver) = gateway.tunnel.open(b"small", true).unwrap();
    agent.incoming.recv().await.unwrap().sender.reply(b"answer", true);
    assert_eq!(receiver.reply().await.unwrap(), "answer");
    assert!(!bulk.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_sender_never_looks_like_the_end() {
    let (gateway, mut agent) = pair();
    let (mut sender, _receiver) = gateway.tunnel.open(b"", false).unwrap();
    sender.send(b"half", false).await.unwrap();
    drop(sender);
    let stream = agent.incoming.recv().await.unwrap();
    assert_eq!(StreamBody::new(stream.receiver).collect().await.unwrap_err().code, Code::OutcomeUnknown);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_receiver_stops_the_sender_and_frees_the_stream() {
    let (gateway, mut agent) = pair();
    let halves = gateway.tunnel.open(b"", true).unwrap();
    let mut stream = agent.incoming.recv().await.unwrap();
    assert!(stream.sender.stopped().now_or_never().is_none());
    drop(halves);
    stream.sender.stopped().await;
    drop(stream);
    assert_eq!((gateway.tunnel.mux.lock().stream_count(), agent.tunnel.mux.lock().stream_count()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn silence_is_noticed_within_the_link_timeout() {
    let (gateway, _silent) = scripted_agent(&[]).await;
    let started = Instant::now();
    assert_eq!(gateway.driver.await.unwrap(), Closed::Silent(LINK_TIMEOUT));
    assert!(started.elapsed() <= LINK_TIMEOUT + Duration::from_millis(10));
}

#[tokio::test(start_paused = true)]
async fn the_other_end_learns_why_a_tunnel_closed() {
    let (gateway, agent) = pair();
    gateway.tunnel.close("the token was revoked");
    assert_eq!(agent.driver.await.unwrap(), Closed::ByPeer("the token was revoked".into()));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_breaks_the_rules_is_cut_off_with_the_cause() {
    let flood = vec![0; INITIAL_WINDOW + 1];
    let cases: [(&[Scripted], &str); 5] = [
        (&[(kind::OPEN, 1, b""), (kind::DATA, 1, &flood)], "more than its credit"),
        (&[(kind::OPEN, 2, b"")], "not its to use"),
        (&[(kind::OPEN | kind::END, 1, b""), (kind::DATA, 1, b"late")], "had ended"),
        (&[(kind::PING, 0, b"short")], "8 bytes"),
        (&[(kind::CONTROL, 0, b"{")], "malformed"),
    ];
    for (frames, cause) in cases {
        let (gateway, _peer) = scripted_agent(frames).await;
        let why = gateway.driver.await.unwrap().to_string();
        assert!(why.contains(cause), "{why}");
    }
}

#[tokio::test(start_paused = true)]
async fn frames_and_messages_from_a_newer_peer_are_skipped() {
    let frames: [Scripted; 3] = [(99, 1, b"?"), (kind::CONTROL, 0, br#"{"type":"new"}"#), (kind::OPEN, 1, b"x")];
    let (mut gateway, _peer) = scripted_agent(&frames).await;
    assert_eq!(gateway.incoming.recv().await.unwrap().opening, "x");
}

proptest! {
    #[test]
    fn arbitrary_frames_are_taken_or_refused_without_a_panic(
        frames in prop::collection::vec((0_u8..12, any::<bool>(), 0_u32..6, prop::collection::vec(any::<u8>(), 0..12)), 0..40),
        junk in prop::collection::vec(any::<u8>(), 0..20),
    ) {
        let mut mux = Mux::new(Role::Gateway);
        mux.open(b"", false).unwrap();
        for (kind, end, stream, payload) in frames {
            let mut message = Vec::new();
            frame::put(&mut message, kind | if end { kind::END } else { 0 }, stream, &payload);
            let _ = mux.receive(message.into(), &mut Vec::new());
        }
        let _ = mux.receive(junk.into(), &mut Vec::new());
        prop_assert!(mux.stream_count() <= 5);
    }

    #[test]
    fn a_damaged_head_is_refused_or_still_names_a_path(at in 0_usize..60, byte: u8, cut in 0_usize..60) {
        let mut opening = Opening::call("erp");
        let header = (&http::header::ACCEPT, &http::HeaderValue::from_static("*/*"));
        head::put_request(&mut opening, &http::Method::POST, "/a?b", [header].into_iter());
        let at = at % opening.len();
        opening[at] = byte;
        opening.truncate(cut.max(at));
        if let Ok(Opening::Call { request, .. }) = Opening::decode(opening.into()) {
            prop_assert!(request.uri().authority().is_none());
        }
    }
}
