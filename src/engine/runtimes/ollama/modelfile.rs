//! The text that `ollama create` reads.

use std::fmt;

use serde_json::{Map, Value};

#[derive(Debug, Default, PartialEq)]
pub struct Modelfile<'a> {
    /// The model's file or its parts come first, and then any projector.
    pub files: Vec<&'a str>,
    /// Ollama shows this version, but does not check it.
    pub requires: Option<&'a str>,
    pub template: Option<&'a str>,
    pub renderer: Option<&'a str>,
    pub parser: Option<&'a str>,
    /// Each has a name and a value as it is written. Only `stop` recurs.
    pub parameters: Vec<(&'a str, &'a str)>,
}

impl<'a> Modelfile<'a> {
    /// Reads only what this type writes.
    pub fn read(text: &'a str) -> Option<Self> {
        let (before, template, after) = match text.split_once("\nTEMPLATE \"\"\"") {
            Some((before, rest)) => {
                let (template, after) = rest.rsplit_once("\"\"\"\n")?;
                (before, Some(template), after)
            }
            None => (text, None, ""),
        };
        let lines = |start: &'static str| {
            before.lines().chain(after.lines()).filter_map(move |line| line.strip_prefix(start))
        };
        let read = Self {
            files: lines("FROM ./").collect(),
            requires: lines("REQUIRES ").next(),
            template,
            renderer: lines("RENDERER ").next(),
            parser: lines("PARSER ").next(),
            parameters: lines("PARAMETER ").filter_map(|line| line.split_once(' ')).collect(),
        };
        (!read.files.is_empty()).then_some(read)
    }

    /// Returns the parameters as Ollama's API takes them.
    pub fn parameters_as_json(&self) -> Map<String, Value> {
        let (stops, numbers): (Vec<_>, Vec<_>) =
            self.parameters.iter().copied().partition(|&(name, _)| name == "stop");
        let number =
            |(name, text): (&str, &str)| Some((name.to_owned(), text.parse::<Value>().ok()?));
        let mut parameters: Map<_, _> = numbers.into_iter().filter_map(number).collect();
        if !stops.is_empty() {
            let tags = stops.iter().map(|(_, tag)| tag.trim_matches('"'));
            parameters.insert("stop".into(), tags.collect());
        }
        parameters
    }
}

impl fmt::Display for Modelfile<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for file in &self.files {
            writeln!(out, "FROM ./{file}")?;
        }
        let names =
            [("REQUIRES", self.requires), ("RENDERER", self.renderer), ("PARSER", self.parser)];
        for (command, name) in names {
            name.map_or(Ok(()), |name| writeln!(out, "{command} {name}"))?;
        }
        if let Some(template) = self.template {
            writeln!(out, "TEMPLATE \"\"\"{template}\"\"\"")?;
        }
        self.parameters
            .iter()
            .try_for_each(|(name, value)| writeln!(out, "PARAMETER {name} {value}"))
    }
}
