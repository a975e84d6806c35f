//! The references that come from the OpenAPI document. Schemas are found through REST paths, never by name.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    descriptions::Descriptions,
    markdown::{format_code_list, format_sentence, format_table},
};

pub struct OpenApiDocument(Value);

/// Iterates over a JSON array. Any other value has no items.
fn iterate_items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Iterates over a JSON object. Any other value has no entries.
fn iterate_entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

fn list_enum_values(schema: &Value) -> Vec<&str> {
    iterate_items(&schema["enum"]).filter_map(Value::as_str).collect()
}

/// Returns `T` for the schema of `Option<T>`, and any other schema unchanged.
fn unwrap_nullable(schema: &Value) -> &Value {
    match schema["oneOf"].as_array().map(Vec::as_slice) {
        Some([inner, null] | [null, inner]) if null["type"] == "null" => inner,
        _ => schema,
    }
}

fn get_doc_comment(property: &Value) -> Option<&str> {
    property["description"].as_str().or(unwrap_nullable(property)["description"].as_str())
}

/// Returns the schema of a request body or a response, for its first content type.
fn get_content_schema(body: &Value) -> &Value {
    iterate_entries(&body["content"]).next().map_or(&Value::Null, |(_, content)| &content["schema"])
}

fn format_default(property: &Value) -> String {
    match &property["default"] {
        Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
        value => format!("`{value}`"),
    }
}

fn get_http_status(error_code: &str) -> String {
    let problem = heddle_protocol::Problem::new(serde_json::from_value(json!(error_code)).unwrap(), "");
    json!(problem)["status"].to_string()
}

impl OpenApiDocument {
    pub fn parse(text: &str) -> Self {
        Self(serde_json::from_str(text).unwrap())
    }

