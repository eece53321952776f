//! Views over streams whose rows are corrected, cancelled or delivered twice.

use super::streams::{ORDERS, PAYMENTS};
use super::{Engine, View, holds};

pub fn corrections_cancellations_and_duplicates_stay_exact(engine: Engine) {
    let views = [
        View::plain(
            "subtractable",
            "SELECT sku, count(*) AS live, count(price) AS priced, sum(quantity * {n}) AS total,
                    sum(price) AS revenue FROM orders GROUP BY sku",
        ),
        View::plain(
            "not_subtractable",
            "SELECT sku, min(price) AS cheapest, max(quantity) AS most, count(DISTINCT quantity) AS sizes,
                    avg(quantity) AS mean, sum(quantity / CAST(7 AS DOUBLE)) AS weeks, last_value(id ORDER BY ts, id) AS newest
             FROM orders GROUP BY sku",
        ),
        // Groups so small that they often empty, or are left with only NULL to sum.
        View::plain(
            "sparse",
            "SELECT quantity, sum(price) AS revenue, sum(rev) FILTER (WHERE sku > 'b') AS revisions
             FROM orders WHERE id >= {n} GROUP BY quantity",
        ),
        View::plain("overall", "SELECT count(*) AS live, sum(price) AS revenue, max(price) AS dearest FROM orders"),
        View::plain("large_orders", "SELECT id, sku, quantity, price FROM orders WHERE quantity > {n}"),
        View::plain("sizes_in_use", "SELECT DISTINCT quantity FROM orders"),
        View::new(
            "versions",
            "SELECT id, count(*) AS seen, max(rev) AS newest FROM history('orders') GROUP BY id",
            "SELECT id, count(*) AS seen, max(rev) AS newest FROM orders_history GROUP BY id",
        ),
        View::plain(
            "takings",
            "SELECT k, count(*) AS once, sum(paid * {n}) AS total, max(paid) AS top FROM payments GROUP BY k",
        ),
        View::plain("receipts", "SELECT till, serial, ts, paid FROM payments"),
    ];
    holds(engine, 4, &[ORDERS, PAYMENTS], &views);
}
