-- Turns the position reports of rented bicycles into rides. A ride ends after ten silent minutes.
-- The last report in the file is hours late, and joins the two halves of Ana's morning ride.
--
--   dovetail apply examples/ride-sessions/schema.sql
--   dovetail ingest pings examples/ride-sessions/pings.ndjson
--   dovetail sql "SELECT * FROM rides ORDER BY started"

CREATE STREAM pings (
    ts TIMESTAMP NOT NULL,
    rider TEXT NOT NULL,
    place TEXT,
    km DECIMAL(6, 1) -- since the previous report
) WITH (event_time = 'ts');

CREATE MATERIALIZED VIEW rides AS
SELECT rider, min(ts) AS started, max(ts) AS ended, sum(km) AS km,
       first_value(place ORDER BY ts) AS origin, last_value(place ORDER BY ts) AS destination
FROM pings
GROUP BY rider, session(ts, INTERVAL '10 minutes');

CREATE MATERIALIZED VIEW daily_rides AS
SELECT CAST(started AS DATE) AS day, count(*) AS rides, count(DISTINCT rider) AS riders, max(km) AS longest_km
FROM rides
GROUP BY 1;
