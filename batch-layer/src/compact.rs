//! Compaction of the master dataset: merges the small files that continuous archiving leaves.
//!
//! Only files of one stream, partition and date merge, and only those of like size, so an event is
//! rewritten a few times in its life. Readers select log events by `_offset`, so a merge changes no answer.
//! A load is selected by its files, which are therefore left alone.

use std::sync::Arc;

use dovetail_formats::Decoder;
use dovetail_shared_logic::catalog::Stream;
use dovetail_shared_logic::{Partition, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{Manifest, MasterFile};
use dovetail_storage::master::{MasterReader, MasterWriter};
use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use crate::archive::Archiver;

/// A tier merges when it has this many files, and the next tier's files are this many times as large.
const FAN_IN: usize = 8;
const MOST_INPUTS: usize = 64;
/// The first tier ends at `FAN_IN` times this size.
const SMALL_BYTES: u64 = 16 << 10;
/// Files of this size are left as they are.
const LARGE_BYTES: u64 = 8 << 20;

struct Merge {
    stream: Arc<Stream>,
    erasures: u64,
    /// In order of offset.
    inputs: Vec<MasterFile>,
}

/// Makes one merge if any is due, and says whether one was.
pub(crate) fn compact(storage: &Storage, archiver: &Archiver, stop: &CancellationToken) -> Result<bool> {
    let Some(_alone) = archiver.rewriting.try_write() else { return Ok(false) };
    // The lease on the inputs.
    let manifest = storage.manifests.latest();
    let Some(merge) = choose(&manifest) else { return Ok(false) };
    merge
        .run(storage, stop)
        .map_err(|error| error.within(format_args!("compacting {}", merge.stream.name)))?;
    Ok(true)
}

fn choose(manifest: &Manifest) -> Option<Merge> {
    manifest.archives.iter().find_map(|(&id, archive)| {
        let tier = |file: &MasterFile| (file.bytes / SMALL_BYTES).max(1).ilog(FAN_IN as u64);
        let fullest = (archive.files.iter())
            .filter(|file| file.partition != Partition::LOADS && file.bytes < LARGE_BYTES)
            .into_group_map_by(|file| (file.partition, file.date, tier(file)))
            .into_values()
            .max_by_key(Vec::len)
            .filter(|files| files.len() >= FAN_IN)?;
        let inputs = fullest.into_iter().sorted_by_key(|file| file.offsets.start).take(MOST_INPUTS).cloned();
        let stream = manifest.catalog.stream(id)?.clone();
        Some(Merge { stream, erasures: archive.erasures, inputs: inputs.collect() })
    })
}

impl Merge {
    fn run(&self, storage: &Storage, stop: &CancellationToken) -> Result<()> {
        let Some(first) = self.inputs.first() else { return Ok(()) };
        let decoder = Decoder::new(self.stream.clone())?;
        let writer = storage.manifests.writer()?;
        let mut master = MasterWriter::new(&storage.store, &writer, &self.stream, first.partition)
            .mixed(first.date.is_none());
        for input in &self.inputs {
            if stop.is_cancelled() {
                return Ok(());
            }
            for events in MasterReader::open(&storage.store, input)?.all() {
                master.write(&decoder.complete(&events?)?)?;
            }
        }
        let outputs = master.finish()?;

        writer.commit(|manifest| {
            // Otherwise the output could bring erased events back, or hold some a second time.
            let is_current = manifest.archives.get(&self.stream.id).is_some_and(|archive| {
                archive.erasures == self.erasures
                    && self.inputs.iter().all(|input| archive.files.contains(&input.path))
            });
            if is_current {
                let files = &mut manifest.archive_mut(self.stream.id).files;
                self.inputs.iter().for_each(|input| _ = files.remove(&input.path));
                files.extend(outputs.iter().cloned());
            }
            Ok(())
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Fixture, STREAM};

    fn with_files(count: i64) -> Fixture {
        let fixture = Fixture::new();
        (0..count).for_each(|n| fixture.send_and_archive(n..n + 1));
        fixture
    }

    #[test]
    fn a_full_tier_merges_across_an_added_column() {
        let (fixture, stop) = (with_files(7), CancellationToken::new());
        assert!(!compact(&fixture.storage, &Archiver::new(fixture.storage.clone()), &stop).unwrap());
        fixture.add_column();
        fixture.send_and_archive(7..8);
        assert!(compact(&fixture.storage, &Archiver::new(fixture.storage.clone()), &stop).unwrap());
        assert_eq!(
            fixture.files().iter().map(|file| (file.offsets.clone(), file.rows)).collect_vec(),
            [(0..8, 8)]
        );
        assert_eq!(fixture.archived("double"), (0..16).step_by(2).collect_vec());
    }

    #[test]
    fn loads_and_files_of_other_dates_or_sizes_stay_apart() {
        let manifest = with_files(8).storage.manifests.latest();
        let is_due = |change: fn(&mut [MasterFile])| {
            let mut manifest = Manifest::clone(&manifest);
            let mut files = manifest.files(STREAM).cloned().collect_vec();
            change(&mut files);
            manifest.archive_mut(STREAM).files = files.into_iter().collect();
            choose(&manifest).is_some()
        };
        assert!(is_due(|_| {}));
        assert!(!is_due(|files| files[0].date = None));
        assert!(!is_due(|files| files[0].bytes = 1 << 20));
        assert!(!is_due(|files| files.iter_mut().for_each(|file| file.bytes = LARGE_BYTES)));
        assert!(!is_due(|files| files.iter_mut().for_each(|file| file.partition = Partition::LOADS)));
    }

    #[test]
    fn a_merge_gives_up_if_the_archive_changed_under_it() {
        let changes: [fn(&mut Manifest); 2] = [
            |manifest| manifest.archive_mut(STREAM).erasures += 1,
            |manifest| manifest.archive_mut(STREAM).files = manifest.files(STREAM).skip(1).cloned().collect(),
        ];
        for change in changes {
            let fixture = with_files(8);
            let merge = choose(&fixture.storage.manifests.latest()).unwrap();
            fixture.commit(change);
            let before = fixture.files();
            merge.run(&fixture.storage, &CancellationToken::new()).unwrap();
            assert_eq!(fixture.files(), before);
        }
    }
}
