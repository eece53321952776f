//! The files of batch views in which any read has found damage, so that the speed layer can have them rebuilt.

use std::collections::HashMap;

use dovetail_shared_logic::{Error, ErrorKind};
use tokio::sync::watch;

use crate::manifest::BatchView;

#[derive(Clone, Default)]
pub struct Damage(watch::Sender<HashMap<String, Error>>);

impl Damage {
    /// Keeps the error of a read of `path`, if it tells of damage.
    pub(super) fn note(&self, path: &str, error: &Error) {
        if error.kind == ErrorKind::Damaged {
            self.0.send_if_modified(|found| found.insert(path.to_owned(), error.clone()).is_none());
        }
    }

    pub fn found_in(&self, batch: &BatchView) -> Option<Error> {
        let found = self.0.borrow();
        batch.parts.iter().flatten().find_map(|file| found.get(&file.path)).cloned()
    }

    /// Signals each newly damaged file.
    pub fn subscribe(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.0.subscribe()
    }
}
