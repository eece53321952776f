//! Of the batch processes that share a store, one works and the others stand by.

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// Runs a layer from `start` whenever `is_active` holds. Ends at `stop`, or if that layer ends by itself.
pub(crate) async fn take_turns(
    mut is_active: watch::Receiver<bool>,
    stop: CancellationToken,
    start: impl Fn(CancellationToken) -> JoinHandle<()>,
) {
    loop {
        if !*is_active.borrow() {
            tracing::info!("another process runs the batch layer; standing by");
        }
        if stop.run_until_cancelled(becomes(&mut is_active, true)).await.is_none() {
            return;
        }
        tracing::info!("this process runs the batch layer");
        let turn = stop.child_token();
        let mut layer = start(turn.clone());
        let (ended, is_deposed) = tokio::select! {
            ended = &mut layer => (ended, false),
            () = becomes(&mut is_active, false) => {
                turn.cancel();
                (layer.await, true)
            }
        };
        if let Err(error) = &ended {
            tracing::error!("the batch layer died: {error}");
        }
        if ended.is_err() || !is_deposed {
            return;
        }
    }
}

async fn becomes(is_active: &mut watch::Receiver<bool>, wanted: bool) {
    if is_active.wait_for(|&is_active| is_active == wanted).await.is_err() {
        std::future::pending().await
    }
}
