//! Learns a chat format by trying its template.
//!
//! Nearly every template only puts fixed text between the pieces of a chat. That text depends on the
//! two pieces, on whether the model is to think, and on whether the last question has been reached. So a
//! table of these gaps stands for the template. A kind of chat that contradicts the table is left out of it.

use std::collections::BTreeMap;

use super::probes::{self, CHATS, ChatPiece, FIRST_ANSWER, Mark, NEWLINES, SPACES, SYSTEM};
use crate::engine::base::error::Result;
use crate::engine::chat::{Rendered, Template, around, unusable};

const MAX_GAP_BYTES: usize = 16 << 10;

/// A place between two pieces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub next: ChatPiece,
    pub after: ChatPiece,
    /// Whether no user message comes after the next piece.
    pub is_latest: bool,
    pub thinks: Option<bool>,
}

/// What a template takes off one end of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trim {
    Nothing,
    Newlines,
    Whitespace,
}

#[derive(Clone, PartialEq)]
pub struct Filling {
    pub text: String,
    /// These apply to the start and the end of the next piece.
    pub trims: [Trim; 2],
}

#[derive(Clone, Default)]
pub struct ChatFormat {
    pub gaps: BTreeMap<Gap, Filling>,
    /// Whether the system message stands before the last question, as in Mistral's older templates.
    pub moves_system: bool,
    /// Records whether an answer's thinking is shown. The key's `thinks` and `is_latest` name the case.
    pub shows_thought: BTreeMap<Gap, bool>,
    /// The kinds of chat that the table cannot follow.
    pub left_out: Vec<&'static str>,
}

impl Trim {
    /// Looks for a padded piece in the prompts of a chat with each padding.
    fn find(spaced: &str, broken: &str, padded: impl Fn(&str) -> String) -> Self {
        match (spaced.contains(&padded(SPACES)), broken.contains(&padded(NEWLINES))) {
            (true, true) => Self::Nothing,
            (true, false) => Self::Newlines,
            (false, _) => Self::Whitespace,
        }
    }
}

impl ChatFormat {
    /// Fails if the template cannot even write one question. With `adds_bos`, the runtime begins every
    /// prompt with that token by itself.
    pub fn learn(template: &Template, adds_bos: bool) -> Result<Self> {
        let modes: &[_] = match template.jinja.contains("enable_thinking") {
            true => &[None, Some(true), Some(false)],
            false => &[None],
        };
        let mut tried = Vec::new();
        let mut chats = Vec::new();
        for (kind, all) in CHATS {
            for (letters, &thinks) in all.iter().flat_map(|it| modes.iter().map(move |m| (it, m))) {
                let marks = probes::marks(letters);
                chats.extend(["", SPACES, NEWLINES].map(|pad| probes::chat(&marks, thinks, pad)));
                tried.push((kind, *letters, thinks));
            }
        }
        let mut prompts = template.render(&chats)?;
        prompts[0].as_ref().map_err(|problem| unusable(problem))?;
        for prompt in prompts.iter_mut().flatten().filter(|_| adds_bos) {
            *prompt = template.without_bos(prompt).to_owned();
        }
        let tried = Vec::from_iter(tried.into_iter().zip(prompts.chunks(3)));
        let moves_system = tried.iter().any(|((_, letters, _), prompts)| {
            let marks = probes::marks(letters);
            let place = |at: usize| prompts[0].as_ref().ok()?.find(&marks[at].text);
            *letters == "SUAU" && place(0) > place(1)
        });
        let mut format = Self { moves_system, ..Self::default() };
        for of_kind in tried.chunk_by(|((one, ..), _), ((other, ..), _)| one == other) {
            let mut extended = format.clone();
            let agrees = of_kind.iter().all(|&((_, letters, thinks), prompts)| {
                format.has_left_out_start_of(letters)
                    || extended.record(prompts, probes::marks(letters), thinks).is_some()
            });
            let ((kind, ..), _) = of_kind[0];
            if agrees {
                format = extended;
            } else {
                format.left_out.push(kind);
            }
        }
        Ok(format)
    }

    /// Returns the text between two pieces, as it is from the last question on.
    pub fn gap(&self, after: ChatPiece, next: ChatPiece) -> Option<&str> {
        let gap = Gap { next, after, is_latest: true, thinks: None };
        self.gaps.get(&gap).map(|filling| filling.text.as_str())
    }

    pub fn takes_first_answer(&self) -> bool {
        let is_first = |gap: &Gap| (gap.after, gap.next) == (ChatPiece::Start, ChatPiece::Answer);
        self.gaps.keys().any(is_first)
    }

    /// Such a chat would only show again what is known, and take another kind down with it.
    fn has_left_out_start_of(&self, letters: &str) -> bool {
        let begins_with_answer = !letters.trim_start_matches('S').starts_with('U');
        (letters.starts_with('S') && self.left_out.contains(&SYSTEM))
            || (begins_with_answer && self.left_out.contains(&FIRST_ANSWER))
    }

    /// Adds the gaps of a chat, whose `prompts` are those without padding, with spaces and with newlines.
    /// Returns `None` if the gaps cannot be found, or contradict earlier ones.
    fn record(
        &mut self,
        prompts: &[Rendered],
        mut marks: Vec<Mark>,
        thinks: Option<bool>,
    ) -> Option<()> {
        // A chat that the template refuses has no right prompt.
        let [Ok(prompt), Ok(spaced), Ok(broken)] = prompts else { return Some(()) };
        if self.moves_system && marks[0].piece == ChatPiece::System {
            let question = marks.iter().rposition(|mark| mark.piece == ChatPiece::User)?;
            marks[0].is_latest = true;
            marks[..question].rotate_left(1);
        }
        for mark in marks.iter().filter(|mark| mark.piece == ChatPiece::Thought) {
            let case = Gap {
                next: mark.piece,
                after: ChatPiece::Start,
                is_latest: mark.is_latest,
                thinks,
            };
            let is_shown = prompt.contains(&mark.text);
            (*self.shows_thought.entry(case).or_insert(is_shown) == is_shown).then_some(())?;
        }
        marks.retain(|mark| mark.piece != ChatPiece::Thought || prompt.contains(&mark.text));
        let texts = around(prompt, &Vec::from_iter(marks.iter().map(|mark| mark.text.as_str())))?;
        let step = |Mark { piece, text, is_latest }: &Mark| {
            let start = Trim::find(spaced, broken, |padding| format!("{padding}{text}"));
            let end = Trim::find(spaced, broken, |padding| format!("{text}{padding}"));
            (*piece, *is_latest, [start, end])
        };
        let mut steps = Vec::from_iter(marks.iter().map(step));
        if marks.last()?.piece != ChatPiece::Prefill {
            steps.push((ChatPiece::End, true, [Trim::Nothing; 2]));
        }
        let mut after = ChatPiece::Start;
        for ((next, is_latest, trims), text) in steps.into_iter().zip(texts) {
            let filling = Filling { text: text.to_owned(), trims };
            let known = self.gaps.entry(Gap { next, after, is_latest, thinks });
            let agrees = *known.or_insert_with(|| filling.clone()) == filling;
            (agrees && text.len() <= MAX_GAP_BYTES).then_some(())?;
            after = next;
        }
        Some(())
    }
}
