//! The commands and their flags. [`crate::cli::configuration`] gives each flag its variable and its key.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use dovetail::{Tokens, wiring};

use crate::cli::limits::Limits;
use crate::cli::logging::LogFormat;
use crate::cli::scaling::Scaling;

/// Live, exact SQL views over event streams: a Lambda architecture in one binary
#[derive(Parser)]
#[command(name = "dovetail", version)]
pub struct Arguments {
    /// A TOML file whose keys are the names of flags
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the batch, speed and serving layers
    Serve(Box<Serve>),
    /// Run a part of a Ballista cluster, which computes batch views for `serve --ballista`
    #[command(subcommand)]
    Cluster(crate::cli::cluster::Cluster),
    /// Serve a sample shop with history, live traffic and frequent batch runs
    Demo(Box<Demo>),
    /// Run SQL, or open a prompt
    Sql(Sql),
    /// Make the server match a schema file; nothing is dropped
    Apply(Apply),
    /// Send live events from a file or standard input
    Ingest(Ingest),
    /// Load files whole; loading a file again adds nothing
    Load(Load),
    /// Start a batch run and wait until it has landed
    Batch(Batch),
    /// Show the state of the streams, the views and the batch layer
    Status(Status),
    /// Compare each served view with a recomputation from raw events
    Verify(Verify),
    /// Print a view's rows and then its changes, as lines of JSON
    Follow(Follow),
    /// Copy a running server's data, at one position, into a file
    Backup(Backup),
    /// Make a new data folder from a backup
    Restore(Restore),
    /// Print a signed token, which reads the rows that policies show it
    Token(crate::cli::token::Token),
}

#[derive(Args)]
pub struct Serve {
    /// The folder that holds all data
    #[arg(long, value_name = "DIR", default_value = "dovetail-data")]
    pub data: PathBuf,
    /// A schema file to apply before serving
    #[arg(long, value_name = "FILE")]
    pub schema: Option<PathBuf>,
    /// When full runs start: a crontab line, or six fields that begin with seconds
    #[arg(long, value_name = "CRON", default_value = "0 2 * * *")]
    pub batch_schedule: String,
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten)]
    pub scaling: Scaling,
}

#[derive(Args)]
pub struct Demo {
    /// A folder in which to keep the data, in place of a temporary one
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// When full runs start: a crontab line, or six fields that begin with seconds
    #[arg(long, value_name = "CRON", default_value = "*/30 * * * * *")]
    pub batch_schedule: String,
    #[command(flatten)]
    pub settings: Settings,
}

/// The flags of any server.
#[derive(Args)]
pub struct Settings {
    /// The address to serve HTTP on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    pub listen: String,
    /// A PEM certificate chain; with it, the server speaks HTTPS. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// An origin whose pages may call, such as https://app.example.com; repeat the flag, or join them by commas
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub cors_origin: Vec<String>,
    /// An address to serve Postgres clients on; a token is the password
    #[arg(long, value_name = "ADDR")]
    pub pg_listen: Option<String>,
    /// A PEM certificate chain; with it, Postgres clients must use TLS
    #[arg(long, value_name = "FILE")]
    pub pg_tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE")]
    pub pg_tls_key: Option<PathBuf>,
    /// The time zone of the batch schedule
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    pub batch_time_zone: String,
    /// How long after its scheduled time a run may end, before the status reports it
    #[arg(long, value_name = "TIME", default_value = "6h", value_parser = humantime::parse_duration)]
    pub batch_deadline: Duration,
    /// How long a file that is no longer needed stays before it is deleted
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    pub cleanup_grace: Duration,
    /// The token that allows everything
    #[arg(long, value_name = "TOKEN", value_parser = token)]
    pub admin_token: Option<String>,
    /// The token that allows events and loads
    #[arg(long, value_name = "TOKEN", value_parser = token)]
    pub write_token: Option<String>,
    /// The token that allows queries
    #[arg(long, value_name = "TOKEN", value_parser = token)]
    pub read_token: Option<String>,
    /// The secret of signed tokens, which read the rows that policies show them
    #[arg(long, value_name = "SECRET", value_parser = token)]
    pub jwt_secret: Option<String>,
    /// With no tokens, serve other machines all the same: anyone who reaches the server may do anything
    #[arg(long)]
    pub allow_anonymous: bool,
    /// What to log: a level such as `debug`, or a list of `module=level`
    #[arg(long, value_name = "FILTER", default_value = "info")]
    pub log: String,
    /// How to write the log
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    pub limits: Limits,
}

