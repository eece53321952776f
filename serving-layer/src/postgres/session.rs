//! A connection's transaction. It scopes settings, holds the rows of `INSERT` and `COPY` until its end and, as in Postgres,
//! refuses statements after an error.
//!
//! Any other change takes effect at once. A rollback past one is an error, so that nobody takes it for undone.

use datafusion_postgres::pgwire::messages::response::TransactionStatus;

use super::command::Modes;
use super::error::{Cause, Reply};
use super::settings::Settings;
use crate::writes::staging::Staging;

pub(super) struct Session {
    pub settings: Settings,
    /// Without `BEGIN`, those since the client was last told that the server is ready.
    pub rows: Staging,
    transaction: Option<Transaction>,
}

struct Transaction {
    failed: bool,
    /// The settings at `BEGIN`.
    before: Settings,
    savepoints: Vec<Savepoint>,
    /// The tags of its statements that cannot be undone.
    lasting: Vec<String>,
}

struct Savepoint {
    name: String,
    settings: Settings,
    rows: usize,
    lasting: usize,
}

impl Session {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, rows: Staging::default(), transaction: None }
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

    pub(super) fn require_writable(&self) -> Reply {
        self.require_sound()?;
        match self.settings.is_read_only() {
            true => Err(Cause::ReadOnly
                .with("the token or the transaction only reads, so it cannot run this statement")),
            false => Ok(()),
        }
    }

    pub(super) fn fail(&mut self) {
        match &mut self.transaction {
            Some(transaction) => transaction.failed = true,
            None => self.rows = Staging::default(),
        }
    }

    pub(super) fn begin(&mut self) {
        let (before, savepoints, lasting) = (self.settings.clone(), Vec::new(), Vec::new());
        self.transaction.get_or_insert(Transaction { failed: false, before, savepoints, lasting });
    }

    pub(super) fn set_modes(&mut self, modes: &Modes, is_default: bool) -> Reply {
        self.settings.set("transaction_isolation", Some(modes.isolation), true)?;
        let name = if is_default { "default_transaction_read_only" } else { "transaction_read_only" };
        modes
            .is_read_only
            .map_or(Ok(()), |value| self.settings.set(name, Some(&value.to_string()), !is_default))
    }

    pub(super) fn note_lasting(&mut self, tag: &str) {
        if let Some(transaction) = &mut self.transaction {
            transaction.lasting.push(tag.into());
        }
    }

    /// Returns the rows to store, or `None` if it was rolled back, as a failed transaction always is.
    pub(super) fn end(&mut self, commit: bool) -> Reply<Option<Staging>> {
        let commit = commit && self.status() != TransactionStatus::Error;
        let (rows, undone) = (std::mem::take(&mut self.rows), self.transaction.take().filter(|_| !commit));
        if let Some(transaction) = &undone {
            self.settings.clone_from(&transaction.before);
        }
        self.settings.end_transaction();
        undone.map_or(Ok(()), |transaction| require_undone(&transaction.lasting))?;
        Ok(commit.then_some(rows))
    }

    pub(super) fn save(&mut self, name: &str) -> Reply {
        let transaction = open(&mut self.transaction)?;
        let (settings, lasting) = (self.settings.clone(), transaction.lasting.len());
        transaction.savepoints.push(Savepoint {
            name: name.into(),
            settings,
            rows: self.rows.mark(),
            lasting,
        });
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
        let Savepoint { settings, rows, lasting, .. } = &transaction.savepoints[index];
        require_undone(&transaction.lasting[*lasting..])?;
        self.settings.clone_from(settings);
        self.rows.go_back(*rows);
        transaction.savepoints.truncate(index + 1);
        transaction.failed = false;
        Ok(())
    }
}

impl Transaction {
    fn find(&self, name: &str) -> Reply<usize> {
        let index = self.savepoints.iter().rposition(|saved| saved.name == name);
        index.ok_or_else(|| Cause::UnknownSavepoint.with(format!("there is no savepoint {name:?}")))
    }
}

fn require_undone(lasting: &[String]) -> Reply {
    match lasting.is_empty() {
        true => Ok(()),
        false => Err(Cause::NotUndone.with(format!(
            "only INSERT and COPY can be rolled back, and these have taken effect and stay: {}",
            lasting.join(", ")
        ))),
    }
}

fn open(transaction: &mut Option<Transaction>) -> Reply<&mut Transaction> {
    transaction.as_mut().ok_or_else(|| Cause::NoTransaction.with("savepoints need a transaction; send BEGIN"))
}
