//! Writing files for a [`Writer`] that lives in another process.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Writer;

/// A source of paths that clean-up spares until their writer commits or is revoked.
pub trait FreshPaths: Sync {
    /// A path that has never been used.
    fn path(&self, folder: &str, extension: &str) -> String;
}

impl FreshPaths for Writer {
    fn path(&self, folder: &str, extension: &str) -> String {
        Writer::path(self, folder, extension)
    }
}

/// One attempt at some of a writer's work. No two attempts share a path, and none can commit.
pub struct Delegate {
    writer: String,
    attempt: String,
    files: AtomicU64,
}

impl Delegate {
    pub fn new(writer_id: &str) -> Self {
        let attempt = uuid::Uuid::new_v4().simple().to_string();
        Self { writer: writer_id.to_owned(), attempt, files: AtomicU64::new(0) }
    }

    pub fn attempt(&self) -> &str {
        &self.attempt
    }
}

impl FreshPaths for Delegate {
    fn path(&self, folder: &str, extension: &str) -> String {
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        format!("{folder}/{}-{}-{number}.{extension}", self.writer, self.attempt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_attempt_has_paths_of_its_own_that_name_the_writer() {
        let writer = "a".repeat(32);
        let [first, second] = [(); 2].map(|()| Delegate::new(&writer).path("views/1", "parquet"));
        assert_ne!(first, second);
        assert_eq!(Writer::id_in(&first), Some(writer.as_str()));
    }
}
