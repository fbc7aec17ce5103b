//! What the service offers.

use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::App;
use crate::engine::base::names::Named;
use crate::engine::families::{FAMILIES, Family};
use crate::engine::options::{Format, Runtime, Scheme};
use crate::engine::runtimes::tested;
use crate::server::error::Result;
use crate::server::service::WorkerInfo;

/// One value of the `scheme` option.
#[derive(Serialize, ToSchema)]
pub struct SchemeInfo {
    name: String,
    description: &'static str,
    /// With scales, for a large matrix and the default options. Null where options or the model decide.
    bits_per_weight: Option<f64>,
    formats: Vec<String>,
    /// These runtimes read the scheme in their own format. A plan says whether they load a particular result.
    runtimes: Vec<Runtime>,
    /// The scheme is the default for these runtimes.
    default_for: Vec<Runtime>,
}

/// Every scheme.
#[derive(Serialize, ToSchema)]
pub struct SchemeList {
    items: Vec<SchemeInfo>,
}

fn describe(scheme: Scheme) -> SchemeInfo {
    let (description, bits_per_weight) = match scheme {
        Scheme::Int8 => (
            "8-bit integers with a scale for each row. The default, and nearly lossless.",
            Some(8.0),
        ),
        Scheme::Int4 => ("4-bit integers with a scale for each group of up to 128.", Some(4.125)),
        Scheme::Int6 => ("6-bit integers with a scale for each group of up to 128.", Some(6.125)),
        Scheme::Int5 => ("5-bit integers with a scale for each group of up to 128.", Some(5.125)),
        Scheme::Int3 => ("3-bit integers in groups. It needs calibration.", Some(3.125)),
        Scheme::Int2 => (
            "2-bit integers in groups. It wrecks a model that was not trained for it.",
            Some(2.125),
        ),
        Scheme::Ternary => (
            "-1, 0 and +1 with a scale for each row. Exact for ternary weights; it wrecks others.",
            Some(2.0),
        ),
        Scheme::Fp8 => ("E4M3 floats with a scale for each row.", Some(8.0)),
        Scheme::Fp8Block => ("E4M3 floats with a scale for each tile of 128 x 128.", Some(8.0)),
        Scheme::Nvfp4 => {
            ("E2M1 floats with an E4M3 scale for each 16, under one global scale.", Some(4.5))
        }
        Scheme::Mxfp4 => ("E2M1 floats with a power-of-two scale for each 32.", Some(4.25)),
        Scheme::Mxfp8 => ("E4M3 floats with a power-of-two scale for each 32.", Some(8.25)),
        Scheme::Custom => ("Any of Burn's schemes, spelled out in the `custom` option.", None),
        Scheme::F32 => ("Dequantizes a result, or casts a plain checkpoint, to F32.", Some(32.0)),
        Scheme::F16 => ("Dequantizes a result, or casts a plain checkpoint, to F16.", Some(16.0)),
        Scheme::Bf16 => ("Dequantizes a result, or casts a plain checkpoint, to BF16.", Some(16.0)),
        Scheme::Q4KM | Scheme::Q4K => {
            ("GGUF's usual choice: Q4_K, with more bits where they matter most.", None)
        }
        Scheme::Tq1_0 | Scheme::Tq2_0 => {
            ("GGUF's ternary types. Exact for ternary weights; they wreck others.", None)
        }
        Scheme::Mxfp4Moe => {
            ("GGUF's MXFP4 for experts, and Q8_0 for the rest. Exact for gpt-oss's experts.", None)
        }
        _ if scheme.gguf_mix().is_some_and(|(base, _)| base.codebook().is_some()) => (
            "A GGUF mix of 2 or 3 bits with a codebook, as llama.cpp chooses it. It needs calibration.",
            None,
        ),
        _ => (
            "A GGUF mix, with the type for each tensor that llama.cpp chooses under this name.",
            None,
        ),
    };
    let formats = scheme.formats().iter().map(Format::to_string).collect();
    let all = Runtime::ALL.iter().copied();
    let reads = |runtime: &Runtime| {
        *runtime == Runtime::Candle || scheme.formats().contains(&runtime.formats()[0])
    };
    SchemeInfo {
        name: scheme.to_string(),
        description,
        bits_per_weight,
        formats,
        runtimes: all.clone().filter(reads).collect(),
        default_for: all.filter(|runtime| runtime.usual_scheme() == scheme).collect(),
    }
}

