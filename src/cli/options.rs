//! A job's options as flags. They are made from the API's own schema, and read by the server's own
//! parser, so the two cannot drift apart.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::engine::options::{CalibrationText, Fields, FromField, Limits, Options, Runtime};
use crate::server::service::MAX_BATCH_JOBS;
use crate::transfer::texts::{MAX_TEXT_FILE_BYTES, Purpose};

const RULE: &str = "rule";

/// There is one set of options for each scheme that `--scheme` lists.
pub struct JobOptions(pub Vec<Options>);

/// This parser takes any text, since the API's explains mistakes better, but it offers its names to the
/// shell.
#[derive(Clone)]
struct Suggest(Vec<String>);

impl TypedValueParser for Suggest {
    type Value = String;

    fn parse_ref(
        &self,
        command: &Command,
        flag: Option<&Arg>,
        text: &OsStr,
    ) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(command, flag, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        (!self.0.is_empty()).then(|| Box::new(self.0.iter().map(PossibleValue::new)) as Box<_>)
    }
}

/// Returns each property's schema, completed from the schema that it refers to.
fn properties<T: ToSchema>() -> Map<String, Value> {
    let mut named = Vec::new();
    T::schemas(&mut named);
    let mut properties = json!(T::schema())["properties"].as_object().cloned().unwrap_or_default();
    for property in properties.values_mut() {
        let reference = property["$ref"].as_str().or(property["oneOf"][0]["$ref"].as_str());
        let name = reference.and_then(|reference| reference.rsplit('/').next());
        if let Some((_, target)) = named.iter().find(|(known, _)| Some(known.as_str()) == name) {
            let target = json!(target);
            for key in ["description", "enum", "type"] {
                if property[key].is_null() {
                    property[key] = target[key].clone();
                }
            }
        }
    }
    properties
}

fn flag(name: &str, schema: &Value) -> Arg {
    let mut names: Vec<String> = serde_json::from_value(schema["enum"].clone()).unwrap_or_default();
    let kind = schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or_default();
    let help = schema["description"].as_str().unwrap_or_default().replace('\n', " ");
    let default = schema["default"]
        .as_str()
        .filter(|_| name != "format")
        .map(|default| format!(" [default: {default}]"));
    let help = if name == "scheme" {
        help + " Name several, as in q8_0,q4_k_m, to make and compare them all."
    } else {
        help
    };
    let flag = Arg::new(name.to_owned())
        .long(name.replace('_', "-"))
        .help(help + &default.unwrap_or_default());
    let flag = match kind {
        "boolean" if ["strict", "evaluate", "smallest", "rotate"].contains(&name) => {
            flag.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        "integer" | "number" => flag.allow_negative_numbers(true),
        _ => flag,
    };
    if kind == "boolean" {
        names = vec!["true".into(), "false".into()];
    }
    let placeholder = match kind {
        "object" | "array" => "JSON",
        _ if name.ends_with("_bytes") => "SIZE",
        "integer" | "number" => "NUMBER",
        _ if name == "calibration" => "sampled|builtin|FILE",
        _ if name == "evaluation_text" => "FILE",
        _ => "VALUE",
    };
    flag.value_name(placeholder).value_parser(Suggest(names))
}

fn implied_runtime(output: &Path) -> Option<Runtime> {
    match output.extension()?.to_ascii_lowercase().to_str()? {
        "gguf" => Some(Runtime::LlamaCpp),
        "onnx" => Some(Runtime::Ort),
        _ => None,
    }
}

/// The file may be a pipe, which can be read only once.
pub fn read_text(path: &str, purpose: Purpose) -> anyhow::Result<String> {
    let mut file = File::open(path)?;
    if !file.metadata()?.is_file() {
        let mut copy = tempfile::tempfile()?;
        std::io::copy(&mut file.take(MAX_TEXT_FILE_BYTES + 1), &mut copy)?;
        file = copy;
    }
    anyhow::ensure!(file.metadata()?.len() <= MAX_TEXT_FILE_BYTES, purpose.too_large());
    Ok(purpose.text_of(file)?)
}

impl Args for JobOptions {
    fn augment_args(command: Command) -> Command {
        let rule = Arg::new(RULE).long(RULE).value_name("GLOB=SCHEME").action(ArgAction::Append);
        let rule = rule
            .conflicts_with("rules")
            .help("One of `rules`, such as 'lm_head.*=keep'. Repeat it for more");
        let options =
            properties::<Options>().into_iter().map(|(name, schema)| flag(&name, &schema));
        let limits = properties::<Limits>().into_iter().map(|(name, schema)| flag(&name, &schema));
        command.args(options.chain([rule]).map(|flag| flag.help_heading("Quantization"))).args(
            limits.map(|flag| {
                flag.conflicts_with("limits").help_heading("Limits, a miss of which exits with 3")
            }),
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for JobOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |properties: Map<String, Value>| -> Map<_, _> {
            let value =
                |name: String| Some((name.clone(), json!(matches.get_one::<String>(&name)?)));
            properties.into_iter().filter_map(|(name, _)| value(name)).collect()
        };
        let mut fields = given(properties::<Options>());
        fields.entry("limits").or_insert(given(properties::<Limits>()).into());
        let rule = |text: &String| {
            let (glob, scheme) = text.rsplit_once('=').unwrap_or((text, ""));
            json!({"match": glob, "scheme": scheme})
        };
        if let Some(rules) = matches.get_many::<String>(RULE) {
            fields.insert("rules".into(), rules.map(rule).collect());
        }
        let output = matches.try_get_one::<PathBuf>("output").ok().flatten();
        if let Some(runtime) = output.and_then(|path| implied_runtime(path))
            && !fields.contains_key("format")
        {
            fields.entry("runtime").or_insert(json!(runtime));
        }
        for purpose in Purpose::ALL {
            let key = purpose.key();
            let is_name = |text: &&str| CalibrationText::from_field(key, json!(text)).is_ok();
            let path = fields.get(key).and_then(Value::as_str).filter(|text| !is_name(text));
            if let Some(path) = path {
                let text = read_text(path, purpose).map_err(|error| {
                    let flag = key.replace('_', "-");
                    clap::Error::raw(
                        ErrorKind::InvalidValue,
                        format!("--{flag}: cannot read `{path}`: {error}"),
                    )
                })?;
                fields.insert(key.into(), text.into());
            }
        }
        let listed = fields.remove("scheme").unwrap_or_default();
        let schemes = listed.as_str().unwrap_or_default().split(',').map(str::trim);
        if schemes.clone().count() > MAX_BATCH_JOBS
            || (listed.to_string().contains(',') && schemes.clone().any(str::is_empty))
        {
            let problem = format!(
                "--scheme takes up to {MAX_BATCH_JOBS} names, with a comma between each two"
            );
            return Err(clap::Error::raw(ErrorKind::InvalidValue, problem));
        }
        let with_scheme = |scheme| {
            let fields = fields.clone().into_iter().chain([("scheme".to_owned(), json!(scheme))]);
            Fields::new(fields).and_then(Options::from_fields)
        };
        let options = schemes.map(with_scheme).collect::<Result<_, _>>();
        options.map(Self).map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
