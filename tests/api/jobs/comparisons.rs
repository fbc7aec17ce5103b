//! Tables of sizes and errors.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, id, succeeded};
use crate::support::files::{Model, gaussian, small, with_header};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, divergence, prose};

fn compare(server: &Server, rows: Value) -> Value {
    succeeded(body(server.post("/comparisons?wait=60", &json!({"rows": rows})), 202))
}

/// A valid file of exactly this size.
fn of_size(bytes: usize) -> Vec<u8> {
    let data = bytes - 208;
    with_header(
        &format!(
            "{:200}",
            format!(r#"{{"w":{{"dtype":"U8","shape":[{data}],"data_offsets":[0,{data}]}}}}"#)
        ),
        data,
    )
}

#[test]
fn reduction_is_exact_and_a_missing_side_is_not_available() {
    let server = Server::start();
    let (large, smaller) = (server.upload(&of_size(1_000_000)), server.upload(&of_size(250_900)));
    let comparison = compare(
        &server,
        json!([
            {"name": "=DQN", "original_id": large, "quantized_id": smaller, "max_bytes": 250_900},
            {"name": "PPO", "original_id": large, "max_bytes": 1},
            {"name": "TFT", "quantized_id": smaller},
        ]),
    );
    let figures = |row: &Value| {
        json!([
            row["original_bytes"],
            row["quantized_bytes"],
            row["reduction_percent"],
            row["passed"]
        ])
    };
    let rows: Vec<_> = comparison["rows"]
        .as_array()
        .unwrap()
        .iter()
        .chain([&comparison["totals"]])
        .map(figures)
        .collect();
    assert_eq!(
        json!(rows),
        json!([
            [1_000_000, 250_900, 74.91, true],
            [1_000_000, null, null, false],
            [null, 250_900, null, null],
            [1_000_000, 250_900, 74.91, false]
        ])
    );

    let render = |format| {
        server.get(&format!("/comparisons/{}?format={format}", id(&comparison))).text().unwrap()
    };
    let text = render("text");
    let words = |line: usize| {
        text.lines().nth(line).unwrap().split_whitespace().take(11).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(words(1), "=DQN 1.00 MB 250.90 kB 74.9% N/A N/A 250.90 kB PASS");
    assert!(words(2).starts_with("PPO 1.00 MB N/A N/A") && words(4).starts_with("Total"), "{text}");
    assert!(render("markdown").contains("| PPO | 1.00 MB | N/A | N/A |"));
    assert!(render("csv").contains("\n'=DQN,1000000,250900,74.91,"));
    assert_eq!(server.delete(&format!("/comparisons/{}", id(&comparison))).status(), 204);
}

#[test]
fn a_pair_has_the_error_that_its_job_reported() {
    let server = Server::start();
    for options in [
        json!({"scheme": "int4", "name": "ours"}),
        json!({"format": "burnpack", "name": "ours"}),
        json!({"scheme": "f16", "name": "ours"}),
    ] {
        let job = server.run(&small(), &options);
        let pair = json!({"original_id": job["checkpoint_id"], "quantized_id": job["output_checkpoint_id"]});
        let rows = &compare(&server, json!([{"job_id": job["id"]}, pair]))["rows"];
        assert_eq!(field_of_each(rows, "name"), ["ours", "row 2"]);
        assert_eq!(
            json!([rows[0]["sqnr_db"], rows[1]["quantized_bytes"]]),
            json!([job["summary"]["sqnr_db"], job["summary"]["output_bytes"]])
        );
        assert!(
            (rows[0]["sqnr_db"].as_f64().unwrap() - rows[1]["sqnr_db"].as_f64().unwrap()).abs()
                < 1e-4
        );
        server.delete(&format!("/jobs/{}", id(&job)));
        assert_eq!(server.stored_files(), 0, "a finished comparison holds no files");
    }
}

#[test]
fn another_tools_int8_gets_its_error_and_an_opaque_layout_only_its_size() {
    let codes: Vec<u8> = gaussian("fc.weight", 32 * 256)
        .iter()
        .map(|weight| (weight / 0.02).round() as i8 as u8)
        .collect();
    let bias = || Model::default().random("fc.bias", &[32]);
    let with_scale = bias()
        .raw("fc.weight", Dtype::I8, &[32, 256], codes.clone())
        .floats("fc.weight_scale", Dtype::F32, &[], &[0.02])
        .file();
    let opaque = bias().raw("fc.qweight", Dtype::I32, &[8, 256], codes).file();
    let server = Server::start();
    let original = server.upload(&small());
    let row = |file: &[u8]| json!({"original_id": original, "quantized_id": server.upload(file)});
    let rows = &compare(&server, json!([row(&with_scale), row(&opaque)]))["rows"];
    assert!(
        (rows[0]["rmse"].as_f64().unwrap() / (0.02 / 12f64.sqrt()) - 1.0).abs() < 0.03,
        "{rows}"
    );
    assert_eq!(json!([rows[1]["quantized_bytes"], rows[1]["rmse"]]), json!([opaque.len(), null]));
    assert!(rows[1]["note"].as_str().unwrap().contains("GPTQ"));
    for file in [with_scale, opaque] {
        assert_problem(
            server.post_form("/jobs", &[("m", &file)], &json!({})),
            422,
            "already_quantized",
            &[],
        );
    }
}

#[test]
fn a_comparison_waits_for_its_jobs_and_fails_the_rows_that_miss() {
    let mut server = Server::with_flags(&["--workers", "0"]);
    let broken = Model::default().floats("w", Dtype::F32, &[2, 8], &[f32::NAN; 16]).file();
    let jobs = [
        (small(), json!({"max_bytes": 20_000})),
        (small(), json!({"min_sqnr_db": 90})),
        (broken, json!({})),
    ];
    let rows = jobs.map(|(file, limits)| json!({"job_id": body(server.post_form("/jobs", &[("m", &file)], &json!({"limits": limits})), 202)["id"]}));
    let path = format!(
        "/comparisons/{}",
        id(&body(server.post("/comparisons", &json!({"rows": rows})), 202))
    );
    assert_problem(server.get(&format!("{path}?format=text")), 409, "job_not_finished", &[]);

    server.crash_and_restart(&["--workers", "4"]);
    let done = succeeded(server.read(&format!("{path}?wait=60")));
    assert_eq!(
        json!([
            done["rows"][0]["passed"],
            done["rows"][1]["passed"],
            done["rows"][2]["passed"],
            done["passed"]
        ]),
        json!([true, false, false, false])
    );
    assert_eq!(done["rows"][0]["max_bytes"], 20_000);
    assert_problem(
        server.post("/comparisons", &json!({"rows": [{"job_id": "typo"}]})),
        404,
        "not_found",
        &["typo"],
    );
    assert_problem(
        server.post("/comparisons", &json!({"rows": []})),
        422,
        "invalid_option",
        &["rows"],
    );
}

#[test]
fn evaluating_a_pair_gives_what_the_job_that_made_it_measured() {
    let (server, text) = (Server::start(), prose("evaluation", 8));
    let original = Tiny::new("qwen2").upload(&server);
    let formats = [
        ("q4_0", "gguf"),
        ("int4", "mlx"),
        ("int4", "compressed-tensors"),
        ("int4", "safetensors"),
    ];
    let run = |(scheme, format)| {
        server.run_on(
            &original,
            &json!({"scheme": scheme, "format": format, "evaluation_text": text}),
        )
    };
    let jobs = formats.map(run);
    let pair = |quantized: &Value| json!({"original_id": original, "quantized_id": quantized});
    let mut rows = Vec::from_iter(jobs.iter().map(|job| pair(&job["output_checkpoint_id"])));
    let unevaluated = server.run_on(&original, &json!({"scheme": "q4_0"}));
    rows.extend([json!({"job_id": unevaluated["id"]}), pair(&json!(server.upload(&small())))]);
    let comparison = body(
        server.post("/comparisons?wait=300", &json!({"rows": rows, "evaluation_text": text})),
        202,
    );
    let rows = comparison["rows"].as_array().unwrap();
    for (row, job) in rows.iter().zip(jobs.iter().chain([&jobs[0]])) {
        assert!(
            row["note"].is_null() && (divergence(row) / divergence(job) - 1.0).abs() < 1e-3,
            "{row}"
        );
    }
    assert!(
        rows[5]["note"].as_str().unwrap().contains("not evaluated: ")
            && rows[5].get("model_quality").is_none()
    );
}
