//! Model folders built in code, and their archives.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::files::Model;

pub type Folder = Vec<(String, Vec<u8>)>;

pub const LAYER: &str = "model.layers.0";

pub fn config(model_type: &str) -> Vec<u8> {
    let config = json!({"model_type": model_type, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true});
    format!("{config:#}").into_bytes()
}

/// A Llama-shaped model whose attention projections lie in different shards.
pub fn sharded() -> Folder {
    let shards = [
        (
            "b.safetensors",
            vec![
                ("model.embed_tokens".to_owned(), 128),
                (format!("{LAYER}.self_attn.q_proj"), 128),
            ],
        ),
        (
            "a.safetensors",
            vec![
                (format!("{LAYER}.self_attn.k_proj"), 128),
                (format!("{LAYER}.mlp.down_proj"), 384),
            ],
        ),
    ];
    let (mut folder, mut weight_map) =
        (vec![("config.json".to_owned(), config("llama"))], BTreeMap::new());
    for (path, modules) in shards {
        let names: Vec<_> =
            modules.iter().map(|(module, cols)| (format!("{module}.weight"), *cols)).collect();
        weight_map.extend(names.iter().map(|(name, _)| (name.clone(), path)));
        let model = names.iter().fold(Model::default(), |model, (name, cols)| {
            model.random_as(name, Dtype::BF16, &[9, *cols])
        });
        folder.push((path.to_owned(), model.file()));
    }
    folder.push((
        "model.safetensors.index.json".into(),
        json!({"weight_map": weight_map}).to_string().into_bytes(),
    ));
    folder.push((format!("docs/NOTICE {}é.md", "long ".repeat(30)), b"notes\r\n".to_vec()));
    folder
}

pub fn borrowed(folder: &Folder) -> Vec<(&str, &[u8])> {
    folder.iter().map(|(path, bytes)| (path.as_str(), bytes.as_slice())).collect()
}

pub fn tar_of(folder: &Folder) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, bytes) in folder {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, format!("my model/{path}"), &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}
