//! `quantd::load`.

use candle_core::{DType, Device};
use safetensors::Dtype;
use serde_json::json;

use crate::support::files::{Model, f32_values};
use crate::support::server::Server;
use crate::support::tiny::Tiny;

#[test]
fn a_candle_program_gets_the_tensors_that_the_service_dequantizes() {
    let model = Model::default()
        .random("conv.weight", &[6, 5, 7])
        .random_as("conv.bias", Dtype::BF16, &[6])
        .raw("signs", Dtype::I8, &[2], vec![0xff, 1])
        .raw("nothing", Dtype::F32, &[0], vec![]);
    let server = Server::start();
    let path = server.backend.home.path().join("result");
    for options in [
        json!({"scheme": "int4", "symmetric": false}),
        json!({"scheme": "ternary"}),
        json!({"format": "burnpack"}),
    ] {
        let job = server.run(&model.file(), &options);
        std::fs::write(&path, server.weights(&job)).unwrap();
        let tensors = quantd::load(&path, &Device::Cpu).unwrap();
        assert_eq!((tensors.len(), tensors["conv.weight"].dims()), (4, &[6, 5, 7][..]));
        let values: Vec<f32> = tensors["conv.weight"].flatten_all().unwrap().to_vec1().unwrap();
        assert_eq!(values, f32_values(&server.dequantize(&job), "conv.weight"));
        assert_eq!(tensors["conv.bias"].dtype(), DType::BF16);
        assert_eq!(tensors["signs"].to_vec1::<i16>().unwrap(), [-1, 1]);
    }
    std::fs::write(&path, "<html>").unwrap();
    assert!(quantd::load(&path, &Device::Cpu).unwrap_err().to_string().contains("HTML page"));
}

#[test]
fn an_mlx_folder_loads_as_the_service_dequantizes_it() {
    let server = Server::start();
    let job = server.run_on(&Tiny::new("qwen2").upload(&server), &json!({"runtime": "mlx"}));
    let (folder, name) =
        (server.backend.home.path().join("result"), "model.layers.0.mlp.up_proj.weight");
    std::fs::create_dir(&folder).unwrap();
    for path in ["config.json", "model.safetensors"] {
        std::fs::write(folder.join(path), server.download(&job, path)).unwrap();
    }
    let values: Vec<f32> = quantd::load(&folder, &Device::Cpu).unwrap()[name]
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap();
    assert_eq!(values, f32_values(&server.dequantize(&job), name));
}
