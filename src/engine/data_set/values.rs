//! The records of a JSON text, read as a stream: values that follow one another, each a record, a
//! list of them, or an object that wraps such a list.

use std::fmt;
use std::io::Read;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::json::Json;
use super::{DataFormat, Problem, Sink, record};
use crate::engine::base::names::excerpt;

/// A single JSON object may have the data set's records under one of these keys.
const WRAPPERS: [&str; 7] = ["data", "examples", "instances", "items", "records", "rows", "train"];

/// The visitor returns whether the value held a list of records.
struct TopLevelValue<'s, 'a> {
    sink: &'s mut Sink<'a>,
    may_wrap: bool,
}

fn parsed(raw: &RawValue) -> Result<Json, Problem> {
    serde_json::from_str(raw.get()).map_err(|error| format!("cannot be read: {error}"))
}

impl<'de> DeserializeSeed<'de> for TopLevelValue<'_, '_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl TopLevelValue<'_, '_> {
    fn pass<E: Error>(&mut self, record: &dyn Fn() -> Result<Json, Problem>) -> Result<(), E> {
        (self.sink)(record).map_err(E::custom)
    }
}

impl<'de> Visitor<'de> for TopLevelValue<'_, '_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a record, or a list of them")
    }

    fn visit_str<E: Error>(mut self, text: &str) -> Result<bool, E> {
        self.pass(&|| Ok(text.into())).map(|()| false)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<bool, A::Error> {
        let Some(first) = items.next_element::<Json>()? else { return Ok(true) };
        // OpenAssistant has a row for each turn of many chats.
        if record::is_turn(&first) && first.get("message_id").is_none() {
            let rest = std::iter::from_fn(|| items.next_element().transpose());
            let turns: Vec<_> = [Ok(first)].into_iter().chain(rest).collect::<Result<_, _>>()?;
            return self.pass(&|| Ok(Json::List(turns.clone()))).map(|()| false);
        }
        self.pass(&|| Ok(first.clone()))?;
        while let Some(raw) = items.next_element::<Box<RawValue>>()? {
            self.pass(&|| parsed(&raw))?;
        }
        Ok(true)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<bool, A::Error> {
        let (mut record, mut has_wrapped) = (Vec::<(String, Box<RawValue>)>::new(), false);
        while let Some(key) = entries.next_key::<String>()? {
            self.may_wrap &= !record::is_content_column(&key);
            if self.may_wrap && WRAPPERS.contains(&key.as_str()) {
                entries.next_value_seed(TopLevelValue { sink: self.sink, may_wrap: false })?;
                has_wrapped = true;
            } else {
                record.push((key, entries.next_value()?));
            }
        }
        let entry = |(key, value): &(String, Box<RawValue>)| Ok((key.clone(), parsed(value)?));
        if !has_wrapped {
            self.pass(&|| record.iter().map(entry).collect::<Result<_, _>>().map(Json::Object))?;
        }
        Ok(has_wrapped)
    }
}

pub fn read(
    text: impl Read,
    mut may_wrap: bool,
    sink: &mut Sink<'_>,
) -> Result<DataFormat, Problem> {
    // A record's own problem has its number, and needs no position.
    let mut refusal = None;
    let mut watched = |record: &dyn Fn() -> Result<Json, Problem>| {
        sink(record).inspect_err(|problem| refusal = Some(problem.clone()))
    };
    let (mut json, mut format) =
        (serde_json::Deserializer::from_reader(text), DataFormat::JsonLines);
    while json.end().is_err() {
        let top = TopLevelValue { sink: &mut watched, may_wrap: std::mem::take(&mut may_wrap) };
        match top.deserialize(&mut json) {
            Ok(is_list) => format = if is_list { DataFormat::Json } else { format },
            Err(error) => {
                let problem = || format!("it begins as JSON, but: {}", excerpt(&error.to_string()));
                return Err(refusal.unwrap_or_else(problem));
            }
        }
    }
    Ok(format)
}
