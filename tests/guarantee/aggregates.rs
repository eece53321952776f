//! Views over appended events.

use super::streams::{BUYS, CLICKS};
use super::{Engine, View, holds};

pub fn every_kind_of_aggregate_stays_exact(engine: Engine) {
    let views = [
        View::plain(
            "sums",
            "SELECT k, shop, count(*) AS events, count(v) AS known, sum(v * {n}) AS total,
                    sum(price) AS revenue, sum(score) AS points FROM clicks GROUP BY k, shop",
        ),
        View::plain(
            "overall",
            "SELECT count(*) AS events, sum(v) AS total, min(k) AS lowest, max(ts) AS newest, avg(score) AS mean
             FROM clicks WHERE v > {n}",
        ),
        View::plain(
            "moments",
            "SELECT shop, avg(v) AS mean, CAST(avg(price) AS DECIMAL(18, 4)) AS mean_price, var_samp(score) AS variance,
                    stddev_pop(v) AS deviation, covar_pop(v, score) AS covariance FROM clicks GROUP BY shop",
        ),
        View::plain(
            "extremes",
            "SELECT date_trunc('hour', ts) AS hour, min(v) AS low, max(price) AS dearest, max(k) AS last_key,
                    min(score) AS worst, bool_and(ok) AS all_ok, bool_or(ok) AS any_ok, bit_xor(v) AS parity
             FROM clicks GROUP BY 1",
        ),
        // A sketch of so few values has no error.
        View::new(
            "distincts",
            "SELECT shop, count(DISTINCT k) AS keys, sum(DISTINCT v) AS total, approx_distinct(k) AS about,
                    count(DISTINCT v) FILTER (WHERE ok) AS good FROM clicks GROUP BY shop",
            "SELECT shop, count(DISTINCT k) AS keys, sum(DISTINCT v) AS total, count(DISTINCT k || '') AS about,
                    count(DISTINCT v) FILTER (WHERE ok) AS good FROM clicks GROUP BY shop",
        ),
        View::plain(
            "quantiles",
            "SELECT k, median(score) AS middle, median(v) AS middle_v,
                    percentile_cont(0.75) WITHIN GROUP (ORDER BY score) AS high FROM clicks GROUP BY k",
        ),
        View::new(
            "ordered",
            "SELECT shop, first_value(v ORDER BY ts) AS opening, last_value(k ORDER BY ts) AS closing,
                    array_agg(v ORDER BY ts) AS path, array_agg(k ORDER BY k DESC) AS keys,
                    string_agg(tags, '/' ORDER BY ts) AS trail FROM clicks GROUP BY shop",
            "SELECT shop, first_value(v ORDER BY ts, arrival) AS opening,
                    last_value(k ORDER BY ts, arrival) AS closing, array_agg(v ORDER BY ts, arrival) AS path,
                    array_agg(k ORDER BY k DESC) AS keys, string_agg(tags, '/' ORDER BY ts, arrival) AS trail
             FROM clicks GROUP BY shop",
        ),
    ];
    holds(engine, 1, &[CLICKS], &views);
}

pub fn every_shape_of_query_stays_exact(engine: Engine) {
    let views = [
        View::plain(
            "filtered",
            "SELECT k, count(*) FILTER (WHERE ok) AS good, sum(v) FILTER (WHERE shop > 1) AS total,
                    max(v) - min(v) AS width FROM clicks GROUP BY k HAVING sum(v) % 3 <> {n} - 1",
        ),
        View::plain(
            "unnested",
            "SELECT tag, count(*) AS uses, sum(v) AS total
             FROM (SELECT unnest(string_to_array(tags, ' ')) AS tag, v FROM clicks) GROUP BY tag",
        ),
        View::plain(
            "rolled_up",
            "SELECT k, shop, grouping(shop) AS level, count(*) AS events, max(v) AS top
             FROM clicks GROUP BY ROLLUP (k, shop) HAVING count(*) > 0",
        ),
        View::plain("pairs", "SELECT DISTINCT shop, ok FROM clicks WHERE v >= {n}"),
        View::plain(
            "united",
            "SELECT k, count(*) AS events, sum(amount) AS total
             FROM (SELECT k, v AS amount FROM clicks UNION ALL SELECT k, -paid FROM buys) GROUP BY k",
        ),
        View::plain(
            "leaders",
            "SELECT k, shop, sum(v) AS total FROM clicks GROUP BY k, shop
             ORDER BY total DESC NULLS LAST, k, shop LIMIT 4",
        ),
        View::plain(
            "ranked",
            "SELECT k, count(*) AS events, rank() OVER (ORDER BY count(*) DESC) AS place FROM buys GROUP BY k",
        ),
        View::plain("row_wise", "SELECT upper(k) AS loud, ts, v + {n} AS more, price FROM clicks WHERE ok"),
        View::plain(
            "rows_of_both",
            "SELECT k, ts FROM clicks WHERE shop = 0 UNION ALL SELECT k, ts FROM buys",
        ),
    ];
    holds(engine, 2, &[CLICKS, BUYS], &views);
}
