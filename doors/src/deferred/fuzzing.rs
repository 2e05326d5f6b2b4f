//! The entry point for fuzzing deferred HTTP's request and response heads, which come from other sites.

use waypost_mcl::Content;

use super::head::{RequestHead, read_response, write_response};

/// Returns whether `content` has a valid request head or response head.
pub fn head(content: &Content) -> bool {
    let request = RequestHead::read(content).map(|head| head.write());
    let response = read_response(content).map(|(status, headers)| write_response(status, &headers));
    request.or(response).is_some()
}
