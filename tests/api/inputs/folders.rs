//! Models as folders and archives, and folders that servers load.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, tensor};
use crate::support::files::{Model, small};
use crate::support::folders::{Folder, LAYER, borrowed, config, sharded, tar_of};
use crate::support::server::Server;

fn with(mut folder: Folder, path: &str, bytes: &[u8]) -> Folder {
    folder.retain(|(existing, _)| existing != path);
    folder.extend((!bytes.is_empty()).then(|| (path.to_owned(), bytes.to_vec())));
    folder
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zip_of(folder: &Folder) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (path, bytes) in folder {
        writer.start_file(path, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn int4() -> Value {
    json!({"scheme": "int4", "format": "compressed-tensors"})
}

#[test]
fn a_config_in_utf16_is_read_and_one_in_another_encoding_is_refused() {
    let server = Server::start();
    let job = server.run_folder(&borrowed(&sharded()), &int4());
    let marked = format!("\u{feff}{}", String::from_utf8(config("llama")).unwrap());
    for byte_order in [u16::to_le_bytes, u16::to_be_bytes] {
        let saved: Vec<_> = marked.encode_utf16().flat_map(byte_order).collect();
        let folder = with(sharded(), "config.json", &saved);
        assert_eq!(server.run_folder(&borrowed(&folder), &int4())["files"], job["files"]);
    }
    let latin = with(sharded(), "config.json", b"{\"name\": \"mod\xe8le\"}");
    let response = server.post_form("/jobs", &borrowed(&latin), &int4());
    assert_problem(response, 422, "invalid_json", &["config.json", "save it as UTF-8"]);
}

#[test]
fn fields_archives_and_untidy_folders_give_the_same_result() {
    let server = Server::start();
    let job = server.run_folder(&borrowed(&sharded()), &int4());
    let windows_config =
        format!("\u{feff}{}", String::from_utf8(config("llama")).unwrap().replace('\n', "\r\n"));
    let mut untidy =
        with(with(sharded(), "config.json", &[]), "Config.JSON", windows_config.as_bytes());
    untidy.extend(
        ["consolidated.safetensors", "onnx/model.onnx", "__MACOSX/._a.safetensors", ".git/HEAD"]
            .map(|path| (path.into(), small())),
    );
    for archive in [tar_of(&sharded()), gzip(&tar_of(&untidy)), zip_of(&untidy)] {
        assert_eq!(server.run(&archive, &int4())["files"], job["files"]);
    }
    let warnings = server.run_folder(&borrowed(&untidy), &int4())["warnings"].to_string();
    assert!(
        warnings.contains("ignored_files") && warnings.contains("consolidated.safetensors"),
        "{warnings}"
    );

    let archive = server.get(&format!("/jobs/{}/archive", id(&job))).bytes().unwrap();
    let mut unpacked = BTreeMap::new();
    for entry in tar::Archive::new(&archive[..]).entries().unwrap() {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        unpacked.insert(entry.path().unwrap().to_str().unwrap().to_owned(), bytes);
    }
    let paths = field_of_each(&job["files"], "path");
    assert_eq!(
        unpacked,
        paths.iter().map(|&path| (path.to_owned(), server.download(&job, path))).collect()
    );
    let index: Value = serde_json::from_slice(&unpacked["model.safetensors.index.json"]).unwrap();
    assert_eq!(
        index["weight_map"][format!("{LAYER}.self_attn.q_proj.weight_packed")],
        "model-00002-of-00002.safetensors"
    );
}

#[test]
fn a_sharded_result_in_our_format_dequantizes_to_a_folder_again() {
    let server = Server::start();
    let job = server.run_folder(&borrowed(&sharded()), &json!({}));
    assert!(field_of_each(&job["warnings"], "code").contains(&"compressed_tensors_available"));
    let plain = server.run_on(&job["output_checkpoint_id"], &json!({"scheme": "bf16"}));
    assert_eq!(field_of_each(&server.report(&plain)["tensors"], "action"), ["dequantized"; 4]);
    assert_eq!(server.download(&plain, "config.json"), config("llama"));
}

#[test]
fn a_folder_that_is_incomplete_or_would_load_wrong_is_refused() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    let lora = Model::default().random("q_proj.lora_A.weight", &[8, 64]).file();
    let gptq = json!({"quantization_config": {"quant_method": "gptq"}}).to_string();
    let experts =
        Model::default().random("model.layers.0.mlp.experts.gate_up_proj", &[2, 64, 64]).file();
    let cases: [(Folder, &str, &[&str]); 11] = [
        (
            with(with(sharded(), "a.safetensors", &[]), "b.safetensors", &[]),
            "missing_shards",
            &["a.safetensors", "b.safetensors"],
        ),
        (
            vec![("m-00002-of-00003.safetensors".into(), small())],
            "missing_shards",
            &["m-00001-of-00003", "m-00003-of-00003"],
        ),
        (with(sharded(), "a.safetensors", &small()), "index_mismatch", &["k_proj"]),
        (with(sharded(), "tokenizer.json", pointer), "git_lfs_pointer", &["tokenizer.json"]),
        (with(sharded(), "config.json", b"{\"a\": }"), "invalid_json", &["config.json", "line 1"]),
        (with(sharded(), "config.json", &[]), "missing_config", &["format=safetensors"]),
        (
            with(sharded(), "config.json", &config("gpt2")),
            "unsupported_architecture",
            &["Conv1D", "format=safetensors"],
        ),
        (with(sharded(), "config.json", gptq.as_bytes()), "already_quantized", &["gptq"]),
        (vec![("adapter_model.safetensors".into(), lora)], "adapter_only", &["merge"]),
        (
            vec![("config.json".into(), config("gpt_oss")), ("m.safetensors".into(), experts)],
            "unsupported_architecture",
            &["experts"],
        ),
        (
            vec![("a.safetensors".into(), small()), ("b.safetensors".into(), small())],
            "duplicate_tensor",
            &["one copy"],
        ),
    ];
    let server = Server::start();
    for (folder, code, words) in cases {
        assert_problem(server.post_form("/jobs", &borrowed(&folder), &int4()), 422, code, words);
    }
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn damaged_and_hostile_archives_are_refused() {
    let (tar, zip) = (tar_of(&sharded()), zip_of(&sharded()));
    let mut flipped = zip.clone();
    flipped[1000] ^= 1;
    let special = |kind, size| {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_entry_type(kind);
        header.set_size(size);
        builder.append_data(&mut header, "name", std::io::repeat(b'a').take(size)).unwrap();
        builder.into_inner().unwrap()
    };
    let cases = [
        (tar[..3000].to_vec(), 422, "truncated_file"),
        (tar[..tar.len() - 1024].to_vec(), 422, "truncated_file"),
        (gzip(&tar)[..900].to_vec(), 422, "truncated_file"),
        (zip[..zip.len() - 30].to_vec(), 422, "truncated_file"),
        (flipped, 422, "invalid_archive"),
        (gzip(&small()), 422, "invalid_archive"),
        (special(tar::EntryType::Symlink, 0), 422, "invalid_archive"),
        (gzip(&special(tar::EntryType::GNULongName, 2 << 20)), 422, "invalid_archive"),
        (zip_of(&with(sharded(), "../outside", b"x")), 422, "invalid_path"),
        (zip_of(&with(sharded(), "bomb", &vec![0; 2 << 20])), 413, "too_large"),
    ];
    let server = Server::with_flags(&["--max-upload-bytes", "1000000"]);
    for (archive, status, code) in cases {
        assert_problem(
            server.post_form("/checkpoints", &[("m", &archive)], &json!({})),
            status,
            code,
            &[],
        );
    }
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn the_group_size_survives_the_split_among_gpus() {
    let server = Server::start();
    let plan = |extra: Value| {
        let mut options = int4();
        options.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        body(server.post_form("/plans", &borrowed(&sharded()), &options), 200)
    };
    for (gpus, group, allowed) in
        [(1, 128, json!([1])), (2, 64, json!([1, 2])), (4, 32, json!([1, 2, 4]))]
    {
        let plan = plan(json!({"tensor_parallel": gpus}));
        assert_eq!(
            tensor(&plan, &format!("{LAYER}.self_attn.q_proj.weight"))["block"],
            json!([1, group])
        );
        assert_eq!(
            (&plan["tensor_parallel_sizes"], &tensor(&plan, "model.embed_tokens.weight")["reason"]),
            (&allowed, &json!("embedding"))
        );
    }
    let blocked = plan(
        json!({"tensor_parallel": 2, "group_size": 128, "rules": [{"match": "*k_proj*", "scheme": "fp8"}]}),
    );
    assert_eq!(
        field_of_each(&blocked["blockers"], "code"),
        ["indivisible_shape", "mixed_siblings"]
    );
    assert!(blocked["blockers"][0]["message"].as_str().unwrap().contains("[64, 32, 16]"));
    assert_eq!(blocked["blockers"][0]["tensors"], json!([format!("{LAYER}.mlp.down_proj.weight")]));
    assert!(
        plan(json!({"tensor_parallel": 3}))["blockers"][0]["message"]
            .as_str()
            .unwrap()
            .contains("attention heads")
    );
}

#[test]
fn a_compressed_tensors_result_decodes_to_the_error_that_was_reported() {
    let server = Server::start();
    for (scheme, symmetric) in [
        ("int8", false),
        ("int4", false),
        ("int2", false),
        ("int3", false),
        ("int5", false),
        ("int6", true),
        ("fp8", true),
        ("fp8_block", true),
        ("nvfp4", true),
        ("mxfp4", true),
        ("mxfp8", true),
    ] {
        let job = server.run_folder(
            &borrowed(&sharded()),
            &json!({"scheme": scheme, "symmetric": symmetric, "format": "compressed_tensors"}),
        );
        let pair = json!({"rows": [{"original_id": job["checkpoint_id"], "quantized_id": job["output_checkpoint_id"]}]});
        let row = &body(server.post("/comparisons?wait=60", &pair), 202)["rows"][0];
        assert!(
            (row["sqnr_db"].as_f64().unwrap() - job["summary"]["sqnr_db"].as_f64().unwrap()).abs()
                < 1e-4,
            "{scheme}"
        );
    }
}

#[test]
fn smaller_shards_hold_the_same_weights() {
    let (server, names) = (Server::start(), ["a.weight", "b.weight", "c.weight"]);
    let file =
        names.iter().fold(Model::default(), |model, name| model.random(name, &[500, 1024])).file();
    let whole = server.run(&file, &json!({"effort": "fast"}));
    let cut = server.run(&file, &json!({"effort": "fast", "max_shard_bytes": 1 << 20}));
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    assert_eq!(
        field_of_each(&cut["files"], "path"),
        [shards[0], shards[1], "model.safetensors.index.json"]
    );
    let pair = json!({"original_id": whole["output_checkpoint_id"], "quantized_id": cut["output_checkpoint_id"]});
    let comparison = body(server.post("/comparisons?wait=60", &json!({"rows": [pair]})), 202);
    assert_eq!(comparison["rows"][0]["max_abs_error"], 0.0);
}
