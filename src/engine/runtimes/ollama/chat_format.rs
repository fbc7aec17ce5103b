//! Learns a chat format by trying its template.
//!
//! Nearly every template only puts fixed text between the pieces of a chat. That text depends on the
//! two pieces, on the request's mode, and on whether the last question has been reached. So a table of
//! these gaps stands for the template. Where the tried chats contradict such a table, we say so.

use std::collections::{BTreeMap, BTreeSet};

use super::probes::{self, CALL_ID, CHATS, ChatMode, ChatPiece, Mark, ProbeChat, TOOL_CALLS};
use crate::engine::base::error::Result;
use crate::engine::chat::{Chat, Template, around, unusable};

/// This private-use character stands for the list of tools in a gap.
pub const TOOLS: &str = "\u{e000}";
pub const PLAIN: ChatMode = ChatMode { has_tools: false, thinks: None };
const MAX_GAP_BYTES: usize = 16 << 10;
/// This template writes `messages[0]` as JSON, with the indent `messages[1]`.
const RESPELL: &str = "{{ messages[0] | tojson(indent=messages[1]) }}";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub next: ChatPiece,
    pub after: ChatPiece,
    /// Whether no user message comes after the next piece.
    pub is_latest: bool,
    pub mode: ChatMode,
}

/// How a template lists tools, each as JSON.
pub struct ToolList {
    /// Whether each tool is written with its wrapper, and not only as its `function`.
    pub is_whole: bool,
    pub indent: Option<usize>,
    pub separator: String,
    /// This is the list as the template writes it for the probes' tools.
    text: String,
}

#[derive(Default)]
pub struct ChatFormat {
    pub gaps: BTreeMap<Gap, String>,
    /// This is `None` if the template takes no tools, or not in a way that a table can follow.
    pub tools: Option<ToolList>,
    /// Whether the system message stands before the last question, as in Mistral's older templates.
    pub moves_system: bool,
    /// Whether what an answer says before its calls is shown.
    pub shows_preamble: bool,
    /// Records whether an answer's thinking is shown. The key's mode and `is_latest` name the case.
    pub shows_thought: BTreeMap<Gap, bool>,
    /// The pieces that lose the whitespace around them.
    pub trimmed: BTreeSet<ChatPiece>,
    /// The kinds of chat whose prompts the table gets wrong.
    pub differences: BTreeSet<&'static str>,
}

impl ToolList {
    /// Finds the list in the prompt for one question with the probes' tools.
    fn find(prompt: &str) -> Result<Option<Self>> {
        let styles = [true, false]
            .into_iter()
            .flat_map(|is_whole| [None, Some(4), Some(2)].map(|indent| (is_whole, indent)));
        let chats = styles.clone().flat_map(|(is_whole, indent)| {
            [1, 2].map(|number| {
                let tool = if is_whole { probes::tool(number) } else { probes::function(number) };
                Chat::of_json(format!("[{tool}, {}]", serde_json::json!(indent)))
            })
        });
        let spelled = Template { jinja: RESPELL.into(), ..Template::default() }
            .render(&Vec::from_iter(chats))?;
        Ok(styles.zip(spelled.chunks(2)).find_map(|((is_whole, indent), pair)| {
            let [Ok(first), Ok(second)] = pair else { return None };
            let separator = around(prompt, &[first, second])?[1].to_owned();
            Some(Self { is_whole, indent, text: format!("{first}{separator}{second}"), separator })
        }))
    }
}

impl ChatFormat {
    /// With `adds_bos`, the runtime begins every prompt with that token by itself.
    pub fn learn(template: &Template, adds_bos: bool) -> Result<Self> {
        let with_tools = ChatMode { has_tools: true, ..PLAIN };
        let first = [
            ("U", PLAIN, ""),
            ("U", with_tools, ""),
            ("SUAU", PLAIN, " "),
            ("UAU", PLAIN, " "),
            ("UACR", with_tools, " "),
        ];
        let probes = first.map(|(letters, mode, padding)| ProbeChat::new(letters, mode, padding));
        let (chats, marks): (Vec<_>, Vec<_>) =
            probes.into_iter().map(|probe| (probe.chat, probe.marks)).unzip();
        let prompts = template.render(&chats)?;
        let plain = prompts[0].as_ref().map_err(|problem| unusable(problem))?;
        let mut format = Self::default();
        if let Some(listing) = prompts[1].as_ref().ok().filter(|&listing| listing != plain) {
            format.tools = ToolList::find(listing)?;
            format.differences.extend(format.tools.is_none().then_some(TOOL_CALLS));
        }
        for (prompt, marks) in prompts.iter().zip(&marks).skip(2) {
            let Ok(prompt) = prompt else { continue };
            let is_trimmed = |mark: &&Mark| {
                prompt.contains(&mark.text) && !prompt.contains(&format!(" {} ", mark.text))
            };
            format.trimmed.extend(marks.iter().filter(is_trimmed).map(|mark| mark.piece));
        }
        if let (Ok(prompt), [system, question, ..]) = (&prompts[2], &marks[2][..]) {
            format.moves_system = prompt.find(&system.text) > prompt.find(&question.text);
        }
        format.shows_preamble =
            prompts[4].as_ref().is_ok_and(|prompt| prompt.contains(&marks[4][1].text));
        format.try_chats(template, adds_bos)?;
        if format.gap(ChatPiece::Start, ChatPiece::User, PLAIN).is_none() {
            return Err(unusable("it does not hold the user's message as it was sent"));
        }
        let lacks_call = format.gap(ChatPiece::User, ChatPiece::Call, with_tools).is_none();
        if format.tools.is_some() && lacks_call {
            format.forget_tools();
        }
        Ok(format)
    }

