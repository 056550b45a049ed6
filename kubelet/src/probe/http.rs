//! HTTP checks.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::HTTPGetAction;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::handler::{Check, OUTPUT_LIMIT, authority, connect, drive};

const MOST_REDIRECTS: usize = 10;
const UNSAFE_IN_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Debug)]
pub(crate) struct Get {
    url: Uri,
    headers: HeaderMap,
    purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Probe,
    /// A hook has been delivered once there is an answer, whatever its status.
    Hook,
}

struct Answer {
    status: StatusCode,
    location: Option<String>,
}

impl Get {
    pub(super) fn new(action: &HTTPGetAction, host: &str, port: u16, purpose: Purpose) -> Result<Self, String> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let path = action.path.as_deref().unwrap_or_default();
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), UNSAFE_IN_PATH);
        let url = format!("{scheme}://{}/{path}", authority(host, port));
        let url = url.parse().map_err(|error| format!("invalid URL {url:?}: {error}"))?;
        let mut headers = HeaderMap::new();
        for header in action.http_headers.iter().flatten() {
            let parsed = HeaderName::try_from(&header.name).ok().zip(HeaderValue::try_from(&header.value).ok());
            let (name, value) = parsed.ok_or_else(|| format!("invalid value for the header {:?}", header.name))?;
            headers.append(name, value);
        }
        let agent = if purpose == Purpose::Probe { "kube-probe/1.34" } else { "kube-lifecycle/1.34" };
        for (name, default) in [(USER_AGENT, agent), (ACCEPT, "*/*"), (CONNECTION, "close")] {
            // An empty value is how a probe asks for no such header.
            if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
                headers.remove(name);
            }
        }
        Ok(Self { url, headers, purpose })
    }

    /// Redirects are followed on the same host only.
    pub(super) async fn check(&self) -> Check {
        let mut url = self.url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let answer = match self.fetch(&url).await {
                Ok(answer) => answer,
                Err(error) => return Check::Failed(format!("Get \"{url}\": {error}")),
            };
            match answer.status.as_u16() {
                200..300 => return Check::Passed,
                300..400 => match answer.location.as_deref().and_then(|location| resolve(&url, location)) {
                    Some(next) if next.host() == self.url.host() => url = next,
                    _ => return Check::Warned("Probe terminated redirects".into()),
                },
                _ if self.purpose == Purpose::Hook => return Check::Passed,
                code => return Check::Failed(format!("HTTP probe failed with statuscode: {code}")),
            }
        }
        Check::Failed(format!("Get \"{url}\": stopped after {MOST_REDIRECTS} redirects"))
    }

    async fn fetch(&self, url: &Uri) -> Result<Answer, String> {
        let secure = url.scheme_str() == Some("https");
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let stream = connect(host, url.port_u16().unwrap_or(if secure { 443 } else { 80 })).await?;
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        *request.headers_mut() = self.headers.clone();
        if let Some(authority) = url.authority().and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
            request.headers_mut().entry(HOST).or_insert(authority);
        }
        let stream: Box<dyn Stream> = if secure {
            let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
            let connector = TlsConnector::from(TRUSTING.clone().ok_or("no version of TLS is available")?);
            Box::new(connector.connect(name, stream).await.map_err(|error| error.to_string())?)
        } else {
            Box::new(stream)
        };
        exchange(stream, request).await.map_err(|error| error.to_string())
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn exchange(stream: Box<dyn Stream>, request: Request<Empty<Bytes>>) -> hyper::Result<Answer> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    drive(connection, async move {
        let (head, mut body) = sender.send_request(request).await?.into_parts();
        // Reading a short body to its end spares the server a broken pipe.
        let mut read = 0;
        while read < OUTPUT_LIMIT
            && let Some(frame) = body.frame().await
        {
            read += frame?.data_ref().map_or(0, Bytes::len);
        }
        let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok()).map(str::to_owned);
        Ok(Answer { status: head.status, location })
    })
    .await
}

/// Where a `Location` header leads from `base`.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let absolute = if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0)
    };
    absolute.parse().ok()
}

/// A probe asks whether a server answers, not who it is: Kubernetes specifies that no certificate is checked.
static TRUSTING: LazyLock<Option<Arc<ClientConfig>>> = LazyLock::new(|| {
    Some(Arc::new(keelson_tls::client(keelson_tls::KeyHolder::new(Vec::new())).ok()?.with_no_client_auth()))
});

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Checks a loopback server that gives these answers in turn, and returns the requests that it saw.
    async fn check(action: serde_json::Value, answers: &'static [&str]) -> (Check, Vec<String>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let get = Get::new(&serde_json::from_value(action).unwrap(), "127.0.0.1", port, Purpose::Probe).unwrap();
        let serve = async {
            let mut requests = Vec::new();
            for answer in answers {
                let (mut stream, _) = listener.accept().await.unwrap();
                let mut request = [0; 1024];
                let length = stream.read(&mut request).await.unwrap();
                requests.push(String::from_utf8_lossy(&request[..length]).into_owned());
                stream.write_all(format!("HTTP/1.0 {answer}\r\n\r\n").as_bytes()).await.unwrap();
            }
            requests
        };
        tokio::join!(get.check(), serve)
    }

    #[tokio::test]
    async fn a_redirect_on_the_same_host_is_followed_to_its_status() {
        let action = serde_json::json!({"port": 1, "path": "a/b c?x=1"});
        let (result, requests) = check(action, &["302 Found\r\nLocation: next", "503 Busy"]).await;
        assert_eq!(result, Check::Failed("HTTP probe failed with statuscode: 503".into()));
        assert!(
            requests[0].starts_with("GET /a/b%20c?x=1 ") && requests[1].starts_with("GET /a/next "),
            "{requests:?}"
        );
    }

    #[tokio::test]
    async fn a_redirect_to_another_host_passes_with_a_warning() {
        let (result, _) = check(serde_json::json!({"port": 1}), &["302 Found\r\nLocation: http://127.0.0.2:1/"]).await;
        assert!(matches!(result, Check::Warned(_)));
    }

    #[tokio::test]
    async fn headers_replace_or_remove_the_defaults() {
        let headers = serde_json::json!([{"name": "host", "value": "app"}, {"name": "Accept", "value": ""}]);
        let (result, requests) = check(serde_json::json!({"port": 1, "httpHeaders": headers}), &["200 OK"]).await;
        assert_eq!(result, Check::Passed);
        assert!(requests[0].contains("Host: app\r\n") && !requests[0].contains("Accept"), "{requests:?}");
    }

    #[test]
    fn a_header_cannot_carry_a_line_break() {
        let action = serde_json::json!({"port": 1, "httpHeaders": [{"name": "A", "value": "1\r\nB: 2"}]});
        assert!(Get::new(&serde_json::from_value(action).unwrap(), "127.0.0.1", 1, Purpose::Probe).is_err());
    }
}
