//! What a commit and a start cost, with few and with many master files and views.
//!
//! ```text
//! cargo bench --bench manifest
//! ```
//!
//! Commits are made in this process on a data folder, each synced. The entries of master files are synthetic. Views are
//! real, and the start is that of the real binary, until every view answers.

#[allow(dead_code, unused_imports, reason = "the benchmark needs only part of the tests' harness")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::fs;
use std::time::{Duration, Instant};

use dovetail_shared_logic::Partition;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_storage::Storage;
use dovetail_storage::manifest::{BatchView, Manifest, MasterFile};
use harness::Server;
use serde_json::json;

const STREAM: StreamId = StreamId(1);
const COMMITS: u64 = 2000;

fn file(number: u64) -> MasterFile {
    MasterFile {
        path: format!("master/stream=1/date=2025-06-01/{}-0.parquet", uuid::Uuid::now_v7().simple()),
        partition: Partition::FIRST,
        offsets: 0..0,
        rows: 1_000_000,
        bytes: 8 << 20,
        checksum: number as u32,
        min_time: 1_748_736_000_000_000,
        max_time: 1_748_822_399_000_000,
        date: chrono::NaiveDate::from_ymd_opt(2025, 6, 1),
    }
}

fn written_bytes() -> u64 {
    let figures = fs::read_to_string("/proc/self/io").unwrap();
    figures.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}

fn measure(files: u64, views: usize) {
    let mut server = Server::with(&["CREATE STREAM e (k TEXT, v BIGINT)"]);
    let view =
        |n| format!("CREATE MATERIALIZED VIEW v{n} AS SELECT k, sum(v + {n}) AS total FROM e GROUP BY k");
    (0..views).for_each(|n| server.define(&[&view(n)]));
    server.send("e", json!([{"k": "a", "v": 1}]));
    server.full_run();
    server.terminate();

    let storage = Storage::open(&server.data(), 0).unwrap();
    let commit = |edit: &dyn Fn(&mut Manifest)| {
        let edit = |manifest: &mut Manifest| {
            edit(manifest);
            Ok(())
        };
        storage.manifests.commit(edit).unwrap();
        storage.manifests.release(Duration::ZERO);
    };
    for first in (0..files).step_by(10_000) {
        commit(&|manifest| {
            manifest.archive_mut(STREAM).files.extend((first..files.min(first + 10_000)).map(file))
        });
    }
    commit(&|manifest| manifest.archive_mut(STREAM).files.insert(file(0)));
    // Each is like the landing of a load: it adds a file, and replaces a batch view.
    let original = storage.manifests.latest();
    let batches: Vec<_> = original.batch_views.iter().collect();
    let (started, before) = (Instant::now(), written_bytes());
    for number in 0..COMMITS {
        commit(&|manifest| {
            manifest.archive_mut(STREAM).files.insert(file(number));
            let (&id, batch) = batches[number as usize % views];
            manifest
                .batch_views
                .insert(id, BatchView { fingerprint: number, ..BatchView::clone(batch) }.into());
        });
    }
    let (took, written) = (started.elapsed() / COMMITS as u32, (written_bytes() - before) / COMMITS);
    commit(&|manifest| manifest.batch_views = original.batch_views.clone());
    storage.manifests.delete_released().unwrap();
    drop(storage);

    let started = Instant::now();
    server.restart();
    server.assert(&format!("SELECT total FROM v{}", views - 1), json!([[views]]));
    println!(
        "{files:>9} files, {views:>4} views: a commit takes {:.2} ms and writes {:.1} KiB; a start takes {:.1} s",
        took.as_secs_f64() * 1000.0,
        written as f64 / 1024.0,
        started.elapsed().as_secs_f64()
    );
}

fn main() {
    for (files, views) in [(1000, 1), (1_000_000, 1), (0, 200), (0, 2000)] {
        measure(files, views);
    }
}
