//! The limits on one event of text, which a server may set below those that the decoders are built for.

use serde::{Deserialize, Serialize};

use super::MAX_EVENT_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventLimits {
    pub bytes: usize,
    /// Objects and arrays inside one another, within a field of a JSON event.
    pub nesting: usize,
}

impl EventLimits {
    /// The parser has the same limit on nesting, so at this one nothing need be counted.
    pub const HIGHEST: Self = Self { bytes: MAX_EVENT_BYTES, nesting: 200 };

    #[cold]
    pub(super) fn too_long(self) -> String {
        format!(
            "the event is longer than {} bytes (--max-event-size): split it, or look for a quote or a \
             bracket that is not closed",
            self.bytes
        )
    }

    /// What is wrong with the nesting of `event`, which is a valid JSON object.
    #[inline]
    pub(super) fn too_deep(self, event: &[u8]) -> Option<String> {
        (self.nesting < Self::HIGHEST.nesting && depth(event) > self.nesting + 1).then(|| {
            format!(
                "a field is nested more than {} levels deep (--max-event-nesting): flatten it",
                self.nesting
            )
        })
    }
}

impl Default for EventLimits {
    fn default() -> Self {
        Self::HIGHEST
    }
}

fn depth(json: &[u8]) -> usize {
    let (mut open, mut deepest, mut quoted) = (0_usize, 0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (byte, quoted) {
            (b'"', _) => quoted = !quoted,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => open += 1,
            (b'}' | b']', false) => open = open.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(open);
    }
    deepest
}
