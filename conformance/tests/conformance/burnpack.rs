//! `.bpk` files written and read by burn-pack.

use std::collections::BTreeMap;

use burn_backend::quantization::{QuantMode, QuantScheme};
use burn_backend::{DType, TensorData};
use burn_pack::{Bytes, Reader, Scalar, Tensor, Writer};
use serde_json::json;

use crate::client::{assert_problem, field_of_each};
use crate::files::gaussian;
use crate::server::Server;

/// Each tensor's parameter id is its position.
pub fn write(tensors: &[(String, TensorData)]) -> Writer {
    let tensor = |(id, (name, data)): (u64, &(String, TensorData))| {
        Tensor::new(
            name.clone(),
            data.dtype(),
            data.shape().clone(),
            Some(id),
            data.clone().into_bytes(),
        )
    };
    Writer::new((0..).zip(tensors).map(tensor).collect())
}

pub fn read(file: Vec<u8>) -> BTreeMap<String, (TensorData, Option<u64>)> {
    let tensors = Reader::from_bytes(Bytes::from_bytes_vec(file)).unwrap().into_tensors().unwrap();
    let entry = |tensor: Tensor| {
        let (name, dtype, shape, id, bytes) = tensor.into_parts().unwrap();
        (name, (TensorData::try_from_bytes(bytes, shape, dtype).unwrap(), id))
    };
    tensors.into_iter().map(entry).collect()
}

#[test]
fn a_burn_model_keeps_its_ids_metadata_scalars_and_other_tensors() {
    let tensors = [
        ("weight", TensorData::new(gaussian("weight", 6 * 64), [6, 64])),
        ("bias", TensorData::new(gaussian("bias", 6), [6]).convert_dtype(DType::BF16)),
        ("steps", TensorData::new(vec![7i64, -1], [2])),
        ("mask", TensorData::new(vec![true, false, true], [3])),
        ("empty", TensorData::new(Vec::<f32>::new(), [0, 2])),
    ]
    .map(|(name, data)| (name.to_owned(), data));
    let writer =
        write(&tensors).with_metadata("producer", "burn").with_scalar("epoch", Scalar::UInt(3));
    let (server, file) = (Server::start(), writer.into_bytes().unwrap());

    let result = server.weights(&server.run(&file, &json!({"format": "burnpack"})));
    let reader = Reader::from_bytes(Bytes::from_bytes_vec(result.clone())).unwrap();
    assert_eq!(
        (reader.metadata()["producer"].as_str(), reader.scalars()["epoch"]),
        ("burn", Scalar::UInt(3))
    );
    let read_back = read(result);
    assert!(
        matches!(read_back["weight"], (ref data, Some(0)) if matches!(data.dtype(), DType::QFloat(_)))
    );
    for (id, (name, data)) in (0..).zip(tensors).skip(1) {
        assert_eq!(read_back[&name], (data, Some(id)));
    }
    let as_safetensors = server.run(&file, &json!({}));
    assert!(field_of_each(&as_safetensors["warnings"], "code").contains(&"scalars_left_out"));
}

#[test]
fn lookup_tiled_and_damaged_data_are_refused_by_name() {
    let file_of = |scheme, bytes| {
        let tensor = Tensor::new(
            "w".into(),
            DType::QFloat(scheme),
            [2, 8],
            None,
            Bytes::from_bytes_vec(vec![0; bytes]),
        );
        Writer::new(vec![tensor]).into_bytes().unwrap().to_vec()
    };
    let server = Server::start();
    let submit =
        |file: &[u8]| server.post_form("/jobs", &[("m.bpk", file)], &json!({"scheme": "f32"}));
    assert_problem(
        submit(&file_of(QuantScheme::default().with_mode(QuantMode::Lookup), 20)),
        422,
        "unsupported_layout",
        &["`w`", "lookup"],
    );
    assert_problem(
        submit(&file_of(QuantScheme::default(), 19)),
        422,
        "invalid_offsets",
        &["`w` takes 20 bytes"],
    );

    // Burn cannot save a tiled tensor, so one field of a real header is renamed to stand for that.
    let mut tiled = file_of(QuantScheme::default(), 20);
    let field = tiled.windows(5).position(|bytes| bytes == b"block").unwrap();
    tiled[field..field + 5].copy_from_slice(b"tiles");
    assert_problem(submit(&tiled), 422, "unsupported_layout", &["`w`", "storage-tiled"]);
}