impl Settings {
    /// For one process with every role, on the embedded backends.
    pub fn of_layers(&self, data: &Path, batch_schedule: &str) -> wiring::Settings {
        wiring::Settings {
            tokens: Tokens {
                admin: self.admin_token.clone(),
                write: self.write_token.clone(),
                read: self.read_token.clone(),
                jwt_secret: self.jwt_secret.clone(),
                cors_origins: self.cors_origin.clone(),
                allow_anonymous: self.allow_anonymous,
            },
            limits: self.limits.of_serving(),
            memory_limit: self.limits.memory_limit.as_u64(),
            query_timeout: self.limits.query_timeout,
            slow_query: self.limits.slow_query,
            max_spill_size: self.limits.max_spill_size,
            batch_schedule: batch_schedule.into(),
            batch_time_zone: self.batch_time_zone.clone(),
            batch_deadline: self.batch_deadline,
            cleanup_grace: self.cleanup_grace,
            ..wiring::Settings::new(data)
        }
    }
}

/// The flags of any client.
#[derive(Args)]
pub struct Connection {
    /// The server's address
    #[arg(long, default_value = "http://127.0.0.1:7878")]
    pub url: String,
    /// One of the server's tokens
    #[arg(long)]
    pub token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    Table,
    Csv,
    /// One object per line
    Json,
    Parquet,
}

#[derive(Args)]
pub struct Sql {
    /// One or more statements; without any, they are read from a prompt or standard input
    pub query: Option<String>,
    /// How to write the result
    #[arg(long, value_enum, default_value = "table")]
    pub format: OutputFormat,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Apply {
    /// A file of CREATE statements
    pub file: PathBuf,
    /// Show the changes without making them
    #[arg(long)]
    pub dry_run: bool,
    /// The most events a second that a backfill may read
    #[arg(long, value_name = "EVENTS")]
    pub backfill_rate: Option<u64>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum InputFormat {
    #[value(alias = "ndjson")]
    Json,
    Csv,
    Tsv,
    Arrow,
    Parquet,
}

/// The flags of the commands that send events.
#[derive(Args)]
pub struct Sending {
    /// Keep bad events in system.rejects and go on, in place of stopping
    #[arg(long)]
    pub skip_errors: bool,
    /// The format of the events, if their first bytes do not show it
    #[arg(long, value_enum, value_name = "FORMAT", alias = "format")]
    pub input_format: Option<InputFormat>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Ingest {
    /// The stream to send to
    pub stream: String,
    /// The events; without a file, or with `-`, standard input
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub sending: Sending,
}

#[derive(Args)]
pub struct Load {
    /// The stream to load into
    pub stream: String,
    /// JSON, CSV, Arrow or Parquet files, which may be compressed with gzip or zstd
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub sending: Sending,
}

#[derive(Args)]
pub struct Batch {
    /// The views to compute, if not all
    pub views: Vec<String>,
    /// Merge the new events into the batch views, in place of recomputing them
    #[arg(long)]
    pub incremental: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Status {
    /// Show only what needs a person, and fail if anything does
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Verify {
    /// The views to check, if not all
    pub views: Vec<String>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Follow {
    /// The view to follow
    pub view: String,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Backup {
    /// A new file; a folder, in which the file is named by the time; or `-` for standard output
    #[arg(value_name = "DEST")]
    pub destination: PathBuf,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Restore {
    /// A backup; a folder that holds exactly one; or `-` for standard input
    pub source: PathBuf,
    /// The data folder to make, which must be new or empty
    #[arg(long, value_name = "DIR", default_value = "dovetail-data")]
    pub data: PathBuf,
    /// Check the backup, and write nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// A secret that was read from a file often ends in a line break, which no client could send.
fn token(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|token| !token.is_empty()).ok_or("a token may not be empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_and_the_library_have_the_same_defaults() {
        let Command::Serve(serve) = Arguments::parse_from(["dovetail", "serve"]).command else {
            panic!("not serve")
        };
        let shown = |all: wiring::Settings| {
            let sizes = (all.limits, all.memory_limit, all.max_spill_size);
            let times = (all.query_timeout, all.slow_query, all.batch_deadline, all.cleanup_grace);
            let texts = (all.batch_schedule, all.batch_time_zone, all.backends.namespace);
            format!("{sizes:?} {times:?} {texts:?} {:?}", all.backends.roles)
        };
        let of_flags = serve.scaling.spread(serve.settings.of_layers(&serve.data, &serve.batch_schedule));
        assert_eq!(shown(of_flags), shown(wiring::Settings::new(&serve.data)));
    }
}
