-- Counts the words in lines of text.
--
--   dovetail apply examples/word-count/schema.sql
--   dovetail ingest sentences examples/word-count/sentences.ndjson
--   dovetail sql "SELECT * FROM top_words"

CREATE STREAM sentences (body TEXT);

CREATE MATERIALIZED VIEW word_counts AS
SELECT word, count(*) AS uses
FROM (
    SELECT unnest(string_to_array(regexp_replace(lower(body), '[^a-z]+', ' ', 'g'), ' ')) AS word
    FROM sentences
)
WHERE word <> ''
GROUP BY word;

CREATE VIEW top_words AS
SELECT word, uses FROM word_counts ORDER BY uses DESC, word LIMIT 5;
