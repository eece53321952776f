//! Random queries from typed templates. `<num>` in a template stands for any expression of that type.

use rand::prelude::*;

pub struct Case {
    pub zone: &'static str,
    pub sql: String,
}

/// A type's name, its leaves, and its compound forms. Choices are apart by ` ¦ `.
const TYPES: &[(&str, &str, &str)] = &[
    (
        "int",
        "s.i ¦ s.v ¦ s.id ¦ s.id ¦ 0 ¦ 1 ¦ 2 ¦ 3 ¦ (-7) ¦ 100 ¦ 4000000000 ¦ NULL::int",
        "(<int> + <int>) ¦ (<int> - <int>) ¦ (<int> * <int>) ¦ (<int> / <int>) ¦ (<int> % <int>) ¦ (- <int>) ¦ abs(<int>) ¦ mod(<int>, <int>)
        ¦ (<num>)::bigint ¦ (<float>)::bigint ¦ (<bool>)::int ¦ length(<text>) ¦ strpos(<text>, <text>) ¦ (<date> - <date>) ¦ (<int> & <int>) ¦ (<int> # <int>)
        ¦ width_bucket(<num>, 0, 50, 4) ¦ gcd(<int>, <int>) ¦ cardinality(<ints>) ¦ (<ints>)[<small>] ¦ array_position(<ints>, <small>) ¦ ascii(<text>)",
    ),
    ("small", "0 ¦ 1 ¦ 2 ¦ 3 ¦ (-1) ¦ s.id ¦ (s.id - 4)", ""),
    (
        "num",
        "s.amount ¦ s.amount ¦ s.rate ¦ 0.19 ¦ 2.5 ¦ (-0.5) ¦ 1000000.0 ¦ 0.005 ¦ 1e3 ¦ 3::numeric ¦ NULL::numeric",
        "(<num> + <num>) ¦ (<num> - <int>) ¦ (<num> * <num>) ¦ (<int> * <num>) ¦ (<num> / <num>) ¦ (<num> / <int>) ¦ (<num> % <num>) ¦ round(<num>)
        ¦ round(<num>, 2) ¦ round(<num>, <small>) ¦ trunc(<num>, 1) ¦ ceil(<num>) ¦ floor(<num>) ¦ abs(<num>) ¦ sign(<num>) ¦ (<num>)::numeric(14, 1)
        ¦ (<int>)::numeric ¦ (<float>)::numeric(20, 3) ¦ (<num> ^ 2) ¦ div(<num>, <num>) ¦ extract(<field> FROM <instant>) ¦ extract(<field> FROM <clock>)
        ¦ extract(<part> FROM <span>) ¦ extract(doy FROM <date>) ¦ (s.j ->> 'n')::numeric ¦ coalesce(<int>, <num>) ¦ greatest(<num>, <int>)",
    ),
    (
        "float",
        "s.x ¦ s.x ¦ 0.5::float8 ¦ 1.5::float8 ¦ (-2.5)::float8 ¦ 'NaN'::float8 ¦ 'Infinity'::float8 ¦ 0::float8 ¦ NULL::float8",
        "(<float> + <float>) ¦ (<float> - <num>) ¦ (<float> * <int>) ¦ (<float> / <float>) ¦ (<num>)::float8 ¦ (<int>)::float8 ¦ round(<float>) ¦ floor(<float>)
        ¦ trunc(<float>) ¦ abs(<float>) ¦ sign(<float>) ¦ sqrt(<float>) ¦ ln(<float>) ¦ (<float> ^ <small>) ¦ (<small> ^ <small>) ¦ (- <float>) ¦ round(<int>)
        ¦ date_part('<field>', <instant>) ¦ date_part('<part>', <span>) ¦ coalesce(<float>, <num>)",
    ),
    (
        "text",
        "s.k ¦ s.k ¦ 'a'::text ¦ ''::text ¦ 'a,b c'::text ¦ 'É%'::text ¦ NULL::text",
        "(<text> || <text>) ¦ (<text> || <int>) ¦ upper(<text>) ¦ lower(<text>) ¦ initcap(<text>) ¦ substr(<text>, <small>, <small>) ¦ substring(<text> FROM <small>)
        ¦ left(<text>, <small>) ¦ right(<text>, <small>) ¦ lpad(<text>, <small>, <text>) ¦ replace(<text>, <text>, <text>) ¦ split_part(<text>, ',', <small>)
        ¦ rpad(<text>, <small>, <text>) ¦ overlay(<text> PLACING <text> FROM <small> FOR <small>)
        ¦ trim(BOTH <text> FROM <text>) ¦ concat(<text>, <int>, <bool>) ¦ concat_ws('-', <text>, <date>) ¦ format('%s|%L', <int>, <text>) ¦ reverse(<text>)
        ¦ (<int>)::text ¦ (<bool>)::text ¦ (<date>)::text ¦ (<instant>)::text ¦ (<clock>)::text ¦ (<span>)::text ¦ (<json>)::text ¦ s.amount::text ¦ (<ints>)::text
        ¦ to_char(<instant>, '<template>') ¦ to_char(<clock>, '<template>') ¦ to_char(<num>, 'FM999,990.00') ¦ (<json> ->> <key>) ¦ (<json> #>> <path>)
        ¦ jsonb_typeof(<json>) ¦ regexp_replace(<text>, '[ab]', 'x', 'g') ¦ translate(<text>, 'ab', 'c') ¦ array_to_string(<ints>, '-') ¦ md5(<text>) ¦ repeat(<text>, <small>)",
    ),
    (
        "bool",
        "s.ok ¦ (s.id > 3) ¦ (s.k = 'a') ¦ true ¦ false ¦ NULL::bool",
        "(<bool> AND <bool>) ¦ (<bool> OR <bool>) ¦ (NOT <bool>) ¦ (<bool> IS NOT TRUE) ¦ (<T> <op> <T>) ¦ (<T> <op> <T>) ¦ (<T> IS NULL) ¦ (<T> IS DISTINCT FROM <T>)
        ¦ (<T> IN (<T>, <T>)) ¦ (<T> NOT IN (<T>, <T>, <T>)) ¦ (<T> BETWEEN <T> AND <T>) ¦ (<int> <op> <num>) ¦ (<num> <op> <float>) ¦ (<instant> <op> <date>)
        ¦ (<clock> <op> <instant>) ¦ (<clock> <op> <date>) ¦ (<num> <op> '2.5') ¦ ((<int>, <text>) <op> (<int>, <text>)) ¦ ((<int>, <text>) IN ((1, 'a'), (5, NULL)))
        ¦ (<text> LIKE '_%') ¦ (<text> ILIKE <text>) ¦ (<text> SIMILAR TO '(a|b)%') ¦ (<text> ~ '^[a-c]') ¦ (<json> @> <json>) ¦ (<json> ? 'a')
        ¦ (<int> <op> ANY (<ints>)) ¦ (<int> <op> ALL (<ints>)) ¦ (<ints> && <ints>) ¦ (s.v <> 0 AND 100 / s.v > 1)",
    ),
    (
        "instant",
        "s.ts ¦ s.ts ¦ TIMESTAMPTZ '2026-03-08 07:00+00' ¦ TIMESTAMPTZ '2026-11-01 01:30' ¦ NULL::timestamptz",
        "(<instant> + <span>) ¦ (<instant> - <span>) ¦ date_trunc('<unit>', <instant>) ¦ date_trunc('<unit>', <instant>, <zone>) ¦ (<clock> AT TIME ZONE <zone>)
        ¦ (<clock>)::timestamptz ¦ (<date>)::timestamptz ¦ to_timestamp(<small> * 86400.5) ¦ date_bin('90 minutes', <instant>, TIMESTAMPTZ '2001-01-01') ¦ date_trunc('month', <date>)",
    ),
    (
        "clock",
        "s.ts::timestamp ¦ TIMESTAMP '2026-03-08 02:30' ¦ TIMESTAMP '2026-10-25 02:30:00.5' ¦ TIMESTAMP '2024-01-31' ¦ NULL::timestamp",
        "(<instant> AT TIME ZONE <zone>) ¦ timezone(<zone>, <instant>) ¦ (<clock> + <span>) ¦ (<date> + <span>) ¦ (<date> - <span>) ¦ date_trunc('<unit>', <clock>) ¦ (<instant>)::timestamp",
    ),
    (
        "date",
        "s.d ¦ s.d ¦ DATE '2026-03-11' ¦ DATE '2024-02-29' ¦ NULL::date",
        "(<date> + <small>) ¦ (<date> - <small>) ¦ (<instant>)::date ¦ date(<clock>) ¦ make_date(2026, s.id, 28) ¦ to_date(to_char(<date>, 'DD Mon YYYY'), 'DD Mon YYYY')",
    ),
    (
        "span",
        "INTERVAL '1 day' ¦ INTERVAL '24 hours' ¦ INTERVAL '1 month' ¦ INTERVAL '-90 minutes' ¦ INTERVAL '1 year 2 days 00:00:01.5' ¦ (s.id * INTERVAL '11 hours') ¦ NULL::interval",
        "(<instant> - <instant>) ¦ (<clock> - <clock>) ¦ (<span> + <span>) ¦ (<span> - <span>) ¦ (- <span>) ¦ (<span> * <small>) ¦ (<span> * 1.5) ¦ (<span> / 7) ¦ age(<instant>, <instant>)
        ¦ age(<clock>, <clock>) ¦ make_interval(days => <small>, hours => <small>) ¦ justify_interval(<span>) ¦ justify_hours(<span>) ¦ date_trunc('hour', <span>)",
    ),
    (
        "json",
        r#"s.j::jsonb ¦ s.j::jsonb ¦ '{"a": {"b": 1}}'::jsonb ¦ '[1]'::jsonb ¦ 'null'::jsonb ¦ NULL::jsonb"#,
        "(<json> -> <key>) ¦ (<json> #> <path>) ¦ (<json> || <json>) ¦ (<json> - 'a') ¦ to_jsonb(<int>) ¦ to_jsonb(<text>) ¦ to_jsonb(<instant>) ¦ jsonb_build_object('k', <text>, 'a', <json>)
        ¦ jsonb_build_array(<bool>, <date>) ¦ jsonb_strip_nulls(<json>) ¦ jsonb_set(<json>, <path>, <json>)",
    ),
    ("ints", "ARRAY[1, 2] ¦ ARRAY[s.id, NULL] ¦ ARRAY[s.i, s.id, 2] ¦ '{}'::int[] ¦ NULL::int[]", "(<ints> || <ints>) ¦ array_append(<ints>, <small>) ¦ array_remove(<ints>, <small>) ¦ (<ints>)[2:3]"),
    ("op", "= ¦ <> ¦ < ¦ <= ¦ > ¦ >=", ""),
    ("key", "'a' ¦ 'b' ¦ 't' ¦ 'l' ¦ 0 ¦ (-1)", ""),
    ("path", "'{a,b}' ¦ '{l,1}' ¦ '{3,a}' ¦ '{t}'", ""),
    ("zone", "'UTC' ¦ 'Asia/Tokyo' ¦ 'America/New_York' ¦ 'Europe/Berlin' ¦ 'Asia/Kathmandu' ¦ 'Australia/Lord_Howe'", ""),
    ("unit", "second ¦ minute ¦ hour ¦ day ¦ week ¦ month ¦ quarter ¦ year ¦ decade", ""),
    ("field", "epoch ¦ second ¦ minute ¦ hour ¦ day ¦ dow ¦ isodow ¦ doy ¦ week ¦ month ¦ quarter ¦ year ¦ isoyear ¦ milliseconds", ""),
    ("part", "epoch ¦ second ¦ minute ¦ hour ¦ day ¦ month ¦ year", ""),
    ("template", "YYYY-MM-DD HH24:MI:SS.US ¦ Mon YYYY ¦ FMDay, FMDDth Month ¦ IYYY-\"W\"IW-ID ¦ HH12:MI am ¦ Q DDD WW D J ¦ DY OF", ""),
    (
        "total",
        "count(*) ¦ count(<T>) ¦ count(DISTINCT <T>) ¦ sum(<int>) ¦ sum(<num>) ¦ avg(<int>) ¦ avg(<num>) ¦ sum(<span>) ¦ min(<ordered>) ¦ max(<ordered>) ¦ max(<float>) ¦ sum(s.x) ¦ avg(s.x)
        ¦ bool_and(<bool>) ¦ bool_or(<bool>) ¦ sum(<num>) FILTER (WHERE <bool>) ¦ sum(DISTINCT <int>) ¦ variance(<small>) ¦ stddev_pop(s.amount) ¦ corr(s.id, <small>)
        ¦ string_agg(<text>, ',' ORDER BY s.id) ¦ array_agg(<small> ORDER BY s.ts DESC)::text ¦ percentile_disc(0.5) WITHIN GROUP (ORDER BY <num>)
        ¦ percentile_cont(0.3) WITHIN GROUP (ORDER BY <small>) ¦ mode() WITHIN GROUP (ORDER BY <int>) ¦ sum(<int>) / count(*) ¦ round(avg(<num>), 2) ¦ jsonb_agg(<int> ORDER BY s.id)::text",
        "",
    ),
    ("ordered", "<int> ¦ <num> ¦ <text> ¦ <instant> ¦ <clock> ¦ <date>", ""),
    ("grouped", "<int> ¦ <num> ¦ <float> ¦ <text> ¦ <bool> ¦ <instant> ¦ <clock> ¦ <date>", ""),
    (
        "window",
        "rank() OVER (ORDER BY <T>) ¦ dense_rank() OVER (PARTITION BY <bool> ORDER BY <T> DESC) ¦ row_number() OVER (ORDER BY <T> NULLS FIRST, s.id) - 3 ¦ ntile(3) OVER (ORDER BY s.id)
        ¦ lag(<T>, 1, <T>) OVER (ORDER BY s.id) ¦ lead(<T>, 2) OVER (PARTITION BY s.k ORDER BY s.ts) ¦ cume_dist() OVER (ORDER BY <T>) ¦ <sliding> OVER (ORDER BY s.id <frame>)
        ¦ <sliding> OVER (PARTITION BY <T>) ¦ <sliding> OVER (ORDER BY <ordered>) ¦ <sliding> OVER (ORDER BY s.amount RANGE BETWEEN 2.5 PRECEDING AND 20 FOLLOWING)
        ¦ <sliding> OVER (ORDER BY s.ts DESC RANGE INTERVAL '60 hours' PRECEDING) ¦ last_value(<T>) OVER (ORDER BY s.id <frame>) ¦ nth_value(<T>, 2) OVER (ORDER BY s.id <frame>)",
        "",
    ),
    ("sliding", "count(<T>) ¦ sum(<int>) ¦ sum(<num>) ¦ avg(<num>) ¦ sum(s.x) ¦ min(<ordered>) ¦ max(<float>) ¦ bool_or(<bool>) ¦ count(*) FILTER (WHERE <bool>)", ""),
    ("frame", "ROWS 1 PRECEDING ¦ ROWS BETWEEN 1 FOLLOWING AND 2 FOLLOWING ¦ ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING ¦ RANGE 2 PRECEDING ¦ GROUPS BETWEEN 2 PRECEDING AND 1 PRECEDING", ""),
    ("join", "JOIN ¦ LEFT JOIN ¦ RIGHT JOIN ¦ FULL JOIN", ""),
    ("set", "UNION ¦ UNION ALL ¦ INTERSECT ¦ INTERSECT ALL ¦ EXCEPT ¦ EXCEPT ALL", ""),
    ("tie", "s.k = p.k ¦ s.k = p.k AND <bool> ¦ s.v < p.w ¦ s.k IS NOT DISTINCT FROM nullif(p.k, 'z') ¦ s.i = p.w OR <bool>", ""),
];

/// What `<T>` may be. It is one type throughout a template.
const ANY: [&str; 10] = ["int", "num", "float", "text", "bool", "instant", "clock", "date", "span", "json"];
/// Forms that each of those types has.
const GENERAL: &str =
    "CASE WHEN <bool> THEN <T> ELSE <T> END ¦ coalesce(<T>, <T>) ¦ nullif(<T>, <T>) ¦ least(<T>, <T>)";

const VALUES: &str = "SELECT s.id, <grouped> FROM s ¦ SELECT s.id, <num> FROM s ¦ SELECT s.id, <span> FROM s ¦ SELECT s.id, (<json>)::text FROM s ¦ SELECT s.id FROM s WHERE <bool>";
const QUERIES: &str = "SELECT <total>, <total> FROM s WHERE <bool> ¦ SELECT <grouped>, <total> FROM s GROUP BY 1 ¦ SELECT s.k, <total> FROM s GROUP BY s.k HAVING sum(<int>) > 2
    ¦ SELECT s.k, s.ok, grouping(s.ok, s.k), <total> FROM s WHERE <bool> GROUP BY CUBE (s.k, s.ok) ¦ SELECT count(*) FROM s GROUP BY <T> ¦ SELECT DISTINCT <grouped> FROM s
    ¦ SELECT DISTINCT ON (s.k) s.k, <grouped> FROM s ORDER BY s.k, <T> DESC, s.id ¦ SELECT s.id FROM s ORDER BY <T>, s.id LIMIT 3 OFFSET 1 ¦ SELECT s.id FROM s ORDER BY <T> DESC FETCH FIRST 2 ROWS WITH TIES
    ¦ SELECT s.id, <window> FROM s ¦ SELECT s.id, <window> FROM s WHERE <bool> ¦ SELECT * FROM (SELECT s.id, <window> AS w FROM s) q WHERE id > 2
    ¦ SELECT s.id, p.k, <grouped> FROM s <join> p ON s.k = p.k AND <bool> WHERE <bool> OR p.w > 2 ¦ SELECT k, s.id, p.w FROM s <join> p USING (k) WHERE <bool>
    ¦ SELECT p.k, <total> FROM s <join> p ON s.k = p.k GROUP BY p.k ¦ SELECT s.id, <instant> AT TIME ZONE p.zone FROM s JOIN p ON <tie>
    ¦ SELECT <int>, s.k FROM s <set> SELECT p.w, p.k FROM p ¦ SELECT <num> FROM s <set> SELECT <int> FROM s WHERE <bool> ¦ SELECT count(*) FROM (SELECT <T> FROM s <set> SELECT <T> FROM s) q
    ¦ SELECT p.k, (SELECT <total> FROM s WHERE <tie>) FROM p ¦ SELECT p.k, (SELECT <grouped> FROM s WHERE <tie> ORDER BY s.id DESC LIMIT 1 OFFSET 1) FROM p
    ¦ SELECT p.k FROM p WHERE NOT EXISTS (SELECT 1 FROM s WHERE <tie>) ¦ SELECT p.k, EXISTS (SELECT 1 FROM s WHERE <tie> HAVING count(*) < 2) FROM p
    ¦ SELECT p.k FROM p WHERE p.w NOT IN (SELECT <int> FROM s WHERE <tie>) ¦ SELECT s.id, <T> IN (SELECT <T> FROM s WHERE <bool>) FROM s ¦ SELECT s.id FROM s WHERE <int> <op> ALL (SELECT p.w FROM p WHERE <tie>)
    ¦ SELECT s.id, (<int>, s.k) NOT IN (SELECT p.w, p.k FROM p) FROM s ¦ SELECT p.k, q.* FROM p LEFT JOIN LATERAL (SELECT s.ok, <total> FROM s WHERE <tie> GROUP BY s.ok) q ON true
    ¦ SELECT s.id, u, n FROM s, unnest(<ints>) WITH ORDINALITY t (u, n) WHERE <bool> ¦ SELECT DISTINCT unnest(<ints>) FROM s ¦ SELECT s.id, g FROM s LEFT JOIN generate_series(1, <small>) g ON true
    ¦ WITH q AS (SELECT s.id, <grouped> AS g FROM s) SELECT a.id, b.id FROM q a <join> q b ON a.g = b.g ¦ SELECT * FROM (SELECT <total> AS t, count(*) AS n FROM s WHERE <bool>) q WHERE n > 3";

impl Case {
    pub fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let zone = ["UTC", "UTC", "UTC", "America/New_York", "Europe/Berlin", "Asia/Kolkata"]
            .choose(&mut rng)
            .unwrap();
        let (forms, depth) = if rng.random_bool(0.6) { (VALUES, 3) } else { (QUERIES, 1) };
        let any = ANY.choose(&mut rng).unwrap();
        Self { zone, sql: filled(forms, any, depth, &mut rng) }
    }
}

/// One of `forms`, with an expression of at most `depth` levels in each of its places.
fn filled(forms: &str, any: &str, depth: u32, rng: &mut StdRng) -> String {
    let form = forms.split('¦').choose(rng).unwrap().trim().replace("<T>", &format!("<{any}>"));
    let mut parts = form.split('<');
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |sql, part| {
        let place = part
            .split_once('>')
            .and_then(|(name, rest)| Some((TYPES.iter().find(|kind| kind.0 == name)?, rest)));
        let Some((&(name, leaves, compounds), rest)) = place else { return sql + "<" + part };
        let other = ANY.choose(rng).unwrap();
        let expression = match rng.random_range(0..10) {
            _ if compounds.is_empty() => filled(leaves, other, depth, rng),
            roll if depth == 0 || roll < 2 => filled(leaves, other, 0, rng),
            2 => filled(GENERAL, name, depth - 1, rng),
            _ => filled(compounds, other, depth - 1, rng),
        };
        sql + &expression + rest
    })
}
