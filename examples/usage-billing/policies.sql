-- Lets usage.html show each customer their own months and invoices. Apply it after schema.sql.

CREATE POLICY own ON monthly_usage USING (customer = claim('customer'));
CREATE POLICY own ON invoices USING (customer = claim('customer'));
