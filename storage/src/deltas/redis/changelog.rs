//! The two keys in Redis, and every command that touches them.
//!
//! ```text
//! {namespace}:lease    "<epoch> <process>", which expires
//! {namespace}:deltas   a stream of the current epoch's entries, with the ids <epoch>-0, <epoch>-1…
//! entry                data: a piece of a message; last: whether it ends the message; crc: of the data
//! ```

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use dovetail_shared_logic::{Error, Result};
use redis::{Client, Connection, RedisError, Script, ScriptInvocation};

use super::{BEAT, LEASE};

/// Small enough that no command keeps Redis from its other clients for long.
const PIECE_BYTES: usize = 512 << 10;
const ENTRIES_PER_READ: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Starts an epoch, unless another process holds the lease. Epochs come from Redis's clock, so that they rise
/// across a flush. Deleting comes first, which a Redis that is out of memory allows.
static BEGIN: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local epoch, holder = string.match(redis.call('GET', KEYS[1]) or '0 ', '^(%d+) (.*)$')
         if holder and holder ~= '' and holder ~= ARGV[1] then return false end
         local time = redis.call('TIME')
         epoch = string.format('%.0f', math.max(time[1] * 1000000 + time[2], (epoch or 0) + 1))
         redis.call('DEL', KEYS[1], KEYS[2])
         redis.call('SET', KEYS[1], epoch .. ' ' .. ARGV[1], 'PX', ARGV[2])
         return epoch",
    )
});

/// Renews the lease and appends any entry given, if the lease and the stream are as the writer left them.
static APPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('GET', KEYS[1]) ~= ARGV[1] or redis.call('XLEN', KEYS[2]) ~= tonumber(ARGV[2]) then
             return 0
         end
         if ARGV[4] then redis.call('XADD', KEYS[2], unpack(ARGV, 4)) end
         return redis.call('PEXPIRE', KEYS[1], ARGV[3])",
    )
});

static RESIGN: LazyLock<Script> = LazyLock::new(|| {
    Script::new("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")
});

static HOLDS: LazyLock<Script> =
    LazyLock::new(|| Script::new("return #redis.call('XRANGE', KEYS[2], ARGV[1], ARGV[1])"));

#[derive(Clone)]
pub struct Address {
    client: Client,
    lease: String,
    stream: String,
}

impl Address {
    /// Fails if Redis does not answer. No message holds the URL, as it may hold a password.
    pub fn reach(url: &str, namespace: &str) -> Result<Self> {
        let client = Client::open(url).map_err(|error| {
            Error::invalid(format!(
                "--redis is not of the form redis://[USER:PASSWORD@]HOST[:PORT][/DB]: {error}"
            ))
        })?;
        let address = Self {
            client,
            lease: format!("{{{namespace}}}:lease"),
            stream: format!("{{{namespace}}}:deltas"),
        };
        let answer = address.open().and_then(|mut connection| redis::cmd("PING").exec(&mut connection));
        answer.map_err(|error| Error::unavailable(format!("{}; check --redis", address.failure(error))))?;
        Ok(address)
    }

    pub fn connect(&self) -> Result<Changelog> {
        Ok(Changelog { connection: self.open().map_err(|error| self.failure(error))?, address: self.clone() })
    }

    fn open(&self) -> Result<Connection, RedisError> {
        let connection = self.client.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }

    fn failure(&self, error: RedisError) -> Error {
        Error::unavailable(format!("Redis at {}: {error}", self.client.get_connection_info().addr()))
    }
}

/// An entry's place in the changelog. The default stands before every entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryId {
    pub epoch: u64,
    pub number: u64,
}

impl std::fmt::Display for EntryId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.epoch, self.number)
    }
}

pub struct Entry {
    pub id: EntryId,
    pub data: Vec<u8>,
    pub is_last: bool,
}

type Fields = HashMap<String, Vec<u8>>;
type RawEntries = Vec<(String, Fields)>;

impl Entry {
    fn parse(id: &str, mut fields: Fields) -> Option<Self> {
        let (epoch, number) = id.split_once('-')?;
        let data = fields.remove("data")?;
        (*fields.get("crc")? == crc32fast::hash(&data).to_string().as_bytes()).then_some(Self {
            id: EntryId { epoch: epoch.parse().ok()?, number: number.parse().ok()? },
            is_last: fields.get("last")? == b"1",
            data,
        })
    }
}

