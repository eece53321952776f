//! What the server sends to other systems by itself.

pub(crate) mod changelog;
