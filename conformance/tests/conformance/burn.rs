//! `custom` against burn-flex: the same bytes for every scheme that both support.

use burn_backend::ops::{FloatTensorOps, QTensorOps};
use burn_backend::quantization::{
    Calibration, QuantScheme, QuantStore, QuantValue, ScaleDtype, compute_q_params, compute_range,
};
use burn_backend::{DType, FloatDType, TensorData};
use burn_flex::Flex;
use burn_std::reader::try_read_sync;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::burnpack::{read, write};
use crate::files::{Model, f32_values, gaussian};
use crate::server::Server;

/// The last has lines that fill no whole word along any axis.
const SHAPES: [[usize; 3]; 2] = [[4, 6, 32], [6, 9, 10]];

fn name(of: impl std::fmt::Debug) -> String {
    format!("{of:?}").to_lowercase()
}

/// Weights whose size varies along the tensor, with a stretch of zeros.
fn weights(shape: [usize; 3]) -> Vec<f32> {
    let size =
        |index: usize| [1.0, 0.0, 40.0, 1e-3, 0.3][index * 5 / shape.iter().product::<usize>()];
    gaussian("burn", shape.iter().product())
        .into_iter()
        .enumerate()
        .map(|(index, weight)| weight * size(index))
        .collect()
}

fn quantize(shape: [usize; 3], scheme: &QuantScheme, calibration: &Calibration) -> TensorData {
    let tensor = Flex::float_from_data(TensorData::new(weights(shape), shape), &Default::default());
    let quantized = match calibration {
        Calibration::MinMax => Flex::quantize_dynamic(tensor, scheme),
        Calibration::AbsMean => {
            let (min, max) = compute_range::<Flex>(scheme, tensor.clone(), calibration);
            Flex::quantize(tensor, scheme, compute_q_params::<Flex>(scheme, min, max))
        }
    };
    try_read_sync(Flex::q_into_data(quantized)).unwrap().unwrap()
}

pub fn dequantize(data: TensorData) -> Vec<f32> {
    let floats = Flex::dequantize(Flex::q_from_data(data, &Default::default()), FloatDType::F32);
    try_read_sync(Flex::float_into_data(floats)).unwrap().unwrap().try_to_vec().unwrap()
}

/// Each of Burn's schemes for a shape, with the `custom` option that spells it.
fn schemes(shape: [usize; 3]) -> Vec<(QuantScheme, Value)> {
    use QuantValue::{E2M1, E4M3, E5M2, Q2F, Q2S, Q4F, Q4S, Q8F, Q8S};
    use ScaleDtype::{BF16, F16, F32, UE4M3, UE8M0};
    let half = (shape[2] / 2) as u8;
    let blocks: [&[u8]; 5] =
        [&[], &[half], &[3, half], &[2, 3, 2], &[shape[1] as u8, shape[2] as u8]];
    let scales = [
        (F32, false),
        (F16, false),
        (BF16, false),
        (UE8M0, false),
        (UE4M3, false),
        (F16, true),
        (UE4M3, true),
    ];
    let mut schemes = Vec::new();
    for value in [Q8F, Q8S, Q4F, Q4S, Q2F, Q2S, E4M3, E5M2, E2M1] {
        let mut stores = vec![(QuantStore::Native, "native", 0)];
        stores.extend((0..3).map(|axis| (QuantStore::PackedU32(axis), "packed_u32", axis)));
        if value == E2M1 || value.size_bits() == 8 {
            stores
                .extend((1..3).map(|axis| (QuantStore::PackedNative(axis), "packed_native", axis)));
        }
        if value == E2M1 {
            stores.push((QuantStore::PackedNative(0), "packed_native", 0));
        }
        for (store, store_name, axis) in stores {
            for (block, (scale, global)) in
                blocks.into_iter().flat_map(|block| scales.map(|scale| (block, scale)))
            {
                let base = QuantScheme::default().with_value(value).with_store(store);
                let (scheme, block) = match (block, global) {
                    ([], true) => continue,
                    ([], false) => (base.per_tensor(scale), json!("tensor")),
                    (_, false) => (base.per_block(block, scale), json!(block)),
                    (_, true) => (base.per_block(block, scale).per_tensor(F32), json!(block)),
                };
                let custom = json!({"value": name(value), "block": block, "scale_type": name(scale), "global_scale": global, "store": store_name, "packed_axis": axis});
                schemes.push((scheme, custom));
            }
        }
    }
    schemes
}

