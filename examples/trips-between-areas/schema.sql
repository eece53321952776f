-- Counts trips between the areas of a city, hour by hour. Trip 2 is delivered twice and counts once.
-- Send a station again with another area, and its past trips move to that area.
--
--   dovetail apply examples/trips-between-areas/schema.sql
--   dovetail ingest stations examples/trips-between-areas/stations.csv
--   dovetail ingest trips examples/trips-between-areas/trips.csv
--   dovetail sql "SELECT * FROM flows ORDER BY hour"

CREATE STREAM stations (id INT, name TEXT, area TEXT) WITH (primary_key = 'id');

CREATE STREAM trips (
    id BIGINT, started TIMESTAMP NOT NULL, from_station INT, to_station INT, minutes DOUBLE
) WITH (event_time = 'started', unique_key = 'id');

CREATE MATERIALIZED VIEW flows AS
SELECT date_trunc('hour', t.started) AS hour, a.area AS origin, b.area AS destination,
       count(*) AS trips, median(t.minutes) AS usual_minutes
FROM trips t
JOIN stations a ON a.id = t.from_station
JOIN stations b ON b.id = t.to_station
GROUP BY 1, 2, 3;

CREATE MATERIALIZED VIEW busiest_routes AS
SELECT origin, destination, sum(trips) AS trips
FROM flows
GROUP BY origin, destination
ORDER BY trips DESC, origin, destination
LIMIT 10;
