//! Keeps a Redis hash for each row of a view. With the prefix `usage:` and the key (`eu:1`, NULL):
//!
//! ```text
//! usage:eu%3A1:%00     the row, with a field for each column that is not NULL
//! usage:%keys          the set of all such names, so that no other key under the prefix is ever deleted
//! usage:%writer        whose turn it is. A predecessor's writes fail on it, and so do ours after a flush.
//! ```

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use dovetail_formats::results::objects;
use dovetail_query::changes::Change;
use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::snapshot::Snapshot;
use itertools::Itertools;
use parking_lot::Mutex;
use redis::{Commands, Connection, Pipeline, RedisError};
use serde_json::value::RawValue;

use super::{CHUNK_ROWS, Target, chunks};
use crate::host::{Host, blocking};
use crate::remote::{self, TIMEOUT};

pub(super) struct Mirror(Arc<Writer>);

struct Writer {
    connection: Mutex<Connection>,
    prefix: String,
    key: Vec<usize>,
    token: String,
}

/// The name of a row's hash, and its fields.
type Hash = (String, Vec<(String, String)>);

impl Mirror {
    pub(super) async fn open(host: Arc<Host>, url: &Secret, prefix: &str, key: Vec<usize>) -> Result<Self> {
        let (client, prefix, token) =
            (remote::redis(url)?, prefix.to_owned(), uuid::Uuid::new_v4().to_string());
        let connect = move || {
            let mut connection = client.get_connection_with_timeout(TIMEOUT)?;
            connection.set_read_timeout(Some(TIMEOUT)).and(connection.set_write_timeout(Some(TIMEOUT)))?;
            connection.set::<_, _, ()>(format!("{prefix}%writer"), &token)?;
            Ok(Self(Arc::new(Writer { connection: Mutex::new(connection), prefix, key, token })))
        };
        blocking(&host, |_| connect().map_err(failure)).await
    }
}

#[async_trait]
impl Target for Mirror {
    async fn replace(&mut self, rows: RecordBatch, _: &Snapshot) -> Result<()> {
        blocking(&self.0, move |writer| {
            let held =
                writer.connection.lock().smembers(format!("{}%keys", writer.prefix)).map_err(failure)?;
            writer.write(held, &rows)
        })
        .await
    }

    async fn change(&mut self, change: Change, _: &Snapshot) -> Result<bool> {
        blocking(&self.0, move |writer| {
            let removed = writer.hashes(&change.removed)?.into_iter().map(|(name, _)| name).collect();
            writer.write(removed, &change.added).map(|()| true)
        })
        .await
    }

    async fn check(&mut self) -> Result<()> {
        blocking(&self.0, |writer| writer.commit(redis::pipe().ping())).await
    }
}

impl Writer {
    fn write(&self, mut removed: HashSet<String>, added: &RecordBatch) -> Result<()> {
        let keys = format!("{}%keys", self.prefix);
        for rows in chunks(added) {
            let mut commands = redis::pipe();
            for (name, fields) in self.hashes(&rows)? {
                removed.remove(&name);
                commands.del(&name).sadd(&keys, &name);
                if !fields.is_empty() {
                    commands.hset_multiple(&name, &fields);
                }
            }
            self.commit(&mut commands)?;
        }
        let removed = Vec::from_iter(removed);
        removed
            .chunks(CHUNK_ROWS)
            .try_for_each(|names| self.commit(redis::pipe().del(names).srem(&keys, names)))
    }

    /// Runs all of `commands`, or none if it is no longer this writer's turn.
    fn commit(&self, commands: &mut Pipeline) -> Result<()> {
        let (connection, turn) = (&mut *self.connection.lock(), format!("{}%writer", self.prefix));
        let (writer,): (Option<String>,) =
            redis::pipe().cmd("WATCH").arg(&turn).ignore().get(&turn).query(connection).map_err(failure)?;
        let is_done = writer.as_ref() == Some(&self.token)
            && commands.atomic().query::<Option<()>>(connection).map_err(failure)?.is_some();
        if is_done {
            Ok(())
        } else {
            Err(Error::unavailable("Redis has lost the mirror, or another sink has the same prefix"))
        }
    }

    fn hashes(&self, rows: &RecordBatch) -> Result<Vec<Hash>> {
        let names = rows.schema_ref().fields().iter().map(|field| field.name()).collect_vec();
        let hash = |object: &String| {
            let row: HashMap<String, Option<&RawValue>> =
                serde_json::from_str(object).map_err(|error| Error::internal(error.to_string()))?;
            let text = |name: &String| {
                row[name]
                    .map(|json| serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned()))
            };
            let part = |&column: &usize| {
                text(names[column])
                    .map_or("%00".into(), |text: String| text.replace('%', "%25").replace(':', "%3A"))
            };
            let fields = names.iter().filter_map(|&name| Some((name.clone(), text(name)?)));
            Ok((format!("{}{}", self.prefix, self.key.iter().map(part).join(":")), fields.collect()))
        };
        objects(rows)?.iter().map(hash).collect()
    }
}

fn failure(error: RedisError) -> Error {
    Error::unavailable(format!("cannot write to Redis: {error}"))
}
