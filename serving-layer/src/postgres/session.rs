//! A connection's transaction. Nothing is written, so a transaction only scopes settings and, as in
//! Postgres, refuses statements after an error.

use datafusion_postgres::pgwire::messages::response::TransactionStatus;

use super::error::{Cause, Reply};
use super::settings::Settings;

pub(super) struct Session {
    pub settings: Settings,
    transaction: Option<Transaction>,
}

struct Transaction {
    failed: bool,
    /// The settings at `BEGIN`.
    before: Settings,
    savepoints: Vec<(String, Settings)>,
}

impl Session {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, transaction: None }
    }

    pub(super) fn status(&self) -> TransactionStatus {
        match &self.transaction {
            None => TransactionStatus::Idle,
            Some(Transaction { failed: false, .. }) => TransactionStatus::Transaction,
            Some(_) => TransactionStatus::Error,
        }
    }

    pub(super) fn require_sound(&self) -> Reply {
        if self.status() == TransactionStatus::Error {
            return Err(Cause::FailedTransaction.with("an error has ended this transaction; send ROLLBACK"));
        }
        Ok(())
    }

    pub(super) fn fail(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            transaction.failed = true;
        }
    }

    pub(super) fn begin(&mut self) {
        let before = self.settings.clone();
        self.transaction.get_or_insert(Transaction { failed: false, before, savepoints: Vec::new() });
    }

    /// Returns the command's tag: committing a failed transaction rolls it back.
    pub(super) fn end(&mut self, commit: bool) -> &'static str {
        let commit = commit && self.status() != TransactionStatus::Error;
        if let Some(transaction) = self.transaction.take().filter(|_| !commit) {
            self.settings = transaction.before;
        }
        self.settings.end_transaction();
        if commit { "COMMIT" } else { "ROLLBACK" }
    }

    pub(super) fn save(&mut self, name: &str) -> Reply {
        open(&mut self.transaction)?.savepoints.push((name.into(), self.settings.clone()));
        Ok(())
    }

    pub(super) fn release(&mut self, name: &str) -> Reply {
        let transaction = open(&mut self.transaction)?;
        transaction.savepoints.truncate(transaction.find(name)?);
        Ok(())
    }

    pub(super) fn roll_back_to(&mut self, name: &str) -> Reply {
        let transaction = open(&mut self.transaction)?;
        let index = transaction.find(name)?;
        self.settings = transaction.savepoints[index].1.clone();
        transaction.savepoints.truncate(index + 1);
        transaction.failed = false;
        Ok(())
    }
}

impl Transaction {
    fn find(&self, name: &str) -> Reply<usize> {
        let index = self.savepoints.iter().rposition(|(saved, _)| saved == name);
        index.ok_or_else(|| Cause::UnknownSavepoint.with(format!("there is no savepoint {name:?}")))
    }
}

fn open(transaction: &mut Option<Transaction>) -> Reply<&mut Transaction> {
    transaction.as_mut().ok_or_else(|| Cause::NoTransaction.with("savepoints need a transaction; send BEGIN"))
}
