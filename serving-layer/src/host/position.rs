//! The position that replies carry and that `after` takes.

use std::fmt;
use std::str::FromStr;

use dovetail_shared_logic::{Error, Position, Result};
use dovetail_storage::snapshot::Snapshot;
use serde::{Serialize, Serializer};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

/// A position with the number of a manifest, since a view change alters rows at the same offsets.
///
/// As text it is `manifest/position`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyPosition {
    pub manifest: u64,
    pub position: Position,
}

impl ReplyPosition {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        Self { manifest: snapshot.manifest.number, position: snapshot.position.clone() }
    }

    /// Whether `snapshot` shows everything up to here. No snapshot will ever show a dropped stream.
    pub(crate) fn is_in(&self, snapshot: &Snapshot) -> bool {
        let catalog = &snapshot.manifest.catalog;
        snapshot.manifest.number >= self.manifest
            && snapshot.position.covers(&self.position.only(|stream| catalog.stream(stream).is_some()))
    }
}

impl fmt::Display for ReplyPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.manifest, self.position)
    }
}

impl FromStr for ReplyPosition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split_once('/')
            .and_then(|(manifest, position)| {
                Some(Self { manifest: manifest.parse().ok()?, position: position.parse().ok()? })
            })
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a position; pass one from a reply")))
    }
}

impl PartialSchema for ReplyPosition {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl ToSchema for ReplyPosition {}

impl Serialize for ReplyPosition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_back_and_other_text_is_refused() {
        for text in ["0/", "7/1:-1:2,1:0:40"] {
            assert_eq!(text.parse::<ReplyPosition>().unwrap().to_string(), text);
        }
        for text in ["", "7", "x/", "7/1:0"] {
            assert!(text.parse::<ReplyPosition>().is_err(), "{text}");
        }
    }
}