/// List the schemes.
#[utoipa::path(get, path = "/schemes", tag = "service", responses((status = 200, description = "Every scheme.", body = SchemeList)))]
pub async fn list_schemes() -> Json<SchemeList> {
    Json(SchemeList { items: Scheme::ALL.iter().copied().map(describe).collect() })
}

/// A kind of language model or encoder that quantd knows. Any other model can still be quantized, but it cannot be
/// converted to GGUF or MLX, and is run only if it is an ONNX graph.
#[derive(Serialize, ToSchema)]
pub struct FamilyInfo {
    /// The values of `model_type` in `config.json`: those of multimodal models, and then that of the
    /// language model alone.
    model_types: Vec<&'static str>,
    /// The options that work for it: `calibrated`, `best`, `evaluate`, `target_bytes`,
    /// `compressed-tensors`, `gguf` and `mlx`. An encoder lacks the first two.
    supports: Vec<&'static str>,
    /// The schemes in which transformers loaded a compressed-tensors result, and computed its logits.
    transformers_schemes: &'static [String],
    /// The schemes in which vLLM's loader loaded one whole.
    vllm_schemes: &'static [String],
    /// Whether vLLM served its results on a GPU. If not, they were only loaded.
    served_in_vllm: bool,
    /// Whether llama.cpp ran its GGUF file. If not, that was only compared with llama.cpp's converter's.
    run_in_llama_cpp: bool,
    note: Option<&'static str>,
}

/// Every family.
#[derive(Serialize, ToSchema)]
pub struct FamilyList {
    items: Vec<FamilyInfo>,
}

/// List the model families, with what works for each and which runtimes were run.
#[utoipa::path(get, path = "/families", tag = "service", responses((status = 200, description = "Every family.", body = FamilyList)))]
pub async fn list_families() -> Json<FamilyList> {
    let row = |runtime, family: &Family| tested::row(runtime, family.model_type);
    let schemes =
        |runtime, family: &Family| row(runtime, family).map_or(&[][..], |row| &row.schemes);
    let describe = |family: &&Family| FamilyInfo {
        model_types: family.model_types().collect(),
        supports: [
            ("calibrated", !family.is_encoder()),
            ("best", !family.is_encoder()),
            ("evaluate", true),
            ("target_bytes", true),
            ("compressed-tensors", family.serving.refusal.is_none()),
            ("gguf", !family.gguf.architectures.is_empty()),
            ("mlx", family.mlx.is_some()),
        ]
        .into_iter()
        .filter_map(|(feature, is_supported)| is_supported.then_some(feature))
        .collect(),
        transformers_schemes: schemes(Runtime::Transformers, family),
        vllm_schemes: schemes(Runtime::Vllm, family),
        served_in_vllm: tested::was_served(family.model_type),
        run_in_llama_cpp: row(Runtime::LlamaCpp, family).is_some(),
        note: tested::note(family.model_type),
    };
    Json(FamilyList { items: FAMILIES.iter().map(describe).collect() })
}

/// Every worker.
#[derive(Serialize, ToSchema)]
pub struct WorkerList {
    items: Vec<WorkerInfo>,
}

/// List the workers, with their devices and jobs.
#[utoipa::path(get, path = "/workers", tag = "service", responses((status = 200, description = "Every worker.", body = WorkerList)))]
pub async fn list_workers(Extension(service): App) -> Result<Json<WorkerList>> {
    Ok(Json(WorkerList { items: service.workers().await? }))
}
