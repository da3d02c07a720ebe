//! Choosing an agent for a live call, and moving on to the next for as long as the origin has seen nothing.

use std::sync::Arc;

use postern_proto::{Code, Result, Span};
use postern_support::relay::Exchange;

use super::{replay::Replayable, store::Why};
use crate::services::{Offer, Service};

/// A call that no origin has seen, with its body whole.
pub struct Undelivered {
    pub body: Replayable,
    pub why: Why,
}

type Answered = (Exchange<Replayable>, http::Response<()>);

pub async fn send(
    service: &Service,
    opening: &[u8],
    mut body: Replayable,
    upgrades: bool,
    timeout: Span,
) -> Result<Result<Answered, Undelivered>> {
    let (mut tried, mut why, mut overload) = (Vec::new(), Why::NoAgent, None);
    while let Some(offer) = choose(service, &tried) {
        if !offer.link.is_in_doubt() || Box::pin(offer.link.proves_alive()).await {
            match Exchange::open(&offer.link.tunnel, opening, body, upgrades) {
                Err((problem, unsent)) => {
                    overload = Some(problem).filter(|problem| problem.code != Code::ServiceOffline).or(overload);
                    body = unsent;
                }
                Ok(mut exchange) => match exchange.head(timeout).await {
                    Ok(head) => return Ok(Ok((exchange, head))),
                    Err(problem) if problem.code == Code::OriginUnreachable => {
                        (body, why) = (exchange.into_body().rewind().ok_or(problem)?, Why::OriginDown);
                    }
                    Err(problem) => return Err(problem),
                },
            }
        }
        tried.push(offer);
    }
    overload.map_or(Ok(Err(Undelivered { body, why })), Err)
}

/// The least busy of those that are known to be alive and to have their origin. The rest are tried last, since an origin
/// may have come up a moment ago.
fn choose(service: &Service, tried: &[Arc<Offer>]) -> Option<Arc<Offer>> {
    let offers = service.offers.read();
    let mut untried =
        offers.iter().filter(|offer| !offer.link.is_draining() && !tried.iter().any(|other| Arc::ptr_eq(other, offer)));
    if offers.len() == 1 {
        return untried.next().cloned();
    }
    let rank = |offer: &&Arc<Offer>| {
        (
            offer.link.is_in_doubt(),
            offer.origin_error.lock().is_some(),
            offer.link.tunnel.calls_in_progress(),
            fastrand::u8(..),
        )
    };
    untried.min_by_key(rank).cloned()
}
