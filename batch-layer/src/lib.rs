pub mod archive;
mod cleanup;
mod compact;
#[cfg(test)]
mod fixture;
pub mod schedule;
mod upkeep;
