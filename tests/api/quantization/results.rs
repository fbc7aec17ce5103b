//! What jobs do to tensors, and what the report says of it.

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::support::client::{assert_problem, field_of_each, id, tensor};
use crate::support::files::{Model, f32_values, gaussian, small};
use crate::support::server::Server;

#[test]
fn what_cannot_shrink_passes_through_bit_for_bit_with_its_reason() {
    let mut model = Model::default()
        .raw("integer", Dtype::I64, &[2, 3], (0..48).collect())
        .raw("boolean", Dtype::BOOL, &[3, 3], vec![1; 9])
        .floats("scalar", Dtype::F16, &[], &[1.5])
        .floats("empty", Dtype::F32, &[0, 4], &[])
        .floats("one_dimensional", Dtype::F32, &[3], &[f32::NEG_INFINITY, -0.0, f32::INFINITY])
        .random_as("would_grow", Dtype::BF16, &[51, 2])
        .random("statistics", &[1, 256])
        .random_as("conv", Dtype::F64, &[5, 3, 3, 3]);
    model.metadata = Some([("format".into(), "pt".into()), ("née".into(), "\"x\"".into())].into());
    let (server, input) = (Server::start(), model.file());
    let job = server.run(&input, &json!({}));
    let report = server.report(&job);
    for file in [server.weights(&job), server.dequantize(&job)] {
        let (before, after) =
            (SafeTensors::deserialize(&input).unwrap(), SafeTensors::deserialize(&file).unwrap());
        for name in
            ["integer", "boolean", "scalar", "empty", "one_dimensional", "would_grow", "statistics"]
        {
            assert_eq!(before.tensor(name).unwrap(), after.tensor(name).unwrap());
            assert_eq!(
                json!([tensor(&report, name)["action"], tensor(&report, name)["reason"]]),
                json!(["kept", name])
            );
        }
        let (header_bytes, header) = SafeTensors::read_metadata(&file).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap()["née"], "\"x\"");
        let aligned = |info: &&safetensors::tensor::TensorInfo| {
            (header_bytes + info.data_offsets.0).is_multiple_of(info.dtype.bitsize() / 8)
        };
        assert!(header.tensors().values().all(aligned));
    }
    let plain = server.dequantize(&job);
    assert_eq!(SafeTensors::read_metadata(&plain).unwrap().1.metadata(), &model.metadata);
    assert_eq!(
        SafeTensors::deserialize(&plain).unwrap().tensor("conv").unwrap().shape(),
        [5, 3, 3, 3]
    );
}

#[test]
fn embeddings_and_heads_take_int8_under_narrow_schemes_unless_a_rule_says_otherwise() {
    let model = ["wte.weight", "lm_head.weight", "mlp.weight"]
        .iter()
        .fold(Model::default(), |m, name| m.random(name, &[8, 192]));
    let server = Server::start();
    let report = server.report(&server.run(&model.file(), &json!({"scheme": "int4"})));
    assert_eq!(field_of_each(&report["tensors"], "scheme"), ["int8", "int4", "int8"]);
    assert_eq!(field_of_each(&report["tensors"], "reason"), ["output_head", "null", "embedding"]);
    assert_eq!(tensor(&report, "mlp.weight")["block"], json!([1, 64]));
    assert_eq!(tensor(&report, "mlp.weight")["bits_per_weight"], 4.25);
    let ruled = server.run(
        &model.file(),
        &json!({"scheme": "int4", "rules": [{"match": "wte.*", "scheme": "int4"}]}),
    );
    assert_eq!(
        field_of_each(&server.report(&ruled)["tensors"], "scheme"),
        ["int8", "int4", "int4"]
    );
}

