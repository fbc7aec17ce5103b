//! The chats that a template is tried on. Each piece of a message is a unique marker text.

use serde_json::value::RawValue;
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
    /// This is the name of a called tool. Its arguments follow as JSON, or as keys and values.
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
pub struct ChatMode {
    pub has_tools: bool,
    pub thinks: Option<bool>,
}

#[derive(Clone)]
pub struct Mark {
    pub piece: ChatPiece,
    pub text: String,
    /// Whether no user message comes after the one that holds this mark.
    pub is_latest: bool,
}

pub struct ProbeChat {
    pub chat: Chat,
    /// A call has marks both for its arguments as JSON, and for their keys and values.
    pub marks: Vec<Mark>,
}

/// Returns a tool's `function`, with its keys in the order of transformers' `get_json_schema`.
pub fn function(number: usize) -> String {
    format!(
        r#"{{"name": "tool{number}", "description": "Does it.", "parameters": {{"type": "object", "properties": {{"where": {{"type": "string", "description": "A place."}}}}, "required": ["where"]}}}}"#
    )
}

pub fn tool(number: usize) -> String {
    format!(r#"{{"type": "function", "function": {}}}"#, function(number))
}

impl ProbeChat {
    /// Each message's content has `padding` at both ends.
    pub fn new(letters: &str, mode: ChatMode, padding: &str) -> Self {
        let mut messages = Vec::<Value>::new();
        let mut marks = Vec::new();
        let last_question = letters.rfind('U').unwrap_or(0);
        for (at, letter) in letters.char_indices() {
            let mut mark = |piece: ChatPiece, text: String| {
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
                'S' if at == 0 => message["content"] = say(ChatPiece::System),
                'S' => message["content"] = say(ChatPiece::LaterSystem),
                'U' => message["content"] = say(ChatPiece::User),
                'A' => message["content"] = say(ChatPiece::Answer),
                'P' => message["content"] = say(ChatPiece::Prefill),
                'R' => {
                    message["content"] = say(ChatPiece::Result);
                    message["tool_call_id"] = CALL_ID.into();
                }
                'T' => message["reasoning_content"] = say(ChatPiece::Thought),
                _ => {
                    let name = mark(ChatPiece::Call, word("name"));
                    let keys = if letter == 'C' { &["a", "b"][..] } else { &[] };
                    let pairs =
                        Vec::from_iter(keys.iter().map(|key| (word(key), word(&key.repeat(2)))));
                    let spelled = pairs.iter().map(|(key, value)| format!(r#""{key}": "{value}""#));
                    mark(
                        ChatPiece::Arguments,
                        format!("{{{}}}", Vec::from_iter(spelled).join(", ")),
                    );
                    let arguments = pairs.into_iter().map(|(key, value)| {
                        (mark(ChatPiece::Key, key), mark(ChatPiece::Value, value))
                    });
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
