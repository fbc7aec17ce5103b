//! Tells the files that belong to a model from the others in its folder.
//!
//! People train in that folder, so it may hold tokens, scripts and data sets, and a result is often
//! published. A file therefore stays out unless there is a reason to take it.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;

use super::InputFile;
use super::kinds::{extension, is_in_module, is_projector};
use crate::engine::base::error::Result;
use crate::engine::base::text;
use crate::engine::io::SourceExt;

/// Only tokenizers and chat templates have these extensions.
const TOKENIZER_EXTENSIONS: [&str; 7] =
    ["bpe", "jinja", "model", "spm", "tiktoken", "tokenizer", "vocab"];
/// A JSON or text file with such a word in its name is a tokenizer's.
const TOKENIZER_WORDS: &str = "merges tokenizer vocab vocabulary";
/// The JSON files that loaders read, without that extension.
const SETTINGS: &str = "\
    adapter_config added_tokens byte_maps chat_template config config_sentence_transformers \
    config_setfit configuration dataset_statistics emoji generation_config gliner_config \
    hf_quant_config id2label labels model_config model_index modules norm_stats normalizer \
    open_clip_config params policy_postprocessor policy_preprocessor preprocessor_config \
    processor_config quant_config quantization_config quantize_config router_config \
    scheduler_config sentence_albert_config sentence_bert_config sentence_camembert_config \
    sentence_distilbert_config sentence_roberta_config sentence_xlm-roberta_config \
    sentence_xlnet_config special_tokens_map stats tekken video_preprocessor_config \
    word_pronunciation word_shape";
const OTHER_PATHS: &str = "\
    bpe.codes dict.txt experiment_cfg/metadata.json labels.txt model_head.pkl modelfile \
    vec_normalize.pkl vecnormalize.pkl";
/// The first marks an agent of Stable-Baselines3, whose settings are in the second.
const AGENT_FILES: [&str; 2] = ["_stable_baselines3_version", "data"];
/// A file with such a word in its name is left out even if the model's files mention it.
const TRAINER_WORDS: &str =
    "auth credentials eval secret secrets token tokens train trainer training wandb";
/// transformers, diffusers and LeRobot keep parts of a model in these folders. A number may follow.
const LOADER_FOLDERS: &str = "\
    additional_chat_templates assets custom_generate feature_extractor image_processor processor \
    qformer_tokenizer scheduler tokenizer";
/// Licences and notices have these names, and one of `DOCUMENT_EXTENSIONS`.
const NOTICES: &str = "copying licence licences license licenses notice notices patents";
const NOTICE_PREFIXES: [&str; 3] = ["third_party_licen", "third_party_notice", "use_policy"];
const DOCUMENT_EXTENSIONS: &str = "apache code html md mit model pdf rst txt";
/// The modules that transformers loads from a folder have these prefixes.
const CODE_PREFIXES: [&str; 5] =
    ["__init__.", "configuration_", "modeling_", "processing_", "tokenization_"];
const PICTURE_EXTENSIONS: [&str; 6] = ["gif", "jpeg", "jpg", "png", "svg", "webp"];
/// A model's code may read such files, for a table of mel filters or a font.
const ASSET_EXTENSIONS: [&str; 8] = ["cpp", "cu", "h", "json", "npy", "npz", "ttf", "txt"];
/// This much of a card, a configuration or a module is searched for the names of other files.
const MAX_SEARCHED_BYTES: u64 = 4 << 20;
const MAX_SEARCHED_FILES: usize = 200;

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric())
}

fn has_word(name: &str, list: &str) -> bool {
    words(name).any(|word| is_listed(word, list))
}

