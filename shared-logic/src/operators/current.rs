//! The current rows of a keyed stream: for each key, the event that counts.
//!
//! State is a part of [`Latest`]. An update looks up the key of each event:
//!
//! ```text
//! stored (order 7, 40 EUR)    event (order 7, 45 EUR)    ->    +(7, 45), -(7, 40)
//! ```

use std::sync::Arc;

use super::{Driver, Operator, Sink, Update};
use crate::Result;
use crate::state::{Change, Latest, Merger, Stack};

pub(crate) struct Current {
    pub part: usize,
    pub latest: Arc<Latest>,
}

impl Operator for Current {
    fn driver(&self) -> Option<Driver> {
        // The last column of an entry's key is its partition.
        Some(Driver { part: self.part, together: Some(self.latest.layout().key_columns - 1) })
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        self.latest.by_whole_keys(update.changed(self.part), &mut |new| {
            let (winners, losers) = self.latest.displace(&update.earlier[self.part], new)?;
            sink.give(Change::added(winners))?;
            sink.give(Change::retracted(losers))
        })
    }

    fn recompute(&self, complete: &[Stack], sink: &mut dyn Sink) -> Result<()> {
        let entries = Update { earlier: &[], changes: complete }.changed(self.part);
        self.latest
            .by_whole_keys(entries, &mut |entries| sink.give(Change::added(self.latest.winners(entries)?)))
    }
}
