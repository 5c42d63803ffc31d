//! Refuses a gRPC message by its stated length, before any of it is buffered.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use gpud_proto::units::format_bytes;
use gpud_proto::{Code, Fault};
use http_body::Frame;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Bytes, http};

use crate::access::call::Call;

const MOST_REQUEST_BYTES: usize = 4 << 20;
pub const MOST_PIECE_BYTES: usize = (64 << 20) + 4096;
/// A flag for compression, and then the length.
const HEADER_BYTES: usize = 5;

struct Metered {
    body: Body,
    call: Arc<Call>,
    is_upload: bool,
    header: Vec<u8>,
    /// How much of the present message is still to come.
    left: usize,
}

pub fn metered(request: http::Request<Body>, call: Arc<Call>) -> http::Request<Body> {
    let is_upload = request.uri().path().ends_with("/UploadHandle");
    request.map(|body| Body::new(Metered { body, call, is_upload, header: Vec::new(), left: 0 }))
}

impl Metered {
    fn count(&mut self, mut data: &[u8]) -> Result<(), Fault> {
        loop {
            let skipped = self.left.min(data.len());
            self.left -= skipped;
            let Some((&byte, rest)) = data[skipped..].split_first() else { return Ok(()) };
            data = rest;
            self.header.push(byte);
            if let Ok([_, length @ ..]) = <[u8; HEADER_BYTES]>::try_from(&self.header[..]) {
                let length = u32::from_be_bytes(length);
                self.left = length as usize;
                self.header.clear();
                let most = if self.is_upload { MOST_PIECE_BYTES } else { MOST_REQUEST_BYTES };
                if self.left > most {
                    let [length, most] = [self.left, most].map(|n| format_bytes(n as u64));
                    let message = format!("a message of {length} is too large: the most is {most}");
                    let hint = "send data as a handle, in pieces of about 1 MiB";
                    return Err(Fault::new(Code::OutOfRange, message, hint));
                }
                // An upload's piece is freed before the next is read. Any other request stays in
                // memory.
                if self.is_upload {
                    self.call.forget_request();
                }
                self.call.receive(length)?;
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
            let frame = frame?;
            frame.data_ref().map_or(Ok(()), |data| self.count(data))?;
            Ok(frame)
        }))
    }
}
