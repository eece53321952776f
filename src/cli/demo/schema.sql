-- A shop: what its visitors look at, what they order, and what it sells.

CREATE STREAM page_views (
    ts TIMESTAMP NOT NULL, user_id BIGINT, country TEXT, page TEXT
) WITH (event_time = 'ts');

-- Each event is a whole new version of an order, so a cancellation takes it out of every total.
CREATE STREAM orders (
    id BIGINT, placed_at TIMESTAMP, updated_at TIMESTAMP, user_id BIGINT,
    sku TEXT, amount DECIMAL(12, 2), cancelled BOOLEAN
) WITH (event_time = 'placed_at', primary_key = 'id', version = 'updated_at', deleted_when = 'cancelled');

CREATE STREAM products (sku TEXT, category TEXT, price DECIMAL(12, 2)) WITH (primary_key = 'sku');

CREATE MATERIALIZED VIEW traffic AS
SELECT date_trunc('hour', ts) AS hour, count(*) AS views, count(DISTINCT user_id) AS visitors
FROM page_views GROUP BY 1;

CREATE MATERIALIZED VIEW countries AS
SELECT country, count(*) AS views, approx_distinct(user_id) AS visitors
FROM page_views GROUP BY country;

CREATE MATERIALIZED VIEW visits AS
SELECT user_id, min(ts) AS started, max(ts) AS ended, count(*) AS pages
FROM page_views GROUP BY user_id, session(ts, INTERVAL '30 minutes');

CREATE MATERIALIZED VIEW sales AS
SELECT products.category, count(*) AS orders, sum(orders.amount) AS revenue
FROM orders JOIN products ON products.sku = orders.sku
GROUP BY products.category;

CREATE VIEW active_visits AS
SELECT * FROM visits WHERE ended > now() - INTERVAL '5 minutes';
