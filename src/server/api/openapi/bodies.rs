//! The shapes of request bodies, which handlers read field by field.
#![expect(dead_code, reason = "only their schemas are used")]

use std::collections::BTreeMap;

use utoipa::ToSchema;

/// The bytes of a file.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(Vec<u8>);

/// A checkpoint's files.
#[derive(ToSchema)]
pub struct CheckpointForm {
    /// Samples for an ONNX model. Alone, they make a checkpoint that jobs name as `samples_id`. With
    /// a model, they serve each job on it that has no others.
    #[schema(format = Binary, nullable = false)]
    samples: Option<String>,
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A checkpoint's files, and a job's options.
#[derive(ToSchema)]
pub struct JobForm {
    /// An importance matrix from llama.cpp, in either form, for GGUF's schemes.
    #[schema(format = Binary, nullable = false)]
    imatrix: Option<String>,
    /// The files of a LoRA or a DoRA to merge into the model, or one archive of them.
    #[schema(inline, nullable = false)]
    adapter: Option<Vec<Binary>>,
    /// A stored LoRA or DoRA to merge into the model.
    adapter_id: Option<String>,
    /// Where to fetch such an adapter from, in the form of a `source`.
    adapter_source: Option<String>,
    /// For an ONNX model: an .npz or safetensors file with an array for each of the graph's inputs.
    #[schema(format = Binary, nullable = false)]
    samples: Option<String>,
    /// Stored samples for an ONNX model: a checkpoint of them, or another job's `samples_id`.
    samples_id: Option<String>,
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A checkpoint's files or their headers, and a job's options.
#[derive(ToSchema)]
pub struct PlanForm {
    /// Each file's name is its path in the checkpoint.
    #[schema(inline)]
    file: Vec<Binary>,
    /// JSON text: by path, the true size of each file of which only the start is sent.
    #[schema(nullable = false, example = r#"{"model.safetensors": 269060552}"#)]
    lengths: Option<String>,
    /// The files of a LoRA or a DoRA to merge into the model, or one archive of them.
    #[schema(inline, nullable = false)]
    adapter: Option<Vec<Binary>>,
    /// A stored LoRA or DoRA to merge into the model.
    adapter_id: Option<String>,
    /// Where to fetch such an adapter from, in the form of a `source`.
    adapter_source: Option<String>,
    /// For an ONNX model: an .npz or safetensors file with an array for each of the graph's inputs.
    #[schema(format = Binary, nullable = false)]
    samples: Option<String>,
    /// Stored samples for an ONNX model: a checkpoint of them, or another job's `samples_id`.
    samples_id: Option<String>,
}

/// An empty checkpoint to open.
#[derive(ToSchema)]
#[schema(as = CheckpointRequest, examples(json!({"name": "support-bot"})))]
pub struct CheckpointJson {
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A stored checkpoint or a source, and a job's options.
#[derive(ToSchema)]
#[schema(as = JobRequest, examples(
    json!({"checkpoint_id": "019b5a4e-7c1d-7e32-9f6a-3d2c8b1e4a70", "scheme": "int8", "limits": {"min_sqnr_db": 35}}),
    json!({"source": "hf://org/name@main", "scheme": "int4", "format": "compressed-tensors",
        "rules": [{"match": "*.layers.0.*", "scheme": "int8"}]}),
))]
pub struct JobJson {
    /// An upload, or another job's `output_checkpoint_id`.
    checkpoint_id: Option<String>,
    /// By path, the full size of every file of the checkpoint. With this, a job that runs no model and fits no size
    /// may name one that is still open, once the first part of each safetensors file and all other files are there.
    #[schema(nullable = false)]
    lengths: Option<BTreeMap<String, u64>>,
    /// `hf://org/name@revision`, `s3://bucket/prefix` or an absolute path, where the operator allows.
    source: Option<String>,
    /// A stored LoRA or DoRA to merge into the model.
    adapter_id: Option<String>,
    /// Where to fetch such an adapter from, in the form of a `source`.
    adapter_source: Option<String>,
    /// Stored samples for an ONNX model: a checkpoint of them, or another job's `samples_id`.
    samples_id: Option<String>,
    /// A label of up to 256 characters.
    name: Option<String>,
}

/// A stored checkpoint or a source, the options for all jobs, and those of each.
#[derive(ToSchema)]
#[schema(as = BatchRequest, examples(json!({"checkpoint_id": "019b5a4e-7c1d-7e32-9f6a-3d2c8b1e4a70",
    "jobs": [{"scheme": "int8"}, {"scheme": "int4"}]})))]
pub struct BatchJson {
    #[schema(min_items = 1, max_items = 32)]
    jobs: Vec<BatchJob>,
}

/// The options of one job of a batch.
#[derive(ToSchema)]
pub struct BatchJob {
    /// A label of up to 256 characters. By default, the batch's and the scheme.
    name: Option<String>,
}

/// A checkpoint's files, the options for all jobs, and those of each.
#[derive(ToSchema)]
pub struct BatchForm {
    /// JSON text of a list of 1 to 32 `BatchJob`.
    #[schema(example = r#"[{"scheme": "q8_0"}, {"scheme": "q4_k_m"}]"#)]
    jobs: String,
}
