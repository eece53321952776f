//! The follower: one thread that decodes the new records of every topic into the cache, and moves the log's
//! end.
//!
//! The markers of a transaction reach its partitions one by one, and a fetch may end inside it. So a stream's
//! end moves only when the follower holds no part of a request without the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dovetail_formats::records::RecordDecoder;
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Partition, Position, Result};
use itertools::Itertools;

use super::Shared;
use super::chunk::{self, Fetched, Source};
use super::native::{Fetcher, Message};

const POLL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The streams to follow, each with its partitions.
type Plan = Vec<(Source, Vec<Partition>)>;

struct Followed {
    source: Source,
    decoder: RecordDecoder,
    /// For each partition, its index in the fetcher and its next offset.
    partitions: BTreeMap<Partition, (usize, u64)>,
    /// How many records are still to come of each request that has come in part.
    partial: HashMap<u64, usize>,
}

pub fn run(shared: &Shared) {
    while !shared.is_stopping() {
        let outcome = follow(shared);
        shared.cache.lock().followed.clear();
        if let Err(error) = outcome {
            // The watcher reports a cluster that stays out of reach.
            tracing::debug!("following Kafka will start again: {error}");
            shared.pause(RETRY_PAUSE);
        }
    }
}

fn plan(shared: &Shared) -> Plan {
    let sources = Source::all(&shared.manifests.latest()).into_iter();
    let readable =
        sources.filter(|source| shared.check(source).is_ok() && shared.delay(source.stream.id).is_none());
    let followed = |source: Source| {
        let partitions = (0..).map(Partition).take(shared.partitions(&source)?);
        let partitions =
            partitions.filter(|&partition| shared.follows(&source.stream, partition)).collect_vec();
        (!partitions.is_empty()).then_some((source, partitions))
    };
    readable.filter_map(followed).collect()
}

/// Follows from the log's end, until there is reason to start from there again.
fn follow(shared: &Shared) -> Result<()> {
    shared.overtaken.store(false, Ordering::Relaxed);
    if shared.has_unsurveyed() {
        shared.survey()?;
    }
    let (planned, end) = (plan(shared), shared.end().borrow().clone());
    let (mut streams, mut starts) = (Vec::new(), Vec::new());
    for (source, partitions) in &planned {
        let mut followed = Followed {
            source: source.clone(),
            decoder: shared.decoder(source)?,
            partitions: BTreeMap::new(),
            partial: HashMap::new(),
        };
        for &partition in partitions {
            let next = end.offset(source.stream.id, partition);
            let start =
                (source.topic.name.as_str(), partition, next.saturating_sub(source.topic.base(partition)));
            // Streams may share a topic. It is then fetched once, from where the earliest stands.
            let index = starts.iter().position(|&(name, number, _)| (name, number) == (start.0, start.1));
            let index = index.unwrap_or_else(|| {
                starts.push(start);
                starts.len() - 1
            });
            starts[index] = starts[index].min(start);
            followed.partitions.insert(partition, (index, next));
            shared.cache.lock().followed.insert((source.stream.id, partition), next);
        }
        streams.push(followed);
    }
    let fetcher = (!starts.is_empty()).then(|| Fetcher::open(&shared.cluster, &starts, "100")).transpose()?;
    let is_outdated =
        || shared.overtaken.load(Ordering::Relaxed) || shared.has_unsurveyed() || plan(shared) != planned;
    while !shared.is_stopping() && !is_outdated() {
        match &fetcher {
            Some(fetcher) => take(shared, &mut streams, &fetcher.fetch(POLL))?,
            None => shared.pause(POLL),
        }
    }
    Ok(())
}

fn take(shared: &Shared, streams: &mut [Followed], messages: &[Vec<Message>]) -> Result<()> {
    let mut news = Vec::new();
    for followed in streams {
        let fetched = match followed.decode(messages) {
            // The other streams go on, and this one starts again from its end.
            Err(_) if shared.postpone(&followed.source) => {
                shared.overtaken.store(true, Ordering::Relaxed);
                continue;
            }
            fetched => fetched?,
        };
        news.extend((!fetched.is_empty()).then_some((followed, fetched)));
    }
    // Records are fetched by the topic's name, so they count only if it still has its id afterwards.
    let unchanged = shared.are_unchanged(news.iter().map(|(followed, _)| &followed.source))?;
    let mut end = Position::default();
    for (followed, fetched) in news {
        let stream = followed.source.stream.id;
        if !unchanged.contains(&stream) {
            shared.overtaken.store(true, Ordering::Relaxed);
            shared.survey()?;
            continue;
        }
        for (partition, fetched) in &fetched {
            shared.vouch(&followed.source, *partition, fetched)?;
            if let Some(reached) = fetched.reached {
                shared.update_seen(&followed.source, |seen| {
                    _ = seen.epochs.entry(*partition).and_modify(|epochs| epochs.note(reached))
                });
            }
        }
        followed.keep(shared, stream, fetched);
        if followed.partial.is_empty() {
            followed.partitions.iter().for_each(|(&partition, &(_, next))| end.set(stream, partition, next));
        }
    }
    shared.raise(&end);
    Ok(())
}

impl Followed {
    fn decode(&self, messages: &[Vec<Message>]) -> Result<Vec<(Partition, Fetched)>> {
        let topic = &self.source.topic;
        let decode = |(&partition, &(index, next)): (&Partition, &(usize, u64))| {
            let known = |message: &&Message| message.is_before(next.saturating_sub(topic.base(partition)));
            let new = &messages[index][messages[index].iter().take_while(known).count()..];
            (!new.is_empty())
                .then(|| Ok((partition, chunk::decode(topic, &self.decoder, partition, next, new)?)))
        };
        self.partitions.iter().filter_map(decode).try_collect()
    }

    fn keep(&mut self, shared: &Shared, stream: StreamId, fetched: Vec<(Partition, Fetched)>) {
        let mut cache = shared.cache.lock();
        for (partition, Fetched { chunk, requests, written, failure, .. }) in fetched {
            for (request, came, records) in requests {
                let missing = self.partial.remove(&request).unwrap_or(records).saturating_sub(came);
                self.partial.extend((missing > 0).then_some((request, missing)));
            }
            // What this process writes next must rank after what it has shown, whatever another's clock says.
            shared.clock.raise(written);
            self.partitions.entry(partition).and_modify(|(_, next)| *next = chunk.offsets.end);
            cache.followed.insert((stream, partition), chunk.offsets.end);
            if !chunk.offsets.is_empty() {
                cache.insert(stream, partition, Arc::new(chunk));
            }
            // The other partitions go on. The watcher takes this one up again when it has more to read.
            if let Some(code) = failure {
                tracing::warn!(
                    "cannot follow partition {} of {}: {code}",
                    partition.0,
                    self.source.topic.name
                );
                self.partitions.remove(&partition);
                cache.followed.remove(&(stream, partition));
            }
        }
        shared.cached.notify_all();
    }
}
