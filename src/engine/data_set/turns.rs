//! A record's turns as transformers' chat templates take them, from ShareGPT's form and from the
//! logs of OpenAI's and Anthropic's APIs.

use indexmap::IndexMap;

use super::Problem;
use super::json::Json;

/// The keys under which a turn names its speaker.
pub const ROLES: [&str; 3] = ["role", "from", "speaker"];
const CONTENTS: [&str; 4] = ["content", "value", "text", "parts"];
/// Each template reads one of these, and transformers fills them all.
pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const CALLS: [&str; 2] = ["tool_calls", "function_call"];

pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Option<Json>,
    /// This many parts of its contents are pictures, sounds or files.
    pub parts_without_text: u64,
}

#[derive(Clone, Default)]
pub struct Turn {
    pub role: String,
    pub content: String,
    pub calls: Vec<Call>,
    pub reasoning: Option<String>,
    /// These are the remaining keys, such as `tool_call_id`.
    pub others: IndexMap<String, Json>,
}

#[derive(Clone)]
pub struct Call {
    pub id: Option<Json>,
    pub name: String,
    pub arguments: Json,
}

fn role_of(turn: &Json) -> Option<String> {
    let role = turn.any(&ROLES)?.text()?.trim().to_lowercase();
    Some(match role.as_str() {
        "human" | "prompter" => "user".to_owned(),
        "gpt" | "chatgpt" | "bot" | "model" => "assistant".to_owned(),
        "observation" | "function" | "function_response" | "tool_response" => "tool".to_owned(),
        _ => role,
    })
}

pub fn is_from_user(turn: &Json) -> bool {
    role_of(turn).is_some_and(|role| role == "user")
}

/// The value may be one item or a list, or a JSON string of either.
fn items(value: &Json) -> Vec<Json> {
    match value.parse_if_text() {
        Json::List(items) => items,
        one => vec![one],
    }
}

impl Call {
    fn of(call: &Json) -> Result<Self, Problem> {
        let call = call.parse_if_text();
        let function = call.get("function").unwrap_or(&call);
        let name = function.get("name").and_then(Json::text);
        let arguments = function.any(&["arguments", "input", "parameters"]);
        Ok(Self {
            id: call.get("id").cloned(),
            name: name.ok_or("has a tool call that is no JSON object with a `name`")?.to_owned(),
            arguments: arguments.map_or(Json::object([]), Json::parse_if_text),
        })
    }
}

impl Conversation {
    /// `are_tools_bare` means that the functions lack OpenAI's `{"type": "function"}` wrapper.
    pub fn new(
        system: Option<String>,
        turns: &[Json],
        tools: Option<&Json>,
        are_tools_bare: bool,
    ) -> Result<Self, Problem> {
        let tool = |tool: Json| match tool.parse_if_text() {
            tool if are_tools_bare && tool.get("name").is_some() => {
                Ok(Json::object([("type", "function".into()), ("function", tool)]))
            }
            tool @ Json::Object(_) => Ok(tool),
            _ => Err("has `tools` that are no JSON list of objects"),
        };
        let tools =
            tools.map_or(Vec::new(), items).into_iter().map(tool).collect::<Result<Vec<_>, _>>()?;
        let tools = (!tools.is_empty()).then_some(Json::List(tools));
        let mut chat = Self { turns: Vec::new(), tools, parts_without_text: 0 };
        turns.iter().try_for_each(|turn| chat.add(turn))?;
        // A record may have its system prompt in both places.
        if let Some(content) =
            system.filter(|it| chat.turns.first().is_none_or(|first| first.content != *it))
        {
            chat.turns.insert(0, Turn { role: "system".into(), content, ..Turn::default() });
        }
        Ok(chat)
    }

    fn add(&mut self, given: &Json) -> Result<(), Problem> {
        let (Some(role), Json::Object(entries)) = (role_of(given), given) else {
            return Err("has a turn without a `role`".into());
        };
        let is_own = |key: &str| {
            [&ROLES[..], &CONTENTS, &CALLS, &REASONING].concat().contains(&&*key.to_lowercase())
        };
        let mut others = entries.clone();
        others.retain(|key, value| !is_own(key) && !value.is_null());
        let reasoning = given.any(&REASONING).and_then(Json::text);
        let reasoning = reasoning.filter(|it| !it.is_empty()).map(str::to_owned);
        let mut turn = Turn { role, reasoning, others, ..Turn::default() };
        let mut calls =
            given.any(&CALLS).filter(|it| it.text() != Some("")).map_or(Vec::new(), items);
        match given.any(&CONTENTS) {
            Some(content) if turn.role == "function_call" || turn.role == "tool_call" => {
                turn.role = "assistant".into();
                calls.extend(items(content));
            }
            Some(content) => self.add_content(&mut turn, content)?,
            None if calls.is_empty()
                && !entries.keys().any(|key| CONTENTS.contains(&key.as_str()))
                && turn.reasoning.is_none() =>
            {
                return Err("has a turn without a `content`".into());
            }
            None => {}
        }
        for call in &calls {
            turn.calls.push(Call::of(call)?);
        }
        // A user's turn that held only tools' results is empty by now, and is dropped.
        let follows_results = self.turns.last().is_some_and(|last| last.role == "tool");
        if !(follows_results && turn.role == "user" && turn.content.is_empty()) {
            self.turns.push(turn);
        }
        Ok(())
    }

    fn add_content(&mut self, turn: &mut Turn, content: &Json) -> Result<(), Problem> {
        let Json::List(parts) = content else {
            // A tool may answer with any JSON.
            turn.content.push_str(&content.text().map_or_else(|| content.to_json(), str::to_owned));
            return Ok(());
        };
        for part in parts {
            let text = part.text().or(part.get("text").and_then(Json::text));
            match (part.get("type").and_then(Json::text), text) {
                (_, Some(text)) => turn.content.push_str(text),
                (Some("tool_use"), _) => turn.calls.push(Call::of(part)?),
                (Some("tool_result"), _) => {
                    let mut result = Turn { role: "tool".into(), ..Turn::default() };
                    result.others.extend(
                        part.get("tool_use_id").map(|id| ("tool_call_id".into(), id.clone())),
                    );
                    self.add_content(&mut result, part.get("content").unwrap_or(&"".into()))?;
                    self.turns.push(result);
                }
                (Some("thinking"), _) => {
                    turn.reasoning = part.get("thinking").and_then(Json::text).map(str::to_owned);
                }
                (None, _) if turn.role == "tool" => {
                    turn.content.push_str(&content.to_json());
                    return Ok(());
                }
                _ => self.parts_without_text += 1,
            }
        }
        Ok(())
    }
}
