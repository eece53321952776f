//! The status, the problems in it, the metrics, and the system tables.

pub(crate) mod journal;
pub(crate) mod metrics;
pub(crate) mod problems;
pub(crate) mod status;
pub(crate) mod tables;
pub(crate) mod workers;
