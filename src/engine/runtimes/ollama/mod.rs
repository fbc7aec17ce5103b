//! How Ollama is to write a model's prompts.
//!
//! Ollama takes the first of these that applies:
//!
//! 1. a renderer that is built into it, which it forces on some architectures;
//! 2. from 0.30, the GGUF's own Jinja template, if that offers more than the Modelfile's Go template. It
//!    counts tools and thinking. A `PARSER`, or Harmony's tags in the Go template, rule this out;
//! 3. the Go template. If the Modelfile has none, Ollama picks a similar one of its own, or before 0.30 sends
//!    the bare messages.
//!
//! So every Modelfile has a Go template, which offers less than the model's own wherever that is possible.
//! It is learned from the model's own, and fails on any chat whose prompt it would get wrong.

mod chat_format;
mod go;
mod modelfile;
mod probes;

use serde_json::json;

use self::chat_format::ChatFormat;
pub use self::modelfile::Modelfile;
use self::probes::{ChatPiece, FIRST_ANSWER, QUESTIONS};
use super::sampling;
use crate::engine::base::error::{Error, Result};
use crate::engine::chat::{Chat, Template};
use crate::engine::containers::gguf::Metadata;
use crate::engine::options::Runtime;
use crate::engine::ports::gguf::OllamaRenderer;
use crate::engine::recipe::Findings;

/// From this version, Ollama runs a GGUF in llama.cpp's server.
pub const WITH_LLAMA_SERVER: &str = "0.30";

/// This key is quantd's own. Ollama is to cut an embedder's texts where sentence-transformers does.
pub const MAX_TEXT_TOKENS: &str = "sentence_transformers.max_seq_length";

const THINKING_TAGS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<seed:think>", "</seed:think>"]];
const HARMONY_TAGS: [&str; 2] = ["<|start|>", "<|end|>"];
/// Without this, llama.cpp's server would give ChatML to a model that has no chat template.
const BARE_PROMPT: &str = "{{ .Prompt }}";
const NO_PROMPT: &str = "Ollama cannot write the prompts of this model";
/// Ollama fails on a renderer that it does not know, where it would otherwise take its own.
const NO_RENDERER: &str = "none-fits-this-chat-template";

/// What a Modelfile says besides the files.
#[derive(Default)]
pub struct Prompting {
    template: String,
    renderer: Option<&'static str>,
    parser: Option<&'static str>,
    parameters: Vec<(&'static str, String)>,
    /// This is the first version whose prompts are right, unless the tested one's are.
    pub requires: Option<&'static str>,
}

impl Prompting {
    /// Ollama forces one of the `renderers` on the model, unless there are none.
    pub fn of(
        metadata: &Metadata,
        renderers: &[OllamaRenderer],
        findings: &mut Findings,
    ) -> Result<Self> {
        let mut parameters = sampling::parameters(metadata);
        parameters.extend(metadata.number(MAX_TEXT_TOKENS).map(|it| ("num_ctx", it.to_string())));
        let Some(template) = template(metadata) else {
            return Ok(Self { template: BARE_PROMPT.into(), parameters, ..Self::default() });
        };
        let mut prompting = Self { template: go::refusal(NO_PROMPT), ..Self::default() };
        prompting.renderer = renderers.first().map(|_| NO_RENDERER);
        let adds_bos = metadata.flag("tokenizer.ggml.add_bos_token") == Some(true);
        match ChatFormat::learn(&template, adds_bos) {
            Err(Error::Input { message, .. }) => {
                findings.mark_unsupported(Runtime::Ollama, &message);
            }
            learned => {
                let format = learned?;
                match renderers {
                    [] => prompting.use_template(&template.jinja, &format, findings),
                    _ => prompting.use_renderer(&template, renderers, findings)?,
                }
                let stops = stops(metadata, &template, &format)?;
                prompting.parameters.extend(stops.iter().map(|tag| ("stop", format!("\"{tag}\""))));
            }
        }
        prompting.parameters.extend(parameters);
        Ok(prompting)
    }

