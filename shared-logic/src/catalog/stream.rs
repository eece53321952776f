//! The definition of a stream, and the Arrow schemas of its events.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use serde::{Deserialize, Serialize};

use super::{Policy, Retention, Revision, Secret, StreamId, of_revision};
use crate::Position;

/// The columns that every event has beside its declared ones.
pub mod hidden {
    /// The fields that matched no column, as the text of a JSON object. NULL if there were none.
    pub const EXTRA: &str = "_extra";
    /// The time of arrival.
    pub const INGESTED_AT: &str = "_ingested_at";
    /// The load that brought the event. NULL for events from the log.
    pub const LOAD_ID: &str = "_load_id";
    pub const PARTITION: &str = "_partition";
    /// The event's offset in the log, or its row in its load.
    pub const OFFSET: &str = "_offset";
    /// Bytes that sort as (arrival time, partition, offset): the order that breaks every tie.
    /// It is derived on reading and never stored.
    pub const ORDER: &str = "_order";

    /// The `_extra` of a deletion by a tombstone or a change record. It is not an object, so no other event has it.
    pub const TOMBSTONE: &str = "null";

    pub const ALL: [&str; 6] = [EXTRA, INGESTED_AT, LOAD_ID, PARTITION, OFFSET, ORDER];
}

/// The Arrow type of `TIMESTAMP`.
pub fn timestamp_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnType {
    Boolean,
    Int,
    BigInt,
    Double,
    Decimal { precision: u8, scale: i8 },
    Text,
    Date,
    Timestamp,
    Json,
}

impl ColumnType {
    pub fn data_type(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale),
            Self::Text | Self::Json => DataType::Utf8,
            Self::Date => DataType::Date32,
            Self::Timestamp => timestamp_type(),
        }
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "BOOLEAN",
            Self::Int => "INT",
            Self::BigInt => "BIGINT",
            Self::Double => "DOUBLE",
            Self::Decimal { precision, scale } => return write!(f, "DECIMAL({precision}, {scale})"),
            Self::Text => "TEXT",
            Self::Date => "DATE",
            Self::Timestamp => "TIMESTAMP",
            Self::Json => "JSON",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
    #[serde(default)]
    pub not_null: bool,
    /// The SQL expression of a computed column. It reads sent columns and earlier computed ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computed: Option<String>,
}

impl Column {
    /// Arrow fields are all nullable: the decoder enforces `NOT NULL`.
    pub fn field(&self) -> Field {
        Field::new(&self.name, self.kind.data_type(), true)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EpochUnit {
    S,
    Ms,
    Us,
    Ns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Undeclared {
    #[default]
    Keep,
    Drop,
}

/// What wraps the rows in JSON events and in Kafka records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Envelope {
    Debezium,
}

/// That of the records which other producers write to a topic, if it is not JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordFormat {
    Avro,
}

/// The `WITH (…)` options of a stream. Column names are spelled as in [`Stream::columns`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamOptions {
    pub event_time: Option<String>,
    pub time_zone: Option<String>,
    pub timestamp_format: Option<String>,
    pub epoch_unit: Option<EpochUnit>,
    pub null_values: Vec<String>,
    /// A point or a comma, in delimited text. Without it, the delimiter decides.
    pub decimal_mark: Option<char>,
    pub undeclared: Undeclared,
    pub unique_key: Vec<String>,
    pub primary_key: Vec<String>,
    pub version: Option<String>,
    pub deleted_when: Option<String>,
    /// An existing Kafka topic. Without it, Dovetail makes one of its own.
    pub topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// That of delimited text. Without it, the header decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<char>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<Envelope>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<RecordFormat>,
    /// The database whose `table` the stream follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub postgres: Option<Secret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
}

