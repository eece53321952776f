//! Plain recomputation: the events sent, in a stock DataFusion context.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use arrow::json::ReaderBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use super::Reference;
use super::streams::Stream;
use crate::harness::rows_of;

pub struct InDataFusion {
    runtime: Runtime,
    context: SessionContext,
    sent: BTreeMap<&'static str, Vec<Value>>,
    arrivals: i64,
}

impl InDataFusion {
    pub fn new(streams: &[Stream]) -> Self {
        let mut reference = Self {
            runtime: Builder::new_current_thread().build().unwrap(),
            context: SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1)),
            sent: BTreeMap::new(),
            arrivals: 0,
        };
        for stream in streams {
            reference.append(stream, &[]);
        }
        reference
    }
}

impl Reference for InDataFusion {
    fn append(&mut self, stream: &Stream, events: &[Value]) {
        let sent = self.sent.entry(stream.name).or_default();
        for mut event in events.iter().cloned() {
            self.arrivals += 1;
            event["arrival"] = self.arrivals.into();
            sent.push(event);
        }
        self.refresh(stream);
    }

    fn erase(&mut self, stream: &Stream, condition: &str) -> usize {
        let sql = format!("SELECT arrival FROM {}_history WHERE {condition}", stream.name);
        let erased = rows_of(&[self.query(&sql)]).concat();
        self.sent.get_mut(stream.name).unwrap().retain(|event| !erased.contains(&event["arrival"]));
        self.refresh(stream);
        erased.len()
    }

    fn query(&self, sql: &str) -> RecordBatch {
        let batches = self.runtime.block_on(async {
            let frame = self.context.sql(sql).await?;
            let empty = RecordBatch::new_empty(frame.schema().inner().clone());
            frame.collect().await.map(|batches| if batches.is_empty() { vec![empty] } else { batches })
        });
        let batches = batches.unwrap_or_else(|error| panic!("the reference cannot run {sql}: {error}"));
        concat_batches(&batches[0].schema(), &batches).unwrap()
    }

    fn materialize(&self, name: &str, sql: &str) -> RecordBatch {
        let answer = self.query(sql);
        self.register(name, answer.clone());
        answer
    }
}

impl InDataFusion {
    fn register(&self, name: &str, rows: RecordBatch) {
        self.context.deregister_table(name).unwrap();
        self.context.register_batch(name, rows).unwrap();
    }

    fn refresh(&self, stream: &Stream) {
        let columns = stream.columns.iter().chain(&[("arrival", "BIGINT")]);
        let fields: Vec<_> = columns.map(|(name, kind)| Field::new(*name, data_type(kind), true)).collect();
        let schema = Arc::new(Schema::new(fields));
        let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder().unwrap();
        decoder.serialize(&self.sent[stream.name]).unwrap();
        let sent = decoder.flush().unwrap().unwrap_or_else(|| RecordBatch::new_empty(schema));
        self.register(&format!("{}_history", stream.name), sent.clone());
        self.register("sent", sent);
        self.materialize(stream.name, stream.rows);
    }
}

fn data_type(sql: &str) -> DataType {
    match sql {
        "BOOLEAN" => DataType::Boolean,
        "INT" => DataType::Int32,
        "BIGINT" => DataType::Int64,
        "DOUBLE" => DataType::Float64,
        "DECIMAL(12, 2)" => DataType::Decimal128(12, 2),
        "TEXT" => DataType::Utf8,
        "TIMESTAMP" => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        _ => panic!("the reference has no type for {sql}"),
    }
}
