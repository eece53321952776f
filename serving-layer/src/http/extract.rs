//! Extractors that refuse a request in the API's own error form.

use std::sync::Arc;

use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use dovetail_shared_logic::{Error, Result};
use serde::de::DeserializeOwned;

use super::{Failure, Reply, body};
use crate::service::Service;

/// Room for the longest SQL that can be allowed, with its escapes and parameters.
const JSON_LIMIT: body::Limit =
    body::Limit { bytes: 8 << 20, advice: ", the most for any route but those of events; send less" };

/// The one variable part of a route's path.
pub(super) struct Name(pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let path = extract::Path::from_request_parts(parts, state).await;
        Ok(Self(path.map_err(|rejection| Error::invalid(rejection.body_text()))?.0))
    }
}

pub(super) struct Query<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        let query = extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| Error::invalid(rejection.body_text()))?.0))
    }
}

/// A JSON object, whatever the `Content-Type`, since `curl -d` names another. No body reads as `{}`.
pub(super) struct Fields<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<Arc<Service>> for Fields<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, service: &Arc<Service>) -> Reply<Self> {
        let (parts, body) = request.into_parts();
        let chunks = body::chunks(body, service.host.options.limits.idle_timeout);
        let mut memory = service.host.allowances.json_memory.empty_share();
        let bytes = body::read(&parts.headers, chunks, JSON_LIMIT, &mut memory).await?;
        let json = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
        let fields = serde_json::from_slice(json).map_err(|error| {
            Error::invalid(format!("the body is not the JSON that this route takes: {error}"))
        })?;
        Ok(Self(fields))
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>> {
    let text = headers.get(name).map(|value| str::from_utf8(value.as_bytes())).transpose();
    text.map_err(|_| Error::invalid(format!("the {name} header is not UTF-8 text")))
}
