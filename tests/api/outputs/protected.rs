//! What publishing never touches, and what never leaves: inputs, the server's data, other tenants'
//! models, and the files that only lie beside a model.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::support::backend::quantd;
use crate::support::client::{Client, assert_problem, body, field_of_each, id, succeeded};
use crate::support::destinations::{assert_holds, names, serve, state};
use crate::support::files::{Model, small};
use crate::support::process::Process;
use crate::support::requests::submit;
use crate::support::server::Server;

fn write(path: impl AsRef<Path>, bytes: &[u8]) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_result_holds_the_model_and_nothing_else_from_its_folder() {
    let config =
        json!({"auto_map": {"AutoModel": "org/name--network.Net"}, "train_file": "train.py"});
    let (config, weights) = (config.to_string(), small());
    let model: [(&str, &[u8]); 13] = [
        ("1_Pooling/config.json", b"{}"),
        ("LICENSE.md", b"terms"),
        ("README.md", b"![a](./figures/loss%20curve.png) <img src='logo.svg'> See train.jsonl."),
        ("additional_chat_templates/tools.jinja", b"x"),
        ("blocks.py", b"np.load(here / 'filters.npz'); load_dotenv('.env'); self.train()"),
        ("config.json", config.as_bytes()),
        ("dataset_statistics.json", b"{}"),
        ("figures/loss curve.png", b"x"),
        ("filters.npz", b"x"),
        ("logo.svg", b"x"),
        ("model.safetensors", &weights),
        ("network.py", b"from .blocks import train"),
        ("tokenizer.model.v3", b"x"),
    ];
    let others = ".env .huggingface/token .ipynb_checkpoints/config.json 1_Pooling/data.csv \
                  data/vocab.txt figures/draft.png config.yaml readme.csv data/license_plates.txt \
                  license.key db_config.json id_rsa tokens.txt notes.txt train.ipynb \
                  train.json train.jsonl train.py training_config.json";
    let mut files = model.to_vec();
    files.extend(others.split(' ').map(|path| (path, &b"private"[..])));
    let job = Server::start().run_folder(&files, &json!({}));
    let mut found = field_of_each(&job["files"], "path");
    found.sort_unstable();
    assert_eq!(found, model.map(|(path, _)| path));
    assert!(field_of_each(&job["warnings"], "code").contains(&"ignored_files"));
}

#[test]
fn a_jobs_own_input_is_no_destination_under_any_spelling() {
    let root = TempDir::new().unwrap();
    let path = |relative: &str| format!("{}/{relative}", root.path().display());
    write(path("bot/model.safetensors"), &small());
    write(path("blobs/abc"), &small());
    write(path("run/checkpoint-5/model.safetensors"), &small());
    write(path("lora/adapter_config.json"), br#"{"peft_type": "LORA", "r": 2, "lora_alpha": 2}"#);
    write(
        path("lora/adapter_model.safetensors"),
        &Model::default().random("a.lora_A.weight", &[2, 8]).file(),
    );
    fs::create_dir(path("snapshot")).unwrap();
    symlink(path("blobs/abc"), path("snapshot/model.safetensors")).unwrap();
    symlink(path("bot"), path("latest")).unwrap();
    let server = Server::with_flags(&["--source-root", &path(""), "--destination-root", &path("")]);
    let fetched = succeeded(body(submit(&server, &path("bot")), 202));
    for (mut request, destination) in [
        (json!({"source": path("bot")}), "bot"),
        (json!({"source": path("bot")}), "latest/"),
        (json!({"source": path("latest/model.safetensors")}), "bot"),
        (json!({"source": path("snapshot")}), "blobs"),
        (json!({"source": path("snapshot/model.safetensors")}), "snapshot"),
        (json!({"source": path("run")}), "run/checkpoint-5"),
        (json!({"source": path("bot"), "adapter_source": path("lora")}), "lora"),
        (json!({"checkpoint_id": fetched["checkpoint_id"]}), "bot"),
    ] {
        (request["destination"], request["overwrite"]) = (json!(path(destination)), json!(true));
        assert_problem(server.post("/jobs", &request), 422, "invalid_option", &["own model"]);
    }
    // A folder within the model's holds none of its files, the second time either.
    let within = json!({"source": path("bot"), "destination": path("bot/int8"), "overwrite": true});
    for _ in 0..2 {
        assert_eq!(state(&body(server.post("/jobs?wait=60", &within), 202)), "published");
    }

    let mut command = server.backend.command(&["quantize", &path("latest"), "--overwrite", "-o"]);
    let refused = command.arg(format!("file://{}", path("bot"))).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("own model"), "{refused:?}");
    assert_eq!(fs::read(path("bot/model.safetensors")).unwrap(), small());
}

