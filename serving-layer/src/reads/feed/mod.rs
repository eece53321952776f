//! The change feed of a view.
//!
//! The readers of one view with one filter, and for tenants the same claims, are an *audience*. They all hold the same rows, and share a bounded
//! [`history`] of changes. A reader is only a cursor into it, so a slow one costs no memory: when it falls out, or
//! when the view is redefined, it starts again from a snapshot. One [`follower`] per view serves all its audiences.

mod follower;
mod history;
mod sent;

use std::sync::Arc;

use datafusion::physical_expr::PhysicalExpr;
use dovetail_query::{Request, changes, discreet};
use dovetail_shared_logic::catalog::{Catalog, Claims};
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::{Result, statement, view};
use dovetail_storage::snapshot::Snapshot;
use tokio::sync::watch;

pub(crate) use self::follower::Feeds;
use self::history::History;
use self::sent::Sent;
use super::queries::Queries;
use crate::access::{Caller, policy_changed};
use crate::host::Host;
use crate::host::names::find_materialized;
use crate::host::position::ReplyPosition;
use crate::host::quotas::Held;
use crate::reads::filter::Filter;
use crate::reads::results;

pub(crate) struct FeedEvent {
    /// `snapshot` or `change`.
    pub(crate) name: &'static str,
    pub(crate) position: ReplyPosition,
    pub(crate) json: String,
}

/// Its channel closes when the view is redefined.
struct Audience {
    history: History,
    /// The snapshot that the history leads up to, or why the feed has ended.
    snapshot: Result<Arc<Snapshot>>,
    /// The rows that the history leads up to, unless the snapshot is sure to give the very same.
    sent: Option<Arc<Sent>>,
    /// A tenant's.
    policy: Option<Arc<dyn PhysicalExpr>>,
}

/// What tells the audiences of one view apart: the filter, and the claims that the view's policies name.
type Interest = (Filter, Option<Claims>);

#[derive(Clone)]
struct Subscription {
    feeds: Arc<ChangeFeeds>,
    view: String,
    filter: Filter,
    caller: Caller,
    /// The definitions under which it was opened.
    catalog: Arc<Catalog>,
}

/// Where a reader stands in an audience.
struct Seat {
    audience: watch::Receiver<Audience>,
    /// The number of the next change to read. `None` before the first snapshot.
    cursor: Option<u64>,
    /// The snapshot with which this reader has founded the audience, until it is sent.
    founding: Option<FeedEvent>,
}

pub(crate) struct FeedReader {
    subscription: Subscription,
    seat: Seat,
    _open: Held,
}

pub(crate) struct ChangeFeeds {
    pub(crate) host: Arc<Host>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) followed: Feeds,
}

impl ChangeFeeds {
    /// Opens the feed of a view, after the event at `resume` if that is still possible.
    pub(crate) async fn follow(
        self: &Arc<Self>,
        view: &str,
        filter: Filter,
        resume: Option<ReplyPosition>,
        caller: Caller,
    ) -> Result<FeedReader> {
        let catalog = self.host.catalog()?;
        caller.require_known(&catalog, view)?;
        let (view, open) = (find_materialized(&catalog, view)?.name.clone(), self.host.hold_feed(&caller)?);
        let subscription = Subscription { feeds: self.clone(), view, filter, caller, catalog };
        Ok(FeedReader { seat: subscription.join(resume.as_ref()).await?, subscription, _open: open })
    }
}

impl Subscription {
    fn interest(&self) -> Interest {
        let named = || self.catalog.policies_on(&self.view).iter().flat_map(|policy| &policy.claims);
        let own = |claims: Arc<Claims>| {
            named().filter_map(|name| Some((name.clone(), claims.get(name)?.clone()))).collect()
        };
        (self.filter.clone(), self.caller.claims().map(own))
    }

    /// A tenant's feed lasts only as long as the policies under which it was opened.
    fn check_policies(&self, now: &Catalog) -> Result<()> {
        if self.caller.signed.is_none() || now.has_same_policies(&self.catalog, &self.view) {
            Ok(())
        } else {
            Err(policy_changed())
        }
    }

