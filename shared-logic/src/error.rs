//! The one error type. Its kind tells the caller what to do next; its message tells the user.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use parquet::errors::ParquetError;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

const DOUBT: &str = "the change may or may not be stored: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The request, its SQL or its data is wrong: change it.
    Invalid,
    /// The named stream, view or job does not exist.
    NotFound,
    /// The request clashes with a definition or with another request.
    Conflict,
    /// The input is past a stated limit.
    TooLarge,
    /// No known token came with the request.
    Unauthenticated,
    /// The token does not allow this.
    Forbidden,
    /// The server is behind. Nothing was stored: try again.
    Busy,
    /// Storage failed or the server is stopping. Nothing was stored: try again.
    Unavailable,
    /// A view has yet to catch up after a start. A reader waits for it, so no client gets this kind.
    Recovering,
    /// Stored data is damaged or of an unknown format: an operator must look.
    Damaged,
    /// A fault in Dovetail.
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The line of the event at fault, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The name of the column at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// Where the SQL is at fault. It means nothing without the text, so it is never stored.
    #[serde(skip)]
    pub place: Option<Place>,
    /// Whether the change that failed may have taken effect, or may yet. It must not be repeated blindly.
    #[serde(skip)]
    pub is_in_doubt: bool,
}

/// A character of SQL text. Lines and columns count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), line: None, column: None, place: None, is_in_doubt: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Sets the place, or removes one that refers to text which the user did not send.
    pub fn at(self, place: Option<Place>) -> Self {
        Self { place, ..self }
    }

    /// For a change that failed in this way, but whose outcome is unknown.
    pub fn in_doubt(self) -> Self {
        if self.is_in_doubt {
            return self;
        }
        Self { is_in_doubt: true, ..Self::internal(format!("{DOUBT}{}", self.message)) }
    }

    /// Undoes [`Self::in_doubt`], for a write that does no harm if it was stored after all.
    pub fn harmless(self) -> Self {
        if self.is_in_doubt { Self::unavailable(self.message.replacen(DOUBT, "", 1)) } else { self }
    }

    /// Puts `context` before the message.
    pub fn within(mut self, context: impl std::fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

/// A message up to where it starts to print structures.
fn gist(message: &str) -> &str {
    message.split(['{', '[', '(', '\n']).next().unwrap_or_default().trim_end_matches([' ', ':', '.'])
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let root = error.find_root();
        if let DataFusionError::External(inner) = root
            && let Some(ours) = inner.downcast_ref::<Self>()
        {
            return ours.clone();
        }
        // Only its text tells this from a disk that has failed.
        if root.message().contains("datafusion.runtime.max_temp_directory_size") {
            let message = "the query needs more temporary disk space than --max-spill-size leaves it; \
                narrow it, or raise the limit";
            return Self::new(ErrorKind::TooLarge, message);
        }
        let kind = match root {
            DataFusionError::IoError(_) => ErrorKind::Unavailable,
            DataFusionError::ResourcesExhausted(_) => ErrorKind::TooLarge,
            DataFusionError::ExecutionJoin(_) => ErrorKind::Internal,
            _ => ErrorKind::Invalid,
        };
        let message = match root {
            DataFusionError::SQL(error, _) => error.to_string(),
            DataFusionError::ResourcesExhausted(detail) => format!(
                "the query needs more memory than --memory-limit leaves it; narrow it, or raise the limit \
                 ({detail})"
            ),
            // These would show the plan's inner names, and ask for a report to DataFusion.
            DataFusionError::Internal(detail) => {
                format!("this query cannot be run as it is written: {}", gist(detail))
            }
            DataFusionError::NotImplemented(detail) => format!("this SQL is not supported: {}", gist(detail)),
            other => other.message().into_owned(),
        };
        Self::new(kind, message)
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(inner) if inner.is::<std::io::Error>() => {
                Self::unavailable(inner.to_string())
            }
            other => Self::damaged(other.to_string()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(error.to_string())
    }
}
