//! The concerns of the serving layer, put together for the transports.

use std::sync::Arc;

use dovetail_query::Engine;
use dovetail_storage::Storage;
use tokio_util::sync::CancellationToken;

use crate::host::{Host, Options};
use crate::monitoring::status::Monitor;
use crate::reads::feed::ChangeFeeds;
use crate::reads::queries::Queries;
use crate::statements::Statements;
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
        Arc::new(Self {
            statements: Statements {
                host: host.clone(),
                queries: queries.clone(),
                definitions: definitions.clone(),
            },
            ingest: Arc::new(Ingest { host: host.clone(), decoders: Default::default() }),
            dashboards: Arc::new(Dashboards { host: host.clone() }),
            loads: Arc::new(Loads { host: host.clone(), jobs: jobs.clone(), submission: Default::default() }),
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
}
