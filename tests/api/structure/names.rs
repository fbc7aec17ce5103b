//! What sets a family or a format apart has one home.

use serde_json::Value;

use super::sources::{Source, child, sources};
use crate::support::server::Server;

fn names_a_format(source: &Source) -> bool {
    let mut members = source.paths.iter().filter_map(|path| Some(path.split_once("::Format::")?.1));
    // A method starts in lower case, and a constant has none.
    members.any(|name| {
        name == "*" || (name.starts_with(char::is_uppercase) && name.contains(char::is_lowercase))
    })
}

/// What sets a format apart belongs in its `Target`.
#[test]
fn at_most_four_files_of_the_engine_name_a_format() {
    let engine =
        sources().into_iter().filter(|source| child("crate", &source.module) == Some("engine"));
    let naming: Vec<_> = engine.filter(names_a_format).map(|source| source.module).collect();
    assert!((1..=4).contains(&naming.len()), "{naming:#?}");

    let check = |text| names_a_format(&Source::parse("crate::engine::file", text));
    assert!(
        ["f == Format::Gguf", "use super::Format::{Gguf};", "use Format::*;"].map(check)
            == [true; 3]
    );
    assert!(!check("use super::Format; Format::ALL; Format::default(); ReportFormat::Json"));
}

/// The words of a file's literals. Dots and hyphens belong to a word, as in `llama.cpp`.
fn words(source: &Source) -> impl Iterator<Item = &str> {
    let is_separator = |letter: char| !letter.is_alphanumeric() && !"_.-".contains(letter);
    source.literals.iter().flat_map(move |literal| literal.split(is_separator))
}

#[test]
fn no_model_type_of_a_family_is_a_string_outside_the_families_folder() {
    let served = Server::start().read("/families");
    let families = served["items"].as_array().unwrap().iter();
    let types = families.flat_map(|family| family["model_types"].as_array().unwrap());
    let types = Vec::from_iter(types.filter_map(Value::as_str));
    let (mut inside, mut outside) = (Vec::new(), Vec::new());
    let sources = sources();
    for source in &sources {
        for word in words(source).filter(|word| types.contains(word)) {
            match child("crate::engine", &source.module) {
                Some("families") => inside.push(word),
                _ => outside.push(format!("{} names {word}", source.module)),
            }
        }
    }
    assert!(outside.is_empty(), "{outside:#?}");
    assert!(types.len() > 30 && types.iter().all(|kind| inside.contains(kind)), "{inside:?}");
}
