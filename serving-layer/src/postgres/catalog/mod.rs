//! Queries on `pg_catalog` and `information_schema`, with which clients browse.
//!
//! They run in a DataFusion session of their own. It holds no stream, no view and no file, and only a
//! query is ever planned in it.

mod absent;
mod rewrite;
mod tables;

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, SchemaProvider,
};
use datafusion::common::ScalarValue;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, Expr, Ident, ObjectName, visit_expressions, visit_relations};
use datafusion_postgres::datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_postgres::datafusion_pg_catalog::setup_pg_catalog;
use dovetail_query::paced;
use dovetail_shared_logic::Environment;
use dovetail_shared_logic::catalog::Catalog;
use dovetail_shared_logic::meaning::functions;
use dovetail_shared_logic::{Error, Result};

use self::tables::Tables;
use super::settings::Settings;

const DATABASE: &str = "dovetail";
const PG_CATALOG: &str = "pg_catalog";
const INFORMATION_SCHEMA: &str = "information_schema";
/// For all catalog queries together.
const MEMORY_BYTES: usize = 128 << 20;

/// The library's functions, and its tables, which describe Postgres's built-in types and functions.
struct Library {
    session: SessionState,
    tables: Arc<dyn SchemaProvider>,
}

static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
    let mut config = SessionConfig::new().with_default_catalog_and_schema(DATABASE, PG_CATALOG);
    config.options_mut().sql_parser.map_string_types_to_utf8view = false;
    config.options_mut().execution.time_zone = Some("UTC".into());
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_limit(MEMORY_BYTES, 1.0)
        .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled));
    let context = SessionContext::new_with_config_rt(config.with_target_partitions(1), runtime.build_arc()?);
    setup_pg_catalog(&context, DATABASE, EmptyContextProvider).map_err(|error| *error)?;
    let tables = context.catalog(DATABASE).and_then(|catalog| catalog.schema(PG_CATALOG));
    let tables = tables.ok_or_else(|| Error::internal("pg_catalog was not set up"))?;
    let mut session = context.state();
    functions::bound_results(&mut session)?;
    Ok(Library { session, tables })
});

/// Whether a query is about the catalog or the session, and not about streams and views.
pub(super) fn answers(query: &ast::Query, catalog: &Catalog) -> Result<bool> {
    let is_ours = |name: &str| catalog.streams.contains_key(name) || catalog.views.contains_key(name);
    let (mut reads_catalog, mut reads_data) = (false, false);
    let _ = visit_relations(query, |name| {
        match parts(name).iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [.., PG_CATALOG | INFORMATION_SCHEMA, _] => reads_catalog = true,
            [.., "public" | "system", _] | ["history"] => reads_data = true,
            [name] if is_ours(name) => reads_data = true,
            [name] if name.starts_with("pg_") => reads_catalog = true,
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    if reads_catalog && reads_data {
        return Err(Error::invalid(
            "a query reads either streams and views, or pg_catalog and information_schema; split it in two",
        ));
    }
    let asks_session = |expr: &Expr| match expr {
        Expr::Function(call) if parts(&call.name).iter().any(|name| rewrite::is_system_function(name)) => {
            ControlFlow::Break(())
        }
        Expr::Identifier(name) if folded(name) == "current_schema" => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    Ok(reads_catalog || (!reads_data && visit_expressions(query, asks_session).is_break()))
}

pub(super) async fn answer(
    query: Box<ast::Query>,
    environment: Environment,
    catalog: Arc<Catalog>,
    settings: &Settings,
    params: &[ScalarValue],
) -> Result<SendableRecordBatchStream> {
    let library = LIBRARY.as_ref().map_err(Clone::clone)?;
    let statement = rewrite::plannable(query, &catalog, settings, params)?;
    let schemas = MemoryCatalogProvider::new();
    for schema in [PG_CATALOG, INFORMATION_SCHEMA] {
        let (catalog, settings, library) = (catalog.clone(), settings.clone(), library.tables.clone());
        schemas.register_schema(
            schema,
            Arc::new(Tables { schema, environment: environment.clone(), catalog, settings, library }),
        )?;
    }
    let catalogs = MemoryCatalogProviderList::new();
    catalogs.register_catalog(DATABASE.into(), Arc::new(schemas));
    let session =
        SessionStateBuilder::new_from_existing(library.session.clone()).with_catalog_list(Arc::new(catalogs));
    let session = session.build();
    let plan = session.statement_to_plan(Statement::Statement(Box::new(statement))).await?;
    Ok(execute_stream(paced(session.create_physical_plan(&plan).await?)?, session.task_ctx())?)
}

fn parts(name: &ObjectName) -> Vec<String> {
    name.0.iter().filter_map(|part| part.as_ident()).map(folded).collect()
}

/// A name without its schema.
fn last_part(name: &ObjectName) -> String {
    parts(name).pop().unwrap_or_default()
}

fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}
