//! llama.cpp has the rules by which tokenizers split text built in, each under a name. A wrong name
//! gives no error, only bad tokens, so a tokenizer has to match one exactly.

use serde_json::Value;

use crate::engine::checkpoint::tokenizer::QWEN_2_PATTERN;

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Each name with the patterns that it applies in turn.
const PATTERNS: [(&str, &[&str]); 7] = [
    ("llama-bpe", &[LLAMA_3]),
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

/// `steps` are a byte-level tokenizer's pre-tokenizers. With `ignores_merges`, a word that is in the
/// vocabulary is one token, whatever the merges would make of it.
pub fn splitter_name(steps: &[&Value], ignores_merges: bool) -> Option<&'static str> {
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
            // The vocabularies that come from OpenAI's cl100k, as Phi-4's, OLMo's and Granite's do.
            if found == [LLAMA_3] && splits[0]["invert"] == true && !ignores_merges {
                return Some("dbrx");
            }
            PATTERNS.iter().find(|(_, patterns)| found == *patterns).map(|(name, _)| *name)
        }
    }
}

/// The pattern whose matches a step makes pieces of their own, with line breaks escaped.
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
