//! The result cache, and idempotency keys.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::client::{Client, assert_problem, body, id};
use crate::support::files::{Model, small};
use crate::support::server::Server;

fn run(client: &Client, file: &[u8], options: Value) -> Value {
    body(client.post_form("/jobs?wait=60", &[("model.safetensors", file)], &options), 202)
}

#[test]
fn the_same_input_and_options_reuse_a_result_within_one_tenant() {
    let server = Server::start();
    let (team, other) = (server.tenant("team"), server.tenant("other"));
    let first = run(&team, &small(), json!({}));
    let again = run(&team, &small(), json!({"scheme": "INT8", "name": "again", "priority": "low"}));
    assert_eq!(
        json!([first["cached"], again["cached"], again["attempt"], again["name"]]),
        json!([false, true, 0, "again"])
    );
    assert_eq!((&again["files"], team.report(&again)), (&first["files"], team.report(&first)));

    let changed = Model::default().random("fc.weight", &[32, 256]).file();
    for job in [
        run(&team, &small(), json!({"cache": false})),
        run(&team, &small(), json!({"effort": "fast"})),
        run(&team, &small(), json!({"limits": {"max_bytes": 1}})),
        run(&team, &changed, json!({})),
        run(&other, &small(), json!({})),
    ] {
        assert_eq!(json!([job["cached"], job["attempt"]]), json!([false, 1]), "{job}");
    }
}

#[test]
fn a_reused_result_lasts_until_its_last_job_is_deleted() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let queued = [(); 2].map(|()| server.submit(&small(), &json!({})));
    server.crash_and_restart(&[]);
    let [first, second] = queued.each_ref().map(|path| server.wait(path));
    assert_eq!([&first["cached"], &second["cached"]], [false, true]);
    let (weights, report) = (server.weights(&first), server.report(&first));

    server.delete(&queued[0]);
    assert_eq!((server.weights(&second), server.report(&second)), (weights, report));
    server.delete(&queued[1]);
    assert_eq!(server.stored_files(), 0);
    assert_eq!(run(&server, &small(), json!({}))["cached"], false);
}

#[test]
fn a_repeated_idempotency_key_gives_the_first_job() {
    let server = Server::start();
    let (team, other) = (server.tenant("team"), server.tenant("other"));
    let submit = |client: &Client, key: &str, scheme| {
        let file = reqwest::blocking::multipart::Part::bytes(small()).file_name("m");
        let form =
            reqwest::blocking::multipart::Form::new().part("file", file).text("scheme", scheme);
        let request = client.request(Method::POST, "/jobs?wait=60").header("Idempotency-Key", key);
        request.multipart(form).send().unwrap()
    };
    let ids = std::thread::scope(|scope| {
        let racing =
            [(); 4].map(|()| scope.spawn(|| id(&body(submit(&team, "build-7", "int4"), 202))));
        racing.map(|thread| thread.join().unwrap())
    });
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(id(&body(submit(&team, "build-7", "INT4"), 202)), ids[0]);
    assert_eq!(server.stored_files(), 3);

    assert_problem(submit(&team, "build-7", "int8"), 422, "idempotency_key_reused", &[&ids[0]]);
    assert_problem(submit(&team, &"k".repeat(256), "int4"), 400, "invalid_request", &["255"]);
    assert_ne!(id(&body(submit(&other, "build-7", "int4"), 202)), ids[0]);
}
