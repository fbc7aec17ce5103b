//! The chats that a template is tried on. Each piece of a message is a unique marker text.

use serde_json::{Value, json};

use crate::engine::chat::Chat;

/// What a prompt is made of, besides the template's own text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChatPiece {
    Start,
    System,
    LaterSystem,
    User,
    Thought,
    Answer,
    /// The model is to continue this answer.
    Prefill,
    End,
}

pub const QUESTIONS: &str = "questions and answers";
pub const SYSTEM: &str = "a system message";
pub const FIRST_ANSWER: &str = "an answer before the first question";
pub const THOUGHTS: &str = "earlier thinking";
pub const TAGGED_THOUGHTS: &str = "thinking within an answer";
pub const THOUGHT_END: &str = "</think>";

/// Chats by what they show, the more usual first. A letter is a piece: `S` system, `U` user, `T` thought,
/// `A` answer, `P` prefill, `I` an answer that has its thinking between tags.
pub const CHATS: [(&str, &[&str]); 7] = [
    (QUESTIONS, &["U", "UAU", "UAUAU"]),
    (SYSTEM, &["SU", "SUAU", "SUAUAU"]),
    (FIRST_ANSWER, &["AU", "SAU", "AUAU"]),
    ("a later system message", &["US", "USU", "USAU", "UASU", "UAUS", "SUASU", "UASUAU"]),
    ("a prefilled answer", &["UP", "SUP", "UAUP"]),
    (THOUGHTS, &["UTAU", "UTP", "UTAUAU", "UTAUTAU", "UTAUP", "TAU", "STAU"]),
    (TAGGED_THOUGHTS, &["UIU", "UIUAU"]),
];

/// Each chat is also tried with these around every message. No template has such runs of its own.
pub const SPACES: &str = "\t\t\t\t\t\t\t";
pub const NEWLINES: &str = "\n\n\n\n\n\n\n";

pub struct Mark {
    pub piece: ChatPiece,
    pub text: String,
    /// Whether no user message comes after the one that holds this mark.
    pub is_latest: bool,
}

pub fn marks(letters: &str) -> Vec<Mark> {
    let last_question = letters.rfind('U').unwrap_or(0);
    let mark = |(at, letter)| {
        let piece = match letter {
            'S' if at == 0 => ChatPiece::System,
            'S' => ChatPiece::LaterSystem,
            'U' => ChatPiece::User,
            'T' => ChatPiece::Thought,
            'P' => ChatPiece::Prefill,
            _ => ChatPiece::Answer,
        };
        let text = match letter {
            'I' => format!("<think>Qthought{at}Z{THOUGHT_END}Qtext{at}Z"),
            _ => format!("Qtext{at}Z"),
        };
        Mark { piece, text, is_latest: at >= last_question }
    };
    letters.char_indices().map(mark).collect()
}

/// Each piece has `padding` at both ends.
pub fn chat(marks: &[Mark], thinks: Option<bool>, padding: &str) -> Chat {
    let (mut messages, mut thought) = (Vec::<Value>::new(), None);
    for Mark { piece, text, .. } in marks {
        let text = format!("{padding}{text}{padding}");
        let role = match piece {
            ChatPiece::System | ChatPiece::LaterSystem => "system",
            ChatPiece::User => "user",
            ChatPiece::Thought => {
                thought = Some(text);
                continue;
            }
            _ => "assistant",
        };
        let mut message = json!({"role": role, "content": text});
        if let Some(thought) = thought.take() {
            // Templates know it by either name.
            message["reasoning_content"] = thought.as_str().into();
            message["thinking"] = thought.into();
        }
        messages.push(message);
    }
    let is_prefilled = marks.last().is_some_and(|mark| mark.piece == ChatPiece::Prefill);
    Chat { enable_thinking: thinks, ..Chat::new(&messages.into(), !is_prefilled) }
}
