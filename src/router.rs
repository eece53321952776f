//! The HTTP API inside another program's server.
//!
//! Each request is handed to the real routes, on Dovetail's own threads. So those routes see the same paths wherever
//! they are mounted, and run on stacks that are deep enough.

use std::sync::Arc;

use axum::Router;
use axum::extract::{OriginalUri, Request, State};
use axum::http::Method;
use axum::response::{IntoResponse, Redirect, Response};
use dovetail_serving_layer::error_response;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use crate::Result;
use crate::instance::{Instance, lost};

pub(crate) fn new(instance: Arc<Instance>) -> Router {
    Router::new().fallback(answer).with_state(instance)
}

async fn answer(
    State(instance): State<Arc<Instance>>,
    OriginalUri(sent): OriginalUri,
    request: Request,
) -> Response {
    // The console finds its files relative to its page, so that must end in a slash.
    if request.uri().path() == "/"
        && let Some((_, last)) = sent.path().rsplit_once('/')
        && !last.is_empty()
    {
        return Redirect::temporary(&format!("./{last}/")).into_response();
    }
    forward(&instance, request).await.unwrap_or_else(error_response)
}

async fn forward(instance: &Instance, mut request: Request) -> Result<Response> {
    // The outer routers have noted their matched path and its parameters there.
    request.extensions_mut().clear();
    let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
    // A client who leaves cancels the request, as in `dovetail serve`.
    let answering =
        AbortOnDropHandle::new(instance.spawn(|serving| serving.routes.clone().oneshot(request))?);
    let Ok(response) =
        answering.await.map_err(lost).map_err(|error| if only_reads { error } else { error.in_doubt() })?;
    Ok(response)
}
