//! Each operator, on appended events and on rows that are retracted.

use super::streams::{BUYS, CLICKS, ORDERS, PRODUCTS};
use super::{Engine, View, holds_in_postgres};

pub fn joins_of_every_kind_stay_exact(engine: Engine) {
    let views = [
        View::plain(
            "unbounded",
            "SELECT c.shop, count(*) AS pairs, sum(b.paid * {n}) AS total, avg(c.score) AS mean
             FROM clicks c JOIN buys b ON b.k = c.k GROUP BY 1",
        ),
        View::plain("both_kept", "SELECT o.id, o.quantity, b.k, b.paid FROM orders o FULL JOIN buys b ON b.paid = o.id"),
        View::plain(
            "both_kept_if",
            "SELECT o.sku, b.k, count(*) AS pairs FROM orders o
             FULL JOIN buys b ON b.k = o.sku AND b.paid > 3 * o.quantity + {n} GROUP BY 1, 2",
        ),
        View::plain(
            "right_kept",
            "SELECT p.sku, p.category, count(b.paid) AS bought FROM buys b RIGHT JOIN products p ON p.sku = b.k GROUP BY 1, 2",
        ),
        View::plain("crossed", "SELECT p.category, count(*) AS pairs, max(o.quantity) AS most FROM products p, orders o GROUP BY 1"),
        View::plain(
            "banded",
            "SELECT o.id, count(*) AS inside FROM orders o JOIN buys b ON b.paid BETWEEN o.quantity AND o.id GROUP BY 1",
        ),
        View::plain(
            "until_revised",
            "SELECT o.id, b.paid FROM orders o JOIN products p ON p.sku = o.sku
             JOIN buys b ON b.k = o.sku AND b.ts >= o.ts AND b.ts < p.ts",
        ),
        View::plain(
            "tiered",
            "SELECT t.tier, count(b.paid) AS bought FROM (VALUES ('low', 0, 9), ('high', 10, 99), ('never', 100, 200))
               t (tier, least, most) LEFT JOIN buys b ON b.paid BETWEEN t.least AND t.most GROUP BY 1",
        ),
        View::new(
            "latest_click",
            "SELECT b.k, b.ts, b.paid, c.v FROM buys b ASOF LEFT JOIN clicks c ON c.k = b.k AND b.ts >= c.ts",
            "SELECT b.k, b.ts, b.paid, c.v FROM buys b LEFT JOIN LATERAL (SELECT v FROM clicks c
               WHERE c.k = b.k AND b.ts >= c.ts ORDER BY c.ts DESC, arrival DESC LIMIT 1) c ON true",
        ),
        View::new(
            "next_order",
            "SELECT a.id, b.id AS next FROM orders a ASOF JOIN orders b MATCH_CONDITION (a.quantity < b.quantity) ON a.sku = b.sku",
            "SELECT a.id, b.id AS next FROM orders a, LATERAL (SELECT id FROM orders b
               WHERE b.sku = a.sku AND a.quantity < b.quantity ORDER BY b.quantity, arrival DESC LIMIT 1) b",
        ),
        View::new(
            "earlier_order",
            "SELECT b.ts, b.paid, o.id FROM buys b ASOF LEFT JOIN orders o ON o.ts < b.ts AND o.quantity > {n}",
            "SELECT b.ts, b.paid, (SELECT id FROM orders o WHERE o.ts < b.ts AND o.quantity > {n}
               ORDER BY o.ts DESC, arrival DESC LIMIT 1) AS id FROM buys b",
        ),
    ];
    holds_in_postgres(engine, 20, &[CLICKS, BUYS, ORDERS, PRODUCTS], &views);
}

