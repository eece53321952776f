-- Sales totals that follow corrections and cancellations. Each event is a whole new version of an order.
-- Order 1 is corrected, order 3 is cancelled, and the cancellation of order 4 arrives before the order.
--
--   dovetail apply examples/orders/schema.sql
--   dovetail ingest orders examples/orders/orders.ndjson
--   dovetail ingest products examples/orders/products.ndjson
--   dovetail sql "SELECT * FROM daily_sales"

CREATE STREAM orders (
    id BIGINT, revision INT NOT NULL, placed_at TIMESTAMP NOT NULL,
    sku TEXT, amount DECIMAL(10, 2), cancelled BOOLEAN
) WITH (event_time = 'placed_at', primary_key = 'id', version = 'revision', deleted_when = 'cancelled');

-- With no version column and no event time, the last arrival wins.
CREATE STREAM products (sku TEXT, category TEXT) WITH (primary_key = 'sku');

-- A day whose orders are all cancelled has no row.
CREATE MATERIALIZED VIEW daily_sales AS
SELECT CAST(placed_at AS DATE) AS day, count(*) AS orders, sum(amount) AS revenue, max(amount) AS largest
FROM orders
GROUP BY 1;

-- Moving a product to another category moves its past sales with it.
CREATE MATERIALIZED VIEW category_sales AS
SELECT p.category, count(*) AS orders, sum(o.amount) AS revenue
FROM orders o LEFT JOIN products p ON p.sku = o.sku
GROUP BY p.category;

CREATE MATERIALIZED VIEW cancellations AS
SELECT CAST(placed_at AS DATE) AS day, count(DISTINCT id) AS orders
FROM history('orders')
WHERE cancelled
GROUP BY 1;
