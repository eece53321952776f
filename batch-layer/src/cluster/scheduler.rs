//! The scheduler's process. It keeps nothing: after a restart, executors and jobs come back by themselves.

use std::sync::Arc;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::error::BallistaError;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion::execution::SessionStateBuilder;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use dovetail_shared_logic::{Environment, Error, Result};
use tokio::net::TcpListener;

use super::plan::Codec;

/// A reply is fetched as soon as it is there.
const KEEP_FINISHED_SECONDS: u64 = 60;

/// Serves until it fails. The tasks of an executor that is silent for `executor_timeout` go to others.
pub async fn schedule(listener: TcpListener, executor_timeout: Duration) -> Result<()> {
    let address = listener.local_addr()?;
    let environment = Environment::default();
    let config = SchedulerConfig {
        external_host: address.ip().to_string(),
        bind_host: address.ip().to_string(),
        bind_port: address.port(),
        // Executors that pull their tasks need only one port, and register anew with every request.
        scheduling_policy: TaskSchedulingPolicy::PullStaged,
        // So that the batch layer needs no address but the scheduler's.
        enable_embedded_flight_proxy: true,
        executor_timeout_seconds: executor_timeout.as_secs(),
        no_executors_grace_period_seconds: executor_timeout.as_secs(),
        expire_dead_executor_interval_seconds: 1,
        finished_job_data_clean_up_interval_seconds: KEEP_FINISHED_SECONDS,
        finished_job_state_clean_up_interval_seconds: KEEP_FINISHED_SECONDS,
        override_physical_codec: Some(Arc::new(Codec::default())),
        override_session_builder: Some(Arc::new(move |config| {
            Ok(SessionStateBuilder::new_from_existing(environment.session().clone())
                .with_config(config)
                .build())
        })),
        ..SchedulerConfig::default()
    };
    let serve = async {
        let cluster = BallistaCluster::new_from_config(&config).await?;
        let server = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
        start_grpc_service_with_listener(listener, server).await
    };
    serve.await.map_err(|error: BallistaError| Error::unavailable(format!("the scheduler failed: {error}")))
}
