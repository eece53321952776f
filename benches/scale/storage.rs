//! The size of the data folder after clean-up, beside one Parquet file of the same events.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;

use crate::driver::{Driver, REQUEST_EVENTS};
use crate::page_views::generate;

/// Longer than the pause between compactions and the clean-up's grace together.
const SETTLING: Duration = Duration::from_secs(15);

pub fn measure(events: u64) {
    let driver = Driver::start();
    driver.ingest(0..events, events);
    driver.server.full_run();
    let data = driver.server.data();
    let mut sizes = vec![size(&data)];
    while sizes.len() < 2 || sizes[sizes.len() - 2] != sizes[sizes.len() - 1] {
        std::thread::sleep(SETTLING);
        sizes.push(size(&data));
    }
    driver.assert_total(events);
    let parquet = parquet_size(events);
    let show = |name: &str, bytes: u64| {
        let (each, ratio) = (bytes as f64 / events as f64, bytes as f64 / parquet as f64);
        println!("{name:<24}{each:>6.2} bytes an event, {ratio:.2} of Parquet");
    };
    show("one zstd Parquet file", parquet);
    show("the whole data folder", size(&data));
    for entry in std::fs::read_dir(&data).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir()) {
        show(&format!("  {}", entry.file_name().display()), size(&entry.path()));
    }
}

/// A file that clean-up removes meanwhile counts for nothing.
fn size(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

/// The declared columns alone, with the writer's default encodings and zstd's default level.
fn parquet_size(events: u64) -> u64 {
    let columns = [
        ("ts", DataType::Timestamp(TimeUnit::Microsecond, None)),
        ("user_id", DataType::Int64),
        ("country", DataType::Utf8),
        ("device", DataType::Utf8),
        ("page", DataType::Utf8),
        ("latency_ms", DataType::Int32),
        ("revenue", DataType::Float64),
    ];
    let schema = Arc::new(Schema::new(columns.map(|(name, kind)| Field::new(name, kind, true)).to_vec()));
    let zstd = Compression::ZSTD(ZstdLevel::try_new(zstd::DEFAULT_COMPRESSION_LEVEL).unwrap());
    let properties = WriterProperties::builder().set_compression(zstd).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties)).unwrap();
    for start in (0..events).step_by(REQUEST_EVENTS as usize) {
        let lines = generate(start..events.min(start + REQUEST_EVENTS), events);
        for batch in arrow::json::ReaderBuilder::new(schema.clone()).build(&lines[..]).unwrap() {
            writer.write(&batch.unwrap()).unwrap();
        }
    }
    writer.into_inner().unwrap().len() as u64
}
