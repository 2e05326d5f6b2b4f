//! Builds the OpenAPI description from the routes, serves it, and checks each request's query parameters against it.

use std::collections::HashMap;

use axum::extract::{MatchedPath, State};
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::{Value, json};
use utoipa::PartialSchema;
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::{ApiResult, Caller, Routes, Shared, query};
use crate::web::problem::{MEDIA_TYPE, Problem};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(describe))
}

/// Get this OpenAPI description
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn describe(_: Caller, State(api): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], api.description.text.clone())
}

pub(super) struct Description {
    text: Bytes,
    /// The query parameters of each path and method.
    parameters: HashMap<String, HashMap<Method, Vec<String>>>,
}

impl Description {
    /// Completes the description with what all routes share: authentication, and the format of errors.
    pub(super) fn new(paths: OpenApi) -> Self {
        let mut whole = json!(paths);
        whole["info"] = json!({ "title": "waypost", "version": env!("CARGO_PKG_VERSION") });
        whole["security"] = json!([{ "token": [] }]);
        whole["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
        whole["components"]["schemas"]["Problem"] = json!(Problem::schema());
        let problem = json!({ MEDIA_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } });

        let mut parameters = HashMap::<_, HashMap<_, _>>::new();
        for (path, methods) in members(&mut whole["paths"]) {
            for (method, operation) in members(methods) {
                operation["responses"]["default"]["description"] =
                    "The request failed, in whole or in part".into();
                for (_, response) in
                    members(&mut operation["responses"]).filter(|(status, _)| status.as_str() >= "400")
                {
                    response["content"] = problem.clone();
                }
                let all = operation["parameters"].as_array().into_iter().flatten();
                let names = all
                    .filter(|it| it["in"] == "query")
                    .filter_map(|it| it["name"].as_str().map(String::from));
                let method = method.to_uppercase().parse().expect("a path holds only methods");
                parameters.entry(path.clone()).or_default().insert(method, names.collect());
            }
        }
        Self { text: whole.to_string().into(), parameters }
    }

    pub(super) fn check_query(&self, request: &Parts) -> ApiResult<()> {
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        let methods =
            request.extensions.get::<MatchedPath>().and_then(|path| self.parameters.get(path.as_str()));
        let Some(known) = methods.and_then(|methods| methods.get(method)) else { return Ok(()) };
        let Some((name, _)) = query::pairs(request.uri.query()).find(|(name, _)| !known.contains(name))
        else {
            return Ok(());
        };
        Err(Problem::invalid(query::unknown(&name, known)))
    }
}

fn members(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}
