//! JSON and text as people's editors and Python save them.

use std::borrow::Cow;
use std::marker::PhantomData;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};

use super::error::{Fault, Result};
use super::{supervisor, text};

/// Python writes these bare words, which JSON lacks. They are carried as marked strings.
const PYTHON_NUMBERS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
const MARK: &str = "\u{e000}number:";

/// This is over twice what the largest `tokenizer.json` has: Gemma's, with 262,144 tokens.
const MAX_FILE_NODES: u64 = 6_000_000;
/// A value takes this much memory, counting the spare capacity of its list.
const NODE_BYTES: u64 = 64;
/// The smallest map has room for eleven entries.
const OBJECT_NODES: u64 = 10;

/// Decodes like [`text::decode`], but refuses malformed text.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let decoded = text::decode(bytes);
    if decoded.is_malformed {
        let message = "the text is neither UTF-8 nor UTF-16; save it as UTF-8";
        return Err(Fault::InvalidJson.because(message));
    }
    Ok(decoded.text)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    parse_copied(1, bytes)
}

/// Parses a file whose value will be copied. The limit and the claim cover all the copies.
pub fn parse_copied<T: DeserializeOwned>(copies: u64, bytes: &[u8]) -> Result<T> {
    parse_counted(MAX_FILE_NODES, copies, bytes)
}

pub fn parse_up_to<T: DeserializeOwned>(max_nodes: u64, bytes: &[u8]) -> Result<T> {
    parse_counted(max_nodes, 1, bytes)
}

fn parse_counted<T: DeserializeOwned>(max_nodes: u64, copies: u64, bytes: &[u8]) -> Result<T> {
    let (text, nodes) = prepare(&decode_text(bytes)?);
    if copies * nodes > max_nodes {
        let each = (copies > 1).then(|| format!(", and all of this file {copies} times"));
        let each = each.unwrap_or_default();
        return Err(Fault::LimitExceeded.because(format!(
            "the JSON has more than {max_nodes} keys and values, where an object counts as {OBJECT_NODES}{each}"
        )));
    }
    supervisor::claim(copies * nodes * NODE_BYTES)?;
    serde_json::from_str(&text)
        .map_err(|error| Fault::InvalidJson.because(format!("the JSON is not valid: {error}")))
}

/// Indented JSON with sorted keys, in which Python's numbers are bare words again.
pub fn to_pretty_bytes(value: &serde_json::Value) -> Vec<u8> {
    let mut value = value.clone();
    value.sort_all_objects();
    let restore = |text: String, word| text.replace(&format!("\"{MARK}{word}\""), word);
    PYTHON_NUMBERS.into_iter().fold(format!("{value:#}\n"), restore).into_bytes()
}

/// Quotes Python's numbers, and counts the nodes.
fn prepare(text: &str) -> (String, u64) {
    let (mut quoted, mut nodes) = (String::with_capacity(text.len()), 0);
    let (mut copied, mut in_string, mut escaped) = (0, false, false);
    // Every character that matters here is ASCII, so no other needs decoding.
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if in_string || at < copied => {}
            b',' | b':' => nodes += 1,
            b'[' => nodes += 2,
            b'{' => nodes += OBJECT_NODES,
            b'-' | b'I' | b'N' => {
                if let Some(word) = PYTHON_NUMBERS.iter().find(|it| text[at..].starts_with(**it)) {
                    quoted.extend([&text[copied..at], "\"", MARK, word, "\""]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
    }
    quoted.push_str(&text[copied..]);
    (quoted, nodes)
}

/// A map's entries in order. Unlike a map type it keeps repeated keys, so they can be refused.
pub struct Entries<V>(pub Vec<(String, V)>);

/// No map that the engine reads has a use for more.
const MAX_ENTRIES: usize = 1_000_000;

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for EntriesVisitor<V> {
    type Value = Entries<V>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry()? {
            if entries.len() == MAX_ENTRIES {
                return Err(serde::de::Error::custom(format!("more than {MAX_ENTRIES} entries")));
            }
            entries.push(entry);
        }
        Ok(Entries(entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_infinity_survives_a_rewrite_and_strings_are_left_alone() {
        let value = parse(br#"{"limit": [0.0, Infinity], "a \" NaN": -Infinity}"#).unwrap();
        let text = String::from_utf8(to_pretty_bytes(&value)).unwrap();
        let compact: String = text.split_whitespace().collect();
        assert_eq!(compact, r#"{"a\"NaN":-Infinity,"limit":[0.0,Infinity]}"#);
    }

    #[test]
    fn only_punctuation_outside_strings_is_counted() {
        let text = r#"{"é,[{\\": [-1, "\":"], "ü": 2}"#;
        assert_eq!(prepare(text), (text.to_owned(), OBJECT_NODES + 2 + 4));
    }
}
