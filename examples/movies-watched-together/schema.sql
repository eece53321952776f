-- Recommends the movies that the same viewers watched within a week of each other.
--
--   dovetail apply examples/movies-watched-together/schema.sql
--   dovetail ingest watches examples/movies-watched-together/watches.ndjson
--   dovetail sql "SELECT * FROM recommendations WHERE movie = 'Metropolis'"

CREATE STREAM watches (ts TIMESTAMP NOT NULL, viewer TEXT, movie TEXT) WITH (event_time = 'ts');

CREATE MATERIALIZED VIEW watched_together AS
SELECT a.movie, b.movie AS other, count(DISTINCT a.viewer) AS viewers
FROM watches a JOIN watches b
    ON b.viewer = a.viewer AND b.ts BETWEEN a.ts - INTERVAL '7 days' AND a.ts + INTERVAL '7 days'
WHERE a.movie <> b.movie
GROUP BY a.movie, b.movie;

CREATE VIEW recommendations AS
SELECT * FROM (
    SELECT movie, other, viewers, row_number() OVER (PARTITION BY movie ORDER BY viewers DESC, other) AS place
    FROM watched_together
)
WHERE place <= 3;
