//! The OpenAPI document, which comes from each handler's `utoipa::path`, as the routes do.

use std::{future::ready, sync::Arc};

use axum::{
    extract::Request,
    http::header,
    middleware::map_request,
    routing::{MethodRouter, get},
};
use heddle_protocol::{ContainerState, LogStream, LossKind, NodeState, Problem};
use heddle_transport::server::reject_unknown_parameters;
use utoipa::{
    OpenApi,
    openapi::{
        self, ContentBuilder, Paths, Ref, RefOr, Required, ResponseBuilder,
        path::{Operation, ParameterIn},
        security::{HttpAuthScheme, HttpBuilder, SecurityScheme},
    },
};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use crate::service::{AppCondition, SortOrder};

/// An empty body reads as `{}` or as no bytes, which is enough for these.
const OPERATIONS_WITH_OPTIONAL_BODY: [&str; 7] = [
    "submit_unmanaged_app",
    "register_am",
    "allocate_containers",
    "drain_node",
    "update_app",
    "create_delegation_token",
    "write_stdin",
];

#[derive(OpenApi)]
#[openapi(
    info(title = "Heddle", description = "The resource manager's REST API."),
    components(schemas(Problem, LogStream, AppCondition, NodeState, ContainerState, LossKind, SortOrder)),
    security(("token" = []))
)]
struct Document;

pub trait StrictRoutes<S> {
    /// Adds one operation, which rejects the query parameters that it does not document.
    fn add_strict(self, operation: UtoipaMethodRouter<S>) -> Self;
}

impl<S: Clone + Send + Sync + 'static> StrictRoutes<S> for OpenApiRouter<S> {
    fn add_strict(self, (schemas, mut paths, handler): UtoipaMethodRouter<S>) -> Self {
        let parameters = list_operations(&mut paths).flat_map(|operation| operation.parameters.iter().flatten());
        let known_names: Arc<[String]> = parameters
            .filter_map(|parameter| match parameter {
                RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => Some(parameter.name.clone()),
                _ => None,
            })
            .collect();
        let check_query = move |request: Request| {
            let result =
                request.uri().query().map_or(Ok(()), |_| reject_unknown_parameters(request.uri(), &known_names));
            ready(result.map(|()| request))
        };
        self.routes((schemas, paths, handler.route_layer(map_request(check_query))))
    }
}

fn list_operations(paths: &mut Paths) -> impl Iterator<Item = &mut Operation> {
    let paths = paths.paths.values_mut();
    paths.flat_map(|path| [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]).flatten()
}

/// The document takes megabytes, so it is kept in memory only once it has been requested.
pub fn build_document_route<S: Clone + Send + Sync + 'static>(
    describe_routes: fn() -> openapi::OpenApi,
) -> MethodRouter<S> {
    static JSON: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    get(async move || {
        let json = JSON.get_or_init(|| serialize_document(describe_routes()));
        ([(header::CONTENT_TYPE, "application/json")], json.as_str())
    })
}

/// Adds what all operations have in common.
fn serialize_document(routes: openapi::OpenApi) -> String {
    let mut document = Document::openapi().merge_from(routes);
    let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).bearer_format("JWT").build();
    document.components.get_or_insert_default().add_security_scheme("token", SecurityScheme::Http(bearer));
    let problem = ContentBuilder::new().schema(Some(Ref::from_schema_name("Problem"))).build();
    let error_response = ResponseBuilder::new()
        .description("An RFC 9457 problem with a stable `code`")
        .content("application/problem+json", problem)
        .build();
    for operation in list_operations(&mut document.paths) {
        if operation.operation_id.as_deref().is_some_and(|id| OPERATIONS_WITH_OPTIONAL_BODY.contains(&id))
            && let Some(RefOr::T(body)) = &mut operation.request_body
        {
            body.required = Some(Required::False);
        }
        operation.responses.responses.insert("default".into(), error_response.clone().into());
    }
    let json = serde_json::to_string(&document).expect("the document is plain data");
    // A field that is a set accepts a list with duplicates.
    json.replace(r#""uniqueItems":true"#, r#""uniqueItems":false"#)
}