fn is_listed(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn is_hidden(path: &str) -> bool {
    path.split('/').any(|part| part.starts_with('.'))
}

/// Whether a loader looks for a file of this path, beside the weights.
pub fn is_read_by_loaders(path: &str) -> bool {
    let path = path.to_lowercase();
    let (name, extension) = (file_name(&path), extension(&path));
    let is_in_place = path.split_once('/').is_none_or(|(folder, _)| {
        let folder = folder.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        is_listed(folder, LOADER_FOLDERS)
    });
    // Mistral's tokenizers have names such as `tokenizer.model.v3`.
    let is_tokenizer = TOKENIZER_EXTENSIONS.contains(&extension.as_str())
        || name.starts_with("tokenizer.model.")
        || (is_listed(&extension, "json txt") && has_word(name, TOKENIZER_WORDS));
    let is_settings = name.strip_suffix(".json").is_some_and(|stem| is_listed(stem, SETTINGS));
    let is_code = extension == "py"
        && (CODE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || path.starts_with("custom_generate/"));
    (is_in_place && (is_tokenizer || is_settings || is_code)) || is_listed(&path, OTHER_PATHS)
}

fn is_document(name: &str) -> bool {
    let extension = extension(name);
    // `LICENSE` has no extension, and that of `LICENSE-APACHE-2.0` is a number.
    extension.chars().all(|c| c.is_ascii_digit()) || is_listed(&extension, DOCUMENT_EXTENSIONS)
}

fn is_notice(path: &str) -> bool {
    let name = file_name(path).to_lowercase();
    // In a folder of data, `license_plates.txt` is something else.
    let is_so_called = match path.split_once('/') {
        None => has_word(&name, NOTICES),
        Some((folder, _)) => {
            is_listed(name.split(['.', ' ', '-']).next().unwrap_or_default(), NOTICES)
                || (is_listed(&folder.to_lowercase(), NOTICES) && name.ends_with(".txt"))
        }
    };
    (is_so_called || NOTICE_PREFIXES.iter().any(|start| name.starts_with(start)))
        && is_document(&name)
        && path.matches('/').count() <= 1
}

/// Whether the file belongs to the model by its path alone.
pub fn is_part_of_model(path: &str) -> bool {
    let name = file_name(path).to_lowercase();
    let is_card = !path.contains('/')
        && name.replace([' ', '_'], "").starts_with("readme")
        && is_document(&name);
    let is_layer = is_in_module(path)
        && (is_read_by_loaders(&name)
            || name.ends_with("_config.json")
            || ["bin", "safetensors"].contains(&&*extension(path)));
    is_card || is_notice(path) || is_layer || is_projector(path) || is_read_by_loaders(path)
}

/// Collects the names of other files that a model's own files refer to.
#[derive(Default)]
struct Mentions {
    pictures: HashSet<String>,
    modules: HashSet<String>,
    assets: HashSet<String>,
}

impl Mentions {
    /// Reads the file only if it could name one of the `others`, since a read may be a download.
    fn of(file: &InputFile, others: &[InputFile]) -> Result<Option<Self>> {
        let has_any = |extensions: &[&str]| {
            others.iter().any(|other| extensions.contains(&extension(&other.path).as_str()))
        };
        let name = file_name(&file.path).to_lowercase();
        let search = match extension(&name).as_str() {
            "md" if has_any(&PICTURE_EXTENSIONS) => Self::in_card,
            "json" if has_word(&name, "config modules") && has_any(&["py"]) => Self::in_settings,
            "py" if !others.is_empty() => Self::in_module,
            _ => return Ok(None),
        };
        let bytes = file.source.read_up_to(0, MAX_SEARCHED_BYTES)?;
        Ok(Some(search(&text::decode(&bytes).text)))
    }

    /// A link stands between brackets, between quotes, or at the end of a line.
    fn in_card(card: &str) -> Self {
        let links = card.split(['(', ')', '"', '\'', '<', '>', '\r', '\n']);
        let links = links.flat_map(|link| link.split(' ').chain([link]));
        let paths =
            links.map(|link| link.split('?').next().unwrap_or(link).trim_start_matches("./"));
        let paths = paths.filter(|path| PICTURE_EXTENSIONS.contains(&extension(path).as_str()));
        let decoded = paths.map(|path| percent_decode_str(path).decode_utf8_lossy().into_owned());
        Self { pictures: decoded.collect(), ..Self::default() }
    }

    /// A class is named as `module.Class`, or as `org/name--module.Class`.
    fn in_settings(json: &str) -> Self {
        let classes = json.split('"').filter_map(|text| text.rsplit("--").next()?.rsplit_once('.'));
        let classes = classes.filter(|(_, class)| *class != "py");
        let modules = classes.flat_map(|(module, _)| module.rsplit('.').next());
        let modules = modules.filter(|module| !has_word(module, TRAINER_WORDS));
        Self { modules: modules.map(str::to_owned).collect(), ..Self::default() }
    }

    fn in_module(code: &str) -> Self {
        let quoted = code.split(['"', '\'']).map(file_name);
        let assets = quoted.filter(|name| {
            ASSET_EXTENSIONS.contains(&extension(name).as_str())
                && !has_word(&name.to_lowercase(), TRAINER_WORDS)
        });
        Self {
            modules: imported(code).map(str::to_owned).collect(),
            assets: assets.map(str::to_owned).collect(),
            ..Self::default()
        }
    }

    fn include(&self, path: &str) -> bool {
        let name = file_name(path);
        self.pictures.contains(path)
            || self.assets.contains(name)
            || name.strip_suffix(".py").is_some_and(|module| self.modules.contains(module))
    }
}

/// The modules that some Python imports, each part of a dotted name by itself.
fn imported(code: &str) -> impl Iterator<Item = &str> {
    let modules = code.lines().map(str::trim_start).filter_map(|line| {
        match line.strip_prefix("from ").and_then(|rest| rest.split_once(" import ")) {
            Some((module, names)) => Some(if module.ends_with('.') { names } else { module }),
            None => line.strip_prefix("import "),
        }
    });
    modules.flat_map(|names| names.split(|c: char| !c.is_alphanumeric() && c != '_'))
}

/// Leaves the model's files among those beside the weights, and returns the others.
pub fn take_unrelated(files: &mut Vec<InputFile>) -> Result<Vec<InputFile>> {
    let mut hidden = Vec::from_iter(files.extract_if(.., |file| is_hidden(&file.path)));
    let is_agent = files.iter().any(|file| file.path == AGENT_FILES[0]);
    let belongs = |path: &str| is_part_of_model(path) || (is_agent && AGENT_FILES.contains(&path));
    let mut others = Vec::from_iter(files.extract_if(.., |file| !belongs(&file.path)));
    // A file that joins the model is searched in its turn.
    let (mut next, mut searched) = (0, 0);
    while next < files.len() && searched < MAX_SEARCHED_FILES {
        if let Some(mentions) = Mentions::of(&files[next], &others)? {
            files.extend(others.extract_if(.., |other| mentions.include(&other.path)));
            searched += 1;
        }
        next += 1;
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    others.append(&mut hidden);
    Ok(others)
}
