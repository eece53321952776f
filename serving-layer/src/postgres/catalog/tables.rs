//! The rows of `pg_catalog` and `information_schema`, made from the catalog when a query names their table.
//!
//! A stream is a table. A materialized view is listed as a view, because Postgres leaves materialized
//! views out of `information_schema`, and many tools never look for them. Only `pg_views` and `pg_matviews`, by which dbt
//! decides whether to build one again, tell the two apart.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use arrow::json::ReaderBuilder;
use async_trait::async_trait;
use datafusion::catalog::{MemTable, SchemaProvider, TableProvider};
use datafusion::error::Result as DfResult;
use datafusion_postgres::pgwire::api::Type;
use dovetail_shared_logic::Environment;
use dovetail_shared_logic::catalog::{Catalog, Stream, StreamId, View};
use dovetail_shared_logic::{Result, statement, view};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{INFORMATION_SCHEMA, PG_CATALOG, absent};
use crate::access::Caller;
use crate::host::names::find_open_stream;
use crate::postgres::rows::{type_modifier, type_size, wire_type};
use crate::postgres::settings::Settings;

pub(super) const OWNER: &str = "dovetail";
const OWNER_OID: i32 = 10;
/// Postgres keeps the oids below this for itself. Ids are never reused, so neither are oids.
const FIRST_OID: u64 = 16_384;
/// The library's tables refer to `pg_catalog` by Postgres's oid for it.
const SCHEMAS: [(&str, i32); 4] =
    [(PG_CATALOG, 11), (INFORMATION_SCHEMA, 12), ("public", 2200), ("system", 2201)];

/// The columns that the library's table of this name lacks, or all of them if it has no such table.
/// Those after a colon are integers, and the others text.
const OWN_COLUMNS: [(&str, &str, &str); 8] = [
    (PG_CATALOG, "pg_class", "reloptions relacl"),
    (INFORMATION_SCHEMA, "schemata", "catalog_name schema_name schema_owner"),
    (INFORMATION_SCHEMA, "tables", "table_catalog table_schema table_name table_type is_insertable_into"),
    (INFORMATION_SCHEMA, "views", "table_catalog table_schema table_name view_definition"),
    (
        INFORMATION_SCHEMA,
        "columns",
        "table_catalog table_schema table_name column_name column_default is_nullable data_type udt_schema \
         udt_name is_identity is_generated collation_name : ordinal_position character_maximum_length \
         numeric_precision numeric_scale datetime_precision",
    ),
    (
        INFORMATION_SCHEMA,
        "table_constraints",
        "constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name \
         constraint_type",
    ),
    (
        INFORMATION_SCHEMA,
        "key_column_usage",
        "constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name \
         column_name : ordinal_position",
    ),
    (INFORMATION_SCHEMA, "routines", "routine_catalog routine_schema routine_name routine_type data_type"),
];

/// A stream or a view.
pub(super) struct Relation<'a> {
    pub oid: u64,
    pub schema: &'static str,
    pub name: &'a str,
    definition: Definition<'a>,
    /// `None` for a stream.
    pub query: Option<&'a str>,
}

enum Definition<'a> {
    Stream(&'a Stream),
    View(&'a View),
}

/// Those that `caller` may know of.
pub(super) fn relations<'a>(catalog: &'a Catalog, caller: &'a Caller) -> impl Iterator<Item = Relation<'a>> {
    let streams =
        catalog.all_streams().filter(|stream| caller.knows_of(catalog, &stream.name)).map(|stream| {
            let (schema, name) = if stream.id == StreamId::REJECTS {
                ("system", "rejects")
            } else {
                ("public", &*stream.name)
            };
            Relation {
                oid: FIRST_OID + stream.id.0,
                schema,
                name,
                definition: Definition::Stream(stream),
                query: None,
            }
        });
    streams.chain(catalog.views.values().filter(|view| caller.knows_of(catalog, &view.name)).map(|view| {
        Relation {
            oid: FIRST_OID + view.id.0,
            schema: "public",
            name: &view.name,
            definition: Definition::View(view),
            query: Some(caller.may_see(view.query.as_str()).unwrap_or_default()),
        }
    }))
}

impl Relation<'_> {
    /// Whether its name needs no schema.
    pub(super) fn is_visible(&self) -> bool {
        self.schema == "public"
    }

    pub(super) fn sql_name(&self) -> String {
        let name = statement::quote(self.name);
        if self.is_visible() { name } else { format!("{}.{name}", self.schema) }
    }

    fn columns(&self, environment: &Environment, catalog: &Catalog) -> Result<Vec<Field>> {
        Ok(match self.definition {
            Definition::Stream(stream) => {
                stream.columns.iter().map(|column| column.field().with_nullable(!column.not_null)).collect()
            }
            Definition::View(view) => {
                let schema = view::schema(
                    environment,
                    catalog,
                    view,
                    dovetail_shared_logic::meaning::Audience::Postgres,
                )?;
                schema.fields().iter().map(|field| (**field).clone().with_nullable(true)).collect()
            }
        })
    }
}

