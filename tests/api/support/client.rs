//! Calls one server with one key, and checks its answers.

use reqwest::Method;
use reqwest::blocking::multipart::{Form, Part};
use reqwest::blocking::{RequestBuilder, Response};
use serde_json::{Value, json};

use super::process::{PATIENCE, eventually};
use super::server::http_builder;

/// Each file's name and bytes.
pub type Files<'a> = &'a [(&'a str, &'a [u8])];

#[derive(Clone)]
pub struct Client {
    pub url: String,
    key: Option<String>,
    http: reqwest::blocking::Client,
}

/// Tests compare the results of jobs, which would prove nothing if one had reused the other's.
/// Most of them are about something other than calibration, and round plainly unless they name an effort.
fn with_usual_options(options: &Value) -> Value {
    let mut options = options.clone();
    options.as_object_mut().unwrap().entry("cache").or_insert(false.into());
    options.as_object_mut().unwrap().entry("effort").or_insert("search".into());
    options
}

impl Client {
    pub fn new(url: &str) -> Self {
        let http = http_builder().no_proxy().timeout(PATIENCE);
        Self { url: url.to_owned(), key: None, http: http.build().unwrap() }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    /// Queues a job, and returns its path.
    pub fn submit(&self, file: &[u8], options: &Value) -> String {
        format!("/jobs/{}", id(&body(self.post_form("/jobs", &[("m", file)], options), 202)))
    }

    pub fn wait(&self, path: &str) -> Value {
        self.read(&format!("{path}?wait=300"))
    }

    pub fn wait_until_running(&self, path: &str, attempt: u64) {
        let is_running = |job: Value| job["state"] == "running" && job["attempt"] == attempt;
        eventually("the job to run", || is_running(self.read(path)).then_some(()));
    }

    pub fn get(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().unwrap()
    }

    pub fn delete(&self, path: &str) -> Response {
        self.request(Method::DELETE, path).send().unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.request(Method::POST, path).json(body).send().unwrap()
    }

    /// Sends the files and then the options, nested ones as JSON text, as `curl -F` would.
    pub fn post_form(&self, path: &str, files: &[(&str, &[u8])], options: &Value) -> Response {
        self.post_fields(path, &[("file", files)], options)
    }

    /// The same, with files under several fields' names.
    pub fn post_fields(&self, path: &str, fields: &[(&str, Files)], options: &Value) -> Response {
        let mut form = Form::new().percent_encode_noop();
        for (field, files) in fields {
            for (name, bytes) in *files {
                let part = Part::bytes(bytes.to_vec()).file_name(name.to_string());
                form = form.part(field.to_string(), part);
            }
        }
        for (key, value) in options.as_object().unwrap() {
            form = form
                .text(key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        }
        self.request(Method::POST, path).multipart(form).send().unwrap()
    }

    pub fn read(&self, path: &str) -> Value {
        body(self.get(path), 200)
    }

    pub fn upload(&self, file: &[u8]) -> String {
        id(&body(self.post_form("/checkpoints", &[("model.safetensors", file)], &json!({})), 201))
    }

    /// The job in its final state, whichever that is.
    pub fn finish(&self, file: &[u8], options: &Value) -> Value {
        body(
            self.post_form(
                "/jobs?wait=300",
                &[("model.safetensors", file)],
                &with_usual_options(options),
            ),
            202,
        )
    }

    pub fn run(&self, file: &[u8], options: &Value) -> Value {
        self.run_folder(&[("model.safetensors", file)], options)
    }

    pub fn run_folder(&self, files: &[(&str, &[u8])], options: &Value) -> Value {
        succeeded(body(self.post_form("/jobs?wait=300", files, &with_usual_options(options)), 202))
    }

    pub fn run_on(&self, checkpoint_id: &Value, options: &Value) -> Value {
        let mut request = with_usual_options(options);
        request["checkpoint_id"] = checkpoint_id.clone();
        succeeded(body(self.post("/jobs?wait=300", &request), 202))
    }

    pub fn download(&self, job: &Value, path: &str) -> Vec<u8> {
        let response = self.get(&format!("/jobs/{}/files/{path}", id(job)));
        assert_eq!(response.status(), 200, "{path}");
        response.bytes().unwrap().to_vec()
    }

    pub fn weights(&self, job: &Value) -> Vec<u8> {
        self.download(job, job["files"][0]["path"].as_str().unwrap())
    }

    pub fn dequantize(&self, job: &Value) -> Vec<u8> {
        self.weights(&self.run_on(&job["output_checkpoint_id"], &json!({"scheme": "f32"})))
    }

    pub fn report(&self, job: &Value) -> Value {
        self.read(&format!("/jobs/{}/report", id(job)))
    }
}

pub fn id(resource: &Value) -> String {
    resource["id"].as_str().unwrap().to_owned()
}

#[track_caller]
pub fn succeeded(job: Value) -> Value {
    assert_eq!(job["state"], "succeeded", "{job}");
    job
}

#[track_caller]
pub fn body(response: Response, status: u16) -> Value {
    let (found, text) = (response.status(), response.text().unwrap());
    assert_eq!(found, status, "{text}");
    serde_json::from_str(&text).unwrap()
}

/// Asserts an RFC 9457 problem whose detail mentions each of `words`.
#[track_caller]
pub fn assert_problem(response: Response, status: u16, code: &str, words: &[&str]) {
    let media_type = response.headers().get("content-type").cloned();
    let problem = body(response, status);
    assert_eq!(media_type.unwrap(), "application/problem+json");
    assert_eq!((&problem["code"], &problem["status"]), (&json!(code), &json!(status)), "{problem}");
    for word in words {
        assert!(problem["detail"].as_str().unwrap().contains(word), "no `{word}` in {problem}");
    }
}

/// The entry for a tensor in a report, a plan or a checkpoint.
#[track_caller]
pub fn tensor<'a>(listing: &'a Value, name: &str) -> &'a Value {
    let tensors = listing["tensors"].as_array().unwrap();
    tensors
        .iter()
        .find(|tensor| tensor["name"] == name)
        .unwrap_or_else(|| panic!("no `{name}` in {listing}"))
}

pub fn field_of_each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap_or("null")).collect()
}
