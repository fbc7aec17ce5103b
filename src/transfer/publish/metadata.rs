//! The YAML at the top of a model card.

use serde_norway::{Mapping, Value};

use crate::transfer::sources::is_id_part;

/// The parser's time grows with the square of the nesting, so brackets have a limit too.
const MAX_BYTES: usize = 1 << 20;
const MAX_BRACKETS: usize = 10_000;

#[derive(Default)]
pub struct FrontMatter(Mapping);

/// The Hub refuses a card that names a model or a data set in any other way, as by a local path.
fn is_id(value: &Value) -> bool {
    value.as_str().is_some_and(|id| id.splitn(2, '/').all(is_id_part))
}

/// huggingface_hub reads YAML 1.1, in which the language `no` is false unless it is quoted. The writer
/// has no setting for that, but quotes a text that begins with a control character.
fn mark_old_booleans(value: &mut Value) {
    match value {
        Value::String(text) if ["no", "off", "on", "yes"].contains(&&*text.to_lowercase()) => {
            text.insert(0, '\u{1}');
        }
        Value::Sequence(items) => items.iter_mut().for_each(mark_old_booleans),
        Value::Mapping(entries) => entries.values_mut().for_each(mark_old_booleans),
        _ => {}
    }
}

impl FrontMatter {
    /// Splits a card into its metadata and its text. Metadata that cannot be read stays a part of the text.
    pub fn split(card: &str) -> (Self, &str) {
        let read = || {
            let rest = card.trim_start().strip_prefix("---")?.trim_start_matches([' ', '\t']);
            let (yaml, text) = rest.split_once("\n---").filter(|_| rest.starts_with('\n'))?;
            if yaml.len() > MAX_BYTES || yaml.matches(['[', '{']).count() > MAX_BRACKETS {
                return None;
            }
            let mut value: Value = serde_norway::from_str(yaml).ok()?;
            value.apply_merge().ok()?;
            match value {
                Value::Null => Some((Self::default(), text)),
                Value::Mapping(entries) => Some((Self(entries), text)),
                _ => None,
            }
        };
        read().unwrap_or_else(|| (Self::default(), card))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    /// `None` removes the entry.
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        self.0.shift_remove(key);
        self.0.extend(value.map(|value| (key.into(), value.into())));
    }

    /// Takes out the paths that trainers write where the Hub expects ids.
    pub fn remove_local_paths(&mut self) {
        for key in ["base_model", "datasets"] {
            let is_left = match self.0.get_mut(key) {
                Some(Value::Sequence(ids)) => {
                    ids.retain(is_id);
                    !ids.is_empty()
                }
                found => found.is_some_and(|id| is_id(id)),
            };
            if !is_left {
                self.0.shift_remove(key);
            }
        }
        if !self.0.contains_key("base_model") {
            self.0.shift_remove("base_model_relation");
        }
    }

    pub fn to_yaml(&self) -> std::io::Result<String> {
        let mut marked = Value::Mapping(self.0.clone());
        mark_old_booleans(&mut marked);
        let yaml = serde_norway::to_string(&marked).map_err(std::io::Error::other)?;
        Ok(yaml.replace("\"\\x01", "\""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_read_in_every_style_and_told_from_text() {
        for (card, licence, text) in [
            ("---\nlicense: mit\n---\n# A\n---\n", Some("mit"), "# A\n---"),
            ("--- \nlicense: mit \n--- \nB", Some("mit"), "B"),
            ("---\nlicense: mit\nbase_model: [\n  a/b,\n  c/d\n]\n---\nC", Some("mit"), "C"),
            ("---\n  license: mit\n  tags: [a]\n---\nD", Some("mit"), "D"),
            ("---\nbase_model: &b mit\nlicense: *b\n---\nE", Some("mit"), "E"),
            ("---\n{\"license\": \"mit\"}\n---\nF", Some("mit"), "F"),
            ("\n---\n{}\n---\nG", None, "G"),
            ("---\n---\nH", None, "H"),
            ("# I\n---\ne: f\n---", None, "# I\n---\ne: f\n---"),
            ("---\nnever closed", None, "---\nnever closed"),
            ("---\nlicense: [\n---\nJ", None, "---\nlicense: [\n---\nJ"),
        ] {
            let (mut metadata, rest) = FrontMatter::split(card);
            metadata.set("base_model", Some("o/n"));
            let written = format!("---\n{}---\n", metadata.to_yaml().unwrap());
            let (again, _) = FrontMatter::split(&written);
            assert_eq!((again.get("license"), rest.trim()), (licence, text), "{card}");
            assert_eq!(again.get("base_model"), Some("o/n"));
        }
    }

    #[test]
    fn norwegian_stays_a_language() {
        let (metadata, _) = FrontMatter::split("---\nlanguage: [en, 'no']\n---");
        assert_eq!(metadata.to_yaml().unwrap(), "language:\n- en\n- \"no\"\n");
    }

    #[test]
    fn local_paths_are_taken_out_and_ids_stay() {
        let card = "---\nbase_model: /data/llama\nbase_model_relation: finetune\n\
                    datasets: [imdb, ./train.jsonl, a/b, a/b/c, 'C:\\sets']\n---";
        let (mut metadata, _) = FrontMatter::split(card);
        metadata.remove_local_paths();
        assert_eq!(metadata.to_yaml().unwrap(), "datasets:\n- imdb\n- a/b\n");
    }
}
