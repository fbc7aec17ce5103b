//! `output_quality` in reports, comparisons and model cards.

use std::fs;

use serde_json::{Value, json};

use crate::support::client::{body, id, succeeded};
use crate::support::destinations::{MANIFEST, names, serve};
use crate::support::onnx::{perceptron, samples};
use crate::support::server::Server;

fn finish(server: &Server, route: &str, options: Value) -> Value {
    let (model, samples) = (perceptron(None).0, samples(1));
    let fields =
        [("file", &[("model.onnx", &model[..])][..]), ("samples", &[("s.npz", &samples[..])])];
    succeeded(body(server.post_fields(&format!("{route}?wait=300"), &fields, &options), 202))
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(text.contains(word), "no `{word}` in {text}"));
}

#[test]
fn every_form_of_a_report_has_the_grade_the_outputs_and_the_mixes() {
    let server = Server::start();
    let job =
        finish(&server, "/jobs", json!({"smallest": true, "limits": {"max_output_error": 0.06}}));
    let quality = &job["output_quality"];
    let grade = quality["grade"].as_str().unwrap();
    let shown =
        |format| server.get(&format!("/jobs/{}/report?format={format}", id(&job))).text().unwrap();
    for format in ["text", "markdown", "html"] {
        let words = [
            &format!("Grade {grade}"),
            "scores",
            "Centred error",
            "Mixes tried",
            "(chosen)",
            "held-out samples",
        ];
        assert_has(&shown(format), &words);
    }

    let csv = shown("csv");
    let rows = Vec::from_iter(csv.lines().map(|line| Vec::from_iter(line.split(','))));
    let cell = |action, heading| {
        let column = rows[0].iter().position(|&it| it == heading).unwrap();
        rows.iter().find(|row| row[3] == action).unwrap()[column]
    };
    assert!(rows.iter().all(|row| row.len() == rows[0].len()), "{csv}");
    assert_eq!([cell("all_outputs", "grade"), cell("output", "name")], [grade, "scores"]);
    let error: f64 = cell("output", "output_error").parse().unwrap();
    assert!((error / quality["relative_error"].as_f64().unwrap() - 1.0).abs() < 1e-12);
    assert_eq!(cell("mix_chosen", "mix_bytes"), job["summary"]["output_bytes"].to_string());
}

#[test]
fn a_comparison_has_the_outputs_of_a_job_and_the_weight_error_of_a_pair() {
    let server = Server::start();
    let batch =
        finish(&server, "/batches", json!({"jobs": [{}, {"scheme": "int4"}], "effort": "search"}));
    let job = &batch["jobs"][1];
    assert_eq!(batch["comparison"]["rows"][1]["output_quality"], job["output_quality"]);
    let shown = |format| {
        server.get(&format!("/comparisons/{}?format={format}", id(&batch))).text().unwrap()
    };
    let grade = job["output_quality"]["grade"].as_str().unwrap();
    assert_has(&shown("text"), &["Output error", grade]);
    assert_has(&shown("csv"), &["note,output_error,top1_agreement,grade", grade]);
    assert_has(&shown("html"), &["Output error against size", grade]);

    let floats = server.run_on(&job["output_checkpoint_id"], &json!({"scheme": "f32"}));
    let pair = |of: &Value| json!({"original_id": job["checkpoint_id"], "quantized_id": of["output_checkpoint_id"]});
    let request =
        json!({"evaluate": true, "rows": [{"job_id": id(job)}, pair(job), pair(&floats)]});
    let rows = succeeded(body(server.post("/comparisons?wait=300", &request), 202))["rows"].take();
    assert_eq!(
        (&rows[0]["note"], &rows[0]["output_quality"]),
        (&Value::Null, &job["output_quality"])
    );
    for row in [&rows[1], &rows[2]] {
        let [found, reported] =
            [row, &job["summary"]].map(|it| it["relative_error"].as_f64().unwrap());
        assert!((found / reported - 1.0).abs() < 0.01, "{row}");
        assert_has(row["note"].as_str().unwrap(), &["not evaluated", "`samples`"]);
    }
}

#[test]
fn a_published_result_has_a_card_and_none_of_the_samples() {
    let (root, server) = serve(&[]);
    let place = root.path().join("policy");
    let job = finish(&server, "/jobs", json!({"destination": place}));
    assert_eq!(server.get(&format!("/jobs/{}/verdict?wait=300", id(&job))).status(), 200);
    assert_eq!(names(&place), ["README.md", "model.onnx", MANIFEST]);
    let card = fs::read_to_string(place.join("README.md")).unwrap();
    assert_has(
        &card,
        &["library_name: onnx", "onnxruntime.InferenceSession(", "Grade ", "| scores |"],
    );
    assert!(!card.contains(job["samples_id"].as_str().unwrap()));
}
