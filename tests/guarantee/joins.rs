//! Joins to keyed streams, and joins within a time bound.

use super::streams::{BUYS, CLICKS, MAKERS, ORDERS, PRODUCTS};
use super::{Engine, View, holds};

pub fn joins_to_changing_tables_stay_exact(engine: Engine) {
    let views = [
        View::plain(
            "inner_sums",
            "SELECT p.category, count(*) AS events, sum(b.paid * {n}) AS total
             FROM buys b JOIN products p ON p.sku = b.k GROUP BY p.category",
        ),
        View::plain(
            "left_extremes",
            "SELECT p.category, count(*) AS events, count(p.sku) AS matched, max(b.paid) AS top,
                    count(DISTINCT b.k) AS keys FROM buys b LEFT JOIN products p ON p.sku = b.k GROUP BY 1",
        ),
        View::plain(
            "left_rows",
            "SELECT b.k, b.ts, b.paid, p.category
             FROM buys b LEFT JOIN products p ON p.sku = b.k AND p.maker <> {n}",
        ),
        View::plain(
            "both_change",
            "SELECT p.category, o.sku, sum(o.price) AS revenue, min(o.quantity) AS least
             FROM orders o JOIN products p ON p.sku = o.sku GROUP BY 1, 2",
        ),
        View::plain(
            "chain_of_three",
            "SELECT m.country, count(*) AS live, sum(o.quantity) AS total FROM orders o
             JOIN products p ON p.sku = o.sku LEFT JOIN makers m ON m.maker = p.maker GROUP BY 1",
        ),
        View::plain(
            "star_of_three",
            "SELECT p.category, o.sku, count(*) AS events, max(o.price) AS dearest FROM buys b
             LEFT JOIN products p ON p.sku = b.k JOIN orders o ON o.id = b.paid GROUP BY 1, 2",
        ),
    ];
    holds(engine, 5, &[BUYS, ORDERS, PRODUCTS, MAKERS], &views);
}

pub fn window_joins_stay_exact(engine: Engine) {
    let views = [
        View::plain(
            "attributed",
            "SELECT c.shop, count(*) AS pairs, sum(b.paid * {n}) AS total, max(b.paid) AS top FROM clicks c
             JOIN buys b ON b.k = c.k AND b.ts BETWEEN c.ts AND c.ts + INTERVAL '30 minutes' GROUP BY 1",
        ),
        View::plain(
            "funnel",
            "SELECT c.k, count(*) AS pairs, count(b.ts) AS matched, min(c.v) FILTER (WHERE b.ts IS NULL) AS lost
             FROM clicks c LEFT JOIN buys b
               ON b.k = c.k AND b.ts > c.ts AND b.ts <= c.ts + INTERVAL '15 minutes' GROUP BY 1",
        ),
        View::plain(
            "unprompted",
            "SELECT b.k, b.ts, b.paid FROM buys b LEFT JOIN clicks c
               ON c.k = b.k AND c.ts >= b.ts - INTERVAL '20 minutes' AND c.ts < b.ts AND c.v > {n}
             WHERE c.ts IS NULL",
        ),
        View::plain(
            "nearby",
            "SELECT c.k, c.ts AS clicked, b.ts AS bought FROM clicks c JOIN buys b
               ON b.k = c.k AND b.ts BETWEEN c.ts - INTERVAL '5 minutes' AND c.ts + INTERVAL '10 minutes'",
        ),
        View::plain(
            "together",
            "SELECT x.shop AS one, y.shop AS other, count(*) AS pairs FROM clicks x JOIN clicks y
               ON y.k = x.k AND y.ts BETWEEN x.ts - INTERVAL '25 minutes' AND x.ts + INTERVAL '25 minutes'
             WHERE x.shop <= y.shop GROUP BY 1, 2",
        ),
        View::plain(
            "followed",
            "SELECT x.k, count(*) AS pairs, sum(y.paid) AS later FROM buys x LEFT JOIN buys y
               ON y.k = x.k AND y.ts > x.ts AND y.ts <= x.ts + INTERVAL '1 hour' GROUP BY 1",
        ),
    ];
    holds(engine, 6, &[CLICKS, BUYS], &views);
}
