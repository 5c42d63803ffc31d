//! Counts a reply against its user for as long as it waits to be read.
//!
//! HTTP/2 queues whatever it is given, and never says when that has been sent. But it drops the
//! bytes then, so the permits are attached to the bytes and are released with them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http_body::Frame;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::header::CONTENT_TYPE;
use tonic::codegen::http::{HeaderValue, Response};

use crate::access::call::Call;

/// The limit on calls bounds replies up to this size, so they are never refused.
const SMALL_BYTES: usize = 16 << 10;

struct BytesHolding<T>(Bytes, T);

impl<T> AsRef<[u8]> for BytesHolding<T> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Keeps `held` until the reply's headers have been sent. An error reply has nothing but headers.
pub fn holding(mut reply: Response<Body>, held: impl Send + 'static) -> Response<Body> {
    let text = Bytes::from_owner(BytesHolding(Bytes::from_static(b"application/grpc"), held));
    if let Ok(mut value) = HeaderValue::from_maybe_shared(text) {
        // Header compression would otherwise keep it.
        value.set_sensitive(true);
        reply.headers_mut().insert(CONTENT_TYPE, value);
    }
    reply
}

pub fn metered(reply: Response<Body>, call: Arc<Call>) -> Response<Body> {
    holding(reply, call.clone()).map(|body| Body::new(Metered { body, call, is_first: true }))
}

struct Metered {
    body: Body,
    call: Arc<Call>,
    /// Only the first frame is counted. Later ones wait for the reader, and streams have their own
    /// limit.
    is_first: bool,
}

impl Metered {
    fn count(&mut self, data: Bytes) -> Frame<Bytes> {
        let counts = std::mem::take(&mut self.is_first) && data.len() > SMALL_BYTES;
        match counts.then(|| self.call.reply(data.len())).transpose() {
            Ok(permit) => {
                Frame::data(Bytes::from_owner(BytesHolding(data, (permit, self.call.clone()))))
            }
            Err(fault) => {
                self.body = Body::empty();
                let refusal = holding(Status::from(fault).into_http(), self.call.clone());
                Frame::trailers(refusal.into_parts().0.headers)
            }
        }
    }
}

impl http_body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| {
            Ok(frame?.into_data().map_or_else(|trailers| trailers, |data| self.count(data)))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
