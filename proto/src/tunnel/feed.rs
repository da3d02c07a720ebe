//! A feed pushes a queue to an agent: the gateway leases and sends ahead, the agent makes each local request in order
//! and reports how it went.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Name, Span};

/// Deliveries that a gateway leaves unreported on one feed.
pub const IN_FLIGHT_MAX: usize = 2048;
/// It sends no more while this many of their bytes are unreported.
pub const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;
/// The most that a gateway can be set to store for one call or response, with room for its head.
pub const PACKET_BYTES_MAX: usize = 257 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    /// A service's stored calls.
    Calls(Name),
    /// A queue, for a trigger.
    Queue(Name),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeedRequest {
    pub source: Source,
    /// How many local requests the agent makes at once. For a queue, 1 puts all its messages in one lane.
    pub concurrency: u32,
}

/// Identifies one run of a message. A redrive gives a new sequence number, and so a fresh run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub message: [u8; 16],
    pub sequence: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Deliver(Delivery),
    /// The gateway has synced this outcome: the agent may forget it.
    Settled(RunId),
    /// The gateway has taken back a failed delivery: all that it sent ahead behind it has now arrived.
    TakenBack {
        lane: u64,
        sequence: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    Report(Report),
    /// After an `Unreachable`, the gateway sends nothing until this.
    OriginUp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub run: RunId,
    /// Deliveries that share a lane other than 0 are ordered by `after`.
    pub lane: u64,
    /// This delivery waits for those before it in its lane whose sequence number is at most this.
    pub after: u64,
    /// How long the origin has to answer; the agent's own setting if absent.
    pub timeout: Option<Span>,
    /// How much of the response body to report; `None` if only the status matters.
    pub response_bytes_max: Option<u64>,
    /// An encoded request head.
    pub head: Bytes,
    pub body: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub sequence: u64,
    /// How long the local request took, from which the gateway works out how far to send ahead.
    pub took_micros: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Responded(Answer),
    /// No connection could be made, so the origin saw nothing.
    Unreachable(String),
    /// The request may have reached the origin, and no whole response came.
    Failed(String),
    /// Not tried: one before it in its lane must be tried again first, or the agent is stopping.
    Skipped,
}

/// An origin's whole response.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// An encoded response head.
    pub head: Bytes,
    pub body: Bytes,
    /// The body was over the limit, and `body` is empty.
    pub oversized: bool,
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.head.first_chunk().map_or(0, |status| u16::from_be_bytes(*status))
    }
}

/// What a response means for the message that caused it. The agent and the gateway must agree on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Done,
    /// The origin will never take it.
    Refused,
    /// The origin is not ready: try again, at no cost while patience lasts.
    Busy,
    /// Try again, at the cost of an attempt.
    Failed,
}

impl Source {
    pub fn name(&self) -> &Name {
        let (Source::Calls(name) | Source::Queue(name)) = self;
        name
    }

    pub fn verdict(&self, status: u16) -> Verdict {
        match (self, status) {
            (_, 200..=299) => Verdict::Done,
            (_, 429 | 502 | 503) => Verdict::Busy,
            (Source::Calls(_), 300..=499) if status != 408 => Verdict::Refused,
            _ => Verdict::Failed,
        }
    }

    /// Whether the message is finished with, so that those behind it may run.
    pub fn is_final(&self, outcome: &Outcome) -> bool {
        matches!(outcome, Outcome::Responded(answer) if matches!(self.verdict(answer.status()), Verdict::Done | Verdict::Refused))
    }
}
