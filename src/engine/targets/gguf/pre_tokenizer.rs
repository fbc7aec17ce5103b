//! Chooses the name under which llama.cpp tokenizes as a byte-level BPE tokenizer does.
//!
//! A name decides both how text is cut into words, and whether a word that is in the vocabulary is
//! one token whatever the merges would make of it.

use serde_json::{Map, Value, json};
use tokenizers::Decoder;
use tokenizers::decoders::byte_level::ByteLevel;

use super::tokens::{NORMAL, Token};
use crate::engine::base::error::{Fault, Result, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::families::tokenizers as known;
use crate::engine::model::tokenize;

const OPTION: &str = "tokenizer_pre";

pub struct ByteLevelBpe<'a> {
    pub tokens: &'a [Token],
    pub merges: &'a [String],
    pub pre_tokenizer: &'a Value,
    pub ignores_merges: bool,
    /// This is the name that has the tokenizer's rules for cutting text, if quantd knows one.
    pub recognized: Option<&'static str>,
}

impl ByteLevelBpe<'_> {
    /// `chosen` is the job's `tokenizer_pre`.
    pub fn name<'n>(&self, chosen: Option<&'n str>) -> Result<&'n str> {
        chosen.map(|chosen| self.check_choice(chosen)).transpose()?;
        let name = chosen.or(self.recognized).ok_or_else(|| {
            Fault::UnsupportedTokenizer.because(
                "`tokenizer.json` splits text in a way that quantd does not know by llama.cpp's name, and a wrong one would \
                 tokenize badly without any error; if you know the name, give it as `tokenizer_pre`",
            )
        })?;
        if !known::is_tested(name) || known::forces_whole_words(name) == self.ignores_merges {
            return Ok(name);
        }
        let Some(word) = self.unmerged_word()? else { return Ok(name) };
        let other = known::twin_of(name, self.ignores_merges);
        if let Some(other) = other.filter(|_| chosen.is_none()) {
            return Ok(other);
        }
        let (theirs, ours) = match self.ignores_merges {
            true => ("several tokens", "one"),
            false => ("one token", "several"),
        };
        let advice = other.map_or_else(
            || "correct `ignore_merges` in `tokenizer.json` if that is wrong, or use another format".into(),
            |other| format!("give `{other}` as `{OPTION}`"),
        );
        Err(Fault::UnsupportedTokenizer.because(format!(
            "with the pre-tokenizer `{name}`, llama.cpp would make {theirs} of `{}`, and the model's tokenizer makes {ours}; {advice}",
            excerpt(&word)
        )))
    }

    fn check_choice(&self, chosen: &str) -> Result<()> {
        if let Some(meant) = known::likely_typo_of(chosen) {
            let problem = format!("llama.cpp has no `{chosen}`; did you mean `{meant}`?");
            return Err(invalid(OPTION, problem));
        }
        match self.recognized {
            Some(own) if !known::cut_alike(own, chosen) => Err(invalid(
                OPTION,
                format!(
                    "the tokenizer has the rules of `{own}`, which `{chosen}` is not known to have; leave the option out"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Finds a word of the vocabulary that its merges leave in pieces. Without one, `ignore_merges`
    /// changes nothing. That is the usual case, since training makes each token by a merge.
    fn unmerged_word(&self) -> Result<Option<String>> {
        let all = Vec::from_iter((0..).zip(self.tokens));
        let model = json!({"type": "BPE", "vocab": vocabulary(&all), "merges": self.merges});
        let normal = Vec::from_iter(all.into_iter().filter(|(_, token)| token.kind == NORMAL));
        let texts = Vec::from_iter(normal.iter().map(|(_, token)| token.text.as_str()));
        let merged = normal.iter().zip(encode(json!({"model": model}), &texts)?);
        let unmerged = merged.filter(|((id, _), found)| found[..] != [*id]);
        let unmerged = Vec::from_iter(unmerged.map(|(entry, _)| *entry));
        if unmerged.is_empty() {
            return Ok(None);
        }

        // A placeholder such as `<unused_7>` does not count, since the pre-tokenizer cuts it first.
        let decode = |(_, token): &(u32, &Token)| {
            ByteLevel::default().decode(vec![token.text.clone()]).unwrap_or_default()
        };
        let words = Vec::from_iter(unmerged.iter().map(decode));
        let model = json!({"type": "BPE", "vocab": vocabulary(&unmerged), "merges": [], "ignore_merges": true});
        let whole = json!({"pre_tokenizer": self.pre_tokenizer, "model": model});
        let found = encode(whole, &Vec::from_iter(words.iter().map(String::as_str)))?;
        let first = unmerged.iter().zip(found).position(|((id, _), found)| found == [*id]);
        Ok(first.map(|position| words[position].clone()))
    }
}

fn vocabulary(tokens: &[(u32, &Token)]) -> Map<String, Value> {
    tokens.iter().map(|&(id, token)| (token.text.clone(), id.into())).collect()
}

fn encode(definition: Value, texts: &[&str]) -> Result<Vec<Vec<u32>>> {
    let unusable = |problem| {
        Fault::UnsupportedTokenizer.because(format!("`tokenizer.json` cannot be run: {problem}"))
    };
    Ok(tokenize::encode(&definition.to_string(), texts)?.map_err(unusable)?.texts)
}