/// The tables of one of the two schemas.
pub(super) struct Tables {
    pub schema: &'static str,
    pub environment: Environment,
    pub catalog: Arc<Catalog>,
    pub settings: Settings,
    pub library: Arc<dyn SchemaProvider>,
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.schema)
    }
}

#[async_trait]
impl SchemaProvider for Tables {
    fn table_names(&self) -> Vec<String> {
        if self.schema == PG_CATALOG {
            return self.library.table_names();
        }
        OWN_COLUMNS.iter().filter(|(schema, ..)| *schema == self.schema).map(|own| own.1.into()).collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.table_names().iter().any(|known| known == name)
    }

    async fn table(&self, name: &str) -> DfResult<Option<Arc<dyn TableProvider>>> {
        if !self.table_exist(name) {
            return Ok(None);
        }
        let standard = self.library.table(name).await?;
        let Some(mut rows) = self.rows(name)? else { return Ok(standard) };
        let mut fields: Vec<FieldRef> = Vec::new();
        for field in standard.map(|table| table.schema()).iter().flat_map(|schema| schema.fields()) {
            fields.push(Arc::new(Field::new(field.name(), field.data_type().clone(), true)));
            // Postgres's own tables say "no" and "none" with false and 0, not with NULL.
            let unset = match field.data_type() {
                DataType::Boolean => json!(false),
                other if other.is_numeric() => json!(0),
                _ => continue,
            };
            for row in rows.iter_mut().filter_map(Value::as_object_mut) {
                row.entry(field.name()).or_insert(unset.clone());
            }
        }
        if let Some((.., own)) = OWN_COLUMNS.iter().find(|(_, table, _)| *table == name) {
            let (texts, integers) = own.split_once(':').unwrap_or((own, ""));
            for (names, data_type) in [(texts, DataType::Utf8), (integers, DataType::Int32)] {
                let names = names.split_whitespace();
                fields.extend(names.map(|name| Arc::new(Field::new(name, data_type.clone(), true))));
            }
        }
        let schema = Arc::new(Schema::new(fields));
        let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder()?;
        decoder.serialize(&rows)?;
        let batch = decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema.clone()));
        Ok(Some(Arc::new(MemTable::try_new(schema, vec![vec![batch]])?)))
    }
}

impl Tables {
    /// `None` where the library's rows are right.
    fn rows(&self, table: &str) -> Result<Option<Vec<Value>>> {
        let database = &self.settings.database;
        let relations = relations(&self.catalog, &self.settings.caller);
        Ok(Some(match table {
            "pg_database" => vec![json!({
                "oid": 1, "datname": database, "datdba": OWNER_OID, "encoding": 6, "datlocprovider": "c",
                "datcollate": "C", "datctype": "C", "datallowconn": true, "datconnlimit": -1,
            })],
            "pg_roles" => vec![json!({
                "oid": OWNER_OID, "rolname": OWNER, "rolinherit": true, "rolcanlogin": true,
                "rolconnlimit": -1,
            })],
            "pg_settings" => {
                self.settings.all().map(|(name, value)| json!({ "name": name, "setting": value })).collect()
            }
            "pg_namespace" | "schemata" => SCHEMAS
                .map(|(name, oid)| {
                    json!({
                        "oid": oid, "nspname": name, "nspowner": OWNER_OID,
                        "catalog_name": database, "schema_name": name, "schema_owner": OWNER,
                    })
                })
                .into(),
            "pg_class" | "tables" => {
                relations.map(|relation| self.relation(&relation)).collect::<Result<_>>()?
            }
            "pg_depend" => {
                let all = relations.collect_vec();
                let row = |view: &Relation, on: &Relation, kind| json!({"objid": view.oid, "refobjid": on.oid, "deptype": kind});
                let oids: HashMap<_, _> = all.iter().map(|relation| (relation.name, relation)).collect();
                let mut rows = Vec::new();
                for relation in &all {
                    let Definition::View(view) = relation.definition else { continue };
                    let streams = view.streams.keys().filter_map(|&id| Some(&self.catalog.stream(id)?.name));
                    let read = streams.chain(&view.views).filter_map(|name| oids.get(name.as_str()));
                    rows.extend(
                        read.map(|read| row(relation, read, "n")).chain([row(relation, relation, "i")]),
                    );
                }
                rows
            }
            "pg_tables" | "pg_views" | "pg_matviews" | "views" => relations
                .filter(|relation| match relation.definition {
                    Definition::Stream(_) => table == "pg_tables",
                    Definition::View(view) => {
                        table == "views"
                            || table == if view.mode.is_some() { "pg_matviews" } else { "pg_views" }
                    }
                })
                .map(|relation| self.relation(&relation))
                .collect::<Result<_>>()?,
            "pg_attribute" | "columns" => {
                let mut rows = Vec::new();
                for relation in relations {
                    let columns = relation.columns(&self.environment, &self.catalog)?;
                    rows.extend(
                        columns.iter().zip(1..).map(|(field, number)| self.column(&relation, field, number)),
                    );
                }
                rows
            }
            _ if self.schema == INFORMATION_SCHEMA || absent::is_empty_table(table) => Vec::new(),
            _ => return Ok(None),
        }))
    }

