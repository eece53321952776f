//! POSTs a view's changes to a URL: in order, one at a time, and each until it is taken.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use dovetail_formats::results::objects;
use dovetail_query::changes::Change;
use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::snapshot::Snapshot;
use dovetail_storage::tls;
use itertools::{Either, Itertools};
use parking_lot::Mutex;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use ring::hmac;

use super::journal::{Journal, Message, Rows};
use super::{CHUNK_ROWS, Target};
use crate::host::position::ReplyPosition;
use crate::host::{Host, blocking};
use crate::remote::{self, TIMEOUT, explained};

/// A message ends with the row that takes it past this.
const MESSAGE_BYTES: usize = 512 << 10;

pub(super) struct Webhook {
    host: Arc<Host>,
    client: Client,
    url: Url,
    key: Option<hmac::Key>,
    journal: Arc<Mutex<Journal>>,
    /// How many erasures there had been at the last change.
    erasures: Option<u64>,
}

impl Webhook {
    pub(super) async fn open(
        host: Arc<Host>,
        sink: u64,
        url: &Secret,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let client = Client::builder()
            .use_preconfigured_tls(tls::client()?)
            .redirect(Policy::none())
            .no_proxy()
            .timeout(TIMEOUT);
        let journal = blocking(&host, move |host| Journal::open(host.storage.store.clone(), sink)).await?;
        let webhook = Self {
            client: client.build().map_err(failure)?,
            url: remote::webhook(url)?,
            key: secret
                .map(Secret::reveal)
                .transpose()?
                .map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())),
            journal: Arc::new(Mutex::new(journal)),
            erasures: None,
            host,
        };
        webhook.post().await?;
        blocking(&webhook.journal, |journal| journal.lock().settle(false)).await?;
        Ok(webhook)
    }

    /// Sends the journal's last message, unless it has been delivered.
    async fn post(&self) -> Result<()> {
        let Some(Message { id, position, added, removed }) = self.journal.lock().unsure.clone() else {
            return Ok(());
        };
        let (added, removed) = (added.join(","), removed.join(","));
        let body =
            format!(r#"{{"id":"{id}","position":"{position}","added":[{added}],"removed":[{removed}]}}"#);
        let mut request = self.client.post(self.url.clone()).header("Content-Type", "application/json");
        if let Some(key) = &self.key {
            request = request.header(
                "Dovetail-Signature",
                format!("sha256={}", hex::encode(hmac::sign(key, body.as_bytes()))),
            );
        }
        self.host.require_lead()?;
        match request.body(body).send().await.map_err(failure)?.status() {
            status if status.is_success() => Ok(()),
            status if status.is_redirection() => Err(Error::unavailable(format!(
                "the webhook answers {status}, and no redirect is followed: give the final URL"
            ))),
            status => Err(Error::unavailable(format!("the webhook answers {status}"))),
        }
    }

    /// `difference` has what is to be added to each row's count. What goes is sent before what comes.
    async fn send(&mut self, difference: Rows, at: &Snapshot) -> Result<()> {
        let rows = difference.into_iter().sorted_by(|(a, m), (b, n)| (m.signum(), a).cmp(&(n.signum(), b)));
        let mut rows = rows
            .flat_map(|(row, count)| std::iter::repeat_n((row, count > 0), count.unsigned_abs() as usize))
            .peekable();
        while rows.peek().is_some() {
            let mut bytes = 0;
            let some = rows.by_ref().take(CHUNK_ROWS).take_while_inclusive(|(row, _)| {
                bytes += row.len();
                bytes < MESSAGE_BYTES
            });
            let (removed, added) =
                some.partition_map(|(row, comes)| if comes { Either::Right(row) } else { Either::Left(row) });
            let position = ReplyPosition::of(at).to_string();
            blocking(&self.journal, move |journal| journal.lock().add(position, removed, added)).await?;
            self.post().await?;
        }
        let erasures = Some(at.manifest.archives.values().map(|archive| archive.erasures).sum());
        let purges = std::mem::replace(&mut self.erasures, erasures) != erasures && erasures != Some(0);
        blocking(&self.journal, move |journal| journal.lock().settle(purges)).await
    }
}

#[async_trait]
impl Target for Webhook {
    async fn replace(&mut self, rows: RecordBatch, at: &Snapshot) -> Result<()> {
        let mut difference: Rows =
            self.journal.lock().rows.iter().map(|(row, count)| (row.clone(), -count)).collect();
        count(&mut difference, &rows, 1)?;
        self.send(difference, at).await
    }

    async fn change(&mut self, change: Change, at: &Snapshot) -> Result<bool> {
        let mut difference = Rows::new();
        count(&mut difference, &change.removed, -1)?;
        count(&mut difference, &change.added, 1)?;
        let is_held =
            |(row, count): (&String, &i64)| self.journal.lock().rows.get(row).unwrap_or(&0) + count >= 0;
        if !difference.iter().all(is_held) {
            return Ok(false);
        }
        self.send(difference, at).await.map(|()| true)
    }
}

fn count(counts: &mut Rows, rows: &RecordBatch, weight: i64) -> Result<()> {
    objects(rows)?.into_iter().for_each(|row| *counts.entry(row).or_default() += weight);
    Ok(())
}

fn failure(error: reqwest::Error) -> Error {
    Error::unavailable(format!("cannot reach the webhook: {}", explained(&error.without_url())))
}
