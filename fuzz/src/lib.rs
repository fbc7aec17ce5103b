//! The tiny model that the targets for its side files share.

const WEIGHTS: &[u8] = include_bytes!("../../tests/fixtures/models/llama/model.safetensors");
pub const CONFIG: (&str, &[u8]) =
    ("config.json", include_bytes!("../../tests/fixtures/models/llama/config.json"));
pub const TOKENIZER: (&str, &[u8]) =
    ("tokenizer.json", include_bytes!("../../tests/fixtures/models/tokenizer.json"));

pub fn plan_with(first: (&str, &[u8]), second: (&str, &[u8])) {
    quantd::fuzz::folder(&[("model.safetensors", WEIGHTS), first, second]);
}
