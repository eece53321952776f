//! The catalog: every stream and view definition, as the manifest stores it.
//!
//! Ids are never reused, and a view gets a new one whenever its meaning changes, so that state filed
//! under an id always belongs to one definition.

mod lanes;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, LazyLock};

pub use lanes::Lane;
use serde::{Deserialize, Serialize};
pub use stream::{
    Column, ColumnType, EpochUnit, Stream, StreamOptions, Undeclared, hidden, hidden_field, timestamp_type,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StreamId(pub u64);

impl StreamId {
    /// The stream behind `system.rejects`.
    pub const REJECTS: Self = Self(0);
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ViewId(pub u64);

impl fmt::Display for ViewId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Which layers keep a materialized view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Live, and recomputed by every full run.
    #[default]
    Lambda,
    /// Live, and only extended by runs unless one names it.
    Kappa,
    /// As of the last full run.
    Batch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub id: ViewId,
    pub name: String,
    /// The query alone, without `CREATE … AS`.
    pub query: String,
    /// `None` for a plain view, which has no state.
    pub mode: Option<Mode>,
    /// The streams that the query names, with the number of columns each had when the view was
    /// defined. A column added later must not change what `*` means.
    pub streams: BTreeMap<StreamId, usize>,
    /// The views that the query names.
    pub views: BTreeSet<String>,
    /// The Kafka topic to which its changes are published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changelog: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
}

/// A further order in which a view's rows are kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub columns: Vec<String>,
}

/// Streams and views share one set of names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub streams: BTreeMap<String, Arc<Stream>>,
    pub views: BTreeMap<String, Arc<View>>,
    /// The highest id given to a stream or a view so far.
    pub last_id: u64,
}

impl Catalog {
    /// Finds a stream by id, `system.rejects` included.
    pub fn stream(&self, id: StreamId) -> Option<&Arc<Stream>> {
        self.all_streams().find(|stream| stream.id == id)
    }

    /// The users' streams, and `system.rejects`.
    pub fn all_streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.values().chain([rejects()])
    }

    pub fn materialized(&self) -> impl Iterator<Item = &Arc<View>> {
        self.views.values().filter(|view| view.mode.is_some())
    }
}

/// The stream of skipped events, which every catalog has.
pub fn rejects() -> &'static Arc<Stream> {
    static REJECTS: LazyLock<Arc<Stream>> = LazyLock::new(|| {
        let columns = [
            ("stream", ColumnType::Text),
            ("line", ColumnType::BigInt),
            ("column", ColumnType::Text),
            ("message", ColumnType::Text),
            ("event", ColumnType::Text),
            ("partition", ColumnType::Int),
            ("offset", ColumnType::BigInt),
        ];
        Arc::new(Stream {
            id: StreamId::REJECTS,
            name: "system.rejects".into(),
            columns: columns
                .map(|(name, kind)| Column { name: name.into(), kind, not_null: false, computed: None })
                .into(),
            options: StreamOptions::default(),
        })
    });
    &REJECTS
}
