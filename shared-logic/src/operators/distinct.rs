//! `DISTINCT`: each row once, for as long as any copy of it is there.
//!
//! State is the input, as a count for each row. An update looks up the rows that change, and gives those whose count
//! leaves zero or returns to it:
//!
//! ```text
//! stored a 2, b 1    change a -1, b -1, c +3    ->    -b, +c
//! ```

use super::{Driver, Operator, Sink, Update};
use crate::Result;
use crate::state::{Encoded, Multiset};

pub(crate) struct Distinct {
    pub part: usize,
}

impl Operator for Distinct {
    fn driver(&self) -> Option<Driver> {
        Some(Driver { part: self.part, together: None })
    }

    fn update(&self, update: Update, sink: &mut dyn Sink) -> Result<()> {
        let (mut earlier, mut output) = (update.before(self.part), Encoded::default());
        for block in update.changed(self.part) {
            let block = block?;
            let counts = earlier.weights(&block.keys)?.into_iter().zip(Multiset::weights(&block).values());
            for (row, (before, added)) in counts.enumerate() {
                // Rows come from their keys, since those of one key may differ, as 0 and -0 do.
                if (before > 0) != (before + added > 0) {
                    output.push(block.keys.value(row), added.signum());
                }
                if output.is_full() {
                    sink.give(output.decode(update.layout(self.part))?.1)?;
                }
            }
            sink.give(output.decode(update.layout(self.part))?.1)?;
        }
        Ok(())
    }
}
