//! Reads the sources, and holds that modules import in one direction.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each parent with all of its modules, of which each may import only those before it.
const ORDERS: &[(&str, &str)] = &[
    ("crate", "engine load bench fuzz server cli main"),
    (
        "crate::engine",
        "base io scheme kernels tensor math containers checkpoint chat data_set spec families model options \
         recipe targets plan encode calibrate report job compare",
    ),
    (
        "crate::server",
        "config error admission per_tenant site retry_after secrets relay listen html rendering store \
         queue metrics webhook_hosts clients sources texts publish node service webhooks publisher upkeep worker api serve",
    ),
    ("crate::server::worker", "devices gauge destination layers batch attempt job comparison task"),
];

/// A file, and every path that it imports or spells out, made absolute where it is the crate's.
struct Source {
    module: String,
    paths: BTreeSet<String>,
}

impl Source {
    fn parse(module: &str, text: &str) -> Self {
        let mut source = Self { module: module.to_owned(), paths: BTreeSet::new() };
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

fn sources() -> Vec<Source> {
    read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate")
}

/// The name that follows `parent` in `path`.
fn child<'a>(parent: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(parent)?.strip_prefix("::")?.split("::").next()
}

fn violations(sources: &[Source], parent: &str, order: &str) -> BTreeSet<String> {
    let rank = |name| order.split_whitespace().position(|listed| listed == name);
    let own_file = sources.iter().find(|source| source.module == parent);
    let own_paths = &own_file.unwrap_or_else(|| panic!("there is no {parent}")).paths;
    // What the parent's own file imports from one module, the others can reach through it.
    let rank_through_parent = |name| {
        let named = own_paths.iter().filter(|path| path.rsplit("::").next() == Some(name));
        named.filter_map(|path| rank(child(parent, path)?)).max()
    };
    let mut found = BTreeSet::new();
    for Source { module, paths } in sources {
        let Some(name) = child(parent, module) else { continue };
        let Some(own_rank) = rank(name) else {
            found.insert(format!("{parent}::{name} is not in the order"));
            continue;
        };
        for path in paths {
            let imported =
                child(parent, path).and_then(|name| rank(name).or(rank_through_parent(name)));
            // To import the whole parent is to import the later modules too.
            let is_whole = path.trim_end_matches("::*") == parent;
            if is_whole || imported > Some(own_rank) {
                found.insert(format!("{module} imports {path}"));
            }
        }
    }
    found
}

#[test]
fn modules_import_only_those_before_them() {
    let sources = sources();
    let found: Vec<_> =
        ORDERS.iter().flat_map(|(parent, order)| violations(&sources, parent, order)).collect();
    assert!(found.is_empty(), "{found:#?}");
}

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

#[test]
fn a_wrong_import_is_found_however_it_is_spelt() {
    let check = |module, text| {
        let parent = Source::parse("crate::top", "pub use high::Shown; const OWN: u8 = 0;");
        violations(&[parent, Source::parse(module, text)], "crate::top", "low high")
    };
    for text in [
        "use crate::top::high::Item;",
        "use super::super::high as other;",
        "use crate::{elsewhere, top::{low::{self, Item}, high::*}};",
        "fn call() { println!(\"{}\", crate::top::high::item::<u8>()) }",
        "macro_rules! call { () => { $crate::top::high::item() } }",
        "mod inner { use super::super::super::high; }",
        "use crate::top::Shown;",
        "use crate::top::*;",
        "use crate::top::{self};",
    ] {
        assert_eq!(check("crate::top::low::file", text).len(), 1, "{text}");
        assert_eq!(check("crate::top::unlisted", text).len(), 1, "{text}");
    }
    for text in [
        "use super::high; use crate::top::{OWN, low::Item,};",
        "pub(in crate::top) const PATH: &str = \"crate::top::high\"; // crate::top::high",
        "mod inner { use super::super::high; }",
        "mod tests { use crate::top::high; }",
    ] {
        assert_eq!(check("crate::top::low::file", text), BTreeSet::new(), "{text}");
    }
    assert_eq!(check("crate::top::high", "use super::low::Item;"), BTreeSet::new());
}
