//! The HTTP client under the S3 client. It sees each attempt, which the S3 client's own retries hide.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use parking_lot::Mutex;

tokio::task_local! {
    static IN_DOUBT: Cell<bool>;
}

/// Runs `request`, and says whether any write of it may have been applied without an answer that says so.
pub async fn watch<T>(request: impl Future<Output = T>) -> (T, bool) {
    IN_DOUBT.scope(Cell::new(false), async { (request.await, IN_DOUBT.with(Cell::get)) }).await
}

#[derive(Clone, Debug, Default)]
pub struct Transport {
    /// The last one made, which is the bucket's: those for credentials come before it.
    client: Arc<Mutex<Option<HttpClient>>>,
    has_versions: Arc<AtomicBool>,
}

impl Transport {
    pub fn client(&self) -> Option<HttpClient> {
        self.client.lock().clone()
    }

    /// Whether any answer has named a version of an object.
    pub fn has_versions(&self) -> bool {
        self.has_versions.load(Ordering::Relaxed)
    }

    pub fn note_versions(&self) {
        self.has_versions.store(true, Ordering::Relaxed);
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        let client = HttpClient::new(Watched { inner, has_versions: self.has_versions.clone() });
        *self.client.lock() = Some(client.clone());
        Ok(client)
    }
}

#[derive(Debug)]
struct Watched {
    inner: HttpClient,
    has_versions: Arc<AtomicBool>,
}

#[async_trait]
impl HttpService for Watched {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_write = !request.method().is_safe();
        let outcome = self.inner.execute(request).await;
        let is_unanswered = match &outcome {
            Ok(response) => {
                if response.headers().get("x-amz-version-id").is_some_and(|id| id != "null") {
                    self.has_versions.store(true, Ordering::Relaxed);
                }
                // A gateway may have given up on a server that went on.
                response.status().is_server_error()
            }
            Err(error) => error.kind() != HttpErrorKind::Connect,
        };
        if is_write && is_unanswered {
            // Requests outside `watch` have nobody to tell.
            IN_DOUBT.try_with(|doubt| doubt.set(true)).ok();
        }
        outcome
    }
}
