//! Reading the rows of one part, a stretch of keys at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BinaryArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::SchemaRef;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::state::{Block, Change, KeyRange, Stack, align};
use dovetail_storage::log::Batches;
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::key_filter::KeyFilter;
use crate::part_table::Form;

/// Fewer pieces than this are cheaper to copy into one batch than to pass through a plan by themselves.
const FEW_PIECES: usize = 512;

pub(crate) struct PartRead {
    pub stack: Stack,
    pub form: Form,
    pub range: KeyRange,
    pub filter: KeyFilter,
    /// If set, only these keys are read.
    pub keys: Option<Arc<[BinaryArray]>>,
    pub columns: Vec<usize>,
    /// Of those columns.
    pub schema: SchemaRef,
    pub _lease: Arc<Manifest>,
}

impl PartRead {
    pub fn rows(self: Arc<Self>) -> Batches {
        let changes: Box<dyn Iterator<Item = Result<Vec<Change>>> + Send> = if let Some(keys) = &self.keys {
            let is_in_range = |key: &&[u8]| **key >= *self.range.low && self.range.reaches(key);
            let keys = keys.iter().flatten().flatten().filter(is_in_range).sorted().dedup().collect_vec();
            Box::new(std::iter::once(self.stack.gather(&keys).and_then(|blocks| self.finish(&blocks))))
        } else {
            let slices = align(self.stack.scans(&self.range));
            Box::new(slices.map(move |slice| self.finish(&slice?.into_iter().flatten().collect_vec())))
        };
        Box::new(changes.flatten_ok().map_ok(Change::repeated).flatten_ok().map(Result::flatten))
    }

    fn finish(&self, blocks: &[Block]) -> Result<Vec<Change>> {
        if self.form == Form::Pieces
            && let Some(pieces) = self.pieces(blocks)?
        {
            return Ok(pieces.into_iter().map(Change::added).collect());
        }
        let mut passed = Vec::new();
        for block in blocks {
            let chosen = self.filter.passing(&block.entries)?;
            match stretches(&chosen) {
                Some(stretches) => passed.extend(stretches.into_iter().map(|rows| block.slice(rows))),
                None => passed.push(block.filter(&chosen)?),
            }
        }
        Ok(vec![match self.form {
            Form::States => Change::added(self.stack.merger.states(&passed, &self.columns)?),
            Form::Finished | Form::Pieces => self.stack.merger.rows(&passed, &self.columns)?,
        }])
    }

    /// A row for each entry that passes, unless some must be merged. Only the chosen columns are ever copied.
    fn pieces(&self, blocks: &[Block]) -> Result<Option<Vec<RecordBatch>>> {
        let columns = blocks.iter().map(|block| self.stack.merger.pieces(block, &self.columns));
        let Some(columns) = columns.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut pieces = Vec::new();
        for (block, columns) in blocks.iter().zip(columns) {
            let options = RecordBatchOptions::new().with_row_count(Some(block.len()));
            let rows = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
            let chosen = self.filter.passing(&block.entries)?;
            match stretches(&chosen) {
                Some(stretches) => {
                    pieces.extend(stretches.iter().map(|some| rows.slice(some.start, some.len())))
                }
                None => pieces.push(filter_record_batch(&rows, &chosen)?),
            }
        }
        let few = pieces.extract_if(.., |rows| rows.num_rows() < FEW_PIECES).collect_vec();
        pieces.extend((!few.is_empty()).then(|| concat_batches(&self.schema, &few)).transpose()?);
        Ok(Some(pieces))
    }
}

/// The `chosen` rows, if they are a few stretches, which need no copy.
fn stretches(chosen: &BooleanArray) -> Option<Vec<Range<usize>>> {
    const MOST: usize = 4;
    let stretches = chosen.values().set_slices().take(MOST + 1).map(|(start, end)| start..end).collect_vec();
    (stretches.len() <= MOST).then_some(stretches)
}
