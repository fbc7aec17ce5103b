//! A server process with its own data directory and port, and a client for it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use reqwest::Method;
use reqwest::blocking::multipart::{Form, Part};
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(300);

pub struct Server {
    process: Child,
    pub home: TempDir,
    pub url: String,
    client: Client,
}

/// `QUANTD_TEST_BINARY` points the tests at another build, such as one copied to a GPU host.
pub fn quantd() -> Command {
    let built = option_env!("CARGO_BIN_EXE_quantd").map(String::from);
    Command::new(
        std::env::var("QUANTD_TEST_BINARY").ok().or(built).expect("set QUANTD_TEST_BINARY"),
    )
}

pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn launch(home: &TempDir, flags: &[&str]) -> (Child, String) {
    let log = home.path().join("log");
    let mut command = quantd();
    command
        .arg("serve")
        .args(flags)
        .env("QUANTD_LISTEN", "127.0.0.1:0")
        .env("QUANTD_DEVICE", "cpu");
    command.env("QUANTD_DATA_DIR", home.path().join("my dätä?")).env("QUANTD_LOG", "info");
    let mut process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
    let url = eventually("the server to listen", || {
        let log = fs::read_to_string(&log).unwrap();
        assert!(process.try_wait().unwrap().is_none(), "the server stopped: {log}");
        Some(log.split_once("listening on ")?.1.split_once(';')?.0.to_owned())
    });
    (process, url)
}

impl Server {
    pub fn start() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        let home = TempDir::new().unwrap();
        let (process, url) = launch(&home, flags);
        Self {
            process,
            home,
            url,
            client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap(),
        }
    }

    /// `kill -9`, and a new process on the same data.
    pub fn crash_and_restart(&mut self, flags: &[&str]) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        (self.process, self.url) = launch(&self.home, flags);
    }

    pub fn terminate(&mut self) -> std::process::ExitStatus {
        let signal = format!("kill -TERM {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
        self.process.wait().unwrap()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("my dätä?")
    }

    pub fn stored_files(&self) -> usize {
        fs::read_dir(self.data_dir().join("blobs")).unwrap().count()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("log")).unwrap()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url))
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
        let mut form = Form::new().percent_encode_noop();
        for (name, bytes) in files {
            form = form.part("file", Part::bytes(bytes.to_vec()).file_name(name.to_string()));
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
        body(self.post_form("/jobs?wait=300", &[("model.safetensors", file)], options), 202)
    }

    pub fn run(&self, file: &[u8], options: &Value) -> Value {
        self.run_folder(&[("model.safetensors", file)], options)
    }

    pub fn run_folder(&self, files: &[(&str, &[u8])], options: &Value) -> Value {
        succeeded(body(self.post_form("/jobs?wait=300", files, options), 202))
    }

    pub fn run_on(&self, checkpoint_id: &Value, options: &Value) -> Value {
        let mut request = options.clone();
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

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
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