pub fn subqueries_and_set_operations_stay_exact(engine: Engine) {
    let views = [
        View::plain("ordered", "SELECT k, paid FROM buys WHERE k IN (SELECT sku FROM orders WHERE quantity > {n})"),
        View::plain("never_ordered", "SELECT k, paid FROM buys b WHERE NOT EXISTS (SELECT 1 FROM orders o WHERE o.sku = b.k)"),
        View::plain("not_among", "SELECT k, paid FROM buys WHERE paid NOT IN (SELECT quantity FROM orders WHERE id < 6)"),
        View::plain("maybe_among", "SELECT id, quantity IN (SELECT maker FROM products) AS found FROM orders"),
        View::plain(
            "outbid",
            "SELECT id, sku FROM orders a WHERE EXISTS (SELECT 1 FROM orders b WHERE b.sku = a.sku AND b.quantity > a.quantity)",
        ),
        View::plain(
            "oldest",
            "SELECT id, sku FROM orders o WHERE NOT EXISTS (SELECT 1 FROM buys b WHERE b.k = o.sku AND b.ts <= o.ts)",
        ),
        View::plain(
            "alone",
            "SELECT id FROM orders a WHERE NOT EXISTS
               (SELECT 1 FROM orders b WHERE b.sku = a.sku AND b.id <> a.id AND b.quantity % 2 = a.quantity % 2)",
        ),
        View::plain("above_mean", "SELECT k, paid FROM buys WHERE paid > (SELECT 2 * avg(quantity) + {n} FROM orders)"),
        View::plain("greatest", "SELECT id, quantity FROM orders WHERE quantity = (SELECT max(quantity) FROM orders)"),
        View::plain(
            "above_own_mean",
            "SELECT id, (SELECT count(*) FROM buys b WHERE b.k = a.sku) AS bought FROM orders a
             WHERE quantity >= (SELECT avg(quantity) FROM orders b WHERE b.sku = a.sku)",
        ),
        View::plain("above_all", "SELECT k, paid FROM buys WHERE paid > ALL (SELECT 3 * quantity FROM orders WHERE id < 9)"),
        View::plain(
            "closed",
            "SELECT * FROM (SELECT date_trunc('hour', ts) AS hour, count(*) AS events FROM buys GROUP BY 1) hours
             WHERE hour + INTERVAL '65 minutes' <= (SELECT max(ts) FROM buys)",
        ),
        View::plain(
            "sets",
            "SELECT k, count(*) AS copies FROM ((SELECT k FROM buys EXCEPT ALL SELECT sku FROM orders) UNION ALL
               (SELECT sku FROM products INTERSECT SELECT sku FROM orders) UNION ALL
               (SELECT sku FROM orders UNION SELECT category FROM products)) every GROUP BY 1",
        ),
        View::plain(
            "shares",
            "SELECT k, 100 * count(*) / (SELECT count(*) FROM buys) AS percent, rank() OVER (ORDER BY count(*)) AS place
             FROM buys GROUP BY k",
        ),
    ];
    holds_in_postgres(engine, 30, &[BUYS, ORDERS, PRODUCTS], &views);
}

pub fn what_stands_above_an_aggregate_stays_exact(engine: Engine) {
    let views = [
        View::plain(
            "spread",
            "SELECT events, count(*) AS shops, sum(total) AS total, max(mean) AS best FROM
               (SELECT shop, k, count(*) AS events, sum(score) AS total, stddev(score) AS mean FROM clicks GROUP BY 1, 2) g GROUP BY 1",
        ),
        View::plain("leaders", "SELECT sku, sum(quantity) AS total FROM orders GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3 OFFSET {n}"),
        View::plain("dearest", "SELECT k, v, shop FROM clicks ORDER BY v DESC NULLS LAST, k, shop LIMIT 7"),
        View::plain(
            "podium",
            "SELECT * FROM (SELECT sku, id, row_number() OVER (PARTITION BY sku ORDER BY quantity DESC, id) AS place
               FROM orders) ranked WHERE place <= 1 + {n}",
        ),
        View::plain(
            "tied",
            "SELECT * FROM (SELECT k, v, rank() OVER (PARTITION BY k ORDER BY v / 4) AS place FROM clicks) ranked WHERE place < 4",
        ),
        View::plain(
            "densely_tied",
            "SELECT * FROM (SELECT sku, quantity, dense_rank() OVER (ORDER BY quantity DESC) AS place FROM orders) ranked
             WHERE place BETWEEN 2 AND 4",
        ),
        View::plain("newest", "SELECT DISTINCT ON (sku) sku, id, ts FROM orders ORDER BY sku, ts DESC, id"),
        View::new(
            "steps",
            "SELECT k, ts, v, lag(v) OVER w AS before, lead(v, 2, 0) OVER w AS after FROM clicks WINDOW w AS (PARTITION BY k ORDER BY ts)",
            "SELECT k, ts, v, lag(v) OVER w AS before, lead(v, 2, 0) OVER w AS after FROM clicks
             WINDOW w AS (PARTITION BY k ORDER BY ts, arrival)",
        ),
        View::plain(
            "moving",
            "SELECT id, sum(quantity) OVER w AS near, avg(quantity / 7.0::FLOAT8) OVER w AS mean, last_value(id) OVER w AS last
             FROM orders WINDOW w AS (ORDER BY ts DESC, id ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING)",
        ),
        View::plain(
            "recent",
            "SELECT k, ts, count(*) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '20 minutes' PRECEDING) AS lately,
                    max(shop) OVER (ORDER BY v DESC RANGE BETWEEN 1 PRECEDING AND 2 FOLLOWING) AS alike FROM clicks",
        ),
        View::plain(
            "growth",
            "SELECT hour, events - lag(events) OVER (ORDER BY hour) AS more, sum(events) OVER (ORDER BY hour) AS so_far
             FROM (SELECT date_trunc('hour', ts) AS hour, count(*) AS events FROM clicks GROUP BY 1) hours",
        ),
        View::plain(
            "retracted",
            "SELECT sku, count(DISTINCT quantity) AS sizes, sum(DISTINCT quantity) FILTER (WHERE id > 5) AS summed,
                    min(ts) AS first, max(quantity / 3.0::FLOAT8) AS most, sum(price::FLOAT8) AS total,
                    stddev(price::FLOAT8) AS spread, bool_and(quantity > 0) AS all_positive,
                    string_agg(id::TEXT, ',' ORDER BY id) AS ids FROM orders GROUP BY ROLLUP (sku)",
        ),
    ];
    holds_in_postgres(engine, 40, &[CLICKS, ORDERS], &views);
}
