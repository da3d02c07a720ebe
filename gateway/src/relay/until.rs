//! Ends a caller's open streams when its token expires or is revoked.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as HttpBody, Frame};
use postern_proto::{Problem, Result};
use postern_support::{Body, Response, relay::Upgrade};

use crate::auth::Principal;

pub fn token_ends(
    principal: Option<Arc<Principal>>,
    upgrade: Option<Upgrade>,
    respond: impl FnOnce(Option<Upgrade>) -> Result<Response>,
) -> Result<Response> {
    let Some(principal) = principal else { return respond(upgrade) };
    let response = respond(upgrade.map(|upgrade| {
        let principal = principal.clone();
        upgrade.until(async move { drop(principal.ended().await) })
    }))?;
    Ok(response.map(|body| WhileValid { body, principal, has_begun: false, ended: None }.boxed_unsync()))
}

struct WhileValid {
    body: Body,
    principal: Arc<Principal>,
    has_begun: bool,
    /// Set up only once the body has had to wait, which a small response never does.
    ended: Option<Pin<Box<dyn Future<Output = Problem> + Send>>>,
}

impl HttpBody for WhileValid {
    type Data = Bytes;
    type Error = Problem;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        let WhileValid { body, principal, has_begun, ended } = self.get_mut();
        // The token was checked on arrival, which does for a response that is over in one piece.
        if std::mem::replace(has_begun, true) {
            principal.check()?;
        }
        let polled = Pin::new(body).poll_frame(context);
        if polled.is_ready() {
            return polled;
        }
        let ended = ended.get_or_insert_with(|| {
            let principal = principal.clone();
            Box::pin(async move { principal.ended().await })
        });
        ended.as_mut().poll(context).map(|problem| Some(Err(problem)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
