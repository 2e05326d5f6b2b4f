//! Checks the OpenAPI description against the real server and against the manual.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::http::site_with_api;

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Resolves a schema's `$ref`, and merges the parts of its `allOf`.
fn resolve(description: &Value, schema: &Value) -> Value {
    if let Some(path) = schema["$ref"].as_str() {
        return resolve(description, description.pointer(&path[1..]).expect(path));
    }
    let parts: Vec<_> = items(&schema["allOf"]).map(|part| resolve(description, part)).collect();
    let properties: Map<_, _> =
        parts.iter().flat_map(|it| members(&it["properties"])).map(|(k, v)| (k.clone(), v.clone())).collect();
    let required: Vec<_> = parts.iter().flat_map(|it| items(&it["required"])).collect();
    if parts.is_empty() {
        schema.clone()
    } else {
        json!({ "type": "object", "properties": properties, "required": required })
    }
}

#[track_caller]
fn assert_fits(description: &Value, schema: &Value, value: &Value) {
    let schema = resolve(description, schema);
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    assert!(
        schema["type"] == kind || items(&schema["type"]).any(|it| it == kind),
        "{value} does not match {schema}"
    );
    items(value).for_each(|item| assert_fits(description, &schema["items"], item));
    for key in items(&schema["required"]) {
        assert!(value.get(key.as_str().unwrap()).is_some(), "{value} lacks {key}");
    }
    for (key, field) in members(value).filter(|_| schema["properties"].is_object()) {
        assert_fits(
            description,
            schema["properties"].get(key).unwrap_or_else(|| panic!("{key} is not described")),
            field,
        );
    }
}

#[test]
fn every_route_needs_a_token_and_matches_its_description() {
    let (site, api) = site_with_api("", "");
    let description = api.get("/openapi.json").json(200);
    let mut names = BTreeSet::new();
    for (path, methods) in members(&description["paths"]) {
        for (method, operation) in members(methods) {
            assert!(names.insert(operation["operationId"].to_string()), "{path} repeats an operationId");
            api.post("/v1/queues/doomed/purge", "");
            let dead = site.ok("call doomed x --async");
            let lease = api.post("/v1/queues/doomed/receive", "").json(200)[0]["lease"].take();
            api.post(&format!("/v1/leases/{}/reject", lease.as_str().unwrap()), "").is(204);
            api.post("/v1/send/q?lines&header=a%3Db", "1\n2").is(202);
            api.post("/v1/publish/t?retain", "x").is(202);
            api.request("PUT", "/v1/lists/l", r#"["solo"]"#).is(204);
            api.post("/v1/send/held", "x").is(202);
            let lease = api.post("/v1/queues/held/receive", "").json(200)[0]["lease"].take();

            let id =
                if path.starts_with("/v1/commands") { site.ok("--on solo --async status") } else { dead };
            let samples = [
                ("address", "q"),
                ("queue", "q"),
                ("topic", "t"),
                ("pattern", "t"),
                ("site", "solo"),
                ("name", "l"),
                ("id", &id),
                ("lease", lease.as_str().unwrap()),
            ];
            let target = samples
                .iter()
                .fold(path.clone(), |path, (name, text)| path.replace(&format!("{{{name}}}"), text));
            let (body, query) = match operation["operationId"].as_str().unwrap() {
                "commit" => (r#"{"messages": [{"publish": "t", "body": "x"}]}"#.into(), ""),
                "ack_all" => (json!([lease]).to_string(), ""),
                "set_list" => (r#"["solo"]"#.into(), ""),
                "add_subscription" | "remove_subscription" => (String::new(), "queue=q"),
                "retry_dead" | "purge_dead" => (String::new(), "all"),
                "redirect" => (String::new(), "to=solo"),
                "run_command" => (r#"["status"]"#.into(), ""),
                _ => (if operation["requestBody"].is_object() { "x".into() } else { String::new() }, ""),
            };
            let ask = |api: &crate::harness::Web, query: &str| {
                api.request(&method.to_uppercase(), &format!("{target}?{query}"), &body)
            };
            if operation["security"].is_null() {
                ask(&api.without("authorization"), query).problem(401, "Authorization");
                ask(&api, "colour=red").problem(400, "unknown parameter");
            }
            for name in items(&operation["parameters"])
                .filter(|it| it["in"] == "query")
                .map(|it| it["name"].as_str().unwrap())
            {
                if !["order-key", "dedup-id", "group", "reason"].contains(&name) {
                    ask(&api, &format!("{name}=%01&{}", if query.starts_with(name) { "" } else { query }))
                        .problem(400, &format!("\"{name}"));
                }
            }
            if operation["responses"]["200"]["content"]["text/event-stream"].is_object() {
                api.events(&target);
                continue;
            }
            let answer = ask(&api, query);
            let described = &operation["responses"][answer.status.to_string()];
            assert!(described.is_object(), "{method} {path} answered {}: {}", answer.status, answer.text());
            let kind = answer.header("content-type").split(';').next().unwrap();
            assert_eq!(
                described["content"][kind].is_object(),
                answer.status != 204,
                "{method} {path} answered {kind}"
            );
            if kind.ends_with("json") {
                assert_fits(
                    &description,
                    &described["content"][kind]["schema"],
                    &serde_json::from_slice(&answer.body).unwrap(),
                );
            }
        }
    }
    assert!(names.len() > 40, "{names:?}");

    let manual = include_str!("../../docs/reference/http.md").to_lowercase();
    for (path, _) in members(&description["paths"]) {
        assert!(manual.contains(&path.replace(['{', '}'], "")), "docs/reference/http.md lacks {path}");
    }
}
