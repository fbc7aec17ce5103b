//! A Modelfile, for `ollama create`. Ollama's templates are Go's and not Jinja's, so one is derived
//! from what the model's own makes of some chats.

mod chat_format;
mod go;
mod probes;

use serde_json::{Map, Value, json};

use self::chat_format::{ChatFormat, PLAIN};
use self::go::Tags;
use self::probes::{ChatMode, ChatPiece};
use super::sampling;
use crate::engine::base::error::{Error, Result};
use crate::engine::chat::{Chat, Template};
use crate::engine::containers::gguf::Metadata;
use crate::engine::options::Runtime;
use crate::engine::recipe::Findings;

const THINKING_TAGS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<seed:think>", "</seed:think>"]];
const WITH_TOOLS: ChatMode = ChatMode { has_tools: true, ..PLAIN };

pub fn modelfile(weights: &str, metadata: &Metadata, findings: &mut Findings) -> Result<String> {
    let start = format!("FROM ./{weights}\n");
    let sampling = sampling::parameters(metadata);
    let Some(template) = template(metadata) else { return Ok(start + &sampling) };
    let adds_bos = metadata.flag("tokenizer.ggml.add_bos_token") == Some(true);
    let mut format = match ChatFormat::learn(&template, adds_bos) {
        Err(Error::Input { message, .. }) => {
            findings.mark_unsupported(Runtime::Ollama, &message);
            findings.warn(
                "no_ollama_template",
                format!("the Modelfile has no TEMPLATE, since {message}"),
            );
            return Ok(start + &sampling);
        }
        learned => learned?,
    };
    let thinking =
        THINKING_TAGS.into_iter().find(|tags| tags.iter().all(|tag| template.jinja.contains(tag)));
    let parser = parser(&format, thinking.is_some());
    if format.tools.is_some() && parser.is_none() && tool_call_tag(&format).is_none() {
        format.forget_tools();
    }
    if !format.differences.is_empty() {
        let kinds = Vec::from_iter(format.differences.iter().copied()).join("; ");
        let message = format!(
            "in Ollama, prompts will differ from those of the model's template for: {kinds}"
        );
        findings.warn("ollama_template_differs", message);
    }
    let go = format.go_template(&Tags { thinking, tool_call: tool_call_tag(&format) });
    let parser = parser.map(|name| format!("PARSER {name}\n")).unwrap_or_default();
    let mut stops = Vec::from_iter(stop(&template, &format)?);
    for text in ["eot", "eom", "fim_pad"].into_iter().filter_map(|role| token(metadata, role)) {
        if leading_tag(text) == Some(text) && !stops.iter().any(|known| known == text) {
            stops.push(text.to_owned());
        }
    }
    let stops = String::from_iter(stops.iter().map(|tag| format!("PARAMETER stop \"{tag}\"\n")));
    Ok(format!("{start}TEMPLATE \"\"\"{go}\"\"\"\n{parser}{stops}{sampling}"))
}

/// What a Modelfile says, as Ollama's API takes it.
#[derive(Debug, Default, PartialEq)]
pub struct Modelfile<'a> {
    pub weights: &'a str,
    pub template: Option<&'a str>,
    pub parser: Option<&'a str>,
    pub parameters: Map<String, Value>,
}

impl<'a> Modelfile<'a> {
    /// Reads only what [`modelfile`] writes.
    pub fn read(text: &'a str) -> Option<Self> {
        let (weights, rest) = text.strip_prefix("FROM ./")?.split_once('\n')?;
        let template =
            rest.strip_prefix("TEMPLATE \"\"\"").and_then(|it| it.rsplit_once("\"\"\"\n"));
        let (template, rest) =
            template.map_or((None, rest), |(template, rest)| (Some(template), rest));
        let lines =
            |start: &'static str| rest.lines().filter_map(move |line| line.strip_prefix(start));
        let given = lines("PARAMETER ").filter_map(|line| line.split_once(' '));
        let (stops, numbers): (Vec<_>, Vec<_>) = given.partition(|&(name, _)| name == "stop");
        let number =
            |(name, text): (&str, &str)| Some((name.to_owned(), text.parse::<Value>().ok()?));
        let mut parameters: Map<_, _> = numbers.into_iter().filter_map(number).collect();
        if !stops.is_empty() {
            parameters.insert(
                "stop".into(),
                stops.iter().map(|(_, tag)| tag.trim_matches('"')).collect(),
            );
        }
        Some(Self { weights, template, parser: lines("PARSER ").next(), parameters })
    }
}

