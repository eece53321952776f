//! An HTTP server on loopback, which stands for a webhook's receiver or a schema registry.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use axum::http::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

#[derive(Clone)]
pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    /// That of its answer.
    pub status: u16,
}

pub struct Listener {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
    status: Arc<AtomicU16>,
    _runtime: Runtime,
}

impl Listener {
    /// `answer` gives the body for a path.
    pub fn start(answer: impl Fn(&str) -> String + Clone + Send + Sync + 'static) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (calls, status) = (Arc::<Mutex<Vec<Call>>>::default(), Arc::new(AtomicU16::new(200)));
        let (noted, chosen) = (calls.clone(), status.clone());
        let handler = async move |uri: Uri, headers: HeaderMap, body: String| {
            let status = chosen.load(SeqCst);
            noted.lock().push(Call { path: uri.path().into(), headers, body, status });
            let body = if status == 200 { answer(uri.path()) } else { String::new() };
            (StatusCode::from_u16(status).unwrap(), [("Location", "/elsewhere")], body)
        };
        let socket = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        runtime.spawn(axum::serve(socket, axum::Router::new().fallback(handler)).into_future());
        Self { url, calls, status, _runtime: runtime }
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, SeqCst);
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().clone()
    }
}
