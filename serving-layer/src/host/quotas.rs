//! What one tenant may hold of the limits, so that none can shut the others out.
//!
//! Tokens are of one tenant if they agree in every claim that a policy names. So more tokens bring no more.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use dovetail_query::Tenant;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::Claims;
use parking_lot::Mutex;

use super::Host;
use super::limits::{Allowance, Limits, Share};
use crate::access::Caller;

/// One tenant gets this fraction of the running queries, of the open feeds and Postgres connections, and of a JSON result's size.
const FRACTION: usize = 32;

pub(crate) struct Quotas {
    by_claims: Mutex<HashMap<Claims, Weak<Quota>>>,
    /// Of all tenants together, which leaves some for the other tokens.
    queries: Arc<Allowance>,
}

pub(crate) struct Quota {
    queries: Arc<Allowance>,
    feeds: Arc<Allowance>,
    connections: Arc<Allowance>,
    memory: Arc<AtomicUsize>,
}

/// A query, a feed or a connection that counts against the limits until it is dropped.
pub(crate) struct Held {
    _shares: Vec<Share>,
    _quota: Option<Arc<Quota>>,
}

impl Quotas {
    pub(crate) fn new(limits: &Limits) -> Self {
        let queries = Allowance::new(
            "tenants",
            "running queries of signed tokens",
            "--max-queries",
            limits.queries - limits.queries / 4,
        );
        Self { by_claims: Mutex::default(), queries }
    }
}

impl Host {
    fn quota(&self, caller: &Caller) -> Result<Option<Arc<Quota>>> {
        let Some(claims) = caller.claims() else { return Ok(None) };
        let (catalog, limits) = (self.catalog()?, &self.options.limits);
        let named = catalog.policies().flat_map(|(_, policy)| &policy.claims);
        let identity = named.filter_map(|name| Some((name.clone(), claims.get(name)?.clone()))).collect();
        let mut quotas = self.quotas.by_claims.lock();
        if quotas.len() == quotas.capacity() {
            quotas.retain(|_, quota| quota.strong_count() > 0);
        }
        let known = quotas.entry(identity).or_default();
        Ok(known.upgrade().or_else(|| {
            let quota = Arc::new(Quota {
                queries: Allowance::new(
                    "tenant",
                    "running queries of one tenant",
                    "--max-queries",
                    limits.queries.div_ceil(FRACTION),
                ),
                feeds: Allowance::new(
                    "tenant",
                    "open feeds of one tenant",
                    "--max-feeds",
                    limits.feeds.div_ceil(FRACTION),
                ),
                connections: Allowance::new(
                    "tenant",
                    "Postgres connections of one tenant",
                    "--max-connections",
                    limits.connections.div_ceil(FRACTION),
                ),
                memory: Arc::default(),
            });
            *known = Arc::downgrade(&quota);
            Some(quota)
        }))
    }

    pub(crate) fn hold_query(&self, caller: &Caller) -> Result<Held> {
        let quota = self.quota(caller)?;
        let own = quota.iter().flat_map(|quota| [&quota.queries, &self.quotas.queries]);
        let shares = own
            .chain([&self.allowances.queries])
            .map(|allowance| allowance.take(1))
            .collect::<Result<_>>()?;
        Ok(Held { _shares: shares, _quota: quota })
    }

    pub(crate) fn hold_feed(&self, caller: &Caller) -> Result<Held> {
        let quota = self.quota(caller)?;
        let own = quota.iter().map(|quota| &quota.feeds);
        let shares =
            own.chain([&self.allowances.feeds]).map(|allowance| allowance.take(1)).collect::<Result<_>>()?;
        Ok(Held { _shares: shares, _quota: quota })
    }

    pub(crate) fn hold_connection(&self, caller: &Caller) -> Result<Held> {
        let quota = self.quota(caller)?;
        Ok(Held {
            _shares: quota.iter().map(|quota| quota.connections.take(1)).collect::<Result<_>>()?,
            _quota: quota,
        })
    }

    /// The caller as the query engine knows it, while it holds a query or a feed.
    pub(crate) fn tenant(&self, caller: &Caller) -> Result<Option<Tenant>> {
        Ok(caller
            .claims()
            .zip(self.quota(caller)?)
            .map(|(claims, quota)| Tenant { claims, memory: quota.memory.clone() }))
    }

    pub(crate) fn limits_for(&self, caller: &Caller) -> Limits {
        let limits = self.options.limits;
        Limits {
            result_bytes: limits.result_bytes.div_ceil(if caller.signed.is_some() { FRACTION } else { 1 }),
            ..limits
        }
    }
}
