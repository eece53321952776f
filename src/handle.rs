//! The handle through which a program uses Dovetail.

use std::sync::Arc;

use axum::Router;
use dovetail_serving_layer::{Caller, SchemaRequest};

use crate::instance::Instance;
use crate::{Altered, BatchRun, Error, Follow, Ingest, Position, Query, Result, query, router};

/// An open Dovetail. Clones are cheap, and share it.
///
/// It runs until [`Self::shutdown`], or until the last clone, router and feed is dropped.
#[derive(Clone)]
pub struct Dovetail {
    pub(crate) instance: Arc<Instance>,
    /// Whether the program has said who may use the router.
    pub(crate) has_access_rule: bool,
}

impl Dovetail {
    /// Makes the definitions match `schema`, a script of `CREATE` statements, and returns what that altered.
    ///
    /// Nothing is dropped, and what matches already is left alone, so a program can call this at every start. When it
    /// returns, new and changed views hold their history.
    pub async fn apply(&self, schema: &str) -> Result<Vec<Altered>> {
        let request = SchemaRequest { sql: schema.into(), ..SchemaRequest::default() };
        self.instance
            .write(|serving| async move { serving.service.definitions.apply_schema(request).await })
            .await
    }

    /// Runs one statement, such as `CREATE`, `ALTER`, `DROP` or `DELETE`, and returns once queries see its effect.
    pub async fn execute(&self, statement: &str) -> Result<Position> {
        let request = query::request(statement);
        Ok(self.instance.write(|serving| query::answer(serving, request, Caller::ADMIN)).await?.position)
    }

    /// Prepares to send events to `stream`.
    pub fn ingest(&self, stream: &str) -> Ingest {
        Ingest::new(self.instance.clone(), stream)
    }

    /// Prepares a query, or a `SHOW`, `DESCRIBE` or `EXPLAIN`.
    pub fn query(&self, sql: &str) -> Query {
        Query::new(self.instance.clone(), sql)
    }

    /// Prepares to follow the changes of a materialized view.
    pub fn follow(&self, view: &str) -> Follow {
        Follow::new(self.instance.clone(), view)
    }

    /// Prepares a batch run, by default a full one of all views.
    pub fn batch_run(&self) -> BatchRun {
        BatchRun::new(self.instance.clone())
    }

    /// The HTTP API and the console, for your own server. Under a prefix, mount it with `nest_service`.
    ///
    /// Dovetail cannot see who reaches your server. So this fails unless [`crate::Builder::tokens`] has either set a token,
    /// or set `allow_anonymous` because you guard the routes yourself.
    ///
    /// ```
    /// use dovetail::axum::Router;
    /// use dovetail::axum::routing::get;
    /// use dovetail::{Dovetail, Tokens};
    ///
    /// # #[tokio::main]
    /// # async fn main() -> dovetail::Result<()> {
    /// # let temporary = tempfile::tempdir()?;
    /// # let (folder, secret) = (temporary.path(), "secret".to_owned());
    /// let tokens = Tokens { admin: Some(secret), ..Tokens::default() };
    /// let dovetail = Dovetail::builder(folder).tokens(tokens).open().await?;
    /// let app: Router = Router::new().route("/", get(async || "shop")).nest_service("/dovetail", dovetail.router()?);
    /// # dovetail.shutdown().await
    /// # }
    /// ```
    pub fn router(&self) -> Result<Router> {
        self.instance.serving()?;
        if !self.has_access_rule {
            return Err(Error::invalid(
                "the router would let anyone do anything: give the builder tokens, or set allow_anonymous in \
                 them if your server guards these routes",
            ));
        }
        Ok(router::new(self.instance.clone()))
    }

    /// Stops the layers, for all clones. When it returns `Ok`, the folder can be opened again.
    ///
    /// Calls in flight get a few seconds to end, and later ones fail. A job that is under way starts again at the next
    /// start. No acknowledged event depends on this call.
    pub async fn shutdown(&self) -> Result<()> {
        self.instance.stop();
        self.stopped().await
    }

    /// Waits until Dovetail has stopped. If a layer dies, all stop, and this gives the cause.
    pub async fn stopped(&self) -> Result<()> {
        self.instance.ended().await
    }
}
