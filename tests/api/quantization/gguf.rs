//! GGUF through the API: what is planned, refused and compared.

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, tensor};
use crate::support::llama::Llama;
use crate::support::server::Server;

#[test]
fn the_plan_shows_each_type_and_fallback_and_the_result_can_be_inspected_and_compared() {
    let (server, llama) = (Server::start(), Llama::new());
    let options = json!({"scheme": "Q4_K_M", "effort": "fast", "rules": [{"match": "*.ffn_up.*", "scheme": "iq4_xs"}]});
    let plan = body(llama.send(&server, "/plans", &[], &options), 200);
    for (name, scheme, reason, bits) in [
        ("blk.0.attn_q.weight", json!("q4_k"), Value::Null, 4.5),
        ("token_embd.weight", json!("q6_k"), json!("mix"), 6.5625),
        ("blk.0.ffn_down.weight", json!("q8_0"), json!("shape_mismatch"), 8.5),
        ("blk.0.ffn_up.weight", json!("iq4_xs"), json!("rule"), 4.25),
        ("output_norm.weight", Value::Null, json!("one_dimensional"), 32.0),
    ] {
        let fate = tensor(&plan, name);
        assert_eq!(
            json!([fate["scheme"], fate["reason"], fate["bits_per_weight"]]),
            json!([scheme, reason, bits])
        );
    }
    assert_eq!(field_of_each(&plan["warnings"], "code"), ["no_chat_template", "fallback"]);

    let job = body(llama.send(&server, "/jobs?wait=60", &[("LICENSE", b"terms")], &options), 202);
    assert_eq!(field_of_each(&job["files"], "path"), ["model.gguf", "LICENSE", "Modelfile"]);
    assert_eq!(job["files"][0]["bytes"], plan["output_bytes"]);
    let result =
        server.read(&format!("/checkpoints/{}", job["output_checkpoint_id"].as_str().unwrap()));
    assert_eq!(
        json!([result["quantization"], tensor(&result, "token_embd.weight")["scheme"]]),
        json!(["GGUF", "q6_k"])
    );
    let pair =
        json!({"rows": [{"original_id": job["checkpoint_id"], "quantized_id": result["id"]}]});
    let row = &body(server.post("/comparisons?wait=60", &pair), 202)["rows"][0];
    assert!(
        (row["sqnr_db"].as_f64().unwrap() - job["summary"]["sqnr_db"].as_f64().unwrap()).abs()
            < 1e-3
    );

    let again = json!({"checkpoint_id": result["id"], "scheme": "q8_0"});
    assert_problem(server.post("/jobs", &again), 422, "already_quantized", &["GGUF"]);
    let plain = server.run_on(&result["id"], &json!({"scheme": "f16", "format": "gguf"}));
    assert_eq!(tensor(&server.report(&plain), "token_embd.weight")["action"], "dequantized");
}

