//! `quantd quantize` and its companions, in process and against a server.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use reqwest::Method;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::client::{body, field_of_each, id};
use crate::support::files::{Model, sha256, slow, small};
use crate::support::folders::{borrowed, sharded, tar_of};
use crate::support::home::Home;
use crate::support::process::eventually;
use crate::support::server::Server;

#[test]
fn a_folder_and_its_archive_give_the_servers_files_and_report() {
    let (home, server) = (Home::new(), Server::start());
    let options = json!({"scheme": "int4", "format": "compressed-tensors", "symmetric": false,
        "rules": [{"match": "*.down_proj.*", "scheme": "int8"}]});
    let job = server.run_folder(&borrowed(&sharded()), &options);
    home.write("model.tar", &tar_of(&sharded()));
    let flags = [
        "--scheme",
        "INT4",
        "--format",
        "compressed_tensors",
        "--symmetric",
        "false",
        "--rule",
        "*.down_proj.*=int8",
    ];
    for (model, output) in [("my model/", "new/out"), ("model.tar", "from-tar")] {
        let done = home.json(&[&["quantize", model, "-o", output], &flags[..]].concat());
        assert_eq!(
            (&done["files"], &done["tensors"]),
            (&job["files"], &server.report(&job)["tensors"])
        );
        home.assert_holds(output, &job["files"]);
    }
    assert_eq!(
        home.json(&[&["plan", "my model"], &flags[..]].concat())["output_bytes"],
        job["summary"]["output_bytes"]
    );
    assert_eq!(home.entries(), 5, "nothing temporary is left");
}

#[test]
fn a_lone_result_can_be_a_file_and_a_missed_limit_has_its_own_exit_code() {
    let home = Home::new();
    let text = home.run(
        &[
            "quantize",
            "m.safetensors",
            "-o",
            "q.safetensors",
            "--max-bytes",
            "9",
            "--report",
            "r.CSV",
        ],
        3,
    );
    assert!(
        text.contains("Compression ratio") && text.contains("misses its limits: max_bytes is 9"),
        "{text}"
    );
    assert!(home.read("r.CSV").starts_with(b"name,shape"));
    assert_eq!(
        field_of_each(&home.json(&["inspect", "q.safetensors"])["tensors"], "scheme"),
        ["null", "int8"]
    );

    let pair = ["compare", "m.safetensors", "q.safetensors"];
    let row = &home.json(&pair)["rows"][0];
    assert!(
        row["quantized_bytes"] == home.read("q.safetensors").len()
            && row["sqnr_db"].as_f64() > Some(40.0)
    );
    assert!(home.run(&[&pair[..], &["--max-bytes", "9"]].concat(), 3).contains("FAIL"));
}

#[test]
fn mistakes_are_named_and_leave_nothing() {
    let home = Home::new();
    home.write("cut.safetensors", &small()[..999]);
    for (arguments, code, words) in [
        (
            &["quantize", "m.safetensors", "-o", "out", "--scheme", "nvfp5"][..],
            2,
            "did you mean `nvfp4`",
        ),
        (&["quantize", "m.safetensors", "-o", "out", "--priority", "low"], 2, "--server"),
        (
            &["quantize", "m.safetensors", "-o", "out", "--report", "my model/config.json"],
            2,
            "exists",
        ),
        (&["quantize", "absent", "-o", "out"], 1, "cannot read `absent`"),
        (&["quantize", "cut.safetensors", "-o", "out"], 1, "truncated"),
        (&["quantize", "m.safetensors", "-o", "my model"], 1, "exists"),
        (&["quantize", "m.safetensors", "-o", "m.safetensors"], 1, "exists"),
        (&["quantize", "my model", "-o", "one.safetensors"], 1, "a folder's name"),
        (&["quantize", "m.safetensors", "-o", "out", "--device", "cuda"], 1, "cannot be used"),
        (&["quantize", "m.safetensors", "-o", "out", "--server", "127.0.0.1:1"], 1, "cannot reach"),
        (&["plan", "m.safetensors", "--strict", "--rule", "x=keep"], 1, "Blocker: "),
        (&["compare", "m.safetensors"], 1, "in pairs"),
    ] {
        let text = home.run(arguments, code);
        assert!(text.contains(words) && home.entries() == 3, "{arguments:?}: {text}");
    }
    assert!(home.run(&["completions", "bash"], 0).contains("nvfp4 mxfp4"));
}