    fn use_template(&mut self, jinja: &str, format: &ChatFormat, findings: &mut Findings) {
        let has_all = |tags: &[&str; 2]| tags.iter().all(|tag| jinja.contains(tag));
        // Ollama looks for these very words.
        let offers_tools = jinja.contains("tools") || jinja.contains("tool_call");
        let offers_thinking = has_all(&THINKING_TAGS[0]);
        let own_wins = offers_tools || offers_thinking;
        // With thinking, the Go template would equal an own template that offers only one thing.
        let thinking =
            THINKING_TAGS.into_iter().find(has_all).filter(|_| offers_tools == offers_thinking);
        let too_old = format!("this chat needs Ollama {WITH_LLAMA_SERVER} or later");
        let is_followed = !format.left_out.contains(&QUESTIONS);
        if own_wins && (!is_followed || has_all(&HARMONY_TAGS)) {
            (self.template, self.requires) = (go::refusal(&too_old), Some(WITH_LLAMA_SERVER));
        } else if own_wins {
            self.template = format.go_template(thinking, &too_old);
        } else if is_followed {
            let failure = "Ollama cannot write the prompt of this model for such a chat";
            self.template = format.go_template(thinking, failure);
            let refused = format.left_out.iter().copied().filter(|&kind| kind != FIRST_ANSWER);
            let refused = Vec::from_iter(refused).join(", or ");
            if !refused.is_empty() {
                let message = format!("Ollama will answer with an error to a chat with {refused}");
                findings.warn("ollama_refuses_chats", message);
            }
        } else {
            let reason = "it needs a Go template for this model, and none gives the prompts of the chat template; use llama.cpp";
            findings.mark_unsupported(Runtime::Ollama, reason);
        }
    }

    /// Ollama would choose by the model's name and size, so the Modelfile names the renderer that fits.
    fn use_renderer(
        &mut self,
        template: &Template,
        renderers: &[OllamaRenderer],
        findings: &mut Findings,
    ) -> Result<()> {
        let [system, user, answer] = [("system", "S"), ("user", "U"), ("assistant", "A")]
            .map(|(role, content)| json!({"role": role, "content": content}));
        let thought = json!({"role": "assistant", "content": "A", "reasoning_content": "T"});
        let chat =
            |messages, thinks| Chat { enable_thinking: Some(thinks), ..Chat::new(&messages, true) };
        let prompts = template.render(&[
            chat(json!([user]), false),
            chat(json!([system, user, answer, user]), true),
            chat(json!([user, thought]), true),
        ])?;
        let [question, longer, with_thought] =
            [0, 1, 2].map(|at| prompts[at].as_deref().unwrap_or(""));
        let is = |prompt: &str, expected: &str| {
            prompt == expected || template.without_bos(prompt) == expected
        };
        let fits = |renderer: &&OllamaRenderer| {
            is(question, renderer.question)
                && renderer.thinking_chats.iter().any(|expected| is(longer, expected))
                && with_thought.contains(renderer.thought)
        };
        match renderers.iter().find(fits) {
            Some(found) => {
                (self.renderer, self.parser) = (Some(found.name), Some(found.parser));
                self.requires = found.requires;
            }
            None => findings.mark_unsupported(
                Runtime::Ollama,
                "it forces prompts of its own on this architecture, and they are not those of the chat template; use llama.cpp",
            ),
        }
        Ok(())
    }

    pub fn modelfile(&self, files: Vec<&str>, requires: Option<&str>) -> String {
        let requires = requires.map(|version| format!("{version}.0"));
        let modelfile = Modelfile {
            files,
            requires: requires.as_deref(),
            template: Some(&self.template),
            renderer: self.renderer,
            parser: self.parser,
            parameters: self.parameters.iter().map(|(name, text)| (*name, text.as_str())).collect(),
        };
        modelfile.to_string()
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

/// The first is the tag that ends the last answer, or else the one after an earlier answer. In gpt-oss, the
/// latter also ends the thinking before an answer.
fn stops(metadata: &Metadata, template: &Template, format: &ChatFormat) -> Result<Vec<String>> {
    const ANSWER: &str = "QanswerZ";
    let turns =
        json!([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": ANSWER}]);
    let ended = template.render(&[Chat::new(&turns, false)])?.pop().and_then(|text| text.ok());
    let last = ended.as_deref().and_then(|text| leading_tag(text.rsplit_once(ANSWER)?.1));
    let earlier = format.gap(ChatPiece::Answer, ChatPiece::User).and_then(leading_tag);
    let mut stops = Vec::from_iter(last.or(earlier).map(str::to_owned));
    for text in ["eot", "eom", "fim_pad"].into_iter().filter_map(|role| token(metadata, role)) {
        if leading_tag(text) == Some(text) && !stops.iter().any(|known| known == text) {
            stops.push(text.to_owned());
        }
    }
    Ok(stops)
}