fn upload(server: &Server, shape: [usize; 3]) -> Value {
    json!(server.upload(&Model::default().floats("w", Dtype::F32, &shape, &weights(shape)).file()))
}

fn ours(server: &Server, checkpoint: &Value, custom: &Value) -> TensorData {
    let job = server.run_on(checkpoint, &json!({"scheme": "custom", "custom": custom, "effort": "fast", "format": "burnpack", "strict": true}));
    read(server.weights(&job)).remove("w").unwrap().0
}

#[test]
fn min_max_gives_the_bytes_of_burn_flex() {
    let server = Server::start();
    for shape in SHAPES {
        let checkpoint = upload(&server, shape);
        for (scheme, custom) in schemes(shape) {
            let (ours, theirs) = (
                ours(&server, &checkpoint, &custom),
                quantize(shape, &scheme, &Calibration::MinMax),
            );
            assert_eq!(
                (ours.dtype(), ours.shape()),
                (DType::QFloat(scheme), theirs.shape()),
                "{custom}"
            );
            assert!(ours.as_bytes() == theirs.as_bytes(), "{custom} on {shape:?}");
        }
    }
}

/// Burn sums magnitudes in F32, in an order of its own. quantd's sum is exact.
#[test]
fn abs_mean_gives_the_values_of_burn_flex_up_to_its_rounding_of_the_mean() {
    let (server, shape) = (Server::start(), SHAPES[0]);
    let checkpoint = upload(&server, shape);
    let one_level = |(scheme, _): &(QuantScheme, Value)| {
        scheme.num_levels() == 1 && scheme.store == QuantStore::PackedU32(0)
    };
    for (scheme, mut custom) in schemes(shape).into_iter().filter(one_level) {
        custom["calibration"] = "abs_mean".into();
        let (ours, theirs) =
            (ours(&server, &checkpoint, &custom), quantize(shape, &scheme, &Calibration::AbsMean));
        if scheme.scale_dtype() == ScaleDtype::F32 {
            let close = |(a, b): (f32, f32)| (a - b).abs() <= 1e-6 * b.abs();
            assert!(dequantize(ours).into_iter().zip(dequantize(theirs)).all(close), "{custom}");
        } else {
            assert!(ours.as_bytes() == theirs.as_bytes(), "{custom}");
        }
    }
}

#[test]
fn every_scheme_that_burn_writes_dequantizes_to_burns_values() {
    let server = Server::start();
    for shape in SHAPES {
        let quantized = |(scheme, custom): (QuantScheme, Value)| {
            (custom.to_string(), quantize(shape, &scheme, &Calibration::MinMax))
        };
        let tensors: Vec<_> = schemes(shape).into_iter().map(quantized).collect();
        let plain = server.weights(
            &server.run(&write(&tensors).into_bytes().unwrap(), &json!({"scheme": "f32"})),
        );
        let plain = safetensors::SafeTensors::deserialize(&plain).unwrap();
        for (name, data) in tensors {
            let ours: Vec<f32> = bytemuck::pod_collect_to_vec(plain.tensor(&name).unwrap().data());
            assert!(ours == dequantize(data), "{name} on {shape:?}");
        }
    }
}

#[test]
fn burn_decodes_every_preset_as_quantd_does() {
    let model = Model::default()
        .random("aligned", &[128, 384])
        .random("odd", &[3, 225])
        .random("prime", &[2, 257])
        .random("conv", &[4, 2, 32]);
    let server = Server::start();
    let checkpoint = json!(server.upload(&model.file()));
    for scheme in ["int8", "int4", "int2", "ternary", "fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8"]
    {
        let job = server.run_on(&checkpoint, &json!({"scheme": scheme, "format": "burnpack"}));
        let (tensors, plain) = (read(server.weights(&job)), server.dequantize(&job));
        assert!(matches!(tensors["aligned"].0.dtype(), DType::QFloat(_)), "{scheme}");
        for (name, (data, _)) in
            tensors.into_iter().filter(|(_, (data, _))| data.dtype() != DType::F32)
        {
            assert!(dequantize(data) == f32_values(&plain, &name), "{scheme}: {name}");
        }
    }
}