#[test]
fn ternary_on_a_gaussian_matrix_has_the_known_figures_and_a_warning() {
    let (server, file) = (Server::start(), Model::default().random("w", &[512, 2048]).file());
    let job = server.run(&file, &json!({"scheme": "ternary"}));
    let optimal = server.report(&job);
    assert_eq!(tensor(&optimal, "w")["output_bytes"], 264_192);
    assert!((tensor(&optimal, "w")["compression_ratio"].as_f64().unwrap() - 15.88).abs() < 0.005);
    assert!(optimal["summary"]["sqnr_db"].as_f64().unwrap() >= 7.15);
    assert_eq!(
        json!([job["warnings"][0]["code"], job["warnings"][0]["tensors"]]),
        json!(["high_error", ["w"]])
    );
    let absmax = server.report(
        &server.run_on(&job["checkpoint_id"], &json!({"scheme": "ternary", "threshold": "absmax"})),
    );
    assert!((tensor(&absmax, "w")["zero_ratio"].as_f64().unwrap() - 0.987).abs() < 0.001);
}

#[test]
fn zero_tiny_and_huge_rows_decode_to_finite_values_in_every_scheme() {
    let rows = [0.0, 1e-44, 1e-38, 1e-9, 1e30]
        .map(|size| gaussian("row", 64).iter().map(|weight| weight * size).collect::<Vec<_>>());
    let model = Model::default().floats("w", Dtype::F32, &[5, 64], &rows.concat()).floats(
        "zeros",
        Dtype::F32,
        &[2, 64],
        &[0.0; 128],
    );
    let server = Server::start();
    for scheme in ["int8", "int4", "int2", "ternary", "fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8"]
    {
        let job = server.run(&model.file(), &json!({"scheme": scheme}));
        let plain = server.dequantize(&job);
        assert!(f32_values(&plain, "w").iter().all(|value| value.is_finite()), "{scheme}");
        assert_eq!(
            [&f32_values(&plain, "w")[..64], &f32_values(&plain, "zeros")].concat(),
            [0.0; 192],
            "{scheme}"
        );
        assert!(job["summary"]["sqnr_db"].as_f64().unwrap() > 5.0, "{scheme}");
    }
    let narrow_scales = server.run(
        &model.file(),
        &json!({"scheme": "custom", "custom": {"block": "row", "scale_type": "f16"}}),
    );
    assert_eq!(
        field_of_each(&narrow_scales["warnings"], "code"),
        ["high_error", "scale_underflow", "scale_saturation"]
    );
}

#[test]
fn a_mask_of_the_lowest_float_stays_finite() {
    let file =
        Model::default().floats("mask", Dtype::F32, &[2, 64], &[0.0, f32::MIN].repeat(64)).file();
    let server = Server::start();
    for options in [
        json!({}),
        json!({"scheme": "int4"}),
        json!({"scheme": "int4", "symmetric": false}),
        json!({"scheme": "mxfp4"}),
    ] {
        let values = f32_values(&server.dequantize(&server.run(&file, &options)), "mask");
        assert!(values.iter().all(|value| value.is_finite()) && values[1] < -1e38, "{options}");
    }
}

#[test]
fn exact_tensors_do_not_flatter_the_summary() {
    let file = Model::default()
        .random("w", &[8, 128])
        .floats("mask", Dtype::F32, &[64, 128], &[1.0, 0.0].repeat(4096))
        .file();
    let server = Server::start();
    let report = server.report(&server.run(&file, &json!({"scheme": "int4"})));
    assert_eq!(
        json!([tensor(&report, "mask")["max_abs_error"], tensor(&report, "mask")["sqnr_db"]]),
        json!([0.0, null])
    );
    for figure in ["mean_abs_error", "max_abs_error", "rmse", "relative_error", "sqnr_db", "cosine"]
    {
        assert_eq!(report["summary"][figure], tensor(&report, "w")[figure], "{figure}");
    }
}

#[test]
fn nan_or_infinity_fails_the_job_and_names_the_tensor() {
    let server = Server::start();
    for (bad, scheme) in [
        (f32::NAN, "int8"),
        (f32::INFINITY, "ternary"),
        (f32::NEG_INFINITY, "nvfp4"),
        (f32::NAN, "int4"),
    ] {
        let mut values = gaussian("bad", 4096);
        (values[100], values[4000]) = (bad, bad);
        let file = Model::default()
            .random("a", &[4, 64])
            .floats("b.weight", Dtype::F16, &[32, 128], &values)
            .file();
        let job = server.finish(&file, &json!({"scheme": scheme}));
        assert_eq!(
            json!([job["state"], job["error"]["code"], job["files"]]),
            json!(["failed", "non_finite_weights", []])
        );
        assert!(
            job["error"]["detail"]
                .as_str()
                .unwrap()
                .contains("`model.safetensors`: tensor `b.weight` has 2 values"),
            "{job}"
        );
        server.delete(&format!("/jobs/{}", id(&job)));
    }
    assert_eq!(server.stored_files(), 0);
}