#[test]
fn what_would_not_run_right_is_refused_on_submit() {
    type Change = fn(&mut Llama);
    let server = Server::start();
    let cases: [(Change, &str, &str); 14] = [
        (|m| m.config["rope_theta"] = "n/a".into(), "unsupported_architecture", "rope_theta"),
        (
            |m| m.config["rope_scaling"] = json!({"type": "yarn", "factor": 2, "beta_fast": 16}),
            "unsupported_architecture",
            "beta_fast",
        ),
        (|m| m.tokenizer["model"]["vocab"]["b"] = "one".into(), "invalid_json", "vocab"),
        (
            |m| m.tokenizer["added_tokens"] = json!([{"id": 5, "content": "ab"}]),
            "unsupported_tokenizer",
            "two ids",
        ),
        (|m| m.config["model_type"] = "phi3".into(), "unsupported_architecture", "phi3"),
        (|m| m.config["hidden_act"] = "relu".into(), "unsupported_architecture", "hidden_act"),
        (
            |m| m.config["rope_scaling"] = json!({"type": "longrope"}),
            "unsupported_architecture",
            "longrope",
        ),
        (
            |m| m.tensors.push(("score.weight".into(), vec![2, 256])),
            "unsupported_architecture",
            "score.weight",
        ),
        (|m| m.config["tie_word_embeddings"] = false.into(), "missing_tensors", "lm_head.weight"),
        (|m| m.config["num_hidden_layers"] = 2.into(), "missing_tensors", "layers.1"),
        (|m| m.config["vocab_size"] = 9.into(), "shape_mismatch", "embed_tokens"),
        (
            |m| m.tokenizer["added_tokens"] = json!([{"id": 8, "content": "<new>"}]),
            "unsupported_tokenizer",
            "<new>",
        ),
        (|m| m.tokenizer = json!({}), "unsupported_tokenizer", "tokenizer.model"),
        (
            |m| m.tokenizer["pre_tokenizer"]["type"] = "Whitespace".into(),
            "unsupported_tokenizer",
            "tokenizer_pre",
        ),
    ];
    for (change, code, word) in cases {
        let mut llama = Llama::new();
        change(&mut llama);
        assert_problem(
            llama.send(&server, "/jobs", &[], &json!({"scheme": "q8_0"})),
            422,
            code,
            &[word],
        );
        let overridden = llama.send(
            &server,
            "/plans",
            &[],
            &json!({"scheme": "q8_0", "tokenizer_pre": "falcon"}),
        );
        assert_eq!(body(overridden, 200)["runnable"], word == "tokenizer_pre");
    }
    let foreign = [
        &1u32.to_le_bytes()[..],
        &1u32.to_le_bytes(),
        b"w",
        &[1, 0, 0, 0, 1, 0, 0, 0],
        &1f32.to_le_bytes(),
    ]
    .concat();
    for (extra, options, code, word) in [
        (
            &[("imatrix.dat", &foreign[..])][..],
            json!({"scheme": "q4_0"}),
            "invalid_imatrix",
            "another model",
        ),
        (
            &[("imatrix.dat", &foreign[..9])],
            json!({"scheme": "q4_0"}),
            "invalid_imatrix",
            "damaged",
        ),
        (&[], json!({"scheme": "q4_k_m", "strict": true}), "strict_fallback", "ffn_down"),
        (&[], json!({"scheme": "int4", "format": "gguf"}), "invalid_option", "q4_k_m"),
        (&[], json!({"scheme": "q4_0", "format": "safetensors"}), "invalid_option", "format=gguf"),
    ] {
        assert_problem(Llama::new().send(&server, "/jobs", extra, &options), 422, code, &[word]);
    }
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn a_gguf_file_cut_anywhere_is_called_truncated() {
    let server = Server::start();
    let job = body(
        Llama::new().send(
            &server,
            "/jobs?wait=60",
            &[],
            &json!({"scheme": "q8_0", "effort": "fast"}),
        ),
        202,
    );
    let file = server.weights(&job);
    for length in [5, 23, 100, 900, file.len() / 2, file.len() - 1] {
        assert_problem(
            server.post_form("/checkpoints", &[("m.gguf", &file[..length])], &json!({})),
            422,
            "truncated_file",
            &[],
        );
    }
}

#[test]
fn a_stored_head_is_kept_and_a_shortened_context_is_warned_of() {
    let mut llama = Llama::new();
    llama.tensors.push(("lm_head.weight".into(), vec![8, 256]));
    (llama.config["model_type"], llama.config["sliding_window"]) = ("mistral".into(), 32.into());
    let plan = body(llama.send(&Server::start(), "/plans", &[], &json!({"scheme": "q8_0"})), 200);
    assert_eq!(tensor(&plan, "output.weight")["scheme"], "q8_0");
    assert!(field_of_each(&plan["warnings"], "code").contains(&"context_shortened"));
}
