//! `destination`, with directories. The Python tests have S3, the Hub and Ollama.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::destinations::{MANIFEST, assert_holds, names, serve, state};
use crate::support::files::small;
use crate::support::process::eventually;
use crate::support::server::Server;
use crate::support::tiny::{Tiny, merged, prose};

#[test]
fn a_result_is_published_with_a_card_in_which_users_text_stays_text() {
    let ((root, server), mut model) = (serve(&[]), Tiny::new("qwen2"));
    let original = "\u{feff}---\r\nlicense: mit\r\nbase_model:\r\n- their/parent\r\n---\r\n# Theirs\r\nBe kind.\r\n";
    model.0.extend([("README.md", original.into()), ("LICENSE", "terms".into())]);
    let (place, secret) = (root.path().join("team/bot"), prose("private", 8));
    let request = json!({"scheme": "q8_0", "evaluation_text": secret, "destination": place, "base_model": "org/bot",
        "name": "<img src=x> [a](b)\n---", "rules": [{"match": "{*ffn_up*,|<b>}", "scheme": "keep"}]});
    let job = succeeded(body(model.send(&server, "/jobs?wait=300", &request), 202));
    assert_eq!(state(&job), "published", "{job}");
    assert_eq!(server.read(&format!("/jobs/{}/verdict", id(&job)))["passed"], true);
    assert_eq!(names(&place), ["LICENSE", "Modelfile", "README.md", "model.gguf", MANIFEST]);
    assert_holds(&place, &job);

    let card = fs::read_to_string(place.join("README.md")).unwrap();
    let metadata = "---\nlicense: mit\nbase_model: org/bot\nbase_model_relation: quantized\nlibrary_name: gguf\n";
    assert!(card.starts_with(metadata) && card.ends_with("# Theirs\nBe kind.\n"), "{card}");
    for wanted in [
        "| scheme | q8_0 |",
        "| KL divergence | 0.",
        "| Output size |",
        "    llama-server --model model.gguf\n",
        "&lt;img",
    ] {
        assert!(card.contains(wanted), "no {wanted} in {card}");
    }
    for unwanted in ["<img", "<b>", "[a]", "private", root.path().to_str().unwrap()] {
        assert!(!card.contains(unwanted), "{unwanted} in {card}");
    }
}

#[test]
fn nothing_is_replaced_unasked() {
    let (root, server) = serve(&[]);
    let place = root.path().join("model");
    let publish =
        |options: Value| server.run(&small(), &merged(json!({"destination": place}), options));
    let first = publish(json!({}));
    assert_eq!(state(&publish(json!({}))), "published", "it is there already");
    fs::write(place.join("model.safetensors"), vec![0; server.weights(&first).len()]).unwrap();
    assert_eq!(
        state(&publish(json!({}))),
        "failed",
        "a manifest does not vouch for the files beside it"
    );
    assert_holds(&place, &publish(json!({"overwrite": true})));

    let refused = publish(json!({"scheme": "int4"}));
    assert_eq!((state(&refused), &refused["publications"][0]["attempts"]), ("failed", &json!(1)));
    let verdict = server.get(&format!("/jobs/{}/verdict", id(&refused)));
    assert_problem(verdict, 422, "not_published", &["already holds", "model.safetensors"]);
    assert_holds(&place, &first);

    fs::write(place.join("notes.txt"), "mine").unwrap();
    let old =
        "config.json vocab.txt merges.txt a.tiktoken model.ckpt tf_model.h5 model.onnx OLD.GGUF";
    old.split(' ').for_each(|name| fs::write(place.join(name), "old").unwrap());
    assert_holds(&place, &publish(json!({"format": "burnpack", "overwrite": true})));
    assert_eq!(names(&place), ["README.md", "model.bpk", "notes.txt", MANIFEST]);
}

