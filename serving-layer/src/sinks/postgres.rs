//! Keeps a Postgres table equal to a view. Each change is one transaction, so the table always has the rows of one position.
//!
//! Rows travel as a JSON parameter, and Postgres gives them the table's types.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field};
use async_trait::async_trait;
use dovetail_formats::results::objects;
use dovetail_query::changes::Change;
use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::meaning::column_type;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::snapshot::Snapshot;
use itertools::Itertools;
use tokio_postgres::Client;

use super::{Target, chunks};
use crate::reads::queries::quoted;
use crate::remote::{Database, failure};

pub(super) struct Mirror {
    client: Client,
    /// In quotes.
    table: String,
    key: Vec<usize>,
}

impl Mirror {
    pub(super) async fn open(url: &Secret, table: &str, key: Vec<usize>) -> Result<Self> {
        let name = format!("dovetail sink {:016x}", twox_hash::XxHash3_64::oneshot(table.as_bytes()));
        let client = Database::new(url)?.connect(&name).await?;
        // A predecessor that has stalled must not finish its transaction later.
        let evict = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1
            AND datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()";
        client.execute(evict, &[&name]).await.map_err(failure)?;
        let quote = "SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident($1)) part";
        Ok(Self { table: client.query_one(quote, &[&table]).await.map_err(failure)?.get(0), client, key })
    }

    /// Without `removed`, every row goes.
    async fn write(&mut self, removed: Option<RecordBatch>, added: RecordBatch) -> Result<()> {
        let (table, fields) = (&self.table, added.schema_ref().fields());
        let (sent, names) = (
            format!("json_populate_recordset(NULL::{table}, $1::text::json)"),
            fields.iter().map(|field| quoted(field.name())).collect_vec(),
        );
        let list = |rows: &RecordBatch| Ok::<_, Error>(format!("[{}]", objects(rows)?.join(",")));
        let transaction = self.client.transaction().await.map_err(failure)?;
        match removed.filter(|_| !self.key.is_empty()) {
            Some(removed) => {
                for keys in chunks(&removed.project(&self.key)?).collect_vec() {
                    // Only `=` can use an index.
                    let test = |(&column, values): (&usize, &ArrayRef)| {
                        let operator = if values.null_count() > 0 { "IS NOT DISTINCT FROM" } else { "=" };
                        format!("held.{0} {operator} gone.{0}", names[column])
                    };
                    let tests = self.key.iter().zip(keys.columns()).map(test).join(" AND ");
                    let delete = format!("DELETE FROM {table} held USING {sent} gone WHERE {tests}");
                    transaction.execute(&delete, &[&list(&keys)?]).await.map_err(failure)?;
                }
            }
            None => transaction.batch_execute(&format!("DELETE FROM {table}")).await.map_err(failure)?,
        }
        let insert = format!("INSERT INTO {table} ({0}) SELECT {0} FROM {sent}", names.join(", "));
        for rows in chunks(&added).collect_vec() {
            transaction.execute(&insert, &[&list(&rows)?]).await.map_err(failure)?;
        }
        transaction.commit().await.map_err(failure)
    }
}

#[async_trait]
impl Target for Mirror {
    async fn replace(&mut self, rows: RecordBatch, _: &Snapshot) -> Result<()> {
        let table = &self.table;
        if self.client.query_one("SELECT to_regclass($1) IS NULL", &[table]).await.map_err(failure)?.get(0) {
            let fields = rows.schema_ref().fields();
            let columns =
                fields.iter().map(|field| format!("{} {}", quoted(field.name()), postgres_type(field)));
            let key = self.key.iter().map(|&column| quoted(fields[column].name())).join(", ");
            let parts = columns.chain((!key.is_empty()).then(|| format!("UNIQUE ({key})"))).join(", ");
            self.client.batch_execute(&format!("CREATE TABLE {table} ({parts})")).await.map_err(failure)?;
        }
        self.write(None, rows).await
    }

    async fn change(&mut self, change: Change, _: &Snapshot) -> Result<bool> {
        self.write(Some(change.removed), change.added).await.map(|()| true)
    }

    async fn check(&mut self) -> Result<()> {
        self.client.batch_execute(&format!("SELECT FROM {} LIMIT 0", self.table)).await.map_err(failure)
    }
}

fn postgres_type(field: &Field) -> String {
    match field.data_type() {
        DataType::Timestamp(_, Some(_)) => "TIMESTAMPTZ".into(),
        kind if kind.is_floating() => "DOUBLE PRECISION".into(),
        kind if kind.is_nested() => "JSON".into(),
        DataType::Binary | DataType::Null => "TEXT".into(),
        _ => column_type(field),
    }
}