    async fn join(&self, resume: Option<&ReplyPosition>) -> Result<Seat> {
        loop {
            let now = ReplyPosition::of(&*self.feeds.host.snapshot()?);
            if let Some(mut audience) = self.feeds.followed.subscribe(self) {
                // The follower may be a step behind, and a new reader must see its own earlier writes.
                let is_current = |audience: &Audience| {
                    audience.snapshot.as_ref().map_or(true, |snapshot| now.is_in(snapshot))
                };
                let find = |audience: watch::Ref<Audience>| resume.and_then(|id| audience.history.resume(id));
                let cursor = audience.wait_for(is_current).await.map(find);
                if let Ok(cursor) = cursor {
                    if let Ok(snapshot) = &audience.borrow().snapshot {
                        self.check_policies(&snapshot.manifest.catalog)?;
                    }
                    return Ok(Seat { audience, cursor, founding: None });
                }
            } else {
                let (audience, first) = self.feeds.host.on_query_runtime(self.clone().found()).await?;
                let has_rows = audience.sent.is_none() && resume == Some(&first.position);
                if let Some(audience) = self.feeds.followed.admit(self, audience) {
                    return Ok(Seat { audience, cursor: Some(0), founding: (!has_rows).then_some(first) });
                }
            }
        }
    }

    /// A new audience at the newest snapshot, and its first event.
    async fn found(self) -> Result<(Audience, FeedEvent)> {
        let snapshot = self.feeds.host.snapshot_with(|view| view.name == self.view).await?;
        let catalog = &snapshot.manifest.catalog;
        self.check_policies(catalog)?;
        let view = find_materialized(catalog, &self.view)?;
        let first = self.read(&snapshot, ReplyPosition::of(&snapshot)).await?;
        let sent = if changes::is_repeatable(&snapshot.kept(view)?.compiled) {
            None
        } else {
            Some(Arc::new(Sent::new(
                view::key_columns(self.feeds.host.environment(), catalog, view).ok(),
                &first.json,
            )?))
        };
        let policy = self.caller.claims().map(|claims| {
            let planner = Planner::inlining(self.feeds.host.environment(), catalog).for_tenant(Some(&claims));
            planner.policy_test(view, &snapshot.kept(view)?.compiled.finish.columns)
        });
        let (history, policy) = (History::new(first.position.clone()), policy.transpose()?);
        Ok((Audience { history, snapshot: Ok(snapshot), sent, policy }, first))
    }

    /// The `snapshot` event of an audience that stands at `snapshot`.
    async fn catch_up(
        self,
        snapshot: Arc<Snapshot>,
        position: ReplyPosition,
        sent: Option<Arc<Sent>>,
    ) -> Result<FeedEvent> {
        let mut event = self.read(&snapshot, position).await?;
        if let Some(sent) = sent {
            event.json = sent.restate(&event.json)?;
        }
        Ok(event)
    }

    async fn read(&self, snapshot: &Arc<Snapshot>, position: ReplyPosition) -> Result<FeedEvent> {
        let (feeds, (sql, params)) = (&self.feeds, self.filter.query(&self.view));
        feeds.host.options.limits.sql.admit(&sql)?;
        let request = Request {
            params,
            tenant: feeds.host.tenant(&self.caller)?,
            ..Request::new(statement::parse(&sql)?)
        };
        let mut outcome = feeds.queries.query(snapshot, request).await?;
        outcome.position = position.clone();
        let mut memory = feeds.host.allowances.json_memory.empty_share();
        let json = results::document(outcome, &feeds.host.limits_for(&self.caller), &mut memory).await?;
        Ok(FeedEvent { name: "snapshot", position, json: sent::text(json)? })
    }
}

impl FeedReader {
    pub(crate) fn is_resumed(&self) -> bool {
        self.seat.cursor.is_some() && self.seat.founding.is_none()
    }

    /// Waits for the next event. An error ends the feed.
    pub(crate) async fn next(&mut self) -> Result<Arc<FeedEvent>> {
        let Some(signed) = self.subscription.caller.signed.clone() else { return self.event().await };
        tokio::select! {
            biased;
            expired = signed.expiry() => Err(expired),
            event = self.event() => event.map_err(discreet),
        }
    }

    async fn event(&mut self) -> Result<Arc<FeedEvent>> {
        let catching_up = loop {
            let Seat { audience, cursor, founding } = &mut self.seat;
            if let Some(snapshot) = founding.take() {
                return Ok(Arc::new(snapshot));
            }
            let next = *cursor;
            let has_news =
                |audience: &Audience| next != Some(audience.history.end()) || audience.snapshot.is_err();
            if let Ok(audience) = audience.wait_for(has_news).await {
                let Audience { history, snapshot, sent, .. } = &*audience;
                if let Some(change) = next.and_then(|number| history.get(number)) {
                    *cursor = next.map(|number| number + 1);
                    return Ok(change.clone());
                }
                *cursor = Some(history.end());
                // The rows are the same at both positions, and a reader can resume from the history's.
                let position = history.last_position().clone();
                break self.subscription.clone().catch_up(snapshot.clone()?, position, sent.clone());
            }
            self.seat = self.subscription.join(None).await?;
        };
        self.subscription.feeds.host.on_query_runtime(catching_up).await.map(Arc::new)
    }
}