#[test]
fn a_job_that_misses_its_limits_or_is_cancelled_is_not_published() {
    let (root, mut server) = serve(&[]);
    let request = json!({"destination": root.path().join("a"), "limits": {"max_bytes": 1}});
    let missed = server.run(&small(), &request);
    assert_eq!(state(&missed), "skipped");
    assert!(missed["publications"][0]["error"].as_str().unwrap().contains("max_bytes"));

    server.crash_and_restart(&[
        "--destination-root",
        root.path().to_str().unwrap(),
        "--workers",
        "0",
    ]);
    let [cancelled, later] = ["b", "c"]
        .map(|name| server.submit(&small(), &json!({"destination": root.path().join(name)})));
    assert_eq!(state(&server.read(&cancelled)), "pending");
    assert_eq!(
        state(&body(server.post(&format!("{cancelled}/cancel"), &json!({})), 200)),
        "skipped"
    );

    // The operator's settings count as they are when the result is ready.
    server.crash_and_restart(&[]);
    assert!(
        server.wait(&later)["publications"][0]["error"]
            .as_str()
            .unwrap()
            .contains("--destination-root")
    );
    assert!(names(root.path()).is_empty());
}

#[test]
fn each_tenant_publishes_only_where_the_operator_allows() {
    let (home, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let [ours, common] = ["ours", "common"].map(|name| home.path().join(name));
    [&ours, &common].map(fs::create_dir).into_iter().for_each(Result::unwrap);
    symlink(outside.path(), common.join("link")).unwrap();
    let roots =
        format!("Owner={},{},owner=hf://org,s3://bucket/a", ours.display(), common.display());
    let server = Server::with_flags(&[
        "--destination-root",
        &roots,
        "--ollama-url",
        "owner=http://127.0.0.1:1",
    ]);
    let (owner, other) = (server.tenant("owner"), server.tenant("other"));
    assert_eq!(state(&owner.run(&small(), &json!({"destination": ours.join("m")}))), "published");

    let elsewhere =
        [ours.join("n"), home.path().join("common2")].map(|path| path.display().to_string());
    for destination in [&elsewhere[0], &elsewhere[1], "hf://org/m", "s3://bucket/ab", "ollama://m"]
    {
        let answer =
            other.post_form("/jobs", &[("m", &small())], &json!({"destination": destination}));
        assert_problem(answer, 422, "destination_not_allowed", &["is not allowed"]);
    }
    for (request, code, cause) in [
        (json!({"destination": "hf://org/m"}), "destination_not_allowed", "--hf-write-token"),
        (json!({"destination": "ollama://m"}), "invalid_option", "format=gguf"),
        (json!({"destination": common.join("../x")}), "invalid_option", ".."),
        (
            json!({"destination": format!("{0}/a/b,{0}/a", common.display())}),
            "invalid_option",
            "overlaps",
        ),
        (json!({"overwrite": true}), "invalid_option", "has a `destination`"),
    ] {
        assert_problem(owner.post_form("/jobs", &[("m", &small())], &request), 422, code, &[cause]);
    }
    let escaping = other.run(&small(), &json!({"destination": common.join("link/m")}));
    assert_eq!(state(&escaping), "failed");
    assert!(names(outside.path()).is_empty());
}

#[test]
fn each_result_of_a_batch_gets_a_place_of_its_own() {
    let (root, server) = serve(&[]);
    let place = |name: &str| root.path().join(name).display().to_string();
    let jobs = json!([{}, {"scheme": "int4"}, {"scheme": "fp8", "destination": place("own")}]);
    let request = json!({"destination": format!("{}, {}", place("a"), place("b")), "jobs": jobs});
    let batch = body(server.post_form("/batches?wait=300", &[("m", &small())], &request), 202);
    assert_eq!(batch["passed"], true, "{batch}");
    assert_eq!(
        field_of_each(&batch["jobs"][1]["publications"], "destination"),
        [place("a/int4"), place("b/int4")]
    );
    for (name, job) in [("a/int8", 0), ("b/int8", 0), ("a/int4", 1), ("b/int4", 1), ("own", 2)] {
        assert_holds(Path::new(&place(name)), &batch["jobs"][job]);
    }
    assert_eq!(names(&root.path().join("a")), ["int4", "int8"]);
}

#[test]
fn a_directory_takes_one_result_at_a_time_and_its_job_stays_until_that_ends() {
    let (root, server) = serve(&[]);
    let place = root.path().join("model");
    fs::create_dir(&place).unwrap();
    let held = fs::File::open(&place).unwrap();
    held.lock().unwrap();
    let [cancelled, queued] = ["int8", "int4"].map(|scheme| {
        let path = server.submit(&small(), &json!({"scheme": scheme, "destination": place}));
        eventually("the job to end", || {
            server.read(&path)["finished_at"].is_string().then_some(())
        });
        path
    });
    let error = || server.read(&cancelled)["publications"][0]["error"].as_str().map(str::to_owned);
    assert!(eventually("an attempt to fail", error).contains("another result"));
    assert_eq!(state(&server.read(&queued)), "pending");
    assert_problem(server.delete(&cancelled), 409, "job_not_finished", &["being published"]);
    assert_problem(
        server.get(&format!("{cancelled}/verdict")),
        409,
        "job_not_finished",
        &["another result"],
    );

    server.post(&format!("{cancelled}/cancel"), &json!({}));
    assert_eq!(state(&server.wait(&cancelled)), "skipped");
    drop(held);
    assert_holds(&place, &server.wait(&queued));
    assert_eq!(server.delete(&cancelled).status(), 204);
}

#[test]
fn an_overwrite_that_fails_leaves_the_old_model() {
    let (root, server) = serve(&[]);
    let (place, outside) = (root.path().join("model"), root.path().join("outside"));
    let old = server.run(&small(), &json!({"destination": place}));
    let overwrite = json!({"destination": place, "overwrite": true, "scheme": "int4"});
    fs::create_dir(&outside).unwrap();
    fs::create_dir(place.join("config.json")).unwrap();
    symlink(&outside, place.join("legal")).unwrap();
    for (blocked, cause) in [("config.json", "is a folder"), ("legal/LICENSE", "a link")] {
        let job =
            server.run_folder(&[("model.safetensors", &small()), (blocked, b"{}")], &overwrite);
        assert_eq!(state(&job), "failed");
        assert!(job["publications"][0]["error"].as_str().unwrap().contains(cause), "{job}");
        assert_holds(&place, &old);
    }
    assert_eq!(names(&place), ["README.md", "config.json", "legal", "model.safetensors", MANIFEST]);
    assert!(names(&outside).is_empty());
}

#[test]
fn an_overwrite_that_was_killed_still_knows_the_old_models_files() {
    let (root, server) = serve(&[]);
    let place = root.path().join("model");
    fs::create_dir(&place).unwrap();
    for (name, content) in [
        ("quantd-replacing.json", r#"["NOTICE", "../outside"]"#),
        (".quantd-unfinished-a", "staged"),
        ("NOTICE", "old"),
        ("../outside", "mine"),
    ] {
        fs::write(place.join(name), content).unwrap();
    }
    assert_holds(&place, &server.run(&small(), &json!({"destination": place, "overwrite": true})));
    assert_eq!(names(&place), ["README.md", "model.safetensors", MANIFEST]);
    assert_eq!(names(root.path()), ["model", "outside"]);
}

#[test]
fn a_server_that_hangs_holds_up_only_what_is_sent_to_it() {
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let (root, server) =
        serve(&["--ollama-url", &format!("http://{}", hung.local_addr().unwrap())]);
    let jobs = ["q8_0", "q5_0", "q5_1", "q4_0", "q4_1"].map(|scheme| json!({"scheme": scheme}));
    let request = json!({"destination": "ollama://bot", "effort": "fast", "jobs": jobs});
    body(Tiny::new("qwen2").send(&server, "/batches", &request), 202);
    let _connections = Vec::from_iter(hung.incoming().take(4));
    let place = root.path().join("model");
    assert_holds(&place, &server.run(&small(), &json!({"destination": place})));
}

#[test]
fn a_damaged_result_does_not_replace_a_whole_one() {
    let (root, server) = serve(&[]);
    let (place, checkpoint) = (root.path().join("model"), json!(server.upload(&small())));
    let old = server.run_on(&checkpoint, &json!({"destination": place}));
    let new = json!({"scheme": "int4", "cache": true});
    server.backend.flip(&server.weights(&server.run_on(&checkpoint, &new)), 100);
    let job =
        server.run_on(&checkpoint, &merged(new, json!({"destination": place, "overwrite": true})));
    assert_eq!(state(&job), "failed", "{job}");
    assert_holds(&place, &old);
    assert_eq!(names(&place), ["README.md", "model.safetensors", MANIFEST]);
}
