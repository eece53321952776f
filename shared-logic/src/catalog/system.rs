//! The tables in which a server describes itself. Their rows are made when a query reads them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::timestamp_type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SystemTable {
    Views,
    Queries,
}

impl SystemTable {
    pub const ALL: [Self; 2] = [Self::Views, Self::Queries];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|table| table.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Views => "system.views",
            Self::Queries => "system.queries",
        }
    }

    pub fn schema(self) -> SchemaRef {
        use DataType::{Float64, Int64, Utf8};
        let columns = match self {
            Self::Views => vec![
                ("name", Utf8),
                ("state", Utf8),
                ("rows", Int64),
                ("bytes", Int64),
                ("history_bytes", Int64),
                ("update_seconds", Float64),
                ("last_run_seconds", Float64),
            ],
            Self::Queries => vec![
                ("started_at", timestamp_type()),
                ("state", Utf8),
                ("sql", Utf8),
                ("seconds", Float64),
                ("rows", Int64),
                ("views", Utf8),
                ("error", Utf8),
            ],
        };
        Arc::new(Schema::new(Vec::from_iter(
            columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)),
        )))
    }
}
