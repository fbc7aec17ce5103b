//! Finds the files of an adapter that lies in a model's folder.

use super::kinds::{self, extension, is_training_state, preference};
use super::{ADAPTER_CONFIG, CONFIG, InputFile, side_files};

/// torchtune saves this copy of the adapter with PEFT's, and any whole weights beside them are merged.
pub const TORCHTUNE_ADAPTER: &str = "adapter_model.pt";
/// `tune download` writes this beside the base model, and training copies it to its output.
pub const TORCHTUNE_REPO_ID: &str = "original_repo_id.json";
/// The files of a whole model's weights have these prefixes.
const WHOLE_MODELS: [&str; 6] =
    ["model", "pytorch_model", "consolidated", "diffusion_pytorch_model", "hf_model", "ft-model"];
/// Trainers save the weights that they trained without an adapter under names with these words.
const TRAINED_WORDS: [&str; 5] = ["trainable", "non_lora", "projector", "extra_embed", "vit."];

#[derive(Default)]
pub struct BundledAdapter {
    /// The adapter's weights are set apart only if a whole model's are there too.
    pub weights: Option<InputFile>,
    /// These weights were trained with the adapter, and saved apart.
    pub extras: Vec<InputFile>,
    pub torchtune_files: Vec<InputFile>,
    /// Each subfolder that has an adapter contributes its `adapter_config.json`.
    pub nested_configs: Vec<InputFile>,
    /// This is the last subfolder with an adapter's weights: its path with a slash, and its files.
    pub nested: Option<(String, Vec<InputFile>)>,
}

/// Whether it is a copy of an adapter from another step, or a head that only training runs.
fn is_training_artifact(path: &str) -> bool {
    let starts = [
        "adapter_model",
        "dataloader",
        "extra_state",
        "random_states",
        "recipe_state",
        "value_head",
    ];
    is_training_state(path)
        || starts.iter().any(|start| path.starts_with(start))
        || path.ends_with("adapters.safetensors")
}

/// The name of weights in the top folder, or of those that an index there lists.
fn top_weights(file: &InputFile) -> Option<String> {
    let path = file.path.to_lowercase();
    let weights = path.strip_suffix(".index.json").unwrap_or(&path);
    (preference(weights).is_some() && !is_training_artifact(weights) && !path.contains('/'))
        .then(|| weights.to_owned())
}

pub fn is_whole_model(path: &str) -> bool {
    WHOLE_MODELS.iter().any(|start| path.to_lowercase().starts_with(start))
        && !is_named_as_trained(path)
}

fn is_named_as_trained(path: &str) -> bool {
    TRAINED_WORDS.iter().any(|word| path.contains(word))
}

impl BundledAdapter {
    /// Takes the adapter's files out of `files`. Further copies of it go to `ignored`.
    pub fn take(files: &mut Vec<InputFile>, ignored: &mut Vec<InputFile>) -> Self {
        let has_config = files.iter().any(|file| file.path.eq_ignore_ascii_case(CONFIG));
        let adapter = files.iter().find(|file| kinds::is_adapter(&file.path));
        let adapter_bytes = adapter.map(|file| file.source.size());
        // TRL saves a value head under a whole model's name.
        let is_small = |file: &InputFile| {
            file.path == "pytorch_model.bin"
                && !has_config
                && Some(file.source.size()) < adapter_bytes
        };
        let is_base = |file: &InputFile| match top_weights(file) {
            Some(name) if has_config => !is_named_as_trained(&name),
            name => name.is_some_and(|name| kinds::is_main(&name)) && !is_small(file),
        };
        let has_base = files.iter().any(is_base);
        let is_extra = |file: &mut InputFile| match top_weights(file)
            .filter(|_| adapter_bytes.is_some())
        {
            Some(name) if has_base => is_named_as_trained(&name),
            Some(name) => is_small(file) || (!is_whole_model(&name) && extension(&name) != "gguf"),
            None => false,
        };
        let mut found =
            Self { extras: files.extract_if(.., is_extra).collect(), ..Self::default() };
        if !has_base {
            return found;
        }
        let mut copies = Vec::from_iter(files.extract_if(.., |it| kinds::is_adapter(&it.path)));
        copies.sort_by_key(|file| preference(&file.path));
        ignored.extend(copies.drain(copies.len().min(1)..));
        found.weights = copies.pop();
        if found.weights.is_some() {
            let names = [TORCHTUNE_ADAPTER, TORCHTUNE_REPO_ID];
            found.torchtune_files.extend(files.extract_if(.., |it| names.contains(&&*it.path)));
        } else {
            found.take_nested(files);
        }
        found
    }

    fn take_nested(&mut self, files: &mut Vec<InputFile>) {
        let folder_of = |file: &InputFile| {
            let folder = file.path.strip_suffix(ADAPTER_CONFIG)?;
            folder.ends_with('/').then(|| folder.to_owned())
        };
        let mut folders = Vec::from_iter(files.iter().filter_map(folder_of));
        // Shorter names first, so that `checkpoint-1000` comes after `checkpoint-500`.
        folders.sort_by_key(String::len);
        let has_weights = |folder: &String| {
            files.iter().any(|it| it.path.strip_prefix(folder).is_some_and(kinds::is_adapter))
        };
        let Some(folder) = folders.into_iter().rfind(has_weights) else { return };
        // A model's own code decides when it loads the adapters that it comes with.
        if side_files::config(files).ok().flatten().is_some_and(|it| it.get("auto_map").is_some()) {
            return;
        }
        self.nested_configs.extend(files.iter().filter(|it| folder_of(it).is_some()).cloned());
        let within = Vec::from_iter(files.extract_if(.., |file| file.path.starts_with(&folder)));
        files.retain(|file| folder_of(file).is_none());
        self.nested = Some((folder, within));
    }

    pub fn into_files(self) -> Vec<InputFile> {
        let mut files = [self.extras, self.nested_configs].concat();
        if let Some((folder, nested)) = self.nested {
            files.retain(|file| !file.path.starts_with(&folder));
            files.extend(nested.into_iter().map(|file| file.under(&folder)));
        }
        files.into_iter().chain(self.weights).chain(self.torchtune_files).collect()
    }
}
