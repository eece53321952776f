//! The table that a stream follows, and whether it can be followed.

use std::collections::BTreeSet;

use dovetail_shared_logic::catalog::Stream;
use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;
use tokio_postgres::Client;

use super::failure;

const TABLE: &str = "
    SELECT c.oid, format('%s%I.%I', CASE c.relkind WHEN 'r' THEN 'ONLY ' END, n.nspname, c.relname), c.relreplident::text,
        current_setting('wal_level'), r.rolreplication OR r.rolsuper OR EXISTS (
            SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'member')),
        pg_has_role(c.relowner, 'usage'), has_database_privilege(current_database(), 'create')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, pg_roles r
    WHERE c.oid = to_regclass($1) AND c.relkind IN ('r', 'p') AND r.rolname = current_user";
const COLUMNS: &str = "
    SELECT attname::text, format_type(atttypid, atttypmod) || ' ' || attnum FROM pg_attribute
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";
/// The columns of each unique index, and whether changes name their rows by it.
const KEYS: &str = "
    SELECT ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])),
        CASE $2 WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident ELSE $2 = 'f' END
    FROM pg_index WHERE indrelid = $1 AND indisunique AND indimmediate AND indpred IS NULL AND indexprs IS NULL";

#[derive(Clone, PartialEq)]
pub(crate) struct Table {
    /// As `FROM` and a publication take it.
    pub sql_name: String,
    /// The source's name for each column of the stream that is not computed.
    pub columns: Vec<String>,
    /// Changes whenever rows that were copied earlier may no longer be what a copy would give.
    pub shape: String,
}

impl Table {
    /// Each error names the setting to change.
    pub(crate) async fn inspect(client: &Client, stream: &Stream) -> Result<Self> {
        let name = stream.options.table.as_deref().unwrap_or_default();
        let refuse = |fault: String| Error::invalid(format!("{} cannot follow {name}: {fault}", stream.name));
        let table = client.query_opt(TABLE, &[&name]).await.map_err(failure)?;
        let table =
            table.ok_or_else(|| refuse("the database has no such table; correct the option table".into()))?;
        let (oid, identity, level): (u32, String, String) = (table.get(0), table.get(2), table.get(3));
        let needs = [
            (level == "logical", "set the source's wal_level to logical, and restart it"),
            (table.get(4), "its user needs the attribute REPLICATION"),
            (table.get(5), "its user must be the table's OWNER, or a member of that role, to publish it"),
            (table.get(6), "its user needs the privilege CREATE on the database, to make a publication"),
        ];
        if let Some((_, need)) = needs.into_iter().find(|(is_met, _)| !is_met) {
            return Err(refuse(need.into()));
        }

        let theirs = client.query(COLUMNS, &[&oid]).await.map_err(failure)?;
        let (mut columns, mut key, mut shape) =
            (Vec::new(), BTreeSet::new(), format!("{oid} {}", stream.revision()));
        for column in stream.columns.iter().filter(|column| column.computed.is_none()) {
            let alike = theirs
                .iter()
                .filter(|row| row.get::<_, &str>(0).to_lowercase() == column.name.to_lowercase());
            let found = alike.max_by_key(|row| row.get::<_, &str>(0) == column.name);
            let found = found
                .ok_or_else(|| refuse(format!("it has no column {}, or that is generated", column.name)))?;
            shape += &format!(", {}", found.get::<_, &str>(1));
            key.extend(stream.key().contains(&column.name).then(|| found.get::<_, String>(0)));
            columns.push(found.get(0));
        }

        let indexes = client.query(KEYS, &[&oid, &identity]).await.map_err(failure)?;
        let fitting =
            indexes.iter().filter(|index| key == BTreeSet::from_iter(index.get::<_, Vec<String>>(0)));
        match fitting.map(|index| index.get(1)).max() {
            Some(true) => Ok(Self { sql_name: table.get(1), columns, shape }),
            // A table that is published without one could no longer be updated.
            Some(false) => Err(refuse(
                "its REPLICA IDENTITY is not the stream's primary_key; set it to that index, or to FULL"
                    .into(),
            )),
            None => Err(refuse(format!(
                "it has no primary key or unique index on ({}) that is checked at once; correct the option primary_key",
                key.iter().join(", ")
            ))),
        }
    }
}
