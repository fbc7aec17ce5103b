//! Makes text of conversations with a model's chat template, and finds the turns that it leaves out.
//!
//! A template skips in silence a role or a kind of content that it does not know. So each sequence of
//! turns is first rendered with a mark in place of every text, in each form that templates take.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::json::Json;
use super::turns::{Call, Conversation, Turn};
use crate::engine::base::error::Result;
use crate::engine::chat::{Chat, Rendered, Template};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Usual,
    /// As OpenAI's API has a call's arguments.
    ArgumentsAsText,
    /// As some multimodal models' templates need every content.
    ContentAsParts,
}

const FORMS: [Form; 3] = [Form::Usual, Form::ArgumentsAsText, Form::ContentAsParts];

/// How often a template leaves out each kind of thing, such as `tool` turns.
pub type LeftOut = BTreeMap<String, u64>;

fn message(turn: &Turn, form: Form) -> Json {
    let content = match turn.content.as_str().into() {
        text if form == Form::ContentAsParts => {
            Json::List(vec![Json::object([("type", "text".into()), ("text", text)])])
        }
        text => text,
    };
    let call = |Call { id, name, arguments }: &Call| {
        let arguments = match form {
            Form::ArgumentsAsText if arguments.text().is_none() => Json::Text(arguments.spelled()),
            _ => arguments.clone(),
        };
        let function = Json::object([("name", name.as_str().into()), ("arguments", arguments)]);
        let entries = [("type".to_owned(), "function".into()), ("function".to_owned(), function)];
        Json::Object(
            id.clone().map(|id| ("id".to_owned(), id)).into_iter().chain(entries).collect(),
        )
    };
    let calls = Json::List(turn.calls.iter().map(call).collect());
    let calls = (!turn.calls.is_empty()).then(|| ("tool_calls".to_owned(), calls));
    let own = [("role".to_owned(), turn.role.as_str().into()), ("content".to_owned(), content)];
    Json::Object(own.into_iter().chain(calls).chain(turn.others.clone()).collect())
}

fn chat(turns: &[Turn], tools: Option<&Json>, form: Form) -> Chat {
    let messages = Json::List(turns.iter().map(|turn| message(turn, form)).collect());
    let tools = tools.and_then(|tools| RawValue::from_string(tools.spelled()).ok());
    Chat { tools, ..Chat::of_json(messages.spelled()) }
}

/// A conversation with marks for its texts, and what each mark stands for.
struct Probe {
    turns: Vec<Turn>,
    tools: Option<Json>,
    marked: Vec<String>,
}

fn mark(number: usize) -> String {
    format!("quantd{number}mark")
}

impl Probe {
    fn of(conversation: &Conversation) -> Self {
        let mut marked = Vec::new();
        let mut next = |what: String| {
            marked.push(what);
            mark(marked.len() - 1)
        };
        let mut turns = conversation.turns.clone();
        for turn in &mut turns {
            if !turn.content.is_empty() {
                turn.content = next(format!("`{}` turns", turn.role));
            }
            for call in &mut turn.calls {
                // Mistral's templates insist on ids of nine characters.
                call.id = call.id.as_ref().map(|_| "call00000".into());
                (call.name, call.arguments) = (next("tool calls".into()), Json::object([]));
            }
            turn.others
                .values_mut()
                .filter(|it| it.text().is_some())
                .for_each(|it| *it = "call00000".into());
        }
        let tools = conversation.tools.as_ref().map(|_| {
            let parameters =
                Json::object([("type", "object".into()), ("properties", Json::object([]))]);
            let name = Json::Text(next("lists of tools".into()));
            let function = Json::object([
                ("name", name),
                ("description", "A tool.".into()),
                ("parameters", parameters),
            ]);
            Json::List(vec![Json::object([("type", "function".into()), ("function", function)])])
        });
        Self { turns, tools, marked }
    }

    fn chat(&self, form: Form) -> Chat {
        chat(&self.turns, self.tools.as_ref(), form)
    }

    /// The form that loses the least, and what that loses.
    fn judge(&self, rendered: &[Rendered]) -> (Form, Vec<String>) {
        let lost = |(form, text): (Form, &Rendered)| {
            let text = text.as_ref().ok()?;
            let lost =
                self.marked.iter().enumerate().filter(|(number, _)| !text.contains(&mark(*number)));
            Some((form, Vec::from_iter(lost.map(|(_, what)| what.clone()))))
        };
        let judged = FORMS.into_iter().zip(rendered).filter_map(lost);
        judged.min_by_key(|(_, lost)| lost.len()).unwrap_or((Form::Usual, Vec::new()))
    }
}

pub fn render(
    template: &Template,
    conversations: &[&Conversation],
) -> Result<(Vec<Rendered>, LeftOut)> {
    let (mut probes, mut numbers) = (Vec::new(), BTreeMap::new());
    let mut probe_of = |conversation: &&Conversation| {
        let probe = Probe::of(conversation);
        let key = (probe.chat(Form::Usual).messages.get().to_owned(), probe.tools.is_some());
        *numbers.entry(key).or_insert_with(|| {
            probes.push(probe);
            probes.len() - 1
        })
    };
    let numbers = Vec::from_iter(conversations.iter().map(&mut probe_of));
    let marked = Vec::from_iter(probes.iter().flat_map(|probe| FORMS.map(|form| probe.chat(form))));
    let marked = template.render(&marked)?;
    let judged =
        probes.iter().zip(marked.chunks(FORMS.len())).map(|(probe, texts)| probe.judge(texts));
    let (judged, mut left_out, mut chats) = (Vec::from_iter(judged), LeftOut::new(), Vec::new());
    for (conversation, number) in conversations.iter().zip(numbers) {
        let (form, lost) = &judged[number];
        lost.iter().for_each(|what| *left_out.entry(what.clone()).or_default() += 1);
        chats.push(chat(&conversation.turns, conversation.tools.as_ref(), *form));
    }
    Ok((template.render(&chats)?, left_out))
}
