//! The position of a query that looks back.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use dovetail_shared_logic::catalog::{StreamId, hidden};
use dovetail_shared_logic::plan::{Source, Table};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::snapshot::Snapshot;

use crate::events::{EventReader, Piece};

#[derive(Clone, Debug)]
pub enum AsOf {
    Position(Position),
    /// A time of arrival, in microseconds.
    Time(i64),
}

impl AsOf {
    /// The position at which `plan` is to read its streams. `snapshot` must have reached it.
    pub(crate) async fn position(
        self,
        storage: &Storage,
        snapshot: &Arc<Snapshot>,
        plan: &LogicalPlan,
    ) -> Result<Position> {
        let (manifest, mut streams) = (&snapshot.manifest, BTreeSet::new());
        plan.apply(|plan| {
            if let LogicalPlan::TableScan(scan) = plan
                && let Some(Table::Events(stream) | Table::Current(stream)) = Source::of(scan).map(|it| &it.table)
            {
                if manifest.expired(stream.id).events > 0 {
                    Err(Error::conflict(format!(
                        "as_of needs all events of {}, and some have expired: close a period with CREATE TABLE … AS \
                         before they do",
                        stream.name
                    )))?;
                }
                streams.insert(stream.id);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let time = match self {
            Self::Position(position) => {
                return Ok(position.only(|stream| manifest.catalog.stream(stream).is_some()));
            }
            Self::Time(time) => time,
        };
        let (storage, snapshot) = (storage.clone(), snapshot.clone());
        let search = move || {
            let mut position = snapshot.position.only(|stream| streams.contains(&stream));
            streams
                .iter()
                .try_for_each(|&stream| go_back(&storage, &snapshot, stream, time, &mut position))?;
            Ok(position)
        };
        tokio::task::spawn_blocking(search).await.map_err(|error| Error::internal(error.to_string()))?
    }
}

/// Moves each partition of `stream` back to its first event that arrived after `time`.
fn go_back(
    storage: &Storage,
    snapshot: &Snapshot,
    stream: StreamId,
    time: i64,
    position: &mut Position,
) -> Result<()> {
    let reader =
        EventReader::new(storage, &snapshot.manifest, stream, [hidden::INGESTED_AT, hidden::OFFSET])?;
    for piece in reader.pieces(&Position::default(), &snapshot.position, i64::MIN..=i64::MAX) {
        let (partition, start) = match &piece {
            Piece::Master { file, .. } => (file.partition, file.offsets.start),
            Piece::Log { partition, offsets } => (*partition, offsets.start),
        };
        if start >= position.offset(stream, partition) {
            continue;
        }
        for events in reader.read(&piece) {
            let events = events?;
            let times = events.column(0).as_primitive::<TimestampMicrosecondType>().values();
            let later = times.iter().zip(events.column(1).as_primitive::<Int64Type>().values());
            if let Some(first) =
                later.filter(|&(&arrival, _)| arrival > time).map(|(_, &offset)| offset).min()
            {
                // A load is one entry, whatever rows it has.
                let first = if partition == Partition::LOADS { start } else { first.cast_unsigned() };
                position.set(stream, partition, first.min(position.offset(stream, partition)));
            }
        }
    }
    Ok(())
}
