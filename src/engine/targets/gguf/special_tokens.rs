//! Which tokens begin and end a text, and the chat template.

use serde_json::Value;

use super::tokens::Token;
use crate::engine::base::Warning;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::names;
use crate::engine::checkpoint::side_files::read_or_default;
use crate::engine::checkpoint::{InputFile, tokenizer};
use crate::engine::containers::gguf::Metadata;
use crate::engine::spec::Config;

/// Hugging Face's name for a role, and GGUF's, misspelling included.
const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];
/// llama.cpp stops at these without being told.
const KNOWN_STOPS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
];
/// llama.cpp also stops at the tokens of these roles. It makes no other use of the last.
const STOP_ROLES: [&str; 3] = ["eot", "eom", "fim_pad"];

pub struct SpecialTokens<'a> {
    pub files: &'a [InputFile],
    pub config: &'a Config,
    /// The steps of the tokenizer's post-processor.
    pub processors: Vec<&'a Value>,
    /// This is `tokenizer_config.json`.
    pub settings: &'a Value,
    pub tokens: &'a [Token],
}

impl SpecialTokens<'_> {
    fn id_of(&self, text: &str) -> Option<usize> {
        self.tokens.iter().rposition(|token| token.text == text)
    }

    /// Returns the ids in a setting that holds one or several.
    fn ids(&self, setting: &Value) -> Vec<usize> {
        let listed = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
        listed
            .iter()
            .filter_map(Value::as_u64)
            .map(|id| id as usize)
            .filter(|&id| id < self.tokens.len())
            .collect()
    }

    /// Returns the token, if any, that the post-processor adds at one end. The outer `None` means
    /// that there is no post-processor.
    fn appended(&self, role: &str) -> Option<Option<usize>> {
        let template = self.processors.iter().find_map(|processor| processor["single"].as_array());
        let Some(template) = template else { return self.processors.first().map(|_| None) };
        let end = if role == "bos" { template.first() } else { template.last() };
        Some(end.and_then(|end| self.id_of(end["SpecialToken"]["id"].as_str()?)))
    }

    fn named(&self, role: &str) -> Option<usize> {
        let named = &self.settings[format!("{role}_token")];
        tokenizer::token_text(named).and_then(|text| self.id_of(text))
    }

    /// llama.cpp adds these very tokens to a text, so the post-processor's choice has priority.
    fn id_for(&self, role: &str) -> Option<usize> {
        let appended = self.appended(role).flatten().filter(|_| role == "bos" || role == "eos");
        appended
            .or(self.named(role))
            .or(self.ids(self.config.get(&format!("{role}_token_id"))).first().copied())
    }

    pub fn describe(&self, is_bytes: bool, metadata: &mut Metadata) -> Result<Vec<Warning>> {
        for (role, name) in ROLES {
            self.id_for(role)
                .into_iter()
                .for_each(|id| metadata.set(format!("tokenizer.ggml.{name}_token_id"), id as u32));
        }
        for role in ["bos", "eos"] {
            let by_template = self.appended(role).map(|token| token.is_some());
            let adds = by_template.or(self.settings[format!("add_{role}_token")].as_bool());
            metadata.set(
                format!("tokenizer.ggml.add_{role}_token"),
                adds.unwrap_or(role == "bos" && !is_bytes),
            );
        }
        if let Some(cleans) = self.settings["clean_up_tokenization_spaces"].as_bool() {
            metadata.set("tokenizer.ggml.clean_spaces", cleans);
        }
        let generation = Value::Object(read_or_default(self.files, "generation_config.json")?);
        self.describe_stops(&generation, metadata)?;
        let suppressed = self.ids(&generation["suppress_tokens"]);
        if !suppressed.is_empty() {
            let ids = Vec::from_iter(suppressed.into_iter().map(|id| id as i32));
            metadata.set("tokenizer.ggml.suppress_tokens", ids);
        }
        let mut warnings = Vec::new();
        let mut warn = |code, message: &str| warnings.push(Warning::new(code, message));
        let stated = self.settings["add_bos_token"].as_bool();
        if stated.zip(self.appended("bos")).is_some_and(|(stated, token)| stated != token.is_some())
        {
            let message = "`add_bos_token` in `tokenizer_config.json` contradicts `tokenizer.json`; transformers ignores it \
                           too, so the file gives the original's tokens";
            warn("bos_setting_ignored", message);
        }
        if !self.describe_templates(metadata)? {
            let message = "the folder has no chat template, so the model will only continue text";
            warn("no_chat_template", message);
        }
        Ok(warnings)
    }

    fn describe_stops(&self, generation: &Value, metadata: &mut Metadata) -> Result<()> {
        let mut stops = [&generation["eos_token_id"], self.config.get("eos_token_id")]
            .map(|ids| self.ids(ids))
            .concat();
        let eos = self.id_for("eos");
        stops
            .retain(|&id| Some(id) != eos && !KNOWN_STOPS.contains(&self.tokens[id].text.as_str()));
        stops.sort_unstable();
        stops.dedup();
        if let Some(named) = self.named("eos").filter(|&id| Some(id) != eos) {
            stops.retain(|&id| id != named);
            stops.insert(0, named);
        }
        if stops.len() > STOP_ROLES.len() {
            let texts = Vec::from_iter(stops.iter().map(|&id| &self.tokens[id].text));
            return Err(Fault::UnsupportedTokenizer.because(format!(
                "GGUF has room for {} stop tokens besides the EOS, and the model has {}; take those that no answer \
                 ends with out of `eos_token_id` in `generation_config.json` and `config.json`",
                STOP_ROLES.len(),
                names::list(&texts),
            )));
        }
        for (role, id) in STOP_ROLES.into_iter().zip(stops) {
            metadata.set(format!("tokenizer.ggml.{role}_token_id"), id as u32);
        }
        Ok(())
    }

    /// Returns whether there is a default template.
    fn describe_templates(&self, metadata: &mut Metadata) -> Result<bool> {
        let mut templates = tokenizer::chat_templates(self.files, self.settings)?;
        let default = templates.remove("default");
        default.iter().for_each(|text| metadata.set("tokenizer.chat_template", text.as_str()));
        let as_key = |name: &String| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let names = Vec::from_iter(templates.keys().map(as_key));
        for (name, text) in names.iter().zip(templates.values()) {
            metadata.set(format!("tokenizer.chat_template.{name}"), text.as_str());
        }
        if !names.is_empty() {
            let names = Vec::from_iter(names.iter().map(String::as_str));
            metadata.set("tokenizer.chat_templates", names);
        }
        Ok(default.is_some())
    }
}
