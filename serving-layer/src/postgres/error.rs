//! The one place where an error gets its SQLSTATE code.

use datafusion::error::DataFusionError;
use datafusion_postgres::pgwire::error::PgWireError;
use dovetail_shared_logic::{Error, ErrorKind};

pub(super) type Reply<T = ()> = Result<T, Failure>;

/// What can go wrong: in Dovetail, or in ways that only this protocol has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Dovetail(ErrorKind),
    /// Nothing has gone wrong.
    Notice,
    Unsupported,
    /// A prepared statement no longer gives the columns that the client was told of.
    ColumnsChanged,
    /// The connection is broken, so the client cannot be told.
    Lost,
    Protocol,
    BadValue,
    ReadOnly,
    NoTransaction,
    /// A rollback has left something as it was.
    NotUndone,
    BadCopy,
    FailedTransaction,
    UnknownStatement,
    TlsRequired,
    UnknownPortal,
    UnknownSavepoint,
    UnknownSetting,
    NameTaken,
    TooManyConnections,
    Cancelled,
    Stopping,
}

impl Cause {
    fn code(self) -> &'static str {
        match self {
            Self::Dovetail(ErrorKind::Invalid) => "42000",
            Self::Dovetail(ErrorKind::NotFound) => "42P01",
            Self::Dovetail(ErrorKind::Conflict) => "55000",
            Self::Dovetail(ErrorKind::TooLarge) => "54000",
            Self::Dovetail(ErrorKind::Unauthenticated) => "28P01",
            Self::Dovetail(ErrorKind::Forbidden) => "42501",
            Self::Dovetail(ErrorKind::Busy) => "53000",
            Self::Dovetail(ErrorKind::Unavailable | ErrorKind::Recovering) => "58000",
            Self::Dovetail(ErrorKind::Damaged) => "XX001",
            Self::Dovetail(ErrorKind::Internal) => "XX000",
            Self::Unsupported | Self::ColumnsChanged => "0A000",
            Self::Notice => "00000",
            Self::Lost => "08006",
            Self::Protocol => "08P01",
            Self::BadValue => "22023",
            Self::ReadOnly => "25006",
            Self::NotUndone => "25000",
            Self::BadCopy => "22P04",
            Self::NoTransaction => "25P01",
            Self::FailedTransaction => "25P02",
            Self::UnknownStatement => "26000",
            Self::TlsRequired => "28000",
            Self::UnknownPortal => "34000",
            Self::UnknownSavepoint => "3B001",
            Self::UnknownSetting => "42704",
            Self::NameTaken => "42P05",
            Self::TooManyConnections => "53300",
            Self::Cancelled => "57014",
            Self::Stopping => "57P01",
        }
    }

    pub(super) fn with(self, message: impl Into<String>) -> Failure {
        Failure { cause: self, message: message.into() }
    }
}

#[derive(Debug)]
pub(super) struct Failure {
    pub cause: Cause,
    pub message: String,
}

impl Failure {
    /// The fields of an error or a notice. `severity` is `NOTICE`, `ERROR` or `FATAL`.
    pub(super) fn fields(&self, severity: &str) -> Vec<(u8, String)> {
        // A field ends at its first NUL, and a message can quote data.
        let message = self.message.replace('\0', "\\0");
        let mut fields =
            vec![(b'S', severity), (b'V', severity), (b'C', self.cause.code()), (b'M', &message)];
        if self.cause == Cause::ColumnsChanged {
            // By this routine's name the JDBC driver knows to prepare the statement again.
            fields.push((b'R', "RevalidateCachedQuery"));
        }
        fields.into_iter().map(|(tag, text)| (tag, text.to_owned())).collect()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if matches!(error.kind, ErrorKind::Damaged | ErrorKind::Internal) {
            tracing::error!(%error, "a query failed");
        }
        Cause::Dovetail(error.kind).with(error.message)
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        Error::from(error).into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Cause::Lost.with(error.to_string())
    }
}

impl From<PgWireError> for Failure {
    fn from(error: PgWireError) -> Self {
        Cause::Protocol.with(error.to_string())
    }
}
