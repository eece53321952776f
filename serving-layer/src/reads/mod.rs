//! Requests that read a snapshot: queries, change feeds and checks, and the forms of their results.

pub(crate) mod describe;
pub(crate) mod feed;
pub(crate) mod filter;
pub(crate) mod queries;
pub(crate) mod results;
pub(crate) mod verify;
