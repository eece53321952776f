//! The catalog: every stream and view definition, as the manifest stores it.
//!
//! Ids are never reused, and a view gets a new one whenever its meaning changes, so that state filed
//! under an id always belongs to one definition.

mod function;
mod lanes;
mod policy;
mod retention;
mod revision;
mod secret;
mod share;
mod sink;
mod stream;
mod system;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, LazyLock};

pub use function::Function;
use imbl::OrdMap;
pub use lanes::Lane;
pub use policy::{Claims, Policy};
pub use retention::Retention;
pub use revision::{Revision, Step, of_revision, revision_of};
pub use secret::Secret;
use serde::{Deserialize, Serialize};
pub use share::{Share, Slots};
pub use sink::{Sink, Target};
pub use stream::{
    Column, ColumnType, Envelope, EpochUnit, Frozen, Nuance, RecordFormat, Stream, StreamOptions, Undeclared,
    hidden, hidden_field, timestamp_type,
};
pub use system::SystemTable;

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
    /// The functions in SQL that the query names.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub functions: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sinks: Vec<Sink>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<Policy>,
    /// The Kafka topic to which its changes are published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changelog: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
    /// Whether the materialized views that it reads are computed as they are by themselves, with none of its filters
    /// moved into them. Only then can it start from their expired history.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_whole_views: bool,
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
    pub streams: OrdMap<String, Arc<Stream>>,
    pub views: OrdMap<String, Arc<View>>,
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    pub functions: OrdMap<String, Arc<Function>>,
    /// The highest id given to anything so far.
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

    /// `view` and every view that it reads, directly or not, the nearest first.
    pub fn below<'a>(&'a self, view: &'a View) -> Vec<&'a View> {
        let (mut found, mut seen, mut next) = (vec![view], BTreeSet::new(), 0);
        while let Some(&reader) = found.get(next) {
            let unseen = reader.views.iter().filter(|&name| seen.insert(name));
            found.extend(unseen.filter_map(|name| self.views.get(name)).map(|view| &**view));
            next += 1;
        }
        found
    }

    /// What `view` reads, through any views but those at which it `stops`: the streams, and the views that it stops at.
    pub fn sources<'a>(
        &'a self,
        view: &'a View,
        stops: impl Fn(&View) -> bool,
    ) -> (BTreeSet<StreamId>, Vec<&'a Arc<View>>) {
        let (mut streams, mut ends, mut open, mut seen) =
            (BTreeSet::new(), Vec::new(), vec![view], BTreeSet::new());
        while let Some(reader) = open.pop() {
            streams.extend(reader.streams.keys());
            for lower in
                reader.views.iter().filter(|&name| seen.insert(name)).filter_map(|name| self.views.get(name))
            {
                if stops(lower) { ends.push(lower) } else { open.push(lower) }
            }
        }
        (streams, ends)
    }

    /// The streams that a view reads, also through other views.
    pub fn read_by(&self, view: &View) -> BTreeSet<StreamId> {
        self.below(view).into_iter().flat_map(|view| view.streams.keys().copied()).collect()
    }

    /// The stream that a row of `system.rejects` means by `name`.
    pub fn once_named(&self, name: &str) -> Option<&Arc<Stream>> {
        let had_it = |stream: &&Arc<Stream>| stream.former_names.iter().any(|former| former == name);
        self.streams.get(name).or_else(|| self.streams.values().find(had_it))
    }

    /// Each sink, with its view.
    pub fn sinks(&self) -> impl Iterator<Item = (&Arc<View>, &Sink)> {
        self.views.values().flat_map(|view| view.sinks.iter().map(move |sink| (view, sink)))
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
        let columns =
            columns.map(|(name, kind)| Column { name: name.into(), kind, not_null: false, computed: None });
        Arc::new(Stream::new(StreamId::REJECTS, "system.rejects", columns.into(), StreamOptions::default()))
    });
    &REJECTS
}
