//! The status, the problems in it, and the metrics.

pub(crate) mod metrics;
pub(crate) mod problems;
pub(crate) mod status;