/// One connection. After an error it must be dropped, since a late reply would answer the wrong command.
pub struct Changelog {
    address: Address,
    connection: Connection,
}

impl Changelog {
    /// Takes the lease and empties the changelog, unless another process holds the lease.
    pub fn begin(&mut self, process: &str) -> Result<Option<Epoch<'_>>> {
        let epoch: Option<u64> = self.invoke(BEGIN.arg(process).arg(LEASE.as_millis() as u64))?;
        Ok(epoch.map(|epoch| Epoch {
            changelog: self,
            lease: format!("{epoch} {process}"),
            next: EntryId { epoch, number: 0 },
            piece: Vec::new(),
            bytes: 0,
        }))
    }

    /// The entries after `cursor`, and whether they are all that there is. With `wait`, none come only after
    /// a beat.
    pub fn read(&mut self, cursor: EntryId, wait: bool) -> Result<(Vec<Entry>, bool)> {
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(ENTRIES_PER_READ).arg(wait.then_some(("BLOCK", BEAT.as_millis() as u64)));
        command.arg("STREAMS").arg(&self.address.stream).arg(cursor.to_string());
        let streams: Option<Vec<(String, RawEntries)>> =
            command.query(&mut self.connection).map_err(|error| self.address.failure(error))?;
        let parse = |(id, fields): (String, Fields)| {
            Entry::parse(&id, fields).ok_or_else(|| Error::damaged(format!("entry {id} in Redis is damaged")))
        };
        let entries = streams.into_iter().flatten().flat_map(|(_, entries)| entries);
        let entries = entries.map(parse).collect::<Result<Vec<_>>>()?;
        let is_all = entries.len() < ENTRIES_PER_READ;
        Ok((entries, is_all))
    }

    pub fn holds(&mut self, id: EntryId) -> Result<bool> {
        self.invoke(&mut HOLDS.arg(id.to_string()))
    }

    fn invoke<T: redis::FromRedisValue>(&mut self, script: &mut ScriptInvocation) -> Result<T> {
        let script = script.key(&self.address.lease).key(&self.address.stream);
        script.invoke(&mut self.connection).map_err(|error| self.address.failure(error))
    }
}

/// The right to append. A message is written as bytes, and ended with [`Self::end_message`].
pub struct Epoch<'a> {
    changelog: &'a mut Changelog,
    lease: String,
    next: EntryId,
    piece: Vec<u8>,
    bytes: usize,
}

impl Epoch<'_> {
    pub fn id(&self) -> u64 {
        self.next.epoch
    }

    /// The size of the messages so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn end_message(&mut self) -> Result<()> {
        self.append(true)
    }

    pub fn renew(&mut self) -> Result<()> {
        self.if_unchanged(&mut self.guarded())
    }

    pub fn resign(self) -> Result<()> {
        self.changelog.invoke(&mut RESIGN.arg(&self.lease))
    }

    fn append(&mut self, is_last: bool) -> Result<()> {
        let mut script = self.guarded();
        script.arg(self.next.to_string()).arg(("last", is_last)).arg(("crc", crc32fast::hash(&self.piece)));
        self.if_unchanged(script.arg("data").arg(&self.piece[..]))?;
        self.next.number += 1;
        self.bytes += self.piece.len();
        self.piece.clear();
        Ok(())
    }

    fn guarded(&self) -> ScriptInvocation<'static> {
        APPEND.arg((&self.lease, self.next.number, LEASE.as_millis() as u64))
    }

    fn if_unchanged(&mut self, script: &mut ScriptInvocation) -> Result<()> {
        match self.changelog.invoke(script)? {
            true => Ok(()),
            false => Err(Error::conflict("the lease has lapsed or passed on, or Redis has lost a key")),
        }
    }
}

impl Write for Epoch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.len() == PIECE_BYTES {
            self.append(false).map_err(io::Error::other)?;
        }
        let taken = bytes.len().min(PIECE_BYTES - self.piece.len());
        self.piece.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    /// Part of a message is of no use to a follower, so there is nothing to hurry.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
