//! End-to-end tests of the real binary. They form one target, since each target links DataFusion anew.

mod batch_runs;
mod change_feed;
mod command_line;
mod definitions;
mod erasure;
mod examples;
mod guarantee;
mod harness;
mod ingest;
mod loads;
mod process;
mod queries;
mod replacement;
mod shop;
mod stateful;
