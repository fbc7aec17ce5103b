//! Makes text of conversations with a model's chat template, and finds the turns that it leaves out.
//!
//! A template skips in silence a role or a kind of content that it does not know. So each sequence of
//! turns is first rendered with a mark in place of every text, in each form that templates take.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::json::Json;
use super::turns::{Call, Conversation, REASONING, Turn};
use super::{Problem, Record};
use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::chat::{Chat, Rendered, Template};
use crate::engine::checkpoint::InputFile;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Usual,
    /// A call's arguments are a JSON string, as in OpenAI's API.
    ArgumentsAsText,
    /// Every content is a list of parts, which some multimodal models' templates need.
    ContentAsParts,
}

const FORMS: [Form; 3] = [Form::Usual, Form::ArgumentsAsText, Form::ContentAsParts];
/// Mistral's templates take no id of a call that has another length.
const ID_CHARACTERS: usize = 9;
/// A template may refuse one in this many chats, which is then left out.
const CHATS_PER_REFUSAL: usize = 10;

/// Counts how often a template leaves out each kind of thing, such as `tool` turns.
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
            Form::ArgumentsAsText if arguments.text().is_none() => Json::Text(arguments.to_json()),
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
    let reasoning = turn
        .reasoning
        .iter()
        .flat_map(|it| REASONING.map(|key| (key.to_owned(), it.as_str().into())));
    Json::Object(own.into_iter().chain(calls).chain(reasoning).chain(turn.others.clone()).collect())
}

fn with_short_ids(turns: &[Turn]) -> Vec<Turn> {
    let mut turns = turns.to_vec();
    for turn in &mut turns {
        let ids = turn.calls.iter_mut().filter_map(|call| call.id.as_mut());
        for id in ids.chain(turn.others.get_mut("tool_call_id")) {
            let own = id.to_json();
            let last = own.chars().rev().filter(char::is_ascii_alphanumeric);
            *id = Json::Text(last.chain(std::iter::repeat('0')).take(ID_CHARACTERS).collect());
        }
    }
    turns
}

fn chat(turns: &[Turn], tools: Option<&Json>, form: Form) -> Chat {
    let messages = Json::List(turns.iter().map(|turn| message(turn, form)).collect());
    let tools = tools.and_then(|tools| RawValue::from_string(tools.to_json()).ok());
    Chat { tools, ..Chat::of_json(messages.to_json()) }
}

/// A conversation with marks for its texts, and what each mark stands for.
struct MarkedChat {
    turns: Vec<Turn>,
    tools: Option<Json>,
    marked: Vec<String>,
}

fn mark(number: usize) -> String {
    format!("quantd{number}mark")
}