    /// A relation's row in every table that lists relations. Each takes the columns that it has.
    fn relation(&self, relation: &Relation) -> Result<Value> {
        let (name, schema, query) = (relation.name, relation.schema, relation.query);
        let (kind, table_type) = if query.is_some() { ("v", "VIEW") } else { ("r", "BASE TABLE") };
        let takes_rows = schema == "public" && find_open_stream(&self.catalog, name).is_ok();
        let namespace = SCHEMAS.iter().find(|(name, _)| *name == schema).map(|(_, oid)| oid);
        Ok(json!({
            "oid": relation.oid, "relname": name, "relnamespace": namespace, "relowner": OWNER_OID,
            "relkind": kind, "relnatts": relation.columns(&self.environment, &self.catalog)?.len(), "reltuples": -1,
            "relpersistence": "p", "relreplident": "d", "relispopulated": true,

            "schemaname": schema, "tablename": name, "tableowner": OWNER,
            "viewname": name, "viewowner": OWNER, "definition": query,
            "matviewname": name, "matviewowner": OWNER, "ispopulated": true,

            "table_catalog": self.settings.database, "table_schema": schema, "table_name": name,
            "table_type": table_type, "is_insertable_into": if takes_rows { "YES" } else { "NO" }, "view_definition": query,
        }))
    }

    /// A column's row in `pg_attribute` and in `information_schema.columns`.
    fn column(&self, relation: &Relation, field: &Field, number: i32) -> Value {
        let wire = wire_type(field.data_type());
        let (precision, scale) = match *field.data_type() {
            DataType::Decimal128(precision, scale) => (Some(precision), Some(scale)),
            _ => (None, None),
        };
        json!({
            "attrelid": relation.oid, "attname": field.name(), "attnum": number, "atttypid": wire.oid(),
            "atttypmod": type_modifier(field.data_type()), "attlen": type_size(&wire),
            "attnotnull": !field.is_nullable(), "attidentity": "", "attgenerated": "", "attstorage": "p",
            "attcompression": "", "attstattarget": -1, "attislocal": true,

            "table_catalog": self.settings.database, "table_schema": relation.schema,
            "table_name": relation.name, "column_name": field.name(), "ordinal_position": number,
            "is_nullable": if field.is_nullable() { "YES" } else { "NO" }, "data_type": standard_name(&wire),
            "udt_schema": PG_CATALOG, "udt_name": wire.name(), "is_identity": "NO", "is_generated": "NEVER",
            "numeric_precision": precision, "numeric_scale": scale,
            "datetime_precision": (wire == Type::TIMESTAMPTZ).then_some(6),
        })
    }
}

/// A type's name in the SQL standard.
fn standard_name(wire: &Type) -> &str {
    match *wire {
        Type::BOOL => "boolean",
        Type::INT2 => "smallint",
        Type::INT4 => "integer",
        Type::INT8 => "bigint",
        Type::FLOAT4 => "real",
        Type::FLOAT8 => "double precision",
        Type::TIME => "time without time zone",
        Type::TIMESTAMP => "timestamp without time zone",
        Type::TIMESTAMPTZ => "timestamp with time zone",
        _ if wire.name().starts_with('_') => "ARRAY",
        _ => wire.name(),
    }
}
