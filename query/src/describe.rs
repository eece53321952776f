//! The types of a query's parameters and columns, found without running it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast;
use dovetail_shared_logic::catalog::{Claims, View};
use dovetail_shared_logic::meaning::{Audience, Parameters, Presenter, Zone};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::statement::Statement;
use dovetail_shared_logic::{Environment, Result};
use dovetail_storage::snapshot::Snapshot;

use crate::discreet;

/// A query as a Postgres client asks about it.
pub struct Description<'a> {
    environment: Environment,
    snapshot: Arc<Snapshot>,
    query: &'a ast::Query,
    claims: Option<Arc<Claims>>,
    explained: bool,
}

impl<'a> Description<'a> {
    /// `None` for a statement that has no query to run. With `claims`, it is a tenant's.
    pub fn of(
        environment: Environment,
        snapshot: Arc<Snapshot>,
        statement: &'a Statement,
        claims: Option<Arc<Claims>>,
    ) -> Option<Self> {
        let (Statement::Query(query) | Statement::Explain { query, .. } | Statement::Insert { query, .. }) =
            statement
        else {
            return None;
        };
        let explained = matches!(statement, Statement::Explain { .. });
        Some(Self { explained, ..Self::of_query(environment, snapshot, query, claims) })
    }

    pub(crate) fn of_query(
        environment: Environment,
        snapshot: Arc<Snapshot>,
        query: &'a ast::Query,
        claims: Option<Arc<Claims>>,
    ) -> Self {
        Self { environment, snapshot, query, claims, explained: false }
    }

    fn planned<T>(&self, plan: impl FnOnce(Planner) -> Result<T>) -> Result<T> {
        let told = |error| if self.claims.is_some() { discreet(error) } else { error };
        let served = |view: &View| Ok(self.snapshot.kept(view).map_err(told)?.compiled.finish.clone());
        plan(
            Planner::serving(&self.environment, &self.snapshot.manifest.catalog, &served)
                .for_tenant(self.claims.as_deref()),
        )
    }

    /// The type that each parameter's place calls for, by its number.
    pub fn parameters(&self) -> Result<BTreeMap<usize, DataType>> {
        self.planned(|planner| planner.parameter_types(self.query))
    }

    /// The columns of the query, when its parameters have the types of `params`.
    pub fn columns(&self, params: &[ScalarValue], zone: Zone) -> Result<SchemaRef> {
        if self.explained {
            let fields = ["plan_type", "plan"].map(|name| Field::new(name, DataType::Utf8, false));
            return Ok(Arc::new(Schema::new(fields.to_vec())));
        }
        let resolved = self.planned(|planner| planner.query(self.query, Parameters::Given(params), zone))?;
        Ok(Presenter::new(&resolved.columns, Audience::Postgres, zone)?.schema)
    }
}
