//! Jinja, set up as transformers has it for chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, merge_maps};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::{Chat, Rendered, Template};

/// Templates get a fixed date, so that a result does not depend on the day.
pub const TODAY: &str = "2026-03-17";
/// One chat may take this many instructions. The longest templates take a few hundred a message.
const FUEL: u64 = 5_000_000;

/// Fails if the template cannot be parsed.
pub fn render(template: &Template, chats: &[Chat]) -> Result<Vec<Rendered>, String> {
    // This tag of transformers' only marks what a trainer is to learn from.
    let marks = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("it is valid");
    let source = marks.replace_all(&template.jinja, "${1}${2}with${3}");
    let environment = environment();
    let compiled = environment.template_from_str(&source).map_err(|error| error.to_string())?;
    let tokens = Value::from(Serde(&template.tokens));
    let render = |chat: &Chat| {
        let variables = serde_json::to_string(chat).and_then(|json| serde_json::from_str(&json));
        let variables: Value = variables.map_err(|error| error.to_string())?;
        compiled.render(merge_maps([variables, tokens.clone()])).map_err(|error| error.to_string())
    };
    Ok(chats.iter().map(render).collect())
}

fn environment<'a>() -> Environment<'a> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("strftime_now", |_format: &str| TODAY);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment
}

/// Writes JSON like Python's `json.dumps`, since Jinja's own filter escapes for HTML.
fn to_json(value: &Value, arguments: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = arguments.get("indent")?;
    let separators: Option<Vec<String>> = arguments.get("separators")?;
    let _: Option<bool> = arguments.get("ensure_ascii")?;
    arguments.assert_all_used()?;
    let mut bytes = Vec::new();
    let written = match (indent, separators.as_deref()) {
        (Some(width), _) => {
            let spaces = vec![b' '; width.into()];
            let formatter = PrettyFormatter::with_indent(&spaces);
            value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
        }
        (None, Some([comma, colon])) => value
            .serialize(&mut Serializer::with_formatter(&mut bytes, Separators { comma, colon })),
        (None, _) => {
            let spaced = Separators { comma: ", ", colon: ": " };
            value.serialize(&mut Serializer::with_formatter(&mut bytes, spaced))
        }
    };
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

struct Separators<'a> {
    comma: &'a str,
    colon: &'a str,
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { self.comma.as_bytes() })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }
}
