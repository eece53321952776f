//! How a change to a manifest or a job record is announced to other processes.

use std::sync::mpsc::{self, Receiver, SyncSender};

/// Asks for the other processes to be told of a change. Rings that come close together count as one.
#[derive(Clone)]
pub(crate) struct Bell(SyncSender<()>);

impl Bell {
    pub fn new() -> (Self, Receiver<()>) {
        let (sender, receiver) = mpsc::sync_channel(1);
        (Self(sender), receiver)
    }

    pub fn ring(&self) {
        // If it fails, a ring is waiting already.
        let _ = self.0.try_send(());
    }
}
