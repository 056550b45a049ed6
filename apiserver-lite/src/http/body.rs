//! Request bodies, read within the size limit and decoded by their media type.

use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use keelson_schema::Dropped;
use serde_json::Value;

use super::response::{JSON, YAML};
use crate::{
    limits,
    status::{Result, Status},
};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// A body that is too large is still read up to here: a client that is cut off while it writes never sees the 413.
const DISCARD_BYTES: usize = 8 * limits::BODY_BYTES;

/// A decoded body, and the keys that it gave twice.
pub(crate) type Decoded = (Value, Vec<Dropped>);

pub(crate) struct Payload {
    pub(crate) media_type: String,
    pub(crate) bytes: Vec<u8>,
}

impl Payload {
    pub(crate) async fn read(headers: &HeaderMap, mut body: Incoming) -> Result<Self> {
        let too_large = || Status::too_large(format!("limit is {}", limits::BODY_BYTES));
        if body.size_hint().lower() > DISCARD_BYTES as u64 {
            return Err(too_large());
        }
        let (mut bytes, mut size) = (Vec::new(), 0);
        while size <= DISCARD_BYTES
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|error| Status::bad_request(format!("cannot read the body: {error}")))?;
            let data = frame.into_data().unwrap_or_default();
            size += data.len();
            if size <= limits::BODY_BYTES {
                bytes.extend_from_slice(&data);
            }
        }
        if size > limits::BODY_BYTES {
            return Err(too_large());
        }
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        Ok(Self { media_type: content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase(), bytes })
    }

    /// The body as a whole object.
    pub(crate) fn decode(&self) -> Result<Decoded> {
        match self.media_type.as_str() {
            JSON | "" => self.json(),
            YAML => self.yaml(),
            PROTOBUF => Ok((keelson_schema::decode_protobuf(&self.bytes)?, Vec::new())),
            _ => Err(Status::unsupported_media_type(&[JSON, YAML, PROTOBUF].join(", "))),
        }
    }

    pub(crate) fn json(&self) -> Result<Decoded> {
        Ok(keelson_schema::decode_json(&self.bytes)?)
    }

    pub(crate) fn yaml(&self) -> Result<Decoded> {
        // Most "YAML" that programs send is JSON, which parses much faster as such.
        if let Ok(decoded) = self.json() {
            return Ok(decoded);
        }
        let documents = keelson_conventions::decode_documents(&self.bytes).map_err(Status::bad_request)?;
        match <[Value; 1]>::try_from(documents) {
            Ok([document]) => Ok((document, Vec::new())),
            Err(documents) => {
                Err(Status::bad_request(format!("the body must be one document, not {}", documents.len())))
            }
        }
    }
}
