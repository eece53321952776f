//! A worker's changelog in Redis, and every command that touches it.
//!
//! ```text
//! changelog   a stream of the current epoch's entries, with the ids <epoch>-0, <epoch>-1…
//! entry       data: a piece of a message; last: whether it ends the message; crc: of the data
//! ```

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::LazyLock;

use dovetail_shared_logic::{Error, Result};
use redis::{Script, ScriptInvocation};

use super::address::Link;
use super::{BEAT, LEASE};

/// Small enough that no command keeps Redis from its other clients for long.
pub const PIECE_BYTES: usize = 512 << 10;
/// Of each changelog.
const ENTRIES_PER_READ: usize = 16;

/// Starts an epoch, and removes the changelogs of workers that are gone, with that of format 1, which had no worker's
/// name. Epochs come from Redis's clock, so that they rise across a flush. Deleting comes first, which a Redis that is
/// out of memory allows.
static BEGIN: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time, earlier = redis.call('TIME'), tonumber(redis.call('GET', KEYS[1])) or 0
         local epoch = string.format('%.0f', math.max(time[1] * 1000000 + time[2], earlier + 1))
         redis.call('DEL', KEYS[1], KEYS[2], ARGV[3] .. 'deltas')
         for _, worker in ipairs(redis.call('SMEMBERS', KEYS[3])) do
             if redis.call('EXISTS', ARGV[3] .. 'lease:' .. worker) == 0 then
                 redis.call('DEL', ARGV[3] .. 'deltas:' .. worker)
                 redis.call('SREM', KEYS[3], worker)
             end
         end
         redis.call('SET', KEYS[1], epoch, 'PX', ARGV[2])
         redis.call('SADD', KEYS[3], ARGV[1])
         return epoch",
    )
});

/// Renews the lease and appends any entry given, if the keys are as the writer left them.
static APPEND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('GET', KEYS[1]) ~= ARGV[2] or redis.call('XLEN', KEYS[2]) ~= tonumber(ARGV[3])
             or redis.call('SISMEMBER', KEYS[3], ARGV[1]) == 0 then
             return 0
         end
         if ARGV[5] then redis.call('XADD', KEYS[2], unpack(ARGV, 5)) end
         return redis.call('PEXPIRE', KEYS[1], ARGV[4])",
    )
});

static HOLDS: LazyLock<Script> =
    LazyLock::new(|| Script::new("return #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])"));

/// An entry's place in its changelog. The default stands before every entry.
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

/// Some entries of one changelog.
pub struct Stretch {
    pub entries: Vec<Result<Entry>>,
    /// Whether they are all that there is.
    pub is_all: bool,
}

impl Link {
    fn lease_of(&self, worker: &str) -> String {
        self.key(format_args!("lease:{worker}"))
    }

    fn changelog_of(&self, worker: &str) -> String {
        self.key(format_args!("deltas:{worker}"))
    }

    /// A call of `script` with the keys and the name of `worker`.
    fn about(&self, script: &'static Script, worker: &str) -> ScriptInvocation<'static> {
        let mut call = script.key(self.lease_of(worker));
        call.key(self.changelog_of(worker)).key(self.key("workers")).arg(worker);
        call
    }

    /// Those that have a changelog. Some may be gone.
    pub fn workers(&mut self) -> Result<Vec<String>> {
        let key = self.key("workers");
        self.query(redis::cmd("SMEMBERS").arg(key))
    }

    pub fn is_writing(&mut self, worker: &str) -> Result<bool> {
        let key = self.lease_of(worker);
        self.query(redis::cmd("EXISTS").arg(key))
    }

    /// Empties the worker's changelog. Any earlier writer of it is fenced.
    pub fn begin<'a>(&'a mut self, worker: &'a str) -> Result<Epoch<'a>> {
        let mut call = self.about(&BEGIN, worker);
        call.arg(LEASE.as_millis() as u64).arg(self.key(""));
        let next = EntryId { epoch: self.invoke(&call)?, number: 0 };
        Ok(Epoch { link: self, worker, next, piece: Vec::new(), bytes: 0 })
    }

    /// For each worker, the entries after its cursor. With `wait`, none at all come only after a beat.
    pub fn read(&mut self, cursors: &[(&str, EntryId)], wait: bool) -> Result<Vec<Stretch>> {
        let keys: Vec<_> = cursors.iter().map(|(worker, _)| self.changelog_of(worker)).collect();
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(ENTRIES_PER_READ).arg(wait.then_some(("BLOCK", BEAT.as_millis() as u64)));
        command
            .arg("STREAMS")
            .arg(&keys)
            .arg(Vec::from_iter(cursors.iter().map(|(_, cursor)| cursor.to_string())));
        let found: Option<Vec<(String, RawEntries)>> = self.query(&command)?;
        let mut found: HashMap<_, _> = found.into_iter().flatten().collect();
        let parse = |(id, fields): (String, Fields)| {
            Entry::parse(&id, fields).ok_or_else(|| Error::damaged(format!("entry {id} in Redis is damaged")))
        };
        let stretch = |key| {
            let entries = found.remove(key).unwrap_or_default();
            Stretch {
                is_all: entries.len() < ENTRIES_PER_READ,
                entries: entries.into_iter().map(parse).collect(),
            }
        };
        Ok(keys.iter().map(stretch).collect())
    }

    pub fn holds(&mut self, worker: &str, id: EntryId) -> Result<bool> {
        let key = self.changelog_of(worker);
        self.invoke(HOLDS.key(key).arg(id.to_string()))
    }
}

/// The right to append. A message is written as bytes, and ended with [`Self::end_message`].
pub struct Epoch<'a> {
    link: &'a mut Link,
    worker: &'a str,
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
        self.if_unchanged(&self.guarded())
    }

    /// The changelog stays until another worker starts an epoch.
    pub fn resign(self) -> Result<()> {
        let lease = self.link.lease_of(self.worker);
        self.link.give_up(&lease, self.next.epoch)
    }

    fn append(&mut self, is_last: bool) -> Result<()> {
        let mut script = self.guarded();
        script.arg(self.next.to_string()).arg(("last", is_last)).arg(("crc", crc32fast::hash(&self.piece)));
        script.arg("data").arg(&self.piece[..]);
        self.if_unchanged(&script)?;
        self.next.number += 1;
        self.bytes += self.piece.len();
        self.piece.clear();
        Ok(())
    }

    fn guarded(&self) -> ScriptInvocation<'static> {
        let mut call = self.link.about(&APPEND, self.worker);
        call.arg((self.next.epoch, self.next.number, LEASE.as_millis() as u64));
        call
    }

    fn if_unchanged(&mut self, script: &ScriptInvocation) -> Result<()> {
        match self.link.invoke(script)? {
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
