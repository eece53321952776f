//! The one place where an error becomes an HTTP reply.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dovetail_shared_logic::{Error, ErrorKind};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

pub(super) struct Failure(Error);

impl Failure {
    /// For routes whose SQL is not the text that the client sent, or only a part of it.
    pub(super) fn without_place(self) -> Self {
        Self(self.0.at(None))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let later = Some((RETRY_AFTER, "1"));
        let (status, header) = match self.0.kind {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, None),
            ErrorKind::Unauthenticated => (StatusCode::UNAUTHORIZED, Some((WWW_AUTHENTICATE, "Bearer"))),
            ErrorKind::Forbidden => (StatusCode::FORBIDDEN, None),
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, None),
            ErrorKind::Conflict => (StatusCode::CONFLICT, None),
            ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, None),
            ErrorKind::Busy => (StatusCode::TOO_MANY_REQUESTS, later),
            ErrorKind::Unavailable | ErrorKind::Recovering => (StatusCode::SERVICE_UNAVAILABLE, later),
            ErrorKind::Damaged | ErrorKind::Internal => {
                tracing::error!(error = %self.0, "a request failed");
                (StatusCode::INTERNAL_SERVER_ERROR, None)
            }
        };
        let mut response = (status, Json(document(&self.0))).into_response();
        response.headers_mut().extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// The status and the body that the API gives an error.
pub fn error_response(error: Error) -> Response {
    Failure(error).into_response()
}

#[derive(Serialize, ToSchema)]
pub(super) struct ErrorReply {
    error: ErrorFields,
}

#[derive(Serialize, ToSchema)]
struct ErrorFields {
    #[schema(value_type = String, example = "invalid")]
    code: ErrorKind,
    message: String,
    /// The line of the event at fault, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    /// The name of the event's column at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<String>,
    /// The line at which the SQL is at fault, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    sql_line: Option<u64>,
    /// The character of that line, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    sql_column: Option<u64>,
}

pub(super) fn document(error: &Error) -> Value {
    let error = ErrorFields {
        code: error.kind,
        message: error.message.clone(),
        line: error.line,
        column: error.column.clone(),
        sql_line: error.place.map(|place| place.line),
        sql_column: error.place.map(|place| place.column),
    };
    json!(ErrorReply { error })
}

/// 404 is for a name in the path. An unknown name in a body makes the request a bad one.
pub(super) fn named_in_body(mut error: Error) -> Error {
    if error.kind == ErrorKind::NotFound {
        error.kind = ErrorKind::Invalid;
    }
    error
}

pub(super) async fn unknown_route(uri: Uri) -> Failure {
    Error::not_found(format!("there is no route {}; GET /v1/status is a place to start", uri.path())).into()
}

#[cfg(not(feature = "console"))]
pub(super) async fn no_console() -> Failure {
    Error::not_found("this build has no console: turn on the Cargo feature `console` of dovetail-lambda")
        .into()
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> impl IntoResponse {
    let error =
        Error::invalid(format!("{} does not take {method}; the Allow header says what it takes", uri.path()));
    (StatusCode::METHOD_NOT_ALLOWED, Failure(error))
}
