//! `/openapi.json` against what the server does.

use serde_json::Value;

use crate::harness::Launch;

const ROLES: [&str; 3] = ["admin", "write", "read"];

#[test]
fn each_path_takes_the_methods_and_tokens_that_are_described() {
    let with_token =
        |launch: Launch, role: &&str| launch.env(&format!("DOVETAIL_{}_TOKEN", role.to_uppercase()), role);
    let server = ROLES.iter().fold(Launch::serve(), with_token).start();
    let api = server.get("/openapi.json").ok();
    for (template, item) in api["paths"].as_object().unwrap() {
        let path = template.replace(['{', '}'], "");
        for method in ["GET", "POST", "PUT", "DELETE"] {
            let call = |token| server.with_token(token).call(method, &path, &[], &[]);
            let Some(operation) = item.get(method.to_lowercase()) else {
                assert_eq!(call("admin").status, 405, "{method} {template} is not described");
                continue;
            };
            let reply = call("admin");
            assert!(reply.status != 405 && !reply.text().contains("no route"), "{method} {template}");
            let choices = operation["security"].as_array();
            assert_eq!(call("unknown").status == 401, choices.is_some(), "{method} {template}");
            for role in ROLES {
                let allowed = choices.is_none_or(|choices| choices.iter().any(|one| one["token"][0] == role));
                assert_eq!(call(role).status != 403, allowed, "{method} {template} with the {role} token");
            }
        }
    }
}

#[test]
fn no_route_ignores_a_parameter() {
    let server = crate::shop::open();
    let api = server.get("/openapi.json").ok();
    for (template, item) in api["paths"].as_object().unwrap() {
        let path = template.replace("{stream}", "sales").replace("{view}", "by_item").replace(['{', '}'], "");
        for method in item.as_object().unwrap().keys() {
            server
                .call(&method.to_uppercase(), &format!("{path}?tenant=1"), &[], &[])
                .assert_refused(400, &["tenant"]);
        }
    }
    server.get("/v1/views/by_item?limit=1&limit=2").assert_refused(400, &["twice"]);
    for parameter in ["limit=1", "layer=batch"] {
        server.get(&format!("/v1/views/by_item/changes?{parameter}")).assert_refused(400, &[&parameter[..5]]);
    }
}

#[test]
fn the_description_is_whole() {
    let api = Launch::serve().start().get("/openapi.json").ok();
    let text = api.to_string();
    let references: Vec<_> =
        text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(references.contains(&"/components/schemas/Status"));
    for reference in references {
        assert!(api.pointer(reference).is_some(), "{reference} is missing");
    }

    let mut ids = Vec::new();
    for (template, item) in api["paths"].as_object().unwrap() {
        for operation in item.as_object().unwrap().values() {
            assert!(operation["summary"].is_string(), "{template} has no summary");
            assert!(!ids.contains(&&operation["operationId"]), "{template} repeats an id");
            ids.push(&operation["operationId"]);
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let in_path = |parameter: &&Value| parameter["in"] == "path";
            assert_eq!(parameters.filter(in_path).count(), template.matches('{').count(), "{template}");
        }
    }
}
