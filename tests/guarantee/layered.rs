//! Views on views, which must follow when the views beneath them are replaced.

use super::streams::{CLICKS, PRODUCTS};
use super::windows::sessions;
use super::{Engine, View, holds};

pub fn views_on_views_stay_exact(engine: Engine) {
    let views = [
        View::plain("cleaned", "SELECT k, ts, coalesce(shop, 0) AS shop, v * {n} AS v FROM clicks WHERE ok"),
        View::plain(
            "enriched",
            "SELECT p.category, c.shop, c.ts, c.v FROM cleaned c LEFT JOIN products p ON p.sku = c.k",
        ),
        View::plain(
            "per_shop",
            "SELECT category, shop, count(*) AS events, sum(v) AS total, max(v) AS top FROM enriched
             GROUP BY category, shop",
        ),
        View::plain(
            "per_category",
            "SELECT category, count(*) AS shops, avg(total) AS mean, min(top) AS least_top FROM per_shop
             WHERE events >= {n} GROUP BY category",
        ),
        View::plain("strong_shops", "SELECT shop, category, total FROM per_shop WHERE total > 5"),
        sessions("visits", "k, min(ts) AS opened, count(*) AS events, sum(v) AS total", "cleaned", "k,", 30),
        View::plain(
            "visit_lengths",
            "SELECT events, count(*) AS seen, sum(total) AS total FROM visits GROUP BY 1",
        ),
    ];
    holds(engine, 7, &[CLICKS, PRODUCTS], &views);
}
