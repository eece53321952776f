//! The consumer group that deals [slots](Slots) to the speed workers, and notices when one dies or stalls.
//!
//! The slots are the partitions of a topic that holds no records. Events are read apart from the group, from the offsets
//! that the views call for, so nothing is ever committed.

use std::time::Duration;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::Slots;
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;

use super::client::{Cluster, failure, refused};
use crate::log::Membership;

const POLL: Duration = Duration::from_millis(100);

pub struct Group(BaseConsumer<Dealt>);

#[derive(Default)]
struct Dealt(Mutex<Option<Slots>>);

impl ClientContext for Dealt {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
    }
}

impl ConsumerContext for Dealt {
    /// Slots that are revoked are kept until others come, since two workers on one slot do no harm.
    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(partitions) = rebalance {
            *self.0.lock() = Some(partitions.elements().iter().map(|slot| slot.partition() as u64).collect());
        }
    }
}

impl Group {
    /// A worker that comes back under its `identity` in time gets its slots again, and no other is disturbed.
    pub fn join(cluster: &Cluster, namespace: &str, identity: &str) -> Result<Self> {
        let name = format!("{namespace}.workers");
        let slots = cluster.create_with(&name, "delete", Slots::COUNT as i32)?.partitions.len();
        if slots as u64 != Slots::COUNT {
            return Err(failure(
                "deal the work",
                format_args!("{name} needs {} partitions: delete it", Slots::COUNT),
            ));
        }
        // Brokers allow no shorter session by default.
        let mut config = cluster.config(&[("session.timeout.ms", "6000"), ("heartbeat.interval.ms", "500")]);
        config.set("group.id", &name).set("group.instance.id", identity).set("group.protocol", "classic");
        config.set("partition.assignment.strategy", "roundrobin").set("enable.auto.commit", "false");
        let consumer: BaseConsumer<_> = config.create_with_context(Dealt::default()).map_err(refused)?;
        consumer.subscribe(&[&name]).map_err(|error| failure("take this worker into its group", error))?;
        Ok(Self(consumer))
    }
}

impl Membership for Group {
    /// Fails only if the consumer will not recover by itself.
    fn poll(&mut self) -> Result<Option<Slots>> {
        use rdkafka::error::RDKafkaErrorCode::{
            GroupAuthorizationFailed, InvalidSessionTimeout, TopicAuthorizationFailed,
        };
        let code = self.0.poll(POLL).and_then(|polled| polled.err()?.rdkafka_error_code());
        let refusal = code.filter(|code| {
            matches!(code, GroupAuthorizationFailed | TopicAuthorizationFailed | InvalidSessionTimeout)
        });
        match refusal.or_else(|| Some(self.0.client().fatal_error()?.0)) {
            Some(code) => Err(failure("keep this worker in its group", code)),
            None => Ok(*self.0.context().0.lock()),
        }
    }
}

impl Drop for Group {
    /// A member with an instance id that only closes stays in the group until its session ends.
    fn drop(&mut self) {
        self.0.unsubscribe();
        (0..3).for_each(|_| _ = self.0.poll(POLL));
    }
}
