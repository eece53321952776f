//! Requests that change something: events, loads, definitions, jobs and dashboards.

pub(crate) mod copies;
pub(crate) mod dashboards;
pub(crate) mod definitions;
pub(crate) mod ingest;
pub(crate) mod jobs;
pub(crate) mod loads;
pub(crate) mod notices;
pub(crate) mod staging;
