//! The routes `/v1/doctor` and `/v1/fleet`: the health of this site, and of every site in the mesh.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;
use utoipa_axum::routes;
use waypost_mcl::SiteName;
use waypost_mcl::health::{Checkup, Fleet, FleetTargets};

use super::query::{Parsed, Query, value};
use super::{ApiResult, Caller, Routes};
use crate::web::problem::Problem;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(doctor)).routes(routes!(fleet))
}

/// Diagnose this site as `waypost doctor` does, and give the figures of its disk, links and queues
#[utoipa::path(
    get, path = "/v1/doctor",
    responses((status = 200, description = "As `waypost doctor --json`, and `disk`, `links` and `queues`", body = Object)),
)]
async fn doctor(Caller(client): Caller) -> ApiResult<Json<Value>> {
    let Checkup { health, disk, links, queues, .. } = client.checkup().await?;
    Ok(Json(json!({
        "site": client.site(),
        "findings": health.findings,
        "more_findings": health.more_findings,
        "disk": disk,
        "links": links,
        "queues": queues,
    })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FleetParams {
    /// With `false`, return the known health without asking any site.
    #[param(value_type = Option<bool>)]
    ask: Option<Parsed<bool>>,
    /// Ask only this site, immediately, even over a metered link.
    #[param(value_type = Option<String>)]
    site: Option<Parsed<SiteName>>,
}

/// Show the map, and the last known health of every site
///
/// Each request also queries the sites that are due for a refresh, without waiting for them. `asking` is the number
/// that have yet to answer.
#[utoipa::path(
    get, path = "/v1/fleet",
    params(FleetParams),
    responses((status = 200, description = "As `waypost sites --health --json`", body = Object)),
)]
async fn fleet(Caller(client): Caller, Query(asking): Query<FleetParams>) -> ApiResult<Json<Fleet>> {
    let whom = match (value(asking.ask).unwrap_or(true), value(asking.site)) {
        (true, site) => site.map_or(FleetTargets::Due, FleetTargets::Site),
        (false, None) => FleetTargets::Nobody,
        (false, Some(_)) => {
            return Err(Problem::invalid("site cannot be used with ask=false; leave one out"));
        }
    };
    Ok(Json(client.fleet(whom).await?))
}
