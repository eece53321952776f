//! What the changelog says: one step from a snapshot to a later one.
//!
//! ```text
//! message = header (a line of JSON) run…   the header lists the runs, view by view
//! run     = an Arrow IPC stream            one batch for each block
//! ```
//!
//! Only the parts that queries read are sent.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::{Block, KeyRange, LAYOUT_VERSION, Layout};
use dovetail_shared_logic::{Error, Position, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::runs::trimmed;
use crate::snapshot::{Kept, Snapshot, ViewState};

/// The version of this format, and that of the state in it.
const VERSION: (u32, u32) = (2, LAYOUT_VERSION);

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
    /// Every view in a reset, and those that have changed in an increment.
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
    let results = kept.compiled.parts.iter().positions(|part| part.is_served());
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

/// A message whose runs are still encoded.
pub struct Message {
    pub header: Header,
    bytes: Vec<u8>,
    first_run: usize,
}

impl Message {
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        let foreign =
            || Error::damaged("the deltas in Redis are another release's; run one release in all roles");
        let end = memchr::memchr(b'\n', &bytes).ok_or_else(foreign)?;
        let header = serde_json::from_slice::<Header>(&bytes[..end]).ok();
        let header = header.filter(|header| header.version == VERSION).ok_or_else(foreign)?;
        Ok(Self { header, bytes, first_run: end + 1 })
    }

    pub fn runs(&self) -> Runs<'_> {
        Runs(&self.bytes[self.first_run..])
    }
}

pub struct Runs<'a>(&'a [u8]);

impl Runs<'_> {
    /// The batches of the next run.
    pub fn read(&mut self) -> Result<Vec<RecordBatch>> {
        Ok(StreamReader::try_new(&mut self.0, None)?.try_collect()?)
    }
}