    /// Follows `$ref` and unwraps `Option`.
    fn resolve_schema<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let schema = unwrap_nullable(schema);
        match schema["$ref"].as_str() {
            Some(reference) => self.resolve_schema(self.0.pointer(reference.trim_start_matches('#')).unwrap()),
            None => schema,
        }
    }

    /// Returns `schema` and the schemas that are flattened into it.
    fn flatten_schema<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let schema = self.resolve_schema(schema);
        iterate_items(&schema["allOf"]).flat_map(|part| self.flatten_schema(part)).chain([schema]).collect()
    }

    fn list_properties<'a>(&'a self, schema: &'a Value) -> BTreeMap<&'a str, &'a Value> {
        self.flatten_schema(schema).into_iter().flat_map(|part| iterate_entries(&part["properties"])).collect()
    }

    fn is_required(&self, schema: &Value, property_name: &str) -> bool {
        let parts = self.flatten_schema(schema);
        parts.iter().flat_map(|part| iterate_items(&part["required"])).any(|name| name == property_name)
    }

    fn get_response_schema(&self, path: &str, status: &str) -> &Value {
        let schema = get_content_schema(&self.0["paths"][path]["get"]["responses"][status]);
        assert!(!schema.is_null(), "GET {path} has no schema for the response {status}");
        schema
    }

    fn format_type(&self, schema: &Value) -> String {
        let schema = self.resolve_schema(schema);
        let enum_values = list_enum_values(schema);
        if !enum_values.is_empty() {
            return format!("one of {}", format_code_list(enum_values));
        }
        let type_names: Vec<_> = iterate_items(&schema["type"])
            .chain([&schema["type"]])
            .filter_map(Value::as_str)
            .filter(|name| *name != "null")
            .collect();
        match type_names[..] {
            ["array"] => format!("list of {}s", self.format_type(&schema["items"])),
            ["object"] | [] => "table".to_owned(),
            // Names and durations also accept a number, but their usual form is a string.
            ["string", ..] => "string".to_owned(),
            _ => type_names.join(" or "),
        }
    }

    pub fn render_job_spec(&self, descriptions: &Descriptions) -> String {
        let spec_schema = get_content_schema(&self.0["paths"]["/api/v1/apps"]["post"]["requestBody"]);
        // Each nested table gets one section, which is named after the first key that has its schema.
        let mut tables = vec![("app", self.resolve_schema(spec_schema))];
        let (mut table_index, mut page) = (0, String::new());
        while let Some(&(table_name, table_schema)) = tables.get(table_index) {
            let mut rows = Vec::new();
            for (key, property) in self.list_properties(table_schema) {
                let value_schema = self.resolve_schema(property);
                let element_schema = value_schema.get("items").map_or(value_schema, |items| self.resolve_schema(items));
                let mut type_text = self.format_type(property);
                if !self.list_properties(element_schema).is_empty() {
                    let existing_table = tables.iter().find(|(_, schema)| std::ptr::eq(*schema, element_schema));
                    let anchor = existing_table.map(|(name, _)| *name).unwrap_or_else(|| {
                        tables.push((key, element_schema));
                        key
                    });
                    type_text = format!("[{type_text}](#{anchor})");
                }
                let default =
                    if self.is_required(table_schema, key) { "required".to_owned() } else { format_default(property) };
                let cells = descriptions.get_cells("spec", &format!("{table_name}.{key}"), get_doc_comment(property));
                rows.push([vec![format!("`{key}`"), type_text, default], cells].concat());
            }
            let heading = if table_index == 0 { "Top-level keys".to_owned() } else { format!("`{table_name}`") };
            page += &format!("## {heading}\n\n{}", format_table(&["Key", "Type", "Default", "Description"], &rows));
            table_index += 1;
        }
        page
    }

    fn render_operation(&self, call: &str, operation: &Value, descriptions: &Descriptions) -> String {
        let mut section = format!("### `{call}`\n\n");
        for paragraph in ["summary", "description"].into_iter().filter_map(|key| operation[key].as_str()) {
            section += &format!("{}\n\n", format_sentence(paragraph));
        }
        let parameters = iterate_items(&operation["parameters"]).filter(|parameter| parameter["in"] != "path");
        let parameter_rows: Vec<_> = parameters
            .map(|parameter| {
                let (name, location) = (parameter["name"].as_str().unwrap(), parameter["in"].as_str().unwrap());
                let cells = descriptions.get_cells("parameters", &format!("{call} {name}"), get_doc_comment(parameter));
                [vec![format!("`{name}`"), location.to_owned(), self.format_type(&parameter["schema"])], cells].concat()
            })
            .collect();
        section += &format_table(&["Parameter", "Location", "Type", "Description"], &parameter_rows);
        if let Some(request_body) = operation.get("requestBody") {
            let field_names = format_code_list(self.list_properties(get_content_schema(request_body)).into_keys());
            let body_text =
                if field_names.is_empty() { "raw bytes".into() } else { format!("JSON with {field_names}") };
            section += &format!("- Request body: {body_text}.\n");
        }
        for (status, response) in iterate_entries(&operation["responses"]).filter(|(status, _)| *status != "default") {
            section +=
                &format!("- Response {status}: {}\n", format_sentence(response["description"].as_str().unwrap()));
        }
        section + "\n"
    }

    pub fn render_rest_calls(&self, descriptions: &Descriptions) -> String {
        let mut sections_by_prefix = BTreeMap::<String, String>::new();
        for (path, operations) in iterate_entries(&self.0["paths"]) {
            let heading = match path.strip_prefix("/api/v1/") {
                Some(relative_path) => format!("`/api/v1/{}`", relative_path.split('/').next().unwrap()),
                None => "Health checks and metrics".to_owned(),
            };
            for (method, operation) in iterate_entries(operations) {
                let call = format!("{} {path}", method.to_uppercase());
                *sections_by_prefix.entry(heading.clone()).or_default() +=
                    &self.render_operation(&call, operation, descriptions);
            }
        }
        sections_by_prefix.into_iter().map(|(heading, sections)| format!("## {heading}\n\n{sections}")).collect()
    }

    pub fn render_error_codes(&self, descriptions: &Descriptions) -> String {
        let problem_properties = self.list_properties(self.get_response_schema("/api/v1/apps", "default"));
        let rows: Vec<_> = list_enum_values(self.resolve_schema(problem_properties["code"]))
            .into_iter()
            // No daemon sends `unknown`: clients deserialize the codes of newer versions to it.
            .filter(|code| *code != "unknown")
            .map(|code| {
                [vec![format!("`{code}`"), get_http_status(code)], descriptions.get_cells("errors", code, None)]
                    .concat()
            })
            .collect();
        format_table(&["Code", "HTTP status", "Meaning", "What to do"], &rows)
    }

    fn render_field_table(&self, schema: &Value, section: &str, descriptions: &Descriptions) -> String {
        let rows: Vec<_> = (self.list_properties(schema).into_iter())
            .map(|(name, property)| {
                let presence = if self.is_required(schema, name) { "always" } else { "if known" };
                let cells = descriptions.get_cells(section, name, get_doc_comment(property));
                [vec![format!("`{name}`"), presence.to_owned()], cells].concat()
            })
            .collect();
        format_table(&["Field", "Present", "Description"], &rows)
    }

    pub fn render_wait_reasons(&self, descriptions: &Descriptions) -> String {
        let app_properties = self.list_properties(self.get_response_schema("/api/v1/apps/{id}", "200"));
        let reason_schema = &self.resolve_schema(app_properties["waiting"])["items"];
        let mut rows = Vec::new();
        for variant in self.flatten_schema(reason_schema).into_iter().flat_map(|part| iterate_items(&part["oneOf"])) {
            let mut properties = self.list_properties(variant);
            let kind = list_enum_values(properties.remove("kind").unwrap())[0];
            // No daemon sends `other`: clients deserialize the kinds of newer versions to it.
            if kind != "other" {
                let cells = descriptions.get_cells("wait_kinds", kind, None);
                rows.push([vec![format!("`{kind}`"), format_code_list(properties.into_keys())], cells].concat());
            }
        }
        format!(
            "## Kinds\n\n{}## Fields of every reason\n\n{}",
            format_table(&["Kind", "Additional fields", "Meaning", "Remedy"], &rows),
            self.render_field_table(reason_schema, "wait_fields", descriptions)
        )
    }

    pub fn render_loss_reasons(&self, descriptions: &Descriptions) -> String {
        let reason_schema = self.get_response_schema("/api/v1/containers/{id}/loss-reason", "200");
        let rows: Vec<_> = list_enum_values(self.resolve_schema(self.list_properties(reason_schema)["kind"]))
            .into_iter()
            .map(|kind| [vec![format!("`{kind}`")], descriptions.get_cells("loss_kinds", kind, None)].concat())
            .collect();
        format!(
            "## Kinds\n\n{}## Fields\n\n{}",
            format_table(&["Kind", "Caused by the app", "Meaning"], &rows),
            self.render_field_table(reason_schema, "loss_fields", descriptions)
        )
    }
}