#[test]
fn the_data_directory_is_neither_a_source_nor_a_destination() {
    let root = TempDir::new().unwrap();
    let path = |relative: &str| format!("{}/{relative}", root.path().display());
    symlink(path("srv/data"), path("link")).unwrap();
    let mut command = quantd();
    command.args(["serve", "--listen", "127.0.0.1:0", "--data-dir", &path("srv/data")]);
    command.args(["--source-root", &path(""), "--destination-root", &path("")]);
    let process = Process::start(&mut command);
    let client = Client::new(&process.url);
    client.upload(&small());
    let blob = format!("srv/data/blobs/{}", names(Path::new(&path("srv/data/blobs")))[0]);
    fs::create_dir(path("bait")).unwrap();
    symlink(path(&blob), path("bait/model.safetensors")).unwrap();
    for source in [&blob, "srv/data/absent", "link/blobs", "srv", "bait"] {
        let answer = client.post("/jobs", &json!({"source": path(source)}));
        assert_problem(answer, 422, "source_not_allowed", &["its own data"]);
    }
    for destination in ["srv/data/blobs", "srv/data/new/model", "link/new", "srv"] {
        let request = json!({"destination": path(destination)});
        let answer = client.post_form("/jobs", &[("m", &small())], &request);
        assert_problem(answer, 422, "destination_not_allowed", &["its own data"]);
    }
}

#[test]
fn a_tenant_cannot_replace_what_another_has_published() {
    let (root, server) = serve(&[]);
    let (place, link) = (root.path().join("shared/bot"), root.path().join("link"));
    let (owner, other) = (server.tenant("owner"), server.tenant("other"));
    let job = owner.run(&small(), &json!({"destination": place}));
    assert_eq!(owner.delete(&format!("/jobs/{}", id(&job))).status(), 204);
    symlink(&place, &link).unwrap();
    let replace = |place: &Path| json!({"destination": place, "overwrite": true, "scheme": "int4"});
    for spelled in [&place, &link, place.parent().unwrap()] {
        let refused = other.run(&small(), &replace(spelled));
        assert!(
            refused["publications"][0]["error"].to_string().contains("another tenant"),
            "{refused}"
        );
    }
    assert_holds(&place, &job);
    assert_eq!(
        state(&other.run(&small(), &replace(&root.path().join("shared/bot2")))),
        "published"
    );
    assert_holds(&place, &owner.run(&small(), &replace(&place)));

    // A place that has been emptied is anyone's.
    fs::remove_dir_all(&place).unwrap();
    assert_holds(&place, &other.run(&small(), &replace(&place)));
}

#[test]
fn a_source_can_be_bound_to_a_tenant() {
    let home = TempDir::new().unwrap();
    let [own, common] = ["own", "common"].map(|name| format!("{}/{name}", home.path().display()));
    for root in [&own, &common] {
        write(format!("{root}/model.safetensors"), &small());
    }
    let server = Server::with_flags(&["--source-root", &format!("owner={own},{common}")]);
    let (owner, other) = (server.tenant("owner"), server.tenant("other"));
    for (client, source) in [(&owner, &own), (&owner, &common), (&other, &common)] {
        succeeded(body(client.post("/jobs?wait=60", &json!({"source": source})), 202));
    }
    assert_problem(other.post("/jobs", &json!({"source": own})), 422, "source_not_allowed", &[]);
}
