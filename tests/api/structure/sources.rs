//! Reads the source files, as far as the tests of their structure need.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A file, and every path that it imports or spells out, made absolute where it is the crate's.
pub struct Source {
    pub module: String,
    pub paths: BTreeSet<String>,
    /// The literals as they are spelt, with their quotes.
    pub literals: Vec<String>,
}

impl Source {
    pub fn parse(module: &str, text: &str) -> Self {
        let mut source =
            Self { module: module.to_owned(), paths: BTreeSet::new(), literals: Vec::new() };
        source.scan(text.parse().unwrap(), module);
        source
    }

    /// Tokens leave out comments and strings, and unlike a syntax tree they reach into macros.
    fn scan(&mut self, tokens: TokenStream, module: &str) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            rest = match rest {
                [TokenTree::Ident(word), name, TokenTree::Group(body), after @ ..]
                    if word == "mod" =>
                {
                    if name.to_string() != "tests" {
                        self.scan(body.stream(), &format!("{module}::{name}"));
                    }
                    after
                }
                // A visibility, such as `pub(in crate::engine)`, imports nothing.
                [TokenTree::Ident(word), TokenTree::Group(_), after @ ..] if word == "pub" => after,
                [TokenTree::Ident(word), after @ ..] if word == "use" => {
                    self.read_path(after, module)
                }
                [TokenTree::Ident(_), after @ ..] if after_colons(after).is_some() => {
                    self.read_path(rest, module)
                }
                [TokenTree::Group(group), after @ ..] => {
                    self.scan(group.stream(), module);
                    after
                }
                [TokenTree::Literal(literal), after @ ..] => {
                    self.literals.push(literal.to_string());
                    after
                }
                _ => &rest[1..],
            };
        }
    }

    /// Records the path or group of paths that `tokens` start with, and returns what follows.
    fn read_path<'a>(&mut self, tokens: &'a [TokenTree], prefix: &str) -> &'a [TokenTree] {
        match tokens {
            [TokenTree::Ident(name), after @ ..] => {
                let path = match name.to_string().as_str() {
                    "crate" => "crate".to_owned(),
                    "self" => prefix.to_owned(),
                    "super" => prefix.rsplit_once("::").unwrap().0.to_owned(),
                    name => format!("{prefix}::{name}"),
                };
                if let Some(more) = after_colons(after) {
                    return self.read_path(more, &path);
                }
                self.paths.insert(path);
                after
            }
            [TokenTree::Group(group), after @ ..] if group.delimiter() == Delimiter::Brace => {
                let items: Vec<_> = group.stream().into_iter().collect();
                for item in items.split(|token| is_punctuation(token, ',')) {
                    self.read_path(item, prefix);
                }
                after
            }
            [] => tokens,
            // A glob, or generic arguments.
            [other, after @ ..] => {
                self.paths.insert(format!("{prefix}::{other}"));
                after
            }
        }
    }
}

fn is_punctuation(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == wanted)
}

fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let (colons, after) = tokens.split_at_checked(2)?;
    colons.iter().all(|token| is_punctuation(token, ':')).then_some(after)
}

/// Every file but those of modules named `tests`, which may import anything.
fn read_folder(folder: &Path, parent: &str) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let module = match path.file_stem().unwrap().to_str().unwrap() {
            "tests" => continue,
            "lib" | "mod" => parent.to_owned(),
            name => format!("{parent}::{name}"),
        };
        if path.is_dir() {
            sources.extend(read_folder(&path, &module));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push(Source::parse(&module, &std::fs::read_to_string(path).unwrap()));
        }
    }
    sources
}

pub fn sources() -> Vec<Source> {
    read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate")
}

/// The name that follows `parent` in `path`.
pub fn child<'a>(parent: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(parent)?.strip_prefix("::")?.split("::").next()
}
