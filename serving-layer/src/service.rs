//! The concerns of the serving layer, put together for the transports.

use std::sync::Arc;

use dovetail_query::Engine;
use dovetail_shared_logic::Result;
use dovetail_storage::Storage;
use futures::{Stream, StreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::access::Caller;
use crate::host::{Host, Options};
use crate::monitoring::journal::Journal;
use crate::monitoring::status::Monitor;
use crate::reads::feed::ChangeFeeds;
use crate::reads::filter::Filter;
use crate::reads::queries::Queries;
use crate::statements::Statements;
use crate::writes::copies::Copies;
use crate::writes::dashboards::Dashboards;
use crate::writes::definitions::Definitions;
use crate::writes::ingest::Ingest;
use crate::writes::jobs::Jobs;
use crate::writes::loads::Loads;

/// Everything that a client can do, free of any transport.
pub struct Service {
    pub host: Arc<Host>,
    pub statements: Statements,
    pub ingest: Arc<Ingest>,
    pub definitions: Arc<Definitions>,
    pub jobs: Arc<Jobs>,
    pub dashboards: Arc<Dashboards>,
    pub(crate) loads: Arc<Loads>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) feeds: Arc<ChangeFeeds>,
    pub(crate) monitor: Monitor,
}

impl Service {
    pub fn new(
        storage: Storage,
        engine: Arc<Engine>,
        options: Options,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let host = Host::new(storage, engine, options, stop);
        let jobs = Arc::new(Jobs { host: host.clone() });
        let queries = Arc::new(Queries { host: host.clone() });
        let definitions = Arc::new(Definitions { host: host.clone(), jobs: jobs.clone() });
        let loads =
            Arc::new(Loads { host: host.clone(), jobs: jobs.clone(), submission: Default::default() });
        let ingest = Arc::new(Ingest { host: host.clone(), decoders: Default::default() });
        Arc::new(Self {
            statements: Statements {
                host: host.clone(),
                queries: queries.clone(),
                definitions: definitions.clone(),
                copies: Copies { host: host.clone(), ingest: ingest.clone(), loads: loads.clone() },
                journal: Journal::new(host.options.slow_query),
            },
            ingest,
            dashboards: Arc::new(Dashboards { host: host.clone() }),
            loads,
            feeds: Arc::new(ChangeFeeds {
                host: host.clone(),
                queries: queries.clone(),
                followed: Default::default(),
            }),
            monitor: Monitor { host: host.clone() },
            host,
            definitions,
            jobs,
            queries,
        })
    }

    /// The JSON of each event of a view's change feed, for the rows that have these values in these columns. It ends
    /// after an error, and when the service stops.
    pub async fn follow(
        &self,
        view: String,
        values: Vec<(String, String)>,
    ) -> Result<impl Stream<Item = Result<String>> + Send + use<>> {
        let mut filter = Filter::default();
        values.into_iter().for_each(|(column, value)| filter.allow(column, value));
        let reader =
            self.feeds.follow(&view, filter, None, Caller::READER).await.map_err(|error| error.at(None))?;
        let events = stream::try_unfold(reader, |mut reader| async move {
            let event = reader.next().await?;
            Ok(Some((event.json.clone(), reader)))
        });
        Ok(events.take_until(self.host.stop.clone().cancelled_owned()))
    }
}