impl StreamOptions {
    /// Whether its JSON events are change records, of which a row's last one counts whatever its times say.
    pub fn takes_changes(&self) -> bool {
        self.envelope.is_some() || self.postgres.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub id: StreamId,
    pub name: String,
    /// An added column goes to the end.
    pub columns: Vec<Column>,
    pub options: StreamOptions,
    /// Its earlier definitions, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<Revision>,
    /// Rows of `system.rejects` keep the name that it had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<String>,
    /// Set for a table, which is a stream with one load, and takes no more events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Frozen>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<Policy>,
}

/// The origin of a table's rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frozen {
    pub query: String,
    pub manifest: u64,
    pub position: Position,
    /// For the columns whose type in the query was none of a stream's.
    pub nuances: BTreeMap<String, Nuance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Nuance {
    /// An integer that is a `NUMERIC` in Postgres, such as a sum, whose quotients have fractions.
    Whole,
    /// A wall-clock time, which is stored as if it were in UTC.
    WallClock,
    /// Likewise, and it comes from `AT TIME ZONE`.
    Local,
}

impl Stream {
    pub fn new(id: StreamId, name: impl Into<String>, columns: Vec<Column>, options: StreamOptions) -> Self {
        let (revisions, former_names, policies) = Default::default();
        Self { id, name: name.into(), columns, options, revisions, former_names, frozen: None, policies }
    }

    /// `stream` or `table`.
    pub fn kind(&self) -> &'static str {
        if self.frozen.is_some() { "table" } else { "stream" }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The column that dates an event.
    pub fn event_time(&self) -> &str {
        self.options.event_time.as_deref().unwrap_or(hidden::INGESTED_AT)
    }

    /// The columns of `primary_key` or `unique_key`. Empty if every event counts.
    pub fn key(&self) -> &[String] {
        if self.options.primary_key.is_empty() { &self.options.unique_key } else { &self.options.primary_key }
    }

    /// The columns that rank the events of one key, and whether the highest or the lowest counts. The last
    /// is `_order`. Between the events of one partition of the log, the offset stands in for it.
    pub fn ranking(&self) -> (Vec<&str>, bool) {
        if self.options.primary_key.is_empty() {
            return (vec![hidden::ORDER], false);
        }
        let version = self.options.version.as_deref().or(self.options.event_time.as_deref());
        let version = version.filter(|_| !self.options.takes_changes());
        (version.into_iter().chain([hidden::ORDER]).collect(), true)
    }

    /// Whether a Kafka record without a value, or a change record, deletes a row.
    pub fn takes_tombstones(&self) -> bool {
        (self.options.topic.is_some() || self.options.takes_changes()) && !self.options.primary_key.is_empty()
    }

    /// The column, and its value, that mark a version as a deletion.
    pub fn deletion(&self) -> Option<(&str, ScalarValue)> {
        match &self.options.deleted_when {
            Some(column) => Some((column, true.into())),
            None => self.takes_tombstones().then(|| (hidden::EXTRA, hidden::TOMBSTONE.into())),
        }
    }

    /// What the decoder produces and the log holds: the declared columns, then `_extra`.
    pub fn decoded_schema(&self) -> SchemaRef {
        of_revision(&self.schema_with(&[hidden::EXTRA]), self.revision())
    }

    /// The declared columns, then the named hidden ones.
    pub fn schema_with(&self, hidden: &[&str]) -> SchemaRef {
        let declared = self.columns.iter().map(Column::field);
        let hidden = hidden.iter().filter_map(|name| hidden_field(name));
        Arc::new(Schema::new(declared.chain(hidden).collect::<Vec<_>>()))
    }
}

/// The field of a hidden column, if `name` is one.
pub fn hidden_field(name: &str) -> Option<Field> {
    let data_type = match name {
        hidden::EXTRA | hidden::LOAD_ID => DataType::Utf8,
        hidden::INGESTED_AT => timestamp_type(),
        hidden::PARTITION => DataType::Int32,
        hidden::OFFSET => DataType::Int64,
        hidden::ORDER => DataType::Binary,
        _ => return None,
    };
    Some(Field::new(name, data_type, true))
}