fn token<'m>(metadata: &'m Metadata, role: &str) -> Option<&'m str> {
    let id = metadata.number(&format!("tokenizer.ggml.{role}_token_id"))?;
    metadata.texts("tokenizer.ggml.tokens").nth(id as usize)
}

fn template(metadata: &Metadata) -> Option<Template> {
    let token = |role: &str| Some((format!("{role}_token"), token(metadata, role)?.to_owned()));
    let jinja = metadata.text("tokenizer.chat_template")?.to_owned();
    Some(Template { jinja, tokens: ["bos", "eos"].into_iter().filter_map(token).collect() })
}

/// Returns the tag that a text begins with, if it is safe to write without quoting.
fn leading_tag(text: &str) -> Option<&str> {
    let text = text.trim_start();
    let tag = &text[..=text.find(['>', ']']).filter(|_| text.starts_with(['<', '[']))?];
    tag.chars().all(|c| c.is_alphanumeric() || "<>[]|/_:｜▁".contains(c)).then_some(tag)
}

/// Returns the tag that ends the last answer, or else the one after an earlier answer. In gpt-oss,
/// the latter also ends the thinking before an answer.
fn stop(template: &Template, format: &ChatFormat) -> Result<Option<String>> {
    const ANSWER: &str = "QanswerZ";
    let turns =
        json!([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": ANSWER}]);
    let ended = template.render(&[Chat::new(&turns, false)])?.pop().and_then(|text| text.ok());
    let last = ended.as_deref().and_then(|text| leading_tag(text.rsplit_once(ANSWER)?.1));
    let earlier = format.gap(ChatPiece::Answer, ChatPiece::User, PLAIN).and_then(leading_tag);
    Ok(last.or(earlier).map(str::to_owned))
}

/// Returns the tag that begins a call with JSON arguments, which Ollama then parses by itself.
fn tool_call_tag(format: &ChatFormat) -> Option<&str> {
    let call = format
        .gap(ChatPiece::User, ChatPiece::Call, WITH_TOOLS)
        .filter(|_| format.has_json_arguments())?;
    let prompt = format.gap(ChatPiece::User, ChatPiece::End, WITH_TOOLS)?;
    let differing =
        call.char_indices().zip(prompt.chars()).find(|((_, ours), theirs)| ours != theirs);
    let shared = call.get(..differing.map_or(prompt.len(), |((at, _), _)| at))?;
    // The prompt may end in a tag that begins as this one does.
    let open = shared.rfind(['<', '[']).filter(|&at| !shared[at..].contains(['>', ']']));
    let written = &call[open.unwrap_or(shared.len())..];
    let written = THINKING_TAGS
        .iter()
        .find_map(|[_, close]| call.rsplit_once(close))
        .map_or(written, |(_, after)| after);
    leading_tag(written).or(written.trim_start().starts_with('{').then_some("{"))
}

/// Chooses one of Ollama's built-in parsers, for calls whose arguments are keys and values.
fn parser(format: &ChatFormat, can_think: bool) -> Option<&'static str> {
    let key = format.gap(ChatPiece::Call, ChatPiece::Key, WITH_TOOLS)?;
    let modes = [PLAIN, ChatMode { thinks: Some(true), ..PLAIN }];
    let mut prompts =
        modes.into_iter().filter_map(|mode| format.gap(ChatPiece::User, ChatPiece::End, mode));
    let begins_thinking = prompts.any(|prompt| prompt.trim_end().ends_with("<think>"));
    match (key.contains("<parameter="), key.contains("<arg_key>")) {
        (true, _) if begins_thinking => Some("qwen3.5"),
        (true, _) if !can_think => Some("qwen3-coder"),
        (_, true) if begins_thinking => Some("glm-4.7"),
        _ => None,
    }
}
