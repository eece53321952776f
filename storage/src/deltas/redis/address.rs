//! Where a deployment's keys are in Redis.
//!
//! ```text
//! {namespace}:lease                       the worker that leads; it expires
//! {namespace}:present                     the workers that run, each with the time when it was last heard
//! {namespace}:workers                     those that have a changelog
//! {namespace}:lease:WORKER                the epoch of its changelog; it expires
//! {namespace}:deltas:WORKER               the changelog
//! {namespace}:landing:RUN:WORKER[:SIDE]   its deltas from before and after a run; they expire
//! ```

use std::time::Duration;

use dovetail_shared_logic::{Error, Result};
use redis::{Client, Cmd, Connection, FromRedisValue, RedisError, ScriptInvocation};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Address {
    client: Client,
    prefix: String,
}

impl Address {
    /// Fails if Redis does not answer. No message holds the URL, as it may hold a password.
    pub fn reach(url: &str, namespace: &str) -> Result<Self> {
        let client = Client::open(url).map_err(|error| {
            Error::invalid(format!(
                "--redis is not of the form redis://[USER:PASSWORD@]HOST[:PORT][/DB]: {error}"
            ))
        })?;
        let address = Self { client, prefix: format!("{{{namespace}}}:") };
        let answer = address.connect().and_then(|mut link| link.query::<()>(&redis::cmd("PING")));
        answer.map_err(|error| Error::unavailable(format!("{error}; check --redis")))?;
        Ok(address)
    }

    pub fn connect(&self) -> Result<Link> {
        let open = || -> Result<Connection, RedisError> {
            let connection = self.client.get_connection_with_timeout(TIMEOUT)?;
            connection.set_read_timeout(Some(TIMEOUT))?;
            connection.set_write_timeout(Some(TIMEOUT))?;
            Ok(connection)
        };
        Ok(Link { connection: open().map_err(|error| self.failure(error))?, address: self.clone() })
    }

    fn failure(&self, error: RedisError) -> Error {
        Error::unavailable(format!("Redis at {}: {error}", self.client.get_connection_info().addr()))
    }
}

/// One connection. After an error it must be dropped, since a late reply would answer the wrong command.
pub struct Link {
    address: Address,
    connection: Connection,
}

impl Link {
    pub fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.address.prefix)
    }

    pub fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        command.query(&mut self.connection).map_err(|error| self.address.failure(error))
    }

    pub fn invoke<T: FromRedisValue>(&mut self, script: &ScriptInvocation) -> Result<T> {
        script.invoke(&mut self.connection).map_err(|error| self.address.failure(error))
    }

    /// Deletes a lease, unless it has passed on.
    pub fn give_up(&mut self, lease: &str, value: impl redis::ToRedisArgs) -> Result<()> {
        let script = redis::Script::new(
            "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end",
        );
        self.invoke(script.key(lease).arg(value))
    }
}