#[test]
fn a_cast_takes_every_float_and_refuses_to_overflow() {
    let model = Model::default().floats("mask", Dtype::F32, &[3], &[1.001, f32::NEG_INFINITY, 1e6]);
    let server = Server::start();
    let cast = server.weights(&server.run(&model.file(), &json!({"scheme": "bf16"})));
    assert_eq!(
        cast,
        Model::default().floats("mask", Dtype::BF16, &[3], &[1.0, f32::NEG_INFINITY, 1e6]).file()
    );
    assert_eq!(
        server.finish(&model.file(), &json!({"scheme": "f16"}))["error"]["code"],
        "value_overflow"
    );
    let beyond_f32 =
        Model::default().raw("w", Dtype::F64, &[2, 8], 1e300f64.to_le_bytes().repeat(16)).file();
    assert_eq!(server.finish(&beyond_f32, &json!({}))["error"]["code"], "value_overflow");
}

#[test]
fn a_result_is_not_quantized_again() {
    let server = Server::start();
    let result = server.weights(&server.run(&small(), &json!({})));
    assert_problem(
        server.post_form("/jobs", &[("m", &result)], &json!({"scheme": "int4"})),
        422,
        "already_quantized",
        &["f32"],
    );
}

#[test]
fn a_result_that_grows_says_so() {
    let job = Server::start().run(&Model::default().random("w", &[2, 8]).file(), &json!({}));
    assert!(job["summary"]["saved_bytes"].as_i64().unwrap() < 0);
    assert_eq!(field_of_each(&job["warnings"], "code"), ["not_smaller"]);
}

#[test]
fn tables_put_the_worst_tensor_first_and_keep_names_as_text() {
    let mut spiky = gaussian("spiky", 512);
    spiky[0] = 30.0;
    let model = Model::default()
        .random("=SUM(A1),\"x\"", &[4, 128])
        .random("<b>|\u{1b}[2J", &[4])
        .floats("spiky", Dtype::F32, &[2, 256], &spiky);
    let server = Server::start();
    let job = server.run(&model.file(), &json!({}));
    let render =
        |format| server.get(&format!("/jobs/{}/report?format={format}", id(&job))).text().unwrap();

    let csv = render("csv");
    let rows: Vec<csv::StringRecord> =
        csv::Reader::from_reader(csv.as_bytes()).records().map(Result::unwrap).collect();
    assert_eq!(
        rows.iter().map(|row| &row[0]).collect::<Vec<_>>(),
        ["spiky", "'=SUM(A1),\"x\"", "<b>|\u{1b}[2J"]
    );
    assert_eq!(
        json!(rows[0][12].parse::<f64>().unwrap()),
        tensor(&server.report(&job), "spiky")["sqnr_db"]
    );
    let (markdown, text) = (render("Markdown"), render("text"));
    assert!(markdown.contains("| &lt;b&gt;\\|\\u{1b}\\[2J |"), "{markdown}");
    assert!(
        text.contains("Compression ratio")
            && text.contains("not model quality")
            && !text.contains('\u{1b}'),
        "{text}"
    );
    assert!(text.find("spiky") < text.find("=SUM"));
}

#[test]
fn ordinary_names_are_not_taken_for_another_tools_layout() {
    let model = Model::default()
        .random("exploration.weight", &[32, 256])
        .raw("rope.weight", Dtype::I64, &[4], vec![1; 32])
        .random("rope.scale", &[1]);
    let server = Server::start();
    let report = server.report(&server.run(&model.file(), &json!({})));
    let action = |name| tensor(&report, name)["action"].clone();
    assert_eq!([action("exploration.weight"), action("rope.weight")], ["quantized", "kept"]);
}
