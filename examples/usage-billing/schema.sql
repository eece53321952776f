-- Invoices for tokens used: prices in tiers, amounts rounded to the cent, and each customer's own month.
-- At 15:30 UTC on 31 March it is April in Tokyo, and at 03:00 UTC on 1 April still March in New York.
-- The request r-4 was sent twice, and counts once.
--
--   dovetail apply examples/usage-billing/schema.sql
--   dovetail ingest customers examples/usage-billing/customers.csv
--   dovetail ingest tiers examples/usage-billing/tiers.csv
--   dovetail ingest usage examples/usage-billing/usage.ndjson
--   dovetail sql "SELECT * FROM invoices"

CREATE STREAM customers (
    customer TEXT, zone TEXT NOT NULL, tax_rate DECIMAL(4, 3) NOT NULL
) WITH (primary_key = 'customer');

-- The price of each million tokens in a month that lie above `above`, up to `up_to`.
CREATE STREAM tiers (
    above BIGINT, up_to BIGINT, per_million DECIMAL(8, 2) NOT NULL
) WITH (primary_key = 'above');

CREATE STREAM usage (
    request TEXT, ts TIMESTAMP NOT NULL, customer TEXT NOT NULL, tokens BIGINT NOT NULL
) WITH (event_time = 'ts', unique_key = 'request');

CREATE MATERIALIZED VIEW monthly_usage AS
SELECT customer, date_trunc('month', ts AT TIME ZONE zone)::DATE AS month, tax_rate, sum(tokens) AS tokens
FROM usage JOIN customers USING (customer)
GROUP BY 1, 2, 3;

-- Each line is rounded, and the tax is on their sum. The last tier has no end, and `least` ignores a NULL.
CREATE VIEW invoice_lines AS
SELECT customer, month, tax_rate, tokens, above,
    round(per_million / 1000000 * (least(tokens, up_to) - above), 2) AS amount
FROM monthly_usage JOIN tiers ON tokens > above;

CREATE VIEW invoices AS
SELECT customer, month, tokens, net, tax, net + tax AS total
FROM (
    SELECT customer, month, tokens, sum(amount) AS net, round(sum(amount) * tax_rate, 2) AS tax
    FROM invoice_lines GROUP BY customer, month, tokens, tax_rate
) billed
ORDER BY customer, month;
