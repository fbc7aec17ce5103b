//! The chats that a template is tried on, in which each piece of a message is a mark of its own.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::engine::chat::Chat;

/// What a prompt is made of, besides the template's own text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Piece {
    Start,
    System,
    /// A system message that is not the first message.
    LaterSystem,
    User,
    Thought,
    Answer,
    /// An answer that the model is to go on with.
    Prefill,
    /// The name of a tool that is called. Its arguments follow whole, or as keys and values.
    Call,
    Arguments,
    Key,
    Value,
    Result,
    End,
}

/// Chats by what they show, the more usual first. A letter is a piece: `S` system, `U` user, `T` thought,
/// `A` answer, `P` prefill, `C` call, `N` call without arguments, `R` result.
pub const CHATS: [(&str, &[&str]); 7] = [
    ("single questions", &["U", "SU"]),
    ("longer chats", &["UAU", "SUAU", "UAUAU", "SUAUAU"]),
    ("chats that begin with an answer", &["AU", "SAU"]),
    ("a later system message", &["UASU", "UASUAU", "USU"]),
    ("prefilled answers", &["UP", "SUP", "UAUP"]),
    ("earlier thinking", &["UTAU", "UTP", "UTAUAU"]),
    (
        TOOL_CALLS,
        &[
            "UCR", "SUCR", "UAUCR", "UCCRR", "UNNRR", "UACR", "UCRCR", "UCRACR", "UCRAU", "UACRAU",
            "UCCRRAU", "UNNRRAU", "UCRCRAU", "UCRACRAU", "UCRU", "UCRUAU", "UCRP", "UTCR", "UTACR",
            "UCRTCR", "UCRTACR", "UTCRAU", "UTACRAU", "UCRTAU",
        ],
    ),
];
pub const TOOL_CALLS: &str = "tool calls";
/// Mistral's templates take no id of another length.
pub const CALL_ID: &str = "call00001";

/// What a request sets besides its messages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mode {
    pub has_tools: bool,
    pub thinks: Option<bool>,
}

#[derive(Clone)]
pub struct Mark {
    pub piece: Piece,
    pub text: String,
    /// Whether no user's message comes after its own.
    pub is_latest: bool,
}

pub struct Probe {
    pub chat: Chat,
    /// A call has both its arguments whole, and their keys and values.
    pub marks: Vec<Mark>,
}

/// The part of a tool under `function`, with its keys as transformers' `get_json_schema` has them.
pub fn function(number: usize) -> String {
    format!(
        r#"{{"name": "tool{number}", "description": "Does it.", "parameters": {{"type": "object", "properties": {{"where": {{"type": "string", "description": "A place."}}}}, "required": ["where"]}}}}"#
    )
}

pub fn tool(number: usize) -> String {
    format!(r#"{{"type": "function", "function": {}}}"#, function(number))
}

impl Probe {
    /// Each message's content has `padding` at both ends.
    pub fn new(letters: &str, mode: Mode, padding: &str) -> Self {
        let mut messages = Vec::<Value>::new();
        let mut marks = Vec::new();
        let last_question = letters.rfind('U').unwrap_or(0);
        for (at, letter) in letters.char_indices() {
            let mut mark = |piece: Piece, text: String| {
                marks.push(Mark { piece, text: text.clone(), is_latest: at >= last_question });
                text
            };
            let word = |kind: &str| format!("Q{kind}{at}Z");
            let role = match letter {
                'S' => "system",
                'U' => "user",
                'R' => "tool",
                _ => "assistant",
            };
            if role != "assistant" || messages.last().is_none_or(|last| last["role"] != role) {
                messages.push(json!({"role": role, "content": ""}));
            }
            let message = messages.last_mut().expect("there is one");
            let mut say = |piece| format!("{padding}{}{padding}", mark(piece, word("text"))).into();
            match letter {
                'S' if at == 0 => message["content"] = say(Piece::System),
                'S' => message["content"] = say(Piece::LaterSystem),
                'U' => message["content"] = say(Piece::User),
                'A' => message["content"] = say(Piece::Answer),
                'P' => message["content"] = say(Piece::Prefill),
                'R' => {
                    (message["content"], message["tool_call_id"]) =
                        (say(Piece::Result), CALL_ID.into())
                }
                'T' => message["reasoning_content"] = say(Piece::Thought),
                _ => {
                    let name = mark(Piece::Call, word("name"));
                    let keys = if letter == 'C' { &["a", "b"][..] } else { &[] };
                    let pairs =
                        Vec::from_iter(keys.iter().map(|key| (word(key), word(&key.repeat(2)))));
                    let spelled = pairs.iter().map(|(key, value)| format!(r#""{key}": "{value}""#));
                    mark(Piece::Arguments, format!("{{{}}}", Vec::from_iter(spelled).join(", ")));
                    let arguments = pairs
                        .into_iter()
                        .map(|(key, value)| (mark(Piece::Key, key), mark(Piece::Value, value)));
                    let function = json!({"name": name, "arguments": Value::from_iter(arguments)});
                    let call = json!({"id": CALL_ID, "type": "function", "function": function});
                    let earlier = message["tool_calls"].as_array().into_iter().flatten().cloned();
                    message["tool_calls"] = earlier.chain([call]).collect();
                }
            }
        }
        let tools = RawValue::from_string(format!("[{}, {}]", tool(1), tool(2))).ok();
        let chat = Chat {
            tools: tools.filter(|_| mode.has_tools),
            enable_thinking: mode.thinks,
            ..Chat::new(&messages.into(), !letters.ends_with('P'))
        };
        Self { chat, marks }
    }
}