    /// Returns the text between two pieces, as it is from the last question on.
    pub fn gap(&self, after: ChatPiece, next: ChatPiece, mode: ChatMode) -> Option<&str> {
        self.gaps.get(&Gap { next, after, is_latest: true, mode }).map(String::as_str)
    }

    pub fn forget_tools(&mut self) {
        self.tools = None;
        self.gaps.retain(|gap, _| !gap.mode.has_tools);
        self.differences.insert(TOOL_CALLS);
    }

    fn try_chats(&mut self, template: &Template, adds_bos: bool) -> Result<()> {
        let thinking: &[_] = if template.jinja.contains("enable_thinking") {
            &[None, Some(true), Some(false)]
        } else {
            &[None]
        };
        let tools: &[_] = if self.tools.is_some() { &[false, true] } else { &[false] };
        let (mut chats, mut tried) = (Vec::new(), Vec::new());
        for (kind, all) in
            CHATS.into_iter().filter(|&(kind, _)| kind != TOOL_CALLS || self.tools.is_some())
        {
            for (&has_tools, &thinks) in
                tools.iter().flat_map(|tools| thinking.iter().map(move |thinks| (tools, thinks)))
            {
                for letters in all {
                    let mode = ChatMode { has_tools, thinks };
                    let ProbeChat { chat, marks } = ProbeChat::new(letters, mode, "");
                    chats.push(chat);
                    tried.push((kind, mode, marks));
                }
            }
        }
        for (prompt, (kind, mode, marks)) in template.render(&chats)?.into_iter().zip(tried) {
            // A chat that the template refuses has no right prompt.
            let Ok(prompt) = prompt else { continue };
            let prompt = if adds_bos { template.without_bos(&prompt) } else { &prompt };
            if self.record(prompt, marks, mode).is_none() {
                self.differences.insert(kind);
            }
        }
        Ok(())
    }

    /// Adds a prompt's gaps. Returns `None` if they cannot be found, or contradict earlier ones.
    fn record(&mut self, prompt: &str, mut marks: Vec<Mark>, mode: ChatMode) -> Option<()> {
        (!prompt.contains(CALL_ID) && !prompt.contains(TOOLS)).then_some(())?;
        let listed = self.tools.as_ref().map(|tools| prompt.replace(&tools.text, TOOLS));
        let prompt = listed.as_deref().unwrap_or(prompt);
        let has_json = marks.iter().any(|mark| {
            mark.piece == ChatPiece::Arguments && mark.text != "{}" && prompt.contains(&mark.text)
        }) || self.gaps.keys().any(|gap| gap.next == ChatPiece::Arguments);
        if self.moves_system && marks[0].piece == ChatPiece::System {
            let question = marks.iter().rposition(|mark| mark.piece == ChatPiece::User)?;
            marks[0].is_latest = true;
            marks[..question].rotate_left(1);
        }
        let mut agrees = true;
        let before_calls = marks.windows(2).filter(|pair| pair[1].piece == ChatPiece::Call);
        let before_calls = Vec::from_iter(before_calls.map(|pair| pair[0].text.clone()));
        for Mark { text, is_latest, .. } in
            marks.iter().filter(|mark| mark.piece == ChatPiece::Thought)
        {
            let case = Gap {
                next: ChatPiece::Thought,
                after: ChatPiece::Start,
                is_latest: *is_latest,
                mode,
            };
            agrees &= *self.shows_thought.entry(case).or_insert(prompt.contains(text))
                == prompt.contains(text);
        }
        marks.retain(|mark| match mark.piece {
            ChatPiece::Thought => prompt.contains(&mark.text),
            // Some templates leave out what an answer says before its calls.
            ChatPiece::Answer if !self.shows_preamble && before_calls.contains(&mark.text) => false,
            ChatPiece::Arguments => has_json,
            ChatPiece::Key | ChatPiece::Value => !has_json,
            _ => true,
        });
        // Empty arguments are no mark of their own, and the chats with full ones have these gaps.
        if marks.iter().any(|mark| mark.text == "{}") {
            return Some(());
        }
        let texts = around(prompt, &Vec::from_iter(marks.iter().map(|mark| mark.text.as_str())))?;
        let mut nexts = Vec::from_iter(marks.iter().map(|mark| (mark.piece, mark.is_latest)));
        if nexts.last()?.0 != ChatPiece::Prefill {
            nexts.push((ChatPiece::End, true));
        }
        let mut after = ChatPiece::Start;
        for ((next, is_latest), text) in nexts.into_iter().zip(texts) {
            (text.len() <= MAX_GAP_BYTES).then_some(())?;
            let known = self
                .gaps
                .entry(Gap { next, after, is_latest, mode })
                .or_insert_with(|| text.to_owned());
            agrees &= known == text;
            after = next;
        }
        agrees.then_some(())
    }
}
