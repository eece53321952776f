//! What every request passes before its handler: the checks of its origin, token and parameters, and the counters.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::extract::header;
use super::queries::{NOTICE_HEADER, POSITION_HEADER};
use super::{Failure, Reply, Shared, body};
use crate::access::Role;
use crate::access::Tokens;
use crate::service::Service;

/// Routes that are answered past `--max-connections`, since that is when an operator needs them.
const ALWAYS_ANSWERED: [&str; 4] = ["/healthz", "/readyz", "/metrics", "/v1/status"];

pub(super) const ACCESS_TOKEN: &str = "access_token";

/// Marks a request whose connection is past the limit.
#[derive(Clone)]
pub(super) struct Crowded(pub(super) Error);

pub(super) async fn admit(State(service): Shared, request: Request, next: Next) -> Response {
    let started = Instant::now();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let request = body::read_out_if_dropped(request);
    let admitted = match request.extensions().get::<Crowded>() {
        Some(Crowded(refusal)) if !ALWAYS_ANSWERED.contains(&request.uri().path()) => Err(refusal.clone()),
        _ => check_origin(&service.host.options.tokens, request.headers()),
    };
    let response = match admitted {
        Ok(()) => next.run(request).await,
        Err(error) => Failure::from(error).into_response(),
    };
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let (status, took) = (response.status().as_u16(), started.elapsed());
    service.host.counters.count_request(route, status, took);
    tracing::debug!(route, status, seconds = took.as_secs_f64(), "answered a request");
    response
}

/// Lets the given roles and administrators through, and tells the handler which one it has.
pub(super) async fn authorize(
    State((service, allowed)): State<(Arc<Service>, &'static [Role])>,
    mut request: Request,
    next: Next,
) -> Reply {
    let tokens = &service.host.options.tokens;
    let caller = match (
        bearer_token(request.headers())?,
        token_in_url(&request).filter(|_| tokens.jwt_secret.is_some()),
    ) {
        (None, Some(token)) => {
            Some(tokens.caller(Some(&token))?).filter(|caller| caller.signed.is_some()).ok_or_else(|| {
                Error::new(
                    ErrorKind::Unauthenticated,
                    "a URL is kept in many logs, so only a signed token may stand in it",
                )
            })?
        }
        (token, _) => tokens.caller(token)?,
    };
    caller.role.require(allowed)?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// A browser's `EventSource` can set no header.
fn token_in_url(request: &Request) -> Option<String> {
    request.extensions().get::<MatchedPath>().filter(|route| route.as_str().ends_with("/changes"))?;
    let pairs = Query::<Vec<(String, String)>>::try_from_uri(request.uri()).ok()?.0;
    pairs.into_iter().find(|(name, _)| name == ACCESS_TOKEN).map(|(_, token)| token)
}

/// `None` unless pages of other origins may call.
pub(super) fn cors(tokens: &Tokens) -> Option<CorsLayer> {
    let origins = AllowOrigin::list(tokens.cors_origins.iter().filter_map(|origin| origin.parse().ok()));
    let shown = [POSITION_HEADER, NOTICE_HEADER, "retry-after", "etag"].map(HeaderName::from_static);
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([
        Method::GET,
        Method::POST,
        Method::PUT,
        Method::DELETE,
    ]);
    let cors = cors
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(shown)
        .max_age(Duration::from_secs(600));
    (!tokens.cors_origins.is_empty()).then_some(cors)
}

/// A parameter that a route would ignore may be a filter on which its sender relies.
pub(super) async fn refuse_stray_parameters(
    State(with_parameters): State<Arc<HashSet<(Method, String)>>>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Reply {
    if let Err(error) = check_no_parameters(request.uri())
        && !with_parameters.contains(&(request.method().clone(), route.as_str().to_owned()))
    {
        return Err(error.into());
    }
    Ok(next.run(request).await)
}

pub fn check_no_parameters(uri: &Uri) -> Result<()> {
    let Some(pair) = uri.query().unwrap_or_default().split('&').find(|pair| !pair.is_empty()) else {
        return Ok(());
    };
    let name = pair.split_once('=').map_or(pair, |(name, _)| name);
    Err(Error::invalid(format!("{} takes no parameters; remove {name:?} from the URL", uri.path())))
}

pub fn bearer_token(headers: &HeaderMap) -> Result<Option<&str>> {
    let credentials = header(headers, "authorization")?.and_then(|value| value.split_once(' '));
    Ok(credentials.and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())))
}

/// With no tokens, only programs on this machine may call. A web page in the user's browser also
/// connects from this machine, but it shows itself by its `Origin`, or by its own name in `Host`.
///
/// `--allow-anonymous` lets in any `Host`, as a server that others can reach has other names.
pub fn check_origin(tokens: &Tokens, headers: &HeaderMap) -> Result<()> {
    if !tokens.is_empty() {
        return Ok(());
    }
    let refuse = |name: &str, value: &str| {
        let message =
            format!("a server without tokens refuses the foreign {name} {value:?}; set DOVETAIL_ADMIN_TOKEN");
        Err(Error::new(ErrorKind::Forbidden, message))
    };
    let host = header(headers, "host")?;
    if let Some(host) = host
        && !tokens.allow_anonymous
        && !is_loopback(host)
    {
        return refuse("Host", host);
    }
    let is_own = |origin: &str| {
        // One port speaks only one of the two.
        host.is_some() && origin.strip_prefix("http://").or(origin.strip_prefix("https://")) == host
    };
    match header(headers, "origin")? {
        Some(origin) if !is_own(origin) && !tokens.cors_origins.iter().any(|named| named == origin) => {
            refuse("Origin", origin)
        }
        _ => Ok(()),
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(host: &str, origin: Option<&str>) -> bool {
        let mut headers = HeaderMap::new();
        headers.insert("host", host.parse().unwrap());
        if let Some(origin) = origin {
            headers.insert("origin", origin.parse().unwrap());
        }
        check_origin(&Tokens::default(), &headers).is_ok()
    }

    #[test]
    fn only_a_loopback_host_and_its_own_origin_are_local() {
        assert!(admitted("127.0.0.1:7878", None));
        assert!(admitted("[::1]:7878", None));
        assert!(admitted("localhost:7878", Some("http://localhost:7878")));
        assert!(!admitted("localhost.example:7878", None));
        assert!(!admitted("localhost:7878", Some("http://localhost:3000")));
        assert!(!admitted("localhost:7878", Some("null")));
    }
}