impl MarkedChat {
    fn of(conversation: &Conversation) -> Self {
        let mut marked = Vec::new();
        let mut next = |what: String| {
            marked.push(what);
            mark(marked.len() - 1)
        };
        let mut turns = conversation.turns.clone();
        let count = turns.len();
        for (number, turn) in (1..).zip(&mut turns) {
            // Templates leave out the reasoning of earlier answers on purpose.
            turn.reasoning = turn.reasoning.as_ref().map(|_| match number == count {
                true => next("reasoning of last answers".into()),
                false => "Earlier.".into(),
            });
            if !turn.content.is_empty() {
                turn.content = next(format!("`{}` turns", turn.role));
            }
            for call in &mut turn.calls {
                call.id = call.id.as_ref().map(|_| "call00000".into());
                (call.name, call.arguments) = (next("tool calls".into()), Json::object([]));
            }
            let texts = turn.others.values_mut().filter(|it| it.text().is_some());
            texts.for_each(|it| *it = "call00000".into());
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

    /// Returns the form in which the template drops the fewest marks, and what those stand for.
    fn best_form(&self, rendered: &[Rendered]) -> (Form, Vec<String>) {
        let lost = |(form, text): (Form, &Rendered)| {
            let text = text.as_ref().ok()?;
            let lost =
                self.marked.iter().enumerate().filter(|(number, _)| !text.contains(&mark(*number)));
            Some((form, Vec::from_iter(lost.map(|(_, what)| what.clone()))))
        };
        let forms = FORMS.into_iter().zip(rendered).filter_map(lost);
        forms.min_by_key(|(_, lost)| lost.len()).unwrap_or((Form::Usual, Vec::new()))
    }
}

fn render(
    template: &Template,
    conversations: &[&Conversation],
) -> Result<(Vec<Rendered>, LeftOut)> {
    let (mut marked_chats, mut numbers) = (Vec::new(), BTreeMap::new());
    let mut number_of = |conversation: &&Conversation| {
        let marked_chat = MarkedChat::of(conversation);
        let key =
            (marked_chat.chat(Form::Usual).messages.get().to_owned(), marked_chat.tools.is_some());
        *numbers.entry(key).or_insert_with(|| {
            marked_chats.push(marked_chat);
            marked_chats.len() - 1
        })
    };
    let numbers = Vec::from_iter(conversations.iter().map(&mut number_of));
    let marked = Vec::from_iter(
        marked_chats.iter().flat_map(|marked_chat| FORMS.map(|form| marked_chat.chat(form))),
    );
    let marked = template.render(&marked)?;
    let forms = marked_chats
        .iter()
        .zip(marked.chunks(FORMS.len()))
        .map(|(marked_chat, texts)| marked_chat.best_form(texts));
    let forms = Vec::from_iter(forms);
    let mut left_out = LeftOut::new();
    let mut chats = Vec::new();
    for (conversation, &number) in conversations.iter().zip(&numbers) {
        let (form, lost) = &forms[number];
        lost.iter().for_each(|what| *left_out.entry(what.clone()).or_default() += 1);
        chats.push(chat(&conversation.turns, conversation.tools.as_ref(), *form));
    }
    let mut rendered = template.render(&chats)?;
    let refused = Vec::from_iter((0..chats.len()).filter(|&at| rendered[at].is_err()));
    let again = refused.iter().map(|&at| {
        let Conversation { turns, tools, .. } = conversations[at];
        chat(&with_short_ids(turns), tools.as_ref(), forms[numbers[at]].0)
    });
    if !refused.is_empty() {
        for (&at, text) in refused.iter().zip(template.render(&Vec::from_iter(again))?) {
            rendered[at] = text;
        }
    }
    Ok((rendered, left_out))
}

/// Joins the records' texts. The inner error has the number of an unreadable record, and the cause.
pub fn text_of(
    records: &[Record],
    files: &[InputFile],
) -> Result<Result<(String, LeftOut), (usize, Problem)>> {
    let chats = Vec::from_iter(records.iter().filter_map(|record| record.chat.as_ref()));
    let template = if chats.is_empty() { None } else { Template::of(files)? };
    let rendered = template.as_ref().map(|template| render(template, &chats));
    let (rendered, mut left_out) = rendered.transpose()?.unwrap_or_default();
    let refused = rendered.iter().filter(|text| text.is_err()).count();
    let (mut rendered, mut plain) = (rendered.into_iter(), String::new());
    for (number, record) in (1..).zip(records) {
        let chat =
            record.chat.as_ref().and(template.as_ref()).and_then(|it| Some((it, rendered.next()?)));
        match (chat, &record.text) {
            (Some((template, Ok(chat))), _) => {
                plain.push_str(if plain.is_empty() { template.without_bos(&chat) } else { &chat });
            }
            (Some((_, Err(_))), _) if refused * CHATS_PER_REFUSAL <= chats.len() => {}
            (Some((_, Err(why))), _) => {
                let problem = format!("does not suit the chat template: {}", excerpt(&why));
                return Ok(Err((number, problem)));
            }
            (None, Some(text)) => plain.extend([text, "\n\n"]),
            (None, None) => {
                let problem =
                    "is a chat, and the model has no chat template; give each record a `text`";
                return Ok(Err((number, problem.into())));
            }
        }
    }
    left_out.insert("whole chats that it refuses".into(), refused as u64);
    let parts = chats.iter().map(|chat| chat.parts_without_text).sum();
    left_out.insert("parts that are no text".into(), parts);
    left_out.retain(|_, count| *count > 0);
    Ok(Ok((plain, left_out)))
}
