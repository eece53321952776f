//! The flags that set a server's limits. `docs/reliability.md` explains each.

use std::num::NonZeroUsize;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use dovetail_formats::EventLimits;
use dovetail_shared_logic::statement::limits::{MAX_BYTES, MAX_NESTING, SqlLimits};

const SMALLEST_SIZE: usize = 1000;

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The memory for deltas, batch work, cached batch views and queries together
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = memory_limit)]
    pub memory_limit: ByteSize,
    /// The longest that a query may work
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout)]
    pub query_timeout: Duration,
    /// A statement that takes this long is logged, without its constants
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = timeout)]
    pub slow_query: Duration,
    /// The temporary disk space for queries that outgrow their memory
    #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = size_up_to(usize::MAX))]
    pub max_spill_size: usize,
    /// One request of events, after decompression
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size_up_to(dovetail::Limits::LARGEST_REQUEST))]
    max_request_size: usize,
    /// One event of JSON or delimited text
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    #[arg(value_parser = size_up_to(EventLimits::HIGHEST.bytes))]
    max_event_size: usize,
    /// Objects and arrays inside one another, in a field of a JSON event
    #[arg(long, value_name = "LEVELS", default_value = "200")]
    #[arg(value_parser = levels_up_to(EventLimits::HIGHEST.nesting))]
    max_event_nesting: usize,
    /// One statement, script or schema file
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = size_up_to(MAX_BYTES))]
    max_sql_size: usize,
    /// Brackets, calls and subqueries inside one another
    #[arg(long, value_name = "LEVELS", default_value = "64", value_parser = levels_up_to(MAX_NESTING))]
    max_sql_nesting: usize,
    /// The rows of a JSON result; other formats are streamed, and have no limit
    #[arg(long, value_name = "ROWS", default_value = "1000000")]
    max_result_rows: NonZeroUsize,
    /// The size of a JSON result
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size_up_to(usize::MAX))]
    max_result_size: usize,
    /// Statements that run at a time
    #[arg(long, value_name = "COUNT", default_value = "256")]
    max_queries: NonZeroUsize,
    /// Change feeds that are open at a time
    #[arg(long, value_name = "COUNT", default_value = "1024")]
    max_feeds: NonZeroUsize,
    /// Open HTTP connections, and as many of Postgres clients
    #[arg(long, value_name = "COUNT", default_value = "4096")]
    max_connections: NonZeroUsize,
    /// The events of all requests that are not yet in the log
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size_up_to(usize::MAX))]
    max_ingest_memory: usize,
    /// All JSON requests and results in flight
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size_up_to(usize::MAX))]
    max_json_memory: usize,
    /// How far the speed layer may be behind before writers are refused
    #[arg(long, value_name = "EVENTS", default_value = "4000000")]
    max_backlog: u64,
    /// How long an HTTP client may be silent, between requests or within one
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = timeout)]
    idle_timeout: Duration,
}

impl Limits {
    pub fn of_serving(&self) -> dovetail::Limits {
        dovetail::Limits {
            request_bytes: self.max_request_size,
            event: EventLimits { bytes: self.max_event_size, nesting: self.max_event_nesting },
            sql: SqlLimits { bytes: self.max_sql_size, nesting: self.max_sql_nesting },
            result_rows: self.max_result_rows.get(),
            result_bytes: self.max_result_size,
            queries: self.max_queries.get(),
            feeds: self.max_feeds.get(),
            connections: self.max_connections.get(),
            ingest_memory: self.max_ingest_memory,
            json_memory: self.max_json_memory,
            backlog: self.max_backlog,
            idle_timeout: self.idle_timeout,
        }
    }
}

pub fn memory_limit(text: &str) -> Result<ByteSize, String> {
    let size: ByteSize = text.parse()?;
    if size < ByteSize::mib(1) {
        return Err("give a size with its unit, such as 512MiB or 4GiB".into());
    }
    Ok(size)
}

fn size_up_to(most: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text: &str| match usize::try_from(text.parse::<ByteSize>()?.as_u64()) {
        Ok(..SMALLEST_SIZE) => Err("give a size with its unit, such as 64KiB or 16MiB".into()),
        Ok(size) if size <= most => Ok(size),
        _ => Err(format!("the highest setting is {}", ByteSize::b(most as u64))),
    }
}

fn levels_up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn timeout(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    match humantime::parse_duration(text).map_err(|error| error.to_string())? {
        time if time.is_zero() || time > YEAR => Err("give a time such as 30s or 10m, up to a year".into()),
        time => Ok(time),
    }
}
