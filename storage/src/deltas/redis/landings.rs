//! Bringing together what the workers served before a run and what they have after it, so that the leader can look for
//! drift. A worker cannot do that alone: its part of a split view stands on a batch view of all partitions.
//!
//! Each side is a reset, in a list of pieces. A further key, written last, says whether the worker had any.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::Result;

use super::address::{Address, Link};
use super::changelog::PIECE_BYTES;
use super::message::{Inbox, write_reset};
use super::replica::{Context, Replica};
use crate::deltas::Piece;
use crate::deltas::pieces::{join, tilings};
use crate::jobs::JobId;
use crate::snapshot::Snapshot;

/// How long the leader waits for the others' handoffs, and how long Redis keeps what it has not taken.
const PATIENCE: Duration = Duration::from_secs(60);
const LIFETIME: Duration = Duration::from_secs(120);
const LOOK: Duration = Duration::from_millis(50);

pub fn hand_in(address: &Address, run: &JobId, worker: &str, sides: Option<[&Snapshot; 2]>) -> Result<()> {
    let mut link = address.connect()?;
    let mark = mark_of(&link, run, worker);
    if link.query(redis::cmd("EXISTS").arg(&mark))? {
        return Ok(());
    }
    for (side, snapshot) in sides.into_iter().flatten().enumerate() {
        let mut list =
            BufWriter::with_capacity(PIECE_BYTES, List { link: &mut link, key: format!("{mark}:{side}") });
        write_reset(&mut list, 0, snapshot)?;
        list.flush()?;
    }
    link.query(redis::cmd("SET").arg((mark, sides.is_some(), "EX", LIFETIME.as_secs())))
}

pub fn gather(
    address: &Address,
    context: &Context,
    run: &JobId,
    own: [&Snapshot; 2],
    is_wanted: impl Fn() -> bool,
) -> Result<Option<[Snapshot; 2]>> {
    let (mut link, started) = (address.connect()?, Instant::now());
    let (workers, mut sides) = (link.workers()?, [Vec::new(), Vec::new()]);
    for worker in &workers {
        let mark = mark_of(&link, run, worker);
        let has_sides = loop {
            match link.query::<Option<bool>>(redis::cmd("GET").arg(&mark))? {
                None if link.is_writing(worker)? && started.elapsed() < PATIENCE && is_wanted() => {
                    std::thread::sleep(LOOK)
                }
                found => break found == Some(true),
            }
        };
        for (side, (pieces, own)) in sides.iter_mut().zip(own).enumerate().filter(|_| has_sides) {
            let mut inbox = Inbox::new(&context.run_files);
            while let Some(bytes) =
                link.query::<Option<Vec<u8>>>(redis::cmd("LPOP").arg(format!("{mark}:{side}")))?
            {
                inbox.append(&bytes)?;
            }
            inbox.end_message()?;
            let snapshot = Replica::new(context).of_reset(inbox, &own.manifest, 2 * workers.len())?;
            pieces.push(Piece { worker: worker.as_str().into(), snapshot: Arc::new(snapshot) });
        }
    }
    let [before, after] = sides.map(|pieces| tilings(&pieces).first().map(|tiling| join(tiling)));
    Ok(before.zip(after).map(Into::into))
}

fn mark_of(link: &Link, run: &JobId, worker: &str) -> String {
    link.key(format_args!("landing:{run}:{worker}"))
}

struct List<'a> {
    link: &'a mut Link,
    key: String,
}

impl Write for List<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        let script = redis::Script::new(
            "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])",
        );
        self.link
            .invoke::<()>(script.key(&self.key).arg(piece).arg(LIFETIME.as_secs()))
            .map_err(io::Error::other)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
