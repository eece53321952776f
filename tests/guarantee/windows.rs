//! Sessions, hopping windows and tumbling windows.

use super::streams::{CLICKS, ORDERS};
use super::{Engine, View, holds};

/// A view of sessions. Its reference numbers them by counting the gaps before each event.
///
/// `keys` is empty or ends with a comma, and `gap` is in minutes.
pub fn sessions(name: &'static str, select: &str, from: &str, keys: &str, gap: u32) -> View {
    let gap = format!("INTERVAL '{gap} minutes'");
    let window = match keys.strip_suffix(',') {
        Some(keys) => format!("PARTITION BY {keys} ORDER BY ts"),
        None => "ORDER BY ts".into(),
    };
    let reference = format!(
        "SELECT {} FROM (
             SELECT *, sum(opens) OVER ({window} RANGE UNBOUNDED PRECEDING) AS session_number FROM (
                 SELECT *, CASE WHEN ts > lag(ts) OVER ({window}) + {gap} THEN 1 ELSE 0 END AS opens FROM {from}))
         GROUP BY {keys} session_number",
        select.replace("ORDER BY ts", "ORDER BY ts, arrival"),
    );
    View::new(name, &format!("SELECT {select} FROM {from} GROUP BY {keys} session(ts, {gap})"), &reference)
}

pub fn sessions_and_windows_stay_exact(engine: Engine) {
    let views = [
        sessions(
            "visits",
            "k, min(ts) AS opened, max(ts) AS closed, count(*) AS events, sum(v * {n}) AS total",
            "clicks",
            "k,",
            30,
        ),
        sessions(
            "rich_visits",
            "shop, ok, min(ts) AS opened, count(DISTINCT k) AS keys, avg(score) AS mean, median(score) AS middle,
             first_value(v ORDER BY ts) AS opening",
            "clicks WHERE v <> {n}",
            "shop, ok,",
            20,
        ),
        sessions("busy_spells", "min(ts) AS opened, max(ts) AS closed, count(*) AS events", "clicks", "", 5),
        // A correction can move an order out of a session, which then splits.
        sessions(
            "sprees",
            "sku, min(ts) AS opened, max(ts) AS closed, sum(quantity) AS total, max(price) AS dearest",
            "orders",
            "sku,",
            60,
        ),
        View::new(
            "hopping",
            "SELECT opens, k, count(*) AS events, max(v) AS top FROM (
                 SELECT unnest(hop(ts, INTERVAL '20 minutes', INTERVAL '1 hour')) AS opens, k, v FROM clicks)
             WHERE v > {n} GROUP BY opens, k",
            "SELECT opens, k, count(*) AS events, max(v) AS top FROM (
                 SELECT date_bin(INTERVAL '20 minutes', ts) - back AS opens, k, v FROM clicks CROSS JOIN (
                     VALUES (INTERVAL '0 minutes'), (INTERVAL '20 minutes'), (INTERVAL '40 minutes')) AS hops (back))
             WHERE v > {n} GROUP BY opens, k",
        ),
        View::plain(
            "tumbling",
            "SELECT date_bin(INTERVAL '45 minutes', ts) AS opens, count(*) AS live, sum(price) AS revenue
             FROM orders GROUP BY 1",
        ),
    ];
    holds(engine, 3, &[CLICKS, ORDERS], &views);
}