fn interrupt(command: &mut Command, when: impl Fn() -> bool) {
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    eventually("the work to begin", || when().then_some(()));
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn ctrl_c_leaves_no_output_and_cancels_the_servers_job() {
    let (home, server) = (Home::new(), Server::start());
    home.write("m.safetensors", &slow());
    let arguments = ["quantize", "m.safetensors", "-o", "out", "--scheme", "nvfp4"];
    let is_writing = |folder: &Path| folder.join("result/model.safetensors").exists();
    interrupt(&mut home.command(&arguments), || {
        home.0.path().read_dir().unwrap().any(|entry| is_writing(&entry.unwrap().path()))
    });
    let state = || server.read("/jobs")["items"][0]["state"].clone();
    interrupt(home.command(&arguments).args(["--server", &server.url]), || {
        server.read("/jobs")["items"][0]["progress"].as_f64() > Some(0.0)
    });
    assert_eq!((home.entries(), state()), (2, json!("cancelled")));
}

#[test]
fn a_command_that_was_stopped_can_be_run_again_as_it_was() {
    let home = Home::new();
    home.write("m.safetensors", &slow());
    for (output, schemes, signal) in
        [("a", "f16,int4", "INT"), ("b", "f16,int4", "KILL"), ("c", "int4", "KILL")]
    {
        let (folder, count) = (home.0.path().join(output), schemes.split(',').count());
        fs::create_dir(&folder).unwrap();
        let arguments = ["quantize", "m.safetensors", "-o", output, "--scheme", schemes];
        let entries = || folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let mut child = home.command(&arguments).stderr(Stdio::null()).spawn().unwrap();
        eventually("the last result to begin", || {
            let begun = entries().filter(|it| it.join("result").exists() || it.ends_with("f16"));
            (begun.count() == count).then_some(())
        });
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        assert!(!child.wait().unwrap().success());
        home.run(&arguments, 0);
        assert_eq!(entries().count(), count, "{output}");
    }
}

#[test]
fn an_upload_resumes_replaces_what_differs_and_serves_later_jobs() {
    let (home, server) = (Home::new(), Server::start());
    let key = server.backend.keys(&["create"]);
    let (client, remote) = (server.with_key(&key), ["--server", &server.url, "--api-key", &key]);
    let run = |arguments: &[&str]| home.json(&[arguments, &remote].concat());
    let uploads = || server.log().matches("PUT /checkpoints").count();
    let first = run(&["quantize", "my model", "-o", "first"]);
    assert_eq!(first["files"], home.json(&["quantize", "my model", "-o", "local"])["files"]);
    home.assert_holds("first", &first["files"]);
    let second = run(&["quantize", "my model", "-o", "second", "--scheme", "int4"]);
    assert_eq!(uploads(), sharded().len());

    // This looks like an upload that was cut off: one part is right, and one is from another file.
    let jobs = [&first, &second].map(|done| done["job_id"].as_str().unwrap());
    let input =
        client.read(&format!("/jobs/{}", jobs[0]))["checkpoint_id"].as_str().unwrap().to_owned();
    let name = &client.read(&format!("/checkpoints/{input}"))["name"];
    let open = id(&body(client.post("/checkpoints", &json!({"name": name})), 201));
    for (path, bytes) in [sharded()[0].clone(), (sharded()[1].0.clone(), small())] {
        body(
            client
                .request(Method::PUT, &format!("/checkpoints/{open}/files/{path}?part=1"))
                .body(bytes)
                .send()
                .unwrap(),
            200,
        );
    }
    let before = uploads();
    assert_eq!(
        run(&["quantize", "my model", "-o", "resumed", "--no-cache"])["files"],
        first["files"]
    );
    assert_eq!(uploads() - before, sharded().len() - 1);

    assert_eq!(
        field_of_each(&run(&["compare", "--job", jobs[0], "--job", jobs[1]])["rows"], "scheme"),
        ["int8", "int4"]
    );
    run(&["jobs", "download", jobs[1], "-o", "again"]);
    home.assert_holds("again", &second["files"]);
    home.run(&[&["jobs", "delete", jobs[1]], &remote[..]].concat(), 0);
    assert_eq!(field_of_each(&run(&["jobs", "--state", "succeeded"]), "name"), ["my model"; 2]);
    assert!(home.run(&["jobs", "--server", &server.url], 1).contains("QUANTD_API_KEY"));
}

#[test]
fn large_shards_travel_in_parts_and_come_back_cut_as_they_are_here() {
    let (home, server) = (Home::new(), Server::start());
    // Integers are only copied. The period of these divides the size of no part and of no piece.
    let table = |seed: u8| Vec::from_iter((0..251).map(|byte| byte ^ seed)).repeat(140_000);
    let add = |model: Model, seed: u8| {
        model.raw(&format!("table{seed}"), Dtype::U8, &[140_000, 251], table(seed))
    };
    let large = (0..3).fold(Model::default(), add).file();
    home.write("large/model-00001-of-00002.safetensors", &large);
    home.write("large/model-00002-of-00002.safetensors", &small());

    let there = home.json(&["quantize", "large", "-o", "there", "--server", &server.url]);
    home.assert_holds("there", &there["files"]);
    assert_eq!(there["files"], home.json(&["quantize", "large", "-o", "here"])["files"]);
    assert_eq!(there["files"][2]["path"], "model-00003-of-00003.safetensors");
    let index = home.read("there/model.safetensors.index.json");
    let index: Value = serde_json::from_slice(&index).unwrap();
    for seed in 0..3 {
        let name = format!("table{seed}");
        let file = home.read(&format!("there/{}", index["weight_map"][&name].as_str().unwrap()));
        let tensors = SafeTensors::deserialize(&file).unwrap();
        assert!(tensors.tensor(&name).unwrap().data() == table(seed), "{name}");
    }

    let job = server.read(&format!("/jobs/{}", there["job_id"].as_str().unwrap()));
    let input = server.read(&format!("/checkpoints/{}", job["checkpoint_id"].as_str().unwrap()));
    assert_eq!(input["files"][0]["sha256"], sha256(&large));
    home.json(&["quantize", "large", "-o", "again", "--server", &server.url]);
    assert_eq!(server.log().matches("PUT /checkpoints").count(), 5);
}

#[test]
fn a_download_that_does_not_match_its_digest_is_not_kept() {
    let (home, server) =
        (Home::new(), Server::on(crate::support::backend::Backend::embedded(), &[]));
    let job = server.run(&small(), &json!({}));
    // The server would not send changed bytes, so it is the digest that changes.
    let (digest, other) = (job["files"][0]["sha256"].as_str().unwrap(), "0".repeat(64));
    server.backend.execute(format!(
        "UPDATE files SET sha256 = '{other}' WHERE sha256 = '{digest}'; \
         UPDATE tasks SET outcome = replace(outcome, '{digest}', '{other}')"
    ));
    let text = home.run(&["jobs", "download", &id(&job), "-o", "out", "--server", &server.url], 1);
    assert!(text.contains("SHA-256") && home.entries() == 2, "{text}");
}

#[test]
fn several_schemes_are_made_compared_and_published_here_or_on_a_server() {
    let home = Home::new();
    let root = home.0.path().to_str().unwrap();
    let server = Server::with_flags(&["--destination-root", root]);
    for (place, flags) in [("here", &[][..]), ("there", &["--server", &server.url])] {
        let command = |output: &str| {
            [&["quantize", "my model", "--scheme", "int8, fp8", "-o", output], flags]
                .concat()
                .join("\n")
        };
        let json = |output: &str| home.json(&Vec::from_iter(command(output).lines()));
        let (saved, published) = (json(place), json(&format!("file://{root}/{place}-published")));
        assert_eq!(field_of_each(&saved["rows"], "scheme"), ["int8", "fp8"]);
        for (index, scheme) in ["int8", "fp8"].into_iter().enumerate() {
            home.assert_holds(&format!("{place}/{scheme}"), &saved["results"][index]["files"]);
            let folder = home.0.path().join(format!("{place}-published/{scheme}"));
            crate::support::destinations::assert_holds(&folder, &published["results"][index]);
        }
    }
    let table =
        home.run(&["quantize", "m.safetensors", "--scheme", "int8,int4", "-o", "a.safetensors"], 0);
    assert!(
        table.contains("Reduction")
            && home.read("a-int4.safetensors").len() < home.read("a-int8.safetensors").len()
    );
    assert!(
        home.run(&["quantize", "m.safetensors", "--scheme", "int8,", "-o", "b"], 2)
            .contains("comma")
    );
    assert!(
        home.run(&["quantize", "m.safetensors", "--overwrite", "-o", "b"], 1).contains("published")
    );
}
