//! Joins the codes of an MLX model with their scales and biases.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::Quantization;
use crate::engine::containers::mlx::{self, Settings};
use crate::engine::io::{Axis, Part, View};
use crate::engine::scheme::ScaleType;
use crate::engine::tensor::{Quantized, Storage, Tensor};

/// Returns `None` if the configuration is not MLX's.
pub fn join_all(tensors: &mut Vec<Tensor>, config: &Value) -> Option<Quantization> {
    let usual = config.get("quantization").filter(|settings| settings["group_size"].is_u64())?;
    let by_name = HashMap::from_iter(tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)));
    let float = tensors.iter().find(|t| t.is_float() && t.name.ends_with(".weight"));
    let (mut joined, mut consumed) = (Vec::new(), HashSet::new());
    for module in tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".scales")) {
        let settings = settings_of(module, usual, &by_name);
        let Some(tensor) = settings.and_then(|settings| join(module, settings, &by_name)) else {
            let module = excerpt(module);
            return Some(Quantization::Foreign(format!(
                "MLX, in a layout that cannot be decoded, as in `{module}`"
            )));
        };
        joined.push(Tensor { dtype: float.map_or(Dtype::BF16, |float| float.dtype), ..tensor });
        consumed.extend(["weight", "scales", "biases"].map(|part| format!("{module}.{part}")));
    }
    (!joined.is_empty()).then_some(())?;
    tensors.retain(|tensor| !consumed.contains(&tensor.name));
    tensors.extend(joined);
    tensors.sort_by(|a, b| (a.file, &a.name).cmp(&(b.file, &b.name)));
    Some(Quantization::MLX)
}

/// mlx-lm's mixed recipes leave a layer's `group_size` null, and then its arrays' shapes tell.
fn settings_of(module: &str, usual: &Value, by_name: &HashMap<&str, &Tensor>) -> Option<Settings> {
    let mut own = usual.get(module).filter(|own| own.is_object()).unwrap_or(usual).clone();
    if own["group_size"].is_null() {
        let width = |part: &str| by_name.get(format!("{module}.{part}").as_str())?.shape.last();
        let columns = width("weight")?.checked_mul(32)?.checked_div(own["bits"].as_u64()?)?;
        own["group_size"] = columns.checked_div(*width("scales")?)?.into();
    }
    Settings::deserialize(own).ok()
}

fn join(module: &str, settings: Settings, by_name: &HashMap<&str, &Tensor>) -> Option<Tensor> {
    let find = |part: &str| by_name.get(format!("{module}.{part}").as_str()).copied();
    let (codes, scales) = (find("weight")?, find("scales")?);
    let (groups, rows) = scales.shape.split_last()?;
    let shape = [rows, &[groups.checked_mul(settings.group_size)?]].concat();
    let layout = settings.layout(&shape, ScaleType::of_float(scales.dtype))?;
    if find("global_scale").is_some() || find("biases").is_some() != layout.minimum {
        return None;
    }
    let mut views = HashMap::new();
    let mut stored_bytes = 0;
    for (part, name, dtype, shape) in mlx::parts(&layout, &shape) {
        let array = find(name).filter(|array| array.dtype == dtype && array.shape == shape)?;
        views.insert(part, array.plain_view().filter(|view| view.is_contiguous())?);
        stored_bytes += array.stored_bytes;
    }
    let by_line = |view: &&View| view.with_axes(layout.scale_axes_by_line());
    let quantized = Quantized {
        scheme: layout.value.to_string(),
        codes: View {
            bits: 8,
            ..views[&Part::Data].with_axes(Axis::row_major(&[layout.code_bytes()]))
        },
        scales: by_line(&views[&Part::Scales]),
        zero_points: None,
        minimums: views.get(&Part::Minimums).map(by_line),
        global: None,
        layout,
    };
    let storage = Storage::Quantized(Arc::new(quantized));
    let tensor = Tensor::new(codes.name.clone(), shape, Dtype::BF16, storage, stored_bytes);
    Some(Tensor { file: codes.file, ..tensor })
}
