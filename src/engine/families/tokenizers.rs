//! llama.cpp's names for tokenizers, most of which it calls after the family that brought them.
//!
//! It has the pre-tokenizers, the rules for splitting text, built in. A wrong name gives no error, only
//! bad tokens, so a tokenizer has to match one exactly.

use serde_json::{Value, json};

use crate::engine::base::names;
use crate::engine::checkpoint::tiktoken::KIMI_PATTERN;
use crate::engine::checkpoint::tokenizer::QWEN_2_PATTERN;

// The values of `tokenizer.ggml.model`.
pub const BYTE_LEVEL: &str = "gpt2";
pub const SCORED_PIECES: &str = "llama";
pub const MERGED_PIECES: &str = "gemma4";
pub const WORD_PIECES: &str = "bert";
pub const UNIGRAM: &str = "t5";

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Each name with the patterns that it applies in turn.
const PATTERNS: [(&str, &[&str]); 8] = [
    ("llama-bpe", &[LLAMA_3]),
    ("kimi-k2", &[KIMI_PATTERN]),
    (
        "lfm2",
        &[
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
        ],
    ),
    ("qwen2", &[QWEN_2_PATTERN]),
    (
        "qwen35",
        &[
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "tekken",
        &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "gpt-4o",
        &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    ),
    (
        "deepseek-v3",
        &[
            r"\p{N}{1,3}",
            "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
            r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##,
        ],
    ),
];

/// The build of llama.cpp in `tested.toml` has these pre-tokenizers.
const NAMES: &str = "\
    a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell command-r dbrx \
    deepseek-coder deepseek-llm deepseek-r1-qwen deepseek-v3 default exaone exaone-moe exaone4 \
    f2llmv2 falcon falcon-h1 falcon3 gemma4 gigachat glm4 gpt-2 gpt-4o gpt3-finnish \
    granite-docling grok-2 hunyuan hunyuan-dense jais jais-2 jina-de jina-es jina-v1-en \
    jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm kanana2 kimi-k2 kormo lfm2 llada-moe \
    llama-bpe llama-v3 llama3 llama4 megrez mellum midm-2.0 minerva-7b minimax-m2 modern-bert mpt \
    olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe sarvam-moe seed-coder smaug-bpe \
    smollm solar-open stablelm2 starcoder superbpe tekken tiny_aya trillion viking youtu";
/// Builds up to December 2026 added these.
const LATER_NAMES: &str = "\
    cohere2moe domyn-edge domyn-small flint glm5 granite-embed-multi-311m granite-embed-multi-97m \
    hy_v4 inkling2 k2-horizon laguna mellum2 minicpm5 mmbert nemotron-3.5-embed soprano spark2_5 \
    talkie tekken-num3 ufakzeka whitespace zonos3";

/// Under these names, llama.cpp takes a word that is in the vocabulary for one token.
const WHOLE_WORDS: &str = "\
    falcon-h1 falcon3 jina-v5-nano lfm2 llama-bpe llama-v3 llama3 midm-2.0 pixtral tekken youtu";

/// Each name is paired with the others under which llama.cpp cuts text by the same rules.
const ALIASES: [(&str, &str); 6] = [
    (
        "llama-bpe",
        "chatglm-bpe dbrx falcon-h1 falcon3 glm4 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0 pixtral smaug-bpe",
    ),
    ("qwen2", "deepseek-r1-qwen f2llmv2 hunyuan kormo megrez solar-open stablelm2"),
    ("gpt-4o", "kanana2 llama4 minimax-m2"),
    ("deepseek-v3", "hunyuan-dense joyai-llm"),
    ("smollm", "codeshell command-r exaone minerva-7b refact starcoder"),
    (
        "gpt-2",
        "a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v2-de jina-v2-es mellum \
         modern-bert mpt olmo phi-2 trillion",
    ),
];

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

pub fn is_tested(name: &str) -> bool {
    lists(NAMES, name)
}

/// Returns the known name that an unknown one is most likely a typo of.
pub fn likely_typo_of(name: &str) -> Option<&'static str> {
    let is_known = is_tested(name) || lists(LATER_NAMES, name);
    let known = NAMES.split(' ').chain(LATER_NAMES.split(' '));
    let nearest = names::nearest(name, known).filter(|_| !is_known)?;
    let distance = strsim::osa_distance(&names::normalize(name), &names::normalize(nearest));
    (distance <= 1).then_some(nearest)
}

/// Whether llama.cpp takes a word that is in the vocabulary for one token, whatever the tokenizer says.
pub fn forces_whole_words(name: &str) -> bool {
    lists(WHOLE_WORDS, name)
}

fn rules_of(name: &str) -> &str {
    ALIASES.iter().find(|(_, others)| lists(others, name)).map_or(name, |(first, _)| first)
}

pub fn cut_alike(one: &str, other: &str) -> bool {
    rules_of(one) == rules_of(other)
}

/// Returns a name that cuts text as this one does, and treats whole words as asked.
pub fn twin_of(name: &str, ignores_merges: bool) -> Option<&'static str> {
    let twin = if ignores_merges { "llama-bpe" } else { "smaug-bpe" };
    cut_alike(name, twin).then_some(twin)
}

/// `steps` are a byte-level tokenizer's pre-tokenizers. With `ignores_merges`, a word that is in the
/// vocabulary is one token, whatever the merges would make of it.
pub fn pre_tokenizer_name(steps: &[&Value], ignores_merges: bool) -> Option<&'static str> {
    let (last, before) = steps.split_last()?;
    (last["type"] == "ByteLevel" && last["add_prefix_space"] != true).then_some(())?;
    match (before, last["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => {
            Some("smollm")
        }
        (_, true) => None,
        (splits, false) => {
            let found: Vec<_> = splits.iter().map(|split| pattern(split)).collect::<Option<_>>()?;
            // Both are `llama-bpe` with the merges followed. The first is for the vocabularies that
            // come from OpenAI's cl100k, as Phi-4's, OLMo's and Granite's do.
            if found == [LLAMA_3] && !ignores_merges {
                return Some(if splits[0]["invert"] == true { "dbrx" } else { "smaug-bpe" });
            }
            PATTERNS.iter().find(|(_, patterns)| found == *patterns).map(|(name, _)| *name)
        }
    }
}

/// Returns a name's pre-tokenizers, and whether a word in the vocabulary is always one token.
pub fn steps_of(name: &str) -> Option<(Vec<Value>, bool)> {
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    let patterns: &[&str] = match rules_of(name) {
        "gpt-2" => return Some((vec![bytes(true)], false)),
        "smollm" => {
            return Some((
                vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
                false,
            ));
        }
        rules => PATTERNS.iter().find(|(known, _)| *known == rules)?.1,
    };
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    Some((patterns.iter().map(split).chain([bytes(false)]).collect(), forces_whole_words(name)))
}

/// Returns the regex whose matches a `Split` step isolates, with line breaks escaped.
fn pattern(split: &Value) -> Option<String> {
    let pattern = split["pattern"]["Regex"].as_str()?;
    // Removing all but the matches is the same for a pattern that leaves nothing unmatched.
    let matches_everything = pattern.contains(r"|\s+(?!\S)|") && !pattern.contains(r"\p{P}");
    let isolates = match split["invert"] == true {
        false => split["behavior"] == "Isolated",
        true => split["behavior"] == "Removed" && matches_everything,
    };
    isolates.then(|| pattern.replace('\r', r"\r").replace('\n', r"\n"))
}
