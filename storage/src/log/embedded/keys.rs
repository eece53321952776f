//! Idempotency keys. A key is durable in the record of its events. Before that segment is trimmed, its keys
//! move to a file of their own, `log/<segment>.keys`, which goes once they have expired.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::StreamId;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::frame::Header;
use crate::log::Receipt;

/// 24 hours, in microseconds.
pub const LIFETIME: i64 = 24 * 60 * 60 * 1_000_000;

#[derive(Serialize, Deserialize)]
pub struct Key {
    stream: StreamId,
    key: String,
    pub time: i64,
    position: Position,
    reply: Value,
}

impl Key {
    pub fn of(header: Header) -> Option<Arc<Self>> {
        let (stream, position) = (header.parts.first()?.stream, header.end());
        let (key, reply) = header.key?;
        Some(Arc::new(Self { stream, key, time: header.time, position, reply }))
    }

    /// Says whether the reply has changed.
    pub fn edit_reply(&mut self, edit: &dyn Fn(StreamId, &mut Value)) -> bool {
        let before = self.reply.clone();
        edit(self.stream, &mut self.reply);
        self.reply != before
    }

    pub fn receipt(&self) -> Receipt {
        Receipt { position: self.position.clone(), reply: self.reply.clone(), repeated: true }
    }
}

#[derive(Default)]
pub struct Keys {
    by_name: HashMap<(StreamId, String), Arc<Key>>,
    /// Oldest first, each with the number of its segment.
    by_age: VecDeque<(u64, Arc<Key>)>,
}

impl Keys {
    pub fn insert(&mut self, segment: u64, key: Arc<Key>) {
        self.by_name.insert((key.stream, key.key.clone()), key.clone());
        self.by_age.push_back((segment, key));
    }

    pub fn get(&self, stream: StreamId, key: &str) -> Option<&Arc<Key>> {
        self.by_name.get(&(stream, key.to_owned()))
    }

    pub fn expire(&mut self, now: i64) {
        while let Some((_, key)) = self.by_age.pop_front_if(|(_, key)| now - key.time > LIFETIME) {
            // After a restart, a key may be here twice: expired, and used again.
            if self.get(key.stream, &key.key).is_some_and(|current| current.time == key.time) {
                self.by_name.remove(&(key.stream, key.key.clone()));
            }
        }
    }

    pub fn in_segment(&self, segment: u64) -> Vec<Arc<Key>> {
        let first = self.by_age.partition_point(|&(number, _)| number < segment);
        self.by_age
            .range(first..)
            .take_while(|&&(number, _)| number == segment)
            .map(|(_, key)| key.clone())
            .collect()
    }

    /// The segment of the last key that arrived up to `time`.
    pub fn segment_at(&self, time: i64) -> Option<u64> {
        let last = self.by_age.partition_point(|(_, key)| key.time <= time).checked_sub(1)?;
        Some(self.by_age[last].0)
    }

    /// Takes the replies of these keys, as far as they have not expired. No two keys have one time.
    pub fn update(&mut self, keys: Vec<Key>) {
        for key in keys {
            let Ok(index) = self.by_age.binary_search_by_key(&key.time, |(_, held)| held.time) else {
                continue;
            };
            if self.by_age[index].1.reply != key.reply {
                let key = Arc::new(key);
                let named = self.by_name.get_mut(&(key.stream, key.key.clone()));
                if let Some(named) = named.filter(|named| named.time == key.time) {
                    *named = key.clone();
                }
                self.by_age[index].1 = key;
            }
        }
    }

    /// The segment of the oldest key that has not expired.
    pub fn oldest_segment(&self) -> Option<u64> {
        self.by_age.front().map(|&(number, _)| number)
    }
}
