//! A tenant on a shared server must get what the admin gets on a server that was sent only that tenant's events, and
//! has no policies. The other tenants' notes are not numbers and their `v` may be zero, so any query that met one would fail.

use std::io::Read;

use itertools::Itertools;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{ADMIN, Site, launch, texts, token};
use crate::harness::{Client, Feed, at, difference};

const SCHEMA: [&str; 8] = [
    "CREATE STREAM e (ts TIMESTAMP, tenant TEXT, k TEXT, note TEXT, v BIGINT) WITH (event_time = 'ts')",
    "CREATE STREAM plans (id TEXT, tenant TEXT, k TEXT, note TEXT, v BIGINT) WITH (primary_key = 'id')",
    "CREATE MATERIALIZED VIEW usage AS SELECT tenant, k, max(note) AS note, sum(v) AS v FROM e GROUP BY tenant, k",
    "CREATE MATERIALIZED VIEW by_key AS SELECT k, count(*) AS n, sum(v) AS v FROM e GROUP BY k",
    "CREATE MATERIALIZED VIEW priced AS SELECT e.k, e.tenant, e.note, e.v * p.v AS v FROM e JOIN plans p USING (tenant, k)",
    "CREATE INDEX priced_by_tenant ON priced (tenant)",
    "CREATE VIEW plain AS SELECT tenant, k, note, v + v AS v FROM usage",
    "CREATE VIEW ranked AS SELECT tenant, k, note, rank() OVER (ORDER BY v) * v AS v FROM e",
];
const RELATIONS: [&str; 8] =
    ["e", "plans", "history('plans')", "usage", "priced", "plain", "ranked", "frozen"];
const SHAPES: [&str; 12] = [
    "SELECT tenant, k, note, v FROM $1",
    "SELECT k, count(*), sum(v) FROM $1 GROUP BY k",
    "SELECT sum(v) FROM $1",
    "SELECT k, v FROM $1 WHERE note::INT > 2 AND k <> 'y'",
    "SELECT k, 100 / v FROM $1 WHERE k = 'x'",
    "SELECT k, v FROM $1 WHERE tenant = 'b' OR 10 / v > 1",
    "SELECT count(*) FROM $1 WHERE tenant = 'b' AND k = 'x'",
    "SELECT v FROM $1 ORDER BY note::INT, v LIMIT 2",
    "SELECT l.k, sum(r.v) FROM $1 l LEFT JOIN $2 r ON l.note::INT = r.note::INT GROUP BY l.k",
    "SELECT k, v FROM $1 WHERE v >= (SELECT max(note::INT) FROM $2)",
    "SELECT k FROM $1 l WHERE NOT EXISTS (SELECT FROM $2 r WHERE r.k = l.k AND 9 / r.v > l.v)",
    "WITH w AS (SELECT k, note FROM $1) SELECT note::INT FROM w UNION SELECT v FROM $2",
];

fn event(rng: &mut StdRng) -> Value {
    let tenant = *[Some("a"), Some("a"), Some("b"), Some("A"), Some("a "), None].choose(rng).unwrap();
    let (note, v) = match tenant {
        Some("a") => (rng.random_range(1..6).to_string(), rng.random_range(1..9)),
        _ => ("private".into(), rng.random_range(0..2)),
    };
    let (k, id) = (["x", "y", "z"].choose(rng), format!("{tenant:?}{}", rng.random_range(0..3)));
    json!({"ts": at(rng.random_range(0..4000)), "id": id, "tenant": tenant, "k": k, "note": note, "v": v})
}

fn copied(wire: &mut postgres::Client, sql: &str) -> Vec<String> {
    let mut text = String::new();
    wire.copy_out(&format!("COPY ({sql}) TO STDOUT")).unwrap().read_to_string(&mut text).unwrap();
    text.lines().map(str::to_owned).sorted().collect()
}

#[test]
fn every_way_in_gives_what_a_server_with_only_the_tenant_s_events_gives() {
    let mut rng = StdRng::seed_from_u64(1);
    let sites = [(); 2].map(|()| Site::new(launch(), &SCHEMA));
    let [shared, alone] = &sites;
    let send = |rng: &mut StdRng, stream: &str| {
        let events: Vec<_> = (0..20).map(|_| event(rng)).collect();
        let own = events.iter().filter(|event| event["tenant"] == "a").cloned().collect();
        [shared.send(stream, events.into()), alone.send(stream, own)].map(|reply| reply["position"].clone())
    };
    send(&mut rng, "e");
    sites.iter().for_each(|site| site.define(&["CREATE TABLE frozen AS SELECT * FROM usage"]));
    for on in RELATIONS.iter().filter(|name| !name.contains('(')) {
        shared.define(&[&format!("CREATE POLICY own ON {on} USING (tenant = claim('tenant'))")]);
    }
    let readers: [Client; 2] = [shared.tenant("a"), alone.admin.clone()];
    let mut wires = [shared.wire(&token("a")), alone.wire(ADMIN)];
    let mut feeds = ["usage", "priced", "usage?k=x"].map(|view| (view, Feed::open(&readers[0], view)));
    feeds.iter_mut().for_each(|(_, feed)| drop(feed.advance()));

    for round in 0..4 {
        send(&mut rng, "e");
        sites.iter().for_each(|site| drop(site.run(json!({"incremental": round % 2 == 1}))));
        send(&mut rng, "plans");
        let earlier = readers
            .each_ref()
            .map(|reader| reader.sql("SELECT count(*) FROM priced").ok()["position"].clone());
        send(&mut rng, "e");
        for (shape, relation) in SHAPES.iter().cartesian_product(RELATIONS) {
            let sql = shape.replace("$1", relation).replace("$2", RELATIONS.choose(&mut rng).unwrap());
            // Each server archives when it likes, so only their views have batch layers that agree.
            let reads_a_stream = sql
                .split(|c: char| !c.is_alphanumeric())
                .any(|word| ["e", "plans", "ranked"].contains(&word));
            let way = match rng.random_range(0..7) {
                2 if reads_a_stream => 0,
                way => way,
            };
            let [served, expected] = [0, 1].map(|side| {
                let (reader, wire) = (&readers[side], &mut wires[side]);
                let ask = |options: Value| {
                    let mut request = json!({"sql": sql});
                    request.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
                    let reply = reader.post("/v1/sql", request);
                    // The batch layer refuses some queries, whoever asks.
                    if way == 2 && reply.status != 200 {
                        Vec::new()
                    } else {
                        reply.rows().iter().map(|row| format!("{row:?}")).sorted().collect()
                    }
                };
                match way {
                    0 => ask(json!({"routing": false})),
                    1 => ask(json!({"routing": true})),
                    2 => ask(json!({"layer": "batch"})),
                    3 => ask(json!({"as_of": earlier[side]})),
                    4 => reader.export(&sql, "text/csv").text().lines().map(str::to_owned).sorted().collect(),
                    5 => texts(wire, &sql),
                    _ => copied(wire, &sql),
                }
            });
            assert_eq!(served, expected, "round {round}, way {way}: {sql}");
        }
        for (view, feed) in &mut feeds {
            let [served, expected] =
                readers.each_ref().map(|reader| reader.get(&format!("/v1/views/{view}")).rows());
            assert_eq!(difference(&served, &expected), None, "{view}");
            while difference(&feed.rows, &expected).is_some() {
                assert!(!feed.advance().1.to_string().contains("private"));
            }
        }
    }
}
