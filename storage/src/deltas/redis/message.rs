//! What the changelog says: one step from a snapshot to a later one.
//!
//! ```text
//! message = header (a line of JSON) run…   the header lists the runs, view by view
//! run     = an Arrow IPC stream            one batch for each block
//! ```
//!
//! Only the parts that queries read are sent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use dovetail_shared_logic::catalog::{Share, ViewId};
use dovetail_shared_logic::state::{Block, KeyRange, LAYOUT_VERSION, Layout};
use dovetail_shared_logic::{Error, Position, Result};
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use crate::runs::{RunFiles, trimmed};
use crate::snapshot::{Kept, Snapshot, ViewState};

/// The version of this format, and that of the state in it.
const VERSION: (u32, u32) = (3, LAYOUT_VERSION);

/// The entries that each view's results have gained, with their parts.
pub type Additions = BTreeMap<ViewId, Vec<(usize, Block)>>;

#[derive(Serialize, Deserialize)]
pub struct Header {
    version: (u32, u32),
    pub epoch: u64,
    pub manifest: u64,
    /// The manifest's last commit, which tells it from another store's manifest of that number.
    pub commit: Option<Arc<str>>,
    /// `None` in a reset, whose runs start at each view's cut.
    pub from: Option<Position>,
    pub to: Position,
    /// Only a reset has it.
    pub share: Option<Arc<Share>>,
    /// Every view of the share in a reset, and those that have changed in an increment.
    pub views: Vec<ViewHeader>,
}

#[derive(Serialize, Deserialize)]
pub struct ViewHeader {
    pub id: ViewId,
    pub cut: Position,
    /// What its updates have taken so far.
    pub work: Duration,
    /// The part of each run, or why the view has failed.
    pub runs: Result<Vec<usize>>,
}

pub fn write_reset(out: &mut impl Write, epoch: u64, snapshot: &Snapshot) -> Result<()> {
    let parts = |state: &ViewState| {
        Ok(delta_runs(state.kept.as_ref().map_err(Clone::clone)?).map(|(part, _)| part).collect())
    };
    let views = snapshot.views.iter().map(|(&id, state)| (id, parts(state)));
    write_header(out, epoch, None, snapshot, views)?;
    for kept in snapshot.views.values().filter_map(|state| state.kept.as_ref().ok()) {
        for (part, run) in delta_runs(kept) {
            let stack = &kept.stacks[part];
            write_run(out, stack.merger.layout(), stack.runs[run].clone().scan(&KeyRange::default()))?;
        }
    }
    Ok(())
}

/// The part and the number of each run of a delta's results.
fn delta_runs(kept: &Kept) -> impl Iterator<Item = (usize, usize)> {
    let results = (0..kept.stacks.len()).filter(|&part| kept.compiled.parts[part].is_served());
    results.flat_map(|part| (kept.batch_runs[part]..kept.stacks[part].runs.len()).map(move |run| (part, run)))
}

pub fn write_increment(
    out: &mut impl Write,
    epoch: u64,
    from: &Position,
    snapshot: &Snapshot,
    additions: &Additions,
) -> Result<()> {
    let views = additions.iter().map(|(&id, added)| (id, Ok(added.iter().map(|&(part, _)| part).collect())));
    write_header(out, epoch, Some(from), snapshot, views)?;
    for (id, added) in additions {
        let kept = snapshot.views[id].kept.as_ref().map_err(Clone::clone)?;
        for (part, block) in added {
            write_run(out, kept.stacks[*part].merger.layout(), [Ok(block.clone())])?;
        }
    }
    Ok(())
}

fn write_header(
    out: &mut impl Write,
    epoch: u64,
    from: Option<&Position>,
    snapshot: &Snapshot,
    views: impl Iterator<Item = (ViewId, Result<Vec<usize>>)>,
) -> Result<()> {
    let view = |(id, runs)| {
        let state: &ViewState = &snapshot.views[&id];
        ViewHeader { id, cut: state.batch.cut.clone(), work: state.work(), runs }
    };
    let header = Header {
        version: VERSION,
        epoch,
        manifest: snapshot.manifest.number,
        commit: snapshot.manifest.commits.last().cloned(),
        from: from.cloned(),
        to: snapshot.position.clone(),
        share: from.is_none().then(|| snapshot.share.clone()),
        views: views.map(view).collect(),
    };
    serde_json::to_writer(&mut *out, &header).map_err(std::io::Error::from)?;
    Ok(out.write_all(b"\n")?)
}

fn write_run(
    out: &mut impl Write,
    layout: &Layout,
    blocks: impl IntoIterator<Item = Result<Block>>,
) -> Result<()> {
    let mut stream = StreamWriter::try_new(out, &layout.schema)?;
    for block in blocks {
        let columns = block?.entries.columns().iter().map(trimmed).collect();
        stream.write(&RecordBatch::try_new(layout.schema.clone(), columns)?)?;
    }
    Ok(stream.finish()?)
}

/// Messages that have come and are not yet applied. Their runs stay encoded, and move to a file if they are many.
pub struct Inbox {
    spool: SpooledTempFile,
    /// Where the message that has come in part starts.
    partial: u64,
    /// Each with the place of its first run.
    messages: Vec<(Header, u64)>,
}

impl Inbox {
    pub fn new(files: &RunFiles) -> Self {
        Self { spool: files.spool(), partial: 0, messages: Vec::new() }
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.spool.write_all(bytes)?)
    }

    /// Takes what was appended since the last call as one message.
    pub fn end_message(&mut self) -> Result<&Header> {
        let (start, mut line) = (self.partial, Vec::new());
        self.spool.seek(SeekFrom::Start(start))?;
        let length = BufReader::new(&mut self.spool).read_until(b'\n', &mut line)?;
        self.partial = self.spool.seek(SeekFrom::End(0))?;
        let header = serde_json::from_slice::<Header>(&line).ok().filter(|header| header.version == VERSION);
        let foreign =
            || Error::damaged("the deltas in Redis are another release's; run one release in all roles");
        self.messages.push((header.ok_or_else(foreign)?, start + length as u64));
        Ok(&self.messages[self.messages.len() - 1].0)
    }

    /// The headers of its first and its last message.
    pub fn ends(&self) -> Option<(&Header, &Header)> {
        Some((&self.messages.first()?.0, &self.messages.last()?.0))
    }

    /// Gives `apply` each message, with its runs. Only a message that has come in part is left.
    pub fn drain(
        &mut self,
        files: &RunFiles,
        mut apply: impl FnMut(&Header, &mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let Self { mut spool, partial, messages } = std::mem::replace(self, Self::new(files));
        for (header, first_run) in messages {
            spool.seek(SeekFrom::Start(first_run))?;
            apply(&header, &mut BufReader::new(&mut spool))?;
        }
        spool.seek(SeekFrom::Start(partial))?;
        std::io::copy(&mut spool, &mut self.spool)?;
        Ok(())
    }
}

/// The batches of the next run. They must be read to their end.
pub fn read_run(runs: &mut dyn Read) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    Ok(StreamReader::try_new(runs, None)?.map(|batch| Ok(batch?)))
}
