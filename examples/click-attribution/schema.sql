-- Credits each purchase to the visitor's last click in the hour before it, whichever arrives first.
--
--   dovetail apply examples/click-attribution/schema.sql
--   dovetail ingest clicks examples/click-attribution/clicks.ndjson
--   dovetail ingest purchases examples/click-attribution/purchases.ndjson
--   dovetail sql "SELECT * FROM campaign_revenue"

CREATE STREAM clicks (id BIGINT, ts TIMESTAMP NOT NULL, visitor TEXT, campaign TEXT) WITH (event_time = 'ts');

CREATE STREAM purchases (id BIGINT, ts TIMESTAMP NOT NULL, visitor TEXT, amount DECIMAL(10, 2))
WITH (event_time = 'ts');

-- A purchase that followed no click has a NULL campaign.
CREATE MATERIALIZED VIEW attributed_purchases AS
SELECT p.id, p.amount, last_value(c.campaign ORDER BY c.ts) AS campaign
FROM purchases p LEFT JOIN clicks c
    ON c.visitor = p.visitor AND c.ts BETWEEN p.ts - INTERVAL '1 hour' AND p.ts
GROUP BY p.id, p.amount;

CREATE MATERIALIZED VIEW campaign_revenue AS
SELECT campaign, count(*) AS purchases, sum(amount) AS revenue
FROM attributed_purchases
GROUP BY campaign;

-- The same join from the other side: how many clicks were followed by a purchase.
CREATE MATERIALIZED VIEW campaign_conversion AS
SELECT c.campaign, count(DISTINCT c.id) AS clicks,
       count(DISTINCT c.id) FILTER (WHERE p.id IS NOT NULL) AS converted
FROM clicks c LEFT JOIN purchases p
    ON p.visitor = c.visitor AND p.ts BETWEEN c.ts AND c.ts + INTERVAL '1 hour'
GROUP BY c.campaign;
