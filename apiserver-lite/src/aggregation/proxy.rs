//! Passing a request on to the server that an APIService names.

use anyhow::{Context, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Version};
use http_body_util::BodyExt;
use keelson_resources::User;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use super::Extension;
use crate::{
    connect::Relay,
    http::{Request, response::Response},
    limits,
    status::{Result, Status},
    store::Store,
};

const PREFIX: &str = "x-remote-";
const NOT_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

impl Extension {
    /// The request has been authorized, and its credentials taken out.
    pub(crate) async fn forward(&self, store: &Store, user: &User, request: Request) -> Result<Response> {
        let unavailable =
            |why: &str| Status::unavailable(format!("service unavailable: APIService {}: {why}", self.name));
        if let Some(why) = &self.outage {
            return Err(unavailable(why));
        }
        let _place = self.remote.take_place(&self.name)?;
        let mut request = request.map(BodyExt::boxed_unsync);
        let relay = Relay::begin(&mut request);
        *request.version_mut() = Version::HTTP_11;
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        vouch(user, request.headers_mut()).map_err(|cause| Status::bad_request(format!("{cause:#}")))?;
        let sent = Box::pin(self.remote.send(store, request));
        match timeout(limits::REQUEST_TIME, sent).await {
            Ok(Ok(response)) => Ok(relay.finish(response)),
            Ok(Err(cause)) => Err(unavailable(&format!("{cause:#}"))),
            Err(_) => Err(Status::timeout(format!("APIService {} did not answer in time", self.name))),
        }
    }
}

/// Names the user in the headers, in place of any that the client made up.
pub(super) fn vouch(user: &User, headers: &mut HeaderMap) -> anyhow::Result<()> {
    let forged: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with(PREFIX)).cloned().collect();
    forged.iter().for_each(|name| drop(headers.remove(name)));
    let mut add = |part: &str, text: &str| -> anyhow::Result<()> {
        // The receiver would trim it, and so see somebody else.
        ensure!(text.trim() == text, "the user's {part} {text:?} begins or ends with a space");
        let value = HeaderValue::from_bytes(text.as_bytes()).with_context(|| format!("the user's {part} {text:?}"))?;
        headers.try_append(HeaderName::try_from(format!("{PREFIX}{part}"))?, value)?;
        Ok(())
    };
    add("user", &user.name)?;
    if !user.uid.is_empty() {
        add("uid", &user.uid)?;
    }
    user.groups.iter().try_for_each(|group| add("group", group))?;
    for (key, values) in &user.extra {
        let part = format!("extra-{}", utf8_percent_encode(key, NOT_IN_NAMES));
        values.iter().try_for_each(|value| add(&part, value))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authn::Identity;

    #[test]
    fn a_name_that_a_header_would_change_is_not_passed_on() {
        for group in ["system:masters ", "staff\r\nX-Remote-Group: system:masters"] {
            assert!(vouch(&User::authenticated("ann", [group]), &mut HeaderMap::new()).is_err(), "{group:?}");
        }
    }
}
