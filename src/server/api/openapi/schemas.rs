//! Rewrites the derived schemas into the forms from which generators make the plainest code.

use serde_json::{Map, Value, json};

use crate::engine::base::names::Named;
use crate::engine::scheme::ValueType;

const REQUESTS: [&str; 4] = ["JobRequest", "JobForm", "PlanForm", "BatchJob"];
const FORMS: [&str; 3] = ["JobForm", "PlanForm", "BatchForm"];
/// A batch takes all that a job takes.
const BATCHES: [[&str; 2]; 2] = [["BatchRequest", "JobRequest"], ["BatchForm", "JobForm"]];
/// A form's field is one text, where generated clients would send a field for each item.
const NESTED_OPTIONS: [(&str, &str); 3] =
    [("custom", "a `Custom`"), ("limits", "`Limits`"), ("rules", "a list of `Rule`")];
/// These schemas appear only as parts of others.
const PARTS: [&str; 6] = ["Options", "Handling", "Publishing", "Sizes", "Errors", "WholeBlock"];

pub fn simplify(document: &mut Value) {
    document["components"]["schemas"].as_object_mut().into_iter().for_each(simplify_named);
    for path in ["/jobs", "/batches", "/plans", "/checkpoints"] {
        // Every route takes this header. With two bodies and no optional parameter, the module that
        // openapi-python-client writes cannot be imported.
        let request_id = json!({"name": "X-Request-Id", "in": "header", "required": false,
            "description": "Marks the server's log lines for this request.", "schema": {"type": "string"}});
        let parameters = &mut document["paths"][path]["post"]["parameters"];
        *parameters =
            parameters.as_array().into_iter().flatten().cloned().chain([request_id]).collect();
    }
}

fn simplify_named(schemas: &mut Map<String, Value>) {
    let mut include = |name: &str, parts: &[&str]| {
        let parts = parts.iter().map(|part| json!({"$ref": part}));
        schemas[name]["allOf"] = parts.chain([schemas[name].clone()]).collect();
    };
    REQUESTS.iter().for_each(|name| include(name, &["Options", "Handling", "Publishing"]));
    BATCHES.iter().for_each(|[batch, job]| include(batch, &[job]));
    let original = schemas.clone();
    for schema in schemas.values_mut() {
        flatten(schema, &original);
        // A client would send a default as if it had been chosen, though it may depend on others.
        for property in schema
            .get_mut("properties")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flat_map(Map::values_mut)
        {
            property.as_object_mut().map(|property| property.remove("default"));
        }
    }
    for (form, (key, schema)) in
        FORMS.into_iter().flat_map(|form| NESTED_OPTIONS.map(|option| (form, option)))
    {
        schemas[form]["properties"][key] =
            json!({"type": "string", "description": format!("JSON text of {schema}.")});
    }
    // A batch needs a complete checkpoint.
    schemas["BatchRequest"]["properties"].as_object_mut().map(|all| all.remove("lengths"));
    // JSON carries no `file`. Unless something refers to a form like this, typescript-fetch imports
    // its model and never writes it.
    let reference = |name| json!({"$ref": format!("#/components/schemas/{name}")});
    schemas["JobRequest"]["not"] = json!({"anyOf": FORMS.map(reference)});
    schemas["CheckpointRequest"]["not"] = reference("CheckpointForm");
    // typescript-fetch cannot compile a choice between a named enum and a list.
    schemas["CustomBlock"]["oneOf"][0] = json!({"type": "string", "pattern": "^(tensor|row)$"});
    // Only a custom scheme names a type of code, and it cannot have this one.
    if let Some(names) = schemas["ValueType"]["enum"].as_array_mut() {
        names.retain(|name| name != ValueType::Q7S.name());
    }
    schemas.retain(|name, _| !PARTS.contains(&name.as_str()));
}

/// Turns `allOf` into one object.
fn flatten(schema: &mut Value, named: &Map<String, Value>) {
    let Some(Value::Array(parts)) =
        schema.as_object_mut().and_then(|schema| schema.remove("allOf"))
    else {
        return;
    };
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for part in parts {
        let name = part["$ref"].as_str().and_then(|reference| reference.rsplit('/').next());
        let mut part = name.map_or(&part, |name| &named[name]).clone();
        flatten(&mut part, named);
        properties.extend(part["properties"].as_object().cloned().unwrap_or_default());
        required.extend(part["required"].as_array().cloned().unwrap_or_default());
    }
    (schema["type"], schema["properties"]) = (json!("object"), properties.into());
    if !required.is_empty() {
        schema["required"] = required.into();
    }
}
