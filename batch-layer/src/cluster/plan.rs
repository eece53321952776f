//! A task as a DataFusion plan, and how it travels. The plan yields one row: the task's reply, as JSON.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use ballista_core::config::BallistaConfig;
use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result as DfResult};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use datafusion::prelude::SessionConfig;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf::PhysicalPlanNode;
use dovetail_shared_logic::Result;
use futures::TryStreamExt;

use super::SchedulerUrl;
use super::runner::Runner;
use super::task::{Reply, Ticket};

/// Begins an encoded task. No protobuf message, and so none of Ballista's nodes, begins with a zero.
const TAG: &[u8] = b"\0dovetail";

static SCHEMA: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("reply", DataType::Utf8, false)])));

/// Runs a task on the cluster. The outer error is Ballista's, and the inner one is the task's.
pub async fn submit(scheduler: SchedulerUrl, ticket: Ticket) -> DfResult<Result<Reply>> {
    let (config, codec) = (BallistaConfig::default(), Codec::default());
    let rows = execute_physical_plan::<PhysicalPlanNode>(
        scheduler.to_string(),
        &config,
        TaskExec::plan(ticket, None),
        &codec,
        uuid::Uuid::new_v4().to_string(),
        SessionConfig::new_with_ballista(),
    );
    let batches: Vec<RecordBatch> = rows.await?.try_collect().await?;
    let texts = batches.iter().filter_map(|batch| batch.columns().first()?.as_string_opt::<i32>());
    let reply = texts.flatten().flatten().next();
    serde_json::from_str(reply.ok_or_else(|| external("a task ended without a reply"))?).map_err(external)
}

fn external(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> DataFusionError {
    DataFusionError::External(error.into())
}

#[derive(Debug)]
struct TaskExec {
    ticket: Ticket,
    /// Set on an executor.
    runner: Option<Arc<Runner>>,
    properties: Arc<PlanProperties>,
}

impl TaskExec {
    fn plan(ticket: Ticket, runner: Option<Arc<Runner>>) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(SCHEMA.clone()),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Arc::new(Self { ticket, runner, properties: Arc::new(properties) })
    }
}

impl DisplayAs for TaskExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "DovetailTask: {}/{}", self.ticket.namespace, self.ticket.order)
    }
}

impl ExecutionPlan for TaskExec {
    fn name(&self) -> &str {
        "DovetailTask"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DfResult<TreeNodeRecursion>,
    ) -> DfResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> DfResult<SendableRecordBatchStream> {
        let runner = self.runner.clone().ok_or_else(|| external("only an executor can run a task"))?;
        let ticket = self.ticket.clone();
        let row = async move {
            let reply = tokio::task::spawn_blocking(move || runner.run(&ticket)).await.map_err(external)?;
            let text = serde_json::to_string(&reply).map_err(external)?;
            Ok(RecordBatch::try_new(SCHEMA.clone(), vec![Arc::new(StringArray::from(vec![text]))])?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(SCHEMA.clone(), futures::stream::once(row))))
    }
}

/// Encodes tasks, and leaves other nodes to Ballista.
#[derive(Debug, Default)]
pub struct Codec {
    ballista: BallistaPhysicalExtensionCodec,
    runner: Option<Arc<Runner>>,
}

impl Codec {
    /// The tasks that it decodes can be run.
    pub fn running(runner: Runner) -> Self {
        Self { runner: Some(Arc::new(runner)), ..Self::default() }
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        match bytes.strip_prefix(TAG) {
            Some(ticket) => {
                Ok(TaskExec::plan(serde_json::from_slice(ticket).map_err(external)?, self.runner.clone()))
            }
            None => self.ballista.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> DfResult<()> {
        match node.downcast_ref::<TaskExec>() {
            Some(task) => {
                bytes.extend(TAG);
                serde_json::to_writer(bytes, &task.ticket).map_err(external)
            }
            None => self.ballista.try_encode(node, bytes, converter),
        }
    }
}
