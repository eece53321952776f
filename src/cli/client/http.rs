//! The connection to a server, and its refusals as errors.

use std::fmt::Write as _;
use std::net::IpAddr;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::TlsConfig;
use ureq::typestate::WithBody;
use ureq::{Agent, Body, Proxy, RequestBuilder};

use crate::cli::arguments::Connection;

/// How often a request is sent to a server that says to try again, a second apart.
const ATTEMPTS: usize = 60;

/// An error reply.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    #[serde(skip)]
    pub status: u16,
    pub message: String,
    pub line: Option<u64>,
}

pub struct Client {
    agent: Agent,
    url: String,
    authorization: Option<String>,
}

impl Client {
    pub fn new(connection: &Connection) -> Result<Self> {
        let url = connection.url.trim_end_matches('/');
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let uri: Uri = url.parse().with_context(|| format!("--url {url} is not a URL"))?;
        let tls = match uri.scheme_str() {
            Some("http") => TlsConfig::default(),
            Some("https") => dovetail_storage::tls::for_ureq(),
            _ => bail!("--url must start with http:// or https://"),
        };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified());
        let config = Agent::config_builder()
            .proxy(if is_local { None } else { Proxy::try_from_env() })
            .tls_config(tls)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .build();
        let authorization = connection.token.as_ref().map(|token| format!("Bearer {token}"));
        Ok(Self { agent: config.new_agent(), url, authorization })
    }

    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> Result<Body> {
        self.check(self.prepare(self.agent.get(format!("{}{path}", self.url)), headers).call())
    }

    /// A request that still needs its body, and then [`Self::check`].
    pub fn post(&self, path: &str, headers: &[(&str, &str)]) -> RequestBuilder<WithBody> {
        self.prepare(self.agent.post(format!("{}{path}", self.url)), headers)
    }

    pub fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(self.get(path, &[])?)
    }

    pub fn call<T: DeserializeOwned>(&self, path: &str, fields: &Value) -> Result<T> {
        parse(self.check(self.post(path, &[]).send_json(fields))?)
    }

    /// Posts `body`, again and again while the server says that it stored nothing and is busy.
    pub fn insist<T: DeserializeOwned>(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<T> {
        let is_busy =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Refusal { status: 429 | 503, .. }));
        let mut attempts = 1;
        loop {
            match self.check(self.post(path, headers).send(body)) {
                Err(error) if is_busy(&error) && attempts < ATTEMPTS => thread::sleep(Duration::from_secs(1)),
                reply => return parse(reply?),
            }
            attempts += 1;
        }
    }

    /// The body of a successful reply. Any other reply becomes a [`Refusal`].
    pub fn check(&self, sent: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        #[derive(Deserialize)]
        struct Document {
            error: Refusal,
        }
        let response =
            sent.with_context(|| format!("no reply from {}; is `dovetail serve` running there?", self.url))?;
        let (status, body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        match parse::<Document>(body) {
            Ok(document) => Err(Refusal { status: status.as_u16(), ..document.error }.into()),
            Err(_) => bail!("{} answered {status}, and not as Dovetail would; check --url", self.url),
        }
    }

    fn prepare<B>(&self, request: RequestBuilder<B>, headers: &[(&str, &str)]) -> RequestBuilder<B> {
        let authorization = self.authorization.as_deref().map(|value| ("Authorization", value));
        let headers = headers.iter().copied().chain(authorization);
        headers.fold(request, |request, (name, value)| request.header(name, value))
    }
}

pub fn parse<T: DeserializeOwned>(body: Body) -> Result<T> {
    let reader = std::io::BufReader::new(body.into_reader());
    serde_json::from_reader(reader).context("cannot read the server's reply")
}

/// Writes a name as one segment of a path.
pub fn segment(name: &str) -> String {
    let mut segment = String::new();
    for byte in name.bytes() {
        if byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-') {
            segment.push(byte.into());
        } else {
            let _ = write!(segment, "%{byte:02X}");
        }
    }
    segment
}
