//! The page views workload: thirty days of events with skewed keys, one in fifty up to two days late.

use std::io::Write;
use std::ops::Range;

use chrono::{DateTime, Datelike, Timelike};
use twox_hash::XxHash3_64;

const START_MS: i64 = 1_767_225_600_000;
const DAY_MS: f64 = 86_400_000.0;

pub const COLUMNS: &str = "ts TIMESTAMP NOT NULL, user_id BIGINT, country TEXT, device TEXT, page TEXT, latency_ms INT, revenue DOUBLE";

/// Each view's name, its columns and its groups.
const VIEWS: [(&str, &str, &str); 4] = [
    (
        "traffic",
        "date_trunc('hour', ts) AS hour, country, device, count(*) AS views, sum(revenue) AS revenue,
         avg(latency_ms) AS mean_ms, max(latency_ms) AS worst_ms",
        "1, 2, 3",
    ),
    ("pages", "date_trunc('day', ts) AS day, page, count(*) AS views", "1, 2"),
    ("reach", "date_trunc('day', ts) AS day, country, approx_distinct(user_id) AS visitors", "1, 2"),
    ("users", "user_id, count(*) AS views, sum(revenue) AS revenue, max(ts) AS last_seen", "1"),
];

/// The statements that create the four views, with `suffix` on their names and `filter` as their `WHERE`.
pub fn views(suffix: &str, filter: &str) -> [String; 4] {
    VIEWS.map(|(name, columns, groups)| {
        format!(
            "CREATE MATERIALIZED VIEW {name}{suffix} AS SELECT {columns} FROM page_views {filter} GROUP BY {groups}"
        )
    })
}

/// The events of these `numbers`, one to a line. Thirty days hold `month` events.
pub fn generate(numbers: Range<u64>, month: u64) -> Vec<u8> {
    let mut lines = Vec::with_capacity(140 * (numbers.end - numbers.start) as usize);
    for number in numbers {
        let unit =
            |salt| (XxHash3_64::oneshot_with_seed(salt, &number.to_le_bytes()) % 1_000_000) as f64 / 1e6;
        let skewed = |salt, power, bound: f64| (unit(salt).powi(power) * bound) as u32;
        let delay = if unit(0) < 0.02 { unit(7) * 2.0 } else { 0.0 };
        let millis = (number as f64 * 30.0 / month as f64 - delay) * DAY_MS;
        let ts = DateTime::from_timestamp_millis(START_MS + millis as i64).unwrap().naive_utc();
        // The generator shares the cores with the server, and `write!` would take a fifth of them.
        let mut field = |lead: &str, value: u32, width: u32| {
            lines.extend_from_slice(lead.as_bytes());
            let width = width.max(value.checked_ilog10().unwrap_or(0) + 1) as usize;
            let (mut digits, mut rest) = ([0; 10], value);
            for digit in digits[..width].iter_mut().rev() {
                (*digit, rest) = (b'0' + (rest % 10) as u8, rest / 10);
            }
            lines.extend_from_slice(&digits[..width]);
        };
        field(r#"{"ts":""#, ts.year().cast_unsigned(), 4);
        for (lead, value) in
            [("-", ts.month()), ("-", ts.day()), (" ", ts.hour()), (":", ts.minute()), (":", ts.second())]
        {
            field(lead, value, 2);
        }
        field(".", ts.nanosecond() / 1_000_000, 3);
        field(r#"","user_id":"#, skewed(1, 2, 1e6), 1);
        field(r#","country":"c"#, skewed(2, 3, 50.0), 1);
        let devices = [
            r#"","device":"mobile","page":"/p/"#,
            r#"","device":"desktop","page":"/p/"#,
            r#"","device":"tablet","page":"/p/"#,
        ];
        field(devices[skewed(3, 2, 3.0) as usize], skewed(4, 4, 1e4), 1);
        field(r#"","latency_ms":"#, 20 + skewed(5, 6, 2000.0), 1);
        if unit(6) < 0.05 {
            writeln!(lines, r#","revenue":{:.2}}}"#, unit(6) * 4000.0).unwrap();
        } else {
            lines.extend_from_slice(b",\"revenue\":0.0}\n");
        }
    }
    lines
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
